"""Autograd and `torch.library` around the backends."""

from triton_deform.ops.autograd import DeformableAttention, attend

__all__ = ["DeformableAttention", "attend"]
