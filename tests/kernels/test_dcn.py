"""What is particular to `dcn`. test_contract.py has the rest."""

from dataclasses import replace

import pytest
import torch

import triton_deform
from tests.helpers import DEVICE, assert_right, run, variant
from triton_deform import accuracy, workloads
from triton_deform.kernels.signature import must_copy
from triton_deform.problem import Window
from triton_deform.workloads.sizes import convolution

WINDOWS = [
    Window(3, 2, 2, 1, 0, 2, 1, 3),  # No two axes are alike.
    Window(3, 1, 1, 2, 1, 0, 1, 1, remove_center=1),
]


def make(window, dtype=torch.float32, scale=0.7):
    problem = replace(convolution("test", 2, (5, 4), 2, 4, window).problem(dtype, DEVICE), offset_scale=scale)
    return problem, workloads.inputs(problem)


@pytest.mark.parametrize("window", WINDOWS, ids=["uneven", "no centre"])
def test_any_window(window, backend):
    assert_right(*make(window), backend)


@pytest.mark.parametrize("remove_center", [False, True])
def test_taps_go_down_each_column_first(remove_center, backend):
    x = torch.arange(9.0, device=DEVICE).view(1, 3, 3, 1, 1).expand(9 - remove_center, -1, -1, -1, -1)
    weights = torch.eye(len(x), device=DEVICE)[:, None, None, None]
    offsets = weights.new_zeros(*weights.shape, 2)
    out = triton_deform.dcn(x, offsets, weights, padding=0, remove_center=remove_center, backend=backend)
    assert out.shape == (len(x), 1, 1, 1)
    assert out.flatten().tolist() == pytest.approx([0, 3, 6, 1, *[4] * (not remove_center), 7, 2, 5, 8], abs=1e-5)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_agrees_with_torchvision(backend):
    """Its offsets are (dy, dx), its taps go along each line first, and a depthwise kernel of ones sums them."""
    from torchvision.ops import deform_conv2d

    window = WINDOWS[0]
    problem, tensors = make(window, torch.float64, scale=1.0)
    channels = problem.heads * problem.channels

    def theirs(tensors):
        x, offsets, weights, *_ = workloads.arguments(problem, tensors)[0]
        offsets, weights = (t.unflatten(4, (window.width, window.height)).transpose(4, 5) for t in (offsets, weights))
        x, offsets, weights = (t.flatten(3).permute(0, 3, 1, 2) for t in (x, offsets.flip(-1), weights))
        ones = x.new_ones(channels, 1, window.height, window.width)
        return deform_conv2d(x, offsets, ones, None, window[2:4], window[4:6], window[6:8], weights).flatten(2).mT

    grad_out = accuracy.smooth_grad_out(problem, tensors)
    torch.testing.assert_close(run(problem, tensors, backend, grad_out), accuracy.evaluate(theirs, tensors, grad_out))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_offsets_and_weights_in_one_tensor_are_read_in_place(dtype, backend):
    problem, tensors = make(Window(1, 3, 1, 1, 0, 1, 1, 1), dtype)
    packed = torch.cat([tensors.offsets.flatten(3), tensors.logits], 3).flatten(2)
    packed = torch.nn.functional.pad(packed, (0, 6), value=torch.nan)[..., :-6].unflatten(2, (2, 9))
    tensors = tensors._replace(offsets=packed[..., :6].unflatten(3, (3, 2)), logits=packed[..., 6:])
    assert not any(must_copy(problem, tensors))
    assert_right(problem, tensors, backend)


def test_a_wild_offset_is_outside_the_map(backend):
    problem, tensors = variant("dcn")
    for query, wild in enumerate([torch.nan, torch.inf, -torch.inf, 1e30]):
        tensors.offsets[:, query, :, :, query % 2] = wild
    results = assert_right(problem, tensors, backend)
    assert not any(results[part][:, :4].any() for part in results if part != "grad_value")


def test_a_fresh_layer_gets_the_right_hand_slopes_and_none_in_the_padding(backend):
    """All its offsets are zero, so every tap is on a pixel's centre. DCNv3's and DCNv4's kernels do the same."""
    x = torch.arange(1.0, 8, device=DEVICE).square().view(1, 1, 7, 1, 1)
    offsets = torch.zeros(1, 1, 7, 1, 3, 2, device=DEVICE, requires_grad=True)
    out = triton_deform.dcn(x, offsets, torch.ones_like(offsets[..., 0]), (1, 3), padding=(0, 1), backend=backend)
    out.sum().backward()
    slopes = [0, 3, 5, 7, 9, 11, 13, -49, 0]  # at the pixels -1 to 7
    assert offsets.grad[0, 0, :, 0, :, 0].tolist() == [slopes[column : column + 3] for column in range(7)]
