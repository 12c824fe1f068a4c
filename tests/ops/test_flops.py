"""What `torch.utils.flop_counter` counts."""

import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import ALL, run, variant
from triton_deform.problem import Needs


def count(problem, tensors, needs):
    grad_out = torch.ones(problem.output_shape, device=tensors.value.device)
    with FlopCounterMode(display=False) as counter:
        run(problem, tensors, "auto", grad_out, needs)
    return counter.get_total_flops()


@pytest.mark.parametrize(
    ("name", "samples", "corners"),
    [
        ("plain", 2 * 17 * 4, 4),
        ("plain-discrete", 7 * 2 * 4, 1),
        ("boxes", 2 * 7 * 2 * 3, 4),
        ("tsa", 2 * 2 * 27 * 2, 4),
        ("dcn", 2 * 12 * 2 * 4, 4),
    ],
)
def test_each_pass(name, samples, corners):
    problem, tensors = variant(name)
    forward = 2 * samples * corners * 8
    found = [count(problem, tensors, needs) for needs in (Needs(), Needs(value=True), Needs(logits=True), ALL)]
    assert found == [forward, 2 * forward, 2 * forward, 3 * forward]


def test_only_cameras_that_see_a_query_count_where_that_is_known():
    problem, tensors = variant("sca")
    meta = tensors._make(None if tensor is None else tensor.to("meta") for tensor in tensors)
    for_each_pair = 2 * 4 * 4 * 8
    assert count(problem, tensors, Needs()) == for_each_pair * tensors.visible.sum()
    assert count(problem, meta, Needs()) == for_each_pair * tensors.visible.numel()


def test_only_points_inside_an_image_count():
    problem, tensors = variant("aggregation")
    tensors.offsets.fill_(2)[0, 1, 0, :2] = 0.5
    assert count(problem, tensors, Needs()) == 2 * (2 * 2 * 2) * 4 * 8


@pytest.mark.slow
def test_a_counter_that_is_imported_after_the_package(pytestconfig):
    """In this process it may have come first."""
    code = """if True:
        import torch, triton_deform
        from torch.utils.flop_counter import FlopCounterMode
        points = torch.rand(1, 1, 1, 1, 1, 2)
        with FlopCounterMode(display=False) as counter:
            triton_deform.ms_deform_attn(torch.rand(1, 4, 1, 3), [(2, 2)], points, points[..., 0])
        print(counter.get_total_flops())
    """
    assert subprocess.check_output([sys.executable, "-c", code], cwd=pytestconfig.rootpath, text=True).strip() == "24"
