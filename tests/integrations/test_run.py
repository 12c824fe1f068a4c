"""`python -m triton_deform run`."""

import json
import os
import subprocess
import sys

import pytest

from triton_deform import disable
from triton_deform.__main__ import main

PROGRAM = """
import json, sys
import MultiScaleDeformableAttention, neighbour
from tests.integrations import hosts

layer = hosts.Mmcv()
operators = hosts.record_operators(lambda: layer(**hosts.arguments(layer)))[1]
print(json.dumps([__name__, sys.argv[1:], operators]))
sys.exit(7)
"""
WORKERS = """
import multiprocessing
from tests.integrations import hosts

def work(method):
    print(method, hasattr(hosts.MSDeformAttn.forward, "__wrapped__"), flush=True)

if __name__ == "__main__":
    for method in ("fork", "spawn"):
        worker = multiprocessing.get_context(method).Process(target=work, args=(method,))
        worker.start()
        worker.join()
"""
ARGUMENTS = ["--help", "-m", "two words", "--", "--backend", "ü"]


@pytest.fixture
def run(tmp_path, pytestconfig):
    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
        command = [sys.executable, "-m", "triton_deform", "run", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)

    return run


def test_a_script_gets_its_arguments_and_its_folder_and_sets_the_exit_code(tmp_path, run):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools" / "train.py").write_text(PROGRAM)
    (tmp_path / "tools" / "neighbour.py").touch()
    done = run("tools/train.py", *ARGUMENTS)
    assert done.returncode == 7, done.stderr
    assert json.loads(done.stdout) == ["__main__", ARGUMENTS, ["fused_ms_deform_attn"]]
    assert done.stderr.count("triton_deform switched") == 1


@pytest.fixture
def in_process(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.syspath_prepend(tmp_path)
    yield
    disable()
    sys.modules.pop("neighbour", None)


def test_a_module(tmp_path, in_process, capsys):
    (tmp_path / "trainer.py").write_text(PROGRAM)
    (tmp_path / "neighbour.py").touch()
    with pytest.raises(SystemExit, match="7"):
        main(["run", "--backend", "torch", "-m", "trainer", *ARGUMENTS])
    assert json.loads(capsys.readouterr().out) == ["__main__", ARGUMENTS, ["fused_ms_deform_attn"]]


def test_a_programs_error_is_its_own(tmp_path, in_process):
    (tmp_path / "train.py").write_text("open('no such data')")
    with pytest.raises(FileNotFoundError, match="no such data"):
        main(["run", str(tmp_path / "train.py")])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [([], "name a script"), (["absent.py"], "no file 'absent.py'"), (["-m", "absent.main"], "no module named")],
)
def test_nothing_to_run(arguments, cause, in_process, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    assert cause in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_forked_workers_are_switched_and_spawned_ones_are_not(tmp_path, run):
    (tmp_path / "train.py").write_text(WORKERS)
    assert run("train.py").stdout.split() == ["fork", "True", "spawn", "False"]
