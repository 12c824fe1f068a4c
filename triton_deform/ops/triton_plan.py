"""The Triton backend for one signature."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triton_deform.kernels import launch
from triton_deform.kernels.passes import build
from triton_deform.kernels.signature import Signature, must_copy
from triton_deform.problem import FORWARD, Gradients, Needs, Pass, Problem, Tensors
from triton_deform.tuning import candidates, selection
from triton_deform.tuning.trials import Call

_checked_kinds: set[tuple[Any, ...]] = set()  # of calls whose level tables have been read from a GPU, and were right


class TritonPlan:
    def __init__(self, problem: Problem, tensors: Tensors, read_tables: Callable[[Tensors], Problem]) -> None:
        """`read_tables` checks a call's level tables and returns the problem with its shapes. It waits for the GPU."""
        if not launch.runs_on(problem.device):
            raise ValueError(
                f"backend='triton' needs tensors on a GPU, got {problem.device}. To run the kernels on a CPU, "
                "slowly, set TRITON_INTERPRET=1 before Triton is imported."
            )
        self.problem, self.read_tables = problem, read_tables
        self.copies = copies if any(copies := must_copy(problem, tensors)) else ()
        self.signature = Signature(problem, self._dense(tensors))
        self.gpu = problem.device.index if problem.device.type == "cuda" else None
        self.passes: dict[tuple[Pass, bool], tuple[int, Callable[..., Any]]] = {}

    def forward(self, tensors: Tensors) -> Tensor:
        return self._run(FORWARD, tensors)

    def backward(self, tensors: Tensors, grad_out: Tensor, needs: Needs) -> Gradients:
        return self._run(Pass(True, needs), tensors, grad_out)

    def backward_into(self, total: Tensor, tensors: Tensors, grad_out: Tensor, needs: Needs) -> Gradients:
        """Like `backward`. If the kernels can add to `total` in place, it is the value gradient that is returned."""
        is_wide = total.dtype == tensors.value.dtype == self.problem.compute_dtype
        if is_wide and total.is_contiguous() and not total.data_ptr() & 15:
            return self._run(Pass(True, needs), tensors, grad_out, total)
        return self.backward(tensors, grad_out, needs)

    def _dense(self, tensors: Tensors) -> Tensors:
        if not self.copies:
            return tensors
        pairs = zip(tensors, self.copies, strict=True)
        return Tensors._make(tensor.contiguous() if copy and tensor is not None else tensor for tensor, copy in pairs)

    def _run(self, pass_: Pass, tensors: Tensors, *gradients: Tensor) -> Any:
        if self.gpu is not None and self.gpu != torch.cuda.current_device():
            with torch.cuda.device(self.gpu):  # Triton launches on the current device, not the tensors'.
                return self._run(pass_, tensors, *gradients)
        if self.copies:
            tensors = self._dense(tensors)
        deterministic = torch.are_deterministic_algorithms_enabled()
        known = self.passes.get((pass_, deterministic))
        if known is not None and known[0] == selection.generation:
            return known[1](tensors, *gradients)
        return self._prepare(pass_, deterministic, tensors)(tensors, *gradients)

    def _prepare(self, pass_: Pass, deterministic: bool, tensors: Tensors) -> Callable[..., Any]:
        generation, checked = selection.generation, self._check_tables(tensors)
        config, lasting = selection.choose(
            self.problem, pass_, deterministic, lambda: Call.of(self.read_tables(tensors), self.signature, tensors)
        )
        run = build(self.signature, config, pass_, deterministic)
        if lasting and checked:
            self.passes[pass_, deterministic] = generation, run
        return run

    def _check_tables(self, tensors: Tensors) -> bool:
        """Check tables on a GPU at the first call of each kind. Returns False if graph capture put that off."""
        on_gpu = (self.problem.shapes is None, self.signature.device_starts)
        kind = (self.problem.device, candidates.key(self.problem, FORWARD), *on_gpu)
        if any(on_gpu) and kind not in _checked_kinds:
            if selection.is_capturing():
                return False
            self.read_tables(tensors)
            _checked_kinds.add(kind)
        return True
