"""BEVFormer's encoder: a grid of queries that reads its own past and then the cameras."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from triton_deform.checks import expect
from triton_deform.functional import Backend
from triton_deform.geometry import pixel_centres
from triton_deform.models.bev_grid import BevGrid
from triton_deform.models.layers import FeedForward
from triton_deform.nn import SpatialCrossAttention, TemporalSelfAttention


class BevFrame(NamedTuple):
    """The encoder's result, and the next frame's history."""

    bev: Tensor  # (B, Q, C)
    pose: Tensor  # (B, 3)


class _Views(NamedTuple):
    value: Tensor  # (N, S, B, C)
    shapes: list[tuple[int, int]]
    anchors: Tensor  # (N, B, Q, Z, 2)
    in_view: Tensor  # (N, B, Q, Z)


class BevLayer(nn.Module):
    def __init__(
        self, grid: BevGrid, width: int, cameras: int, levels: int, heads: int, dropout: float, backend: Backend
    ) -> None:
        super().__init__()
        self.shape, points = (grid.rows, grid.columns), 2 * len(grid.heights)
        self.temporal = TemporalSelfAttention(width, heads, num_levels=1, dropout=dropout, backend=backend)
        self.spatial = SpatialCrossAttention(width, cameras, heads, levels, points, dropout, backend=backend)
        self.temporal_norm, self.spatial_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.feed_forward = FeedForward(width, 2 * width, dropout)

    def forward(self, x: Tensor, position: Tensor, queue: Tensor | None, views: _Views) -> Tensor:
        centres = pixel_centres(*self.shape, x)[:, None].expand(2 * len(x), -1, -1, -1)
        x = self.temporal(x, value=queue, query_pos=position, reference_points=centres, spatial_shapes=[self.shape])
        x = self.spatial(
            self.temporal_norm(x),
            value=views.value,
            spatial_shapes=views.shapes,
            reference_points_cam=views.anchors,
            bev_mask=views.in_view,
            query_grid=self.shape,
        )
        return self.feed_forward(self.spatial_norm(x))


class BevEncoder(nn.Module):
    """It keeps no state: pass each frame's result to the next call."""

    def __init__(
        self,
        grid: BevGrid,
        width: int = 256,
        cameras: int = 6,
        levels: int = 4,
        heads: int = 8,
        layers: int = 6,
        dropout: float = 0.1,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        if layers < 1 or width % 2:
            raise ValueError(f"layers must be positive and width even, got {layers} and {width}")
        self.grid = grid
        self.layers = nn.ModuleList(
            BevLayer(grid, width, cameras, levels, heads, dropout, backend) for _ in range(layers)
        )
        self.queries = nn.Parameter(torch.randn(grid.rows * grid.columns, width))
        self.column_embedding = nn.Parameter(torch.rand(1, grid.columns, width // 2))
        self.row_embedding = nn.Parameter(torch.rand(grid.rows, 1, width // 2))
        self.camera_embedding = nn.Parameter(torch.randn(cameras, 1, 1, width))
        self.level_embedding = nn.Parameter(torch.randn(levels, width))

    def forward(
        self,
        features: Sequence[Tensor],
        cameras: Tensor,
        pose: Tensor,
        previous: BevFrame | None = None,
        reset: Tensor | None = None,
    ) -> BevFrame:
        """Encode one frame.

        Args:
            features: (B, N, C, H, W) for each level.
            cameras: (B, N, 3, 4), as `BevGrid.project` takes them.
            pose: (B, 3), the vehicle's x, y and yaw in the world.
            previous: the result for the frame before. No gradient flows into it.
            reset: (B,), true where a new scene starts. Such a sample ignores `previous`.
        """
        views = self._views(features, cameras)
        batch, device, poses = ("B", len(cameras)), cameras.device, (torch.float32, torch.float64)
        expect("pose", pose, [batch, ("", 3)], poses, device)
        reset = pose.new_zeros(len(pose), dtype=torch.bool) if reset is None else reset
        expect("reset", reset, [batch], (torch.bool,), device)
        x = self.queries.expand(len(pose), -1, -1)
        frames = None
        if previous is not None:
            expect("previous.bev", previous.bev, [batch, ("Q", x.shape[1]), ("C", x.shape[2])], device=device)
            expect("previous.pose", previous.pose, [batch, ("", 3)], poses, device)
            frames = torch.stack([self.grid.align(previous.bev, previous.pose, pose).detach(), x], 1)
        position = torch.cat(torch.broadcast_tensors(self.column_embedding, self.row_embedding), -1).flatten(0, 1)
        for layer in self.layers:
            # Without history, a layer samples its own input twice.
            queue = None if frames is None else torch.where(reset.view(-1, 1, 1, 1), x[:, None], frames).flatten(0, 1)
            x = layer(x, position[None], queue, views)
        return BevFrame(x, pose.clone())  # The caller may update its pose in place.

    def _views(self, features: Sequence[Tensor], cameras: Tensor) -> _Views:
        (levels, width), count = self.level_embedding.shape, ("N", len(self.camera_embedding))
        expect("cameras", cameras, [("B",), count, ("", 3), ("", 4)], device=self.queries.device)
        if len(features) != levels:
            raise ValueError(f"features must hold {levels} levels, got {len(features)}")
        tokens = []
        for level, (maps, embedding) in enumerate(zip(features, self.level_embedding, strict=True)):
            axes = [("B", len(cameras)), count, ("C", width), ("H",), ("W",)]
            expect(f"features[{level}]", maps, axes, device=cameras.device)
            tokens.append(maps.flatten(3).permute(1, 3, 0, 2) + (embedding + self.camera_embedding))
        shapes = [(maps.shape[3], maps.shape[4]) for maps in features]
        return _Views(torch.cat(tokens, 1), shapes, *self.grid.project(cameras))
