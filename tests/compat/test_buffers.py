"""Gradients that go into the caller's buffers."""

import numpy as np
import pytest
import torch

from triton_deform.compat.buffers import fill


def test_a_buffer_with_memory_of_its_own_gets_no_copy():
    buffer, grad = torch.zeros(2, 3), torch.rand(2, 3)
    fill([grad], buffer=buffer)
    assert buffer.data_ptr() == grad.data_ptr() and torch.equal(buffer, grad)


@pytest.mark.parametrize("alias", [lambda t: t.view(2, 3), lambda t: t.data, torch.Tensor.detach, torch.Tensor.numpy])
def test_every_alias_of_a_buffer_sees_the_gradient(alias):
    grad = torch.rand(2, 3)
    for given, read in ((0, 1), (1, 0)):
        pair = [first := torch.zeros(2, 3), alias(first)]
        fill([grad], buffer=torch.as_tensor(pair[given]))
        assert np.array_equal(pair[read], grad)


def test_a_buffer_keeps_its_place_layout_and_dtype():
    whole, transposed, wide = torch.zeros(3, 2, 3), torch.zeros(3, 2).t().clone(), torch.zeros(2, 3).double()
    grad = torch.rand(2, 3)
    fill([grad] * 3, part=whole[1], transposed=transposed, wide=wide)
    assert torch.equal(whole[1], grad) and not whole[::2].any()
    assert torch.equal(transposed, grad) and transposed.stride() == (1, 2)
    assert torch.equal(wide, grad.double()) and wide.dtype == torch.float64
