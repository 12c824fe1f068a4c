"""Where configs come from, through real calls on a pretended GPU."""

import multiprocessing
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.helpers import DEVICE, assert_right, make, run
from triton_deform import accuracy, tuning
from triton_deform.checks import check_levels
from triton_deform.ops import plans, triton_plan
from triton_deform.problem import FORWARD
from triton_deform.tuning import Config, candidates, jobs, search, selection, store, trials
from triton_deform.tuning.store import Entry

GPU = "Test GPU"


@pytest.fixture
def rig(monkeypatch, tmp_path):
    """Each search has two candidates, and each timing beats the one before."""
    problem, tensors = make("levels=3x3,M=1,D=4,P=4")
    rig = SimpleNamespace(problem=problem, tensors=tensors, used=[], timed=[], capturing=False, candidates=2)
    rig.key, rig.table = candidates.key(problem, FORWARD), store.user_table(GPU)
    rig.heuristic, rig.winner, rig.third = candidates.candidates(problem, FORWARD)[:3]
    build, listed = triton_plan.build, candidates.candidates

    def timer(trial):
        rig.timed.append(trial)
        return 100 / len(rig.timed)

    def forward():
        accuracy.operator(problem, "triton")(tensors)
        return rig.used[-1]

    def restart():
        monkeypatch.setattr(plans, "_plans", {})
        monkeypatch.setattr(selection, "_chosen", {})
        monkeypatch.setattr(triton_plan, "_checked_kinds", set())

    rig.forward, rig.restart = forward, restart
    restart()
    monkeypatch.setenv("TRITON_DEFORM_AUTOTUNE", "1")
    monkeypatch.setattr(store, "SHIPPED", tmp_path / "shipped")
    monkeypatch.setattr(selection, "gpu_name", lambda device: GPU)
    monkeypatch.setattr(selection, "is_capturing", lambda: rig.capturing)
    monkeypatch.setattr(search, "gpu_timer", timer)
    monkeypatch.setattr(candidates, "candidates", lambda *args, **options: listed(*args, **options)[: rig.candidates])
    monkeypatch.setattr(triton_plan, "build", lambda *arguments: rig.used.append(arguments[1]) or build(*arguments))
    return rig


def test_the_first_call_searches_once_logs_one_line_and_is_right(rig, caplog):
    grad_out = accuracy.smooth_grad_out(rig.problem, rig.tensors)
    run(rig.problem, rig.tensors, "triton", torch.full_like(grad_out, torch.inf))
    assert_right(rig.problem, rig.tensors, "triton", grad_out)
    assert len(rig.timed) == 4 and len(caplog.records) == 2 and "2.00× the heuristic" in caplog.text
    assert [config.algorithm for config in rig.used] == ["direct", "binned"]
    assert list(store.read(rig.table).values()) == [Entry(config) for config in rig.used]


def test_the_order_of_sources(rig):
    shipped, stored, forced = (Config(queries=n) for n in (2, 4, 8))
    store.write(store.shipped_table(GPU), GPU, rig.key, Entry(shipped))
    assert rig.forward() == shipped
    store.write(rig.table, GPU, rig.key, Entry(stored))
    rig.restart()
    with tuning.override(forward=forced):
        assert rig.forward() == forced
    assert rig.forward() == stored and not rig.timed


def test_a_table_of_format_1_keeps_serving(rig):
    rig.table.parent.mkdir()
    shutil.copy(Path(__file__).with_name("stored") / "format-1.json", rig.table)
    assert_right(rig.problem, rig.tensors, "triton")
    assert rig.used == [Config(8, 1, 2, 1, 2, 2), Config(16, 1, 4, 1, 1, 4, "binned", 16)] and not rig.timed


def test_overlapping_overrides_leave_none_behind(rig):
    tuning.set_autotune(False)
    first, second = tuning.override(Config(queries=2)), tuning.override(Config(queries=4))
    try:
        first.__enter__(), second.__enter__()
        first.__exit__(None, None, None)
        assert rig.forward() == Config(queries=4)
        second.__exit__(None, None, None)
        assert rig.forward() == rig.heuristic
    finally:
        tuning.set_autotune(None)


def test_no_search_during_capture_but_afterwards(rig):
    rig.capturing = True
    assert rig.forward() == rig.heuristic and not rig.timed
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
    store.write(rig.table, GPU, rig.key, Entry(Config(queries=2)))
    assert rig.forward() == rig.heuristic and not rig.timed


def test_a_bucket_with_the_same_candidates_serves(rig):
    twin = candidates.key(rig.problem, FORWARD, candidates.Bucket(4096, False))
    store.write(rig.table, GPU, twin, Entry(Config(queries=2)))
    assert rig.forward() == Config(queries=2) and not rig.timed


def test_another_bucket_gives_a_search_its_start(rig, monkeypatch):
    monkeypatch.setattr(search, "compile_threads", lambda: 8)
    for rows, queries in [(4**9, 2), (4**12, 4)]:
        key = candidates.key(rig.problem, FORWARD, candidates.Bucket(rows, True))
        store.write(rig.table, GPU, key, Entry(Config(queries=queries)))
    assert rig.forward() == Config(queries=2) and len(rig.timed) == 3


def test_a_later_run_finishes_an_unfinished_search(rig, monkeypatch):
    rig.candidates = 3
    monkeypatch.setattr(search, "compile_threads", lambda: 1)
    monkeypatch.setattr(jobs, "FORWARD_SECONDS", 0)
    assert rig.forward() == rig.winner and store.read(rig.table) == {rig.key: Entry(rig.winner, (rig.third,))}
    tuning.set_autotune(None)  # Plans choose again, but this run does not search again.
    assert rig.forward() == rig.winner
    rig.restart()
    assert rig.forward() == rig.third and store.read(rig.table) == {rig.key: Entry(rig.third)}


@pytest.mark.skipif(DEVICE == "cuda" or sys.platform != "linux", reason="needs fork")
def test_ranks_share_one_search(rig, monkeypatch, tmp_path):
    def slow_timer(trial):
        with (tmp_path / "timings").open("a") as file:
            file.write(".")
        time.sleep(0.2)
        return 1.0

    monkeypatch.setattr(search, "gpu_timer", slow_timer)
    ranks = [multiprocessing.get_context("fork").Process(target=rig.forward, daemon=True) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
    assert [rank.exitcode for rank in ranks] == [0] * 3 and (tmp_path / "timings").read_text() == ".."


def test_a_search_times_the_callers_strides_and_alignment(rig):
    value = torch.randn(1 + 9 * 8, device=DEVICE)[1:].view(1, 9, 1, 8)[..., :4]
    tensors = rig.tensors._replace(value=value, logits=rig.tensors.logits[:, :1].expand_as(rig.tensors.logits))
    accuracy.operator(rig.problem, "triton")(tensors)
    timed = rig.timed[0].args[0]
    assert [trials.Strided.of(t) for t in timed.differentiable] == [
        trials.Strided.of(t) for t in tensors.differentiable
    ]
    assert timed.value.isfinite().all() and not torch.equal(timed.value, value)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError])
def test_a_search_that_fails_stores_nothing_and_does_not_stop_the_call(rig, error, monkeypatch, caplog):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(trials, "trials", fail)
    assert rig.forward() == rig.heuristic and not rig.table.exists() and len(caplog.records) == 1


def test_a_damaged_table_does_not_stop_the_call(rig):
    rig.table.parent.mkdir()
    rig.table.write_text("{")
    assert rig.forward() == rig.winner and rig.table.read_text() == "{"


def test_without_a_home_folder_results_last_for_the_process(rig, monkeypatch):
    monkeypatch.setenv("TRITON_DEFORM_CACHE_DIR", "~nobody-has-this-name/cache")
    assert rig.forward() == rig.winner
    tuning.set_autotune(None)
    assert rig.forward() == rig.winner and len(rig.timed) == 2


def test_a_first_call_in_a_thread_that_outlives_the_main_thread(pytestconfig):
    code = """if True:
        import threading
        from tests.helpers import make
        from triton_deform import accuracy, tuning
        from triton_deform.ops import triton_plan
        tuning.selection.gpu_name, tuning.selection.is_capturing = lambda device: "Test GPU", lambda: False
        tuning.set_autotune(True)
        problem, tensors = make("levels=3x3,M=1,D=4,P=4")
        def late():
            threading.main_thread().join()
            print(tuple(accuracy.operator(problem, "triton")(tensors).shape))
        threading.Thread(target=late).start()
    """
    done = subprocess.run([sys.executable, "-c", code], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.stdout.strip() == "(1, 9, 4)", done.stderr


def call_with_unread_table(shapes, text="Q=3,levels=4x4+2x2,M=1,D=4,P=1"):
    """As if the table were on a GPU. Returns the output, and whether the table was read."""
    problem, tensors = make(text)
    reads = []

    def read_tables(tensors):
        reads.append(check_levels(shapes, None, problem.pixels))
        return replace(problem, shapes=shapes)

    tensors = tensors._replace(shapes=torch.tensor(shapes, device=DEVICE))
    return triton_plan.TritonPlan(replace(problem, shapes=None), tensors, read_tables).forward(tensors), bool(reads)


@pytest.mark.parametrize("setting", ["searching", "off", "deterministic"])
def test_a_wrong_table_on_a_gpu_is_raised_until_a_call_of_its_kind_was_right(rig, setting, monkeypatch, request):
    monkeypatch.setenv("TRITON_DEFORM_AUTOTUNE", str(int(setting != "off")))
    if setting == "deterministic":
        request.getfixturevalue("deterministic")
    wrong = ((4, 4), (2, 3))
    rig.capturing = True
    out, read = call_with_unread_table(wrong)
    assert out.isnan().all() and not read
    rig.capturing = False
    for _ in range(2):
        with pytest.raises(ValueError, match="must add up to the S = 20 pixels"):
            call_with_unread_table(wrong)
    assert call_with_unread_table(((4, 4), (2, 2)))[1]
    out, read = call_with_unread_table(((4, 5), (2, 2)), "Q=3,levels=4x5+2x2,M=1,D=4,P=1")
    assert out.isfinite().all() and not read


def test_tuning_a_models_own_calls(rig):
    with tuning.tune() as results:
        assert rig.forward() == rig.heuristic and not rig.timed
    assert list(results) == [rig.key] and store.read(rig.table) == {rig.key: Entry(rig.winner)}
    assert rig.forward() == rig.winner


def test_a_short_wide_search_tries_the_config_that_was_serving(rig):
    twin = candidates.key(rig.problem, FORWARD, candidates.Bucket(4096, False))
    store.write(rig.table, GPU, twin, Entry(Config(queries=2)))
    assert selection.tune_pass(trials.Call(rig.problem), FORWARD, budget=0).config == Config(queries=2)


def test_a_search_under_batched_gradients(rig):
    value = rig.tensors.value.requires_grad_()
    out = accuracy.operator(rig.problem, "triton")(rig.tensors)
    (grads,) = torch.autograd.grad(out, value, torch.stack([out, 2 * out]), is_grads_batched=True)
    torch.testing.assert_close(2 * grads[0], grads[1])
    assert len(rig.timed) == 4
