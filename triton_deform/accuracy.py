"""The numerical contract as code: error against fp64, beside the error of plain PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from triton_deform import functional, reference, workloads
from triton_deform.problem import EVERY_GRADIENT, Needs, Problem, Tensors

Operator = Callable[[Tensors], Tensor]


class Error(NamedTuple):
    """The largest error, over the largest exact value."""

    found: float
    limit: float

    @property
    def ok(self) -> bool:
        return self.found <= self.limit


def operator(problem: Problem, backend: str = "auto") -> Operator:
    def call(tensors: Tensors) -> Tensor:
        arguments, options = workloads.arguments(problem, tensors)
        out = getattr(functional, problem.operator)(*arguments, **options, backend=backend)
        return out if problem.window is None else out.flatten(1, 2)

    return call


def evaluate(call: Operator, tensors: Tensors, grad_out: Tensor, needs: Needs = EVERY_GRADIENT) -> dict[str, Tensor]:
    """The output and the gradients that `needs` asks for, by name."""
    leaves = {
        name: tensor.detach().requires_grad_()
        for name, tensor, need in zip(Tensors._fields, tensors, needs, strict=False)
        if need and tensor is not None
    }
    out = call(tensors._replace(**leaves))
    grads = (
        torch.autograd.grad(out, list(leaves.values()), grad_out.to(out.dtype), materialize_grads=True)
        if leaves
        else ()
    )
    return {"output": out.detach()} | {f"grad_{name}": grad for name, grad in zip(leaves, grads, strict=True)}


def smooth_grad_out(problem: Problem, tensors: Tensors) -> Tensor:
    """A seeded `grad_output` that is zero for each query and head with a sample on the edge of a cell.

    The location gradient jumps there, so rounding alone would decide it.
    """
    assert problem.shapes is not None
    generator = torch.Generator(problem.device).manual_seed(2)
    shape = (problem.batch, problem.queries, problem.heads, problem.channels)
    grad = tensors.value.new_empty(shape).normal_(generator=generator)
    sides = [shape[::-1] for shape, count in zip(problem.shapes, problem.points, strict=True) for _ in range(count)]
    canonical = problem.canonical(tensors)
    for view in range(problem.views):
        locations = reference.view_samples(problem, canonical, view, torch.float64)[0].detach()
        pixels = locations * locations.new_tensor(sides) - 0.5
        on_edge = ((pixels - pixels.round()).abs() < 1e-3) & (locations.abs() < 2)
        grad[on_edge.flatten(3).any(3)] = 0
    return grad.flatten(2)


def errors(problem: Problem, tensors: Tensors, grad_out: Tensor, results: dict[str, Tensor]) -> dict[str, Error]:
    """The limit is twice the error of PyTorch computing in fp32, plus a floor. That is strict for half precision."""
    wide = tensors._replace(
        **{name: t.double() for name, t in zip(Tensors._fields, tensors.differentiable, strict=False) if t is not None}
    )
    with _any_algorithms():
        exact = _by_sample(problem, wide, grad_out, torch.float64)
        plain = _by_sample(problem, tensors, grad_out, problem.compute_dtype)
    floor = 1e-12 if problem.compute_dtype == torch.float64 else 1e-6
    return {
        name: Error(
            _error(result, exact[name]),
            2 * _error(plain[name], exact[name]) + floor + torch.finfo(result.dtype).eps / 2,
        )
        for name, result in results.items()
    }


@contextmanager
def _any_algorithms() -> Iterator[None]:
    """On a GPU, `grid_sample` refuses its backward pass in deterministic mode."""
    enabled, warns = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(False)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warns)


def _by_sample(problem: Problem, tensors: Tensors, grad_out: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """The reference, in up to four parts of the batch, because it holds every sampled row in memory."""
    shared = tensors.references is not None and len(tensors.references) < problem.batch
    step, parts = problem.batch if shared else -(-problem.batch // 4), []
    for first in range(0, problem.batch, step):
        part = Tensors._make([None if t is None else t[first : first + step] for t in tensors.batched] + [None, None])
        smaller = replace(problem, batch=len(part.value))
        parts.append(evaluate(lambda t, p=smaller: reference.attend(p, t, dtype), part, grad_out[first : first + step]))  # type: ignore[misc]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _error(result: Tensor, exact: Tensor) -> float:
    """Where the exact value is not finite, neither may the result be, and the reverse."""
    finite = exact.isfinite()
    if result.shape != exact.shape or not torch.equal(result.isfinite(), finite):
        return float("inf")
    exact = exact.where(finite, 0)
    return float((result.where(finite, 0) - exact).abs().max() / exact.abs().max().clamp(min=1e-30))
