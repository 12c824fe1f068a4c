"""Where pixels, first offsets, a window's taps and cameras are."""

import math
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


def tap_positions(window: Window, queries: int, output_width: Any, scale: float, like: Tensor) -> Tensor:
    """The pixel (x, y) that each tap reads at an offset of zero, (Ho·Wo, K, 2). The width may be a 0-d tensor."""
    radius_x, radius_y = window.dilation_x * (window.width - 1) // 2, window.dilation_y * (window.height - 1) // 2
    reach = [
        (scale * (column * window.dilation_x - radius_x), scale * (line * window.dilation_y - radius_y))
        for column in range(window.width)
        for line in range(window.height)
        if not (window.remove_center and column == window.width // 2 and line == window.height // 2)
    ]
    index = torch.arange(queries, device=like.device)
    line = torch.div(index, output_width, rounding_mode="trunc")
    x = (index - line * output_width) * window.stride_x + (radius_x - window.padding_x)
    y = line * window.stride_y + (radius_y - window.padding_y)
    return torch.stack([x, y], 1).to(like.dtype)[:, None] + like.new_tensor(reach)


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
