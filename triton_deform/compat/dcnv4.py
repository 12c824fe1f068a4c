"""The convolution of `DCNv4.ext`. `im2col_step` and the launch parameters are ignored."""

from typing import Any

import torch
from torch import Tensor

from triton_deform.checks import expect, shape_of
from triton_deform.compat.convolution import Convolution, read_settings
from triton_deform.compat.packing import pack, unpack

_LAST_ARGUMENTS = ("remove_center", "d_stride", "block_thread", "softmax")


def dcnv4_forward(input: Tensor, offset_mask: Tensor, *arguments: Any) -> Tensor:
    """input (B, H, W, M·D) and offset_mask (B, Ho, Wo, M·K·3 or more)."""
    convolution, named = read_settings(arguments, "im2col_step", *_LAST_ARGUMENTS)
    return convolution.forward(input, *_by_tap(convolution, offset_mask, named["softmax"]))


@torch.no_grad()
def dcnv4_backward(input: Tensor, offset_mask: Tensor, *arguments: Any) -> list[Tensor]:
    """The gradients of the input and of offset_mask."""
    convolution, named = read_settings(arguments, "im2col_step", "grad_output", *_LAST_ARGUMENTS)
    offsets, weights = _by_tap(convolution, offset_mask, named["softmax"])
    grad_input, grad_offsets, grad_weights = convolution.backward(input, offsets, weights, named["grad_output"])
    if named["softmax"]:
        grad_weights = weights * (grad_weights - (weights * grad_weights).sum(-1, keepdim=True))
    return [grad_input, pack(grad_offsets, grad_weights, offset_mask.shape[3])]


class DCNv4Function:
    """Stands in for DCNv4's Function. `apply` calls the operator, so it also compiles and exports."""

    @staticmethod
    def apply(input: Tensor, offset_mask: Tensor, *arguments: Any) -> Tensor:
        convolution, _ = read_settings(arguments, "im2col_step", "remove_center")
        return convolution.forward(input, *_by_tap(convolution, offset_mask, softmax=False))


def _by_tap(convolution: Convolution, offset_mask: Tensor, softmax: bool) -> tuple[Tensor, Tensor]:
    shape = shape_of(expect("offset_mask", offset_mask, [("B",), ("Ho",), ("Wo",), ("group·K·3",)]))
    if shape[3] < (least := convolution.group * convolution.taps * 3):
        raise ValueError(f"offset_mask must hold at least group·K·3 = {least} numbers for each pixel, got {shape}")
    offsets, weights = unpack(offset_mask, convolution.group, convolution.taps)
    return offsets, weights.softmax(-1, torch.promote_types(weights.dtype, torch.float32)) if softmax else weights
