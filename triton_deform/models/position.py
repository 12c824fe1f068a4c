"""Sine embeddings of positions."""

import math

import torch
from torch import Tensor, nn

from triton_deform.checks import expect


def sine_embedding(angles: Tensor, features: int, temperature: float = 10000) -> Tensor:
    """(..., K) to (..., K·features). Sines and cosines alternate, and each pair turns slower than the one before."""
    index = torch.arange(features, dtype=angles.dtype, device=angles.device)
    odd = index % 2
    phases = angles[..., None] / temperature ** ((index - odd) / features)
    return torch.where(odd == 1, phases.cos(), phases.sin()).flatten(-2)


class SinePositionEmbedding(nn.Module):
    """DETR's embedding of each pixel's row and column, counted from 1 over the pixels that are not padding.

    Args:
        normalize: make the last row and column of each image `scale`, by default 2π.
        offset: subtracted from each count. Deformable DETR uses 0.5, the pixel's centre.
    """

    def __init__(
        self,
        num_pos_feats: int,
        temperature: float = 10000,
        normalize: bool = False,
        scale: float | None = None,
        *,
        offset: float = 0.0,
    ) -> None:
        super().__init__()
        if num_pos_feats < 1 or temperature <= 0:
            raise ValueError(f"num_pos_feats and temperature must be positive, got {num_pos_feats} and {temperature}")
        if scale is not None and not normalize:
            raise ValueError(f"scale={scale} needs normalize=True")
        self.num_pos_feats, self.temperature, self.normalize = num_pos_feats, temperature, normalize
        self.scale, self.offset = 2 * math.pi if scale is None else scale, offset

    def forward(self, mask: Tensor) -> Tensor:
        """`mask` (B, H, W), true for padding, to (B, 2·num_pos_feats, H, W) in fp32, y channels first."""
        inside = ~expect("mask", mask, [("B",), ("H",), ("W",)], (torch.bool,))
        positions = []
        for axis in (1, 2):
            position = inside.cumsum(axis, dtype=torch.float32) - self.offset
            if self.normalize:
                position = position / (inside.sum(axis, keepdim=True, dtype=torch.float32) + 1e-6) * self.scale
            positions.append(position)
        return sine_embedding(torch.stack(positions, -1), self.num_pos_feats, self.temperature).permute(0, 3, 1, 2)
