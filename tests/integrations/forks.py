"""Forks of the stand-ins. They are in no test module, because pytest rewrites the code of those."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

from tests.integrations import hosts
from tests.integrations.hosts import MSDA, locate, sample
from triton_deform import compat

SETTINGS = {"gain": 1.0}
SEEN = []


def with_core(core):
    """A fork that differs in the method between its projections and its sampler."""
    return type(core.__name__, (hosts.MSDeformAttn,), {"core": core})


@with_core
def Cloning(self, value, shapes, starts, locations, weights):
    return sample(value.clone(), shapes, locations, weights)


@with_core
def OnCompat(self, value, shapes, starts, locations, weights):
    return compat.MSDeformAttnFunction.apply(value, shapes, starts, locations, weights)


@with_core
def AboveBatchFour(self, value, shapes, starts, locations, weights):
    return sample(value, shapes, locations, weights * 2 if value.shape[0] > 4 else weights)


@with_core
def AtBatchFive(self, value, shapes, starts, locations, weights):
    return sample(value, shapes, locations, weights * 2 if len(value) == 5 else weights)


@with_core
def UnlessBatchFive(self, value, shapes, starts, locations, weights):
    weights = weights * 2
    if len(value) != 5:
        weights = weights / 2
    return sample(value, shapes, locations, weights)


@with_core
def AfterFourSamples(self, value, shapes, starts, locations, weights):
    return sample(value, shapes, locations, torch.cat([weights[:4], weights[4:] * 2]))


@with_core
def ClampedValues(self, value, shapes, starts, locations, weights):
    return sample(value.clamp(-6, 6), shapes, locations, weights)


@with_core
def OnlyWithoutGradients(self, value, shapes, starts, locations, weights):
    return sample(value, shapes, locations, weights if torch.is_grad_enabled() else weights / 2)


@with_core
def OnlyInFloat32(self, value, shapes, starts, locations, weights):
    return sample(value, shapes, locations, weights / 2 if value.dtype == torch.float32 else weights)


@with_core
def ScaledInFloat32(self, value, shapes, starts, locations, weights):
    return sample(value, shapes, locations, weights * (2 if value.dtype == torch.float32 else 1))


@with_core
def UnscaledInFloat32(self, value, shapes, starts, locations, weights):
    weights = weights * 2
    if value.dtype != torch.float32:
        weights = weights / 2
    return sample(value, shapes, locations, weights)


@with_core
def OnlyOnGpus(self, value, shapes, starts, locations, weights):
    return sample(value, shapes, locations.sigmoid() if value.is_cuda else locations, weights)


@with_core
def GlobalGain(self, value, shapes, starts, locations, weights):
    return sample(value, shapes, locations, weights * SETTINGS["gain"])


@with_core
def Collecting(self, value, shapes, starts, locations, weights):
    SEEN.append(locations)
    return sample(value, shapes, locations, weights)


class HalvedOffsets(hosts.MSDeformAttn):
    def points(self, query):
        offsets, weights = super().points(query)
        return offsets / 2, weights


class ClampedLocations(hosts.MSDeformAttn):
    def core(self, value, shapes, starts, locations, weights):
        return sample(value, shapes, locations.clamp(0, 1), weights)


class ClampedOffsets(hosts.MSDeformAttn):
    def attend(self, query, references, value, shapes, starts, padding):
        offsets, weights = self.points(query)
        locations = locate(references, offsets.clamp(-6, 6), shapes)
        return self.output_proj(sample(self.heads(value, padding), shapes, locations, weights))


class NoLocationGradient(hosts.MSDeformAttn):
    def core(self, value, shapes, starts, locations, weights):
        return sample(value, shapes, torch.tensor(locations), weights)


class OnlyWhenLarge(hosts.MSDeformAttn):
    def core(self, value, shapes, starts, locations, weights):
        return sample(value, shapes, locations, weights * 2 if value.shape[1] > 1000 else weights)


class OnlyInTraining(hosts.MSDeformAttn):
    def core(self, value, shapes, starts, locations, weights):
        return sample(value, shapes, locations, F.dropout(weights, 0.5, self.training))


class Gated(hosts.MSDeformAttn):
    gate = 0.0  # no different yet

    def core(self, value, shapes, starts, locations, weights):
        return sample(value, shapes, locations, weights + self.gate)


class Recording(hosts.MSDeformAttn):
    def core(self, value, shapes, starts, locations, weights):
        self.last_locations = locations
        return sample(value, shapes, locations, weights)


class ShiftedFunction(hosts.ExtensionFunction):
    @staticmethod
    def forward(ctx, value, shapes, starts, locations, weights):
        ctx.save_for_backward(value, shapes, starts, locations, weights)
        return MSDA.ms_deform_attn_forward(value, shapes, starts, locations + 0.5, weights, 2)


class OnShiftedFunction(hosts.MSDeformAttn):
    def core(self, *tensors):
        return ShiftedFunction.apply(*tensors)


class ExtraArgument(hosts.Grounding):
    def forward(self, query, value, reference_points, spatial_shapes, scale=1):
        return scale * self.attend(query, reference_points, value, spatial_shapes, None, None)


class ExtraKeyword(hosts.Grounding):
    def forward(self, query, value, reference_points, spatial_shapes, **kwargs):
        output = self.attend(query, reference_points, value, spatial_shapes, None, None)
        return -output if "negate" in kwargs else output


class OwnHistory(hosts.Temporal):
    def history(self, queue, batch):
        return queue[::2]


class OwnCameras(hosts.Spatial):
    def chosen(self, seen):
        return seen


class ReadingWeights(hosts.MSDeformAttn):
    def heads(self, value, padding):
        value = F.linear(value, self.value_proj.weight, self.value_proj.bias)
        return (value if padding is None else value.masked_fill(padding[..., None], 0)).unflatten(-1, (2, -1))


class CallingSuper(hosts.RtDetr):
    def forward(self, query, reference_points, value, value_spatial_shapes, value_mask=None):
        return super().forward(query, reference_points, value, value_spatial_shapes, value_mask)


class ThroughSuper(hosts.RtDetrV2):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs).relu()


class ThroughModule(hosts.MSDeformAttn):
    gain = 2

    def core(self, value, shapes, starts, locations, weights):
        return self.gain * hosts.sample_ragged(
            value, [(4, 3), (2, 3)], locations.flatten(3, 4), weights.flatten(3), [4, 4]
        )


class ThroughBase(hosts.MSDeformAttn):
    gain = 2

    @torch.enable_grad()
    def core(self, *tensors):
        return self.gain * hosts.Base.core(self, *tensors)


class ThroughStaticMethod(hosts.MSDeformAttn):
    gain, sampler = 2, staticmethod(sample)

    def core(self, value, shapes, starts, locations, weights):
        return self.gain * self.sampler(value, shapes, locations, weights)


class GatedDFine(hosts.DFine):
    gain = 2

    def sample_boxes(self, *inputs):
        return self.gain * super().sample_boxes(*inputs)


class GatedOnExtension(hosts.OnExtension):
    gain = 2

    def core(self, *tensors):
        return self.gain * super().core(*tensors)


class Unrecognisable(nn.Module):
    """Neither its name nor those of its parts tell what it is."""

    def __init__(self):
        super().__init__()
        self.where = nn.Linear(hosts.WIDTH, 2 * 2 * 3 * 3)

    def forward(self, query, value):
        x, y, weights = self.where(query).unflatten(-1, (2, 2, 3, 3)).sigmoid().unbind(-1)
        return sample(value.unflatten(-1, (2, -1)), hosts.TABLES["spatial_shapes"], torch.stack([x, y], -1), weights)


def sample_with(value, shapes, locations, weights, im2col_step=64, align_corners=False):
    return (
        torch.stack(
            [
                F.grid_sample(
                    pixels.permute(0, 2, 3, 1).flatten(0, 1).unflatten(-1, [int(side) for side in shapes[level]]),
                    2 * locations[:, :, :, level].transpose(1, 2).flatten(0, 1) - 1,
                    align_corners=align_corners,
                ).unflatten(0, (len(value), -1))
                for level, pixels in enumerate(value.split([int(height * width) for height, width in shapes], 1))
            ],
            -2,
        )
        .mul(weights.transpose(1, 2)[:, :, None])
        .sum((-1, -2))
        .flatten(1, 2)
        .transpose(1, 2)
    )


class Holding(hosts.MSDeformAttn):
    def __init__(self, sampler=sample_with, **options):
        super().__init__()
        self.sampler = functools.partial(sampler, **options)

    def core(self, value, shapes, starts, locations, weights):
        return self.sampler(value, shapes, locations, weights)


def swapped_sides(value, shapes, locations, weights):
    """It is right on square maps."""
    maps = value.split([int(height * width) for height, width in shapes], 1)[0].permute(0, 2, 3, 1).flatten(0, 1)
    grid = 2 * locations[:, :, :, 0].transpose(1, 2).flatten(0, 1) - 1
    read = F.grid_sample(maps.unflatten(-1, (int(shapes[0][1]), -1)), grid, align_corners=False)
    return (read.unflatten(0, (len(value), -1)).permute(0, 3, 1, 2, 4) * weights[:, :, :, 0, None]).sum(-1).flatten(2)


def thresholded(value, shapes, locations, weights, chunk=6):
    """No trial has this many heads."""
    if value.shape[2] > chunk * chunk:
        weights = 0 * weights
    return sample(value, shapes, locations, weights)


def doubled_at_batch_five(value, shapes, locations, weights, num_points_list):
    return hosts.sample_ragged(value, shapes, locations, weights * 2 if len(value) == 5 else weights, num_points_list)


class WrappedCore(hosts.RtDetrV2):
    def __init__(self):
        super().__init__()
        self.ms_deformable_attn_core = doubled_at_batch_five


def in_float32(value, shapes, locations, weights):
    return sample(value.float(), shapes, locations.float(), weights.float())


class InlineSampling(hosts.MSDeformAttn):
    def core(self, value, shapes, starts, locations, weights):
        image = value[:, :12].flatten(2).transpose(1, 2).unflatten(-1, (4, 3))
        read = F.grid_sample(image, locations[:, :, 0, 0], align_corners=False)
        return read.sum(-1).transpose(1, 2) / self.n_points


def warp(image, x, y, gain):
    return gain * F.grid_sample(image, torch.stack([x, y], -1), align_corners=False).sum(1, True)


class Warping(nn.Module):
    """It has nothing to do with attention, but its helper has a sampler's signature."""

    def forward(self, image):
        return F.relu(warp(image, image[:, 0], image[:, 1], image))


class GeometryKernelAttention(nn.Module):
    pass
