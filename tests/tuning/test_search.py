"""The search's logic, with timers and clocks that the tests control."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from triton.runtime.errors import OutOfResources

from tests.helpers import make
from triton_deform import workloads
from triton_deform.problem import FORWARD, TRAINING, Pass
from triton_deform.tuning import Config, candidates, search, trials

CONFIGS = [Config(queries=2**n) for n in range(5)]
BACKWARD = Pass(True, TRAINING)


@pytest.fixture(autouse=True)
def _one_core(monkeypatch):
    monkeypatch.setattr(search, "compile_threads", lambda: 1)


def run_search(times, outcomes=None, seconds=0.0, budget=100):
    """Each batch takes `seconds` to compile."""
    now = [0.0]

    def trial(index):
        outcome = (outcomes or {}).get(index, 1.0)
        if isinstance(outcome, Exception):
            raise outcome
        return torch.full((3,), outcome), None

    def prepare(batch):
        now[0] += seconds

    def trial_for(config):
        return partial(trial, CONFIGS.index(config))

    return search.search(trial_for, CONFIGS, lambda trial: times[trial.args[0]], budget, prepare, clock=lambda: now[0])


def test_the_fastest_wins_and_noise_does_not():
    assert run_search([10, 12, 5, 4.99, 7]) == (CONFIGS[2], 5, 10, 5, ())


def test_wrong_and_oversized_candidates_are_rejected(caplog):
    outcomes = {1: 1.01, 2: float("nan"), 3: OutOfResources(2, 1, "shared memory")}
    assert run_search([10, 1, 1, 1, 9], outcomes).config == CONFIGS[4]
    assert caplog.text.count("its result is wrong") == 2


def test_a_failure_is_raised():
    with pytest.raises(RuntimeError, match="illegal"):
        run_search([1] * 5, {2: RuntimeError("illegal address")})


@pytest.mark.parametrize(("cores", "budget", "tried"), [(1, 0, 2), (1, 5, 3), (1, 6, 4), (2, 5, 4), (8, 0, 5)])
def test_no_batch_begins_that_would_overrun(cores, budget, tried, monkeypatch):
    monkeypatch.setattr(search, "compile_threads", lambda: cores)
    result = run_search([5, 4, 3, 2, 1], seconds=2, budget=budget)
    assert result == (CONFIGS[tried - 1], 6 - tried, 5, tried, tuple(CONFIGS[tried:]))


def test_real_trials_agree_and_leave_the_random_state_alone(caplog):
    problem, _ = make("levels=3x3,M=1,D=4,P=4")
    state, times = torch.get_rng_state(), iter([2.0, 1.0])
    configs = candidates.candidates(problem, BACKWARD)[:2]
    result = search.search(trials.trials(trials.Call(problem), BACKWARD), configs, lambda trial: next(times), 100)
    assert result.config.algorithm == "binned" and not caplog.text
    assert torch.equal(state, torch.get_rng_state())


def test_a_digest_is_small_and_shows_one_wrong_row():
    right = torch.randn(4099, 32)
    swapped, rounded = right.clone(), right * (1 + 1e-6 * torch.randn_like(right))
    swapped[[8, 9]] = right[[9, 8]]
    expected = trials.digests(right)
    assert expected[0].sums.numel() < right.numel() / 200
    assert trials.agree(trials.digests(rounded), expected) and not trials.agree(trials.digests(swapped), expected)


@pytest.mark.parametrize("workload", workloads.WORKLOADS.values(), ids=workloads.WORKLOADS)
def test_dense_calls_are_binned_and_timed_against_direct_atomics_first(workload):
    problem = workload.problem()
    first, second, *_ = candidates.candidates(problem, BACKWARD)
    assert first == candidates.heuristic(problem, BACKWARD)
    assert first.algorithm == (
        "binned" if workload.dense or workload.name.startswith(("vit", "sparse4d", "intern")) else "direct"
    )
    assert second.algorithm == "direct" or not workload.dense


def test_multi_scale_training_meets_few_keys():
    encoder, keys = workloads.WORKLOADS["detr-encoder"], {}
    for short in range(480, 801, 32):
        for long in range(short, 1334, 61):
            shapes = tuple((-(-short // stride), -(-long // stride)) for stride in (8, 16, 32, 64))
            problem = replace(encoder, shapes=shapes, queries=sum(h * w for h, w in shapes)).problem()
            keys.setdefault(candidates.key(problem, FORWARD), set()).add(candidates.heuristic(problem, FORWARD))
    assert len(keys) <= 2 and all(len(configs) == 1 for configs in keys.values())


def test_keys_are_a_stored_format():
    problem = workloads.WORKLOADS["dfine-decoder"].problem(torch.bfloat16)
    assert candidates.key(problem, BACKWARD) == (
        "fused_ms_deform_attn box backward value+points bfloat16/float32/bfloat16/bfloat16 "
        "views=1 M=8 D=32 P=3+6+3 rows>=16384 sparse scattered"
    )


@pytest.mark.parametrize(
    "fields", [{"queries": 3}, {"warps": 64}, {"band": 0}, {"split": 2.0}, {"algorithm": "fast"}, {"registers": 8}]
)
def test_bad_configs(fields):
    with pytest.raises(ValueError, match=f"^{next(iter(fields))} must be"):
        Config(**fields)
