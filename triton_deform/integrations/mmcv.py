"""mmcv's `MultiScaleDeformableAttention`, and the two copies of it in BEVFormer's decoder and in GroundingDINO."""

from collections.abc import Iterator

from torch import Tensor

from triton_deform.functional import Backend
from triton_deform.integrations.kinds import Call, Kind, Layer, attend, trials
from triton_deform.problem import FUSED


def swapped(layer: Layer, tensor: Tensor) -> Tensor:
    """From the layer's order of axes to batch first, or back."""
    return tensor if layer.batch_first else tensor.transpose(0, 1)


def _without_residual(
    layer: Layer,
    query: Tensor,
    reference_points: Tensor,
    spatial_shapes: Tensor,
    value: Tensor | None = None,
    query_pos: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    level_start_index: Tensor | None = None,
    *,
    backend: Backend,
) -> Tensor:
    value = swapped(layer, query if value is None else value)
    query = swapped(layer, query if query_pos is None else query + query_pos)
    axes = layer.num_heads, layer.num_levels, layer.num_points
    levels = spatial_shapes, level_start_index
    output, _ = attend(layer, query, value, key_padding_mask, reference_points, *levels, axes, backend)
    return swapped(layer, output)


def _with_residual(
    layer: Layer,
    query: Tensor,
    reference_points: Tensor,
    spatial_shapes: Tensor,
    value: Tensor | None = None,
    identity: Tensor | None = None,
    query_pos: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    level_start_index: Tensor | None = None,
    *,
    backend: Backend,
) -> Tensor:
    output = _without_residual(
        layer,
        query,
        reference_points,
        spatial_shapes,
        value,
        query_pos,
        key_padding_mask,
        level_start_index,
        backend=backend,
    )
    return layer.dropout(output) + (query if identity is None else identity)


def _calls(layer: Layer) -> Iterator[Call]:
    for trial in trials(layer.num_levels, layer.value_proj.in_features):
        features = {"query": trial.query(), "key": trial.value()}
        if trial.full or trial.queries != trial.pixels:
            features["value"] = trial.value()
        if trial.full:
            features |= {"identity": trial.query(), "query_pos": trial.query()}
        yield {
            **{name: swapped(layer, tensor) for name, tensor in features.items()},
            "key_padding_mask": trial.mask() if trial.full else None,
            "reference_points": trial.references(),
            "spatial_shapes": trial.shapes,
            "level_start_index": trial.starts,
        }


READS = ("dropout",)
PINS = ("batch_first",)
KINDS = [
    Kind(FUSED, _without_residual, _calls, READS, unused=("key",), pins=PINS),
    Kind(FUSED, _with_residual, _calls, READS, unused=("key", "flag"), pins=PINS),
]
