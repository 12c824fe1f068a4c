"""Deformable-DETR's `MSDeformAttn`, which DINO, Mask2Former and many others copy."""

from collections.abc import Iterator

from torch import Tensor

from triton_deform.functional import Backend, SpatialShapes
from triton_deform.integrations.kinds import Call, Kind, Layer, attend, trials
from triton_deform.problem import FUSED


def forward(
    layer: Layer,
    query: Tensor,
    reference_points: Tensor,
    input_flatten: Tensor,
    input_spatial_shapes: SpatialShapes,
    input_level_start_index: Tensor | None = None,
    input_padding_mask: Tensor | None = None,
    *,
    backend: Backend,
) -> Tensor:
    levels = input_spatial_shapes, input_level_start_index
    axes = layer.n_heads, layer.n_levels, layer.n_points
    return attend(layer, query, input_flatten, input_padding_mask, reference_points, *levels, axes, backend)[0]


def calls(layer: Layer) -> Iterator[Call]:
    for trial in trials(layer.n_levels, layer.value_proj.in_features):
        yield {
            "query": trial.query(),
            "reference_points": trial.references(),
            "input_flatten": trial.value(),
            "input_spatial_shapes": trial.shapes,
            "input_level_start_index": trial.starts,
            "input_padding_mask": trial.mask() if trial.full else None,
        }


KINDS = [Kind(FUSED, forward, calls, reads=("ratio",))]
