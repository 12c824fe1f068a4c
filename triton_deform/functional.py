"""The operators.

B batch, Q queries, M heads, D channels of a head, L levels, P points of a level, S = Σ H·W, T frames, N cameras and
Z anchors. Locations are (x, y), from 0 to 1 across a map. Results have the value's dtype and, except for
`dcn`, the shape (B, Q, M·D).
"""

from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from triton_deform.checks import check_window_inputs, integers, read_window
from triton_deform.ops import attend
from triton_deform.ops.lists import level_shapes, level_starts, query_sides
from triton_deform.problem import AGGREGATION, DCN, FUSED, PLAIN, SCA, TSA, Options, Tensors

SpatialShapes = Tensor | Sequence[Sequence[int]]
LevelStarts = Tensor | Sequence[int] | None
Backend = Literal["auto", "triton", "torch"]
Sampling = Literal["bilinear", "discrete"]


def ms_deform_attn(
    value: Tensor,
    spatial_shapes: SpatialShapes,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    *,
    points_per_level: Sequence[int] | None = None,
    sampling: Sampling = "bilinear",
    level_start_index: LevelStarts = None,
    query_grid: Sequence[int] | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Multi-scale deformable attention: the weighted sum of bilinear samples of every level.

    Args:
        value: (B, S, M, D), the levels flattened one after another.
        spatial_shapes: (H, W) of each level, as a list or as an integer tensor on the CPU or the GPU.
        sampling_locations: (B, Q, M, L, P, 2). What falls outside a map counts as zero.
        attention_weights: (B, Q, M, L, P), used as given.
        points_per_level: each level's own P. The L and P axes are then one axis of ΣP.
        sampling: "discrete" reads the one pixel `trunc(location · size + 0.5)`, clamped to the map.
        level_start_index: optional, and only checked: it must be the running sum of H·W.
        query_grid: (H, W) if the queries are a row-major grid other than the maps. It affects only speed.
        backend: "auto" is Triton on a GPU and PyTorch elsewhere.
    """
    inputs = (value, None, sampling_locations, attention_weights, None)
    return _run(PLAIN, inputs, spatial_shapes, level_start_index, points_per_level, sampling, 0.5, query_grid, backend)


def fused_ms_deform_attn(
    value: Tensor,
    spatial_shapes: SpatialShapes,
    reference_points: Tensor,
    sampling_offsets: Tensor,
    attention_logits: Tensor,
    *,
    points_per_level: Sequence[int] | None = None,
    sampling: Sampling = "bilinear",
    offset_scale: float = 0.5,
    level_start_index: LevelStarts = None,
    query_grid: Sequence[int] | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """`ms_deform_attn` with the softmax and the locations computed on the fly. Other arguments are as there.

    Args:
        reference_points: points (B, Q, L, 2) or boxes (B, Q, L, 4). B and L may be 1.
        sampling_offsets: (B, Q, M, L, P, 2). A location is `point + offset / (W, H)`, or
            `box_xy + offset / P · box_wh · offset_scale`.
        attention_logits: (B, Q, M, L, P). The weights are their softmax over L·P.
    """
    if type(offset_scale) is not float:
        reference_points, offset_scale = _with_float_scale(reference_points, offset_scale)
    inputs = (value, reference_points, sampling_offsets, attention_logits, None)
    return _run(
        FUSED, inputs, spatial_shapes, level_start_index, points_per_level, sampling, offset_scale, query_grid, backend
    )


def temporal_self_attn(
    value: Tensor,
    spatial_shapes: SpatialShapes,
    reference_points: Tensor,
    sampling_offsets: Tensor,
    attention_logits: Tensor,
    *,
    level_start_index: LevelStarts = None,
    query_grid: Sequence[int] | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """BEVFormer's temporal self-attention: the mean over frames of `fused_ms_deform_attn`.

    Args:
        value: (B, T, S, M, D). If it is expanded over T, it is read in place.
        reference_points: (B, T, Q, L, 2), or boxes (B, T, Q, L, 4). B, T and L may be 1.
        sampling_offsets: (B, Q, M, T, L, P, 2).
        attention_logits: (B, Q, M, T, L, P). Each frame has its own softmax over L·P.
    """
    inputs = (value, reference_points, sampling_offsets, attention_logits, None)
    return _run(TSA, inputs, spatial_shapes, level_start_index, None, "bilinear", 0.5, query_grid, backend)


def spatial_cross_attn(
    value: Tensor,
    spatial_shapes: SpatialShapes,
    reference_points: Tensor,
    visible: Tensor,
    sampling_offsets: Tensor,
    attention_logits: Tensor,
    *,
    level_start_index: LevelStarts = None,
    query_grid: Sequence[int] | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """BEVFormer's spatial cross-attention: the mean over the cameras that see a query, or zero if none does.

    Args:
        value: (B, N, S, M, D).
        reference_points: (B, N, Q, Z, 2). Point p starts from anchor `p mod Z` on every level. Those of a camera
            that does not see the query may hold anything.
        visible: (B, N, Q), bool.
        sampling_offsets: (B, Q, M, L, P, 2), in pixels, shared by the cameras.
        attention_logits: (B, Q, M, L, P), shared by the cameras.
        query_grid: (H, W) of the BEV grid. It affects only speed; without it a square grid is assumed.
    """
    inputs = (value, reference_points, sampling_offsets, attention_logits, visible)
    return _run(SCA, inputs, spatial_shapes, level_start_index, None, "bilinear", 0.5, query_grid, backend)


def deformable_aggregation(
    value: Tensor,
    spatial_shapes: SpatialShapes,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    *,
    level_start_index: LevelStarts = None,
    backend: Backend = "auto",
) -> Tensor:
    """Sparse4D's aggregation: the weighted sum of samples over points, cameras and levels.

    Args:
        value: (B, N, S, M, D).
        sampling_locations: (B, Q, P, N, 2), shared by all levels and heads. A point counts in a camera only if
            0 < x < 1 and 0 < y < 1 there. Otherwise its location and its weights may hold anything.
        attention_weights: (B, Q, P, N, L, M), used as given.
    """
    inputs = (value, None, sampling_locations, attention_weights, None)
    return _run(AGGREGATION, inputs, spatial_shapes, level_start_index, None, "bilinear", 0.5, None, backend)


def dcn(
    x: Tensor,
    offsets: Tensor,
    weights: Tensor,
    kernel_size: int | Sequence[int] = 3,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    offset_scale: float = 1.0,
    *,
    remove_center: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """The deformable convolution of DCNv3 and DCNv4. It returns (B, Ho, Wo, M·D).

    With `r = dilation · (k − 1) // 2`, tap i of output column c reads the pixel
    `c · stride − padding + r + offset_scale · (i · dilation − r + dx)`, and likewise along y.

    Args:
        x: (B, H, W, M, D), with M groups of D channels.
        offsets: (B, Ho, Wo, M, K, 2), as (dx, dy) in pixels. The K taps are ordered with x slowest.
        weights: (B, Ho, Wo, M, K), used as given.
        kernel_size: a number or an (h, w) pair, as are `stride`, `padding` and `dilation`.
        remove_center: whether the middle tap is left out, so that K is one less.
    """
    window = read_window(kernel_size, stride, padding, dilation, remove_center)
    offset_scale = _float_scale(offset_scale)
    grid = check_window_inputs(x, offsets, weights, window)
    inputs = (x.flatten(1, 2), None, offsets.flatten(1, 2), weights.flatten(1, 2), None)
    out = _run(DCN, inputs, [x.shape[1:3]], None, tuple(window), "bilinear", offset_scale, grid, backend)
    return out.view(out.shape[0], offsets.shape[1], offsets.shape[2], out.shape[2])


def _with_float_scale(references: Tensor, scale: Any) -> tuple[Tensor, float]:
    """Dynamo holds a NumPy number as an array, which no option can be. The boxes then take the scale on."""
    if torch.compiler.is_dynamo_compiling() and isinstance(scale, np.ndarray) and scale.ndim == 0:
        wide = references.to(torch.promote_types(references.dtype, torch.float32))
        return torch.cat([wide[..., :2], wide[..., 2:] * torch.as_tensor(scale)], -1), 1.0
    return references, _float_scale(scale)


def _float_scale(scale: Any) -> float:
    if not isinstance(scale, Real):
        raise TypeError(f"offset_scale must be a number, got {scale!r}")
    return float(scale)


def _run(
    operator: str,
    inputs: tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor | None],
    shapes: SpatialShapes,
    starts: LevelStarts,
    points: Sequence[int] | None,
    sampling: str,
    offset_scale: float,
    grid: Sequence[int] | None,
    backend: str,
) -> Tensor:
    table, sizes = (shapes, ()) if isinstance(shapes, Tensor) else level_shapes(shapes)
    if starts is not None and not isinstance(starts, Tensor):
        starts = level_starts(starts, table, sizes)
    points = () if points is None else integers("points_per_level", points)
    grid = () if grid is None else query_sides(grid)
    options = Options(operator, sizes, points, sampling, offset_scale, grid, backend)
    return attend(Tensors(*inputs, table, starts), options)
