"""The level table, from the host or from GPU memory."""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_deform import problem
from triton_deform.kernels.arguments import Sizes

MAX_SIDE = tl.constexpr(problem.MAX_SIDE)


class Levels(NamedTuple):
    heights: tl.tuple
    widths: tl.tuple
    firsts: tl.tuple  # each level's first pixel
    valid: tl.tensor


@triton.jit
def read_levels(shapes: "tl.tensor | tl.tuple", starts: "tl.tensor | tl.tuple", N: Sizes, C: tl.constexpr) -> Levels:
    """If the tables do not describe the value, every level becomes empty, so that no pixel is touched."""
    heights, widths, firsts = (), (), ()
    total, valid = tl.full((), 0, tl.int64), tl.full((), 1, tl.int1)
    for level in tl.static_range(C.levels):
        if C.host_shapes:
            height, width = shapes[2 * level] >> 1, shapes[2 * level + 1] >> 1
        else:
            height, width = tl.load(shapes + 2 * level), tl.load(shapes + 2 * level + 1)
            valid &= (height > 0) & (height <= MAX_SIDE) & (width > 0) & (width <= MAX_SIDE)
        if C.host_starts:
            valid &= total == starts[level] >> 1
        elif starts is not None:
            valid &= total == tl.load(starts + level)
        heights, widths = heights + (height.to(tl.int32),), widths + (width.to(tl.int32),)
        firsts = firsts + (total.to(tl.int32),)
        total += height.to(tl.int32).to(tl.int64) * width.to(tl.int32)
    if not C.host_shapes:
        valid &= total == N.pixels >> 1
    return Levels(_unless_invalid(heights, valid), _unless_invalid(widths, valid), firsts, valid)


@triton.jit
def _unless_invalid(sides: tl.tuple, valid: tl.tensor) -> tl.tuple:
    kept = ()
    for level in tl.static_range(len(sides)):
        kept = kept + (tl.where(valid, sides[level], 0),)
    return kept


@triton.jit
def level_at(index: tl.tensor, firsts: tl.tuple, levels: Levels, C: tl.constexpr) -> tl.tuple:
    """The level that holds `index`, given each level's first index: its number, height, width and first pixel."""
    number = index * 0
    height, width, first = levels.heights[0] + number, levels.widths[0] + number, number
    for level in tl.static_range(1, C.levels):
        reached = index >= firsts[level]
        number = tl.where(reached, level, number)
        height = tl.where(reached, levels.heights[level], height)
        width = tl.where(reached, levels.widths[level], width)
        first = tl.where(reached, levels.firsts[level], first)
    return number, height, width, first


@triton.jit
def pick(number: tl.tensor, table: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """`table[number]`, for a tuple of the levels and a number that is known only at run time."""
    item = table[0] + number * 0
    for index in tl.static_range(1, C.levels):
        item = tl.where(number == index, table[index], item)
    return item
