"""Which views a query samples: one, each frame, or the cameras that see it."""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_deform.kernels.arguments import Inputs, Sizes
from triton_deform.kernels.levels import Level
from triton_deform.kernels.threads import Owner


class Cameras(NamedTuple):
    """Without cameras there is one turn, and `share` is a frame's."""

    seen: tl.tensor  # one bit for each camera that sees the thread's query
    turns: tl.tensor  # the most cameras that any query of the program has
    share: tl.tensor  # of one view in the mean


@triton.jit
def find_cameras(inputs: Inputs, owner: Owner, sizes: Sizes, spec: tl.constexpr) -> Cameras:
    seen = tl.zeros((spec.threads,), tl.int64 if spec.turns > 31 else tl.int32)
    turns, share = tl.full((), 1, tl.int32), tl.full((spec.threads,), 1 / spec.frames, spec.real)
    if spec.cameras:
        flags = inputs.visible + owner.batch * sizes.visible_batch_stride + owner.query * sizes.visible_query_stride
        seen, count = _read_flags(seen, flags, sizes.visible_view_stride, spec)
        turns, share = tl.max(count), 1 / tl.maximum(count, 1).to(spec.real)
    return Cameras(seen, turns, share)


@triton.jit
def flagged_cameras(cameras: Cameras, flags: tl.tensor, owner: Owner, sizes: Sizes, spec: tl.constexpr) -> Cameras:
    """Those of the cameras that a dense (B, N, Q) flags. Each keeps its share."""
    flags += owner.batch * spec.views * sizes.queries + owner.query
    seen, count = _read_flags(cameras.seen * 0, flags, sizes.queries, spec)
    return Cameras(seen, tl.max(count), cameras.share)


@triton.jit
def _read_flags(bits: tl.tensor, flags: tl.tensor, stride: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """Set one bit for each camera's flag, and count them."""
    count = tl.zeros((spec.threads,), tl.int32)
    for camera in tl.static_range(spec.turns):
        flag = tl.load(flags) != 0
        bits |= flag.to(bits.dtype) << camera
        count += flag.to(tl.int32)
        flags += stride
    return bits, count


@triton.jit
def next_view(pending: tl.tensor, frame: tl.tensor, level: Level, spec: tl.constexpr) -> tl.tuple:
    """Each thread's next view, the level as that view has it, and the bits of the cameras still pending.

    Threads go through their own cameras side by side, so an unseen camera costs nothing. A thread with none left
    gets an empty map.
    """
    if spec.cameras:
        lowest = pending & -pending
        camera = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127  # the exponent of a power of two
        level = Level(level.number, tl.where(pending != 0, level.height, 0), level.width, level.first_pixel)
        return tl.maximum(camera, 0).to(tl.int64), level, pending ^ lowest
    else:
        return tl.cast(frame, tl.int64), level, pending


@triton.jit
def if_seen(x: tl.tensor, cameras: Cameras, spec: tl.constexpr) -> tl.tensor:
    """Zero for a query that no camera sees, whatever its inputs hold."""
    if spec.cameras:
        seen = cameras.seen != 0
        x = tl.where(seen if len(x.shape) == 1 else seen[:, None], x, 0)
    return x
