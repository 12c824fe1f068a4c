"""Gradients, and the route that a call takes: straight to its plan, through autograd, or to a tracer."""

import inspect
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from triton_deform.checks import describe
from triton_deform.ops.library import backward_op, forward_op, unpack
from triton_deform.ops.plans import plan_for
from triton_deform.ops.tracing import trace
from triton_deform.problem import Gradients, Needs, Options, Tensors

_ORDINARY = frozenset({Tensor, torch.nn.Parameter, type(None)})
_NO_FORWARD_AD = "triton_deform has no forward-mode derivative. Use reverse mode: backward, torch.func.grad or jacrev."


@dataclass(slots=True)
class _Held:
    """Options as one argument, which `torch.func` would take apart if it were a tuple."""

    options: Options


def attend(tensors: Tensors, options: Options) -> Tensor:
    if forward_ad._current_level >= 0 and any(_has_tangent(tensor) for tensor in tensors[:4]):
        raise NotImplementedError(_NO_FORWARD_AD)
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return trace(tensors, options)
    if torch._C._are_functorch_transforms_active() or (
        torch.is_grad_enabled() and any(getattr(tensor, "requires_grad", False) for tensor in tensors[:4])
    ):
        return DeformableAttention.apply(*tensors, _Held(options))
    return _forward(tensors, options)


def _has_tangent(tensor: Tensor | None) -> bool:
    if not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active():
        return False  # The transform will call `jvp`.
    return isinstance(tensor, Tensor) and forward_ad.unpack_dual(tensor).tangent is not None


def _unobserved(tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether nothing is waiting to see the operator. The dispatcher would then only cost host time."""
    return (
        _ORDINARY.issuperset(map(type, tensors))
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and tensors[0] is not None
        and not tensors[0].is_meta
    )


def _forward(tensors: Tensors, options: Options) -> Tensor:
    if _unobserved(tensors):
        return plan_for(tensors, options).forward(tensors)
    describe(tensors, options)  # Its messages are clearer than the dispatcher's.
    return forward_op(*tensors, *options)


def _backward(tensors: Tensors, options: Options, grad_out: Tensor, needs: Needs) -> Gradients:
    if _unobserved((*tensors, grad_out)) and not torch._C._functorch.is_legacy_batchedtensor(grad_out):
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
        needs, saved = tuple(ctx.needs_input_grad[:4]), ctx.saved_tensors
        if forward_ad._current_level >= 0 and _has_tangent(grad_out):
            raise NotImplementedError(_NO_FORWARD_AD)
        if torch.is_grad_enabled():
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


# `apply` inspects the signature on every call. A stored one halves its host time.
DeformableAttention.forward.__signature__ = inspect.signature(DeformableAttention.forward)  # type: ignore[attr-defined]
torch.library.register_autograd(forward_op, DeformableAttention.backward, setup_context=_setup_operator)
torch.library.register_autograd(backward_op, DeformableAttentionBackward.backward)
