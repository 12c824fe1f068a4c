"""Watch the passes that run inside a block, whether our modules or a patched model ask for them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from triton_deform.checks import describe
from triton_deform.ops.library import backward_op, forward_op, unpack
from triton_deform.ops.plans import with_shapes
from triton_deform.problem import FORWARD, Needs, Pass, Problem, Tensors


class Observed(NamedTuple):
    """One pass of one call."""

    problem: Problem  # It always holds the level shapes, so reading it waits for the GPU if they were there.
    pass_: Pass
    tensors: Tensors  # detached
    grad_out: Tensor | None


def observe(function: Any, arguments: Sequence[Any]) -> Observed | None:
    """Read what the dispatcher is about to run, or return None if it is not one of our operators."""
    if function is not forward_op and function is not backward_op:
        return None
    arguments = [item.detach() if isinstance(item, Tensor) else item for item in arguments]
    pass_, grad_out = FORWARD, None
    if function is backward_op:
        grad_out, needs, *arguments = arguments
        pass_ = Pass(True, Needs._make(needs))
    tensors, options = unpack(arguments)
    return Observed(with_shapes(describe(tensors, options), tensors, options), pass_, tensors, grad_out)


class Recorder(TorchDispatchMode):
    """A context manager that hands each pass to `listener` once it has run.

    It sees the calling thread and the backward passes that this thread starts.
    """

    def __init__(self, listener: Callable[[Observed], None]) -> None:
        super().__init__()
        self.listener = listener

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if (observed := observe(func, args)) is not None:
            self.listener(observed)
        return result
