"""The gradient of one tile's 64 pixels from a run of sorted samples: `W[64, K] @ grad_out[K, D]`."""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_deform.kernels.threads import INTERPRETED, unstack, widen


class Run(NamedTuple):
    order: tl.tensor  # Sorted sample i is record order[i]: (x, y, weight, row), as integers.
    records: tl.tensor
    begin: tl.tensor
    end: tl.tensor
    grads: tl.tensor  # pointers to the channels of row 0
    in_row: tl.tensor  # which of those channels exist
    columns: tl.tensor  # of the 64 pixels
    lines: tl.tensor


@triton.jit
def load_block(
    order: tl.tensor, records: tl.tensor, first: tl.tensor, stop: tl.tensor, C: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    """The records of a block of sorted samples. Each is loaded one product ahead, which hides its latency."""
    at = first + tl.arange(0, T.block)
    own = records + tl.load(order + at, at < stop, other=0) * 4
    return tl.load(own[:, None] + tl.arange(0, 4)[None, :], (at < stop)[:, None], other=0)


@triton.jit
def sum_run(run: Run, ahead: tl.tensor, stop: tl.tensor, C: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """`ahead` is the block at the run's beginning. Returns the sum, and the block at its end."""
    if C.real == tl.float64:
        return _sum_one_by_one(run, C, T), ahead
    else:
        total, first = tl.zeros((64, T.channels), tl.float32), run.begin
        while first < run.end:
            x, y, weight, row = unstack(ahead)
            own = first + tl.arange(0, T.block) < run.end
            rows = run.grads[None, :] + row.to(tl.int64)[:, None] * (C.heads * C.channels)
            grad = tl.load(rows, own[:, None] & run.in_row[None, :], other=0)
            first = tl.minimum(first + T.block, run.end)
            ahead = load_block(run.order, run.records, first, stop, C, T)
            weight = tl.where(own, weight, 0)
            total += _product(_spread(x[None, :], y[None, :], weight[None, :], run, C), grad, C, T)
        # A product spreads a NaN or an infinity over the whole tile. Such a run is done again, exactly.
        if tl.sum(total * 0) != 0:
            total = _sum_one_by_one(run, C, T)
        return total, ahead


@triton.jit
def _spread(x: tl.tensor, y: tl.tensor, weight: tl.tensor, run: Run, C: tl.constexpr) -> tl.tensor:
    """The samples' factors on each pixel, from their records' bits."""
    across = _hat(x.to(C.real, bitcast=True) - run.columns[:, None])
    return weight.to(C.real, bitcast=True) * across * _hat(y.to(C.real, bitcast=True) - run.lines[:, None])


@triton.jit
def _hat(distance: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(1 - tl.abs(distance), 0), 1)  # With both bounds, the subtraction clamps for free.


@triton.jit
def _product(spread: tl.tensor, grad: tl.tensor, C: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    """Tensor cores take few bits of a number, so a wider one goes in as a high and a low part."""
    if T.precision == "halves":
        high = spread.to(grad.dtype)
        low = (spread - widen(high, C)).to(grad.dtype)
        if INTERPRETED:  # The interpreter cannot multiply in bf16.
            high, low, grad = widen(high, C), widen(low, C), widen(grad, C)
        return tl.dot(high, grad, tl.dot(low, grad))
    else:
        return tl.dot(spread, widen(grad, C), input_precision=T.precision)


@triton.jit
def _sum_one_by_one(run: Run, C: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    REACH: tl.constexpr = 0 if C.discrete else 1
    total, at = tl.zeros((64, T.channels), C.real), run.begin
    while at < run.end:
        record = run.records + tl.load(run.order + at) * 4
        x, y, weight, row = tl.load(record), tl.load(record + 1), tl.load(record + 2), tl.load(record + 3)
        grad = tl.load(run.grads + row.to(tl.int64) * (C.heads * C.channels), run.in_row, other=0)
        across = run.columns - tl.floor(x.to(C.real, bitcast=True))
        down = run.lines - tl.floor(y.to(C.real, bitcast=True))
        touched = (across >= 0) & (across <= REACH) & (down >= 0) & (down <= REACH)
        total += tl.where(touched[:, None], _spread(x, y, weight, run, C) * widen(grad, C)[None, :], 0)
        at += 1
    return total
