"""`deformable_aggregation_ext`, in both of the layouts that go by this name.

             Sparse4D v3, SparseDrive, DiffusionDrive    Sparse4D v2, SparseDriveV2
features     (B, N·S, C), camera after camera            (B, N, S, C)
shapes       (N, L, 2), with starts (N, L)               (L, 2), with starts (L)
locations    (B, Q, P, N, 2)                             (B, Q, N, 2)
weights      (B, Q, P, N, L, M)                          (B, Q, N, L, M)
"""

import torch
from torch import Tensor

from triton_deform.checks import INTEGERS, check_levels, expect, pairs, shape_of
from triton_deform.compat import passes
from triton_deform.compat.buffers import fill
from triton_deform.compat.extension import Extension
from triton_deform.functional import deformable_aggregation
from triton_deform.problem import AGGREGATION, Options, Tensors

_checked_kinds: set[tuple[torch.device, int, int]] = set()  # (device, N, L) of tables that have been read from a GPU


def deformable_aggregation_forward(
    mc_ms_feat: Tensor, spatial_shape: Tensor, scale_start_index: Tensor, sampling_location: Tensor, weights: Tensor
) -> Tensor:
    """Returns (B, Q, C)."""
    *inputs, starts = _operator_inputs(mc_ms_feat, spatial_shape, scale_start_index, sampling_location, weights)
    return deformable_aggregation(*inputs, level_start_index=starts, backend=passes.backend)


def deformable_aggregation_backward(
    mc_ms_feat: Tensor,
    spatial_shape: Tensor,
    scale_start_index: Tensor,
    sampling_location: Tensor,
    weights: Tensor,
    grad_output: Tensor,
    grad_mc_ms_feat: Tensor,
    grad_sampling_location: Tensor,
    grad_weights: Tensor,
) -> None:
    """Fills the three zeroed buffers."""
    value, shapes, locations, by_point, starts = _operator_inputs(
        mc_ms_feat, spatial_shape, scale_start_index, sampling_location, weights
    )
    options = Options(AGGREGATION, (), (), "bilinear", 0.5, (), passes.backend)
    grads = passes.gradients(Tensors(value, None, locations, by_point, None, shapes, starts), options, grad_output)
    grads = [grad.view_as(like) for grad, like in zip(grads, (mc_ms_feat, sampling_location, weights), strict=True)]
    fill(
        grads, grad_mc_ms_feat=grad_mc_ms_feat, grad_sampling_location=grad_sampling_location, grad_weights=grad_weights
    )


def _operator_inputs(
    features: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Views of either layout as the operator's value, shapes, locations, weights and starts."""
    if isinstance(features, Tensor) and features.dim() == 4:
        locations = expect("sampling_location", locations, [("B",), ("Q",), ("N",), ("", 2)]).unsqueeze(2)
        weights = expect("weights", weights, [("B",), ("Q",), ("N",), ("L",), ("M",)]).unsqueeze(2)
    else:
        pixels = shape_of(expect("mc_ms_feat", features, [("B",), ("N·S",), ("C",)]))[1]
        expect("weights", weights, [("B",), ("Q",), ("P",), ("N",), ("L",), ("M",)])
        cameras = shape_of(expect("spatial_shape", shapes, [("N",), ("L",), ("", 2)], INTEGERS))[0]
        shapes, starts = _tables_of_one_camera(shapes, starts, pixels)
        features = features.unflatten(1, (cameras, pixels // cameras))
    channels, groups = shape_of(features)[-1], shape_of(weights)[-1]
    if groups == 0 or channels % groups:
        raise ValueError(f"the groups of weights must divide the {channels} channels of mc_ms_feat, got {groups}")
    return features.unflatten(3, (groups, channels // groups)), shapes, locations, weights, starts


def _tables_of_one_camera(shapes: Tensor, starts: Tensor, pixels: int) -> tuple[Tensor, Tensor]:
    """The operator takes one table for all cameras, so theirs must agree.

    Tables on a GPU are read at the first call of a kind. Later calls compare them there, without waiting, and spoil
    the starts if they disagree. The kernel then touches no pixel, and returns NaN.
    """
    cameras, levels, _ = shape_of(shapes)
    expect("scale_start_index", starts, [("N", cameras), ("L", levels)], INTEGERS, shapes.device)
    if cameras == 0 or levels == 0:
        raise ValueError(f"spatial_shape must hold at least one camera and one level, got shape {shape_of(shapes)}")
    kind = (shapes.device, cameras, levels)
    if pixels % cameras or (not passes.is_recorded(shapes) and (shapes.is_cpu or kind not in _checked_kinds)):
        _check_cameras(shapes, starts, pixels)
        _checked_kinds.add(kind)
        return shapes[0], starts[0]
    first_pixels = torch.arange(0, pixels, pixels // cameras, device=starts.device)
    tables = torch.cat([shapes.flatten(1), starts - first_pixels[:, None]], 1)
    return shapes[0], starts[0].where((tables == tables[0]).all(), -1)


def _check_cameras(shapes: Tensor, starts: Tensor, pixels: int) -> None:
    first, *others = map(pairs, shapes.flatten(1).tolist())
    for camera, own in enumerate(others, 1):
        if own != first:
            raise ValueError(
                f"cameras with different level shapes are not supported: spatial_shape gives camera 0 {list(first)} "
                f"and camera {camera} {list(own)}. Make one call for each set of equal cameras, and add the results"
            )
    check_levels(first * len(shapes), starts.flatten().tolist(), pixels)


EXTENSIONS = [
    Extension(
        ".deformable_aggregation_ext",
        {
            "deformable_aggregation_forward": deformable_aggregation_forward,
            "deformable_aggregation_backward": deformable_aggregation_backward,
        },
    ),
    # SparseDriveV2 imports it beside the other, and calls it only if it is given depth maps.
    Extension(".deformable_aggregation_with_depth_ext", {}),
]
