"""The forward pass of every operator, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from triton_deform.kernels.arguments import Layout, Sizes
from triton_deform.kernels.bilinear import corner_factors, corners, gather, maps_of
from triton_deform.kernels.config import Config
from triton_deform.kernels.launch import Launch
from triton_deform.kernels.levels import level_at, read_levels
from triton_deform.kernels.locations import (
    cameras_of,
    next_view,
    point_rows,
    reference_at,
    reference_row,
    softmax_terms,
    to_pixels,
    weight_of,
)
from triton_deform.kernels.threads import chunk_channels, in_row, load_run, narrow, place, repeated
from triton_deform.problem import Tensors


@triton.jit
def forward_kernel(
    value: tl.tensor,
    references: tl.tensor,
    offsets: tl.tensor,
    logits: tl.tensor,
    visible: tl.tensor,
    shapes: "tl.tensor | tl.tuple",
    starts: "tl.tensor | tl.tuple",
    N: Sizes,
    out: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Sum each query's samples in registers and write only the result.

    Unfused, every sample costs 12 bytes of location and weight, written and read again, and every frame or camera a
    whole output.
    """
    levels = read_levels(shapes, starts, N, C)
    batch, query, head, live = place(levels, N, C)
    seen, rounds, share = cameras_of(visible, batch, query, N, C)
    part = 0
    if C.split > 1:
        part = tl.arange(0, C.threads) // C.lanes % C.split
        live &= part == 0
    # All that the store needs of the prologue, in one register.
    owner = tl.where(live, ((batch * (N.queries >> 1) + query) * C.heads + head).to(tl.int32), -1)
    totals = repeated(tl.zeros((C.threads, C.vector), C.real), C.chunks)
    for frame in range(C.frames):
        own_offsets, own_logits = point_rows(offsets, logits, batch, query, head, frame, N, C)
        top, scale = softmax_terms(own_logits, share, C)
        for step in tl.range(C.steps, loop_unroll_factor=C.unroll):
            first = (step * C.split + part) * C.group
            level, level_height, width, start = level_at(first, C.firsts, levels, C)
            xy, logit = load_run(own_offsets + 2 * first, 2 * C.group, C), load_run(own_logits + first, C.group, C)
            left = seen
            for turn in range(C.rounds):
                if turn < rounds:
                    view, height, left = next_view(left, frame, level_height, C)
                    maps = maps_of(value, batch, view, head, N, C)
                    for point in tl.static_range(C.group):
                        if C.cameras or point == 0:
                            row = reference_row(first + point, level, C)
                            reference = reference_at(references, batch, view, query, row, N, C)
                        x, _ = to_pixels(xy[2 * point], reference, 0, width, level, C)
                        y, _ = to_pixels(xy[2 * point + 1], reference, 1, height, level, C)
                        pixel, inside, fx, fy = corners(x, y, height, width, C)
                        factors = corner_factors(weight_of(logit[point], top, scale, C), fx, fy, C)
                        totals = _add_sample(totals, maps, start + pixel, inside, factors, width, C)
    at = owner.to(tl.int64) * C.channels
    for chunk in tl.static_range(C.chunks):
        total, channels = totals[chunk], chunk_channels(chunk, tl.program_id(1), C)
        if C.cameras:
            total = tl.where((seen != 0)[:, None], total, 0)
        if C.split > 1:
            total = _sum_parts(total, C)
        total = narrow(tl.where(levels.valid, total, float("nan")), out.dtype.element_ty)
        tl.store(out + at[:, None] + channels, total, in_row(owner >= 0, channels, C))


@triton.jit
def _add_sample(
    totals: tl.tuple,
    maps: tl.tuple,
    pixel: tl.tensor,
    inside: tl.tuple,
    factors: tl.tuple,
    width: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    added = ()
    for chunk in tl.static_range(C.chunks):
        total, rows = totals[chunk], gather(maps, pixel, inside, width, chunk_channels(chunk, tl.program_id(1), C), C)
        for corner in tl.static_range(len(rows)):
            total += factors[corner][:, None] * rows[corner]
        added = added + (total,)
    return added


@triton.jit
def _sum_parts(total: tl.tensor, C: tl.constexpr) -> tl.tensor:
    parts = tl.reshape(total, (C.queries * C.head_group, C.split, C.lanes, C.vector))
    return tl.reshape(tl.broadcast_to(tl.sum(parts, 1, keep_dims=True), parts.shape), total.shape)


class Forward:
    def __init__(self, layout: Layout, config: Config) -> None:
        spec = layout.spec(config)
        self.inputs, self.shape = layout.inputs, layout.problem.output_shape
        self.launch = Launch(forward_kernel, (layout.programs(spec), spec.passes), config.warps, spec)

    def __call__(self, tensors: Tensors) -> Tensor:
        out = tensors.value.new_empty(self.shape)
        self.launch(*self.inputs(tensors), out)
        return out
