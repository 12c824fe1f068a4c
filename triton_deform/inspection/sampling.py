"""Where a model samples. It watches the operator, so it serves our modules and patched models alike."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from triton_deform.geometry import in_image
from triton_deform.problem import Problem, Tensors
from triton_deform.recording import Observed, Recorder
from triton_deform.reference import view_samples


class Points(NamedTuple):
    """One query's samples in one view. Coordinates are (x, y), from 0 to 1 across the maps, padding included."""

    references: Tensor  # (levels or anchors, 2 or 4). Empty if the layer has none to show.
    locations: Tensor  # (M, K, 2)
    weights: Tensor  # (M, K)
    levels: Tensor  # (K,)


@dataclass(frozen=True)
class Call:
    """One call of an operator."""

    module: str  # the name of the innermost module that was running
    problem: Problem
    tensors: Tensors
    given_references: Tensor | None  # The plain operator has none, so these are the layer's `reference_points`.

    def views(self, query: int, sample: int = 0) -> list[int]:
        """The frames, or the cameras that see the query or one of its points."""
        _check_index("query", query, self.problem.queries)
        _check_index("sample", sample, self.problem.batch)
        visible = self.tensors.visible
        if self.problem.traits.locations == "shared":
            visible = in_image(self.tensors.offsets).any(2).transpose(1, 2)
        return [view for view in range(self.problem.views) if visible is None or visible[sample, view, query]]

    def points(self, query: int, sample: int = 0, view: int = 0) -> Points:
        problem, tensors = self.problem, self.problem.canonical(self.tensors)
        if view not in (views := self.views(query, sample)):
            raise ValueError(f"view must be one that sees query {query}, which are {views}, got {view}")
        own = Tensors._make([None if t is None else t[sample : sample + 1] for t in tensors.batched] + [None, None])
        locations, weights = (tensor[0, query].cpu() for tensor in view_samples(problem, own, view, torch.float32))
        references = torch.empty(0, 2)
        if tensors.references is not None:
            references = tensors.references[sample, view, query].cpu().float()
        elif self.given_references is not None:
            references = self.given_references[sample, query].cpu().float()
        levels = torch.repeat_interleave(torch.tensor(problem.points))
        if problem.discrete:
            sizes = torch.tensor(problem.shapes).flip(1)[levels]
            locations = ((locations * sizes + 0.5).floor().clamp(min=0).minimum(sizes - 1) + 0.5) / sizes
        return Points(references, locations, weights, levels)


def _check_index(name: str, index: int, size: int) -> None:
    if not 0 <= index < size:
        raise ValueError(f"{name} must be from 0 to {size - 1}, got {index}")


class _Log:
    """Each forward call, with the module that made it."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.running: list[tuple[str, Any]] = [("", None)]  # Each module's name and `reference_points` argument.

    def enter(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
        self.running.append((name, given.get("reference_points", self.running[-1][1])))

    def leave(self, *_: Any) -> None:
        self.running.pop()

    def note(self, observed: Observed) -> None:
        if observed.pass_.backward:
            return
        tensors, (name, given) = observed.tensors, self.running[-1]
        fits = isinstance(given, Tensor) and given.dim() == 4 and given.shape[:2] == tensors.offsets.shape[:2]
        self.calls.append(Call(name, observed.problem, tensors, given.detach() if fits else None))


@contextmanager
def record_sampling(model: nn.Module) -> Iterator[list[Call]]:
    """Yields a list that gains each operator call made inside the block, in order. Run the model uncompiled."""
    log = _Log()
    # A hook on a part of a patched layer would take that layer down to its sampler.
    parts = {part for layer in model.modules() if hasattr(layer, "_triton_deform") for part in layer.children()}
    with Recorder(log.note), ExitStack() as hooks:
        for name, module in model.named_modules():
            if module in parts:
                continue
            hooks.enter_context(module.register_forward_pre_hook(partial(log.enter, name), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(log.leave, always_call=True))
        yield log.calls
