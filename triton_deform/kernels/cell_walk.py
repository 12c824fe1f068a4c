"""The value gradient from samples that are sorted by cell.

Each team walks a fixed number of them, so the load is even wherever they land. It holds the sums of a cell's four
pixels in registers, and adds one to memory only when it leaves that pixel behind. A cell's two columns are held as the
even one and the odd one, so a step to the next cell keeps the column that both share. That leaves two rows of atomics
for each cell, where the direct way has four for each sample.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from triton_deform.kernels.arguments import Inputs, Sizes, unpack
from triton_deform.kernels.bilinear import Maps, corner_factors, dense_maps, split_coordinate, within
from triton_deform.kernels.cell_sort import Part, first_cells
from triton_deform.kernels.levels import Level, pick, read_levels
from triton_deform.kernels.registers import load_run, repeated
from triton_deform.kernels.threads import chunk_channels, in_row, lane_index, load_row


class Sorted(NamedTuple):
    records: Any  # (x, y, weight, query) as integers
    bounds: Any  # The sorted samples of cell c are bounds[c] to bounds[c + 1].
    order: Any  # Sorted sample i is record order[i]. It is None if the records themselves are sorted.


class Carries(NamedTuple):
    """In deterministic mode, the sums that each team still holds at the end of its walk. Otherwise both are None."""

    rows: Any  # (corners, teams): the index of the row that each sum belongs to, or -1
    sums: Any  # (corners, teams, D)


@triton.jit
def walk_kernel(
    inputs: Inputs,
    packed_sizes: Sizes,
    packed_part: Part,
    samples: Sorted,
    grad_out: tl.tensor,
    grad_value: tl.tensor,
    carries: Carries,
    spec: tl.constexpr,
) -> None:
    """Add the samples of one part to `grad_value`. A program takes consecutive samples of one map."""
    # Find the program's map, and each team's samples.
    TEAMS: tl.constexpr = spec.threads // spec.lanes
    sizes, part = Sizes(*unpack(packed_sizes)), Part(*unpack(packed_part))
    levels = read_levels(inputs, sizes, spec)
    map_index, block = tl.program_id(0) // part.walk_programs, tl.program_id(0) % part.walk_programs
    pyramid, number = map_index // spec.levels, map_index % spec.levels
    height, width = pick(number, levels.heights, spec), pick(number, levels.widths, spec)
    level = Level(number, height, width, pick(number, levels.first_pixels, spec))
    bounds = samples.bounds + pyramid * part.cells + pick(number, first_cells(levels, spec), spec)
    begin, end = tl.load(bounds) + block * TEAMS * part.walk, tl.load(bounds + (height + 1) * (width + 1))
    if begin >= end:
        return
    team, steps = tl.arange(0, spec.threads) // spec.lanes, tl.minimum(part.walk, tl.cdiv(end - begin, TEAMS))
    position = begin + team * steps
    stop = tl.minimum(position + steps, end)
    head, plane = part.first_head + pyramid // part.planes, (part.first_plane + pyramid % part.planes).to(tl.int64)
    grad_out += (plane // spec.views * sizes.queries * spec.heads + head) * spec.channels
    maps = dense_maps(grad_value, plane, head, sizes, spec)

    # Walk. A record is loaded one step early, because its row of `grad_out` cannot be asked for without it.
    CORNERS: tl.constexpr = 1 if spec.discrete else 4
    pixels = repeated(tl.full((spec.threads,), -1, tl.int32), CORNERS)
    sums = repeated(repeated(tl.zeros((spec.threads, spec.vector), spec.real), spec.chunks), CORNERS)
    upcoming = _load_record(samples, position, stop)
    while steps > 0:
        record, exists = upcoming, position < stop
        row = grad_out + record[3].to(tl.int64) * (spec.heads * spec.channels)
        grad = load_row(row, tl.program_id(1), exists, spec)
        position, steps = position + 1, steps - 1
        upcoming = _load_record(samples, position, stop)
        touched, factors = _decode(record, exists, level, spec)
        sums = _accumulate(maps, pixels, sums, touched, factors, grad, spec)
        pixels = touched

    # Hand over what is still held.
    for corner in tl.static_range(CORNERS):
        if carries.rows is None:
            _flush(maps, pixels[corner], sums[corner], pixels[corner] >= 0, spec)
        else:
            at = (corner * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * TEAMS + team
            _carry(
                carries,
                at,
                (plane * sizes.pixels + pixels[corner]) * spec.heads + head,
                pixels[corner] >= 0,
                sums[corner],
                spec,
            )


@triton.jit
def _load_record(samples: Sorted, position: tl.tensor, stop: tl.tensor) -> tl.tuple:
    at, exists = position.to(tl.int64), position < stop
    if samples.order is not None:
        at = tl.load(samples.order + at, exists)
    return load_run(samples.records + at * 4, 4, exists)


@triton.jit
def _decode(record: tl.tuple, exists: tl.tensor, level: Level, spec: tl.constexpr) -> tl.tuple:
    """A sample's pixels, or -1 off the map, and their factors, as: top even, top odd, low even, low odd."""
    column, x_fraction = split_coordinate(record[0].to(spec.real, bitcast=True))
    line, y_fraction = split_coordinate(record[1].to(spec.real, bitcast=True))
    weight, top = record[2].to(spec.real, bitcast=True), level.first_pixel + line * level.width
    if spec.discrete:
        return (tl.where(exists & within(column, level.width), top + column, -1),), (weight,)
    else:
        columns, pixels = ((column + 1) & -2, column | 1), ()
        for below in tl.static_range(2):
            on_map = exists & within(line + below, level.height)
            for odd in tl.static_range(2):
                pixel = top + below * level.width + columns[odd]
                pixels = pixels + (tl.where(on_map & within(columns[odd], level.width), pixel, -1),)
        odd_share = tl.where(column == columns[1], 1 - x_fraction, x_fraction)
        return pixels, corner_factors(weight, odd_share, y_fraction, spec)


@triton.jit
def _accumulate(
    maps: Maps, held: tl.tuple, sums: tl.tuple, touched: tl.tuple, factors: tl.tuple, grad: tl.tuple, spec: tl.constexpr
) -> tl.tuple:
    """Flush each sum whose pixel the sample leaves behind, and add the sample. A NaN stays in its own pixels."""
    for corner in tl.static_range(len(held)):  # With all flushes first, no sum needs a second set of registers.
        _flush(maps, held[corner], sums[corner], (touched[corner] != held[corner]) & (held[corner] >= 0), spec)
    updated = ()
    for corner in tl.static_range(len(held)):
        moves, chunks = touched[corner] != held[corner], ()
        for chunk in tl.static_range(spec.chunks):
            kept = tl.where(moves[:, None], 0, sums[corner][chunk])
            chunks = chunks + (kept + factors[corner][:, None] * grad[chunk],)
        updated = updated + (chunks,)
    return updated


@triton.jit
def _flush(maps: Maps, pixel: tl.tensor, chunks: tl.tuple, mask: tl.tensor, spec: tl.constexpr) -> None:
    for chunk in tl.static_range(spec.chunks):
        channels = chunk_channels(chunk, tl.program_id(1), spec)
        pointers = maps.first_row + channels + (pixel.to(tl.int64) * maps.pixel_stride)[:, None]
        tl.atomic_add(pointers, chunks[chunk], in_row(mask, channels, spec), sem="relaxed")


@triton.jit
def _carry(
    carries: Carries, at: tl.tensor, row: tl.tensor, mask: tl.tensor, chunks: tl.tuple, spec: tl.constexpr
) -> None:
    tl.store(carries.rows + at, row, mask & (lane_index(spec) == 0))
    for chunk in tl.static_range(spec.chunks):
        channels = chunk_channels(chunk, tl.program_id(1), spec)
        tl.store(carries.sums + at[:, None] * spec.channels + channels, chunks[chunk], in_row(mask, channels, spec))
