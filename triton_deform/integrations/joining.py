"""One value (B, S, M, D) from D-FINE's tuple of levels (B, M, D, H·W), which are views of one tensor."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor


def joined(levels: Sequence[Tensor]) -> Tensor:
    """It copies nothing where the levels lie one after another in memory."""
    if not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and _adjoin(levels):
        return _InPlace.apply(*levels)
    return torch.cat([level.permute(0, 3, 1, 2) for level in levels], 1)


def _adjoin(levels: Sequence[Tensor]) -> bool:
    first = levels[0]
    if all(type(level) is Tensor and not level.is_meta for level in levels):
        with suppress(RuntimeError):  # The tensors of `torch.func` have no storage, and others may be too short.
            parts = _whole(levels).permute(0, 2, 3, 1).split([level.shape[3] for level in levels], 3)
            return first.data_ptr() != 0 and all(map(Tensor.is_set_to, parts, levels))
    return False


def _whole(levels: Sequence[Tensor]) -> Tensor:
    first = levels[0].detach().permute(0, 3, 1, 2)
    batch, _, heads, channels = first.shape
    return first.as_strided((batch, sum(level.shape[3] for level in levels), heads, channels), first.stride())


class _InPlace(torch.autograd.Function):
    """Each level gets its part of the gradient, so whatever made the views takes part in the backward pass."""

    @staticmethod
    def forward(ctx: Any, *levels: Tensor) -> Tensor:
        ctx.sizes = [level.shape[3] for level in levels]
        return _whole(levels)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad.permute(0, 2, 3, 1).split(ctx.sizes, 3)
