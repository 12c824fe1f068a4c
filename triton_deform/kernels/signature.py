"""From a call's sizes and strides, and a config, to a kernel's arguments."""

import math
from itertools import accumulate

import torch
from torch import Tensor

from triton_deform.kernels.arguments import Inputs, Sizes, Spec, pack
from triton_deform.kernels.config import (
    Config,
    frame_points,
    group_size,
    line_heads,
    lowered,
    query_grid,
    row_pieces,
    vector_width,
)
from triton_deform.problem import Problem, Tensors

MOST_HEAD_SPACING = 4  # A head's offsets or logits may take this many times their room, as where both are one tensor.


def must_copy(problem: Problem, tensors: Tensors) -> tuple[bool, ...]:
    """Which tensors have inner axes that are not dense. The outer ones may have any stride."""
    value, references = tensors.value, tensors.references
    return (
        value.shape[-1] > 1 and value.stride(-1) != 1,
        references is not None and references.stride(-1) != 1,
        not _has_usual_points(problem, tensors.offsets[0, 0]),
        not _has_usual_points(problem, tensors.logits[0, 0]),
        False,
        *(table is not None and not table.is_cpu and not table.is_contiguous() for table in tensors.level_tables),
    )


def _has_usual_points(problem: Problem, of_query: Tensor) -> bool:
    """The stride between heads is compiled in, so it must not be one that changes with B or Q."""
    if of_query.is_contiguous() or problem.traits.locations == "shared":
        return of_query.is_contiguous()
    return of_query[0].is_contiguous() and of_query.stride(0) <= MOST_HEAD_SPACING * of_query[0].numel()


def _strides(tensor: Tensor | None, axes: int, unit: int) -> list[int]:
    """The strides of the first axes, in units."""
    return [0 if tensor is None or tensor.shape[axis] == 1 else tensor.stride(axis) // unit for axis in range(axes)]


def _stride_unit(tensor: Tensor | None, axes: int, most: int) -> int:
    """The largest power of two up to `most` that divides the address and the strides of the first axes."""
    address = 0 if tensor is None else tensor.data_ptr() % 16 // tensor.element_size()
    return math.gcd(most, address, *_strides(tensor, axes, 1))


class Signature:
    """The sizes and strides that some calls share, as the kernels take them."""

    def __init__(self, problem: Problem, tensors: Tensors) -> None:
        self.problem = problem
        value, references, offsets, logits, visible, _, starts = problem.canonical(tensors)
        self.host_shapes = None if problem.shapes is None else tuple(pack(n) for pair in problem.shapes for n in pair)
        # Starts on the host have been checked already, unless the shapes are not there.
        self.host_starts = None
        if starts is not None and starts.is_cpu and problem.shapes is None:
            self.host_starts = tuple(
                pack(start if 0 <= start < problem.pixels else problem.pixels) for start in starts.tolist()
            )
        self.device_starts = starts is not None and not starts.is_cpu
        usual = (problem.heads * problem.channels, problem.channels)
        stride = value.stride(2) if problem.pixels > 1 else usual[0]
        self.pixel_stride = stride if stride in usual else 0
        self.value_unit = _stride_unit(value, 4, vector_width(problem))
        self.reference_unit = _stride_unit(references, 4, 4 if problem.box else 2)
        self.offset_unit = _stride_unit(offsets, 3, 2 * group_size(problem))
        self.logit_unit = _stride_unit(logits, 3, group_size(problem))
        self.head_strides = [_strides(tensor, 3, 1)[2] for tensor in (offsets, logits)]
        self.shared = problem.traits.locations == "shared"
        sizes = (
            problem.queries,
            problem.pixels,
            *(problem.grid or query_grid(problem) or (0, 0)),
            *_strides(value, 4, self.value_unit),
            *_strides(references, 4, self.reference_unit),
            *_strides(offsets, 2, self.offset_unit),
            *_strides(logits, 2, self.logit_unit),
            *_strides(visible, 3, 1),
        )
        self.packed_sizes = Sizes._make(map(pack, sizes))

    def arguments(self, tensors: Tensors) -> tuple[Inputs, Sizes]:
        """The arguments that every kernel starts with."""
        starts = tensors.starts if self.device_starts else self.host_starts
        value, references, offsets, logits, visible, shapes, _ = tensors
        inputs = Inputs(value, references, offsets, logits, visible, self.host_shapes or shapes, starts)
        return inputs._replace(references=offsets, offsets=None) if self.shared else inputs, self.packed_sizes

    def programs(self, spec: Spec) -> int:
        problem = self.problem
        return problem.batch * -(-problem.queries // spec.queries) * -(-problem.heads // spec.program_heads)

    def spec(self, config: Config, backward: bool = False, atomics: bool = False) -> Spec:
        problem, traits, points = self.problem, self.problem.traits, frame_points(self.problem)
        vector = math.gcd(vector_width(problem, atomics), self.value_unit)
        config, pieces = lowered(config, problem, backward, vector), row_pieces(problem, vector)
        group = math.gcd(group_size(problem), config.points, sum(points) // config.split)
        steps, lanes = sum(points) // config.split // group, pieces // config.chunks
        return Spec(
            referenced=traits.takes_references or self.shared,
            shared=self.shared,
            windowed=problem.window is not None,
            window=tuple(problem.window or ()),
            softmax=traits.softmax,
            cameras=traits.skips_views,
            box=problem.box,
            discrete=problem.discrete,
            offset_scale=problem.offset_scale,
            real="fp64" if problem.compute_dtype == torch.float64 else "fp32",
            host_shapes=self.host_shapes is not None,
            host_starts=self.host_starts is not None,
            views=problem.views,
            frames=problem.anchors if self.shared else problem.frames,
            turns=problem.views // problem.frames,
            heads=problem.heads,
            channels=problem.channels,
            levels=len(problem.points),
            samples=sum(points),
            points=points,
            first_samples=tuple(accumulate(points[:-1], initial=0)),
            anchors=problem.reference_count,
            pixel_stride=self.pixel_stride,
            offset_head_stride=self.head_strides[0],
            logit_head_stride=self.head_strides[1],
            value_unit=self.value_unit,
            reference_unit=self.reference_unit,
            offset_unit=self.offset_unit,
            logit_unit=self.logit_unit,
            threads=config.queries * config.heads * config.split * lanes,
            queries=config.queries,
            program_heads=config.heads,
            line_heads=min(config.heads, line_heads(problem)),
            split=config.split,
            lanes=lanes,
            chunks=config.chunks,
            vector=vector,
            sweeps=-(-problem.channels // (pieces * vector)),
            group=group,
            steps=steps,
            unroll=max(n for n in range(1, config.points // group + 1) if steps % n == 0),
            band=config.band,
            pixel_queries=query_grid(problem) == () and config.band > 1,
        )
