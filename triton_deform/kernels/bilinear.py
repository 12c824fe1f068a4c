"""The pixels that a sample touches, and their factors. Corners come as: top left, top right, low left, low right."""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_deform.kernels.arguments import Inputs, Sizes
from triton_deform.kernels.levels import Level
from triton_deform.kernels.registers import widen
from triton_deform.kernels.threads import Owner, in_row


class Corners(NamedTuple):
    """The four pixels around each thread's sample, or the one pixel of a discrete sample."""

    top_left: tl.tensor  # an index among the pixels of all levels
    low_left: tl.tensor
    inside: tl.tuple  # whether each corner is on the map
    x_fraction: tl.tensor
    y_fraction: tl.tensor


class Maps(NamedTuple):
    """The pixels of each thread's head in one view."""

    first_row: tl.tensor  # pointers
    pixel_stride: tl.tensor


@triton.jit
def clamp_coordinate(x: tl.tensor, side: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Make a coordinate small and finite. NaN fails the comparison, so a bilinear sample moves outside the map."""
    if spec.discrete:
        return tl.floor(tl.minimum(tl.where(x > 0, x, 0), (side - 1).to(spec.real)))
    else:
        # A fresh convolution has taps at exactly -1. DCN's own kernels give those no gradient.
        return tl.minimum(tl.where(x > (-1 if spec.windowed else -2), x, -2), side.to(spec.real))


@triton.jit
def split_coordinate(x: tl.tensor) -> tl.tuple:
    """A clamped coordinate's pixel and fraction."""
    whole = tl.floor(x)
    return whole.to(tl.int32), x - whole


@triton.jit
def within(index: tl.tensor, count: tl.tensor) -> tl.tensor:
    """`0 <= index < count` in one comparison: as unsigned numbers, negative ones are past every size."""
    return index.to(tl.uint32) < count.to(tl.uint32)


@triton.jit
def find_corners(x: tl.tensor, y: tl.tensor, level: Level, spec: tl.constexpr) -> Corners:
    column, x_fraction = split_coordinate(clamp_coordinate(x, level.width, spec))
    line, y_fraction = split_coordinate(clamp_coordinate(y, level.height, spec))
    left, top = within(column, level.width), within(line, level.height)
    inside = (top & left,)
    if not spec.discrete:
        right, low = within(column + 1, level.width), within(line + 1, level.height)
        inside = (top & left, top & right, low & left, low & right)
    pixel = level.first_pixel + (line * level.width + column)
    return Corners(pixel, pixel + level.width, inside, x_fraction, y_fraction)


@triton.jit
def corner_factors(weight: tl.tensor, x_fraction: tl.tensor, y_fraction: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    if spec.discrete:
        return (weight,)
    else:
        low = weight * y_fraction
        top = weight - low
        return top - top * x_fraction, top * x_fraction, low - low * x_fraction, low * x_fraction


@triton.jit
def value_maps(inputs: Inputs, owner: Owner, view: tl.tensor, sizes: Sizes, spec: tl.constexpr) -> Maps:
    at = owner.batch * sizes.value_batch_stride + view * sizes.value_view_stride
    at += owner.head.to(tl.int64) * sizes.value_head_stride
    stride = tl.full((), spec.pixel_stride, tl.int64)
    if spec.pixel_stride == 0:
        stride = tl.cast(sizes.value_pixel_stride, tl.int64) * spec.value_unit
    return Maps(inputs.value + at * spec.value_unit, stride)


@triton.jit
def dense_maps(tensor: tl.tensor, plane: tl.tensor, head: tl.tensor, sizes: Sizes, spec: tl.constexpr) -> Maps:
    """The maps in a dense tensor of the value's shape, such as its gradient."""
    first_row = tensor + (plane * sizes.pixels * spec.heads + head) * spec.channels
    return Maps(first_row, tl.full((), spec.heads * spec.channels, tl.int64))


@triton.jit
def corner_pointers(maps: Maps, corners: Corners, channels: tl.tensor) -> tl.tuple:
    """With a constant stride, the load instruction adds the step to the right-hand corners for free."""
    first = maps.first_row[:, None] + channels
    top = first + (corners.top_left.to(tl.int64) * maps.pixel_stride)[:, None]
    low = first + (corners.low_left.to(tl.int64) * maps.pixel_stride)[:, None]
    return top, top + maps.pixel_stride, low, low + maps.pixel_stride


@triton.jit
def gather(maps: Maps, corners: Corners, channels: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """One chunk of each corner's row. One outside the map is zero and is not read."""
    pointers, chunks = corner_pointers(maps, corners, channels), ()
    for corner in tl.static_range(len(corners.inside)):
        mask = in_row(corners.inside[corner], channels, spec)
        chunks = chunks + (widen(tl.load(pointers[corner], mask, other=0), spec),)
    return chunks
