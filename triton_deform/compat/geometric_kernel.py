"""`GeometricKernelAttention`, MapTR's extension: whole pixels, clamped to the map. `im2col_step` is ignored."""

import torch
from torch import Tensor

from triton_deform.checks import INTEGERS, expect, shape_of
from triton_deform.compat import passes
from triton_deform.compat.extension import Extension
from triton_deform.ops import attend
from triton_deform.problem import PLAIN, Needs, Options, Tensors


def geometric_kernel_attn_cuda_forward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    im2col_step: int = 64,
) -> Tensor:
    """The layouts are those of `ms_deform_attn`, but `sampling_loc` holds int64 (x, y) in pixels."""
    return attend(*_discrete_call(value, spatial_shapes, level_start_index, sampling_loc, attn_weight))


def geometric_kernel_attn_cuda_backward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    grad_output: Tensor,
    im2col_step: int = 64,
) -> list[Tensor]:
    """The gradients of the value and the weights."""
    call = _discrete_call(value, spatial_shapes, level_start_index, sampling_loc, attn_weight)
    return passes.gradients(*call, grad_output, Needs(value=True, logits=True))


def _discrete_call(
    value: Tensor, shapes: Tensor, starts: Tensor, pixels: Tensor, weights: Tensor
) -> tuple[Tensors, Options]:
    """Discrete sampling rounds `location · side`, which gives back the pixel that was divided by the side."""
    levels = shape_of(expect("spatial_shapes", shapes, [("L",), ("", 2)], INTEGERS))[0]
    expect("sampling_loc", pixels, [("B",), ("Q",), ("M",), ("L", levels), ("P",), ("", 2)], (torch.int64,))
    sides = shapes.flip(1).to(pixels.device, torch.float32, non_blocking=pixels.is_cuda)
    # The extension reads each coordinate as an int32, so one that a point behind the camera makes huge wraps around.
    low_words = pixels.contiguous().view(torch.int32)[..., ::2]
    tensors = Tensors(value, None, low_words / sides[:, None], weights, None, shapes, starts)
    return tensors, Options(PLAIN, (), (), "discrete", 0.5, (), passes.backend)


_ENTRY_POINTS = geometric_kernel_attn_cuda_forward, geometric_kernel_attn_cuda_backward
EXTENSIONS = [Extension("GeometricKernelAttention", {function.__name__: function for function in _ENTRY_POINTS})]
