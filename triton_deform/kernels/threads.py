"""Which thread does what. docs/kernels.md has a picture.

A tensor of shape [threads] holds one scalar for each thread, and a tuple of chunks [threads, vector] holds each
thread's part of a row. Every access is at most 16 bytes along its last axis, so Triton gives them all one layout.
Scalars and rows then meet in registers, with no shared memory and no barrier.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_deform.kernels.arguments import Sizes
from triton_deform.kernels.levels import Levels, level_at
from triton_deform.kernels.registers import widen


class Owner(NamedTuple):
    """The query and head that each thread works for."""

    batch: tl.tensor
    query: tl.tensor
    head: tl.tensor
    live: tl.tensor  # False for spare threads, which repeat the last query or head


class Row(NamedTuple):
    """A row that is used many times. Its first sweep, which is usually all of it, stays in registers."""

    pointers: tl.tensor
    chunks: tl.tuple


@triton.jit
def lane_index(spec: tl.constexpr) -> tl.tensor:
    return tl.arange(0, spec.threads) % spec.lanes


@triton.jit
def split_index(spec: tl.constexpr) -> tl.tensor:
    """Which of the teams that share a query and head each thread is in."""
    return tl.arange(0, spec.threads) // (spec.line_heads * spec.lanes) % spec.split


@triton.jit
def _line_index(spec: tl.constexpr) -> tl.tensor:
    """Counts the sets of `line_heads` neighbouring heads of one query."""
    return tl.arange(0, spec.threads) // (spec.split * spec.line_heads * spec.lanes)


@triton.jit
def find_owner(levels: Levels, sizes: Sizes, spec: tl.constexpr) -> Owner:
    """Programs go through heads fastest, then blocks of queries, then the batch."""
    HEAD_BLOCKS: tl.constexpr = (spec.heads + spec.program_heads - 1) // spec.program_heads
    query_blocks, block = tl.cdiv(sizes.queries, spec.queries), tl.program_id(0) // HEAD_BLOCKS
    pair = _line_index(spec) * spec.line_heads + tl.arange(0, spec.threads) // spec.lanes % spec.line_heads
    head = tl.program_id(0) % HEAD_BLOCKS * spec.program_heads + pair % spec.program_heads
    index = block % query_blocks * spec.queries + pair // spec.program_heads
    live = index < sizes.queries
    if spec.heads % spec.program_heads != 0:
        head, live = tl.minimum(head, spec.heads - 1), live & (head < spec.heads)
    return Owner((block // query_blocks).to(tl.int64), query_at(index, levels, sizes, spec), head, live)


@triton.jit
def output_row(owner: Owner, sizes: Sizes, spec: tl.constexpr) -> tl.tensor:
    """The owner's index in a dense (B, Q, M)."""
    return (owner.batch * sizes.queries + owner.query) * spec.heads + owner.head


@triton.jit
def query_at(index: tl.tensor, levels: Levels, sizes: Sizes, spec: tl.constexpr) -> tl.tensor:
    """Walk each band of lines column by column, so that consecutive indices form a patch of queries.

    It is a permutation without padding, so the host needs no shapes to size the launch.
    """
    index = tl.minimum(index, sizes.queries - 1)
    if spec.band > 1:
        if spec.pixel_queries:
            _, height, width, first = level_at(index, levels.first_pixels, levels, spec)
        else:
            height, width, first = sizes.grid_height, sizes.grid_width, 0
        top = (index - first) // (tl.maximum(width, 1) * spec.band) * spec.band
        rest = index - first - top * width
        lines = tl.maximum(tl.minimum(height - top, spec.band), 1)
        index = tl.where(levels.valid, first + (top + rest % lines) * width + rest // lines, index)
    return index.to(tl.int64)


@triton.jit
def chunk_channels(CHUNK: tl.constexpr, sweep: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The channels of one of each thread's chunks, [threads, vector].

    A head's rows all lie in the same cache banks. So neighbouring teams take neighbouring heads until those fill a
    cache line, and further teams take their chunks in another order. One load then spreads over all banks.
    """
    chunk = (CHUNK + _line_index(spec)) % spec.chunks
    piece = (sweep * spec.chunks + chunk) * spec.lanes + lane_index(spec)
    return piece[:, None] * spec.vector + tl.arange(0, spec.vector)[None, :]


@triton.jit
def in_row(mask: tl.tensor, channels: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """A [threads] mask for a chunk, without the channels past the row's end."""
    mask = mask[:, None]
    if spec.channels % (spec.chunks * spec.lanes * spec.vector) != 0:
        mask = mask & (channels < spec.channels)
    return mask


@triton.jit
def load_row(row: tl.tensor, sweep: tl.tensor, mask: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """Each thread's chunks of the row that it points to, or zeros."""
    chunks = ()
    for chunk in tl.static_range(spec.chunks):
        channels = chunk_channels(chunk, sweep, spec)
        chunks = chunks + (widen(tl.load(row[:, None] + channels, in_row(mask, channels, spec), other=0), spec),)
    return chunks


@triton.jit
def sweep_of(row: Row, sweep: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    if spec.sweeps > 1:
        return load_row(row.pointers, sweep, tl.full((spec.threads,), 1, tl.int1), spec)
    else:
        return row.chunks


@triton.jit
def sum_lanes(x: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Give every lane of a team the sum over those lanes, by shuffles."""
    teams = tl.reshape(x, (spec.threads // spec.lanes, spec.lanes))
    return tl.reshape(tl.broadcast_to(tl.sum(teams, 1, keep_dims=True), teams.shape), x.shape)


@triton.jit
def sum_split(chunk: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Give every team the sum over the teams that share its query and head."""
    LINE_THREADS: tl.constexpr = spec.line_heads * spec.lanes
    teams = tl.reshape(chunk, (spec.threads // spec.split // LINE_THREADS, spec.split, LINE_THREADS, spec.vector))
    return tl.reshape(tl.broadcast_to(tl.sum(teams, 1, keep_dims=True), teams.shape), chunk.shape)
