"""From logits to weights. Without a softmax, the logits are the weights."""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_deform.kernels.registers import load_reals

LOG2_E = tl.constexpr(1.4426950408889634)


class Softmax(NamedTuple):
    """A weight is `exp(logit - top) * scale`, which includes its view's share of the mean."""

    top: tl.tensor
    scale: tl.tensor


@triton.jit
def _exp(x: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    if spec.real == tl.float64:
        return tl.exp(x)
    else:
        return tl.exp2(x * LOG2_E)


@triton.jit
def prepare_softmax(logits: tl.tensor, share: tl.tensor, spec: tl.constexpr) -> Softmax:
    top, total = tl.zeros((spec.threads,), spec.real), tl.full((spec.threads,), 1, spec.real)
    if spec.softmax:
        top, total = tl.full((spec.threads,), float("-inf"), spec.real), tl.zeros((spec.threads,), spec.real)
        for first in range(0, spec.samples, spec.group):
            run = load_reals(logits + first, spec.group, spec)
            for point in tl.static_range(spec.group):
                top = tl.maximum(top, run[point])
        for first in range(0, spec.samples, spec.group):
            run = load_reals(logits + first, spec.group, spec)
            for point in tl.static_range(spec.group):
                total += _exp(run[point] - top, spec)
    return Softmax(top, share / total)


@triton.jit
def load_weights(logits: tl.tensor, softmax: Softmax, spec: tl.constexpr) -> tl.tuple:
    """The weights of the group of points that begins at `logits`."""
    run, weights = load_reals(logits, spec.group, spec), ()
    for point in tl.static_range(spec.group):
        weights = weights + (_exp(run[point] - softmax.top, spec) * softmax.scale if spec.softmax else run[point],)
    return weights
