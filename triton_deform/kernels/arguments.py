"""What a kernel is told about a call: `Inputs` and `Sizes` at run time, and `Spec` at compile time."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Inputs(NamedTuple):
    """Pointers to a call's tensors, or None. A level table that came on the host is a tuple of `pack`ed numbers."""

    value: Any
    references: Any
    offsets: Any
    logits: Any
    visible: Any
    shapes: Any
    starts: Any


class Sizes(NamedTuple):
    """A stride is counted in its tensor's unit, which `Spec` holds."""

    queries: Any
    pixels: Any
    grid_height: Any
    grid_width: Any
    value_batch_stride: Any
    value_view_stride: Any
    value_pixel_stride: Any
    value_head_stride: Any
    reference_batch_stride: Any
    reference_view_stride: Any
    reference_query_stride: Any
    reference_anchor_stride: Any
    offset_batch_stride: Any
    offset_query_stride: Any
    logit_batch_stride: Any
    logit_query_stride: Any
    visible_batch_stride: Any
    visible_view_stride: Any
    visible_query_stride: Any


class Spec(NamedTuple):
    """Nothing here changes with B, Q, H or W, so multi-scale training does not recompile."""

    # The variant
    referenced: bool  # whether locations are references plus offsets
    softmax: bool
    cameras: bool
    box: bool
    discrete: bool
    offset_scale: float
    real: str  # the type of coordinates and sums, which reaches the kernel as a dtype
    host_shapes: bool
    host_starts: bool
    # The sizes
    views: int
    frames: int
    turns: int  # the most views that share one set of offsets
    heads: int
    channels: int
    levels: int
    samples: int  # of one query, head and view
    points: tuple[int, ...]  # of each level
    first_samples: tuple[int, ...]  # of each level
    anchors: int  # references of one query and view
    pixel_stride: int  # or 0 if it is unusual, and may change with B
    value_unit: int  # The other strides are multiples of their tensor's unit, which proves their alignment.
    reference_unit: int
    offset_unit: int
    logit_unit: int
    # The division of work
    threads: int
    queries: int  # of one program
    program_heads: int
    line_heads: int  # heads whose rows share a cache line, and so get neighbouring threads
    split: int  # teams that share one query and head
    lanes: int  # threads of one team
    chunks: int  # vectors of a row that one thread holds
    vector: int  # channels of one access
    sweeps: int  # that a team needs to cover a long row
    group: int  # points that are loaded together
    steps: int  # groups of one team
    unroll: int
    band: int
    pixel_queries: bool


def pack(number: int) -> int:
    """Triton compiles anew when a tuple's member becomes 1 or a multiple of 16. A packed number is neither."""
    return 2 * number + 3


@triton.jit
def unpack(packed: tl.tuple) -> tl.tuple:
    numbers = ()
    for index in tl.static_range(len(packed)):
        numbers = numbers + ((packed[index] >> 1) - 1,)
    return numbers
