"""The definition of the operators in plain PyTorch, on `grid_sample`: the oracle of the tests and checks."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from triton_deform.geometry import in_image, tap_positions
from triton_deform.problem import Problem, Tensors


def attend(problem: Problem, tensors: Tensors, dtype: torch.dtype | None = None) -> Tensor:
    """Any operator, differentiable by autograd. It computes in `dtype`, by default fp32 (fp64 for fp64)."""
    assert problem.shapes is not None
    dtype, tensors = dtype or problem.compute_dtype, problem.canonical(tensors)
    results, visible = [], tensors.visible
    for view in range(problem.views):
        locations, weights = view_samples(problem, tensors, view, dtype)
        if not problem.discrete:
            locations = torch.where(_near(locations), locations, -2)
        value = tensors.value[:, view].to(dtype)
        result = sample(value, problem.shapes, locations, weights, problem.points, problem.discrete)
        results.append(result if visible is None else torch.where(visible[:, view, :, None], result, 0))
    count = problem.frames if visible is None else visible.sum(1).clamp(min=1)[..., None]
    return (torch.stack(results).sum(0) / count).to(tensors.value.dtype)


def view_samples(problem: Problem, tensors: Tensors, view: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """One view's locations (B, Q, M, ΣP, 2) and weights (B, Q, M, ΣP), from tensors with canonical axes.

    A sample that the view does not see lies far outside its map.
    """
    traits, frame = problem.traits, view % problem.frames
    locations = tensors.offsets[:, :, :, frame].to(dtype)
    weights = tensors.logits[:, :, :, view if traits.views == "sum" else frame].flatten(3).to(dtype)
    if tensors.references is not None:
        locations = locate(problem, tensors.references[:, view].to(dtype), locations)
    if problem.window is not None:
        assert problem.shapes is not None
        taps = tap_positions(problem.window, problem.queries, problem.grid[1], problem.offset_scale, locations)[:, None]
        pixels = taps + problem.offset_scale * locations
        locations = torch.where(pixels > -1, (pixels + 0.5) / pixels.new_tensor(problem.shapes[0][::-1]), -2)
    if traits.skips_views:
        seen = in_image(locations) if tensors.visible is None else tensors.visible[:, view, :, None, None]
        locations, weights = torch.where(seen[..., None], locations, -2), torch.where(seen, weights, 0)
    return locations, weights.softmax(-1) if traits.softmax else weights


def sample(
    value: Tensor,
    shapes: Sequence[Sequence[int]],
    locations: Tensor,
    weights: Tensor,
    points: Sequence[int],
    discrete: bool = False,
) -> Tensor:
    """The plain operator for finite locations (B, Q, M, ΣP, 2) and weights (B, Q, M, ΣP), all of one dtype."""
    batch, _, heads, channels = value.shape
    maps = value.permute(0, 2, 3, 1).flatten(0, 1)
    locations = locations.transpose(1, 2).flatten(0, 1)
    sampled, start = [], 0
    for (height, width), where in zip(shapes, locations.split(list(points), 2), strict=True):
        pixels = maps[:, :, start : start + height * width]
        start = start + height * width
        if discrete:
            x, y = _nearest(where[..., 0], width), _nearest(where[..., 1], height)
            index = (y * width + x).flatten(1)[:, None].expand(-1, channels, -1)
            sampled.append(pixels.gather(2, index).unflatten(2, x.shape[1:]))
        else:
            image = pixels.reshape(batch * heads, channels, height, width)
            sampled.append(F.grid_sample(image, 2 * where - 1, padding_mode="zeros", align_corners=False))
    result = (torch.cat(sampled, -1) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(-1)
    return result.reshape(batch, heads * channels, weights.shape[1]).transpose(1, 2).contiguous()


def _near(locations: Tensor) -> Tensor:
    """False for every location that is huge, infinite or NaN, and true for every one that touches a map."""
    return (locations.abs() < 2).all(-1, keepdim=True)


def _nearest(coordinate: Tensor, size: int) -> Tensor:
    pixel = coordinate.detach() * size + 0.5
    return torch.where(pixel > 0, pixel, 0).clamp(max=size - 1).long()


def locate(problem: Problem, references: Tensor, offsets: Tensor) -> Tensor:
    """Locations (B, Q, M, ΣP, 2) from references (B, Q, L or Z, 2 or 4) and offsets (B, Q, M, ΣP, 2)."""
    assert problem.shapes is not None
    located = []
    ends = accumulate(problem.points)
    for level, ((height, width), count, end) in enumerate(zip(problem.shapes, problem.points, ends, strict=True)):
        offset = offsets[:, :, :, end - count : end]
        rows = [point % problem.anchors for point in range(count)] if problem.traits.anchored else [level]
        origin = references[:, :, None, rows]
        if problem.box:
            step = offset * origin[..., 2:]
            # Where a factor is infinite, the other one's gradient would be 0 · inf instead of 0.
            finite = step.isfinite()
            step = torch.where(finite, torch.where(finite, offset, 0) * origin[..., 2:].where(finite, 0), step.detach())
            step = step / count * problem.offset_scale
        else:
            step = torch.stack([offset[..., 0] / width, offset[..., 1] / height], -1)
        located.append(origin[..., :2] + step)
    return torch.cat(located, 3)
