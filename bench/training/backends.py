"""The backends that a model can train on: the package's own, and the operators' definition on `grid_sample`."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from triton_deform import accuracy, reference
from triton_deform.functional import Backend
from triton_deform.recording import Observed, observe


class ThroughReference(TorchDispatchMode):
    """Answers both passes of every operator with `triton_deform.reference`, and lets all other operations pass."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (observed := observe(func, args)) is None:
            return func(*args, **kwargs or {})
        if not observed.pass_.backward:
            return reference.attend(observed.problem, observed.tensors)
        with ThreadPoolExecutor(1) as thread:  # Autograd is off inside a mode, and a new thread is outside it.
            return thread.submit(_gradients, observed).result()


def _gradients(observed: Observed) -> tuple[Tensor, ...]:
    problem, (_, needs), tensors, grad_out = observed
    assert grad_out is not None
    with torch.autograd.set_multithreading_enabled(False):  # Autograd's thread for a GPU is waiting for this result.
        results = accuracy.evaluate(partial(reference.attend, problem), tensors, grad_out, needs)
    return tuple(results.get(f"grad_{name}", grad_out.new_empty(0)) for name in needs._fields)


@contextlib.contextmanager
def backend_named(name: Any) -> Iterator[Backend]:
    """Yields the `backend=` for a model. Under "reference", every operator in the block runs as its definition."""
    with ThroughReference() if name == "reference" else contextlib.nullcontext():
        yield "torch" if name == "reference" else name
