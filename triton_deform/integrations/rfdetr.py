"""The `MSDeformAttn` of Roboflow's rfdetr: Deformable DETR's, with the level shapes as a list too."""

from collections.abc import Iterator

from torch import Tensor

from triton_deform.functional import Backend
from triton_deform.integrations import deformable_detr
from triton_deform.integrations.kinds import HOST_DEVICES, Call, Kind, Layer
from triton_deform.problem import FUSED, Shapes


def _forward(
    layer: Layer,
    query: Tensor,
    reference_points: Tensor,
    input_flatten: Tensor,
    input_spatial_shapes: Tensor,
    input_level_start_index: Tensor | None = None,
    input_padding_mask: Tensor | None = None,
    input_spatial_shapes_hw: Shapes | None = None,
    *,
    backend: Backend,
) -> Tensor | None:
    if query.device.type in HOST_DEVICES:
        return None
    shapes = input_spatial_shapes if input_spatial_shapes_hw is None else input_spatial_shapes_hw
    inputs = query, reference_points, input_flatten, shapes, input_level_start_index, input_padding_mask
    return deformable_detr.forward(layer, *inputs, backend=backend)


def _calls(layer: Layer) -> Iterator[Call]:
    for call in deformable_detr.calls(layer):
        yield call | {"input_spatial_shapes_hw": call["input_spatial_shapes"].tolist()}
        yield call


KINDS = [Kind(FUSED, _forward, _calls, pins=("_export", "grid_sample"))]
