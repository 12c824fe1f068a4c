"""The forward pass of every operator, in one launch."""

import triton
import triton.language as tl

from triton_deform.kernels.arguments import Inputs, Sizes, unpack
from triton_deform.kernels.bilinear import Corners, Maps, corner_factors, find_corners, gather, value_maps
from triton_deform.kernels.levels import read_levels
from triton_deform.kernels.locations import find_points, find_samples, load_group
from triton_deform.kernels.registers import narrow, repeated
from triton_deform.kernels.threads import chunk_channels, find_owner, in_row, output_row, split_index, sum_split
from triton_deform.kernels.views import find_cameras, frame_cameras, if_seen, next_view


@triton.jit
def forward_kernel(inputs: Inputs, packed_sizes: Sizes, out: tl.tensor, spec: tl.constexpr) -> None:
    """Sum each query's samples in registers and write only the result.

    Unfused, every sample costs 12 bytes of location and weight, written and read again, and every frame or camera a
    whole output.
    """
    # Find each thread's work.
    sizes = Sizes(*unpack(packed_sizes))
    levels = read_levels(inputs, sizes, spec)
    owner = find_owner(levels, sizes, spec)
    cameras = find_cameras(inputs, owner, sizes, spec)
    team, stores = 0, owner.live
    if spec.split > 1:
        team = split_index(spec)
        stores &= team == 0
    row = tl.where(stores, output_row(owner, sizes, spec).to(tl.int32), -1)  # All that the store needs, in a register.

    # Add up the samples: each group of points, in each view that shares it.
    totals = repeated(tl.zeros((spec.threads, spec.vector), spec.real), spec.chunks)
    for frame in range(spec.frames):
        points = find_points(inputs, owner, frame, cameras.share, sizes, spec)
        seeing = frame_cameras(cameras, inputs, owner, frame, sizes, spec)
        for step in tl.range(spec.steps, loop_unroll_factor=spec.unroll):
            group, pending = load_group(points, (team + step * spec.split) * spec.group, levels, spec), seeing.seen
            for turn in range(spec.turns):
                if turn < seeing.turns:
                    view, level, pending = next_view(pending, frame, group.level, spec)
                    maps = value_maps(inputs, owner, view, sizes, spec)
                    samples = find_samples(inputs, owner, view, level, group, sizes, spec)
                    for point in tl.static_range(spec.group):
                        corners = find_corners(samples.x[point], samples.y[point], level, spec)
                        totals = _add_sample(totals, maps, corners, samples.weights[point], spec)

    # Store the sums, or NaN if the level table is wrong.
    for chunk in tl.static_range(spec.chunks):
        total, channels = if_seen(totals[chunk], cameras, spec), chunk_channels(chunk, tl.program_id(1), spec)
        if spec.split > 1:
            total = sum_split(total, spec)
        total = narrow(tl.where(levels.valid, total, float("nan")), out.dtype.element_ty)
        tl.store(out + row.to(tl.int64)[:, None] * spec.channels + channels, total, in_row(row >= 0, channels, spec))


@triton.jit
def _add_sample(totals: tl.tuple, maps: Maps, corners: Corners, weight: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    factors, sums = corner_factors(weight, corners.x_fraction, corners.y_fraction, spec), ()
    for chunk in tl.static_range(spec.chunks):
        total, sampled = totals[chunk], gather(maps, corners, chunk_channels(chunk, tl.program_id(1), spec), spec)
        for corner in tl.static_range(len(sampled)):
            total += factors[corner][:, None] * sampled[corner]
        sums = sums + (total,)
    return sums
