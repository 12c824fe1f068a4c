"""Multi-scale deformable attention and BEVFormer's attention as fused, autotuned Triton kernels."""

from triton_deform import compat, export, nn, tuning
from triton_deform.functional import (
    dcn,
    deformable_aggregation,
    fused_ms_deform_attn,
    ms_deform_attn,
    spatial_cross_attn,
    temporal_self_attn,
)
from triton_deform.integrations import PatchReport, disable, enable, patch, unpatch

__all__ = [
    "PatchReport",
    "compat",
    "dcn",
    "deformable_aggregation",
    "disable",
    "enable",
    "export",
    "fused_ms_deform_attn",
    "ms_deform_attn",
    "nn",
    "patch",
    "spatial_cross_attn",
    "temporal_self_attn",
    "tuning",
    "unpatch",
]
