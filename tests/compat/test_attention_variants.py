"""DCNv4's FlashDeformAttn and MapTR's `GeometricKernelAttention`."""

import importlib

import pytest
import torch

from tests.compat.calls import PIXELS, SHAPES, STARTS, differentiate, memory, observed, random
from tests.integrations.hosts import sample
from triton_deform import compat
from triton_deform.compat.geometric_kernel import geometric_kernel_attn_cuda_forward
from triton_deform.kernels.signature import must_copy

POINTS, STEP = 3, 5


def flash_oracle(value, packed):
    locations, logits = packed.split([4 * POINTS, 2 * POINTS], 3)
    return sample(value, SHAPES, locations.unflatten(3, (2, POINTS, 2)), logits.softmax(3).unflatten(3, (2, POINTS)))


def test_flash_deform_attn(backend):
    value, packed = random(1, PIXELS, 2, 3), 1.6 * random(1, 4, 2, 6 * POINTS) - 0.3
    expected, grad, grads = differentiate(flash_oracle, value, packed)
    extension, arguments = importlib.import_module("DCNv4.ext"), (value, SHAPES, STARTS, packed)
    output, [only] = observed(lambda: extension.flash_deform_attn_forward(*arguments, STEP, POINTS, 8, 256))
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(extension.flash_deform_attn_backward(*arguments, grad, STEP, POINTS, 1, 256), grads)
    assert memory(only.tensors.offsets, only.tensors.logits) == memory(packed)
    assert not any(must_copy(only.problem, only.tensors))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_flash_deform_attns_function(compiled):
    def function(value, packed):
        return compat.FlashDeformAttnFunction.apply(value, SHAPES, STARTS, packed, STEP, POINTS)

    function = torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function
    inputs = random(2, PIXELS, 2, 3), random(2, 4, 2, 6 * POINTS)
    torch.testing.assert_close(differentiate(function, *inputs), differentiate(flash_oracle, *inputs))


def test_geometric_kernel_attention(backend):
    value, weights = random(2, PIXELS, 2, 3), random(2, 4, 2, 2, POINTS)
    pixels = torch.randint(-2, 6, (*weights.shape, 2), device=value.device)
    pixels[0, 0] *= 10**8
    sides = SHAPES.flip(1)[:, None]
    centres = (pixels.clamp(min=0).minimum(sides - 1).double() + 0.5) / sides
    pixels[0, 1] += 2**32  # The extension keeps only the low 32 bits.
    expected, grad, grads = differentiate(
        lambda value, weights: sample(value, SHAPES, centres, weights), value, weights
    )
    extension, arguments = importlib.import_module("GeometricKernelAttention"), (value, SHAPES, STARTS, pixels, weights)
    torch.testing.assert_close(extension.geometric_kernel_attn_cuda_forward(*arguments, STEP), expected)
    torch.testing.assert_close(extension.geometric_kernel_attn_cuda_backward(*arguments, grad, STEP), grads)


def test_geometric_kernel_attention_finds_every_pixel_of_a_wide_map():
    width = 100_003
    value = torch.arange(width).float().view(1, width, 1, 1)
    pixels = torch.stack([torch.arange(width), torch.zeros(width).long()], 1).view(1, width, 1, 1, 1, 2)
    tables, weights = (torch.tensor([[1, width]]), torch.tensor([0])), torch.ones(pixels.shape[:-1])
    assert torch.equal(geometric_kernel_attn_cuda_forward(value, *tables, pixels, weights), value[..., 0])


def test_bad_input():
    value, weights = random(1, PIXELS, 2, 3), random(1, 4, 2, 2, POINTS)
    with pytest.raises(TypeError, match=r"sampling_loc must have dtype torch.int64, got torch.float64"):
        geometric_kernel_attn_cuda_forward(value, SHAPES, STARTS, random(*weights.shape, 2), weights)
    with pytest.raises(ValueError, match=r"sampling_loc_attn must have shape \(B=1, Q, M=2, 3·L·8=48\)"):
        compat.FlashDeformAttnFunction.apply(value, SHAPES, STARTS, random(1, 4, 2, 6 * POINTS), STEP)
