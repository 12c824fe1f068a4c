"""Gradients, and the route that a call takes: straight to its plan, through autograd, or to a tracer."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from triton_deform.checks import describe
from triton_deform.ops.library import LIBRARY, backward_op, forward_op, unpack
from triton_deform.ops.plans import plan_for
from triton_deform.ops.tracing import trace
from triton_deform.problem import Gradients, Needs, Options, Tensors

_ORDINARY = (Tensor, torch.nn.Parameter)
_has_storage = torch._C._has_storage
_NO_FORWARD_AD = "triton_deform has no forward-mode derivative. Use reverse mode: backward, torch.func.grad or jacrev."


@dataclass(slots=True)
class _Held:
    """Options as one argument, which `torch.func` would take apart if it were a tuple."""

    options: Options


def attend(tensors: Tensors, options: Options) -> Tensor:
    if forward_ad._current_level >= 0 and any(_has_tangent(tensor) for tensor in tensors.differentiable):
        raise NotImplementedError(_NO_FORWARD_AD)
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return trace(tensors, options)
    if torch._C._are_functorch_transforms_active() or (
        torch.is_grad_enabled() and any(getattr(tensor, "requires_grad", False) for tensor in tensors.differentiable)
    ):
        return DeformableAttention.apply(*tensors, _Held(options))
    return _forward(tensors, options)


def _has_tangent(tensor: Tensor | None) -> bool:
    if not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active():
        return False  # The transform will call `jvp`.
    return isinstance(tensor, Tensor) and forward_ad.unpack_dual(tensor).tangent is not None


def _unobserved(tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether nothing is waiting to see the operator. The dispatcher would then only cost host time."""
    for tensor in tensors:
        # Wrappers that outlive a transform, and batched gradients, are plain tensors without storage.
        if tensor is not None and (type(tensor) not in _ORDINARY or not _has_storage(tensor) or tensor.is_neg()):
            return False
    return not (
        tensors[0] is None
        or tensors[0].is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
    )


def _forward(tensors: Tensors, options: Options) -> Tensor:
    if _unobserved(tensors):
        return plan_for(tensors, options).forward(tensors)
    describe(tensors, options)  # Its messages are clearer than the dispatcher's.
    return forward_op(*tensors, *options)


def _backward(tensors: Tensors, options: Options, grad_out: Tensor, needs: Needs) -> Gradients:
    if _unobserved((*tensors, grad_out)):
        return plan_for(tensors, options).backward(tensors, grad_out, needs)
    grads = backward_op(grad_out, needs, *tensors, *options)
    return tuple(grad if need else None for grad, need in zip(grads, needs, strict=True))


class DeformableAttention(torch.autograd.Function):
    """All four operators. It takes the fields of `Tensors`, then the options, and saves only its inputs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        return _forward(Tensors._make(inputs[:7]), inputs[7].options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:7])
        ctx.held = inputs[7]
        if forward_ad._current_level >= 0:
            ctx.save_for_forward(*inputs[:7])  # Without it, vmap fails before `jvp` can say why.

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Gradients:
        needs, saved = Needs._make(ctx.needs_input_grad[:4]), ctx.saved_tensors
        if forward_ad._current_level >= 0 and _has_tangent(grad_out):
            raise NotImplementedError(_NO_FORWARD_AD)
        # A Function would record no graph for a batched gradient. The operator has its own refusal.
        if torch.is_grad_enabled() and not torch._C._functorch.is_legacy_batchedtensor(grad_out):
            grads = DeformableAttentionBackward.apply(*saved, ctx.held, grad_out, needs)
        else:
            grads = _backward(Tensors._make(saved), ctx.held.options, grad_out, needs)
        return grads + (None,) * (len(ctx.needs_input_grad) - 4)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise NotImplementedError(_NO_FORWARD_AD)


class DeformableAttentionBackward(torch.autograd.Function):
    """The backward pass as a graph node, so that differentiating it is an error instead of a silent zero."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Gradients:
        return _backward(Tensors._make(inputs[:7]), inputs[7].options, *inputs[8:])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        raise NotImplementedError("triton_deform has no second derivative: its gradients cannot be differentiated.")

    jvp = backward


def _setup_operator(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensors, options = unpack(inputs)
    DeformableAttention.setup_context(ctx, (*tensors, _Held(options)), output)


def _without_tangents(kernel: Any, keys: Any, *arguments: Any) -> Any:
    """The operator's autograd kernel would drop a tangent silently, for example in an exported program."""
    inputs = arguments[:4] if forward_ad._current_level >= 0 else ()
    if any(tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in inputs):
        raise NotImplementedError(_NO_FORWARD_AD)
    return kernel.call_boxed(keys, *arguments)


# `apply` inspects the signature on every call. A stored one halves its host time.
DeformableAttention.forward.__signature__ = inspect.signature(DeformableAttention.forward)  # type: ignore[attr-defined]
torch.library.register_autograd(forward_op, DeformableAttention.backward, setup_context=_setup_operator)
torch.library.register_autograd(backward_op, DeformableAttentionBackward.backward)
for _key in ("AutogradCPU", "AutogradCUDA", "AutogradMPS", "AutogradXPU"):
    _guarded = functools.partial(_without_tangents, torch.library.get_kernel(forward_op, _key))
    LIBRARY.impl("attend", _guarded, _key, with_keyset=True)
