"""Deformable DETR's extension, which GroundingDINO and detrex build under their own names.

`im2col_step` is accepted and ignored.
"""

import torch
from torch import Tensor

from triton_deform.compat import dcnv3
from triton_deform.compat.extension import Extension
from triton_deform.compat.passes import gradients
from triton_deform.functional import LevelStarts, SpatialShapes, ms_deform_attn
from triton_deform.problem import PLAIN, Options, Tensors

_OPTIONS = Options(PLAIN, (), (), "bilinear", 0.5, (), "auto")


def ms_deform_attn_forward(
    value: Tensor,
    value_spatial_shapes: SpatialShapes,
    value_level_start_index: LevelStarts,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int = 64,
) -> Tensor:
    """The extension's forward entry point."""
    return ms_deform_attn(
        value, value_spatial_shapes, sampling_locations, attention_weights, level_start_index=value_level_start_index
    )


def ms_deform_attn_backward(
    value: Tensor,
    value_spatial_shapes: SpatialShapes,
    value_level_start_index: LevelStarts,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    im2col_step: int = 64,
) -> list[Tensor]:
    """The gradients of the value, the locations and the weights. It does not repeat the forward pass."""
    shapes, starts = (
        table if table is None or isinstance(table, Tensor) else torch.tensor(table, device="cpu")
        for table in (value_spatial_shapes, value_level_start_index)
    )
    tensors = Tensors(value, None, sampling_locations, attention_weights, None, shapes, starts)
    return gradients(tensors, _OPTIONS, grad_output)


_ENTRY_POINTS = {"ms_deform_attn_forward": ms_deform_attn_forward, "ms_deform_attn_backward": ms_deform_attn_backward}
EXTENSIONS = [
    Extension("MultiScaleDeformableAttention", _ENTRY_POINTS),
    Extension("groundingdino._C", _ENTRY_POINTS),
    Extension("detrex._C", {**_ENTRY_POINTS, **dcnv3.ENTRY_POINTS}),
]
