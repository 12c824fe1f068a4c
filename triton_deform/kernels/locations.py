"""From references, offsets and logits to pixel coordinates and weights. This is where the operators differ."""

import triton
import triton.language as tl

from triton_deform.kernels.arguments import Sizes
from triton_deform.kernels.levels import pick
from triton_deform.kernels.threads import load_run

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def point_rows(
    offsets: tl.tensor,
    logits: tl.tensor,
    batch: tl.tensor,
    query: tl.tensor,
    head: tl.tensor,
    frame: tl.tensor,
    N: Sizes,
    C: tl.constexpr,
) -> tl.tuple:
    """Pointers to the first offset and the first logit of each thread."""
    first = (head * C.frames + frame) * C.samples
    offsets += (batch * (N.offset_batch >> 1) + query * (N.offset_query >> 1)) * C.offset_unit + first * 2
    logits += (batch * (N.logit_batch >> 1) + query * (N.logit_query >> 1)) * C.logit_unit + first
    return offsets, logits


@triton.jit
def _exp(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.real == tl.float64:
        return tl.exp(x)
    else:
        return tl.exp2(x * LOG2_E)


@triton.jit
def softmax_terms(logits: tl.tensor, share: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """`top` and `scale`, such that a weight is `exp(logit - top) * scale`, the view's share of the mean included."""
    top, total = tl.zeros((C.threads,), C.real), tl.full((C.threads,), 1, C.real)
    if C.fused:
        top, total = tl.full((C.threads,), float("-inf"), C.real), tl.zeros((C.threads,), C.real)
        for first in range(0, C.samples, C.group):
            run = load_run(logits + first, C.group, C)
            for point in tl.static_range(C.group):
                top = tl.maximum(top, run[point])
        for first in range(0, C.samples, C.group):
            run = load_run(logits + first, C.group, C)
            for point in tl.static_range(C.group):
                total += _exp(run[point] - top, C)
    return top, share / total


@triton.jit
def weight_of(logit: tl.tensor, top: tl.tensor, scale: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.fused:
        logit = _exp(logit - top, C) * scale
    return logit


@triton.jit
def cameras_of(visible: tl.tensor, batch: tl.tensor, query: tl.tensor, N: Sizes, C: tl.constexpr) -> tl.tuple:
    """The views that share each thread's offsets, as bits; the most that any thread has; and a view's share."""
    seen = tl.zeros((C.threads,), tl.int64 if C.rounds > 31 else tl.int32)
    rounds, share = tl.full((), 1, tl.int32), tl.full((C.threads,), 1 / C.frames, C.real)
    if C.cameras:
        flags = visible + batch * (N.visible_batch >> 1) + query * (N.visible_query >> 1)
        count = tl.zeros((C.threads,), tl.int32)
        for camera in tl.static_range(C.rounds):
            flag = tl.load(flags) != 0
            seen |= flag.to(seen.dtype) << camera
            count += flag.to(tl.int32)
            flags += N.visible_view >> 1
        rounds, share = tl.max(count), 1 / tl.maximum(count, 1).to(C.real)
    return seen, rounds, share


@triton.jit
def next_view(seen: tl.tensor, frame: tl.tensor, height: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Each thread's next view, the map's height in it, and the cameras left.

    Threads go through their own cameras side by side, so an unseen camera costs nothing. A thread with none left
    gets an empty map.
    """
    if C.cameras:
        lowest = seen & -seen
        camera = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127  # the exponent of a power of two
        return tl.maximum(camera, 0).to(tl.int64), tl.where(seen != 0, height, 0), seen ^ lowest
    else:
        return tl.cast(frame, tl.int64), height, seen


@triton.jit
def reference_row(sample: tl.tensor, level: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Which of its query's references a sample starts from."""
    if C.cameras:
        level = tl.cast(sample, tl.int32) % C.points[0] % C.rows
    return level


@triton.jit
def reference_at(
    references: tl.tensor,
    batch: tl.tensor,
    view: tl.tensor,
    query: tl.tensor,
    row: tl.tensor,
    N: Sizes,
    C: tl.constexpr,
) -> tl.tuple:
    """(x, y) or (x, y, w, h). The plain operator has none."""
    if C.fused:
        outer = batch * (N.reference_batch >> 1) + view * (N.reference_view >> 1) + query * (N.reference_query >> 1)
        at = (outer + row.to(tl.int64) * (N.reference_row >> 1)) * C.reference_unit
        return load_run(references + at, 4 if C.box else 2, C)
    else:
        return (row,)


@triton.jit
def box_step(level: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The part of a box's side that an offset of 1 covers."""
    return tl.full((), C.offset_scale, C.real) / pick(level, C.points, C).to(C.real)


@triton.jit
def to_pixels(
    offset: tl.tensor, reference: tl.tuple, AXIS: tl.constexpr, side: tl.tensor, level: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """One coordinate of a sample, in pixels, and its derivative by the offset. Discrete samples floor it."""
    size = side.to(C.real)
    SHIFT: tl.constexpr = 0.5 if C.discrete else -0.5
    if not C.fused:
        return offset * size + SHIFT, size
    elif C.box:
        slope = reference[2 + AXIS] * (box_step(level, C) * size)
        return offset * slope + (reference[AXIS] * size + SHIFT), slope
    else:
        return offset + (reference[AXIS] * size + SHIFT), tl.full((), 1, C.real)
