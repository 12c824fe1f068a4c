"""The pip-installable hosts' own trainers, offline, through `run` and without it."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
SCRIPTS = Path(__file__).parent / "trainers"
# mmdet does not import without its extension. On a CPU it still samples with its own function.
ON_STAND_INS = "import runpy, sys, triton_deform; triton_deform.compat.install(); del sys.argv[0]; "
ON_STAND_INS += "runpy.run_path(sys.argv[0])"


@pytest.mark.parametrize("host", ["ultralytics", "rfdetr", "mmdet"])
def test_an_epoch_follows_the_unswitched_run(host, tmp_path, pytestconfig):
    """The unswitched run also loads and exports the switched run's checkpoint, and checks that we were not imported."""
    if find_spec(host) is None:
        pytest.skip(f"needs {host}")
    paths = os.pathsep.join(map(str, (pytestconfig.rootpath, SCRIPTS)))
    environment = os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

    def train(launcher, *folders):
        command = [sys.executable, *launcher, SCRIPTS / f"train_{host}.py", *folders]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        lines = {line for line in (done.stdout + done.stderr).splitlines() if "triton_deform s" in line}
        return json.loads((tmp_path / folders[0] / "losses.json").read_text()), lines

    switched, lines = train(["-m", "triton_deform", "run"], "switched")
    assert lines and all("fused (fused_ms_deform_attn)" in line for line in lines)
    own, lines = train(["-c", ON_STAND_INS], "own") if host == "mmdet" else train([], "own", "switched")
    assert not lines
    assert len(own) >= 4
    assert switched == pytest.approx(own, rel=1e-3)
