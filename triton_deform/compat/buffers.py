"""Some extensions return their gradients in zeroed buffers that the caller brings."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from triton_deform.checks import expect
from triton_deform.compat.passes import is_recorded


def check(likes: Sequence[Tensor], **buffers: Tensor) -> None:
    """Each buffer must have the shape and the device of its tensor in `likes`."""
    for (name, buffer), like in zip(buffers.items(), likes, strict=True):
        expect(name, buffer, [("", size) for size in like.shape], device=like.device)


@torch.no_grad()
def fill(grads: Sequence[Tensor], **buffers: Tensor) -> None:
    """Give each buffer its gradient, or none if one is wrong. The gradients must not be used afterwards."""
    check(grads, **buffers)
    for buffer, grad in zip(buffers.values(), grads, strict=True):
        if not _take_over(buffer, grad):
            buffer.copy_(grad)


def _take_over(buffer: Tensor, grad: Tensor) -> bool:
    """Save a copy by pointing the buffer at the gradient's memory, unless anything else could read its old memory."""
    if is_recorded(buffer) or type(buffer) is not Tensor or buffer.dtype != grad.dtype:
        return False
    if buffer.stride() != grad.stride() or not buffer.untyped_storage().resizable():  # NumPy's memory is not.
        return False
    memory, offset = weakref.ref(buffer.untyped_storage()), buffer.storage_offset()
    buffer.set_(grad.untyped_storage(), grad.storage_offset(), grad.shape, grad.stride())
    if (shared := memory()) is not None:  # Another tensor has kept it alive.
        buffer.set_(shared, offset, grad.shape, grad.stride())
    return shared is None
