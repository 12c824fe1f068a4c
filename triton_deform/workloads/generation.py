"""Seeded inputs that look like a model's."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from triton_deform.geometry import (
    NEAREST,
    in_image,
    initial_offsets,
    level_cameras,
    pixel_centres,
    project_pillars,
    tap_positions,
)
from triton_deform.problem import Problem, Tensors
from triton_deform.workloads.sizes import SEEN

Pattern = Literal["local", "uniform"]
NOISE = 2.0  # pixels, around the initial offsets


def inputs(problem: Problem, pattern: Pattern = "local", seed: int = 0) -> Tensors:
    """Inputs in the operator's own layout. The global random state is left alone.

    "local" is what a model gives: a reference grid or a camera rig, the initial offsets, and noise. "uniform"
    scatters every sample over its whole map.
    """
    assert problem.shapes is not None
    generator = torch.Generator(problem.device).manual_seed(seed)
    like: dict[str, Any] = {"dtype": problem.compute_dtype, "device": problem.device}
    batch, views, queries, levels = problem.batch, problem.views, problem.queries, len(problem.points)

    def draw(*shape: int, uniform: bool = False) -> Tensor:
        return (torch.rand if uniform else torch.randn)(shape, generator=generator, **like)

    traits, visible = problem.traits, None
    if not (traits.takes_references or traits.locations == "given"):
        offsets, logits = (_shared_points if problem.window is None else _window_points)(problem, pattern, draw)
        value = draw(batch, *[views] * (traits.views != "one"), problem.pixels, problem.heads, problem.channels)
        return Tensors(value.to(problem.dtypes[0]), None, offsets.to(problem.dtypes[2]), logits.to(problem.dtypes[3]))
    if traits.views == "cameras":
        references, visible = _camera_rig(problem)
        references, visible = references.to(**like).repeat(batch, 1, 1, 1, 1), visible.repeat(batch, 1, 1)
    elif problem.anchors > 1:  # SCA on the plain operator: a sample is a camera, with its own queries and then zeros.
        anchors, seen = _camera_rig(replace(problem, views=6, queries=int(queries / SEEN)))
        order = seen.byte().argsort(dim=1, descending=True, stable=True)[:, :queries, None, None]
        rebatched = anchors.where(seen[..., None, None], 0).take_along_dim(order, 1).to(**like)
        references = rebatched[torch.arange(batch, device=problem.device) % 6, None]
    else:
        if queries == problem.pixels or problem.grid:
            grids = problem.shapes if queries == problem.pixels else (problem.grid,)
            centres = torch.cat([_centres(grid, problem.device) for grid in grids]).to(**like)
        else:
            centres = draw(batch, 1, queries, 2, uniform=True)
        centres = centres + 0.01 * draw(batch, views, 1, 2) * (traits.views == "frames")  # the ego shift
        if problem.box:
            centres = torch.cat([centres, 0.05 + 0.25 * draw(batch, views, queries, 2, uniform=True)], -1)
        references = centres[:, :, :, None].repeat(1, 1, 1, levels, 1)

    level = [level for level, count in enumerate(problem.points) for _ in range(count)]
    source = [p % problem.anchors for count in problem.points for p in range(count)]
    if visible is None and problem.anchors == 1:
        source = level
    origins = references[:, : problem.frames, :, source].transpose(1, 2)[:, :, None]
    pixels = torch.tensor([shape[::-1] for shape in problem.shapes], **like)[level]
    unit = 1 / pixels
    if problem.box:
        unit = origins[..., 2:] * problem.offset_scale / torch.tensor(problem.points, **like)[level, None]
    shape = (batch, queries, problem.heads, problem.frames, problem.samples)
    if pattern == "local":
        start = torch.cat([initial_offsets(problem.heads, count, problem.device) for count in problem.points], 1)
        offsets = draw(*shape, 2).mul_(NOISE).add_(start[:, None])
    elif visible is not None:  # Cameras share the offsets, so they reach out from the middle of each image.
        references = torch.where(visible[..., None, None], 0.5, references)
        offsets = draw(*shape, 2, uniform=True).sub_(0.5).div_(unit)
    else:
        offsets = draw(*shape, 2, uniform=True).sub_(origins[..., :2]).div_(unit)
    logits = draw(*shape)
    value = draw(batch, views, problem.pixels, problem.heads, problem.channels)

    if traits.locations == "given":
        offsets, logits = offsets.mul_(unit).add_(origins[..., :2]), logits.softmax(-1)
    if traits.views != "frames":
        offsets, logits = offsets[:, :, :, 0], logits[:, :, :, 0]
    if traits.views == "one":
        value, references = value[:, 0], references[:, 0]
    if len(set(problem.points)) == 1:
        offsets, logits = offsets.unflatten(-2, (levels, -1)), logits.unflatten(-1, (levels, -1))
    dtypes = problem.dtypes
    references_or_none = references.to(dtypes[1]) if traits.takes_references else None
    return Tensors(value.to(dtypes[0]), references_or_none, offsets.to(dtypes[2]), logits.to(dtypes[3]), visible)


def _shared_points(problem: Problem, pattern: Pattern, draw: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
    """Points on objects of a few metres, as the ring of cameras sees them, and weights that add up to 1."""
    batch, queries, points, views = problem.batch, problem.queries, problem.anchors, problem.views
    centres = (draw(batch, queries, 1, 3, uniform=True) - 0.5) * torch.tensor([102.4, 102.4, 2], device=problem.device)
    places = (centres + draw(batch, queries, points, 3)).flatten(0, 2)
    scaled, depth = (places[:, None, None] * _cameras(problem)[..., :3]).sum(-1).split(2, -1)
    locations = (scaled / depth.clamp(min=NEAREST)).where(depth > NEAREST, -1).view(batch, queries, points, views, 2)
    if pattern == "uniform":
        locations = draw(*locations.shape, uniform=True).where(in_image(locations)[..., None], locations)
    weights = draw(batch, queries, points * views * len(problem.points), problem.heads).softmax(2)
    return locations, weights.view(batch, queries, points, views, -1, problem.heads)


def _window_points(problem: Problem, pattern: Pattern, draw: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
    assert problem.window is not None and problem.shapes is not None
    shape = (problem.batch, problem.queries, problem.heads, problem.samples)
    if pattern == "local":
        return draw(*shape, 2).mul_(NOISE), draw(*shape).softmax(-1)
    pixels = draw(*shape, 2, uniform=True)
    taps = tap_positions(problem.window, problem.queries, problem.grid[1], problem.offset_scale, pixels)[:, None]
    offsets = (pixels * pixels.new_tensor(problem.shapes[0][::-1]) - 0.5 - taps) / problem.offset_scale
    return offsets, draw(*shape).softmax(-1)


def arguments(problem: Problem, tensors: Tensors) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Arguments for the public operator: `getattr(triton_deform, problem.operator)(*args, **options)`."""
    if (window := problem.window) is not None:
        assert problem.shapes is not None
        points = (tensor.unflatten(1, problem.grid) for tensor in (tensors.offsets, tensors.logits))
        sizes = (window[first : first + 2] for first in range(0, 8, 2))
        positional = (tensors.value.unflatten(1, problem.shapes[0]), *points, *sizes, problem.offset_scale)
        return positional, {"remove_center": bool(window.remove_center)}
    shapes = problem.shapes if tensors.shapes is None else tensors.shapes
    given = (tensors.value, shapes, tensors.references, tensors.visible, tensors.offsets, tensors.logits)
    options: dict[str, Any] = {}
    if len(set(problem.points)) > 1:
        options["points_per_level"] = problem.points
    if problem.discrete:
        options["sampling"] = "discrete"
    if problem.offset_scale != 0.5:
        options["offset_scale"] = problem.offset_scale
    if problem.grid:
        options["query_grid"] = problem.grid
    if tensors.starts is not None:
        options["level_start_index"] = tensors.starts
    return tuple(item for item in given if item is not None), options


def _centres(grid: tuple[int, ...], device: torch.device) -> Tensor:
    return pixel_centres(grid[0], grid[1], torch.empty(0, dtype=torch.float32, device=device))


def _camera_rig(problem: Problem) -> tuple[Tensor, Tensor]:
    """Pillars on a 102 m grid, seen by a ring of cameras that overlap by a tenth: (N, Q, Z, 2) and (N, Q)."""
    side, device = math.isqrt(problem.queries - 1) + 1, problem.device
    ground = (_centres(problem.grid or (side, side), device)[: problem.queries] - 0.5) * 102.4
    heights = (torch.arange(problem.anchors, device=device) + 0.5) / problem.anchors * 8 - 5
    points, in_view = project_pillars(ground, heights, _cameras(problem))
    return points, in_view.any(-1)


def _cameras(problem: Problem) -> Tensor:
    yaws = torch.arange(problem.views, device=problem.device) * (2 * math.pi / problem.views)
    focal = 0.5 / math.tan(min(1.1 * math.pi / problem.views, 1.2))
    return level_cameras(yaws, (focal, focal * 16 / 9))
