"""From a query's references and offsets to its samples: their pixel coordinates and weights.

Several kernels compute the same sample, and must agree on its cell to the last bit: the sort counts it in one and
places it in another. So coordinates use only exactly rounded steps that leave the compiler no choice. Every
multiply-add is an explicit `tl.fma`, and nothing is divided.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_deform.kernels.arguments import Inputs, Sizes
from triton_deform.kernels.levels import Level, Levels, level_at, pick
from triton_deform.kernels.registers import load_reals, widen
from triton_deform.kernels.threads import Owner
from triton_deform.kernels.weights import Softmax, load_weights, prepare_softmax


class Points(NamedTuple):
    """All the points of each thread's query and head in one frame."""

    frame: tl.tensor
    offsets: tl.tensor  # pointers to the first
    logits: tl.tensor
    softmax: Softmax


class Group(NamedTuple):
    """Up to four points of one level, in registers. Shared locations have no offsets, and weights only in a view."""

    points: Points
    first: tl.tensor  # the index of its first point among the frame's
    level: Level
    offsets: tl.tuple  # x, y, x, y, ...
    weights: tl.tuple


class Samples(NamedTuple):
    """A group in one view. For each point: its coordinates in pixels, their derivatives by its offset, its weight."""

    x: tl.tuple
    y: tl.tuple
    x_slope: tl.tuple
    y_slope: tl.tuple
    weights: tl.tuple


@triton.jit
def find_points(
    inputs: Inputs, owner: Owner, frame: tl.tensor, share: tl.tensor, sizes: Sizes, spec: tl.constexpr
) -> Points:
    frame = tl.cast(frame, tl.int32)
    outer = (owner.batch * sizes.logit_batch_stride + owner.query * sizes.logit_query_stride) * spec.logit_unit
    logits = inputs.logits + (outer + owner.head * spec.logit_head_stride)
    if spec.shared:
        offsets = logits  # Nothing reads them.
    else:
        outer = (owner.batch * sizes.offset_batch_stride + owner.query * sizes.offset_query_stride) * spec.offset_unit
        offsets = inputs.offsets + (outer + (owner.head * spec.offset_head_stride + frame * (2 * spec.samples)))
        logits += frame * spec.samples
    return Points(frame, offsets, logits, prepare_softmax(logits, share, spec))


@triton.jit
def load_group(points: Points, first: tl.tensor, levels: Levels, spec: tl.constexpr) -> Group:
    first = tl.cast(first, tl.int32)
    if spec.shared:
        zero = tl.zeros((spec.threads,), spec.real)
        offsets, weights = (zero, zero), (zero,)
    else:
        offsets = load_reals(points.offsets + 2 * first, 2 * spec.group, spec.offset_unit, spec)
        weights = load_weights(points.logits + first, points.softmax, spec)
    return Group(points, first, level_at(first, spec.first_samples, levels, spec), offsets, weights)


@triton.jit
def find_samples(
    inputs: Inputs, owner: Owner, view: tl.tensor, level: Level, group: Group, sizes: Sizes, spec: tl.constexpr
) -> Samples:
    """`level` is the group's as the view has it, so it is empty for a thread that has no camera left."""
    origin, weights = (), group.weights
    xs, ys, x_slopes, y_slopes = (), (), (), ()
    for point in tl.static_range(spec.group):
        if spec.windowed:
            origin = _tap_position(owner, group.first + point, sizes, spec)
        elif spec.referenced and (spec.cameras or point == 0):  # Elsewhere a level's points share their reference.
            origin = load_reference(inputs, owner, view, anchor_of(group, point, spec), sizes, spec)
        x, x_slope = _to_pixels(group.offsets[2 * point], origin, 0, group.level.width, group.level, spec)
        y, y_slope = _to_pixels(group.offsets[2 * point + 1], origin, 1, group.level.height, group.level, spec)
        xs, ys, x_slopes, y_slopes = xs + (x,), ys + (y,), x_slopes + (x_slope,), y_slopes + (y_slope,)
    if spec.shared:
        weight = widen(tl.load(group.points.logits + shared_weight_index(group, view, spec)), spec)
        weights = (tl.where(level.height > 0, weight, 0),)
    return Samples(xs, ys, x_slopes, y_slopes, weights)


@triton.jit
def shared_weight_index(group: Group, view: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Where the weight of head 0 lies in a query's dense (P, N, L, M)."""
    return ((group.points.frame * spec.views + view) * spec.levels + group.first) * spec.heads


@triton.jit
def anchor_of(group: Group, POINT: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """Which of its query's references a point starts from."""
    if spec.shared:
        return group.points.frame
    elif spec.cameras:
        return (group.first + POINT) % spec.points[0] % spec.anchors
    else:
        return group.level.number


@triton.jit
def load_reference(
    inputs: Inputs, owner: Owner, view: tl.tensor, anchor: tl.tensor, sizes: Sizes, spec: tl.constexpr
) -> tl.tuple:
    """(x, y) or (x, y, w, h)."""
    at = owner.batch * sizes.reference_batch_stride + owner.query * sizes.reference_query_stride
    at += (
        tl.cast(view, tl.int64) * sizes.reference_view_stride
        + tl.cast(anchor, tl.int64) * sizes.reference_anchor_stride
    )
    return load_reals(inputs.references + at * spec.reference_unit, 4 if spec.box else 2, spec.reference_unit, spec)


@triton.jit
def _tap_position(owner: Owner, tap: tl.tensor, sizes: Sizes, spec: tl.constexpr) -> tl.tuple:
    """The (x, y) in pixels that a tap of each thread's window reads at an offset of zero."""
    HEIGHT: tl.constexpr = spec.window[0]
    if spec.window[8]:  # The middle tap is left out.
        tap += (tap >= spec.window[1] // 2 * HEIGHT + HEIGHT // 2).to(tl.int32)
    query = owner.query.to(tl.int32)
    x = _along_window(query % sizes.grid_width, tap // HEIGHT, 1, spec)
    return x, _along_window(query // sizes.grid_width, tap % HEIGHT, 0, spec)


@triton.jit
def _along_window(output: tl.tensor, tap: tl.tensor, AXIS: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """AXIS is 0 for y and 1 for x, since the window's sizes, strides, paddings and dilations come as (y, x)."""
    STRIDE: tl.constexpr = spec.window[2 + AXIS]
    PADDING: tl.constexpr = spec.window[4 + AXIS]
    DILATION: tl.constexpr = spec.window[6 + AXIS]
    RADIUS: tl.constexpr = DILATION * (spec.window[AXIS] - 1) // 2
    centre, reach = output * STRIDE + (RADIUS - PADDING), tap * DILATION - RADIUS
    return _fma(reach.to(spec.real), tl.full((), spec.offset_scale, spec.real), centre.to(spec.real))


@triton.jit
def _fma(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    """`x · y + z` with one rounding, where any of the three may be a scalar."""
    x, y = tl.broadcast(x, y)
    x, z = tl.broadcast(x, z)
    return tl.fma(x, tl.broadcast(y, z)[0], z)


@triton.jit
def box_step(level: Level, spec: tl.constexpr) -> tl.tensor:
    """The part of a box's side that an offset of 1 covers."""
    steps = ()
    for number in tl.static_range(spec.levels):
        steps = steps + (tl.full((), spec.offset_scale / spec.points[number], spec.real),)
    return pick(level.number, steps, spec)


@triton.jit
def _to_pixels(
    offset: tl.tensor, origin: tl.tuple, AXIS: tl.constexpr, side: tl.tensor, level: Level, spec: tl.constexpr
) -> tl.tuple:
    """One coordinate of a sample, in pixels, and its derivative by the offset. Discrete samples floor it."""
    size = side.to(spec.real)
    shift = tl.full((), 0.5 if spec.discrete else -0.5, spec.real)
    if spec.windowed:
        slope = tl.full((), spec.offset_scale, spec.real)
        return _fma(offset, slope, origin[AXIS]), slope
    elif not spec.referenced:
        return _fma(offset, size, shift), size
    elif spec.box:
        slope = origin[2 + AXIS] * (box_step(level, spec) * size)
        return _fma(offset, slope, _fma(origin[AXIS], size, shift)), slope
    else:
        return offset + _fma(origin[AXIS], size, shift), tl.full((), 1, spec.real)
