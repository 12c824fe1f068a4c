"""The kernels compiled through their real launchers, for GPUs that need not be here."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("job", "target"),
    [
        ("variants", "sm_75"),
        ("variants", "sm_90"),
        ("variants", "gfx942"),
        ("machine_code", "sm_90"),
        ("changing_sizes", "sm_90"),
        ("exact_coordinates", "sm_90"),
        ("with_jit_hooks", "sm_80"),
        ("compiling_together", "sm_90"),
    ],
)
def test_offline(job, target, pytestconfig):
    command = [sys.executable, "-m", "tests.kernels.compile_offline", job, target]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)
    if "ROCm linker" in done.stderr:
        pytest.skip("this release of Triton needs an installed ROCm to compile for it")
    assert done.returncode == 0, done.stderr[-4000:]
