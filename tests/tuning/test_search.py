"""The search's logic, with timers and clocks that the tests control."""

from dataclasses import replace

import pytest
import torch
from triton.runtime.errors import OutOfResources

from tests.helpers import make
from triton_deform import workloads
from triton_deform.problem import FORWARD, TRAINING, Pass
from triton_deform.tuning import Config, candidates, search

CONFIGS = [Config(queries=2**n) for n in range(5)]
BACKWARD = Pass(True, TRAINING)


def run_search(times, outcomes=None, seconds=0.0, budget=100):
    now, current = [0.0], []

    def trial_for(config):
        now[0] += seconds
        current.append(CONFIGS.index(config))
        outcome = (outcomes or {}).get(current[-1], 1.0)
        if isinstance(outcome, Exception):
            raise outcome
        return lambda: (torch.full((3,), outcome), None)

    return search.search(trial_for, CONFIGS, lambda trial: times[current[-1]], budget, lambda: now[0])


def test_the_fastest_wins_and_noise_does_not():
    assert run_search([10, 12, 5, 4.99, 7]) == (CONFIGS[2], 5, 10, 5)


def test_wrong_and_oversized_candidates_are_rejected(caplog):
    outcomes = {1: 1.01, 2: float("nan"), 3: OutOfResources(2, 1, "shared memory")}
    assert run_search([10, 1, 1, 1, 9], outcomes).config == CONFIGS[4]
    assert caplog.text.count("its result is wrong") == 2


def test_a_failure_is_raised():
    with pytest.raises(RuntimeError, match="illegal"):
        run_search([1] * 5, {2: RuntimeError("illegal address")})


@pytest.mark.parametrize(("budget", "tried"), [(0, 2), (7, 3), (8, 4), (99, 5)])
def test_no_candidate_begins_that_would_overrun(budget, tried):
    assert run_search([5, 4, 3, 2, 1], seconds=2, budget=budget) == (CONFIGS[tried - 1], 6 - tried, 5, tried)


def test_real_trials_agree_and_leave_the_random_state_alone(caplog):
    problem, _ = make("levels=3x3,M=1,D=4,P=4")
    state, times = torch.get_rng_state(), iter([2.0, 1.0])
    configs = candidates.candidates(problem, BACKWARD)[:2]
    result = search.search(search.trials(problem, BACKWARD, gpu_shapes=True), configs, lambda trial: next(times), 100)
    assert result.config.algorithm == "binned" and not caplog.text
    assert torch.equal(state, torch.get_rng_state())


def test_the_heuristic_is_direct_and_comes_first():
    for workload in workloads.WORKLOADS.values():
        problem = workload.problem()
        first, second, *_ = candidates.candidates(problem, BACKWARD)
        assert first == candidates.heuristic(problem, BACKWARD) and first.algorithm == "direct"
        assert second.algorithm == "binned" or not workload.dense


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


@pytest.mark.parametrize("fields", [{"queries": 3}, {"warps": 64}, {"band": 0}, {"split": 2.0}, {"algorithm": "fast"}])
def test_bad_configs(fields):
    with pytest.raises(ValueError, match=f"^{next(iter(fields))} must be"):
        Config(**fields)
