"""The binned value gradient, and the deterministic mode that rests on it."""

import random

import pytest
import torch
from triton.runtime import interpreter

from tests.helpers import DEVICE, OPERATORS, assert_right, make, run, variant
from triton_deform import tuning, workloads
from triton_deform.kernels import binned
from triton_deform.ops import plans

VALUE = (True, False, False, False)


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    """Runs then cross pieces, and calls take several sorts."""
    monkeypatch.setattr(binned, "PIECE", 64)
    monkeypatch.setattr(binned, "SORT_SAMPLES", 256)
    monkeypatch.setattr(plans, "_plans", {})


@pytest.fixture(params=["atomic", "deterministic"])
def mode(request):
    if request.param == "deterministic":
        request.getfixturevalue("deterministic")
    with tuning.override(backward=tuning.Config(algorithm="binned")):
        yield


@pytest.mark.parametrize("where", ["one pixel", "tile corner", "outside", "uniform"])
def test_wherever_samples_land(where, mode):
    problem, tensors = make("Q=75,levels=15x16,M=2,D=4,P=2", plain=True)
    if where == "uniform":
        tensors = workloads.inputs(problem, "uniform")
    elif where == "tile corner":
        tensors.offsets.uniform_(6 / 16, 8 / 16)
    else:
        tensors.offsets.fill_(0.31 if where == "one pixel" else 1.5)
    grad = assert_right(problem, tensors, "triton", needs=VALUE)["grad_value"]
    assert grad.any() == (where != "outside")


def test_more_cameras_than_the_bins_hold(mode):
    problem, tensors = make("B=2,N=3,Z=2,Q=12,levels=3x9,M=2,D=4,P=2")
    tensors.visible.fill_(True)
    assert_right(problem, tensors, "triton", needs=VALUE)


def test_many_small_maps_and_wide_keys(mode):
    assert_right(*make("B=9,Q=8,levels=1x1,M=1,D=4,P=1"), "triton", needs=VALUE)
    assert_right(*make("Q=12,levels=1280x1280,M=1,D=1,P=1"), "triton", needs=VALUE)


@pytest.mark.parametrize("name", OPERATORS)
def test_no_bit_depends_on_the_order_of_programs(name, deterministic, monkeypatch):
    problem, tensors = variant(name)
    expected = assert_right(problem, tensors, "triton")
    shuffle_programs(monkeypatch)
    torch.testing.assert_close(run(problem, tensors, "triton"), expected, rtol=0, atol=0)


def test_shuffling_shows_atomics_and_not_the_deterministic_mode(monkeypatch):
    problem, tensors = make("Q=64,levels=9x9,M=1,D=16,P=4", plain=True)
    tensors.offsets.uniform_(6 / 9, 7.5 / 9)  # around the pixel that four tiles share

    def repeatable():
        with monkeypatch.context() as patch:
            first = run(problem, tensors, "triton", needs=VALUE)["grad_value"]
            shuffle_programs(patch)
            return torch.equal(first, run(problem, tensors, "triton", needs=VALUE)["grad_value"])

    with tuning.override(backward=tuning.Config(queries=16)):
        assert DEVICE == "cuda" or not repeatable()
        torch.use_deterministic_algorithms(True)
        try:
            assert repeatable()
        finally:
            torch.use_deterministic_algorithms(False)


def shuffle_programs(monkeypatch):
    builder, order, shuffler = interpreter.interpreter_builder, [], random.Random(0)
    set_size, set_index = builder.set_grid_dim, builder.set_grid_idx

    def begin(x, y, z):
        order[:] = shuffler.sample(range(x), x)
        set_size(x, y, z)

    monkeypatch.setattr(builder, "set_grid_dim", begin)
    monkeypatch.setattr(builder, "set_grid_idx", lambda x, y, z: set_index(order[x], y, z))
