"""Input checks. Each error names the argument, what came and what was expected."""

from collections.abc import Sequence
from operator import index
from typing import Any

import torch
from torch import Tensor

from triton_deform.problem import (
    FUSED,
    MAX_CAMERAS,
    MAX_PIXELS,
    MAX_ROWS,
    MAX_SIDE,
    PLAIN,
    SCA,
    TSA,
    Options,
    Problem,
    Shapes,
    Tensors,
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
    operator = options.operator
    if options.backend not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', got {options.backend!r}")
    if options.sampling not in ("bilinear", "discrete"):
        raise ValueError(f"sampling must be 'bilinear' or 'discrete', got {options.sampling!r}")

    view_axis = {TSA: [("T",)], SCA: [("N",)]}.get(operator, [])
    value = expect("value", tensors.value, [("B",), *view_axis, ("S",), ("M",), ("D",)])
    batch, *view_count, pixels, heads, channels = shape_of(value)
    views, device = view_count[0] if view_axis else 1, value.device
    if views == 0:
        raise ValueError(f"value must hold at least one frame or camera, got shape {shape_of(value)}")
    levels = _count_levels(tensors, options, device)

    point_axes: list[Axis] = [("L", levels), ("P",)]
    if options.points:
        if len(options.points) != levels or min(options.points) < 1:
            raise ValueError(f"points_per_level must hold {levels} positive counts, got {list(options.points)}")
        point_axes = [("ΣP", sum(options.points))]
    axes = [("B", batch), ("Q",), ("M", heads), *([("T", views)] if operator == TSA else []), *point_axes]
    names = ("sampling_offsets", "attention_logits")
    if operator == PLAIN:
        names = ("sampling_locations", "attention_weights")
    offsets = expect(names[0], tensors.offsets, [*axes, ("", 2)], device=device)
    axes = [(axis[0], size) for axis, size in zip(axes, shape_of(offsets), strict=False)]
    logits = expect(names[1], tensors.logits, axes, device=device)
    _, queries, *_, count = shape_of(logits)
    if count == 0:
        raise ValueError(f"{names[0]} must hold at least one point for each level, got shape {shape_of(offsets)}")
    if options.grid and (len(options.grid) != 2 or options.grid[0] < 0 or options.grid[0] * options.grid[1] != queries):
        raise ValueError(f"query_grid must be (H, W) with H·W = Q = {queries}, got {options.grid}")

    references = offsets
    if operator != PLAIN:
        reference_axes: dict[str, list[Axis]] = {
            FUSED: [("B", batch, 1), ("Q", queries), ("L", levels, 1), ("", 2, 4)],
            TSA: [("B", batch, 1), ("T", views, 1), ("Q", queries), ("L", levels, 1), ("", 2, 4)],
            SCA: [("B", batch, 1), ("N", views), ("Q", queries), ("Z",), ("", 2)],
        }
        references = expect("reference_points", tensors.references, reference_axes[operator], device=device)
    *_, reference_rows, coordinates = shape_of(references)
    if operator == SCA:
        expect("visible", tensors.visible, [("B", batch), ("N", views), ("Q", queries)], (torch.bool,), device)
        if reference_rows == 0:
            raise ValueError(f"reference_points must hold at least one anchor, got shape {shape_of(references)}")

    return Problem(
        operator=operator,
        batch=batch,
        views=views,
        queries=queries,
        heads=heads,
        channels=channels,
        pixels=pixels,
        points=options.points or (count,) * levels,
        shapes=None,
        dtypes=(value.dtype, references.dtype, offsets.dtype, logits.dtype),
        device=device,
        anchors=reference_rows if operator == SCA else 1,
        box=bool(coordinates == 4),
        discrete=options.sampling == "discrete",
        offset_scale=float(options.offset_scale),
        grid=options.grid,
    )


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
    if problem.operator == SCA and problem.views > MAX_CAMERAS:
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
