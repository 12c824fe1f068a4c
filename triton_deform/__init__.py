"""Multi-scale deformable attention and BEVFormer's attention as fused, autotuned Triton kernels."""

from triton_deform import nn, tuning
from triton_deform.functional import fused_ms_deform_attn, ms_deform_attn, spatial_cross_attn, temporal_self_attn

__all__ = ["fused_ms_deform_attn", "ms_deform_attn", "nn", "spatial_cross_attn", "temporal_self_attn", "tuning"]
