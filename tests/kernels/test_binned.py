"""The binned value gradient, and the deterministic mode that rests on it."""

from dataclasses import replace

import pytest
import torch

from tests.helpers import DEVICE, OPERATORS, assert_right, make, run, variant
from triton_deform import tuning, workloads
from triton_deform.kernels import binned
from triton_deform.ops import plans
from triton_deform.problem import TRAINING, Needs

VALUE = Needs(value=True)


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    """Small calls then take several parts, and their cells cross teams, programs and spans of carries."""
    monkeypatch.setattr(binned, "_WALK", replace(binned._WALK, warps=1))
    monkeypatch.setattr(binned, "SMALLEST_PART", 64)
    monkeypatch.setattr(binned, "CARRY_SPAN", 4)
    monkeypatch.setattr(plans, "_plans", {})


@pytest.fixture(params=["atomic", "deterministic"])
def mode(request):
    if request.param == "deterministic":
        request.getfixturevalue("deterministic")
    with tuning.override(backward=tuning.Config(algorithm="binned", block=8)):
        yield


@pytest.mark.parametrize("where", ["one cell", "one line", "edges", "outside", "uniform"])
def test_wherever_samples_land(where, mode):
    problem, tensors = make("Q=50,levels=3x19,M=2,D=32,P=2", plain=True)
    if where == "uniform":
        tensors = workloads.inputs(problem, "uniform")
    elif where == "one line":
        tensors.offsets.uniform_(0, 1)[..., 1] = 0.4
    elif where == "edges":
        tensors.offsets.uniform_(0, 1).round_().add_(0.02 * torch.randn_like(tensors.offsets))
    else:
        tensors.offsets.fill_(0.31 if where == "one cell" else 1.5)
    grad = assert_right(problem, tensors, "triton", needs=VALUE)["grad_value"]
    assert grad.any() == (where != "outside")


def test_a_wild_gradient_does_not_follow_a_team_along_its_walk(mode):
    problem, tensors = make("Q=64,levels=2x12,M=1,D=32,P=1", plain=True)
    tensors.offsets.uniform_(0, 1)[0, 7] = 0.5
    grad_out = torch.ones(problem.output_shape, device=DEVICE)
    grad_out[0, 7] = torch.nan
    grad = assert_right(problem, tensors, "triton", grad_out, VALUE)["grad_value"]
    assert grad.isnan().any(-1).flatten().nonzero().flatten().tolist() == [5, 6, 17, 18]


def test_more_cameras_than_the_bins_hold(mode):
    problem, tensors = make("B=2,N=3,Z=2,Q=12,levels=3x9,M=2,D=4,P=2")
    tensors.visible.fill_(True)
    assert_right(problem, tensors, "triton", needs=VALUE)


@pytest.mark.parametrize("text", ["B=9,Q=8,levels=1x1,M=1,D=4,P=4", "B=2,T=2,Q=30,levels=2x3,M=3,D=4,P=1"])
def test_parts_of_unequal_size(text, mode):
    assert_right(*make(text), "triton", needs=VALUE)


def test_discrete_samples_and_rows_of_several_sweeps(mode):
    assert_right(*make("Q=40,levels=2x3+1x2,M=1,D=8,P=2+1", True, discrete=True), "triton", needs=VALUE)
    assert_right(*make("Q=9,levels=2x3,M=1,D=71,P=1"), "triton", needs=VALUE)


def test_a_call_too_large_to_count_goes_direct_or_is_refused(mode, monkeypatch):
    monkeypatch.setattr(binned, "INDEX_LIMIT", 8)
    if torch.are_deterministic_algorithms_enabled():
        with pytest.raises(ValueError, match="in deterministic mode"):
            run(*variant("plain"), "triton")
    else:
        assert_right(*variant("plain"), "triton")


@pytest.mark.parametrize("name", ["detr-encoder", "tsa-base", "sca-base"])
def test_a_large_call_is_cut_into_few_parts(name, monkeypatch):
    monkeypatch.setattr(binned, "SMALLEST_PART", 2**19)
    problem = workloads.WORKLOADS[name].problem()
    assert binned._part_size(problem, TRAINING, False) == (4, problem.batch * problem.views)


def test_many_small_maps_take_enough_parts_for_their_carries():
    problem = workloads.parse("B=4096,Q=1,levels=7x7+4x4+2x2+1x1").problem()
    heads, planes = binned._part_size(problem, TRAINING, True)
    assert heads * planes * 4 * 2**14 < 2 * binned.CARRY_BYTES


def test_the_smallest_value(mode):
    assert_right(*make("Q=2,levels=1x1,M=1,D=2,P=1", plain=True), "triton", needs=VALUE)


@pytest.mark.parametrize("name", OPERATORS)
def test_no_bit_depends_on_the_order_of_programs(name, deterministic, shuffle_programs):
    problem, tensors = variant(name)
    expected = assert_right(problem, tensors, "triton")
    shuffle_programs()
    torch.testing.assert_close(run(problem, tensors, "triton"), expected, rtol=0, atol=0)


def test_shuffling_shows_atomics_and_not_the_deterministic_mode(shuffle_programs):
    problem, tensors = make("Q=60,levels=3x3,M=1,D=32,P=2", plain=True)
    tensors.offsets.uniform_(0, 1)

    def repeatable():
        first = run(problem, tensors, "triton", needs=VALUE)["grad_value"]
        shuffle_programs()
        return torch.equal(first, run(problem, tensors, "triton", needs=VALUE)["grad_value"])

    with tuning.override(backward=tuning.Config(algorithm="binned", block=4)):
        assert DEVICE == "cuda" or not repeatable()
        torch.use_deterministic_algorithms(True)
        try:
            assert repeatable()
        finally:
            torch.use_deterministic_algorithms(False)
