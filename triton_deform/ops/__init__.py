"""Autograd, `torch.library` and tracing around the backends."""

from triton_deform.ops import flops, lowering  # noqa: F401  They register themselves with torch.
from triton_deform.ops.autograd import DeformableAttention, attend

__all__ = ["DeformableAttention", "attend"]
