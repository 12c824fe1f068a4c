"""The pixels that a sample touches, and their factors. Corners come as: top left, top right, low left, low right."""

import triton
import triton.language as tl

from triton_deform.kernels.arguments import Sizes
from triton_deform.kernels.threads import in_row, widen


@triton.jit
def clamp_coordinate(x: tl.tensor, side: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Make a coordinate small and finite. NaN fails the comparison, so a bilinear sample moves outside the map."""
    if C.discrete:
        return tl.floor(tl.minimum(tl.where(x > 0, x, 0), (side - 1).to(C.real)))
    else:
        return tl.minimum(tl.where(x > -2, x, -2), side.to(C.real))


@triton.jit
def corners(x: tl.tensor, y: tl.tensor, height: tl.tensor, width: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The top left pixel's index in its map, which corners are inside, and the fractions along x and y."""
    x, y = clamp_coordinate(x, width, C), clamp_coordinate(y, height, C)
    x0, y0 = tl.floor(x), tl.floor(y)
    column, row = x0.to(tl.int32), y0.to(tl.int32)
    # As unsigned numbers, negative ones are past every size.
    left, top = column.to(tl.uint32) < width.to(tl.uint32), row.to(tl.uint32) < height.to(tl.uint32)
    if C.discrete:
        return row * width + column, (top & left,), x - x0, y - y0
    else:
        right, low = (column + 1).to(tl.uint32) < width.to(tl.uint32), (row + 1).to(tl.uint32) < height.to(tl.uint32)
        return row * width + column, (top & left, top & right, low & left, low & right), x - x0, y - y0


@triton.jit
def corner_factors(weight: tl.tensor, fx: tl.tensor, fy: tl.tensor, C: tl.constexpr) -> tl.tuple:
    if C.discrete:
        return (weight,)
    else:
        low = weight * fy
        top = weight - low
        return top - top * fx, top * fx, low - low * fx, low * fx


@triton.jit
def corner_pointers(maps: tl.tuple, pixel: tl.tensor, width: tl.tensor, channels: tl.tensor) -> tl.tuple:
    """With a constant stride, the load instruction adds the step to the right-hand corners for free."""
    rows, stride = maps[0][:, None] + channels, maps[1]
    top = rows + (pixel.to(tl.int64) * stride)[:, None]
    low = rows + ((pixel + width).to(tl.int64) * stride)[:, None]
    return top, top + stride, low, low + stride


@triton.jit
def maps_of(
    value: tl.tensor, batch: tl.tensor, view: tl.tensor, head: tl.tensor, N: Sizes, C: tl.constexpr
) -> tl.tuple:
    """A pointer to the first pixel of each thread's head, and the stride between pixels."""
    at = batch * (N.value_batch >> 1) + view * (N.value_view >> 1) + head.to(tl.int64) * (N.value_head >> 1)
    stride = tl.full((), C.pixel_stride, tl.int64)
    if C.pixel_stride == 0:
        stride = tl.cast(N.value_pixel >> 1, tl.int64) * C.value_unit
    return value + at * C.value_unit, stride


@triton.jit
def gather(
    maps: tl.tuple, pixel: tl.tensor, inside: tl.tuple, width: tl.tensor, channels: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """One chunk of each corner's row. One outside the map is zero and is not read."""
    pointers = corner_pointers(maps, pixel, width, channels)
    rows = ()
    for corner in tl.static_range(len(inside)):
        rows = rows + (widen(tl.load(pointers[corner], in_row(inside[corner], channels, C), other=0), C),)
    return rows
