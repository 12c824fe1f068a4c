"""`python -m triton_deform compare`, `comparison.compare` and their worker process."""

import os
import subprocess
import sys
import time
from contextlib import closing

import pytest
import torch

from tests.helpers import run, variant
from triton_deform import workloads
from triton_deform.__main__ import main
from triton_deform.comparison import compare, files, runs
from triton_deform.comparison.results import PENDING
from triton_deform.comparison.worker import Failure, Worker
from triton_deform.problem import Needs

TINY = "compare Q=5,M=2,D=4,levels=4x3 --interface op --pass forward --peers grid_sample --device cpu --seconds 0"


class InProcess(Worker):
    """It saves each test the start of a process. `faults` replace the rows of some implementations."""

    faults = ()

    def call(self, function, *arguments):
        fault = dict(self.faults).get(getattr(arguments[1], "name", None))
        if isinstance(fault, type):
            raise fault
        return fault or function(*arguments)


@pytest.fixture
def in_process(monkeypatch, tmp_path):
    monkeypatch.setattr(runs, "Worker", InProcess)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.chdir(tmp_path)


def test_a_run_prints_one_table_first_and_never_overwrites(tmp_path, capsys):
    arguments = [*TINY.split(), "--peers", "grid_sample", "dcnv4", "--out", str(tmp_path)]
    assert main(arguments) == 0
    rows = files.read(tmp_path / "results.csv")
    assert [row.impl for row in rows] == ["triton_deform", "grid_sample"]
    assert all(row.on_cpu and row.gpu_us is None and row.wall_us > 0 for row in rows)
    assert (tmp_path / "op-local-fp32.png").read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr().out
    assert printed.startswith((tmp_path / "report.md").read_text(encoding="utf-8"))
    assert printed.splitlines()[2].startswith("| implementation") and "dcnv4: needs a GPU" in printed

    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(["compare", "--report", str(tmp_path / "results.csv"), "--out", str(tmp_path)]) == 0
    assert {path: path.read_bytes() for path in before} == before
    assert (tmp_path / "run-2/op-local-fp32.png").exists()


def test_it_needs_no_extra_and_says_how_to_get_what_is_missing(in_process, monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "torch_ms_deform_attn", None)
    assert main([*TINY.split(), "--peers", "stock"]) == main(TINY.split()) == 0
    printed = capsys.readouterr().out
    assert "stock: not installed" in printed and "torch-ms-deform-attn==" in printed
    assert "Plots need matplotlib" in printed
    assert [len(files.read(tmp_path / "compare-results" / run / "results.csv")) for run in (".", "run-2")] == [1, 2]


@pytest.mark.parametrize(
    ("faults", "code", "notes"),
    [
        ({"grid_sample": Failure("no memory")}, 0, ["", "failed: no memory"]),
        ({"triton_deform": Failure("no memory")}, 1, ["failed: no memory", ""]),
        ({"grid_sample": KeyboardInterrupt}, 130, ["", PENDING]),
        ({"grid_sample": TimeoutError}, 0, ["", PENDING]),
    ],
)
def test_a_failure_or_a_stop_keeps_the_other_rows(faults, code, notes, in_process, monkeypatch, tmp_path):
    monkeypatch.setattr(InProcess, "faults", faults)
    assert main([*TINY.split(), "--out", "."]) == code
    assert [row.note for row in files.read(tmp_path / "results.csv")] == notes
    assert max(notes) in (tmp_path / "report.md").read_text(encoding="utf-8")


def test_only_a_run_without_workloads_has_a_time_limit(in_process, monkeypatch):
    limits = []
    monkeypatch.setattr(runs, "execute", lambda cases, settings, _: limits.append(settings.time_limit) or runs.Run())
    assert main(["compare"]) == main(["compare", "tsa-tiny"]) == 1  # Nothing was measured.
    assert limits == [90, None]


def test_an_exception_or_a_dead_worker_costs_one_call():
    with closing(Worker()) as worker:
        first = worker.call(os.getpid)
        assert worker.call(print, "noise") is None and worker.call(os.getpid) == first != os.getpid()
        assert worker.call(divmod, 1, 0).message.startswith("ZeroDivisionError")
        assert worker.call(os._exit, 3) == Failure("the process died with exit code 3")
        assert worker.call(torch.get_num_threads) == torch.get_num_threads()


def test_the_time_limit_ends_a_call():
    with closing(Worker(time_limit=0.2)) as worker, pytest.raises(TimeoutError):
        worker.call(time.sleep, 600)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["detr"], "cannot read the workload 'detr'"),
        (["levels=99999999x99999999"], "sides from 1 to 8388608"),
        (["levels=99999x99999"], "at most 1073741824 pixels"),
        (["levels=3x3,P=99999999999"], "P, summed over the levels, must be at most 65536"),
        (["levels=3x3,D=99999999999"], "D must be at most 65536"),
        (["levels=3x3,B=99999999999"], "B·Q·M"),
        (["levels=3x3,N=64"], "at most 63 cameras"),
        (["--seconds", "-1"], "seconds must be from 0"),
        (["--time-limit", "nan"], "time limit must be positive"),
        (["dfine-decoder", "--interface", "module"], "nothing to measure"),
        (["--report", __file__], "holds no results"),
        (["--out", __file__], "exists"),
    ],
)
def test_bad_arguments_are_explained_before_anything_is_written(arguments, message, in_process, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["compare", *arguments])
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_names_ignore_case_and_spaces_and_sizes_read_back(name):
    problem = workloads.WORKLOADS[name].problem()
    assert workloads.parse(f" {name.upper()}\t").name == name
    assert workloads.parse(workloads.spell(problem)).problem() == problem


def test_each_kind_of_call_is_compared_once_with_the_passes_that_ran(in_process, tmp_path, capsys):
    plain, boxes, cameras = (variant(name, device="cpu") for name in ("plain", "boxes", "sca"))
    with compare(peers=["grid_sample"], seconds=0) as rows:
        for _ in range(2):
            run(*plain, "auto", needs=Needs())
            run(*boxes, "auto")
        run(*cameras, "auto", needs=Needs(value=True))
        run(*variant("plain", torch.bfloat16, "cpu"), "auto", needs=Needs())
        state = torch.get_rng_state()
    assert [(row.workload, row.interface, row.dtype, row.pass_) for row in rows if row.ours] == [
        ("B=2,Q=17,M=1,D=8,levels=3x5+2x1,P=2", "op", "fp32", "forward"),
        ("B=2,Q=7,M=2,D=8,levels=3x5+4x2,P=2+1,box=1", "fused", "fp32", "forward"),
        ("B=2,Q=7,M=2,D=8,levels=3x5+4x2,P=2+1,box=1", "fused", "fp32", "forward+backward"),
        ("B=2,N=3,Z=2,Q=16,M=1,D=8,levels=3x5+4x2,P=2", "fused", "fp32", "forward"),
        ("B=2,N=3,Z=2,Q=16,M=1,D=8,levels=3x5+4x2,P=2", "fused", "fp32", "forward+backward"),
        ("B=2,Q=17,M=1,D=8,levels=3x5+2x1,P=2 (call 2)", "op", "bf16", "forward"),
    ]
    assert len(rows) == 12 and all(row.time for row in rows)
    assert "[3] is B=2,N=3" in capsys.readouterr().out
    assert torch.equal(state, torch.get_rng_state()) and not any(tmp_path.iterdir())


def test_a_block_without_calls_or_with_bad_options_says_so(capsys):
    with compare() as rows:
        pass
    assert not rows and "triton_deform.patch(model)" in capsys.readouterr().out
    with pytest.raises(ValueError, match="peers must be a list of names"), compare(peers="stock"):
        pytest.fail("The model must not run first.")


def test_a_script_without_a_main_guard_runs_once(tmp_path, pytestconfig):
    (tmp_path / "script.py").write_text(f"""if True:
        import sys, torch
        sys.path.insert(0, {str(pytestconfig.rootpath)!r})
        from triton_deform import comparison, nn
        print("started", file=sys.stderr)
        layer = nn.MSDeformAttn(8, 1, 2, 2)
        with comparison.compare(peers=[], seconds=0) as rows:
            layer(torch.randn(1, 3, 8), torch.rand(1, 3, 1, 2), torch.randn(1, 6, 8), [(2, 3)]).sum().backward()
        assert len(rows) == 2 and all(row.time for row in rows)
    """)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("started") == 1, done.stderr
