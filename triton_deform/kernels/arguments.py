"""What the kernels are told about a call: `Spec` at compile time and `Sizes` at run time."""

import math
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from triton_deform.kernels.config import Config, group_size, query_grid, row_pieces, vector_width
from triton_deform.problem import PLAIN, SCA, Problem, Tensors

MOST_REPEATS = 8  # times that a program's work may fill its warps


class Spec(NamedTuple):
    """Nothing here changes with B, Q, H or W, so multi-scale training does not recompile."""

    # The variant
    fused: bool  # references and a softmax, instead of locations and weights
    cameras: bool
    box: bool
    discrete: bool
    offset_scale: float
    real: Any  # the type of coordinates and sums
    host_shapes: bool
    host_starts: bool
    # The sizes
    frames: int
    rounds: int  # the most views that share one set of offsets
    heads: int
    channels: int
    levels: int
    samples: int
    points: tuple[int, ...]
    firsts: tuple[int, ...]  # each level's first sample
    rows: int  # references of a query: one for each level, or the anchors
    pixel_stride: int  # or 0 if it is unusual, and may change with B
    value_unit: int  # the other strides are multiples of their tensor's unit, which proves alignment
    reference_unit: int
    offset_unit: int
    logit_unit: int
    # The division of work. A thread is one (query, head, part, lane), in that order.
    threads: int
    queries: int
    head_group: int
    split: int
    lanes: int
    chunks: int
    vector: int
    passes: int  # over a row's channels
    group: int
    steps: int  # over a thread's groups of points
    unroll: int
    band: int
    pixel_queries: bool


class Sizes(NamedTuple):
    """Each is `pack`ed. Strides are in their tensor's unit; a `_view` stride is over frames or cameras."""

    queries: int
    pixels: int
    grid_height: int
    grid_width: int
    value_batch: int
    value_view: int
    value_pixel: int
    value_head: int
    reference_batch: int
    reference_view: int
    reference_query: int
    reference_row: int
    offset_batch: int
    offset_query: int
    logit_batch: int
    logit_query: int
    visible_batch: int
    visible_view: int
    visible_query: int


def pack(number: int) -> int:
    """Triton compiles anew when a tuple's member becomes 1 or a multiple of 16. Kernels undo this with `>> 1`."""
    return 2 * number + 1


def pack_strides(tensor: Tensor | None, axes: tuple[int, ...], unit: int) -> list[int]:
    if tensor is None:
        return [pack(0)] * len(axes)
    return [pack(tensor.stride(axis) // unit if tensor.shape[axis] > 1 else 1) for axis in axes]


def stride_unit(tensor: Tensor | None, axes: tuple[int, ...], most: int) -> int:
    """The largest power of two up to `most` that divides the strides of these axes."""
    return 1 if tensor is None else math.gcd(most, *(tensor.stride(axis) for axis in axes if tensor.shape[axis] > 1))


def must_copy(tensors: Tensors) -> tuple[bool, ...]:
    """Which tensors have inner axes that are not dense. The outer ones may have any stride."""
    value, references, offsets, logits, _, shapes, starts = tensors
    return (
        value.shape[-1] > 1 and value.stride(-1) != 1,
        references is not None and references.stride(-1) != 1,
        not offsets[0, 0].is_contiguous(),
        not logits[0, 0].is_contiguous(),
        False,
        *(table is not None and not table.is_cpu and not table.is_contiguous() for table in (shapes, starts)),
    )


class Layout:
    """A signature's sizes and strides, as the kernels take them."""

    def __init__(self, problem: Problem, tensors: Tensors) -> None:
        self.problem = problem
        value, references, offsets, logits, visible, _, starts = problem.canonical(tensors)
        self.host_shapes = None if problem.shapes is None else tuple(pack(n) for pair in problem.shapes for n in pair)
        # Starts on the host have been checked already, unless the shapes are not there.
        self.host_starts = None
        if starts is not None and starts.is_cpu and problem.shapes is None:
            self.host_starts = tuple(pack(max(-1, min(start, problem.pixels))) for start in starts.tolist())
        self.device_starts = starts is not None and not starts.is_cpu
        usual = (problem.heads * problem.channels, problem.channels)
        stride = value.stride(2) if problem.pixels > 1 else usual[0]
        self.pixel_stride = stride if stride in usual else 0
        self.value_unit = stride_unit(value, (0, 1, 2, 3), vector_width(problem))
        self.reference_unit = stride_unit(references, (0, 1, 2, 3), 4 if problem.box else 2)
        self.offset_unit = stride_unit(offsets, (0, 1), 2 * group_size(problem))
        self.logit_unit = stride_unit(logits, (0, 1), group_size(problem))
        self.sizes = Sizes(
            *map(pack, (problem.queries, problem.pixels, *(query_grid(problem) or (0, 0)))),
            *pack_strides(value, (0, 1, 2, 3), self.value_unit),
            *pack_strides(references, (0, 1, 2, 3), self.reference_unit),
            *pack_strides(offsets, (0, 1), self.offset_unit),
            *pack_strides(logits, (0, 1), self.logit_unit),
            *pack_strides(visible, (0, 1, 2), 1),
        )

    def inputs(self, tensors: Tensors) -> tuple[Any, ...]:
        """The arguments that every sampling kernel starts with."""
        starts = tensors.starts if self.device_starts else self.host_starts
        return *tensors.batched, self.host_shapes or tensors.shapes, starts, self.sizes

    def programs(self, spec: Spec) -> int:
        problem = self.problem
        return problem.batch * -(-problem.queries // spec.queries) * (problem.heads // spec.head_group)

    def spec(self, config: Config, backward: bool = False, atomics: bool = False) -> Spec:
        problem, grid = self.problem, query_grid(self.problem)
        vector = math.gcd(vector_width(problem, atomics), self.value_unit)
        pieces, group = row_pieces(problem, vector), group_size(problem)
        chunks, head_group = min(config.chunks, pieces), math.gcd(config.heads, problem.heads)
        split = 1 if backward else math.gcd(config.split, problem.samples)
        group = math.gcd(group, problem.samples // split)
        steps = problem.samples // split // group
        per_query = head_group * split * pieces // chunks
        queries = max(1, min(config.queries, MOST_REPEATS * 32 * config.warps // per_query))
        return Spec(
            fused=problem.operator != PLAIN,
            cameras=problem.operator == SCA,
            box=problem.box,
            discrete=problem.discrete,
            offset_scale=problem.offset_scale,
            real=tl.float64 if problem.compute_dtype == torch.float64 else tl.float32,
            host_shapes=self.host_shapes is not None,
            host_starts=self.host_starts is not None,
            frames=problem.frames,
            rounds=problem.views // problem.frames,
            heads=problem.heads,
            channels=problem.channels,
            levels=len(problem.points),
            samples=problem.samples,
            points=problem.points,
            firsts=tuple(accumulate(problem.points[:-1], initial=0)),
            rows=problem.anchors if problem.operator == SCA else len(problem.points),
            pixel_stride=self.pixel_stride,
            value_unit=self.value_unit,
            reference_unit=self.reference_unit,
            offset_unit=self.offset_unit,
            logit_unit=self.logit_unit,
            threads=queries * per_query,
            queries=queries,
            head_group=head_group,
            split=split,
            lanes=pieces // chunks,
            chunks=chunks,
            vector=vector,
            passes=-(-problem.channels // (pieces * vector)),
            group=group,
            steps=steps,
            # Four points in flight hide the latency of their loads.
            unroll=max(n for n in range(1, 4 // group + 1) if steps % n == 0),
            band=1 if grid is None else config.band,
            pixel_queries=grid == () and config.band > 1,
        )
