"""Input checks. Each error names the argument, what came and what was expected."""

from collections.abc import Sequence
from operator import index
from typing import Any

import torch
from torch import Tensor

from triton_deform.problem import (
    MAX_CAMERAS,
    MAX_PIXELS,
    MAX_ROWS,
    MAX_SIDE,
    TRAITS,
    Options,
    Problem,
    Shapes,
    Tensors,
    Window,
)

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGERS = (torch.int32, torch.int64)
_WHOLE = (int, torch.SymInt)

# An axis is (label, *allowed sizes). With no sizes, any is allowed.
Axis = tuple[Any, ...]


def expect(
    name: str,
    tensor: object,
    axes: Sequence[Axis],
    dtypes: Sequence[torch.dtype] = FLOATS,
    device: torch.device | None = None,
) -> Tensor:
    """Return `tensor` if it has these axes, one of these dtypes and this device."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {tensor.layout}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device} like the other inputs, got {tensor.device}")
    if tensor.dim() != len(axes) or not _fits(tensor.shape, axes):
        raise ValueError(f"{name} must have shape ({', '.join(map(_label, axes))}), got {shape_of(tensor)}")
    return tensor


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """A shape to check or to branch on. Under `torch.jit.trace`, where sizes are tensors, it is the example's."""
    return tuple(map(index, tensor.shape)) if torch.jit.is_tracing() else tuple(tensor.shape)


def _fits(shape: Sequence[Any], axes: Sequence[Axis]) -> bool:
    if torch.jit.is_tracing():  # Comparing its sizes as they are would warn that the trace may be wrong.
        shape, axes = list(map(index, shape)), [(label, *map(index, sizes)) for label, *sizes in axes]
    for position, axis in enumerate(axes):
        if len(axis) == 1:
            continue
        size = shape[position]
        if not (size == axis[1] or any(size == allowed for allowed in axis[2:])):
            return False
    return True


def _label(axis: Axis) -> str:
    label, *sizes = axis
    allowed = " or ".join(dict.fromkeys(f"{size}" for size in sizes))
    return "=".join(part for part in (label, allowed) if part)


def integers(name: str, items: Any) -> tuple[Any, ...]:
    """Read a list of whole numbers, leaving symbolic ones symbolic."""
    try:
        return tuple([item if isinstance(item, _WHOLE) else index(item) for item in items])
    except TypeError:
        raise TypeError(f"{name} must be a list of integers, got {items!r}") from None


def pairs(sizes: Sequence[int]) -> Shapes:
    """H, W, H, W, ... as (H, W) pairs."""
    return tuple(zip(sizes[::2], sizes[1::2], strict=True))


def describe(tensors: Tensors, options: Options) -> Problem:
    """Check everything but the numbers in the level tables, which `check_levels` reads. Sizes may be symbolic."""
    traits = TRAITS[options.operator]
    check_backend(options.backend)
    if options.sampling not in ("bilinear", "discrete"):
        raise ValueError(f"sampling must be 'bilinear' or 'discrete', got {options.sampling!r}")

    view_axis: list[Axis] = [] if traits.views == "one" else [("T" if traits.views == "frames" else "N",)]
    value = expect("value", tensors.value, [("B",), *view_axis, ("S",), ("M",), ("D",)])
    batch, *view_count, pixels, heads, channels = shape_of(value)
    views, device = view_count[0] if view_axis else 1, value.device
    if views == 0:
        raise ValueError(f"value must hold at least one frame or camera, got shape {shape_of(value)}")
    levels = _count_levels(tensors, options, device)
    window = Window(*options.points) if traits.locations == "window" else None
    queries, points = _check_points(tensors, options, (batch, views, heads, levels), window)
    if options.grid and (len(options.grid) != 2 or options.grid[0] < 0 or options.grid[0] * options.grid[1] != queries):
        raise ValueError(f"query_grid must be (H, W) with H·W = Q = {queries}, got {options.grid}")

    references, anchors, coordinates = tensors.offsets, points[0] if traits.anchored else 1, 2
    if traits.takes_references:
        axes: list[Axis] = [
            ("B", batch, 1),
            *[("T", views, 1)] * len(view_axis),
            ("Q", queries),
            ("L", levels, 1),
            ("", 2, 4),
        ]
        if traits.anchored:
            axes = [("B", batch, 1), ("N", views), ("Q", queries), ("Z",), ("", 2)]
        references = expect("reference_points", tensors.references, axes, device=device)
        *_, count, coordinates = shape_of(references)
        anchors = count if traits.anchored else 1
    if traits.views == "cameras":
        expect("visible", tensors.visible, [("B", batch), ("N", views), ("Q", queries)], (torch.bool,), device)
    if anchors == 0:
        raise ValueError(f"reference_points must hold at least one anchor, got shape {shape_of(references)}")

    return Problem(
        operator=options.operator,
        batch=batch,
        views=views,
        queries=queries,
        heads=heads,
        channels=channels,
        pixels=pixels,
        points=points,
        shapes=None,
        dtypes=(value.dtype, references.dtype, tensors.offsets.dtype, tensors.logits.dtype),
        device=device,
        anchors=anchors,
        box=bool(coordinates == 4),
        discrete=options.sampling == "discrete",
        offset_scale=float(options.offset_scale),
        grid=options.grid,
        window=window,
    )


def check_backend(backend: object) -> None:
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', got {backend!r}")


def _check_points(
    tensors: Tensors, options: Options, sizes: tuple[int, ...], window: Window | None
) -> tuple[int, tuple[int, ...]]:
    """Check the offsets and logits, or the locations and weights. Returns Q and each level's points."""
    traits, device, (batch, views, heads, levels) = TRAITS[options.operator], tensors.value.device, sizes
    names = ("sampling_offsets", "attention_logits") if traits.softmax else ("sampling_locations", "attention_weights")
    counts = options.points if window is None else (window.taps,)
    point_axes: list[Axis] = [("L", levels), ("P",)]
    if counts:
        if len(counts) != levels or min(counts) < 1:
            raise ValueError(f"points_per_level must hold {levels} positive counts, got {list(counts)}")
        point_axes = [("ΣP", sum(counts))]
    shared, frame_axis = traits.locations == "shared", [("T", views)] * (traits.views == "frames")
    inner: list[Axis] = [("P",), ("N", views)] if shared else [("M", heads), *frame_axis, *point_axes]
    axes: list[Axis] = [("B", batch), ("Q",), *inner]
    shape = shape_of(expect(names[0], tensors.offsets, [*axes, ("", 2)], device=device))
    axes = [(axis[0], size) for axis, size in zip(axes, shape, strict=False)]
    expect(names[1], tensors.logits, axes + [("L", levels), ("M", heads)] * shared, device=device)
    count = shape[2] if shared else shape[-2]
    if count == 0:
        raise ValueError(f"{names[0]} must hold at least one point for each level, got shape {shape}")
    return shape[1], counts or (count,) * levels


def read_window(kernel_size: Any, stride: Any, padding: Any, dilation: Any, remove_center: Any) -> Window:
    """Each size is a number or an (h, w) pair."""
    numbers: list[int] = []
    for name, size, least in (
        ("kernel_size", kernel_size, 1),
        ("stride", stride, 1),
        ("padding", padding, 0),
        ("dilation", dilation, 1),
    ):
        try:
            height, width = integers(name, size if isinstance(size, (list, tuple)) else (size, size))
        except (TypeError, ValueError):
            raise TypeError(f"{name} must be an integer or an (h, w) pair of integers, got {size!r}") from None
        if not (least <= height <= MAX_SIDE and least <= width <= MAX_SIDE):
            raise ValueError(f"{name} must be from {least} to {MAX_SIDE}, got {size!r}")
        numbers += [height, width]
    numbers.append(int(bool(remove_center)))
    window = Window(*numbers)
    if remove_center and (window.height % 2 == 0 or window.width % 2 == 0 or window.taps == 0):
        raise ValueError(f"remove_center needs an odd kernel_size with more than one tap, got {kernel_size!r}")
    return window


def check_window_inputs(x: Tensor, offsets: Tensor, weights: Tensor, window: Window) -> tuple[int, int]:
    """Check the tensors of `dcn`, and return its output's (Ho, Wo)."""
    batch, height, width, heads, _ = shape_of(expect("x", x, [("B",), ("H",), ("W",), ("M",), ("D",)]))
    lines, columns = window.output_sides(height, width)
    if height < 1 or width < 1 or lines < 1 or columns < 1:
        raise ValueError(
            f"x must be at least as large as the window once it is padded, got H={height}, W={width} for {window}"
        )
    axes: list[Axis] = [("B", batch), ("Ho", lines), ("Wo", columns), ("M", heads), ("K", window.taps)]
    expect("offsets", offsets, [*axes, ("", 2)], device=x.device)
    expect("weights", weights, axes, device=x.device)
    return lines, columns


def _count_levels(tensors: Tensors, options: Options, device: torch.device) -> int:
    levels = len(options.sizes) // 2
    if tensors.shapes is not None:
        levels = int(shape_of(expect("spatial_shapes", tensors.shapes, [("L",), ("", 2)], INTEGERS))[0])
    if levels == 0:
        raise ValueError("spatial_shapes must hold at least one (H, W) pair, got none")
    if tensors.starts is not None:
        expect("level_start_index", tensors.starts, [("L", levels)], INTEGERS)
    for name, table in (("spatial_shapes", tensors.shapes), ("level_start_index", tensors.starts)):
        if table is not None and not table.is_cpu and table.device != device:
            raise ValueError(f"{name} must be on the CPU or on {device} like the other inputs, got {table.device}")
    return levels


def check_limits(problem: Problem) -> None:
    rows = problem.batch * problem.views * problem.queries * problem.heads
    if problem.pixels > MAX_PIXELS:
        raise ValueError(f"value must have at most {MAX_PIXELS} pixels (S), got {problem.pixels}")
    if rows > MAX_ROWS:
        raise ValueError(f"B·Q·M, times the frames or cameras, must be at most {MAX_ROWS}, got {rows}: split the batch")
    if problem.traits.skips_views and problem.views > MAX_CAMERAS:
        raise ValueError(f"value must have at most {MAX_CAMERAS} cameras (N), got {problem.views}")


def read_shapes(tensors: Tensors, options: Options) -> Shapes:
    """The level shapes as numbers. This waits for the GPU if they are there."""
    return pairs(options.sizes if tensors.shapes is None else tensors.shapes.flatten().tolist())


def check_levels(shapes: Shapes, starts: Sequence[int] | None, pixels: int) -> None:
    """Check that the level tables describe a value of `pixels` pixels."""
    if not all(1 <= side <= MAX_SIDE for shape in shapes for side in shape):
        raise ValueError(f"spatial_shapes must hold sides from 1 to {MAX_SIDE}, got {list(shapes)}")
    total = sum(height * width for height, width in shapes)
    if total != pixels:
        raise ValueError(f"spatial_shapes must add up to the S = {pixels} pixels of value, got {total}: {list(shapes)}")
    if starts is not None:
        check_starts(shapes, starts)


def check_starts(shapes: Shapes, starts: Sequence[int]) -> None:
    expected = [0]
    for height, width in shapes[:-1]:
        expected.append(expected[-1] + height * width)
    if list(starts) != expected:
        raise ValueError(f"level_start_index must be the running sum of H·W, {expected}, got {list(starts)}")
