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
from triton_deform.compat.buffers import check, fill
from triton_deform.compat.extension import Extension
from triton_deform.ops import attend
from triton_deform.problem import AGGREGATION, Options, Tensors

_checked_kinds: set[tuple[torch.device, int, int]] = set()  # (device, N, L) of tables that have been read from a GPU


def deformable_aggregation_forward(
    mc_ms_feat: Tensor, spatial_shape: Tensor, scale_start_index: Tensor, sampling_location: Tensor, weights: Tensor
) -> Tensor:
    """Returns (B, Q, C)."""
    tensors, is_checked = _operator_inputs(mc_ms_feat, spatial_shape, scale_start_index, sampling_location, weights)
    if not is_checked:  # Starts that do not begin at zero make the kernel touch no pixel, and return NaN.
        starts = scale_start_index[0] + _cameras_differ(spatial_shape, scale_start_index, tensors.value.shape[2])
        tensors = tensors._replace(starts=starts)
    return attend(tensors, _options())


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
    """Fills the three zeroed buffers. The forward pass has compared the cameras already.

    The features' gradient is most of a call's memory, so it is added to its buffer, as the extension does.
    """
    tensors, _ = _operator_inputs(mc_ms_feat, spatial_shape, scale_start_index, sampling_location, weights)
    others = {"grad_sampling_location": grad_sampling_location, "grad_weights": grad_weights}
    check((mc_ms_feat, sampling_location, weights), grad_mc_ms_feat=grad_mc_ms_feat, **others)
    total = grad_mc_ms_feat.view(tensors.value.shape)
    _, by_location, by_weight = passes.gradients(tensors, _options(), grad_output, total=total)
    fill([by_location.view_as(sampling_location), by_weight.view_as(weights)], **others)


def _options() -> Options:
    return Options(AGGREGATION, (), (), "bilinear", 0.5, (), passes.backend)


def _operator_inputs(
    features: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> tuple[Tensors, bool]:
    """Views of either layout for the operator, and whether all cameras are known to share its level tables."""
    is_checked = True
    if isinstance(features, Tensor) and features.dim() == 4:
        locations = expect("sampling_location", locations, [("B",), ("Q",), ("N",), ("", 2)]).unsqueeze(2)
        weights = expect("weights", weights, [("B",), ("Q",), ("N",), ("L",), ("M",)]).unsqueeze(2)
    else:
        pixels = shape_of(expect("mc_ms_feat", features, [("B",), ("N·S",), ("C",)]))[1]
        expect("weights", weights, [("B",), ("Q",), ("P",), ("N",), ("L",), ("M",)])
        cameras = shape_of(expect("spatial_shape", shapes, [("N",), ("L",), ("", 2)], INTEGERS))[0]
        is_checked = _check_cameras(shapes, starts, pixels)
        features, shapes, starts = features.unflatten(1, (cameras, pixels // cameras)), shapes[0], starts[0]
    channels, groups = shape_of(features)[-1], shape_of(weights)[-1]
    if groups == 0 or channels % groups:
        raise ValueError(f"the groups of weights must divide the {channels} channels of mc_ms_feat, got {groups}")
    value = features.unflatten(3, (groups, channels // groups))
    return Tensors(value, None, locations, weights, None, shapes, starts), is_checked


def _check_cameras(shapes: Tensor, starts: Tensor, pixels: int) -> bool:
    """Refuse cameras whose tables differ. Returns False if it would have to wait for a GPU a second time to know."""
    cameras, levels, _ = shape_of(shapes)
    expect("scale_start_index", starts, [("N", cameras), ("L", levels)], INTEGERS, shapes.device)
    if cameras == 0 or levels == 0:
        raise ValueError(f"spatial_shape must hold at least one camera and one level, got shape {shape_of(shapes)}")
    kind = (shapes.device, cameras, levels)
    if pixels % cameras == 0 and (passes.is_recorded(shapes) or (not shapes.is_cpu and kind in _checked_kinds)):
        return False
    first, *others = map(pairs, shapes.flatten(1).tolist())
    for camera, own in enumerate(others, 1):
        if own != first:
            raise ValueError(
                f"cameras with different level shapes are not supported: spatial_shape gives camera 0 {list(first)} "
                f"and camera {camera} {list(own)}. Make one call for each set of equal cameras, and add the results"
            )
    check_levels(first * len(shapes), starts.flatten().tolist(), pixels)
    _checked_kinds.add(kind)
    return True


def _cameras_differ(shapes: Tensor, starts: Tensor, pixels: int) -> Tensor:
    """Whether any camera's tables are not the first's, `pixels` further on for each. The answer stays on the device."""
    cameras = torch.arange(shapes.shape[0], dtype=starts.dtype, device=starts.device)
    tables = torch.cat([shapes.flatten(1), starts.sub(cameras[:, None], alpha=pixels)], 1)
    return (tables != tables[0]).any()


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
