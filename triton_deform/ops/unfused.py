"""The operators as graphs of standard operators, for tracers and converters.

Three rules keep a graph right wherever it runs. Sizes that may change (B, Q, H and W) are read from tensors and are
never branched on. The others are written as numbers, so that another input is an error. No tensor has more than five
axes, which is Core ML's limit.

A query's K = ΣP locations are one axis of x, y, x, y, ..., because runtimes broadcast slowly over a last axis of 2.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from triton_deform.geometry import tap_positions
from triton_deform.problem import Problem, Tensors

# value (B, S, M, D), locations (B, Q, M, K·2) and weights (B, Q, M, K) to (B, Q, M·D)
Sampler = Callable[[Tensor, Tensor, Tensor], Tensor]
# Each level's (H, W): numbers, symbols, or the 0-d tensors of `torch.jit.trace`
Sides = Sequence[tuple[Any, Any]]


def split_axes(projected: Tensor, *shape: int) -> Tensor:
    """A view of a projection as offsets or logits. A trace reads past it, so its many axes stay out of the graph."""
    view = projected.view(shape)
    if torch.jit.is_tracing():
        vars(view)["projected"] = projected
    return view


def standard(problem: Problem, tensors: Tensors, table: Tensor, sides: Sides) -> Tensor:
    """Any operator in standard operators alone. `table` and `sides` are two forms of the level shapes."""
    sample = partial(_discrete, problem, sides, table) if problem.discrete else partial(_bilinear, problem, sides)
    return around(sample, problem, tensors, table, skip_unseen=True)


def around(sample: Sampler, problem: Problem, tensors: Tensors, table: Tensor, skip_unseen: bool) -> Tensor:
    """Any operator as standard operators around one call of `sample` for each view.

    With `skip_unseen`, a camera samples only the queries that it sees, so sizes inside the graph depend on the data.
    """
    if problem.traits.locations == "shared":
        return _around_shared(sample, problem, tensors)
    dtype, samples = problem.compute_dtype, problem.samples
    offsets, weights = (getattr(tensor, "projected", tensor).to(dtype) for tensor in (tensors.offsets, tensors.logits))
    heads = (weights.shape[0], weights.shape[1], problem.heads)
    if problem.window is not None:
        offsets = _locate_taps(problem, table, offsets.reshape(*heads, samples * 2))
    if problem.traits.softmax:
        weights = weights.reshape(*heads[:2], problem.heads * problem.frames, samples).softmax(-1)
    frame_offsets = _split(offsets.reshape(*heads, problem.frames * samples * 2), [samples * 2] * problem.frames, 3)
    frame_weights = _split(weights.reshape(*heads, problem.frames * samples), [samples] * problem.frames, 3)

    def sample_view(value: Tensor, offsets: Tensor, weights: Tensor, references: Tensor | None = None) -> Tensor:
        return sample(value, offsets if references is None else _locate(problem, table, references, offsets), weights)

    values = _views(tensors.value.to(dtype), problem.views)
    references = [] if tensors.references is None else _views(tensors.references.to(dtype), problem.views)
    results = []
    for view in range(problem.views):
        frame = view % problem.frames
        of_queries = [frame_offsets[frame], frame_weights[frame], *references[view : view + 1]]
        if tensors.visible is None:
            results.append(sample_view(values[view], *of_queries))
        else:
            camera = _sample_seen if skip_unseen else _sample_all
            results.append(camera(partial(sample_view, values[view]), tensors.visible[:, view], *of_queries))
    total = reduce(torch.add, results)
    if tensors.visible is not None:
        total = total / tensors.visible.to(dtype).sum(1).clamp(min=1)[:, :, None]
    elif problem.views > 1:
        total = total / problem.views
    return total.to(tensors.value.dtype).contiguous()


def _around_shared(sample: Sampler, problem: Problem, tensors: Tensors) -> Tensor:
    """Each camera samples every point. One that it does not see goes far outside its maps, with a weight of zero."""
    dtype, levels, points = problem.compute_dtype, len(problem.points), problem.anchors
    batch, queries = tensors.logits.shape[:2]
    all_weights = tensors.logits.to(dtype).reshape(batch, queries, points, problem.views, levels * problem.heads)
    cameras = zip(
        tensors.value.to(dtype).unbind(1), tensors.offsets.to(dtype).unbind(3), all_weights.unbind(3), strict=True
    )
    results = []
    for value, locations, weights in cameras:
        x, y = locations.split(1, 3)
        unseen = ~((x > 0) & (x < 1) & (y > 0) & (y < 1))
        locations = locations.masked_fill(unseen, -2).reshape(batch, queries, 1, points * 2)
        weights = weights.masked_fill(unseen, 0).reshape(batch, queries, points, levels, problem.heads)
        weights = weights.transpose(2, 4).reshape(batch, queries, problem.heads, levels * points)
        results.append(sample(value, locations.repeat(1, 1, problem.heads, levels), weights))
    return reduce(torch.add, results).to(tensors.value.dtype).contiguous()


def _split(tensor: Tensor, sizes: Sequence[int], axis: int) -> Sequence[Tensor]:
    """A split into one part is a copy. It is kept only where it gives a tracer's symbol to the axis."""
    return tensor.split(list(sizes), axis) if len(sizes) > 1 or isinstance(sizes[0], torch.SymInt) else [tensor]


def _views(tensor: Tensor, views: int) -> Sequence[Tensor]:
    """The value or the references of each frame or camera."""
    return [tensor] if tensor.dim() == 4 else tensor.expand(-1, views, -1, -1, -1).unbind(1)


def _sample_all(
    sample: Callable[..., Tensor], seen: Tensor, offsets: Tensor, weights: Tensor, anchors: Tensor
) -> Tensor:
    """One camera, with sizes that never depend on the data. Unseen samples go far outside, where they cost least."""
    anchors = anchors.masked_fill(~seen[:, :, None, None], -1e4)
    return sample(offsets, weights, anchors).masked_fill(~seen[:, :, None], 0)


def _sample_seen(sample: Callable[..., Tensor], seen: Tensor, *of_queries: Tensor) -> Tensor:
    """One camera, on the queries that it sees in any sample of the batch.

    One more query goes first. No tensor is then empty, and its result, set to zero, serves every unseen query.
    """
    seen = seen.long()
    anywhere = (seen.sum(0) > 0).long()
    chosen = anywhere.nonzero()[:, 0]
    kept = torch.cat([seen[:, :1] * 0, seen.index_select(1, chosen)], 1)
    chosen = torch.cat([anywhere[:1] * 0, chosen])
    result = sample(*(tensor.index_select(1, chosen) for tensor in of_queries))
    return result.masked_fill(kept[:, :, None] == 0, 0).index_select(1, anywhere.cumsum(0) * anywhere)


def _for_points(rows: Sequence[Tensor], points: Sequence[int]) -> Tensor:
    """One (..., 2) for each level to (..., K·2)."""
    return torch.cat([row for row, count in zip(rows, points, strict=True) for _ in range(count)], -1)


def _widths_and_heights(table: Tensor, like: Tensor) -> Sequence[Tensor]:
    """(W, H) of each level. `type_as` also follows the device on which a trace runs."""
    return torch.cat([table[:, 1:], table[:, :1]], 1).type_as(like).unbind(0)


def _locate(problem: Problem, table: Tensor, references: Tensor, offsets: Tensor) -> Tensor:
    """Locations from references (B or 1, Q, rows, 2 or 4) and offsets (B, Q, M, K·2)."""
    points, anchored = problem.points, problem.traits.anchored
    row_count = problem.reference_count
    rows = _split(references.expand(-1, -1, row_count, -1), [1] * row_count, 2)
    if anchored:
        origins = torch.cat([rows[point % row_count] for count in points for point in range(count)], -1)
    else:
        origins = _for_points([row[..., :2] for row in rows] if problem.box else rows, points)
    if problem.box:
        units = [row[..., 2:] * (problem.offset_scale / count) for row, count in zip(rows, points, strict=True)]
        return origins + offsets * _for_points(units, points)
    return origins + offsets / _for_points(_widths_and_heights(table, offsets), points)


def _locate_taps(problem: Problem, table: Tensor, offsets: Tensor) -> Tensor:
    """Locations from a window's offsets (B, Q, M, K·2)."""
    assert problem.window is not None
    sides: Any = table[0].unbind(0)
    taps = tap_positions(
        problem.window, offsets.shape[1], problem.window.output_sides(*sides)[1], problem.offset_scale, offsets
    )
    pixels = (taps + 0.5).flatten(1)[:, None] + offsets * problem.offset_scale
    return pixels / _for_points(_widths_and_heights(table, offsets), problem.points)


def _levels(value: Tensor, sides: Sides) -> Sequence[Tensor]:
    """Each level's pixels."""
    areas = [height * width for height, width in sides]
    if torch.jit.is_tracing():  # Its ONNX exporter slices, and would not notice pixels that are left over.
        areas[-1] = value.shape[1] - sum(areas[:-1])
    return _split(value, areas, 1)


def _bilinear(problem: Problem, sides: Sides, value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    """Points are summed in groups, so that few samples are held at once. Sums are fastest with the queries last."""
    batch, queries = weights.shape[:2]
    heads, channels, samples = problem.heads, problem.channels, problem.samples
    grid = locations * 2 - 1
    grid = grid.masked_fill(~(grid.abs() < 3), -3)  # Runtimes differ on huge, infinite and NaN coordinates.
    grid = grid.reshape(batch, queries, heads * samples, 2).transpose(1, 2).reshape(batch * heads, samples, queries, 2)
    weights = weights.flatten(2).transpose(1, 2).reshape(batch * heads, 1, samples, queries)
    parts = 2 if len(sides) == 1 and samples > 1 else 1  # A group is a level's points, or half of an only level's.
    counts = problem.points if parts == 1 else (samples // 2, samples - samples // 2)
    groups, sums = list(zip(_split(grid, counts, 1), _split(weights, counts, 2), strict=True)), []
    for level, pixels in enumerate(_levels(value.flatten(2), sides)):
        maps = pixels.transpose(1, 2).contiguous().reshape(batch * heads, channels, *sides[level])
        for where, weight in groups[level * parts : (level + 1) * parts]:
            sums.append((F.grid_sample(maps, where, padding_mode="zeros", align_corners=False) * weight).sum(2))
    return reduce(torch.add, sums).reshape(batch, heads * channels, queries).transpose(1, 2)


def _discrete(
    problem: Problem, sides: Sides, table: Tensor, value: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    """It gathers whole rows of D channels, so the value is not transposed."""
    batch, queries = weights.shape[:2]
    heads, channels, points = problem.heads, problem.channels, problem.points
    sizes = _for_points(_widths_and_heights(table, locations), points)
    nearest = locations.detach() * sizes + 0.5
    nearest = nearest.masked_fill(~(nearest > 0), 0)
    nearest = torch.where(nearest < sizes, nearest, sizes - 1).long().reshape(batch, queries, heads, problem.samples, 2)
    columns, lines = (_split(coordinate, points, 3) for coordinate in nearest.unbind(4))
    sample = torch.arange(batch, device=value.device)[:, None, None, None]
    head = torch.arange(heads, device=value.device)[:, None]
    sums, level_weights = [], _split(weights, points, 3)
    for level, pixels in enumerate(_levels(value.flatten(2), sides)):
        height, width = sides[level]
        index = ((sample * height + lines[level]) * width + columns[level]) * heads + head
        rows = pixels.reshape(batch * height * width * heads, channels).index_select(0, index.flatten())
        sampled = rows.reshape(batch, queries, heads, points[level], channels)
        sums.append((sampled * level_weights[level][..., None]).sum(3))
    return reduce(torch.add, sums).flatten(2)
