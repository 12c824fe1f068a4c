"""Layers that load the checkpoints of Deformable DETR's and BEVFormer's own and take their arguments."""

from triton_deform.nn.ms_deform_attn import MSDeformAttn
from triton_deform.nn.spatial_cross_attention import SpatialCrossAttention
from triton_deform.nn.temporal_self_attention import TemporalSelfAttention

__all__ = ["MSDeformAttn", "SpatialCrossAttention", "TemporalSelfAttention"]
