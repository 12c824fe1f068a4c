"""The opaque operators that compilers, exporters and `torch.func` see. Saved programs hold their schemas."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_deform.checks import check_levels, describe, read_shapes
from triton_deform.ops.plans import plan_for
from triton_deform.problem import Needs, Options, Tensors

_ARGUMENTS = (
    "Tensor value, Tensor? references, Tensor offsets, Tensor logits, Tensor? visible, Tensor? shapes, Tensor? starts, "
    "str operator, SymInt[] sizes, int[] points, str sampling, float offset_scale, SymInt[] grid, str backend"
)
LIBRARY = torch.library.Library("triton_deform", "DEF")
_SCHEMAS = {
    "attend": f"({_ARGUMENTS}) -> Tensor",
    # A gradient that `needs` does not ask for comes back as an empty tensor.
    "attend_backward": f"(Tensor grad_out, bool[] needs, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
}
for _name, _schema in _SCHEMAS.items():
    LIBRARY.define(_name + _schema, tags=(torch.Tag.pt2_compliant_tag,))
    # The same operator for calls that a CUDA graph cannot record. Only compilers meet it, after autograd and vmap.
    LIBRARY.define(f"{_name}.uncaptured{_schema}", tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe))
forward_op = torch.ops.triton_deform.attend.default
backward_op = torch.ops.triton_deform.attend_backward.default


def unpack(arguments: Sequence[Any]) -> tuple[Tensors, Options]:
    operator, sizes, points, sampling, offset_scale, grid, backend = arguments[7:]
    # AOTInductor hands over an empty list as None.
    sizes, points, grid = tuple(sizes or ()), tuple(points or ()), tuple(grid or ())
    return Tensors(*arguments[:7]), Options(operator, sizes, points, sampling, offset_scale, grid, backend)


def _forward(*arguments: Any) -> Tensor:
    tensors, options = unpack(arguments)
    return plan_for(tensors, options).forward(tensors)


def _backward(grad_out: Tensor, needs: list[bool], *arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = unpack(arguments)
    grads = plan_for(tensors, options).backward(tensors, grad_out, Needs._make(needs))
    return tuple(grad_out.new_empty(0) if grad is None else grad for grad in grads)


def _fake_forward(*arguments: Any) -> Tensor:
    tensors, options = unpack(arguments)
    problem = describe(tensors, options)
    if options.sizes and all(type(size) is int for size in (*options.sizes, problem.pixels)):
        check_levels(read_shapes(tensors, options), None, problem.pixels)
    return tensors.value.new_empty(problem.output_shape)


def _fake_backward(grad_out: Tensor, needs: list[bool], *arguments: Any) -> tuple[Tensor, ...]:
    inputs = zip(arguments[:4], needs, strict=True)
    return tuple(tensor.new_empty(tensor.shape) if need else grad_out.new_empty(0) for tensor, need in inputs)


def _lead(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _fold(size: int, dims: Sequence[int | None], arguments: Sequence[Any]) -> tuple[list[Any], int]:
    """Merge the mapped axis into the batch. Returns the new arguments and the caller's batch size."""
    if dims[5] is not None or dims[6] is not None:
        raise ValueError("vmap cannot map over spatial_shapes or level_start_index")
    led = [None if t is None else _lead(t, dim, size) for t, dim in zip(arguments[:5], dims, strict=False)]
    assert led[0] is not None
    batch = led[0].shape[1]
    if led[1] is not None and led[1].shape[1] == 1:
        led[1] = led[1].expand(size, batch, *led[1].shape[2:])
    return [*(None if t is None else t.flatten(0, 1) for t in led), *arguments[5:]], batch


def _vmap_forward(info: Any, dims: Sequence[int | None], *arguments: Any) -> tuple[Tensor, int]:
    folded, batch = _fold(info.batch_size, dims, arguments)
    return forward_op(*folded).unflatten(0, (info.batch_size, batch)), 0


def _vmap_backward(
    info: Any, dims: Sequence[int | None], grad_out: Tensor, needs: list[bool], *arguments: Any
) -> tuple[tuple[Tensor, ...], tuple[int | None, ...]]:
    size = info.batch_size
    folded, batch = _fold(size, dims[2:], arguments)
    grads = backward_op(_lead(grad_out, dims[0], size).flatten(0, 1), needs, *folded)
    grads = tuple(
        grad.unflatten(0, (size, batch)).sum_to_size(_lead(tensor, dim, size).shape) if need else grad
        for grad, need, tensor, dim in zip(grads, needs, arguments, dims[2:], strict=False)
    )
    return grads, tuple(0 if need else None for need in needs)


for _name, _real, _fake, _vmap in (
    ("attend", _forward, _fake_forward, _vmap_forward),
    ("attend_backward", _backward, _fake_backward, _vmap_backward),
):
    for _overload in (_name, f"{_name}.uncaptured"):
        LIBRARY.impl(_overload, _real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"triton_deform::{_overload}", _fake, lib=LIBRARY)
    torch.library.register_vmap(f"triton_deform::{_name}", _vmap, lib=LIBRARY)
