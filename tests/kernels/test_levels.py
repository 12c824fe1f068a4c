"""Level tables that only the kernel can read. Without a GPU, CPU tensors stand in for them."""

from dataclasses import replace

import pytest
import torch

from tests.helpers import ALL, DEVICE, assert_results, variant
from triton_deform import accuracy
from triton_deform.kernels.config import Config
from triton_deform.kernels.passes import build
from triton_deform.kernels.signature import Signature
from triton_deform.problem import FORWARD, Pass

CONFIG = Config(band=2, algorithm="binned")


def run_kernels(problem, tensors, grad_out, shapes, starts, starts_on_host=False, dtype=torch.int64):
    def table(rows, device=DEVICE):
        return None if rows is None else torch.tensor(rows, dtype=dtype, device=device)

    tensors = tensors._replace(shapes=table(shapes), starts=table(starts, "cpu" if starts_on_host else DEVICE))
    signature = Signature(problem if shapes is None else replace(problem, shapes=None), tensors)
    if starts is not None and not starts_on_host:
        signature.device_starts, signature.host_starts = True, None
    results = {"output": build(signature, CONFIG, FORWARD)(tensors)}
    grads = build(signature, CONFIG, Pass(True, ALL))(tensors, grad_out)
    return results | {
        f"grad_{name}": grad for name, grad in zip(tensors._fields, grads, strict=False) if grad is not None
    }


@pytest.mark.parametrize(
    ("on_gpu", "starts", "starts_on_host", "dtype"),
    [
        (True, None, False, torch.int64),
        (True, [0, 27], False, torch.int32),
        (True, [0, 27], True, torch.int64),
        (False, [0, 27], False, torch.int64),
    ],
)
def test_right_tables(on_gpu, starts, starts_on_host, dtype):
    problem, tensors = variant("points")
    grad_out = accuracy.smooth_grad_out(problem, tensors)
    results = run_kernels(problem, tensors, grad_out, problem.shapes if on_gpu else None, starts, starts_on_host, dtype)
    assert_results(problem, tensors, grad_out, results)


@pytest.mark.parametrize(
    ("name", "shapes", "starts", "starts_on_host"),
    [
        ("points", [(3, 9), (2, 2)], None, False),
        ("points", [(-3, -9), (2, 1)], None, False),
        ("points", [(2**32 + 3, 9), (2, 1)], None, False),
        ("points", [(3, 9), (2, 1)], [0, 26], True),
        ("points", None, [1, 27], False),
        ("plain-discrete", [(3000, 5000), (4, 2)], None, False),
        ("sca", [(3, 5), (0, 2)], None, False),
    ],
)
def test_wrong_tables_give_nan_and_touch_no_pixel(name, shapes, starts, starts_on_host):
    problem, tensors = variant(name)
    grad_out = accuracy.smooth_grad_out(problem, tensors)
    results = run_kernels(problem, tensors, grad_out, shapes, starts, starts_on_host)
    assert results["output"].isnan().all()
    assert not results["grad_value"].any() and not results["grad_logits"].any()
