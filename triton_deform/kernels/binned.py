"""The value gradient with few atomics: sort the samples by tile, then sum each tile with a matrix product.

A tile is 7×7 cells, whose samples touch 8×8 pixels. For a run of K samples in one tile of one head, the pixels'
gradient is `W[64, K] @ grad_out[K, D]`, with `W = weight · hat(x − X) · hat(y − Y)` built in registers. The run then
adds 64 rows to memory instead of 4·K.

A program takes a fixed piece of the sorted samples, so the load is even wherever they land.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from triton_deform.kernels.arguments import Layout, Sizes, pack
from triton_deform.kernels.bilinear import clamp_coordinate
from triton_deform.kernels.config import Config, power_of_two
from triton_deform.kernels.launch import Launch, dot_precision
from triton_deform.kernels.levels import Levels, level_at, pick, read_levels
from triton_deform.kernels.locations import (
    cameras_of,
    point_rows,
    reference_at,
    reference_row,
    softmax_terms,
    to_pixels,
    weight_of,
)
from triton_deform.kernels.threads import load_run, store_run
from triton_deform.kernels.tile_product import Run, load_block, sum_run
from triton_deform.problem import SCA, Tensors

CELLS = tl.constexpr(7)
CARRY = tl.constexpr(4)  # The deterministic phases: this one, then the colours 0 to 3.
BIN_THREADS = 128  # rows for each program of `bin_kernel`
PIECE = 1024  # samples for each program of `tile_kernel`
SORT_SAMPLES = 2**22  # The most that are sorted at once. Each takes about 46 bytes of scratch memory.
CAMERAS_BINNED = 1.25  # for each query, on average. Any more go to direct atomics, except in deterministic mode.


class BinSpec(NamedTuple):
    piece: int
    block: int  # samples in one matrix product
    channels: int  # for each program
    precision: str
    outside: int  # the key of a sample that touches no pixel, which sorts last


class BinSizes(NamedTuple):
    """Each is `pack`ed. A row is one (batch, view, query), and a plane one (batch, view)."""

    rows: int  # in one sort
    all_rows: int
    planes: int  # the most that one sort meets
    tiles: int  # at least as many as a plane has


@triton.jit
def _first_tiles(levels: Levels, C: tl.constexpr) -> tl.tuple:
    firsts, total = (), tl.full((), 0, tl.int32)
    for level in tl.static_range(C.levels):
        firsts = firsts + (total,)
        total += (levels.heights[level] // CELLS + 1) * (levels.widths[level] // CELLS + 1)
    return firsts


@triton.jit(do_not_specialize=["first_row"])
def bin_kernel(
    value: tl.tensor,
    references: tl.tensor,
    offsets: tl.tensor,
    logits: tl.tensor,
    visible: tl.tensor,
    shapes: "tl.tensor | tl.tuple",
    starts: "tl.tensor | tl.tuple",
    N: Sizes,
    B: BinSizes,
    first_row: int,
    listed_rows: tl.tensor,
    keys: tl.tensor,
    records: tl.tensor,
    C: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Write each sample's key and its record (x, y, weight, row), ordered by head, point and row.

    The key leaves out the head, to fit 16 bits and halve the sort's passes. A stable sort keeps heads apart anyway.
    """
    levels = read_levels(shapes, starts, N, C)
    tile_levels = Levels(levels.heights, levels.widths, _first_tiles(levels, C), levels.valid)
    head = tl.program_id(0) % C.heads
    slot = tl.program_id(0) // C.heads * C.threads + tl.arange(0, C.threads)
    stored = slot < B.rows >> 1
    if C.cameras:
        row = tl.load(listed_rows + slot, stored, other=0)
    else:
        row = first_row + slot.to(tl.int64)
    real = row < B.all_rows >> 1
    row = tl.where(real, row, 0).to(tl.int32)
    plane, query = row // (N.queries >> 1), (row % (N.queries >> 1)).to(tl.int64)
    batch, view = (plane // (C.frames * C.rounds)).to(tl.int64), plane % (C.frames * C.rounds)
    own_offsets, own_logits = point_rows(offsets, logits, batch, query, head, view % C.frames, N, C)
    top, scale = softmax_terms(own_logits, cameras_of(visible, batch, query, N, C)[2], C)
    BITS: tl.constexpr = records.dtype.element_ty
    plane_key = (plane % (B.planes >> 1)).to(tl.int64) * (B.tiles >> 1)
    for first in range(0, C.samples, C.group):
        level, height, width, first_tile = level_at(first, C.firsts, tile_levels, C)
        xy, logit = load_run(own_offsets + 2 * first, 2 * C.group, C), load_run(own_logits + first, C.group, C)
        for point in tl.static_range(C.group):
            if C.cameras or point == 0:
                source = reference_row(first + point, level, C)
                reference = reference_at(references, batch, view.to(tl.int64), query, source, N, C)
            x = clamp_coordinate(to_pixels(xy[2 * point], reference, 0, width, level, C)[0], width, C)
            y = clamp_coordinate(to_pixels(xy[2 * point + 1], reference, 1, height, level, C)[0], height, C)
            # Cells are counted from the one that hangs over the map's top left corner.
            column, line = tl.floor(x).to(tl.int32) + 1, tl.floor(y).to(tl.int32) + 1
            touches = real & (column >= 0) & (column <= width) & (line >= 0) & (line <= height)
            key = plane_key + (first_tile + line // CELLS * (width // CELLS + 1) + column // CELLS)
            at = (head * C.samples + first + point) * (B.rows >> 1) + slot
            tl.store(keys + at, tl.where(touches, key, T.outside), stored)
            weight = weight_of(logit[point], top, scale, C)
            record = (x.to(BITS, bitcast=True), y.to(BITS, bitcast=True), weight.to(BITS, bitcast=True), row.to(BITS))
            store_run(records + at * 4, record, stored & touches)


@triton.jit(do_not_specialize=["phase"])
def tile_kernel(
    shapes: "tl.tensor | tl.tuple",
    starts: "tl.tensor | tl.tuple",
    N: Sizes,
    B: BinSizes,
    keys: tl.tensor,
    order: tl.tensor,
    records: tl.tensor,
    grad_out: tl.tensor,
    grad_value: tl.tensor,
    carries: tl.tensor,
    phase: int,
    C: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Add each run in a piece of the sorted samples to `grad_value`.

    With `carries` it is deterministic. In the first phase, a run that began in an earlier piece stores its sum there.
    Then tiles go by colour, so that no two in a launch share a pixel, and a run's first program adds the carries in
    order.
    """
    levels = read_levels(shapes, starts, N, C)
    first_tiles = _first_tiles(levels, C)
    per_head = C.samples * (B.rows >> 1)
    count = C.heads * per_head
    base = tl.program_id(0) * T.piece
    piece = base + tl.arange(0, T.piece)
    piece_keys = tl.load(keys + piece, piece < count, other=T.outside)
    piece_order = tl.load(order + piece, piece < count, other=0).to(tl.int32)
    stop = base + tl.sum((piece_keys != T.outside).to(tl.int32))
    last = stop  # No run is begun from here on.
    if carries is not None:
        last = tl.where(phase == CARRY, tl.minimum(stop, base + 1), stop)
    channels = tl.program_id(1) * T.channels + tl.arange(0, T.channels)
    begin, ahead = base, load_block(order, records, base, stop, C, T)
    while begin < last:
        key, leader = tl.load(keys + begin), tl.load(order + begin).to(tl.int32)
        head = leader // per_head
        end = begin + tl.sum(_in_run(piece_keys, piece_order, key, head, per_head).to(tl.int32))
        tile = (key.to(tl.int64) % (B.tiles >> 1)).to(tl.int32)
        level, height, width, start = level_at(tile, first_tiles, levels, C)
        tile -= pick(level, first_tiles, C)
        across, down = tile % (width // CELLS + 1), tile // (width // CELLS + 1)
        wanted = begin < last
        if carries is not None:
            continued = _run_at(keys, order, begin - 1, count, key, head, per_head)
            wanted = tl.where(continued, phase == CARRY, phase == across % 2 + down % 2 * 2)
        if wanted:
            columns, lines = across * CELLS - 1 + tl.arange(0, 64) % 8, down * CELLS - 1 + tl.arange(0, 64) // 8
            plane = tl.load(records + leader * 4 + 3).to(tl.int64) // (N.queries >> 1)
            # A record's row counts the views, which grad_out does not have.
            shift = (plane // (C.frames * C.rounds) - plane) * (N.queries >> 1)
            grads = grad_out + (shift * C.heads + head) * C.channels + channels
            run = Run(order, records, begin, end, grads, channels < C.channels, columns.to(C.real), lines.to(C.real))
            total, ahead = sum_run(run, ahead, stop, C, T)
            if carries is not None:
                total = _carry(total, carries, phase, keys, order, count, key, head, per_head, T)
                height = tl.where(phase == CARRY, 0, height)  # A carry is only stored.
            inside = (columns >= 0) & (columns < width) & (lines >= 0) & (lines < height)
            at = ((plane * (N.pixels >> 1) + start + lines * width + columns) * C.heads + head) * C.channels
            mask = inside[:, None] & (channels < C.channels)[None, :]
            tl.atomic_add(grad_value + at[:, None] + channels[None, :], total, mask, sem="relaxed")
        elif carries is not None:
            ahead = load_block(order, records, end, stop, C, T)
        begin = end


@triton.jit
def _in_run(keys: tl.tensor, order: tl.tensor, key: tl.tensor, head: tl.tensor, per_head: tl.tensor) -> tl.tensor:
    return (keys == key) & (order >= head * per_head) & (order < (head + 1) * per_head)


@triton.jit
def _run_at(
    keys: tl.tensor,
    order: tl.tensor,
    at: tl.tensor,
    count: tl.tensor,
    key: tl.tensor,
    head: tl.tensor,
    per_head: tl.tensor,
) -> tl.tensor:
    exists = (at >= 0) & (at < count)
    return _in_run(tl.load(keys + at, exists, other=-1), tl.load(order + at, exists, other=-1), key, head, per_head)


@triton.jit
def _carry(
    total: tl.tensor,
    carries: tl.tensor,
    phase: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    key: tl.tensor,
    head: tl.tensor,
    per_head: tl.tensor,
    T: tl.constexpr,
) -> tl.tensor:
    piece = tl.program_id(0)
    carries += tl.program_id(1).to(tl.int64) * tl.num_programs(0) * (64 * T.channels)
    cells = tl.arange(0, 64)[:, None] * T.channels + tl.arange(0, T.channels)[None, :]
    if phase == CARRY:
        tl.store(carries + piece.to(tl.int64) * (64 * T.channels) + cells, total)
    else:
        piece += 1
        while _run_at(keys, order, piece * T.piece, count, key, head, per_head):
            total += tl.load(carries + piece.to(tl.int64) * (64 * T.channels) + cells)
            piece += 1
    return total


class BinnedScatter:
    """Adds the value gradient to a zeroed buffer. Nothing here waits for the GPU."""

    def __init__(self, layout: Layout, config: Config, deterministic: bool) -> None:
        problem = layout.problem
        self.layout, self.deterministic = layout, deterministic
        planes, per_row = problem.batch * problem.views, problem.heads * problem.samples
        self.covered = all_rows = planes * problem.queries
        if problem.operator == SCA and not deterministic:
            self.covered = min(all_rows, int(CAMERAS_BINNED * problem.batch * problem.queries))
        self.overflows = self.covered < all_rows
        # Half of a large call at a time needs less memory than the locations and weights that fusion saves.
        samples = self.covered * per_row
        self.rows = -(-self.covered // max(-(-samples // SORT_SAMPLES), 1 + (4 * samples > SORT_SAMPLES)))
        self.count = self.rows * per_row

        cells = CELLS.value
        if problem.shapes is None:
            tiles = problem.pixels // (cells - 1) + 2 * len(problem.points) + 1  # enough even for maps of one line
        else:
            tiles = sum((height // cells + 1) * (width // cells + 1) for height, width in problem.shapes)
        if problem.operator != SCA:
            planes = min(planes, self.rows // problem.queries + 2)
        key_types = (torch.int16, torch.int32, torch.int64)
        self.key_type = next(dtype for dtype in key_types if planes * tiles <= torch.iinfo(dtype).max)
        self.record_type = torch.int64 if problem.compute_dtype == torch.float64 else torch.int32
        self.sizes = BinSizes(*map(pack, (self.rows, all_rows, planes, tiles)))

        spec = layout.spec(Config())._replace(threads=BIN_THREADS)
        channels = min(max(power_of_two(problem.channels), 16), 64)
        tile_spec = BinSpec(
            PIECE, max(config.block, 16), channels, dot_precision(problem.dtypes[0]), torch.iinfo(self.key_type).max
        )
        pieces, blocks = -(-self.count // PIECE), -(-problem.channels // channels)
        self.carries_shape = (blocks, pieces, 64, channels)
        programs = -(-self.rows // spec.threads) * problem.heads
        self.bin = Launch(bin_kernel, (programs, 1), 4, spec, tile_spec._replace(block=0))  # one kernel for every block
        self.tile = Launch(tile_kernel, (pieces, blocks), 4, spec, tile_spec)

    def __call__(self, tensors: Tensors, grad_out: Tensor, grad_value: Tensor) -> Tensor | None:
        """Returns the (B, N, Q) that did not fit, if there can be any."""
        inputs, device = self.layout.inputs(tensors), grad_out.device
        keys = torch.empty(self.count, dtype=self.key_type, device=device)
        records = torch.empty(self.count, 4, dtype=self.record_type, device=device)
        carries = grad_value.new_empty(self.carries_shape) if self.deterministic else None
        ranks = None if tensors.visible is None else tensors.visible.flatten().cumsum(0)
        firsts = range(0, self.covered, self.rows)
        for first in firsts:
            listed = None
            if ranks is not None:  # The rows that a camera sees, in order, and then one past the end.
                listed = torch.searchsorted(ranks, torch.arange(first + 1, first + self.rows + 1, device=device))
            self.bin(*inputs, self.sizes, first, listed, keys, records)
            by_tile = keys.sort(stable=True)
            for phase in (CARRY.value, 0, 1, 2, 3) if self.deterministic else (0,):
                self.tile(*inputs[5:], self.sizes, *by_tile, records, grad_out, grad_value, carries, phase)
            del by_tile
        return ranks > len(firsts) * self.rows if ranks is not None and self.overflows else None
