"""Sorting a call's samples by the cell that they land in, by counting.

A cell is the square between four pixel centres. An H×W map has (H + 1)·(W + 1), with those that hang over its edges.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from triton_deform.kernels.arguments import Inputs, Sizes, unpack
from triton_deform.kernels.bilinear import clamp_coordinate, split_coordinate, within
from triton_deform.kernels.levels import Levels, pick, read_levels
from triton_deform.kernels.locations import Group, Locations, find_points, load_group, locate
from triton_deform.kernels.registers import load_run, store_run
from triton_deform.kernels.threads import Owner, query_at
from triton_deform.kernels.views import find_cameras

LAST_KEY = tl.constexpr(2**31 - 1)  # of a sample that touches no pixel
STRIP = tl.constexpr(16)  # cells across one strip of a map


class Part(NamedTuple):
    """The heads and planes whose samples are sorted together."""

    first_head: Any
    first_plane: Any
    planes: Any
    cells: Any  # at least as many as one head has in one plane
    slots: Any  # the most (plane, query) pairs that it holds
    walk: Any  # sorted samples that one team sums
    walk_programs: Any  # for each map


class Scratch(NamedTuple):
    """A part's buffers. Those that are None decide which stage of the sort a launch is."""

    counts: Any  # to be counted: one zero, and then one counter for each cell
    bounds: Any  # their running sum: the sorted samples of cell c are bounds[c] to bounds[c + 1]
    ranks: Any  # each sample's place within its cell
    keys: Any  # each sample's cell, for a stable sort that replaces the ranks
    records: Any  # (x, y, weight, query) as integers: sorted, or in the order of the keys
    slots: Any  # for each (plane, query), how many are visible up to it. Unseen ones then take no room


class _Samples(NamedTuple):
    """Each field has one entry for each point of a group."""

    x: tl.tuple
    y: tl.tuple
    weights: tl.tuple
    cells: tl.tuple
    counted: tl.tuple  # whether it touches a pixel


@triton.jit
def first_cells(levels: Levels, spec: tl.constexpr) -> tl.tuple:
    """Each level's first cell, among those of one head in one plane."""
    firsts, total = (), tl.full((), 0, tl.int32)
    for level in tl.static_range(spec.levels):
        firsts = firsts + (total,)
        total += (levels.heights[level] + 1) * (levels.widths[level] + 1)
    return firsts


@triton.jit
def sort_kernel(inputs: Inputs, packed_sizes: Sizes, packed_part: Part, scratch: Scratch, spec: tl.constexpr) -> None:
    """Count the samples of each cell, or write their records, or both. A thread takes one query, head and view."""
    # Find each thread's work. Programs go through blocks of queries fastest, then planes, then heads.
    sizes, part = Sizes(*unpack(packed_sizes)), Part(*unpack(packed_part))
    levels = read_levels(inputs, sizes, spec)
    query_blocks = tl.cdiv(sizes.queries, spec.threads)
    pyramid, index = tl.program_id(0) // query_blocks, tl.program_id(0) % query_blocks * spec.threads
    index += tl.arange(0, spec.threads)
    head, plane = pyramid // part.planes, part.first_plane + pyramid % part.planes
    batch, view = (plane // spec.views).to(tl.int64), (plane % spec.views).to(tl.int64)
    owner = Owner(batch, query_at(index, levels, sizes, spec), part.first_head + head, index < sizes.queries)
    slot, live = (plane - part.first_plane) * sizes.queries + owner.query.to(tl.int32), owner.live
    if spec.cameras:
        flags = inputs.visible + batch * sizes.visible_batch_stride + view * sizes.visible_view_stride
        live &= tl.load(flags + owner.query * sizes.visible_query_stride) != 0
        if scratch.slots is not None:
            slot = tl.load(scratch.slots + slot) - 1
            live &= slot < part.slots
            if tl.max(live.to(tl.int32)) == 0:
                return
    share = find_cameras(inputs, owner, sizes, spec).share
    points = find_points(inputs, owner, (view % spec.frames).to(tl.int32), share, sizes, spec)
    query = owner.query.to(tl.int32)

    for first in range(0, spec.samples, spec.group):
        group = load_group(points, first, levels, spec)
        first_cell = pyramid * part.cells + pick(group.level.number, first_cells(levels, spec), spec)
        locations = locate(inputs, owner, view, group, sizes, spec)
        samples = _find_cells(locations, group, first_cell, live, scratch.keys is None, spec)
        first_sample = ((head * spec.steps + first // spec.group) * part.slots + slot) * spec.group
        if scratch.counts is not None:
            _count(scratch, samples, first_sample, live if scratch.keys is None else owner.live, spec)
        if scratch.records is not None:
            _place(scratch, samples, first_sample, query, live, spec)


@triton.jit
def _find_cells(
    locations: Locations,
    group: Group,
    first_cell: tl.tensor,
    live: tl.tensor,
    IN_STRIPS: tl.constexpr,
    spec: tl.constexpr,
) -> _Samples:
    """Cells are numbered line by line. Within narrow strips, a query's samples lie closer together once sorted."""
    columns, lines = group.level.width + 1, group.level.height + 1
    xs, ys, cells, counted = (), (), (), ()
    for point in tl.static_range(spec.group):
        x = clamp_coordinate(locations.x[point], group.level.width, spec)
        y = clamp_coordinate(locations.y[point], group.level.height, spec)
        column, line = split_coordinate(x)[0] + 1, split_coordinate(y)[0] + 1
        if IN_STRIPS:
            left = column & -STRIP
            cell = left * lines + line * tl.minimum(columns - left, STRIP) + (column - left)
        else:
            cell = line * columns + column
        xs, ys, cells = xs + (x,), ys + (y,), cells + (first_cell + cell,)
        counted = counted + (live & within(column, columns) & within(line, lines),)
    return _Samples(xs, ys, group.weights, cells, counted)


@triton.jit
def _count(scratch: Scratch, samples: _Samples, first_sample: tl.tensor, stores: tl.tensor, spec: tl.constexpr) -> None:
    """Count each sample in its cell, and store its rank or its key."""
    run = ()
    for point in tl.static_range(spec.group):
        cell, counted = samples.cells[point], samples.counted[point]
        rank = tl.atomic_add(scratch.counts + 1 + cell, 1, counted, sem="relaxed")
        run = run + (rank if scratch.keys is None else tl.where(counted, cell, LAST_KEY),)
    store_run((scratch.ranks if scratch.keys is None else scratch.keys) + first_sample, run, stores)


@triton.jit
def _place(
    scratch: Scratch, samples: _Samples, first_sample: tl.tensor, query: tl.tensor, live: tl.tensor, spec: tl.constexpr
) -> None:
    """Write each sample's record. All places are loaded first, since no load may pass a store."""
    BITS: tl.constexpr = scratch.records.dtype.element_ty
    places = ()
    if scratch.keys is None:
        ranks = load_run(scratch.ranks + first_sample, spec.group, live)
    for point in tl.static_range(spec.group):
        if scratch.keys is None:
            places = places + (tl.load(scratch.bounds + samples.cells[point], samples.counted[point]) + ranks[point],)
        else:
            places = places + (first_sample + point,)
    for point in tl.static_range(spec.group):
        x, y, weight = samples.x[point], samples.y[point], samples.weights[point]
        record = (x.to(BITS, bitcast=True), y.to(BITS, bitcast=True), weight.to(BITS, bitcast=True), query.to(BITS))
        store_run(scratch.records + places[point].to(tl.int64) * 4, record, samples.counted[point])
