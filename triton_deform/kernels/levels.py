"""The level table, from the host or from GPU memory."""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_deform import problem
from triton_deform.kernels.arguments import Inputs, Sizes, unpack

MAX_SIDE = tl.constexpr(problem.MAX_SIDE)


class Levels(NamedTuple):
    heights: tl.tuple
    widths: tl.tuple
    first_pixels: tl.tuple
    valid: tl.tensor


class Level(NamedTuple):
    number: tl.tensor
    height: tl.tensor
    width: tl.tensor
    first_pixel: tl.tensor


@triton.jit
def read_levels(inputs: Inputs, sizes: Sizes, spec: tl.constexpr) -> Levels:
    """If the tables do not describe the value, every level becomes empty, so that no pixel is touched."""
    sides = _read_table(inputs.shapes, 2 * spec.levels, spec.host_shapes)
    heights, widths, first_pixels = (), (), ()
    total, valid = tl.full((), 0, tl.int64), tl.full((), 1, tl.int1)
    for level in tl.static_range(spec.levels):
        height, width = sides[2 * level], sides[2 * level + 1]
        if not spec.host_shapes:
            valid &= (height > 0) & (height <= MAX_SIDE) & (width > 0) & (width <= MAX_SIDE)
        if inputs.starts is not None:
            valid &= total == _read_table(inputs.starts, spec.levels, spec.host_starts)[level]
        heights, widths = heights + (height.to(tl.int32),), widths + (width.to(tl.int32),)
        first_pixels = first_pixels + (total.to(tl.int32),)
        total += height.to(tl.int32).to(tl.int64) * width.to(tl.int32)
    if not spec.host_shapes:
        valid &= total == sizes.pixels
    return Levels(_unless_invalid(heights, valid), _unless_invalid(widths, valid), first_pixels, valid)


@triton.jit
def _read_table(table: "tl.tensor | tl.tuple", COUNT: tl.constexpr, FROM_HOST: tl.constexpr) -> tl.tuple:
    if FROM_HOST:
        numbers = unpack(table)
    else:
        numbers = ()
        for index in tl.static_range(COUNT):
            numbers = numbers + (tl.load(table + index),)
    return numbers


@triton.jit
def _unless_invalid(sides: tl.tuple, valid: tl.tensor) -> tl.tuple:
    kept = ()
    for level in tl.static_range(len(sides)):
        kept = kept + (tl.where(valid, sides[level], 0),)
    return kept


@triton.jit
def level_at(index: tl.tensor, first_indices: tl.tuple, levels: Levels, spec: tl.constexpr) -> Level:
    """The level that holds `index`, given each level's first index."""
    number = index * 0
    height, width, first_pixel = levels.heights[0] + number, levels.widths[0] + number, number
    for level in tl.static_range(1, spec.levels):
        reached = index >= first_indices[level]
        number = tl.where(reached, level, number)
        height = tl.where(reached, levels.heights[level], height)
        width = tl.where(reached, levels.widths[level], width)
        first_pixel = tl.where(reached, levels.first_pixels[level], first_pixel)
    return Level(number, height, width, first_pixel)


@triton.jit
def pick(number: tl.tensor, table: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    """`table[number]`, for a tuple of the levels and a number that is known only at run time."""
    item = tl.broadcast(table[0], number)[0]
    for index in tl.static_range(1, spec.levels):
        item = tl.where(number == index, table[index], item)
    return item
