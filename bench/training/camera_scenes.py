"""Generated driving data: a vehicle with six cameras moves among static balls. Images are cast ray by ray."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from triton_deform.geometry import level_cameras, pixel_centres
from triton_deform.models import BevGrid
from triton_deform.models.bev_grid import rotate

GRID = BevGrid(rows=20, columns=20, cell=1.0, heights=(0.3, 1.3))
CAMERAS, IMAGE = 6, (24, 40)
RADIUS, CAMERA_HEIGHT = 0.9, 3.0  # metres
# `level_cameras` explains these. A camera spans 70° from side to side.
FOCAL, HORIZON = (0.5 / math.tan(math.radians(35)), 0.8), 0.05
YAWS = torch.arange(CAMERAS) * (2 * math.pi / CAMERAS)


def camera_matrices() -> Tensor:
    """(N, 3, 4), as `BevGrid.project` takes them."""
    return level_cameras(YAWS, FOCAL, HORIZON, CAMERA_HEIGHT)


def in_vehicle_frame(balls: Tensor, pose: Tensor) -> Tensor:
    """Balls (B, K, 2) of the world, as seen from `pose` (B, 3)."""
    return rotate(balls - pose[:, None, :2], -pose[:, 2:])


def render(balls: Tensor, colours: Tensor) -> Tensor:
    """Images (B, N, 3, H, W) of balls (B, K, 2) in the vehicle's frame with `colours` (B, K, 3), on black."""
    u, v = pixel_centres(*IMAGE, balls).T
    level = rotate(torch.stack([torch.ones_like(u), (0.5 - u) / FOCAL[0]], 1), YAWS[:, None])
    rays = F.normalize(torch.cat([level, ((HORIZON - v) / FOCAL[1]).expand(CAMERAS, -1)[..., None]], -1), dim=-1)
    centres = F.pad(balls, (0, 1), value=RADIUS - CAMERA_HEIGHT)
    along = rays.flatten(0, 1) @ centres.mT
    hit = along > (centres.square().sum(-1)[:, None] - RADIUS**2).sqrt()
    distance, nearest = along.masked_fill_(~hit, math.inf).min(-1, keepdim=True)
    pixels = colours.take_along_dim(nearest, 1) * distance.isfinite()
    return pixels.unflatten(1, (CAMERAS, *IMAGE)).movedim(-1, 2)


def occupancy(balls: Tensor) -> Tensor:
    """(B, Q), true for the cells whose centre is under a ball."""
    return (GRID.centres(balls)[:, None] - balls[:, None]).norm(dim=-1).amin(-1) < RADIUS


class Drives:
    """A batch of endless drives. A scene lasts 8 frames on average, and in each frame a third of the cameras fail."""

    def __init__(self, batch: int, generator: torch.Generator) -> None:
        self.batch, self.generator = batch, generator
        self.scene = self._new_scene()

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(self.batch, *shape, generator=self.generator)

    def _new_scene(self) -> list[Tensor]:
        """Balls, their colours, and a pose."""
        return [
            40 * self._uniform(24, 2) - 20,
            0.3 + 0.7 * self._uniform(24, 3),
            2 * math.pi * (self._uniform(3) - 0.5),
        ]

    def next_frame(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Images, poses, where a new scene starts, and occupancy. A step is 1 to 2 m and turns by up to 17°."""
        pose = self.scene[2]
        pose[:, :2] += rotate(F.pad(1 + self._uniform(1), (0, 1)), pose[:, 2])
        pose[:, 2] += 0.6 * (self._uniform() - 0.5)
        reset = self._uniform() < 1 / 8
        for current, new in zip(self.scene, self._new_scene(), strict=True):
            current[reset] = new[reset]
        balls = in_vehicle_frame(self.scene[0], pose)
        images = render(balls, self.scene[1]) * (self._uniform(CAMERAS, 1, 1, 1) > 1 / 3)
        return images, pose.clone(), reset, occupancy(balls)
