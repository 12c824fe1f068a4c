"""Stand-ins for compiled extensions, and the call signatures that their users have."""

from triton_deform.compat.dcnv4 import DCNv4Function
from triton_deform.compat.dcnv4_layer import DCNv4
from triton_deform.compat.flash_deform_attn import FlashDeformAttnFunction
from triton_deform.compat.functions import (
    MSDeformAttnFunction,
    MultiScaleDeformableAttnFunction,
    MultiScaleDeformableAttnFunction_fp16,
    MultiScaleDeformableAttnFunction_fp32,
    ms_deform_attn_core_pytorch,
    multi_scale_deformable_attention,
    multi_scale_deformable_attention_v2,
    multi_scale_deformable_attn_pytorch,
)
from triton_deform.compat.installing import EXTENSIONS, install, uninstall
from triton_deform.compat.mmcv import mmcv_ms_deform_attn_backward
from triton_deform.compat.ms_deform_attn import ms_deform_attn_backward, ms_deform_attn_forward

__all__ = [
    "EXTENSIONS",
    "DCNv4",
    "DCNv4Function",
    "FlashDeformAttnFunction",
    "MSDeformAttnFunction",
    "MultiScaleDeformableAttnFunction",
    "MultiScaleDeformableAttnFunction_fp16",
    "MultiScaleDeformableAttnFunction_fp32",
    "install",
    "mmcv_ms_deform_attn_backward",
    "ms_deform_attn_backward",
    "ms_deform_attn_core_pytorch",
    "ms_deform_attn_forward",
    "multi_scale_deformable_attention",
    "multi_scale_deformable_attention_v2",
    "multi_scale_deformable_attn_pytorch",
    "uninstall",
]
