"""From a query's references and offsets to its samples' pixel coordinates."""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_deform.kernels.arguments import Inputs, Sizes
from triton_deform.kernels.levels import Level, Levels, level_at, pick
from triton_deform.kernels.registers import load_reals
from triton_deform.kernels.threads import Owner
from triton_deform.kernels.weights import Softmax, load_weights, prepare_softmax


class Points(NamedTuple):
    """All the points of each thread's query and head in one frame."""

    offsets: tl.tensor  # pointers to the first
    logits: tl.tensor
    softmax: Softmax


class Group(NamedTuple):
    """Up to four points of one level, in registers."""

    first: tl.tensor  # the index of its first point among all
    level: Level
    offsets: tl.tuple  # x, y, x, y, ...
    weights: tl.tuple


class Locations(NamedTuple):
    """For each point of a group, its coordinates in pixels and their derivatives by its offset."""

    x: tl.tuple
    y: tl.tuple
    x_slope: tl.tuple
    y_slope: tl.tuple


@triton.jit
def find_points(
    inputs: Inputs, owner: Owner, frame: tl.tensor, share: tl.tensor, sizes: Sizes, spec: tl.constexpr
) -> Points:
    first = (owner.head * spec.frames + frame) * spec.samples
    offsets = (owner.batch * sizes.offset_batch_stride + owner.query * sizes.offset_query_stride) * spec.offset_unit
    logits = (owner.batch * sizes.logit_batch_stride + owner.query * sizes.logit_query_stride) * spec.logit_unit
    offsets, logits = inputs.offsets + (offsets + first * 2), inputs.logits + (logits + first)
    return Points(offsets, logits, prepare_softmax(logits, share, spec))


@triton.jit
def load_group(points: Points, first: tl.tensor, levels: Levels, spec: tl.constexpr) -> Group:
    first = tl.cast(first, tl.int32)
    level = level_at(first, spec.first_samples, levels, spec)
    offsets = load_reals(points.offsets + 2 * first, 2 * spec.group, spec)
    return Group(first, level, offsets, load_weights(points.logits + first, points.softmax, spec))


@triton.jit
def locate(inputs: Inputs, owner: Owner, view: tl.tensor, group: Group, sizes: Sizes, spec: tl.constexpr) -> Locations:
    level, reference = group.level, ()
    xs, ys, x_slopes, y_slopes = (), (), (), ()
    for point in tl.static_range(spec.group):
        if spec.referenced and (spec.cameras or point == 0):  # Elsewhere a level's points share their reference.
            reference = _load_reference(inputs, owner, view, anchor_of(group, point, spec), sizes, spec)
        x, x_slope = _to_pixels(group.offsets[2 * point], reference, 0, level.width, level, spec)
        y, y_slope = _to_pixels(group.offsets[2 * point + 1], reference, 1, level.height, level, spec)
        xs, ys, x_slopes, y_slopes = xs + (x,), ys + (y,), x_slopes + (x_slope,), y_slopes + (y_slope,)
    return Locations(xs, ys, x_slopes, y_slopes)


@triton.jit
def anchor_of(group: Group, POINT: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """Which of its query's references a point starts from."""
    if spec.cameras:
        return (group.first + POINT) % spec.points[0] % spec.anchors
    else:
        return group.level.number


@triton.jit
def _load_reference(
    inputs: Inputs, owner: Owner, view: tl.tensor, anchor: tl.tensor, sizes: Sizes, spec: tl.constexpr
) -> tl.tuple:
    """(x, y) or (x, y, w, h)."""
    at = owner.batch * sizes.reference_batch_stride + owner.query * sizes.reference_query_stride
    at += view * sizes.reference_view_stride + anchor.to(tl.int64) * sizes.reference_anchor_stride
    return load_reals(inputs.references + at * spec.reference_unit, 4 if spec.box else 2, spec)


@triton.jit
def box_step(level: Level, spec: tl.constexpr) -> tl.tensor:
    """The part of a box's side that an offset of 1 covers."""
    return tl.full((), spec.offset_scale, spec.real) / pick(level.number, spec.points, spec).to(spec.real)


@triton.jit
def _to_pixels(
    offset: tl.tensor, reference: tl.tuple, AXIS: tl.constexpr, side: tl.tensor, level: Level, spec: tl.constexpr
) -> tl.tuple:
    """One coordinate of a sample, in pixels, and its derivative by the offset. Discrete samples floor it."""
    size = side.to(spec.real)
    SHIFT: tl.constexpr = 0.5 if spec.discrete else -0.5
    if not spec.referenced:
        return offset * size + SHIFT, size
    elif spec.box:
        slope = reference[2 + AXIS] * (box_step(level, spec) * size)
        return offset * slope + (reference[AXIS] * size + SHIFT), slope
    else:
        return offset + (reference[AXIS] * size + SHIFT), tl.full((), 1, spec.real)
