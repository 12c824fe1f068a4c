"""Run a host's code and ours on the same trial call, and compare their outputs and gradients."""

import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from triton_deform.integrations.kinds import Call, Unsupported

TOLERANCE = 1e-5  # relative; it admits a host that samples in fp32
Result = TypeVar("Result")


class Differs(Unsupported):
    """Both ran, with different results."""


def isolated(task: Callable[[], Result]) -> Result:
    """Run a task on seeded random numbers, and keep the caller's random state.

    A thread of its own frees it from the caller's autocast, gradient mode, default device, tracer and checkpointing.
    """

    def seeded() -> Result:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(0)
            return task()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(seeded).result()


def results(function: Callable[..., Any], call: Call, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The outputs of `function(**call)`, and the gradient of every input and parameter. Empty if it returns None."""
    sources: dict[str, Tensor] = {}

    def tracked(name: str, item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(tracked(f"{name}[{index}]", part) for index, part in enumerate(item))
        if isinstance(item, Tensor) and item.is_floating_point():
            item = sources[name] = item.clone().requires_grad_()
        return item

    returned = function(**{name: tracked(name, item) for name, item in call.items()})
    if returned is None:
        return {}
    sources |= parameters
    outputs = returned if isinstance(returned, tuple) else (returned,)
    losses = [(output.flatten() * torch.arange(output.numel()).cos()).sum() for output in outputs]
    grads = torch.autograd.grad(losses, list(sources.values()), materialize_grads=True)
    labels = [f"output {index}" for index in range(len(outputs))] if returned is outputs else ["output"]
    labels += [f"gradient of {name}" for name in sources]
    return dict(zip(labels, (*outputs, *grads), strict=True))


def compare(name: str, actual: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    if actual.keys() != expected.keys():
        raise Differs(f"{name}() returns other things than the original")
    for label, want in expected.items():
        got = actual[label]
        if got.shape != want.shape or not (got - want).norm() <= TOLERANCE * want.norm():
            raise Differs(f"{name}() computes something else: its {label} differs on a trial call")


def failure(name: str, error: Exception) -> Unsupported:
    """What an error in a trial call, which may be of any type, means for the layer."""
    if isinstance(error, Unsupported):
        return error
    reason = Unsupported(f"{name}() raised {type(error).__name__} on a trial call: {error}".partition("\n")[0])
    reason.__cause__ = error
    return reason


def most_telling(reasons: list[Unsupported]) -> Unsupported:
    """Of the reasons why several guesses failed, that of the guess which got furthest."""
    return min(reasons, key=lambda reason: (reason.__cause__ is not None, isinstance(reason, Differs)))
