"""What the tests of the stand-ins share."""

import torch

from tests.helpers import DEVICE
from tests.integrations import hosts
from triton_deform.recording import Recorder

SHAPES, STARTS = (table.to(DEVICE) for table in hosts.TABLES.values())
PIXELS = 18


def random(*shape):
    return torch.rand(shape, dtype=torch.float64, device=DEVICE)


def differentiate(function, *inputs):
    """The output, a gradient for it that depends only on its shape, and the inputs' gradients."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    grad = torch.arange(output.numel()).to(output).cos().view(output.shape)
    return output.detach(), grad, list(torch.autograd.grad(output, leaves, grad))


def observed(function):
    """Call a function. Returns its result and the passes that it ran."""
    passes = []
    with Recorder(passes.append):
        return function(), passes


def memory(*tensors):
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}
