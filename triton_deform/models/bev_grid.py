"""The geometry of the bird's-eye view: where its cells are, where cameras see them, and how they move.

The vehicle's frame is in metres, with x forward, y left and z up. A pose is (x, y, yaw) of the vehicle in the world.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from triton_deform.checks import expect
from triton_deform.geometry import pixel_centres, project_pillars


@dataclass(frozen=True)
class BevGrid:
    """Cells around the vehicle in row-major order. x grows with the column and y with the row.

    The defaults are BEVFormer-base's. No method multiplies matrices, which autocast would round.
    """

    rows: int = 200
    columns: int = 200
    cell: float = 0.512  # metres
    heights: tuple[float, ...] = (-4.5, -13 / 6, 1 / 6, 2.5)  # of the anchors in each cell's pillar

    def __post_init__(self) -> None:
        if min(self.rows, self.columns, self.cell, len(self.heights)) <= 0:
            raise ValueError(f"a grid needs positive sizes and at least one height, got {self}")

    def centres(self, like: Tensor) -> Tensor:
        """Each cell's (x, y) in metres, (Q, 2)."""
        centres = pixel_centres(self.rows, self.columns, like)
        return (centres - 0.5) * self._extent(centres)

    def project(self, cameras: Tensor) -> tuple[Tensor, Tensor]:
        """The pillars' anchors in each image, (N, B, Q, Z, 2), and whether they are in view, (N, B, Q, Z).

        `cameras` (B, N, 3, 4) take (x, y, z, 1) to (u·depth, v·depth, depth), with u and v from 0 to 1 in the image.
        """
        expect("cameras", cameras, [("B",), ("N",), ("", 3), ("", 4)], (torch.float32, torch.float64))
        return project_pillars(self.centres(cameras), cameras.new_tensor(self.heights), cameras.transpose(0, 1))

    def align(self, bev: Tensor, pose: Tensor, new_pose: Tensor) -> Tensor:
        """Resample `bev` (B, Q, C), made at `pose` (B, 3), as seen from `new_pose`. New ground is zero."""
        # Differences come first: world coordinates can be too large for fp32, and fp64 poses then keep them exact.
        centres = self.centres(bev)
        shift = rotate(new_pose[:, :2] - pose[:, :2], -pose[:, 2]).to(centres)
        before = rotate(centres, (new_pose[:, 2:] - pose[:, 2:]).to(centres)) + shift[:, None]
        maps = bev.mT.unflatten(2, (self.rows, self.columns)).to(centres)
        aligned = F.grid_sample(maps, (2 * before / self._extent(before))[:, None], align_corners=False)
        return aligned[:, :, 0].mT.to(bev.dtype)

    def _extent(self, like: Tensor) -> Tensor:
        return like.new_tensor([self.columns * self.cell, self.rows * self.cell])


def rotate(points: Tensor, angle: Tensor) -> Tensor:
    """Turn points (..., 2) from x towards y by `angle` (...), in radians."""
    (x, y), cos, sin = points.unbind(-1), angle.cos(), angle.sin()
    return torch.stack([x * cos - y * sin, x * sin + y * cos], -1)
