"""Each pass on the host: its buffers and its launches."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from triton_deform.kernels.backward import Targets, backward_kernel
from triton_deform.kernels.binned import BinnedScatter, can_bin
from triton_deform.kernels.config import Config
from triton_deform.kernels.forward import forward_kernel
from triton_deform.kernels.launch import Launch
from triton_deform.kernels.signature import Signature
from triton_deform.problem import Gradients, Needs, Pass, Tensors, reference_gradient

_OVERFLOW = Config(queries=16, heads=2, warps=8)  # for the cameras that the bins have no room for


def build(signature: Signature, config: Config, pass_: Pass, deterministic: bool = False) -> Callable[..., Any]:
    return Backward(signature, config, pass_.needs, deterministic) if pass_.backward else Forward(signature, config)


class Forward:
    def __init__(self, signature: Signature, config: Config) -> None:
        spec = signature.spec(config)
        self.arguments, self.shape = signature.arguments, signature.problem.output_shape
        self.launch = Launch(forward_kernel, (signature.programs(spec), spec.sweeps), config, spec)

    def __call__(self, tensors: Tensors) -> Tensor:
        out = tensors.value.new_empty(self.shape)
        self.launch(*self.arguments(tensors), out)
        return out


class Backward:
    """With `deterministic`, the value gradient is binned whatever the config says."""

    def __init__(self, signature: Signature, config: Config, needs: Needs, deterministic: bool) -> None:
        problem = self.problem = signature.problem
        self.arguments, self.needs, self.binned = signature.arguments, needs, None
        if needs.value and (deterministic or (config.algorithm == "binned" and can_bin(problem, deterministic))):
            self.binned = BinnedScatter(signature, config, needs, deterministic)
        self.direct = needs.value and self.binned is None

        def launch(config: Config, atomics: bool) -> Launch:
            spec = signature.spec(config, backward=True, atomics=atomics)
            return Launch(backward_kernel, (signature.programs(spec), 1), config, spec)

        self.launch = launch(config, self.direct)
        if self.binned is not None and self.binned.overflows:
            self.launch_overflow = launch(_OVERFLOW, True)

    def __call__(self, tensors: Tensors, grad_out: Tensor, total: Tensor | None = None) -> Gradients:
        """The value gradient is added to zeros, or to `total`, which is dense, aligned and of the compute dtype."""
        value, references, offsets, logits = tensors.differentiable
        needs, real, arguments = self.needs, self.problem.compute_dtype, self.arguments(tensors)
        grad_out = grad_out.to(value.dtype).contiguous()
        if grad_out.data_ptr() & 15:
            grad_out = grad_out.clone()

        # Binning comes first, so that its scratch memory is free again before the other gradients are allocated.
        grad_value = value.new_zeros(value.shape, dtype=real) if needs.value and total is None else total
        if self.binned is not None and grad_value is not None:
            overflow = self.binned(tensors, grad_out, grad_value)
            if overflow is not None:
                self.launch_overflow(*arguments, grad_out, Targets(grad_value, None, None, None), overflow)
            grad_value = grad_value.to(value.dtype)

        if self.problem.traits.locations == "shared":  # The kernel takes the locations as its references.
            grad_locations = self._reference_sums(offsets) if needs.offsets else None
            grad_logits = logits.new_zeros(logits.shape) if needs.logits else None
            self._launch(arguments, grad_out, Targets(grad_value, grad_locations, None, grad_logits))
            if grad_locations is not None:
                grad_locations = grad_locations.sum(3).permute(0, 2, 3, 1, 4).to(offsets.dtype).contiguous()
            grads = None, grad_locations, grad_logits
        else:
            grad_references = self._reference_sums(references) if references is not None and needs.references else None
            grad_offsets = offsets.new_empty(offsets.shape) if needs.offsets else None
            grad_logits = logits.new_empty(logits.shape) if needs.logits else None
            self._launch(arguments, grad_out, Targets(grad_value, grad_references, grad_offsets, grad_logits))
            if references is not None and grad_references is not None:
                grad_references = reference_gradient(references, grad_references.sum(3))
            grads = grad_references, grad_offsets, grad_logits
        return None if grad_value is None else grad_value.to(value.dtype), *grads

    def _reference_sums(self, references: Tensor) -> Tensor:
        problem = self.problem
        shape = (problem.batch, problem.views, problem.queries, problem.heads, problem.reference_count)
        return references.new_zeros((*shape, references.shape[-1]), dtype=problem.compute_dtype)

    def _launch(self, arguments: tuple[Any, ...], grad_out: Tensor, grads: Targets) -> None:
        if self.direct or self.needs.points:
            self.launch(*arguments, grad_out, grads if self.direct else grads._replace(value=None), None)
