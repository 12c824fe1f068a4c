"""Lists of numbers, as callers give them. A number that a tracer follows must not become a constant of its graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triton_deform.checks import check_starts, integers, pairs


def level_shapes(shapes: Any) -> tuple[Tensor | None, tuple[int, ...]]:
    """(H, W) pairs as the numbers H, W, H, W, ..., or as a table if a tracer follows any of them as a tensor."""
    try:
        sides = [side for height, width in shapes for side in (height, width)]
        for side in sides:
            if type(side) is not int:
                return (stacked(sides).reshape(-1, 2), ()) if _followed(sides) else (None, integers("sides", sides))
    except (TypeError, ValueError):
        raise TypeError(f"spatial_shapes must be (H, W) pairs of integers, or a tensor, got {shapes!r}") from None
    return None, tuple(sides)


def level_starts(starts: Any, table: Tensor | None, sizes: tuple[int, ...]) -> Tensor | None:
    """A list of starts as a tensor for the operator to check, or None if it is checked already."""
    if not _recording():
        return torch.tensor(integers("level_start_index", starts), dtype=torch.int64, device="cpu")
    # A tensor on the CPU would keep the call out of CUDA graphs.
    device = None if table is None else table.device
    if _followed(starts):
        return stacked(list(starts), device)
    starts = integers("level_start_index", starts)
    if table is not None:
        return stacked(starts, device)
    check_starts(pairs(sizes), starts)
    return None


def query_sides(grid: Any) -> tuple[int, ...]:
    """The query grid affects only speed, so a compiled call does without one that is known only when it runs."""
    return () if torch.compiler.is_compiling() and _followed(grid) else integers("query_grid", grid)


def _followed(numbers: Any) -> bool:
    """Whether a tracer holds any of these numbers as a tensor.

    `torch.jit.trace` does so with the sizes of tensors, and Dynamo with NumPy's numbers.
    """
    if not _recording() or not isinstance(numbers, (list, tuple, np.ndarray, Tensor)):
        return False
    return any(isinstance(number, (Tensor, np.ndarray)) for number in numbers)


def stacked(numbers: Sequence[Any], device: torch.device | None = None) -> Tensor:
    """`torch.tensor(numbers)` by steps that every tracer records. By default it joins the tensors among them."""
    if device is None:
        device = ([number.device for number in numbers if isinstance(number, Tensor)] or [torch.device("cpu")])[0]
    scalars = []
    for number in numbers:
        if isinstance(number, (Tensor, np.ndarray)):
            scalar = number if isinstance(number, Tensor) else torch.as_tensor(number)
            if scalar.is_floating_point():
                raise TypeError(f"level tables must hold integers, got {scalar.dtype}")
            scalars.append(scalar.to(device, torch.int64).reshape(1))
        else:
            scalars.append(torch.full((1,), *integers("level tables", [number]), dtype=torch.int64, device=device))
    return torch.cat(scalars)


def _recording() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()
