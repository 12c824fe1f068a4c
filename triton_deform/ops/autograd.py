"""Gradients, and the route that a call takes: straight to its plan, through autograd, or to a tracer."""

import inspect
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.jit import is_tracing

from triton_deform.checks import describe
from triton_deform.ops.library import LIBRARY, backward_op, forward_op, unpack
from triton_deform.ops.plans import plan_for
from triton_deform.ops.private import (
    below_autograd,
    count_dispatch_modes,
    has_storage,
    in_forward_ad,
    is_batched_gradient,
    transforms_active,
)
from triton_deform.ops.tracing import trace
from triton_deform.problem import Gradients, Needs, Options, Tensors

_ORDINARY = (Tensor, torch.nn.Parameter)
_NO_FORWARD_AD = "triton_deform has no forward-mode derivative. Use reverse mode: backward, torch.func.grad or jacrev."


@dataclass(slots=True)
class _Held:
    """Options as one argument, which `torch.func` would take apart if it were a tuple."""

    options: Options


def attend(tensors: Tensors, options: Options) -> Tensor:
    if in_forward_ad() and any(_has_tangent(tensor) for tensor in tensors.differentiable):
        raise NotImplementedError(_NO_FORWARD_AD)
    if is_compiling() or is_tracing():
        return trace(tensors, options)
    if transforms_active() or (is_grad_enabled() and _any_requires_grad(tensors)):
        return DeformableAttention.apply(*tensors, _Held(options))
    return _forward(tensors, options)


def _any_requires_grad(tensors: Tensors) -> bool:
    for tensor in tensors.differentiable:  # noqa: SIM110  A generator would cost every call more host time.
        if getattr(tensor, "requires_grad", False):
            return True
    return False


def _has_tangent(tensor: Tensor | None) -> bool:
    if not is_compiling() and transforms_active():
        return False  # The transform will call `jvp`.
    return isinstance(tensor, Tensor) and forward_ad.unpack_dual(tensor).tangent is not None


def _unobserved(tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether nothing is waiting to see the operator. The dispatcher would then only cost host time."""
    for tensor in tensors:
        # Wrappers that outlive a transform, and batched gradients, are plain tensors without storage.
        if tensor is not None and (type(tensor) not in _ORDINARY or not has_storage(tensor) or tensor.is_neg()):
            return False
    return not (tensors[0] is None or tensors[0].is_meta or count_dispatch_modes() or transforms_active())


def _forward(tensors: Tensors, options: Options) -> Tensor:
    if _unobserved(tensors):
        return plan_for(tensors, options).forward(tensors)
    describe(tensors, options)  # Its messages are clearer than the dispatcher's.
    return forward_op(*tensors, *options)


def backward_pass(
    tensors: Tensors, options: Options, grad_out: Tensor, needs: Needs, total: Tensor | None = None
) -> Gradients:
    """A plan that can add the value gradient to `total` in place does so, and returns `total` as that gradient."""
    if _unobserved((*tensors, grad_out, total)):
        plan = plan_for(tensors, options)
        if total is not None and hasattr(plan, "backward_into"):
            return plan.backward_into(total, tensors, grad_out, needs)
        return plan.backward(tensors, grad_out, needs)
    grads = backward_op(grad_out, needs, *tensors, *options)
    return tuple(grad if need else None for grad, need in zip(grads, needs, strict=True))


class DeformableAttention(torch.autograd.Function):
    """Any of the operators. It takes the fields of `Tensors`, then the options, and saves only its inputs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        return _forward(Tensors._make(inputs[:7]), inputs[7].options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        # Autograd saves no tensor that was made under `inference_mode`, as a cached table or reference grid may be.
        ctx.save_for_backward(*[t.clone() if t is not None and t.is_inference() else t for t in inputs[:7]])
        ctx.held = inputs[7]
        if in_forward_ad():
            ctx.save_for_forward(*inputs[:7])  # Without it, vmap fails before `jvp` can say why.

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Gradients:
        needs, saved = Needs._make(ctx.needs_input_grad[:4]), ctx.saved_tensors
        if in_forward_ad() and _has_tangent(grad_out):
            raise NotImplementedError(_NO_FORWARD_AD)
        # A Function would record no graph for a batched gradient. The operator has its own refusal.
        if is_grad_enabled() and not is_batched_gradient(grad_out):
            grads = DeformableAttentionBackward.apply(*saved, ctx.held, grad_out, needs)
        else:
            grads = backward_pass(Tensors._make(saved), ctx.held.options, grad_out, needs)
        return grads + (None,) * (len(ctx.needs_input_grad) - 4)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise NotImplementedError(_NO_FORWARD_AD)


class DeformableAttentionBackward(torch.autograd.Function):
    """The backward pass as a graph node, so that differentiating it is an error instead of a silent zero."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Gradients:
        return backward_pass(Tensors._make(inputs[:7]), inputs[7].options, *inputs[8:])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        raise NotImplementedError("triton_deform has no second derivative: its gradients cannot be differentiated.")

    jvp = backward


def _autograd_kernel(*arguments: Any) -> Tensor:
    """For graphs, which call the operator directly. The kernel of `register_autograd` drops a tangent silently."""
    tensors, options = unpack(arguments)
    if in_forward_ad() and any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in arguments[:4]):
        raise NotImplementedError(_NO_FORWARD_AD)
    if is_grad_enabled() and _any_requires_grad(tensors):
        return DeformableAttention.apply(*tensors, _Held(options))
    with below_autograd():
        return forward_op(*tensors, *options)


# `apply` inspects the signature on every call. A stored one halves its host time.
DeformableAttention.forward.__signature__ = inspect.signature(DeformableAttention.forward)  # type: ignore[attr-defined]
LIBRARY.impl("attend", _autograd_kernel, "Autograd")
torch.library.register_autograd(backward_op, DeformableAttentionBackward.backward)
