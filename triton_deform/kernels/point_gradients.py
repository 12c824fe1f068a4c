"""The gradients of what places and weighs the samples: offsets, logits and references."""

import triton
import triton.language as tl

from triton_deform.kernels.arguments import Sizes
from triton_deform.kernels.bilinear import Corners, Maps, gather
from triton_deform.kernels.levels import Level
from triton_deform.kernels.locations import Group, Points, anchor_of, box_step
from triton_deform.kernels.registers import added, repeated, store_run
from triton_deform.kernels.threads import Owner, Row, chunk_channels, lane_index, sum_lanes, sweep_of
from triton_deform.kernels.views import Cameras, if_seen
from triton_deform.kernels.weights import load_weights


@triton.jit
def sample_gradient(maps: Maps, corners: Corners, weight: tl.tensor, grad: Row, spec: tl.constexpr) -> tl.tuple:
    """A sample's gradient by its x, its y and its weight, from the dot products `grad · corner`.

    The compiler drops it, loads included, where no such gradient is stored.
    """
    dots = repeated(tl.zeros((spec.threads,), spec.real), len(corners.inside))
    for sweep in range(spec.sweeps):
        dots = _add_dots(dots, maps, corners, sweep_of(grad, sweep, spec), sweep, spec)
    if spec.discrete:
        return tl.zeros_like(weight), tl.zeros_like(weight), dots[0]
    else:
        top_slope, low_slope = dots[1] - dots[0], dots[3] - dots[2]
        top = dots[0] + corners.x_fraction * top_slope
        x_slope = top_slope + corners.y_fraction * (low_slope - top_slope)
        y_slope = dots[2] + corners.x_fraction * low_slope - top
        return weight * x_slope, weight * y_slope, top + corners.y_fraction * y_slope


@triton.jit
def _add_dots(
    dots: tl.tuple, maps: Maps, corners: Corners, grad: tl.tuple, sweep: tl.tensor, spec: tl.constexpr
) -> tl.tuple:
    for chunk in tl.static_range(spec.chunks):
        sampled, products = gather(maps, corners, chunk_channels(chunk, sweep, spec), spec), ()
        for corner in tl.static_range(len(sampled)):
            products = products + (tl.sum(sampled[corner] * grad[chunk], 1),)
        dots = added(dots, products)
    return dots


@triton.jit
def finite_or_zero(factor: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """A box's factor that is not finite put the sample outside the map. Its gradient is then 0, not 0 · inf."""
    if spec.box:
        factor = tl.where(tl.abs(factor) < float("inf"), factor, 0)
    return factor


@triton.jit
def team_totals(parts: tl.tuple, cameras: Cameras, spec: tl.constexpr) -> tl.tuple:
    totals = ()
    for index in tl.static_range(len(parts)):
        totals = totals + (if_seen(sum_lanes(parts[index], spec), cameras, spec),)
    return totals


@triton.jit
def add_reference_gradient(
    grad_references: tl.tensor,
    by_pixel: tl.tuple,
    owner: Owner,
    plane: tl.tensor,
    level: Level,
    group: Group,
    sizes: Sizes,
    spec: tl.constexpr,
) -> None:
    """Add a group's part to (B, views, Q, M, anchors, 2 or 4), given its gradients by x, y, x, y, ..."""
    AXES: tl.constexpr = 4 if spec.box else 2
    grad_references += ((plane * sizes.queries + owner.query) * spec.heads + owner.head) * (spec.anchors * AXES)
    adds = owner.live & (lane_index(spec) == 0)
    if spec.cameras:
        adds &= level.height > 0
    for point in tl.static_range(spec.group):
        part = by_pixel[2 * point] * level.width.to(spec.real), by_pixel[2 * point + 1] * level.height.to(spec.real)
        if spec.box:
            for axis in tl.static_range(2):
                reach = box_step(level, spec) * finite_or_zero(group.offsets[2 * point + axis], spec)
                part = part + (part[axis] * reach,)
        if spec.cameras or point == 0:  # Elsewhere a level's points share their reference.
            total = part
        else:
            total = added(total, part)
        if spec.cameras or point == spec.group - 1:
            own = grad_references + anchor_of(group, point, spec) * AXES
            for axis in tl.static_range(AXES):
                tl.atomic_add(own + axis, sum_lanes(total[axis], spec), adds, sem="relaxed")


@triton.jit
def keep_for_softmax(
    kept: tl.tuple, weighted: tl.tensor, by_weight: tl.tuple, weights: tl.tuple, step: tl.tensor, spec: tl.constexpr
) -> tl.tuple:
    """Hold a group's gradients by its weights, and add to their weighted sum. A team's lanes take turns at holding."""
    held = ()
    for index in tl.static_range(len(kept)):
        mine = step == index // spec.group * spec.lanes + lane_index(spec)
        held = held + (tl.where(mine, by_weight[index % len(by_weight)], kept[index]),)
    for point in tl.static_range(spec.group):
        weighted += weights[point] * by_weight[point]
    return held, weighted


@triton.jit
def close_softmax(
    grad_logits: tl.tensor,
    points: Points,
    kept: tl.tuple,
    weighted: tl.tensor,
    owner: Owner,
    cameras: Cameras,
    spec: tl.constexpr,
) -> None:
    """Each lane stores the logits' gradients for the groups that it holds."""
    mean = weighted / cameras.share
    for held in tl.static_range(len(kept) // spec.group):
        step = held * spec.lanes + lane_index(spec)
        first = tl.minimum(step, spec.steps - 1) * spec.group
        weights, by_logit = load_weights(points.logits + first, points.softmax, spec), ()
        for point in tl.static_range(spec.group):
            by_logit = by_logit + (if_seen(weights[point] * (kept[held * spec.group + point] - mean), cameras, spec),)
        store_run(grad_logits + first, by_logit, owner.live & (step < spec.steps))
