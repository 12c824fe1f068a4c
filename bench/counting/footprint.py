"""Launches and memory of the fused operators beside the unfused steps, counted on the stand-in driver."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from triton_deform import accuracy, ms_deform_attn, tuning, workloads
from triton_deform.comparison.formulations import Formulation, seen_queries
from triton_deform.comparison.meters import peak_bytes
from triton_deform.comparison.peers import Levels, Peer
from triton_deform.ops import library
from triton_deform.problem import FUSED, SCA, TRAINING, TSA, Tensors

WORKLOADS = ("detr-encoder", "tsa-base", "sca-base")
HEADERS = ("Workload", "Path", "Forward launches", "Backward launches", "Saved MB", "Peak MB", "Peak / needed")


class _Work(TorchDispatchMode):
    """Counts the PyTorch operations that write memory, those inside our operators included."""

    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "triton_deform":
            with self:
                return (library._forward if op is library.forward_op else library._backward)(*args)
        result = op(*args, **(kwargs or {}))
        if op.is_view and isinstance(result, Tensor):  # `to` and `contiguous` are views only when they can be.
            self.count += result.untyped_storage().data_ptr() != args[0].untyped_storage().data_ptr()
        else:
            self.count += not (op.is_view or "empty" in op.name() or "view" in op.name())
        return result


def _unfused(layer: workloads.Workload) -> accuracy.Operator:
    """The originals' steps around our plain operator, which needs no more memory than a peer's."""

    def kernel(value: Tensor, levels: Levels, locations: Tensor, weights: Tensor) -> Tensor:
        return ms_deform_attn(value, levels.shapes, locations, weights, backend="triton")

    steps = Formulation(Peer("plain", lambda: kernel), kernel, Levels(layer, torch.device("cpu")))
    methods: dict[str, Callable[..., Tensor]] = {FUSED: steps.fused, TSA: steps.temporal, SCA: steps.spatial}
    return lambda t: methods[layer.operator](
        *t.differentiable, *(() if t.visible is None else (t.visible, seen_queries(t.visible)))
    )


def _measure(call: accuracy.Operator, tensors: Tensors, grad_out: Tensor, launches: list[Any]) -> list[float]:
    leaves = [tensor.requires_grad_() for tensor in (tensors.value, tensors.offsets, tensors.logits)]
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    launches.clear()
    with _Work() as work, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        out = call(tensors)
        forward = work.count + len(launches)
        grads = torch.autograd.grad(out, leaves, grad_out)
    backward = work.count + len(launches) - forward
    inputs = {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor is not None}
    needed = sum(tensor.nbytes for tensor in (out, *grads)) + 4 * tensors.value.numel()
    peak = peak_bytes(lambda: accuracy.evaluate(call, tensors, grad_out, TRAINING), "cpu")
    extra = sum(size for pointer, size in saved.items() if pointer not in inputs)
    return [forward, backward, round(extra / 1e6), round(peak / 1e6), peak / needed]


def footprint() -> list[list[Any]]:
    """A training step in bf16. A PyTorch operation counts as one launch, and "saved" leaves out the inputs."""
    from bench.counting import offline

    driver, rows = offline.activate("sm_90"), []
    for name in WORKLOADS:
        layer = workloads.WORKLOADS[name]
        problem = layer.problem(torch.bfloat16)
        tensors, grad_out = workloads.inputs(problem), torch.zeros(problem.output_shape, dtype=torch.bfloat16)
        fused, direct = accuracy.operator(problem, "triton"), tuning.Config(algorithm="direct")
        for path, call, config in [
            ("fused", fused, None),
            ("fused, direct", fused, direct),
            ("unfused", _unfused(layer), direct),
        ]:
            with tuning.override(backward=config):
                rows.append([name, path, *_measure(call, tensors, grad_out, driver.launches)])
    return rows
