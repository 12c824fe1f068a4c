"""The three layers named `MSDeformableAttention` in the repositories of RT-DETR, D-FINE and DEIM."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from triton_deform.functional import Backend
from triton_deform.integrations.joining import joined
from triton_deform.integrations.kinds import (
    Call,
    Kind,
    Layer,
    Trial,
    attend,
    attend_boxes,
    by_level,
    is_one_box,
    like_grid_sample,
    split_heads,
    trials,
)
from triton_deform.problem import FUSED, Shapes


def _version_1(
    layer: Layer,
    query: Tensor,
    reference_points: Tensor,
    value: Tensor,
    value_spatial_shapes: Shapes,
    value_mask: Tensor | None = None,
    *,
    backend: Backend,
) -> Tensor | None:
    if value_mask is not None:  # The original fails on a mask.
        return None
    axes = layer.num_heads, layer.num_levels, layer.num_points
    return attend(layer, query, value, None, reference_points, value_spatial_shapes, None, axes, backend)[0]


def _version_2(
    layer: Layer,
    query: Tensor,
    reference_points: Tensor,
    value: Tensor,
    value_spatial_shapes: Shapes,
    value_mask: Tensor | None = None,
    *,
    backend: Backend,
) -> Tensor | None:
    if not is_one_box(reference_points):
        return None
    value = layer.value_proj(value)
    if value_mask is not None:  # It is a factor, so true means keep.
        value = value * value_mask.to(value.dtype)[..., None]
    inputs = query, split_heads(value, None, layer.num_heads), reference_points, value_spatial_shapes
    return layer.output_proj(attend_boxes(layer, *inputs, layer.num_points_list, layer.num_points_scale, backend)[0])


def _d_fine(
    layer: Layer,
    query: Tensor,
    reference_points: Tensor,
    value: Sequence[Tensor],
    value_spatial_shapes: Shapes,
    *,
    backend: Backend,
) -> Tensor | None:
    if not is_one_box(reference_points) or isinstance(value, Tensor):
        return None
    inputs = query, joined(value), reference_points, value_spatial_shapes
    return like_grid_sample(*attend_boxes(layer, *inputs, layer.num_points_list, layer.num_points_scale, backend))


def _call(trial: Trial, references: Tensor) -> Call:
    return {
        "query": trial.query(),
        "reference_points": references,
        "value": trial.value(),
        "value_spatial_shapes": trial.sizes,
        "value_mask": trial.mask() if trial.full else None,
    }


def _version_1_calls(layer: Layer) -> Iterator[Call]:
    for trial in trials(layer.num_levels, layer.sampling_offsets.in_features):
        call = _call(trial, trial.references())
        yield call | {"value_mask": None}
    yield call | {"value_mask": trial.mask()}


def _version_2_calls(layer: Layer) -> Iterator[Call]:
    for trial in trials(layer.num_levels, layer.sampling_offsets.in_features):
        for references in trial.points_and_box():
            yield _call(trial, references)


def _d_fine_calls(layer: Layer) -> Iterator[Call]:
    for call in _version_2_calls(layer):
        value = split_heads(call["value"], None, layer.num_heads).permute(0, 2, 3, 1)
        yield call | {"value": by_level(value, call["value_spatial_shapes"])}


READS = ("num_points_list", "num_points_scale", "offset_scale")
PINS = ("ms_deformable_attn_core",)
KINDS = [
    Kind(FUSED, _version_1, _version_1_calls, READS, pins=PINS),
    Kind(FUSED, _version_2, _version_2_calls, READS, pins=PINS),
    Kind(FUSED, _d_fine, _d_fine_calls, READS, pins=PINS),
]
