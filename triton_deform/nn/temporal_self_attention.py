"""BEVFormer's temporal self-attention layer."""

from typing import Any

import torch
from torch import Tensor, nn

from triton_deform.checks import expect
from triton_deform.functional import Backend, LevelStarts, SpatialShapes, temporal_self_attn
from triton_deform.nn.projections import MASKS, Projections, check_features, reset_projection, with_position


class TemporalSelfAttention(Projections):
    """Samples in a batch are independent: each is conditioned on its own history."""

    def __init__(
        self,
        embed_dims: int = 256,
        num_heads: int = 8,
        num_levels: int = 4,
        num_points: int = 4,
        num_bev_queue: int = 2,
        dropout: float = 0.1,
        batch_first: bool = True,
        *,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(embed_dims, num_heads, num_levels, num_points, num_bev_queue)
        self.embed_dims, self.num_heads, self.num_levels = embed_dims, num_heads, num_levels
        self.num_points, self.num_bev_queue, self.batch_first = num_points, num_bev_queue, batch_first
        self.backend = backend
        self.output_proj = nn.Linear(embed_dims, embed_dims)
        self.dropout = nn.Dropout(dropout)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        reset_projection(self.output_proj)

    init_weights = reset_parameters  # BEVFormer's transformer calls it by this name.

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        identity: Tensor | None = None,
        query_pos: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        reference_points: Tensor | None = None,
        spatial_shapes: SpatialShapes | None = None,
        level_start_index: LevelStarts = None,
        flag: str = "decoder",
        **kwargs: Any,
    ) -> Tensor:
        """Attend from `query` (B, Q, C) to the queue. Returns `dropout(output_proj(·)) + identity`, (B, Q, C).

        Without `batch_first`, the first two axes of query, value, identity, query_pos and the result are swapped.
        `key`, `flag` and other keywords are accepted and unused, as in BEVFormer.

        Args:
            value: (B·T, Q, C). A sample's frames are adjacent rows, the current one last. Without it, every frame
                is the query.
            key_padding_mask: (B·T, Q) or (1, Q), true for padding.
            reference_points: (B·T, Q, L, 2), or boxes (B·T, Q, L, 4).
        """
        frames, width = self.num_bev_queue, ("C", self.embed_dims)

        def axes(rows: tuple[Any, ...], queries: tuple[Any, ...]) -> list[tuple[Any, ...]]:
            return [rows, queries, width] if self.batch_first else [queries, rows, width]

        def batch_first(tensor: Tensor) -> Tensor:
            return tensor if self.batch_first else tensor.transpose(0, 1)

        def by_frame(tensor: Tensor) -> Tensor:
            return tensor.view(batch, frames, *tensor.shape[1:])

        check_features("query", query, axes(("B",), ("Q",)), self.sampling_offsets)
        batch, queries, _ = batch_first(query).shape
        device, rows, length = query.device, ("B·T", batch * frames), ("Q", queries)
        if identity is not None:
            expect("identity", identity, axes(("B", batch), length), device=device)
        if key_padding_mask is not None:
            expect("key_padding_mask", key_padding_mask, [(*rows, 1), length], MASKS, device)
            key_padding_mask = by_frame(key_padding_mask.expand(batch * frames, -1))
        reference_axes = [rows, length, ("L", self.num_levels, 1), ("", 2, 4)]
        reference_points = expect("reference_points", reference_points, reference_axes, device=device)
        self.check_levels("spatial_shapes", spatial_shapes)
        assert spatial_shapes is not None

        if value is None:
            queue = batch_first(query)[:, None]  # projected once, sampled T times
        else:
            check_features("value", value, axes(rows, length), self.value_proj)
            queue = by_frame(batch_first(value))
        history = queue.expand(-1, frames, -1, -1).unbind(1)[:-1]
        current = batch_first(with_position(query, query_pos, axes(("B", batch, 1), length), self.sampling_offsets))
        offsets, logits = self.project_query(torch.cat([*history, current], -1), frame_axis=True)
        sampled = temporal_self_attn(
            self.project_value(queue, key_padding_mask).expand(-1, frames, -1, -1, -1),
            spatial_shapes,
            by_frame(reference_points),
            offsets,
            logits,
            level_start_index=level_start_index,
            backend=self.backend,
        )
        return self.dropout(batch_first(self.output_proj(sampled))) + (query if identity is None else identity)
