"""DCNv4 keeps a query's points in one row: for each head, K (x, y) pairs and then K weights. Padding may follow."""

from typing import Any

import torch
from torch import Tensor

from triton_deform.ops import private


def unpack(packed: Tensor, heads: int, points: int) -> tuple[Tensor, Tensor]:
    """Views (..., M, K, 2) and (..., M, K), which the kernels read in place."""
    is_eager = not (torch.compiler.is_compiling() or torch.jit.is_tracing() or private.transforms_active())
    if is_eager and packed.requires_grad and torch.is_grad_enabled():
        return _Unpack.apply(packed, heads, points)
    return _views(packed, heads, points)


def pack(pairs: Tensor, weights: Tensor, width: int) -> Tensor:
    """The inverse of `unpack`, with rows of `width` numbers. Their padding is zero."""
    *outer, heads, points = weights.shape
    packed = pairs.new_empty((*outer, width))
    for view, part in zip(_views(packed, heads, points), (pairs, weights), strict=True):
        view.copy_(part)
    if width > heads * points * 3:
        packed[..., heads * points * 3 :].zero_()
    return packed


def _views(packed: Tensor, heads: int, points: int) -> tuple[Tensor, Tensor]:
    by_head = packed[..., : heads * points * 3].unflatten(-1, (heads, points * 3))
    return by_head[..., : points * 2].unflatten(-1, (points, 2)), by_head[..., points * 2 :]


class _Unpack(torch.autograd.Function):
    """It writes the row's gradient once. Autograd would zero and fill a tensor for each slice, and add them up."""

    @staticmethod
    def forward(ctx: Any, packed: Tensor, heads: int, points: int) -> tuple[Tensor, Tensor]:
        ctx.width = packed.shape[-1]
        return _views(packed, heads, points)

    @staticmethod
    def backward(ctx: Any, grad_pairs: Tensor, grad_weights: Tensor) -> tuple[Tensor, None, None]:
        return pack(grad_pairs, grad_weights, ctx.width), None, None
