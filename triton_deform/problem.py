"""The description of a call. All four operators are one computation over *views*: frames, cameras or just one."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

PLAIN = "ms_deform_attn"
FUSED = "fused_ms_deform_attn"
TSA = "temporal_self_attn"
SCA = "spatial_cross_attn"
OPERATORS = (PLAIN, FUSED, TSA, SCA)

MAX_SIDE = 2**23  # Pixel coordinates and their halves stay exact in fp32.
MAX_PIXELS = 2**30  # Pixel indices stay in int32, the ring outside a map included.
MAX_ROWS = 2**31 - 2**16  # B·views·Q·M stays in int32, rounded up to whole programs.
MAX_CAMERAS = 63  # A query's cameras are the bits of one integer.

Shapes = tuple[tuple[int, int], ...]


class Tensors(NamedTuple):
    """A call's tensors. For the plain operator, `offsets` and `logits` hold the locations and the weights."""

    value: Tensor
    references: Tensor | None
    offsets: Tensor
    logits: Tensor
    visible: Tensor | None = None
    shapes: Tensor | None = None
    starts: Tensor | None = None

    @property
    def differentiable(self) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        """The inputs that can have a gradient, in the order of `Needs`."""
        return self.value, self.references, self.offsets, self.logits

    @property
    def batched(self) -> tuple[Tensor | None, ...]:
        """The inputs whose first axis is the batch."""
        return self.value, self.references, self.offsets, self.logits, self.visible

    @property
    def level_tables(self) -> tuple[Tensor | None, Tensor | None]:
        return self.shapes, self.starts


class Options(NamedTuple):
    """A call's other arguments. An empty tuple stands for one that was not given."""

    operator: str
    sizes: tuple[int, ...]  # H, W, H, W, ... when the shapes did not come as a tensor
    points: tuple[int, ...]
    sampling: str
    offset_scale: float
    grid: tuple[int, ...]
    backend: str


class Needs(NamedTuple):
    """Which inputs need a gradient."""

    value: bool = False
    references: bool = False
    offsets: bool = False
    logits: bool = False

    @property
    def points(self) -> bool:
        """Whether any input that places or weighs the samples does."""
        return self.references or self.offsets or self.logits


class Pass(NamedTuple):
    """The forward pass, or the backward pass for some gradients."""

    backward: bool
    needs: Needs = Needs()


FORWARD = Pass(backward=False)
EVERY_GRADIENT = Needs(value=True, references=True, offsets=True, logits=True)
TRAINING = Needs(value=True, offsets=True, logits=True)  # Most models' references are constants.

Gradients = tuple[Tensor | None, ...]  # in the order of `Needs`


@dataclass(frozen=True)
class Problem:
    """A checked call, without its data."""

    operator: str
    batch: int
    views: int
    queries: int
    heads: int
    channels: int
    pixels: int
    points: tuple[int, ...]  # for each level
    shapes: Shapes | None  # None while they are on a GPU, where only the kernel reads them
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype, torch.dtype]  # value, references, offsets, logits
    device: torch.device
    anchors: int = 1
    box: bool = False
    discrete: bool = False
    offset_scale: float = 0.5
    grid: tuple[int, ...] = ()  # (H, W) if the queries are a grid of their own

    @property
    def frames(self) -> int:
        """How many sets of offsets and logits a query has. Cameras share one."""
        return self.views if self.operator == TSA else 1

    @property
    def samples(self) -> int:
        """Points for each query, head and view."""
        return sum(self.points)

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.float64 if self.dtypes[0] == torch.float64 else torch.float32

    @property
    def output_shape(self) -> tuple[int, int, int]:
        return self.batch, self.queries, self.heads * self.channels

    def canonical(self, tensors: Tensors) -> Tensors:
        """Give every operator's tensors the same axes, with K = ΣP.

        value (B, views, S, M, D), references (B, views, Q, L or Z, 2 or 4), offsets (B, Q, M, frames, K, 2) and
        logits (B, Q, M, frames, K).
        """
        value, references = tensors.value, tensors.references
        if value.dim() == 4:
            value = value[:, None]
        if references is not None:
            if references.dim() == 4:
                references = references[:, None]
            rows = self.anchors if self.operator == SCA else len(self.points)
            references = references.expand(self.batch, self.views, -1, rows, -1)
        points = (self.batch, self.queries, self.heads, self.frames, self.samples)
        offsets, logits = tensors.offsets.reshape(*points, 2), tensors.logits.reshape(points)
        return Tensors(value, references, offsets, logits, tensors.visible, tensors.shapes, tensors.starts)


def reference_gradient(references: Tensor, canonical: Tensor) -> Tensor:
    """Sum a gradient with canonical axes over those that the caller's references broadcast."""
    grad = canonical if references.dim() == 5 else canonical[:, 0]
    return grad.sum_to_size(references.shape).to(references.dtype)
