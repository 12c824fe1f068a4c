"""Agreement with code that we did not write, and learning from a photograph."""

import pytest
import torch

import triton_deform
from tests.helpers import DEVICE, make, run, variant
from triton_deform import accuracy

both = pytest.mark.parametrize("backend", ["triton", "torch"])


def assert_agrees(problem, tensors, backend, theirs):
    grad_out = accuracy.smooth_grad_out(problem, tensors)
    expected = accuracy.evaluate(theirs, tensors, grad_out)
    torch.testing.assert_close(run(problem, tensors, backend, grad_out), expected)


@both
def test_agrees_with_transformers(backend):
    from transformers.models.mask2former.modeling_mask2former import multi_scale_deformable_attention as theirs

    problem, tensors = make("B=2,Q=9,levels=5x7+3x2,M=2,D=8,P=2", True, torch.float64)
    assert_agrees(problem, tensors, backend, lambda t: theirs(t.value, problem.shapes, t.offsets, t.logits))


@both
@pytest.mark.parametrize("discrete", [False, True])
def test_agrees_with_d_fine(discrete, backend):
    from transformers.models.d_fine.modeling_d_fine import multi_scale_deformable_attention_v2 as theirs

    problem, tensors = variant("plain-ragged", torch.float64, discrete=discrete)
    options = list(problem.points), "discrete" if discrete else "default"
    assert_agrees(problem, tensors, backend, lambda t: theirs(t.value, problem.shapes, t.offsets, t.logits, *options))


def test_gradient_descent_through_tsa_recovers_the_shift_between_two_crops():
    from skimage import data

    photograph = torch.from_numpy(data.astronaut()).to(DEVICE).permute(2, 0, 1) / 255  # NASA, public domain
    right, down, scale, side = 32, -16, 16, 16

    def frame(top, left):
        crop = photograph[:, top : top + scale * side, left : left + scale * side]
        return torch.nn.functional.avg_pool2d(crop, scale).flatten(1).T

    value = torch.stack([frame(100 + down, 120 + right), frame(100, 120)])[None, :, :, None]
    inner = torch.arange(4, 12, device=DEVICE)
    y, x = torch.cartesian_prod(inner, inner).T
    references = ((torch.stack([x, y], -1) + 0.5) / side)[None, None, :, None]
    logits = torch.zeros(1, 64, 1, 2, 1, 1, device=DEVICE)
    shift = torch.zeros(2, device=DEVICE, requires_grad=True)
    optimizer = torch.optim.Rprop([shift], lr=0.3)
    for _ in range(14):
        offsets = torch.stack([shift, torch.zeros_like(shift)]).view(2, 1, 1, 2).expand(1, 64, 1, 2, 1, 1, 2)
        out = triton_deform.temporal_self_attn(value, [(side, side)], references, offsets, logits, backend="triton")
        optimizer.zero_grad()
        (out - value[:, 1, y * side + x, 0]).square().mean().backward()
        optimizer.step()
    assert (shift * scale).tolist() == pytest.approx([-right, -down], abs=1.6)  # a tenth of a map's pixel
