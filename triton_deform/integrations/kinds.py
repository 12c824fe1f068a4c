"""What a host library's file declares for each of its layers, and the steps that their replacements share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triton_deform.functional import Backend, LevelStarts, Sampling, SpatialShapes, fused_ms_deform_attn

Layer = Any  # a host's module, with whatever attributes its library gives it
Call = dict[str, Any]
Forward = Callable[..., Any]

PROJECTIONS = ("sampling_offsets", "attention_weights", "value_proj", "output_proj")
SIZES = (
    *("d_model", "embed_dims", "head_dim", "im2col_step"),
    *("n_heads", "n_levels", "n_points", "num_heads", "num_levels", "num_points"),
)
HOST_DEVICES = ("mps", "xla")  # A host's sampler may have code of its own for these, and keeps it.


class Unsupported(Exception):
    """Why a layer is not fused, or a sampler not replaced."""


@dataclass(frozen=True)
class Kind:
    """One formulation of a layer."""

    operator: str
    # It takes the layer, then `backend` and those of the host's arguments that matter, by name. It returns None for a
    # call that it leaves to the host's forward.
    forward: Forward
    calls: Callable[[Layer], Iterator[Call]]  # trial arguments that together take every branch of the host's forward
    reads: tuple[str, ...] = ()  # what the host's forward may use besides the projections and the sizes
    unused: tuple[str, ...] = ()  # arguments that the host may take and must ignore
    pins: tuple[str, ...] = ()  # attributes that choose the host's code: once one changes, the layer is no longer fused
    absorbs: str | None = None  # a submodule whose work `forward` does without calling it

    @property
    def names(self) -> set[str]:
        """All that screening lets pass."""
        return {*PROJECTIONS, *SIZES, *self.reads, *self.pins, self.absorbs or ""}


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
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    """Deformable DETR's attention, batch first, with `axes` (M, L, P). Returns the output and the logits."""
    value, offsets, logits = project(layer, query, value, padding, axes)
    references = for_each_query(references, query)
    sampled = fused_ms_deform_attn(
        value, shapes, references, offsets, logits, level_start_index=starts, backend=backend
    )
    return layer.output_proj(sampled), logits


def attend_boxes(
    layer: Layer,
    query: Tensor,
    value: Tensor,
    boxes: Tensor,
    shapes: SpatialShapes,
    points: Sequence[int],
    scale: Tensor,
    backend: Backend,
    sampling: Sampling = "bilinear",
    starts: LevelStarts = None,
) -> tuple[Tensor, Tensor]:
    """RT-DETRv2's and D-FINE's attention to a value (B, S, M, D). Returns the samples and the logits.

    `scale` starts as 1/P for each point, but checkpoints hold it, so it cannot be assumed. The fused operator divides
    by each level's P, which is undone here.
    """
    shape = (*query.shape[:2], value.shape[2], sum(points))
    scale, offset_scale = scale.to(query.dtype), layer.offset_scale
    if min(points) == max(points):
        offset_scale = offset_scale * points[0]
    else:
        scale = torch.cat([part * count for part, count in zip(scale.split(list(points)), points, strict=True)])
    offsets, logits = (
        layer.sampling_offsets(query).view(*shape, 2) * scale[:, None],
        layer.attention_weights(query).view(shape),
    )
    if sampling == "discrete":  # The host leaves these gradients None, which an optimiser tells from zero.
        offsets, boxes = offsets.detach(), boxes.detach()
    options: Call = {"points_per_level": points, "sampling": sampling, "level_start_index": starts, "backend": backend}
    boxes = for_each_query(boxes, query)
    return fused_ms_deform_attn(value, shapes, boxes, offsets, logits, offset_scale=offset_scale, **options), logits


def is_one_box(references: Tensor) -> bool:
    """Whether each query has one box for all its points."""
    return references.dim() == 4 and references.shape[2] == 1 and references.shape[3] == 4


def for_each_query(references: Tensor, query: Tensor) -> Tensor:
    return (
        references.expand(-1, query.shape[1], -1, -1)
        if references.dim() == 4 and references.shape[1] == 1
        else references
    )


def is_autocast(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def like_grid_sample(sampled: Tensor, logits: Tensor) -> Tensor:
    """Give samples the dtype of a host that no projection follows. Autocast runs its `grid_sample` in fp32."""
    return sampled.to(torch.promote_types(sampled.dtype, torch.float32 if is_autocast(sampled) else logits.dtype))


def by_level(value: Tensor, sizes: Sequence[Sequence[int]]) -> tuple[Tensor, ...]:
    """Split (B, M, D, S) as D-FINE does."""
    return value.split([height * width for height, width in sizes], 3)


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
    spread: int = 1  # the size of the features; large ones meet any clamp

    def __post_init__(self) -> None:
        self.sizes = [((3, 5), (4, 2), (1, 2))[level % 3] for level in range(self.levels)]
        self.shapes = torch.tensor(self.sizes)
        areas = self.shapes.prod(1)
        self.starts, self.pixels = areas.cumsum(0) - areas, int(areas.sum())
        self.queries = self.queries or self.pixels

    def query(self) -> Tensor:
        return self.spread * noise(self.batch, self.queries, self.width)

    def value(self) -> Tensor:
        return self.spread * noise(self.batch, self.pixels, self.width)

    def mask(self, *shape: int) -> Tensor:
        return noise(*(shape or (self.batch, self.pixels))) > 0.3

    def references(self, *shape: int) -> Tensor:
        """Some fall outside the maps."""
        return 0.5 + 0.4 * noise(*(shape or (self.batch, self.queries, self.levels)), self.coordinates)

    def points_and_box(self) -> tuple[Tensor, Tensor]:
        """References for the layers that are fused only with one box for each query: first those that are not."""
        points, box = noise(self.batch, self.queries, self.levels, 2), noise(self.batch, self.queries, 1, 4)
        return 0.5 + 0.4 * points, 0.5 + 0.4 * box


def trials(levels: int, width: int) -> list[Trial]:
    """An encoder's and a decoder's call, each with points and with boxes, and with and without optional arguments."""
    return [
        Trial(1, levels, width, full=False),
        Trial(3, levels, width, coordinates=4),
        Trial(7, levels, width, queries=5),
        Trial(2, levels, width, queries=9, coordinates=4, full=False, spread=16),
    ]
