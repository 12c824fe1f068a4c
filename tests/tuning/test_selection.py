"""Where configs come from, through real calls on a pretended GPU."""

from types import SimpleNamespace

import pytest
import torch

from tests.helpers import assert_right, make, run
from triton_deform import accuracy, tuning
from triton_deform.ops import plans, triton_plan
from triton_deform.problem import FORWARD
from triton_deform.tuning import Config, candidates, search, selection, store

GPU = "Test GPU"


@pytest.fixture
def rig(monkeypatch, tmp_path):
    """Each search tries two configs, and the second wins."""
    problem, tensors = make("levels=3x3,M=1,D=4,P=4")
    rig = SimpleNamespace(problem=problem, tensors=tensors, used=[], timings=0, capturing=False)
    rig.key, rig.table = candidates.key(problem, FORWARD), store.user_table(GPU)
    rig.heuristic, rig.winner = candidates.candidates(problem, FORWARD)[:2]
    build, listed = triton_plan.build, candidates.candidates

    def timer(trial):
        rig.timings += 1
        return 100 / rig.timings

    def forward():
        accuracy.operator(problem, "triton")(tensors)
        return rig.used[-1]

    rig.forward = forward
    monkeypatch.setenv("TRITON_DEFORM_AUTOTUNE", "1")
    monkeypatch.setattr(plans, "_plans", {})
    monkeypatch.setattr(store, "SHIPPED", tmp_path / "shipped")
    monkeypatch.setattr(selection, "gpu_name", lambda device: GPU)
    monkeypatch.setattr(selection, "is_capturing", lambda: rig.capturing)
    monkeypatch.setattr(search, "gpu_timer", timer)
    monkeypatch.setattr(candidates, "candidates", lambda *arguments: listed(*arguments)[:2])
    monkeypatch.setattr(triton_plan, "build", lambda *arguments: rig.used.append(arguments[1]) or build(*arguments))
    return rig


def test_the_first_call_searches_once_logs_one_line_and_is_right(rig, caplog):
    grad_out = accuracy.smooth_grad_out(rig.problem, rig.tensors)
    run(rig.problem, rig.tensors, "triton", torch.full_like(grad_out, torch.inf))
    assert_right(rig.problem, rig.tensors, "triton", grad_out)
    assert rig.timings == 4 and len(caplog.records) == 2 and "2.00× the heuristic" in caplog.text
    assert [config.algorithm for config in rig.used] == ["direct", "binned"]
    assert list(store.read(rig.table).values()) == rig.used


def test_the_order_of_sources(rig, monkeypatch):
    shipped, stored, forced = (Config(queries=n) for n in (2, 4, 8))
    store.write(store.shipped_table(GPU), GPU, rig.key, shipped)
    assert rig.forward() == shipped
    store.write(rig.table, GPU, rig.key, stored)
    monkeypatch.setattr(selection, "_chosen", {})
    with tuning.override(forward=forced):
        assert rig.forward() == forced
    assert rig.forward() == stored and rig.timings == 0


def test_no_search_during_capture_but_afterwards(rig):
    rig.capturing = True
    assert rig.forward() == rig.heuristic and rig.timings == 0
    rig.capturing = False
    assert rig.forward() == rig.winner


def test_searching_can_be_switched_off(rig, monkeypatch):
    monkeypatch.setenv("TRITON_DEFORM_AUTOTUNE", "0")
    assert rig.forward() == rig.heuristic and not rig.table.exists()
    tuning.set_autotune(True)
    try:
        assert rig.forward() == rig.winner
    finally:
        tuning.set_autotune(None)


def test_deterministic_mode_ignores_timings_and_tables(rig, deterministic):
    store.write(rig.table, GPU, rig.key, Config(queries=2))
    assert rig.forward() == rig.heuristic and rig.timings == 0


def test_out_of_memory_stores_nothing(rig, monkeypatch):
    def exhausted(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(search, "trials", exhausted)
    assert rig.forward() == rig.heuristic and not rig.table.exists()


def test_a_damaged_table_does_not_stop_the_call(rig):
    rig.table.parent.mkdir()
    rig.table.write_text("{")
    assert rig.forward() == rig.winner and rig.table.read_text() == "{"


def test_tuning_a_models_own_calls(rig):
    with tuning.tune() as results:
        assert rig.forward() == rig.heuristic and rig.timings == 0
    assert list(results) == [rig.key] and store.read(rig.table) == {rig.key: rig.winner}
    assert rig.forward() == rig.winner


def test_a_search_under_batched_gradients(rig):
    value = rig.tensors.value.requires_grad_()
    out = accuracy.operator(rig.problem, "triton")(rig.tensors)
    (grads,) = torch.autograd.grad(out, value, torch.stack([out, 2 * out]), is_grads_batched=True)
    torch.testing.assert_close(2 * grads[0], grads[1])
    assert rig.timings == 4
