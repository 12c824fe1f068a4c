"""Which thread does what.

A tensor of shape [threads] holds one scalar for each thread, and a tuple of chunks [threads, vector] holds each
thread's part of a row. Every access is at most 16 bytes along its last axis, so Triton gives them all one layout.
Scalars and rows then meet in registers, with no shared memory and no barrier.
"""

import triton
import triton.language as tl

from triton_deform.kernels.arguments import Sizes
from triton_deform.kernels.levels import Levels, level_at

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def place(levels: Levels, N: Sizes, C: tl.constexpr) -> tl.tuple:
    """Each thread's batch, query and head, and whether it is live. Spare threads repeat the last query."""
    queries = N.queries >> 1
    blocks = (queries + (C.queries - 1)) // C.queries
    program = tl.program_id(0) // (C.heads // C.head_group)
    slot = tl.arange(0, C.threads) // (C.split * C.lanes)
    head = tl.program_id(0) % (C.heads // C.head_group) * C.head_group + slot % C.head_group
    index = program % blocks * C.queries + slot // C.head_group
    query = tl.minimum(index, queries - 1)
    if C.band > 1:
        query = _band_order(query, levels, N, C)
    return (program // blocks).to(tl.int64), query.to(tl.int64), head, index < queries


@triton.jit
def _band_order(index: tl.tensor, levels: Levels, N: Sizes, C: tl.constexpr) -> tl.tensor:
    """Walk each band of rows column by column, so that consecutive indices form a patch.

    It is a permutation without padding, so the host needs no shapes to size the launch.
    """
    if C.pixel_queries:
        _, height, width, first = level_at(index, levels.firsts, levels, C)
    else:
        height, width, first = N.grid_height >> 1, N.grid_width >> 1, 0
    span = tl.maximum(width, 1) * C.band
    top = (index - first) // span * C.band
    rest = index - first - top * width
    rows = tl.maximum(tl.minimum(height - top, C.band), 1)
    return tl.where(levels.valid, first + (top + rest % rows) * width + rest // rows, index)


@triton.jit
def chunk_channels(CHUNK: tl.constexpr, row_pass: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The channels of one of each thread's chunks, [threads, vector].

    Neighbouring rows take their chunks in different orders, so that one load spreads over all cache banks.
    """
    thread = tl.arange(0, C.threads)
    chunk = (CHUNK + thread // (C.split * C.lanes)) % C.chunks
    piece = (row_pass * C.chunks + chunk) * C.lanes + thread % C.lanes
    return piece[:, None] * C.vector + tl.arange(0, C.vector)[None, :]


@triton.jit
def in_row(mask: tl.tensor, channels: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A [threads] mask for a chunk, without the channels past the row's end."""
    mask = mask[:, None]
    if C.channels % (C.chunks * C.lanes * C.vector) != 0:
        mask = mask & (channels < C.channels)
    return mask


@triton.jit
def widen(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if x.dtype == tl.bfloat16 and C.real == tl.float32:
        # As integer work, this is one instruction for each number instead of one and a half.
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(C.real)


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE == tl.bfloat16:
        x = x.to(tl.float32)
        if INTERPRETED:  # The interpreter cuts bits off where a GPU rounds.
            x = tl.where(x == x, (x.to(tl.int32, bitcast=True) + 0x8000).to(tl.float32, bitcast=True), x)
    return x.to(DTYPE)


@triton.jit
def sum_lanes(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Give every lane of a row the sum over those lanes, by shuffles."""
    total = tl.sum(tl.reshape(x, (C.threads // C.lanes, C.lanes)), 1, keep_dims=True)
    return tl.reshape(tl.broadcast_to(total, (C.threads // C.lanes, C.lanes)), (C.threads,))


@triton.jit
def load_run(pointers: tl.tensor, COUNT: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """COUNT consecutive scalars for each thread, in loads of up to 16 bytes."""
    WIDTH: tl.constexpr = min(COUNT, 128 // pointers.dtype.element_ty.primitive_bitwidth)
    run = ()
    for first in tl.static_range(0, COUNT, WIDTH):
        run = run + unstack(widen(tl.load(pointers[:, None] + first + tl.arange(0, WIDTH)[None, :]), C))
    return run


@triton.jit
def unstack(x: tl.tensor) -> tl.tuple:
    if x.shape[1] == 1:
        return (tl.reshape(x, (x.shape[0],)),)
    else:
        low, high = tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))
        return unstack(low) + unstack(high)


@triton.jit
def store_run(pointers: tl.tensor, run: tl.tuple, mask: tl.tensor) -> None:
    """The reverse of `load_run`."""
    WIDTH: tl.constexpr = min(len(run), 128 // pointers.dtype.element_ty.primitive_bitwidth)
    for first in tl.static_range(0, len(run), WIDTH):
        part = narrow(_stack(run, first, WIDTH), pointers.dtype.element_ty)
        tl.store(pointers[:, None] + first + tl.arange(0, WIDTH)[None, :], part, mask[:, None])


@triton.jit
def _stack(run: tl.tuple, FIRST: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    if WIDTH == 1:
        return run[FIRST][:, None]
    else:
        halves = tl.join(_stack(run, FIRST, WIDTH // 2), _stack(run, FIRST + WIDTH // 2, WIDTH // 2))
        return tl.reshape(tl.permute(halves, (0, 2, 1)), (halves.shape[0], WIDTH))


@triton.jit
def repeated(x: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    copies = ()
    for _copy in tl.static_range(COUNT):
        copies = copies + (x,)
    return copies


@triton.jit
def added(xs: tl.tuple, ys: tl.tuple) -> tl.tuple:
    sums = ()
    for index in tl.static_range(len(xs)):
        sums = sums + (xs[index] + ys[index],)
    return sums
