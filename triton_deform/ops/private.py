"""Every private torch API that the package relies on. None has a public equivalent, and each has a test."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., object])

has_storage = torch._C._has_storage
transforms_active = torch._C._are_functorch_transforms_active  # inside `torch.vmap`, `torch.func.grad` and the like
count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor  # as `is_grads_batched=True` makes them
below_autograd = torch._C._AutoDispatchBelowAutograd  # a context in which operators skip their autograd kernels
assume = torch._check  # tells a tracer a fact about a number that is known only when the graph runs
CompilerMode = FunctionalTensorMode  # Every operator passes through it on its way into a compiler's graph.


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def constant_result(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without its import of Dynamo and Triton."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
