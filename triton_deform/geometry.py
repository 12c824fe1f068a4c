"""Where pixels, first offsets, a window's taps and cameras are."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_deform.problem import Window

NEAREST = 1e-5  # The least depth in front of a camera.


def pixel_centres(height: int, width: int, like: Tensor) -> Tensor:
    """The (x, y) of each pixel's centre in row-major order, (H·W, 2), from 0 to 1 and in at least fp32."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    y, x = ((torch.arange(side, dtype=dtype, device=like.device) + 0.5) / side for side in (height, width))
    return torch.cartesian_prod(y, x).flip(-1)


def initial_offsets(heads: int, points: int, device: torch.device | None = None) -> Tensor:
    """(M, P, 2): each head looks along its own direction, one more pixel for each point."""
    angles = torch.arange(heads, dtype=torch.float32, device=device) * (2 * math.pi / heads)
    directions = torch.stack([angles.cos(), angles.sin()], -1)
    directions = directions / directions.abs().amax(-1, keepdim=True)
    return directions[:, None] * torch.arange(1, points + 1, device=device)[:, None]


def tap_positions(window: Window, outputs: Sequence[Any], scale: float, like: Tensor) -> Tensor:
    """The pixel (x, y) that each tap reads at an offset of zero, (Ho·Wo, K, 2), for an output of (Ho, Wo)."""

    def along(count: Any, size: int, stride: int, padding: int, dilation: int) -> Tensor:
        radius = dilation * (size - 1) // 2
        centres = torch.arange(count, device=like.device).to(like.dtype) * stride + (radius - padding)
        return centres[:, None] + scale * (torch.arange(size, device=like.device).to(like.dtype) * dilation - radius)

    y = along(outputs[0], window.height, window.stride_y, window.padding_y, window.dilation_y)[:, None, None, :]
    x = along(outputs[1], window.width, window.stride_x, window.padding_x, window.dilation_x)[None, :, :, None]
    positions = torch.stack([(x + 0 * y).flatten(2), (y + 0 * x).flatten(2)], 3).flatten(0, 1)
    if not window.remove_center:
        return positions
    middle = window.width // 2 * window.height + window.height // 2
    return torch.cat([positions[:, :middle], positions[:, middle + 1 :]], 1)


def in_image(locations: Tensor) -> Tensor:
    """Whether each (x, y) lies strictly between 0 and 1. NaN does not."""
    return ((locations > 0) & (locations < 1)).all(-1)


def level_cameras(yaws: Tensor, focal: tuple[float, float], horizon: float = 0.5, height: float = 0.0) -> Tensor:
    """The matrices (N, 3, 4) of cameras that stand `height` above the origin and look along the ground at `yaws`.

    In an image, u = 0.5 + focal[0] · right / depth and v = horizon + focal[1] · down / depth.
    """
    cos, sin, zero = yaws.cos(), yaws.sin(), torch.zeros_like(yaws)
    right, depth = torch.stack([sin, -cos, zero, zero], 1), torch.stack([cos, sin, zero, zero], 1)
    down = yaws.new_tensor([0, 0, -1, height])
    return torch.stack([0.5 * depth + focal[0] * right, horizon * depth + focal[1] * down, depth], 1)


def project_pillars(ground: Tensor, heights: Tensor, cameras: Tensor) -> tuple[Tensor, Tensor]:
    """Where cameras see the points at `heights` (Z) above `ground` (Q, 2), and whether each point is in view.

    `cameras` (..., 3, 4) take (x, y, z, 1) to (u·depth, v·depth, depth), with u and v from 0 to 1 in the image. The
    results are (..., Q, Z, 2) and (..., Q, Z). No matrices are multiplied, because autocast would round the product.
    """
    x, y = ground.T[:, :, None, None]
    from_x, from_y, from_z, origin = cameras[..., None, None, :, :].unbind(-1)
    scaled, depth = (x * from_x + y * from_y + heights[:, None] * from_z + origin).split(2, -1)
    points = scaled / depth.clamp(min=NEAREST)
    return points, (depth[..., 0] > NEAREST) & in_image(points)
