import subprocess
import sys

import pytest
import torch

from triton_deform import accuracy, workloads
from triton_deform.__main__ import main
from triton_deform.cli import check
from triton_deform.problem import OPERATORS
from triton_deform.tuning import search, selection, store, trials

cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="is about machines without a GPU")


def test_check_passes_in_a_fresh_process(pytestconfig, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    out = subprocess.check_output(
        [sys.executable, "-m", "triton_deform", "check"], cwd=pytestconfig.rootpath, encoding="utf-8"
    )
    assert all(name in out for name in OPERATORS) and "All results are right" in out
    assert ("interpreter" in out) != torch.cuda.is_available()


def test_check_fails_on_a_mismatch(monkeypatch, capsys):
    operator = accuracy.operator
    monkeypatch.setattr(check, "ON_GPU", check.ON_CPU)
    monkeypatch.setattr(accuracy, "operator", lambda problem, backend: lambda t: operator(problem, "torch")(t) * 1.0001)
    assert main(["check"]) == 1 and "WRONG: output" in capsys.readouterr().out


def test_check_times_both_implementations(monkeypatch):
    times = iter([6, 2, 20, 4])
    monkeypatch.setattr(search, "gpu_timer", lambda trial: trial() and next(times))
    problem = workloads.parse("levels=3x4").plain().problem(torch.bfloat16)
    assert check.speed_ups(problem, workloads.inputs(problem), accuracy.operator(problem)) == [3, 5]


def test_check_names_missing_tools(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(check.sysconfig, "get_path", lambda name: str(tmp_path))
    compiler, headers = check.missing_tools()
    assert "C compiler" in compiler and "-dev" in headers


@cpu_only
def test_tune_needs_a_gpu(capsys):
    assert main(["tune"]) == 1 and "needs a GPU" in capsys.readouterr().err


@cpu_only
def test_an_interrupted_tune_keeps_what_it_finished(monkeypatch, capsys):
    real = trials.trials

    def until_backward(call, pass_):
        if pass_.backward:
            raise KeyboardInterrupt
        return real(call, pass_)

    monkeypatch.setattr(trials, "trials", until_backward)
    monkeypatch.setattr(selection, "gpu_name", lambda device: "Test GPU")
    assert main(["tune", "--rehearse", "--budget", "0"]) == 130
    assert len(store.read(store.user_table("Test GPU"))) == 1
    assert "× the heuristic" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("detr", "cannot read"),
        ("Q=9", "cannot read"),
        ("levels=3x4,X=1", "cannot have X"),
        ("levels=3x0", "positive"),
        ("levels=3x4,P=1+2", "one count"),
    ],
)
def test_bad_workloads(text, cause, capsys):
    with pytest.raises(SystemExit):
        main(["tune", text])
    assert cause in capsys.readouterr().err


def test_own_shapes_read_like_a_named_workload():
    typed = workloads.parse("b=8, Q=500, levels=80×80+40X40+20x20, P=3+6+3, box=1")
    assert typed.problem() == workloads.WORKLOADS["dfine-decoder"].problem()


def test_the_camera_rig_is_like_a_cars():
    tensors = workloads.inputs(workloads.parse("N=6,Q=40000,levels=2x2,M=1,D=1,P=1").problem())
    assert tensors.visible.sum(1).float().mean().item() == pytest.approx(1.1, abs=0.03)
