"""Choice of backend. A plan is made once for each signature, so a warm call is neither checked nor planned again."""

import functools
import warnings
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, Protocol

import torch
from torch import Tensor

from triton_deform.checks import check_levels, check_limits, describe, read_shapes
from triton_deform.cpu.plan import TorchPlan
from triton_deform.cpu.shared import SharedLocationsPlan
from triton_deform.problem import Gradients, Needs, Options, Problem, Tensors

MAX_PLANS = 1024  # Multi-scale training meets new sizes for ever.
OLDEST_GPU = (7, 0)  # The kernels' relaxed atomics need this compute capability.


class Plan(Protocol):
    def forward(self, tensors: Tensors) -> Tensor: ...

    def backward(self, tensors: Tensors, grad_out: Tensor, needs: Needs) -> Gradients: ...


class EmptyPlan:
    """For a call with no output element."""

    def __init__(self, problem: Problem) -> None:
        self.shape = problem.output_shape

    def forward(self, tensors: Tensors) -> Tensor:
        return tensors.value.new_empty(self.shape)

    def backward(self, tensors: Tensors, grad_out: Tensor, needs: Needs) -> Gradients:
        inputs = zip(tensors.differentiable, needs, strict=True)
        return tuple(tensor.new_zeros(tensor.shape) if need and tensor is not None else None for tensor, need in inputs)


_plans: dict[Any, Plan] = {}


def plan_for(tensors: Tensors, options: Options) -> Plan:
    """The plan for real tensors. Its key holds everything that the checks read or that a kernel is specialised on."""
    shapes, starts = tensors.shapes, tensors.starts
    try:
        key = (
            options,
            *[None if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15) for t in tensors],
            shapes is not None and shapes.is_cpu and tuple(map(tuple, shapes.tolist())),
            starts is not None and starts.is_cpu and tuple(starts.tolist()),
        )
        plan = _plans.get(key)
    except (AttributeError, RuntimeError, TypeError):
        describe(tensors, options)  # It names the argument at fault.
        raise
    if plan is None:
        plan = _make_plan(tensors, options)
        if len(_plans) >= MAX_PLANS:
            _plans.clear()
        _plans[key] = plan
    return plan


def with_shapes(problem: Problem, tensors: Tensors, options: Options, wait: bool = True) -> Problem:
    """Read and check the level tables. Without `wait`, those on a GPU are left to the kernel."""
    if not wait and tensors.shapes is not None and not tensors.shapes.is_cpu:
        return problem
    shapes, starts = read_shapes(tensors, options), tensors.starts
    check_levels(shapes, starts.tolist() if starts is not None and (wait or starts.is_cpu) else None, problem.pixels)
    return replace(problem, shapes=shapes)


class _RereadingPlan:
    """The PyTorch backend with level tables on a GPU, whose numbers no signature can hold."""

    def __init__(self, problem: Problem, options: Options) -> None:
        self.problem, self.options = problem, options

    def forward(self, tensors: Tensors) -> Tensor:
        return _torch_plan(with_shapes(self.problem, tensors, self.options)).forward(tensors)

    def backward(self, tensors: Tensors, grad_out: Tensor, needs: Needs) -> Gradients:
        return _torch_plan(with_shapes(self.problem, tensors, self.options)).backward(tensors, grad_out, needs)


def _make_plan(tensors: Tensors, options: Options) -> Plan:
    problem = describe(tensors, options)
    check_limits(problem)
    problem = with_shapes(problem, tensors, options, wait=False)
    if 0 in problem.output_shape:
        return EmptyPlan(problem)
    if uses_triton(problem.device, options.backend):
        if find_spec("triton") is None:
            raise RuntimeError("backend='triton' needs Triton, which is not installed. Install a GPU build of torch.")
        from triton_deform.ops.triton_plan import TritonPlan

        return TritonPlan(problem, tensors, lambda tensors: with_shapes(problem, tensors, options))
    if any(table is not None and not table.is_cpu for table in tensors.level_tables):
        return _RereadingPlan(problem, options)
    return _torch_plan(problem)


def _torch_plan(problem: Problem) -> Plan:
    return SharedLocationsPlan(problem) if problem.traits.locations == "shared" else TorchPlan(problem)


def uses_triton(device: torch.device, backend: str) -> bool:
    if backend != "auto" or device.type != "cuda":
        return backend == "triton"
    if find_spec("triton") is None:
        return _warn_of_fallback("Triton is not installed")
    if torch.cuda.get_device_capability(device) < OLDEST_GPU:
        return _warn_of_fallback("The kernels need a GPU of compute capability {}.{} or later".format(*OLDEST_GPU))
    return True


@functools.cache
def _warn_of_fallback(cause: str) -> bool:
    """Warns once for each cause, and returns False."""
    warnings.warn(f"{cause}, so triton_deform uses its slower PyTorch backend.", stacklevel=2)
    return False
