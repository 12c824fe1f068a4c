"""The backward pass of every operator. It recomputes weights and locations, so forward saves only its inputs."""

import triton
import triton.language as tl
from torch import Tensor

from triton_deform.kernels.arguments import Layout, Sizes
from triton_deform.kernels.bilinear import corner_factors, corner_pointers, corners, gather, maps_of
from triton_deform.kernels.binned import BinnedScatter
from triton_deform.kernels.config import Config
from triton_deform.kernels.launch import Launch
from triton_deform.kernels.levels import level_at, read_levels
from triton_deform.kernels.locations import (
    box_step,
    cameras_of,
    next_view,
    point_rows,
    reference_at,
    reference_row,
    softmax_terms,
    to_pixels,
    weight_of,
)
from triton_deform.kernels.threads import (
    added,
    chunk_channels,
    in_row,
    load_run,
    place,
    repeated,
    store_run,
    sum_lanes,
    widen,
)
from triton_deform.problem import Gradients, Needs, Tensors, reference_gradient


@triton.jit
def backward_kernel(
    value: tl.tensor,
    references: tl.tensor,
    offsets: tl.tensor,
    logits: tl.tensor,
    visible: tl.tensor,
    shapes: "tl.tensor | tl.tuple",
    starts: "tl.tensor | tl.tuple",
    N: Sizes,
    grad_out: tl.tensor,
    grad_value: tl.tensor,
    grad_references: tl.tensor,
    grad_offsets: tl.tensor,
    grad_logits: tl.tensor,
    unbinned: tl.tensor,
    C: tl.constexpr,
) -> None:
    """A gradient that is None costs nothing. The others are dense, and the first two are zeroed sums.

    `grad_value` gets four rows of atomics for each sample, or only for the (B, N, Q) that `unbinned` marks.
    `grad_references` has a head axis, so that each of its sums belongs to one thread.
    """
    READS: tl.constexpr = grad_references is not None or grad_offsets is not None or grad_logits is not None
    levels = read_levels(shapes, starts, N, C)
    batch, query, head, live = place(levels, N, C)
    seen, rounds, share = cameras_of(visible, batch, query, N, C)
    lane = tl.arange(0, C.threads) % C.lanes
    owner = (batch * (N.queries >> 1) + query) * C.heads + head
    grad_out += owner * C.channels
    grad = _load_pass(grad_out, 0, live, C)
    zero = tl.zeros((C.threads,), C.real)
    for frame in range(C.frames):
        own_offsets, own_logits = point_rows(offsets, logits, batch, query, head, frame, N, C)
        top, scale = softmax_terms(own_logits, share, C)
        own_first = (owner * C.frames + frame) * C.samples
        kept, expected = repeated(zero, C.group * ((C.steps + C.lanes - 1) // C.lanes)), zero
        for step in tl.range(C.steps, loop_unroll_factor=C.unroll):
            first = step * C.group
            level, level_height, width, start = level_at(first, C.firsts, levels, C)
            xy, logit = load_run(own_offsets + 2 * first, 2 * C.group, C), load_run(own_logits + first, C.group, C)
            d_xy, d_weight, left = repeated(zero, 2 * C.group), repeated(zero, C.group), seen
            for turn in range(C.rounds):
                if turn < rounds:
                    view, height, left = next_view(left, frame, level_height, C)
                    maps, active = maps_of(value, batch, view, head, N, C), live
                    if C.cameras:
                        active &= height > 0
                    plane = batch * (C.frames * C.rounds) + view
                    grad_maps, scatters = grad_value, active
                    if grad_value is not None:
                        grad_maps += (plane * (N.pixels >> 1) * C.heads + head) * C.channels
                    if unbinned is not None:
                        scatters &= tl.load(unbinned + plane * (N.queries >> 1) + query) != 0
                    turn_xy, turn_weight = (), ()
                    for point in tl.static_range(C.group):
                        if C.cameras or point == 0:
                            row = reference_row(first + point, level, C)
                            reference = reference_at(references, batch, view, query, row, N, C)
                            d_reference = repeated(zero, 4 if C.box else 2)
                        x, slope_x = to_pixels(xy[2 * point], reference, 0, width, level, C)
                        y, slope_y = to_pixels(xy[2 * point + 1], reference, 1, height, level, C)
                        pixel, inside, fx, fy = corners(x, y, height, width, C)
                        weight = weight_of(logit[point], top, scale, C)
                        factors, dots = corner_factors(weight, fx, fy, C), repeated(zero, len(inside))
                        for row_pass in range(C.passes):
                            part = grad
                            if C.passes > 1:
                                part = _load_pass(grad_out, row_pass, live, C)
                            if READS:
                                dots = _add_dots(dots, part, row_pass, maps, start + pixel, inside, width, C)
                            if grad_value is not None:
                                _scatter(grad_maps, part, row_pass, start + pixel, inside, scatters, factors, width, C)
                        sampled, d_x, d_y = _slopes(dots, weight, fx, fy, C)
                        turn_xy = turn_xy + (d_x * _finite(slope_x, C), d_y * _finite(slope_y, C))
                        turn_weight = turn_weight + (sampled,)
                        if grad_references is not None:
                            d_x, d_y = d_x * width.to(C.real), d_y * height.to(C.real)
                            d_reference = _add_reference(
                                d_reference, d_x, d_y, xy[2 * point], xy[2 * point + 1], level, C
                            )
                            if C.cameras or point == C.group - 1:
                                at = ((plane * (N.queries >> 1) + query) * C.heads + head) * C.rows + row
                                _flush_reference(grad_references, at, d_reference, active & (lane == 0), C)
                    d_xy, d_weight = added(d_xy, turn_xy), added(d_weight, turn_weight)
            if grad_offsets is not None:
                store_run(grad_offsets + (own_first + first) * 2, _totals(d_xy, seen, C), live & (lane == 0))
            if grad_logits is not None:
                d_weight = _totals(d_weight, seen, C)
                if C.fused:
                    kept = _keep(kept, d_weight, step, lane, C)
                    for point in tl.static_range(C.group):
                        expected += weight_of(logit[point], top, scale, C) * d_weight[point]
                else:
                    store_run(grad_logits + own_first + first, d_weight, live & (lane == 0))
        if grad_logits is not None and C.fused:
            _close_softmax(grad_logits + own_first, own_logits, kept, expected / share, top, scale, seen, live, C)


@triton.jit
def _load_pass(grad_out: tl.tensor, row_pass: tl.tensor, live: tl.tensor, C: tl.constexpr) -> tl.tuple:
    chunks = ()
    for chunk in tl.static_range(C.chunks):
        channels = chunk_channels(chunk, row_pass, C)
        chunks = chunks + (widen(tl.load(grad_out[:, None] + channels, in_row(live, channels, C), other=0), C),)
    return chunks


@triton.jit
def _add_dots(
    dots: tl.tuple,
    grad: tl.tuple,
    row_pass: tl.tensor,
    maps: tl.tuple,
    pixel: tl.tensor,
    inside: tl.tuple,
    width: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """Add `grad · corner`, over each thread's own channels."""
    for chunk in tl.static_range(C.chunks):
        rows, products = gather(maps, pixel, inside, width, chunk_channels(chunk, row_pass, C), C), ()
        for corner in tl.static_range(len(rows)):
            products = products + (tl.sum(rows[corner] * grad[chunk], 1),)
        dots = added(dots, products)
    return dots


@triton.jit
def _scatter(
    grad_maps: tl.tensor,
    grad: tl.tuple,
    row_pass: tl.tensor,
    pixel: tl.tensor,
    inside: tl.tuple,
    scatters: tl.tensor,
    factors: tl.tuple,
    width: tl.tensor,
    C: tl.constexpr,
) -> None:
    for chunk in tl.static_range(C.chunks):
        channels = chunk_channels(chunk, row_pass, C)
        pointers = corner_pointers((grad_maps, tl.full((), C.heads * C.channels, tl.int64)), pixel, width, channels)
        for corner in tl.static_range(len(inside)):
            mask = in_row(inside[corner] & scatters, channels, C)
            # Any other order than "relaxed" puts a memory barrier around every atomic.
            tl.atomic_add(pointers[corner], factors[corner][:, None] * grad[chunk], mask, sem="relaxed")


@triton.jit
def _slopes(dots: tl.tuple, weight: tl.tensor, fx: tl.tensor, fy: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """A sample's gradient by its weight and by its pixel coordinates."""
    if C.discrete:
        return dots[0], tl.zeros_like(fx), tl.zeros_like(fx)
    else:
        top_slope, low_slope = dots[1] - dots[0], dots[3] - dots[2]
        top = dots[0] + fx * top_slope
        slope_y = dots[2] + fx * low_slope - top
        return top + fy * slope_y, weight * (top_slope + fy * (low_slope - top_slope)), weight * slope_y


@triton.jit
def _finite(factor: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A box's factor that is not finite put the sample outside the map. Its gradient is then 0, not 0 · inf."""
    if C.box:
        factor = tl.where(tl.abs(factor) < float("inf"), factor, 0)
    return factor


@triton.jit
def _add_reference(
    total: tl.tuple, d_x: tl.tensor, d_y: tl.tensor, x: tl.tensor, y: tl.tensor, level: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    if C.box:
        step = box_step(level, C)
        return added(total, (d_x, d_y, d_x * step * _finite(x, C), d_y * step * _finite(y, C)))
    else:
        return added(total, (d_x, d_y))


@triton.jit
def _flush_reference(pointer: tl.tensor, at: tl.tensor, parts: tl.tuple, mask: tl.tensor, C: tl.constexpr) -> None:
    for axis in tl.static_range(len(parts)):
        tl.atomic_add(pointer + at * len(parts) + axis, sum_lanes(parts[axis], C), mask, sem="relaxed")


@triton.jit
def _totals(parts: tl.tuple, seen: tl.tensor, C: tl.constexpr) -> tl.tuple:
    totals = ()
    for index in tl.static_range(len(parts)):
        totals = totals + (_if_seen(sum_lanes(parts[index], C), seen, C),)
    return totals


@triton.jit
def _if_seen(x: tl.tensor, seen: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.cameras:
        x = tl.where(seen != 0, x, 0)
    return x


@triton.jit
def _keep(kept: tl.tuple, d_weight: tl.tuple, step: tl.tensor, lane: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The softmax's gradient needs all the weights' first. A row's lanes take turns at holding a step's."""
    updated = ()
    for index in tl.static_range(len(kept)):
        mine = step == index // C.group * C.lanes + lane
        updated = updated + (tl.where(mine, d_weight[index % len(d_weight)], kept[index]),)
    return updated


@triton.jit
def _close_softmax(
    grad_logits: tl.tensor,
    logits: tl.tensor,
    kept: tl.tuple,
    expected: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    seen: tl.tensor,
    live: tl.tensor,
    C: tl.constexpr,
) -> None:
    for slot in tl.static_range(len(kept) // C.group):
        step = slot * C.lanes + tl.arange(0, C.threads) % C.lanes
        first = tl.minimum(step, C.steps - 1) * C.group
        logit, run = load_run(logits + first, C.group, C), ()
        for point in tl.static_range(C.group):
            d_logit = weight_of(logit[point], top, scale, C) * (kept[slot * C.group + point] - expected)
            run = run + (_if_seen(d_logit, seen, C),)
        store_run(grad_logits + first, run, live & (step < C.steps))


class Backward:
    """With `deterministic`, the value gradient is binned whatever the config says."""

    def __init__(self, layout: Layout, config: Config, needs: Needs, deterministic: bool) -> None:
        self.problem, self.inputs, self.needs = layout.problem, layout.inputs, needs
        self.binned = None
        if needs.value and (deterministic or config.algorithm == "binned"):
            self.binned = BinnedScatter(layout, config, deterministic)
        self.atomics = needs.value and (self.binned is None or self.binned.overflows)
        spec = layout.spec(config, backward=True, atomics=self.atomics)
        self.launch = Launch(backward_kernel, (layout.programs(spec), 1), config.warps, spec)
        problem = self.problem
        self.references_shape = (problem.batch, problem.views, problem.queries, problem.heads, spec.rows)

    def __call__(self, tensors: Tensors, grad_out: Tensor) -> Gradients:
        value, references, offsets, logits = tensors.differentiable
        needs, real = self.needs, self.problem.compute_dtype
        grad_out = grad_out.to(value.dtype).contiguous()
        if grad_out.data_ptr() & 15:
            grad_out = grad_out.clone()
        grad_value = value.new_zeros(value.shape, dtype=real) if needs.value else None
        # Binning comes first, so that its scratch memory is free again before the other gradients are allocated.
        unbinned = None if self.binned is None or grad_value is None else self.binned(tensors, grad_out, grad_value)
        grad_references = None
        if references is not None and needs.references:
            grad_references = references.new_zeros((*self.references_shape, references.shape[-1]), dtype=real)
        grad_offsets = offsets.new_empty(offsets.shape) if needs.offsets else None
        grad_logits = logits.new_empty(logits.shape) if needs.logits else None
        if self.atomics or needs.points:
            grads = (grad_value if self.atomics else None, grad_references, grad_offsets, grad_logits)
            self.launch(*self.inputs(tensors), grad_out, *grads, unbinned)
        if references is not None and grad_references is not None:
            grad_references = reference_gradient(references, grad_references.sum(3))
        return None if grad_value is None else grad_value.to(value.dtype), grad_references, grad_offsets, grad_logits
