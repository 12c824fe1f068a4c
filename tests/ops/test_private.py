"""Each private torch API still does what the operators need of it."""

import os

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from triton_deform.ops import private

X = torch.ones(2, 3)


def under_vmap(probe):
    found = []
    torch.vmap(lambda row: found.append(probe(row)) or row)(X)
    return found[0]


def test_has_storage():
    assert private.has_storage(X) and not under_vmap(private.has_storage)


def test_transforms_active():
    assert under_vmap(lambda _: private.transforms_active()) and not private.transforms_active()


def test_count_dispatch_modes():
    with FlopCounterMode(display=False):
        assert private.count_dispatch_modes() == 1
    assert private.count_dispatch_modes() == 0


@pytest.mark.parametrize("batched", [False, True])
def test_is_batched_gradient(batched):
    leaf, found = X.clone().requires_grad_(), []
    output = leaf * 2
    output.register_hook(lambda grad: found.append(private.is_batched_gradient(grad)))
    torch.autograd.grad(output, leaf, X[None] if batched else X, is_grads_batched=batched)
    assert found == [batched]


def test_below_autograd():
    leaf = X.clone().requires_grad_()
    with private.below_autograd():
        assert torch.is_grad_enabled() and not (leaf * 2).requires_grad
    assert (leaf * 2).requires_grad


def test_assume():
    class Model(torch.nn.Module):
        def forward(self, count):
            number = count.item()
            private.assume(number >= 1)
            return count + 1 if number > 0 else count

    assert torch.export.export(Model(), (torch.tensor(3),)).module()(torch.tensor(5)) == 6


def test_compiler_mode():
    modes = []

    def rule(mode, operator, types, args, kwargs):
        modes.append(type(mode))
        return mode.__torch_dispatch__(torch.ops.aten.neg.default, types, args, kwargs)

    @torch.library.custom_op("triton_deform_tests::copy", mutates_args=())
    def copy(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    copy.register_fake(torch.empty_like)
    copy.register_torch_dispatch(private.CompilerMode, rule)
    assert torch.equal(copy(X), X) and not modes
    assert torch.equal(torch.compile(lambda x: copy(x), backend="aot_eager", fullgraph=True)(X), -X)
    assert set(modes) == {private.CompilerMode}


def test_in_forward_ad():
    with forward_ad.dual_level():
        assert private.in_forward_ad()
    assert not private.in_forward_ad()


def test_constant_result():
    @private.constant_result
    def untraceable():
        return len(os.getcwd()) * 0 + 2

    assert torch.compile(lambda x: x * untraceable(), backend="eager", fullgraph=True)(torch.ones(1)).item() == 2
