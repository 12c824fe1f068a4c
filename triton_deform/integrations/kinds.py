"""What a host library's file declares for each of its layers, and the steps that their replacements share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triton_deform.functional import LevelStarts, SpatialShapes, fused_ms_deform_attn

Layer = Any  # a host's module, with whatever attributes its library gives it
Call = dict[str, Any]


class Unsupported(Exception):
    """Why a layer is left as it is."""


@dataclass(frozen=True)
class Kind:
    """One formulation of a layer."""

    name: str  # Pickled models hold it.
    operator: str
    forward: Callable[..., Any]  # takes the layer, then those of the host's arguments that matter, by name
    calls: Callable[[Layer], Iterator[Call]]  # trial arguments that together reach every branch of the host's forward
    unused: tuple[str, ...] = ()  # arguments that the host may take and must ignore
    absorbs: str | None = None  # a submodule whose work `forward` does without calling it
    may_fail: tuple[str, ...] = ()  # arguments with which the original raises


def project(
    layer: Layer, query: Tensor, value: Tensor, padding: Tensor | None, axes: tuple[int, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    """The value (..., M, D), offsets (B, Q, *axes, 2) and logits (B, Q, *axes), where `axes` starts with M."""
    shape = (*query.shape[:2], *axes)
    value = split_heads(layer.value_proj(value), padding, axes[0])
    return value, layer.sampling_offsets(query).view(*shape, 2), layer.attention_weights(query).view(shape)


def split_heads(value: Tensor, padding: Tensor | None, heads: int) -> Tensor:
    if padding is not None:
        value = value.masked_fill(padding[..., None], 0)
    return value.reshape(*value.shape[:-1], heads, value.shape[-1] // heads)


def attend(
    layer: Layer,
    query: Tensor,
    value: Tensor,
    padding: Tensor | None,
    references: Tensor,
    shapes: SpatialShapes,
    starts: LevelStarts,
    axes: tuple[int, int, int],
) -> tuple[Tensor, Tensor]:
    """Deformable DETR's attention, batch first, with `axes` (M, L, P). Returns the output and the logits."""
    value, offsets, logits = project(layer, query, value, padding, axes)
    if references.dim() == 4 and references.shape[1] == 1:
        references = references.expand(-1, query.shape[1], -1, -1)
    sampled = fused_ms_deform_attn(value, shapes, references, offsets, logits, level_start_index=starts)
    return layer.output_proj(sampled), logits


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float64)


@dataclass
class Trial:
    """Random inputs for one trial call."""

    batch: int
    levels: int
    width: int
    queries: int = 0  # by default, one for each pixel
    coordinates: int = 2
    full: bool = True  # whether the optional arguments are given

    def __post_init__(self) -> None:
        self.sizes = [((3, 4), (2, 1), (1, 2))[level % 3] for level in range(self.levels)]
        self.shapes = torch.tensor(self.sizes)
        areas = self.shapes.prod(1)
        self.starts, self.pixels = areas.cumsum(0) - areas, int(areas.sum())
        self.queries = self.queries or self.pixels

    def query(self) -> Tensor:
        return noise(self.batch, self.queries, self.width)

    def value(self) -> Tensor:
        return noise(self.batch, self.pixels, self.width)

    def mask(self, *shape: int) -> Tensor:
        return noise(*(shape or (self.batch, self.pixels))) > 0.3

    def references(self, *shape: int) -> Tensor:
        """Some fall outside the maps."""
        return 0.5 + 0.4 * noise(*(shape or (self.batch, self.queries, self.levels)), self.coordinates)


def trials(levels: int, width: int) -> list[Trial]:
    """An encoder's and a decoder's call, each with points and with boxes, and with and without optional arguments."""
    return [
        Trial(1, levels, width, full=False),
        Trial(3, levels, width, coordinates=4),
        Trial(2, levels, width, queries=5),
        Trial(2, levels, width, queries=5, coordinates=4, full=False),
    ]
