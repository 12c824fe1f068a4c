"""Which backend runs, and what importing the package does."""

import os
import subprocess
import sys

import pytest
import torch

from tests.helpers import assert_right, make, run, variant
from triton_deform.ops import plans


def python(code, pytestconfig, **environment):
    command = [sys.executable, "-c", "if True:" + code]
    done = subprocess.run(
        command, cwd=pytestconfig.rootpath, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_without_triton(pytestconfig):
    code = """
        import sys
        sys.modules["triton"] = None
        import pytest, torch
        from tests.helpers import assert_right, variant
        from triton_deform.ops import plans
        assert_right(*variant("tsa", device="cpu"), "auto")
        with pytest.raises(RuntimeError, match="not installed"):
            assert_right(*variant("tsa"), "triton")
        with pytest.warns(UserWarning, match="slower PyTorch backend") as warnings:
            print(*[plans.uses_triton(torch.device("cuda"), "auto") for _ in range(2)], len(warnings))
    """
    assert python(code, pytestconfig).split() == ["False", "False", "1"]


@pytest.mark.parametrize(("capability", "warned"), [((6, 1), 1), ((7, 0), 0)])
def test_a_gpu_too_old_for_the_kernels_gets_pytorch_and_one_warning(capability, warned, monkeypatch, recwarn):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    plans._warn_of_fallback.cache_clear()
    assert [plans.uses_triton(torch.device("cuda", 0), "auto") for _ in range(2)] == [not warned] * 2
    assert sum("compute capability 7.0" in str(warning.message) for warning in recwarn) == warned


def test_triton_on_a_cpu_needs_the_interpreter(pytestconfig):
    code = """
        import sys
        import triton_deform
        print(sorted({"triton", "transformers", "scipy", "triton_deform.models"} & set(sys.modules)))
        import pytest
        from tests.helpers import run, variant
        with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
            run(*variant("plain", device="cpu"), "triton")
    """
    assert python(code, pytestconfig, TRITON_INTERPRET="0").strip() == "[]"


def test_a_kernel_failure_is_raised(monkeypatch):
    from triton_deform.kernels import launch

    def fail(*arguments):
        raise RuntimeError("launch failed")

    monkeypatch.setattr(launch.Launch, "__call__", fail)
    with pytest.raises(RuntimeError, match="launch failed"):
        run(*variant("plain"), "triton")


def test_plans_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 3)
    monkeypatch.setattr(plans, "_plans", {})
    for queries in range(1, 9):
        assert_right(*make(f"Q={queries},levels=3x3,M=1,D=5"), "torch")
        assert len(plans._plans) <= 3
