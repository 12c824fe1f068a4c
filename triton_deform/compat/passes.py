"""Hosts wrap an extension in their own autograd Function, so a stand-in runs each pass by itself."""

from itertools import compress

import torch
from torch import Tensor

from triton_deform.checks import describe, expect
from triton_deform.functional import Backend
from triton_deform.ops.autograd import backward_pass
from triton_deform.ops.library import backward_op
from triton_deform.problem import TRAINING, Needs, Options, Tensors

backend: Backend = "auto"  # `enable` sets it for the stand-ins whose layers it has no other way to reach.


@torch.no_grad()
def gradients(
    tensors: Tensors, options: Options, grad_output: Tensor, needs: Needs = TRAINING, total: Tensor | None = None
) -> list[Tensor]:
    """The gradients that `needs` asks for, without repeating the forward pass.

    With `total`, which has the value's shape, the value gradient is added to that, and `total` takes its place.
    """
    value, _, offsets, logits = tensors.differentiable
    try:
        axes = [("B", offsets.shape[0]), ("Q", logits.shape[1]), ("M·D", value.shape[-2] * value.shape[-1])]
        expect("grad_output", grad_output, axes, (value.dtype,), value.device)
    except (AttributeError, IndexError, TypeError, ValueError):
        describe(tensors, options)  # It names another argument, if one is at fault.
        raise
    if torch.compiler.is_compiling():
        grads = list(compress(backward_op(grad_output, list(needs), *tensors, *options), needs))
    else:
        grads = [grad for grad in backward_pass(tensors, options, grad_output, needs, total) if grad is not None]
    if total is not None and grads[0] is not total:
        grads[0] = total.add_(grads[0])
    return grads


def is_recorded(tensor: Tensor) -> bool:
    """Whether work on this tensor goes into a compiler's graph or a CUDA graph, instead of running now."""
    return torch.compiler.is_compiling() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
