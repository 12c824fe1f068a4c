"""Deformable DETR's attention layer."""

from torch import Tensor, nn

from triton_deform.checks import expect
from triton_deform.functional import Backend, LevelStarts, SpatialShapes, fused_ms_deform_attn
from triton_deform.nn.projections import MASKS, Projections, check_features, renamed, reset_projection


class MSDeformAttn(Projections):
    def __init__(
        self, d_model: int = 256, n_levels: int = 4, n_heads: int = 8, n_points: int = 4, *, backend: Backend = "auto"
    ) -> None:
        super().__init__(d_model, n_heads, n_levels, n_points)
        self.d_model, self.n_levels, self.n_heads, self.n_points = d_model, n_levels, n_heads, n_points
        self.backend = backend
        self.output_proj = nn.Linear(d_model, d_model)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        reset_projection(self.output_proj)

    _reset_parameters = reset_parameters  # Deformable DETR's transformer calls it by this name.

    def forward(
        self,
        query: Tensor,
        reference_points: Tensor,
        input_flatten: Tensor,
        input_spatial_shapes: SpatialShapes,
        input_level_start_index: LevelStarts = None,
        input_padding_mask: Tensor | None = None,
    ) -> Tensor:
        """Attend from `query` (B, Q, C) to `input_flatten` (B, S, C). Returns (B, Q, C).

        Args:
            reference_points: points (B, Q, L, 2) or boxes (B, Q, L, 4).
            input_padding_mask: (B, S), true for padding.
        """
        width = ("C", self.d_model)
        batch = check_features("query", query, [("B",), ("Q",), width], self.sampling_offsets).shape[0]
        check_features("input_flatten", input_flatten, [("B", batch), ("S",), width], self.value_proj)
        if input_padding_mask is not None:
            axes = [("B", batch), ("S", input_flatten.shape[1])]
            expect("input_padding_mask", input_padding_mask, axes, MASKS, query.device)
        self.check_levels("input_spatial_shapes", input_spatial_shapes)

        value = self.project_value(input_flatten, input_padding_mask)
        offsets, logits = self.project_query(query)
        try:
            sampled = fused_ms_deform_attn(
                value,
                input_spatial_shapes,
                reference_points,
                offsets,
                logits,
                level_start_index=input_level_start_index,
                backend=self.backend,
            )
        except (ValueError, TypeError) as error:
            names = {"spatial_shapes": "input_spatial_shapes", "level_start_index": "input_level_start_index"}
            raise renamed(error, value="input_flatten", **names) from None
        return self.output_proj(sampled)
