"""BEVFormer's spatial cross-attention layer."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from triton_deform.checks import expect
from triton_deform.functional import Backend, LevelStarts, SpatialShapes, spatial_cross_attn
from triton_deform.nn.projections import MASKS, Projections, check_features, reset_projection, with_position


class SpatialCrossAttention(nn.Module):
    """Samples in a batch are independent: each uses the cameras that see its own queries."""

    def __init__(
        self,
        embed_dims: int = 256,
        num_cams: int = 6,
        num_heads: int = 8,
        num_levels: int = 4,
        num_points: int = 8,
        dropout: float = 0.1,
        *,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        self.embed_dims, self.num_cams, self.backend = embed_dims, num_cams, backend
        self.deformable_attention = Projections(embed_dims, num_heads, num_levels, num_points)
        self.output_proj = nn.Linear(embed_dims, embed_dims)
        self.dropout = nn.Dropout(dropout)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.deformable_attention.reset_parameters()
        reset_projection(self.output_proj)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        residual: Tensor | None = None,
        query_pos: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        reference_points: Tensor | None = None,
        spatial_shapes: SpatialShapes | None = None,
        reference_points_cam: Tensor | None = None,
        bev_mask: Tensor | None = None,
        level_start_index: LevelStarts = None,
        flag: str = "encoder",
        *,
        query_grid: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """Attend from `query` (B, Q, C) to the cameras. Returns `dropout(output_proj(·)) + residual`, (B, Q, C).

        `reference_points`, `flag` and other keywords are accepted and unused, as in BEVFormer.

        Args:
            value: (N, S, B, C). Without it, `key` is the value.
            key_padding_mask: (N, S, B), true for padding.
            reference_points_cam: (N, B, Q, Z, 2).
            bev_mask: (N, B, Q, Z). A camera sees a query if any anchor is set, and then samples all anchors.
            query_grid: (H, W) of the BEV grid. It affects only speed.
        """
        inner, width, cameras = self.deformable_attention, ("C", self.embed_dims), ("N", self.num_cams)
        check_features("query", query, [("B",), ("Q",), width], inner.sampling_offsets)
        device, batch, queries = query.device, ("B", query.shape[0]), ("Q", query.shape[1])
        name, value = ("key", key) if value is None and key is not None else ("value", value)
        value = check_features(name, value, [cameras, ("S",), batch, width], inner.value_proj)
        if residual is not None:
            expect("residual", residual, [batch, queries, width], device=device)
        if key_padding_mask is not None:
            expect("key_padding_mask", key_padding_mask, [cameras, ("S", value.shape[1]), batch], MASKS, device)
        axes = [cameras, batch, queries]
        anchors = expect("reference_points_cam", reference_points_cam, [*axes, ("Z",), ("", 2)], device=device)
        bev_mask = expect("bev_mask", bev_mask, [*axes, ("Z", anchors.shape[3])], MASKS, device)
        inner.check_levels("spatial_shapes", spatial_shapes)
        assert spatial_shapes is not None

        placed = with_position(query, query_pos, [(*batch, 1), queries, width], inner.sampling_offsets)
        offsets, logits = inner.project_query(placed)
        sampled = spatial_cross_attn(
            inner.project_value(value, key_padding_mask).permute(2, 0, 1, 3, 4),
            spatial_shapes,
            anchors.transpose(0, 1),
            bev_mask.any(-1).transpose(0, 1),
            offsets,
            logits,
            level_start_index=level_start_index,
            query_grid=query_grid,
            backend=self.backend,
        )
        return self.dropout(self.output_proj(sampled)) + (query if residual is None else residual)
