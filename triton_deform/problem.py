"""The description of a call. Every operator is one computation over *views*: frames, cameras or just one."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

PLAIN = "ms_deform_attn"
FUSED = "fused_ms_deform_attn"
TSA = "temporal_self_attn"
SCA = "spatial_cross_attn"
AGGREGATION = "deformable_aggregation"
DCN = "dcn"


class Traits(NamedTuple):
    """All that tells one operator from another. Backends, checks and the tuner read these, and not its name."""

    # Where a sample lies:
    #   given       at its location.
    #   references  at its level's reference, plus its offset.
    #   anchors     at anchor `p mod Z` of its view, plus its offset.
    #   shared      at its point's location in its view, which all heads and levels share.
    #   window      at its tap of a convolution's window, plus its offset.
    locations: Literal["given", "references", "anchors", "shared", "window"]
    softmax: bool  # whether the weights are a softmax of logits, or are used as given
    # How views combine:
    #   one      There is only one.
    #   frames   The mean of all, each with its own offsets and logits.
    #   cameras  The mean of those that `visible` marks for the query. They share its offsets and logits.
    #   sum      The sum, for each point, of those whose image holds it. Each has its own weights.
    views: Literal["one", "frames", "cameras", "sum"]

    @property
    def takes_references(self) -> bool:
        return self.locations in ("references", "anchors")

    @property
    def anchored(self) -> bool:
        """Whether point p starts from reference `p mod Z` on every level, instead of from its level's."""
        return self.locations in ("anchors", "shared")

    @property
    def skips_views(self) -> bool:
        """Whether most views are not sampled, and must cost almost nothing."""
        return self.views in ("cameras", "sum")


TRAITS = {
    PLAIN: Traits("given", softmax=False, views="one"),
    FUSED: Traits("references", softmax=True, views="one"),
    TSA: Traits("references", softmax=True, views="frames"),
    SCA: Traits("anchors", softmax=True, views="cameras"),
    AGGREGATION: Traits("shared", softmax=False, views="sum"),
    DCN: Traits("window", softmax=False, views="one"),
}
OPERATORS = tuple(TRAITS)

MAX_SIDE = 2**23  # Pixel coordinates and their halves stay exact in fp32.
MAX_PIXELS = 2**30  # Pixel indices stay in int32, the ring outside a map included.
MAX_ROWS = 2**31 - 2**16  # B·views·Q·M stays in int32, rounded up to whole programs.
MAX_CAMERAS = 63  # A query's cameras are the bits of one integer.

Shapes = tuple[tuple[int, int], ...]


class Tensors(NamedTuple):
    """A call's tensors. Where locations or weights are given as they are, `offsets` and `logits` hold them."""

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
    points: tuple[int, ...]  # each level's P, or the numbers of a `Window`
    sampling: str
    offset_scale: float
    grid: tuple[int, ...]
    backend: str


class Window(NamedTuple):
    """A convolution's window. Its taps are ordered with x slowest."""

    height: int
    width: int
    stride_y: int
    stride_x: int
    padding_y: int
    padding_x: int
    dilation_y: int
    dilation_x: int
    remove_center: int = 0  # 1 if the middle tap is left out

    @property
    def taps(self) -> int:
        return self.height * self.width - self.remove_center

    def output_sides(self, height: int, width: int) -> tuple[int, int]:
        return (
            (height + 2 * self.padding_y - self.dilation_y * (self.height - 1) - 1) // self.stride_y + 1,
            (width + 2 * self.padding_x - self.dilation_x * (self.width - 1) - 1) // self.stride_x + 1,
        )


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
    window: Window | None = None

    @property
    def traits(self) -> Traits:
        return TRAITS[self.operator]

    @property
    def frames(self) -> int:
        """How many sets of offsets and logits a query has. Cameras share one."""
        return self.views if self.traits.views == "frames" else 1

    @property
    def samples(self) -> int:
        """Points for each query, head and view."""
        return sum(self.points)

    @property
    def reference_count(self) -> int:
        """References for each query and view."""
        return self.anchors if self.traits.anchored else len(self.points)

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

        Shared locations become the references, with offsets that are all zero. Their weights are a view with the axes
        (B, Q, M, views, L, P), which cannot be merged without a copy.
        """
        value, references = tensors.value, tensors.references
        points = (self.batch, self.queries, self.heads, self.frames, self.samples)
        if self.traits.locations == "shared":
            anchors, zeros = tensors.offsets.permute(0, 3, 1, 2, 4), tensors.offsets.new_zeros(()).expand(*points, 2)
            return tensors._replace(references=anchors, offsets=zeros, logits=tensors.logits.permute(0, 1, 5, 3, 4, 2))
        if value.dim() == 4:
            value = value[:, None]
        if references is not None:
            if references.dim() == 4:
                references = references[:, None]
            references = references.expand(self.batch, self.views, -1, self.reference_count, -1)
        offsets, logits = tensors.offsets.reshape(*points, 2), tensors.logits.reshape(points)
        return Tensors(value, references, offsets, logits, tensors.visible, tensors.shapes, tensors.starts)


def reference_gradient(references: Tensor, canonical: Tensor) -> Tensor:
    """Sum a gradient with canonical axes over those that the caller's references broadcast."""
    grad = canonical if references.dim() == 5 else canonical[:, 0]
    return grad.sum_to_size(references.shape).to(references.dtype)
