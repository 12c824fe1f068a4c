import math
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

from bench.training.camera_scenes import GRID, IMAGE, RADIUS, camera_matrices, in_vehicle_frame, render
from triton_deform.models import BevEncoder, BevFrame, BevGrid

SMALL = BevGrid(rows=5, columns=7, cell=2.0, heights=(0.5, 1.5))


def lift(grid, ball, pose):
    """(1, Q, 1): true for the cells whose anchor falls on the ball in some camera's image."""
    images = render(in_vehicle_frame(ball.view(1, 1, 2), pose), torch.ones(1, 1, 3))[0]
    points, in_view = grid.project(camera_matrices()[None])
    seen = torch.nn.functional.grid_sample(images, 2 * points[:, 0] - 1, align_corners=False)[:, 0]
    return (seen * in_view[:, 0]).amax((0, 2))[None, :, None]


def test_a_static_object_stays_aligned_while_the_vehicle_moves():
    grid, ball = BevGrid(rows=80, columns=96, cell=0.25, heights=(RADIUS,)), torch.tensor([13.0, -3.0])
    poses = torch.tensor([[9.0, -6, 0.2], [10.5, -6.5, -0.3], [13, -7, 0.9], [15, -6, 2.2], [17, -4, 1.8]])[:, None]

    def centre(bev):
        return (bev[0] * grid.centres(bev)).sum(0) / bev.sum()

    memory = lift(grid, ball, poses[0])
    start = centre(memory)
    world = start @ torch.tensor([[math.cos(0.2), math.sin(0.2)], [-math.sin(0.2), math.cos(0.2)]]) + poses[0, 0, :2]
    for before, now in pairwise(poses):
        stale, memory, fresh = memory, grid.align(memory, before, now), lift(grid, ball, now)
        assert_close(centre(memory), in_vehicle_frame(world.view(1, 1, 2), now)[0, 0], atol=0.01, rtol=0)
        cell = (grid.centres(now) - in_vehicle_frame(ball.view(1, 1, 2), now)[0]).norm(dim=1).argmin()
        assert [bev[0, cell].item() for bev in (fresh, memory, stale)] == pytest.approx([1, 1, 0], abs=0.05)


def test_alignment_by_whole_cells_and_quarter_turns_is_exact_far_from_the_origin():
    grid, maps = BevGrid(4, 4, cell=0.3), torch.randn(1, 4, 4, 2)
    pose = torch.tensor([[4e6, 5e5, math.pi / 2]], dtype=torch.float64)

    def after(*motion):
        return grid.align(maps.flatten(1, 2), pose, pose + pose.new_tensor(motion)).view_as(maps)

    assert_close(after(0, 0.3, 0), torch.cat([maps[:, :, 1:], torch.zeros(1, 4, 1, 2)], 2))  # one cell forward
    assert_close(after(0, 0, math.pi / 2), maps.rot90(1, (1, 2)))


def test_cameras_see_only_what_is_in_front_of_them():
    points, in_view = GRID.project(camera_matrices()[None])
    x, y = GRID.centres(points).T
    assert (x[in_view[0, 0].any(-1)] > 0).all()
    assert (x[in_view[3, 0].any(-1)] < 0).all()
    assert torch.equal((points[0, 0, :, 0, 0] < 0.5)[x > 0], (y > 0)[x > 0])
    assert in_view.any(-1).any(0)[0, x.hypot(y) > 2.5].all()


def frame(batch):
    features = [torch.randn(batch, 6, 8, IMAGE[0] // stride, IMAGE[1] // stride) for stride in (4, 8)]
    return features, camera_matrices() + 0.05 * torch.randn(batch, 6, 3, 4), torch.randn(batch, 3)


@pytest.fixture
def encoder(shake):
    return shake(BevEncoder(SMALL, width=8, levels=2, heads=2, layers=2, dropout=0.0))


def test_a_reset_forgets_only_its_own_sample(encoder):
    previous, (features, cameras, pose) = encoder(*frame(2)), frame(2)
    spoiled = BevFrame(previous.bev.index_fill(0, torch.tensor(0), torch.nan), previous.pose)
    together = encoder(features, cameras, pose, spoiled, torch.tensor([True, False])).bev
    fresh = encoder(features, cameras, pose).bev
    alone = encoder([level[1:] for level in features], cameras[1:], pose[1:], BevFrame(*(t[1:] for t in previous))).bev
    assert_close(together[0], fresh[0])
    assert_close(together[1], alone[0])
    assert (together[1] - fresh[1]).abs().max() > 0.1


def test_the_encoder_aligns_its_history_and_does_not_train_through_it(encoder):
    previous, (features, cameras, pose) = encoder(*frame(2)), frame(2)
    bev = encoder(features, cameras, pose, previous).bev
    aligned = BevFrame(SMALL.align(*previous, pose), pose)
    assert_close(bev, encoder(features, cameras, pose, aligned).bev)
    history, *gradients = torch.autograd.grad(
        bev[..., 0].sum(), [previous.bev, *encoder.parameters()], allow_unused=True
    )
    assert history is None
    assert all(gradient.abs().sum() > 0 for gradient in gradients)


def test_bad_inputs_are_named(encoder):
    features, cameras, pose = frame(2)
    with pytest.raises(ValueError, match="features must hold 2 levels"):
        encoder(features[:1], cameras, pose)
    with pytest.raises(ValueError, match=r"cameras must have shape \(B, N=6, 3, 4\)"):
        encoder(features, cameras[:, :5], pose)
    with pytest.raises(ValueError, match=r"previous\.bev must have shape \(B=2"):
        encoder(features, cameras, pose, encoder(*frame(1)))
