"""`python -m bench`, `python -m bench.acceptance` and their processes."""

import os

import pytest

from bench import __main__ as command
from bench import acceptance
from triton_deform.comparison import results
from triton_deform.comparison.worker import Failure, isolated

TINY = ["Q=5,M=2,D=4,levels=4x3", "--interface", "op", "--pattern", "local", "--dtype", "fp32", "--pass", "forward"]
TINY += ["--peers", "grid_sample", "dcnv4", "--device", "cpu", "--seconds", "0"]


def test_a_run_writes_its_csv_report_and_plot(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "FOLDER", tmp_path)
    assert command.main([*TINY, "--save"]) == 0
    rows = results.read(tmp_path / "out/results.csv")
    assert [row.impl for row in rows] == ["grid_sample", "triton_deform"]
    assert all(row.gpu.startswith("CPU") and row.gpu_us is None and row.wall_us > 0 for row in rows)
    assert [results.read(path) for path in tmp_path.glob("results/cpu-*.csv")] == [rows]
    assert (tmp_path / "out/op-local.png").read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr().out
    assert "dcnv4: needs a GPU" in printed and "GPU µs" not in printed
    assert (tmp_path / "out/report.md").read_text(encoding="utf-8") in printed


@pytest.mark.parametrize(("faulty", "code"), [("grid_sample", 0), ("triton_deform", 1), ("interrupt", 130)])
def test_a_failure_or_an_interrupt_keeps_the_other_rows(faulty, code, tmp_path, monkeypatch):
    def in_process(function, calls):
        for call in calls:
            name = getattr(call[1], "name", None)
            if name == "triton_deform" and faulty == "interrupt":
                raise KeyboardInterrupt
            yield Failure("out of memory") if name == faulty else function(*call)

    monkeypatch.setattr(command, "isolated", in_process)
    monkeypatch.setattr(command, "plot", lambda *_: None)
    assert command.main([*TINY, "--out", str(tmp_path)]) == code
    timed, failed = [], []
    for row in results.read(tmp_path / "results.csv"):
        (timed if row.time else failed).append(row)
    assert len(timed) == 1 and (tmp_path / "report.md").exists()
    assert [(row.impl, row.note) for row in failed] == ([] if code == 130 else [(faulty, "failed: out of memory")])


def test_an_exception_or_a_dead_worker_costs_one_call():
    pid, die = "__import__('os').getpid()", "__import__('os')._exit(3)"
    first, again, raised, second, died, last = isolated(eval, [(code,) for code in (pid, pid, "1 / 0", pid, die, "7")])
    assert os.getpid() != first == again != second
    assert raised == Failure("ZeroDivisionError: division by zero")
    assert died == Failure("the process died with exit code 3")
    assert last == 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["detr"], "cannot read the workload 'detr'"),
        (["--seconds", "-1"], "--seconds must be zero or more"),
        (["dfine-decoder", "--interface", "module"], "nothing to measure"),
        (["--report", __file__], "holds no results"),
    ],
)
def test_bad_arguments_are_explained(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("rehearse", [False, True])
def test_the_acceptance_run_has_valid_comparisons_and_ends_in_ten_minutes(rehearse, tmp_path):
    stages = acceptance.stages(tmp_path, rehearse)
    assert 60 * max(stage.deadline for stage in stages) + acceptance.GRACE < 600
    parsed = [command._parser().parse_args(stage.arguments[1:]) for stage in stages if stage.arguments[0] == "bench"]
    assert [(args.device, args.compile) for args in parsed] == [("cpu" if rehearse else "cuda", c) for c in (0, 1)]


@pytest.mark.parametrize(
    ("statement", "seconds", "outcome"),
    [
        ("pass", 60, acceptance.PASSED),
        ("1 / 0", 60, "failed with exit code 1"),
        ("import time; time.sleep(60)", 0.2, acceptance.STOPPED),
    ],
)
def test_a_stage_passes_fails_or_is_stopped(statement, seconds, outcome, monkeypatch):
    monkeypatch.setattr(acceptance, "GRACE", 0.2)
    stage = acceptance.Stage("stage", ["timeit", "-n1", "-r1", statement], 1)
    assert acceptance.run(stage, seconds, dict(os.environ)) == outcome
