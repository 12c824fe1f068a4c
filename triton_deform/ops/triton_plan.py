"""The Triton backend for one signature."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triton_deform.kernels import launch
from triton_deform.kernels.passes import build
from triton_deform.kernels.signature import Signature, must_copy
from triton_deform.problem import FORWARD, Gradients, Needs, Pass, Problem, Tensors
from triton_deform.tuning import selection


class TritonPlan:
    def __init__(self, problem: Problem, tensors: Tensors) -> None:
        if not launch.runs_on(problem.device):
            raise ValueError(
                f"backend='triton' needs tensors on a GPU, got {problem.device}. To run the kernels on a CPU, "
                "slowly, set TRITON_INTERPRET=1 before Triton is imported."
            )
        self.problem = problem
        self.copies = must_copy(tensors) if any(must_copy(tensors)) else ()
        self.signature = Signature(problem, self._dense(tensors))
        self.gpu = problem.device.index if problem.device.type == "cuda" else None
        self.passes: dict[tuple[Pass, bool], tuple[int, Callable[..., Any]]] = {}

    def forward(self, tensors: Tensors) -> Tensor:
        return self._run(FORWARD, tensors)

    def backward(self, tensors: Tensors, grad_out: Tensor, needs: Needs) -> Gradients:
        return self._run(Pass(True, needs), tensors, grad_out)

    def _dense(self, tensors: Tensors) -> Tensors:
        pairs = zip(tensors, self.copies, strict=False)
        return (
            Tensors._make(t.contiguous() if copy and t is not None else t for t, copy in pairs)
            if self.copies
            else tensors
        )

    def _run(self, pass_: Pass, tensors: Tensors, *grad_out: Tensor) -> Any:
        if self.gpu is not None and self.gpu != torch.cuda.current_device():
            with torch.cuda.device(self.gpu):  # Triton launches on the current device, not the tensors'.
                return self._run(pass_, tensors, *grad_out)
        deterministic = torch.are_deterministic_algorithms_enabled()
        known = self.passes.get((pass_, deterministic))
        if known is not None and known[0] == selection.generation:
            run = known[1]
        else:
            generation = selection.generation
            config, lasting = selection.choose(self.problem, tensors, pass_, deterministic)
            run = build(self.signature, config, pass_, deterministic)
            if lasting:
                self.passes[pass_, deterministic] = generation, run
        return run(self._dense(tensors) if self.copies else tensors, *grad_out)
