"""The Python functions that hosts call, under the hosts' names."""

from collections.abc import Callable, Sequence, Sized

import torch
from torch import Tensor

from triton_deform.checks import expect
from triton_deform.compat.ms_deform_attn import ms_deform_attn_forward
from triton_deform.functional import Backend, LevelStarts, Sampling, SpatialShapes, ms_deform_attn


def sample_any_layout(
    value: Tensor,
    shapes: SpatialShapes,
    locations: Tensor,
    weights: Tensor,
    points: Sequence[int] | None = None,
    sampling: Sampling = "bilinear",
    starts: LevelStarts = None,
    backend: Backend = "auto",
) -> Tensor:
    """`ms_deform_attn`, where the L and P axes may be one axis of the weights, or of the locations and the weights."""
    if points is None and _has_rank(weights, 4):
        if _has_rank(locations, 5) and isinstance(shapes, Sized) and len(shapes):
            points = [locations.shape[3] // len(shapes)] * len(shapes)
        elif _has_rank(locations, 6):
            points, locations = [locations.shape[4]] * locations.shape[3], locations.flatten(3, 4)
    return ms_deform_attn(
        value,
        shapes,
        locations,
        weights,
        points_per_level=points,
        sampling=sampling,
        level_start_index=starts,
        backend=backend,
    )


def _has_rank(tensor: object, rank: int) -> bool:
    return isinstance(tensor, Tensor) and tensor.dim() == rank


def multi_scale_deformable_attn_pytorch(
    value: Tensor, value_spatial_shapes: SpatialShapes, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    """mmcv's sampler, and ultralytics', whose L and P axes are one."""
    return sample_any_layout(value, value_spatial_shapes, sampling_locations, attention_weights)


multi_scale_deformable_attention = multi_scale_deformable_attn_pytorch


def ms_deform_attn_core_pytorch(
    value: Tensor,
    value_spatial_shapes: SpatialShapes,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    value_spatial_shapes_hw: SpatialShapes | None = None,
    grid_sample: Callable[..., Tensor] | None = None,
) -> Tensor:
    """Deformable DETR's sampler, and rfdetr's, which takes weights (B, Q, M, L·P) with a value (B, M, D, S).

    rfdetr passes `grid_sample` to choose among equal implementations, so it is ignored.
    """
    if _has_rank(attention_weights, 4):
        axes = [("B",), ("M", attention_weights.shape[2]), ("D",), ("S",)]
        value = expect("value, with weights of four axes,", value, axes).permute(0, 3, 1, 2)
    shapes = value_spatial_shapes if value_spatial_shapes_hw is None else value_spatial_shapes_hw
    return sample_any_layout(value, shapes, sampling_locations, attention_weights)


def multi_scale_deformable_attention_v2(
    value: Tensor,
    value_spatial_shapes: SpatialShapes,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: Sequence[int],
    method: str = "default",
) -> Tensor:
    """RT-DETRv2's and D-FINE's sampler, whose L and P axes are one axis of ΣP."""
    inputs = value, value_spatial_shapes, sampling_locations, attention_weights
    return sample_any_layout(*inputs, num_points_list, sampling_of(method))


def sampling_of(method: str) -> Sampling:
    """The `sampling` option that RT-DETRv2's `method` stands for."""
    if method not in ("default", "discrete"):
        raise ValueError(f"method must be 'default' or 'discrete', got {method!r}")
    return "discrete" if method == "discrete" else "bilinear"


class MSDeformAttnFunction:
    """Stands in for the extension's Function. `apply` calls the operator, so it also compiles and exports."""

    autocast_dtype: torch.dtype | None = None

    @classmethod
    def apply(
        cls,
        value: Tensor,
        value_spatial_shapes: SpatialShapes,
        value_level_start_index: LevelStarts,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int = 64,
    ) -> Tensor:
        castable = isinstance(value, Tensor) and value.dtype in (torch.float32, torch.float16, torch.bfloat16)
        if cls.autocast_dtype is not None and castable and torch.is_autocast_enabled(value.device.type):
            value = value.to(cls.autocast_dtype)
        return ms_deform_attn_forward(
            value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights
        )


MultiScaleDeformableAttnFunction = MSDeformAttnFunction


class MultiScaleDeformableAttnFunction_fp32(MSDeformAttnFunction):
    """BEVFormer's variant: under autocast the value, and so the result, is fp32."""

    autocast_dtype = torch.float32


class MultiScaleDeformableAttnFunction_fp16(MSDeformAttnFunction):
    """BEVFormer's variant: under autocast the value, and so the result, is fp16. Locations are not rounded."""

    autocast_dtype = torch.float16
