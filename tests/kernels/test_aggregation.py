"""What is particular to `deformable_aggregation`. test_contract.py has the rest."""

from itertools import product

import pytest
import torch

import triton_deform
from tests.helpers import DEVICE, assert_right, make, run, variant
from triton_deform import accuracy, tuning
from triton_deform.problem import Needs

NAN, INF = float("nan"), float("inf")


def test_values_worked_out_by_hand(backend):
    """Each of two cameras has a 1×2 level and a 1×1 level."""
    value = torch.tensor([[1.0, 3, 10], [100, 300, 1000]], device=DEVICE).view(1, 2, 3, 1, 1)
    points = [[[0.5, 0.5], [0.75, 0.5]], [[0.25, 0.5], [1.0, 0.5]]]  # The second is on camera 1's edge.
    locations = torch.tensor(points, device=DEVICE).view(1, 1, 2, 2, 2)
    weights = torch.tensor([[[1.0, 2], [3, 4]], [[5, 6], [7, 8]]], device=DEVICE).view(1, 1, 2, 2, 2, 1)
    out = triton_deform.deformable_aggregation(value, [(1, 2), (1, 1)], locations, weights, backend=backend)
    assert out.item() == pytest.approx((1 * 2 + 2 * 10) + (3 * 300 + 4 * 750) + (5 * 1 + 6 * 7.5))


def test_a_point_outside_an_image_never_reaches_the_result(backend):
    problem, tensors = variant("aggregation")
    tensors.offsets[:, :, :, 0] = 0
    grad_out = accuracy.smooth_grad_out(problem, tensors)
    clean = assert_right(problem, tensors, backend, grad_out)
    unseen = ~((tensors.offsets > 0) & (tensors.offsets < 1)).all(-1)
    wild = torch.tensor([[NAN, 0.5], [0.5, INF], [1, 0.5], [-7e6, 0.5]], device=DEVICE)
    tensors.offsets[unseen] = wild.repeat(unseen.numel(), 1)[: unseen.sum()]
    tensors.logits[unseen] = tensors.value[:, 0] = grad_out[:, 0] = NAN
    torch.testing.assert_close(run(problem, tensors, backend, grad_out), clean)
    assert not clean["grad_offsets"][unseen].any() and not clean["grad_logits"][unseen].any()


def test_a_wild_weight_shows_where_its_point_is_seen(backend):
    problem, tensors = variant("aggregation")
    tensors.logits[0, -1, 1, 2, 1, 0] = NAN
    spoiled = accuracy.operator(problem, backend)(tensors).isnan()
    assert spoiled[0, -1, : problem.channels].all() and spoiled.sum() == problem.channels


def test_any_subset_of_gradients(backend):
    problem, tensors = make("N=2,shared=1,Q=2,levels=2x3,M=1,D=4,P=1")
    for value, locations, weights in product((False, True), repeat=3):
        results = assert_right(problem, tensors, backend, needs=Needs(value, False, locations, weights))
        assert len(results) == 1 + value + locations + weights


def test_levels_shared_out_among_teams():
    config = tuning.Config(queries=2, heads=2, warps=1, chunks=2, split=2)
    with tuning.override(config, config):
        assert_right(*make("N=2,shared=1,Q=3,levels=3x4+2x2,M=2,D=8,P=3"), "triton")
