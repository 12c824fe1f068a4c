"""Stand-ins for the hosts' layers: their arguments, attributes and results, computed on `grid_sample`."""

import functools
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map

WIDTH, HEADS, LEVELS, POINTS, CAMERAS, PIXELS = 8, 2, 2, 4, 3, 18
TABLES = {"spatial_shapes": torch.tensor([(4, 3), (2, 3)]), "level_start_index": torch.tensor([0, 12])}

MSDA = ModuleType("MultiScaleDeformableAttention")  # an extension that cannot run here


def sample(value, shapes, locations, weights):
    total, sizes = 0, shapes.tolist()
    for level, pixels in enumerate(value.split([height * width for height, width in sizes], 1)):
        image = pixels.permute(0, 2, 3, 1).flatten(0, 1).unflatten(-1, sizes[level])
        grid = 2 * locations[:, :, :, level].transpose(1, 2).flatten(0, 1) - 1
        read = F.grid_sample(image, grid, align_corners=False).unflatten(0, (value.shape[0], -1))
        total = total + (read.permute(0, 3, 1, 2, 4) * weights[:, :, :, level, None]).sum(-1)
    return total.flatten(2)


def sample_levels(value, shapes, locations, weights, num_points_list, method="default"):
    """D-FINE's layout. Like its sampler, the discrete method clamps x as well as y by the height."""
    total = 0
    parts = zip(value, shapes, locations.split(num_points_list, 3), weights.split(num_points_list, 3), strict=True)
    for pixels, (height, width), where, weight in parts:
        if method == "discrete":
            x, y = (where * torch.tensor([width, height]) + 0.5).long().clamp(0, height - 1).unbind(-1)
            where = torch.stack([(x + 0.5) / width, (y + 0.5) / height], -1)
        grid = 2 * where.transpose(1, 2).flatten(0, 1).to(pixels.dtype) - 1
        read = F.grid_sample(pixels.flatten(0, 1).unflatten(-1, (height, width)), grid, align_corners=False)
        total = total + (read.unflatten(0, pixels.shape[:2]).permute(0, 3, 1, 2, 4) * weight[:, :, :, None]).sum(-1)
    return total.flatten(2)


def split_levels(value, shapes):
    return value.permute(0, 2, 3, 1).split([height * width for height, width in shapes], 3)


def sample_ragged(value, shapes, locations, weights, num_points_list):
    return sample_levels(split_levels(value, shapes), shapes, locations, weights, num_points_list)


def locate(references, offsets, shapes):
    references = references[:, :, None, :, None]
    if references.shape[-1] == 4:
        return references[..., :2] + references[..., 2:] * offsets / (2 * offsets.shape[-2])
    return references + offsets / shapes.flip(1)[:, None]


class Base(nn.Module):
    def __init__(self, batch_first=True, frames=1):
        super().__init__()
        self.n_heads = self.num_heads = HEADS
        self.n_levels = self.num_levels = LEVELS
        self.n_points = self.num_points = POINTS
        self.batch_first = batch_first
        self.sampling_offsets = nn.Linear(WIDTH * frames, HEADS * frames * LEVELS * POINTS * 2)
        self.attention_weights = nn.Linear(WIDTH * frames, HEADS * frames * LEVELS * POINTS)
        self.value_proj, self.output_proj = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.dropout = nn.Dropout(0.25)

    def heads(self, value, padding):
        value = self.value_proj(value)
        value = value if padding is None else value.masked_fill(padding.unsqueeze(-1), 0)
        return value.unflatten(-1, (self.n_heads, -1))

    def points(self, query):
        """Offsets and weights. With frames, the head axis holds them too."""
        shape = (*query.shape[:2], -1, self.n_levels, self.n_points)
        weights = self.attention_weights(query).view(shape).flatten(3).softmax(3)
        return self.sampling_offsets(query).view(*shape, 2), weights.view(shape)

    def core(self, value, shapes, starts, locations, weights):
        return sample(value, shapes, locations, weights)

    def attend(self, query, references, value, shapes, starts, padding):
        offsets, weights = self.points(query)
        locations = locate(references, offsets, shapes)
        return self.output_proj(self.core(self.heads(value, padding), shapes, starts, locations, weights))

    def swap(self, tensor):
        return tensor if self.batch_first else tensor.permute(1, 0, 2)


class MSDeformAttn(Base):
    def forward(
        self,
        query,
        reference_points,
        input_flatten,
        input_spatial_shapes,
        input_level_start_index,
        input_padding_mask=None,
    ):
        levels = input_spatial_shapes, input_level_start_index
        assert input_spatial_shapes.prod(1).sum() == input_flatten.shape[1]
        return self.attend(query, reference_points, input_flatten, *levels, input_padding_mask)


class ExtensionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *tensors):
        ctx.save_for_backward(*tensors)
        return MSDA.ms_deform_attn_forward(*tensors, 2)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        grad_value, *others = MSDA.ms_deform_attn_backward(*ctx.saved_tensors, grad, 2)
        return grad_value, None, None, *others


class OnExtension(MSDeformAttn):
    def core(self, *tensors):
        return ExtensionFunction.apply(*tensors)


def renames_residual(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **{"identity" if name == "residual" else name: item for name, item in kwargs.items()})

    return wrapper


class Grounding(Base):
    def forward(
        self,
        query,
        key=None,
        value=None,
        query_pos=None,
        key_padding_mask=None,
        reference_points=None,
        spatial_shapes=None,
        level_start_index=None,
        **kwargs,
    ):
        value = self.swap(query if value is None else value)
        query = self.swap(query if query_pos is None else query + query_pos)
        return self.swap(self.attend(query, reference_points, value, spatial_shapes, None, key_padding_mask))


class Mmcv(Base):
    @renames_residual
    def forward(
        self,
        query,
        key=None,
        value=None,
        identity=None,
        query_pos=None,
        key_padding_mask=None,
        reference_points=None,
        spatial_shapes=None,
        level_start_index=None,
        **kwargs,
    ):
        value = self.swap(query if value is None else value)
        asking = self.swap(query if query_pos is None else query + query_pos)
        output = self.swap(self.attend(asking, reference_points, value, spatial_shapes, None, key_padding_mask))
        return self.dropout(output) + (query if identity is None else identity)


class Temporal(Base):
    def __init__(self):
        super().__init__(frames=2)

    def history(self, queue, batch):
        return queue[:batch]

    def forward(
        self,
        query,
        key=None,
        value=None,
        identity=None,
        query_pos=None,
        key_padding_mask=None,
        reference_points=None,
        spatial_shapes=None,
        level_start_index=None,
        flag="decoder",
        **kwargs,
    ):
        queue = query[:, None].expand(-1, 2, -1, -1).flatten(0, 1) if value is None else value
        asking = torch.cat([self.history(queue, len(query)), query if query_pos is None else query + query_pos], 2)
        offsets, weights = (part.unflatten(2, (-1, 2)).movedim(3, 1).flatten(0, 1) for part in self.points(asking))
        locations = locate(reference_points, offsets, spatial_shapes)
        frames = sample(self.heads(queue, key_padding_mask), spatial_shapes, locations, weights)
        output = self.output_proj((frames[0::2] + frames[1::2]) / 2)
        return self.dropout(output) + (query if identity is None else identity)


class Anchored(Base):
    def __init__(self):
        super().__init__()
        self.output_proj = None

    def forward(self, query, value, anchors, shapes):
        offsets, weights = self.points(query)
        anchors = anchors.repeat(1, 1, self.num_points // anchors.shape[2], 1)[:, :, None, None]
        return sample(self.heads(value, None), shapes, anchors + offsets / shapes.flip(1)[:, None], weights)


class Spatial(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_cams, self.deformable_attention = CAMERAS, Anchored()
        self.output_proj, self.dropout = nn.Linear(WIDTH, WIDTH), nn.Dropout(0.25)

    def chosen(self, seen):
        return seen[:, :1]

    def forward(
        self,
        query,
        key,
        value,
        residual=None,
        query_pos=None,
        key_padding_mask=None,
        reference_points=None,
        spatial_shapes=None,
        reference_points_cam=None,
        bev_mask=None,
        level_start_index=None,
        flag="encoder",
        **kwargs,
    ):
        asking, seen, total = query if query_pos is None else query + query_pos, bev_mask.any(3)[..., None], 0
        cameras = zip(key if value is None else value, reference_points_cam, self.chosen(seen), strict=True)
        for maps, anchors, used in cameras:
            total = total + used * self.deformable_attention(asking, maps.transpose(0, 1), anchors, spatial_shapes)
        output = self.output_proj(total / seen.sum(0).clamp(min=1))
        return self.dropout(output) + (query if residual is None else residual)


class RtDetr(Base):
    def forward(self, query, reference_points, value, value_spatial_shapes, value_mask=None):
        return self.attend(query, reference_points, value, torch.tensor(value_spatial_shapes), None, value_mask)


class Boxes(Base):
    def __init__(self, sampler):
        super().__init__()
        self.num_points_list, self.offset_scale, self.ms_deformable_attn_core = [3, 5], 0.7, sampler
        self.register_buffer("num_points_scale", torch.rand(8))

    def sample_boxes(self, query, boxes, value, shapes):
        offsets, weights = (part.flatten(3, 4) for part in self.points(query))
        steps = offsets * self.num_points_scale[:, None] * self.offset_scale
        locations = boxes[:, :, None, :, :2] + boxes[:, :, None, :, 2:] * steps
        return self.ms_deformable_attn_core(value, shapes, locations, weights, self.num_points_list)


class RtDetrV2(Boxes):
    def __init__(self):
        super().__init__(sample_ragged)

    def forward(self, query, reference_points, value, value_spatial_shapes, value_mask=None):
        value = self.heads(value, None if value_mask is None else ~value_mask)
        return self.output_proj(self.sample_boxes(query, reference_points, value, value_spatial_shapes))


class DFine(Boxes):
    def __init__(self, method="default"):
        super().__init__(functools.partial(sample_levels, method=method))
        del self.value_proj, self.output_proj

    def forward(self, query, reference_points, value, value_spatial_shapes):
        return self.sample_boxes(query, reference_points, value, value_spatial_shapes)


def arguments(layer, batch=3, queries=5):
    """Keyword arguments for a stand-in."""
    query, value = torch.randn(batch, queries, WIDTH), torch.randn(batch, PIXELS, WIDTH)
    references, padding = torch.rand(batch, queries, LEVELS, 4), torch.rand(batch, PIXELS) > 0.7
    if isinstance(layer, MSDeformAttn):
        tables = {f"input_{name}": table for name, table in TABLES.items()}
        return dict(query=query, reference_points=references, input_flatten=value, input_padding_mask=padding, **tables)
    if isinstance(layer, (RtDetr, Boxes)):
        shapes = TABLES["spatial_shapes"].tolist()
        call = {
            "query": query,
            "reference_points": references[:, :, :1],
            "value": value,
            "value_spatial_shapes": shapes,
        }
        if isinstance(layer, DFine):
            call["value"] = split_levels(value.unflatten(-1, (HEADS, -1)), shapes)
        return call | ({"value_mask": padding} if isinstance(layer, RtDetrV2) else {})
    if isinstance(layer, Temporal):
        queue, references = torch.randn(2 * batch, PIXELS, WIDTH), torch.rand(2 * batch, PIXELS, LEVELS, 2)
        return dict(query=value, query_pos=torch.randn_like(value), value=queue, reference_points=references, **TABLES)
    if isinstance(layer, Spatial):
        maps, anchors = torch.randn(CAMERAS, PIXELS, batch, WIDTH), torch.rand(CAMERAS, batch, queries, 2, 2)
        mask = torch.rand(anchors.shape[:4]) > 0.7
        return dict(query=query, key=maps, value=maps, reference_points_cam=anchors, bev_mask=mask, **TABLES)
    features = {"query": layer.swap(query), "value": layer.swap(value), "residual": layer.swap(torch.randn_like(query))}
    return dict(reference_points=references, key_padding_mask=padding, **features, **TABLES)


def results(layer, arguments):
    """The output and every gradient, under the same dropout."""
    leaves = []

    def tracked(item):
        if isinstance(item, torch.Tensor) and item.is_floating_point():
            leaves.append(item := item.detach().requires_grad_())
        return item

    torch.manual_seed(1)
    output = layer(**tree_map(tracked, arguments))
    return output, torch.autograd.grad(output.sin().sum(), [*leaves, *layer.parameters()], allow_unused=True)


def record_operators(function, field="operator"):
    """Call a function. Returns its result, and an option of each call that reached triton_deform."""
    operators = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.triton_deform.attend.default:
                operators.append(args[[each.name for each in op._schema.arguments].index(field)])
            return op(*args, **(kwargs or {}))

    with Recorder():
        return function(), operators
