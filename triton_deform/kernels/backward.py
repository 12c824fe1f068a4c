"""The backward pass of every operator, query by query. It recomputes the samples, so forward saves only its inputs."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from triton_deform.kernels.arguments import Inputs, Sizes, unpack
from triton_deform.kernels.bilinear import (
    Corners,
    Maps,
    corner_factors,
    corner_pointers,
    dense_maps,
    find_corners,
    value_maps,
)
from triton_deform.kernels.levels import Level, Levels, read_levels
from triton_deform.kernels.locations import Group, find_points, load_group, locate
from triton_deform.kernels.point_gradients import (
    add_reference_gradient,
    close_softmax,
    finite_or_zero,
    keep_for_softmax,
    sample_gradient,
    team_totals,
)
from triton_deform.kernels.registers import added, repeated, store_run
from triton_deform.kernels.threads import (
    Owner,
    Row,
    chunk_channels,
    find_owner,
    in_row,
    lane_index,
    load_row,
    output_row,
    sweep_of,
)
from triton_deform.kernels.views import Cameras, find_cameras, flagged_cameras, next_view


class Targets(NamedTuple):
    """Pointers to the dense gradients. One that is None costs nothing."""

    value: Any  # zeroed sums, which get four rows of atomics for each sample
    references: Any  # zeroed sums with a head axis, so that each belongs to one thread
    offsets: Any
    logits: Any


@triton.jit
def backward_kernel(
    inputs: Inputs, packed_sizes: Sizes, grad_out: tl.tensor, grads: Targets, only: tl.tensor, spec: tl.constexpr
) -> None:
    """With `only`, a dense (B, N, Q) of flags, it takes just the cameras that are flagged."""
    sizes = Sizes(*unpack(packed_sizes))
    levels = read_levels(inputs, sizes, spec)
    owner = find_owner(levels, sizes, spec)
    cameras = find_cameras(inputs, owner, sizes, spec)
    if only is not None:
        cameras = flagged_cameras(cameras, only, owner, sizes, spec)
        if cameras.turns == 0:
            return
    grad_out += output_row(owner, sizes, spec) * spec.channels
    grad = Row(grad_out, load_row(grad_out, 0, owner.live, spec))
    for frame in range(spec.frames):
        _frame_gradients(inputs, grad, grads, owner, cameras, frame, levels, sizes, spec)


@triton.jit
def _frame_gradients(
    inputs: Inputs,
    grad: Row,
    grads: Targets,
    owner: Owner,
    cameras: Cameras,
    frame: tl.tensor,
    levels: Levels,
    sizes: Sizes,
    spec: tl.constexpr,
) -> None:
    """Store the gradients of one frame's offsets and logits."""
    points = find_points(inputs, owner, frame, cameras.share, sizes, spec)
    first_sample = (output_row(owner, sizes, spec) * spec.frames + frame) * spec.samples
    zero, stores = tl.zeros((spec.threads,), spec.real), owner.live & (lane_index(spec) == 0)
    kept, weighted = repeated(zero, spec.group * ((spec.steps + spec.lanes - 1) // spec.lanes)), zero
    for step in tl.range(spec.steps, loop_unroll_factor=spec.unroll):
        # Sum a group's gradients over the views that share it.
        group, pending = load_group(points, step * spec.group, levels, spec), cameras.seen
        by_offset, by_weight = repeated(zero, 2 * spec.group), repeated(zero, spec.group)
        for turn in range(spec.turns):
            if turn < cameras.turns:
                view, level, pending = next_view(pending, frame, group.level, spec)
                parts = _view_gradients(inputs, grad, grads, owner, view, level, group, sizes, spec)
                by_offset, by_weight = added(by_offset, parts[0]), added(by_weight, parts[1])

        # Sum them over the team's lanes, and store them. A softmax's gradient must wait for all the weights'.
        if grads.offsets is not None:
            store_run(grads.offsets + (first_sample + group.first) * 2, team_totals(by_offset, cameras, spec), stores)
        if grads.logits is not None:
            by_weight = team_totals(by_weight, cameras, spec)
            if spec.softmax:
                kept, weighted = keep_for_softmax(kept, weighted, by_weight, group.weights, step, spec)
            else:
                store_run(grads.logits + first_sample + group.first, by_weight, stores)
    if grads.logits is not None and spec.softmax:
        close_softmax(grads.logits + first_sample, points, kept, weighted, owner, cameras, spec)


@triton.jit
def _view_gradients(
    inputs: Inputs,
    grad: Row,
    grads: Targets,
    owner: Owner,
    view: tl.tensor,
    level: Level,
    group: Group,
    sizes: Sizes,
    spec: tl.constexpr,
) -> tl.tuple:
    """Add a group's part in one view to the gradients of the value and the references.

    Returns its gradients by its offsets and by its weights, each over the thread's own channels.
    """
    maps, locations = value_maps(inputs, owner, view, sizes, spec), locate(inputs, owner, view, group, sizes, spec)
    plane = owner.batch * spec.views + view
    by_pixel, by_offset, by_weight = (), (), ()
    for point in tl.static_range(spec.group):
        corners, weight = find_corners(locations.x[point], locations.y[point], level, spec), group.weights[point]
        by_x, by_y, sampled = sample_gradient(maps, corners, weight, grad, spec)
        if grads.value is not None:
            grad_maps = dense_maps(grads.value, plane, owner.head, sizes, spec)
            _scatter(grad_maps, corners, weight, grad, owner.live, spec)
        by_pixel, by_weight = by_pixel + (by_x, by_y), by_weight + (sampled,)
        by_offset = by_offset + (
            by_x * finite_or_zero(locations.x_slope[point], spec),
            by_y * finite_or_zero(locations.y_slope[point], spec),
        )
    if grads.references is not None:
        add_reference_gradient(grads.references, by_pixel, owner, plane, level, group, sizes, spec)
    return by_offset, by_weight


@triton.jit
def _scatter(maps: Maps, corners: Corners, weight: tl.tensor, grad: Row, live: tl.tensor, spec: tl.constexpr) -> None:
    """Add a sample's share of `grad` to the row of each corner."""
    factors = corner_factors(weight, corners.x_fraction, corners.y_fraction, spec)
    for sweep in range(spec.sweeps):
        chunks = sweep_of(grad, sweep, spec)
        for chunk in tl.static_range(spec.chunks):
            channels = chunk_channels(chunk, sweep, spec)
            pointers = corner_pointers(maps, corners, channels)
            for corner in tl.static_range(len(factors)):
                mask = in_row(corners.inside[corner] & live, channels, spec)
                # Any other order than "relaxed" puts a memory barrier around every atomic.
                tl.atomic_add(pointers[corner], factors[corner][:, None] * chunks[chunk], mask, sem="relaxed")
