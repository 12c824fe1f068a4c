"""Seeded inputs that look like a model's."""

import math
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from triton_deform.geometry import initial_offsets, level_cameras, pixel_centres, project_pillars
from triton_deform.problem import FUSED, PLAIN, SCA, TSA, Problem, Tensors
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

    visible = None
    if problem.operator == SCA:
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
        centres = centres + 0.01 * draw(batch, views, 1, 2) * (problem.operator == TSA)  # the ego shift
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

    if problem.operator == PLAIN:
        offsets, logits = offsets.mul_(unit).add_(origins[..., :2]), logits.softmax(-1)
    if problem.operator != TSA:
        offsets, logits = offsets[:, :, :, 0], logits[:, :, :, 0]
    if problem.operator in (PLAIN, FUSED):
        value, references = value[:, 0], references[:, 0]
    if len(set(problem.points)) == 1:
        offsets, logits = offsets.unflatten(-2, (levels, -1)), logits.unflatten(-1, (levels, -1))
    dtypes = problem.dtypes
    references_or_none = None if problem.operator == PLAIN else references.to(dtypes[1])
    return Tensors(value.to(dtypes[0]), references_or_none, offsets.to(dtypes[2]), logits.to(dtypes[3]), visible)


def arguments(problem: Problem, tensors: Tensors) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Arguments for the public operator: `getattr(triton_deform, problem.operator)(*args, **options)`."""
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
    yaws = torch.arange(problem.views, device=device) * (2 * math.pi / problem.views)
    focal = 0.5 / math.tan(min(1.1 * math.pi / problem.views, 1.2))
    points, in_view = project_pillars(ground, heights, level_cameras(yaws, (focal, focal * 16 / 9)))
    return points, in_view.any(-1)
