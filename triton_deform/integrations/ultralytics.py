"""The `MSDeformAttn` of ultralytics' RT-DETR."""

from collections.abc import Iterator

from torch import Tensor

from triton_deform.functional import Backend
from triton_deform.integrations.kinds import Call, Kind, Layer, attend, trials
from triton_deform.problem import FUSED, Shapes


def _forward(
    layer: Layer,
    query: Tensor,
    refer_bbox: Tensor,
    value: Tensor,
    value_shapes: Shapes,
    value_mask: Tensor | None = None,
    *,
    backend: Backend,
) -> Tensor | None:
    if refer_bbox.dim() != 4 or refer_bbox.shape[2] != 1:  # That axis is for each point here, not for each level.
        return None
    axes = layer.n_heads, layer.n_levels, layer.n_points
    return attend(layer, query, value, value_mask, refer_bbox, value_shapes, None, axes, backend)[0]


def _calls(layer: Layer) -> Iterator[Call]:
    for trial in trials(layer.n_levels, layer.value_proj.in_features):
        yield {
            "query": trial.query(),
            "refer_bbox": trial.references(trial.batch, trial.queries, 1),
            "value": trial.value(),
            "value_shapes": trial.sizes,
            "value_mask": trial.mask() if trial.full else None,
        }


KINDS = [Kind(FUSED, _forward, _calls)]
