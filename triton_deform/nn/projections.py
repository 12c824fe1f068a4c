"""The linear layers that every deformable attention module has."""

import torch
from torch import Tensor, nn

from triton_deform.checks import FLOATS, expect, shape_of
from triton_deform.geometry import initial_offsets
from triton_deform.ops.unfused import split_axes

MASKS = (torch.bool,)


class Projections(nn.Module):
    """`sampling_offsets`, `attention_weights` and `value_proj`, with the originals' names and initialisation.

    They are called as modules, so hooks, adapters and quantisation see them.
    """

    def __init__(self, width: int, heads: int, levels: int, points: int, frames: int = 1) -> None:
        super().__init__()
        if min(width, heads, levels, points, frames) < 1:
            raise ValueError(
                f"the sizes must be positive, got width {width}, {heads} heads, {levels} levels, {points} points "
                f"and {frames} frames"
            )
        if width % heads:
            raise ValueError(f"the width must be a multiple of the number of heads, got {width} and {heads}")
        self._point_axes = (heads, frames, levels, points)
        self.sampling_offsets = nn.Linear(width * frames, heads * frames * levels * points * 2)
        self.attention_weights = nn.Linear(width * frames, heads * frames * levels * points)
        self.value_proj = nn.Linear(width, width)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        heads, frames, levels, points = self._point_axes
        bias = self.sampling_offsets.bias
        bias.copy_(initial_offsets(heads, points, bias.device).repeat(1, frames * levels, 1).flatten())
        for parameter in (self.sampling_offsets.weight, *self.attention_weights.parameters()):
            parameter.zero_()
        reset_projection(self.value_proj)

    def project_value(self, value: Tensor, padding: Tensor | None) -> Tensor:
        """(..., C) to (..., M, D), zero where `padding` is true."""
        value = self.value_proj(value)
        if padding is not None:
            value = value.masked_fill(padding[..., None], 0)
        return value.view(*value.shape[:-1], self._point_axes[0], value.shape[-1] // self._point_axes[0])

    def project_query(self, query: Tensor, frame_axis: bool = False) -> tuple[Tensor, Tensor]:
        """(B, Q, C) to offsets (B, Q, M, [T,] L, P, 2) and logits (B, Q, M, [T,] L, P)."""
        heads, _, levels, points = self._point_axes
        shape = (*query.shape[:2], *(self._point_axes if frame_axis else (heads, levels, points)))
        return split_axes(self.sampling_offsets(query), *shape, 2), split_axes(self.attention_weights(query), *shape)

    def check_levels(self, name: str, shapes: object) -> None:
        levels = self._point_axes[2]
        if shapes is None or (isinstance(shapes, (list, tuple, Tensor)) and _length(shapes) != levels):
            raise ValueError(f"{name} must hold {levels} (H, W) pairs, one for each level, got {shapes!r}")


def reset_projection(layer: nn.Linear) -> None:
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)


def check_features(name: str, tensor: object, axes: list[tuple[object, ...]], layer: nn.Module) -> Tensor:
    """Check an input of `layer`, or of a layer beside it. Outside autocast it must have the parameters' dtype."""
    weight = getattr(layer, "weight", None)
    if not isinstance(weight, Tensor) or not weight.is_floating_point() or weight.is_meta:  # quantised or offloaded
        return expect(name, tensor, axes)
    dtypes = FLOATS if torch.is_autocast_enabled(weight.device.type) else (weight.dtype,)
    return expect(name, tensor, axes, dtypes, weight.device)


def with_position(query: Tensor, position: object, axes: list[tuple[object, ...]], layer: nn.Module) -> Tensor:
    """`query + query_pos`, if there is one."""
    if position is None:
        return query
    placed = query + expect("query_pos", position, axes, device=query.device)
    if placed.dtype != query.dtype:
        check_features("query_pos", position, axes, layer)
    return placed


def renamed(error: ValueError | TypeError, **names: str) -> Exception:
    """An operator's error, with the arguments named as the module's caller knows them."""
    message = str(error)
    for inner, outer in names.items():
        message = message.replace(inner, outer)
    return type(error)(message)


def _length(shapes: list[object] | tuple[object, ...] | Tensor) -> int:
    if isinstance(shapes, Tensor):
        return shape_of(shapes)[0] if shapes.dim() else 0
    return len(shapes)
