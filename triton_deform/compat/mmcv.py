"""`mmcv._ext`: deformable attention, and for `mmcv-lite` the other operators that the DETR and BEV models need.

Those run on torchvision. Like mmcv's own, the entry points fill the caller's buffers.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from triton_deform.compat.buffers import fill
from triton_deform.compat.extension import Extension
from triton_deform.compat.ms_deform_attn import ms_deform_attn_backward, ms_deform_attn_forward
from triton_deform.functional import LevelStarts, SpatialShapes


def mmcv_ms_deform_attn_backward(
    value: Tensor,
    value_spatial_shapes: SpatialShapes,
    value_level_start_index: LevelStarts,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    grad_value: Tensor,
    grad_sampling_loc: Tensor,
    grad_attn_weight: Tensor,
    im2col_step: int = 64,
) -> None:
    """`mmcv._ext.ms_deform_attn_backward`, which fills the caller's buffers: all three, or none if one is wrong."""
    grads = ms_deform_attn_backward(
        value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights, grad_output
    )
    fill(grads, grad_value=grad_value, grad_sampling_loc=grad_sampling_loc, grad_attn_weight=grad_attn_weight)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """With an `offset` of 1, a box includes its last row and column."""
    from torchvision import ops

    boxes = _widened(boxes)
    if offset:
        boxes = torch.cat([boxes[:, :2], boxes[:, 2:] + offset], 1)
    return ops.nms(boxes, scores.to(boxes.dtype), iou_threshold)


def _focal_loss(logits: Tensor, target: Tensor, weight: Tensor, gamma: float, alpha: float) -> Tensor:
    """A `target` equal to the number of classes is the background. An empty `weight` stands for none."""
    from torchvision import ops

    logits = _widened(logits)
    is_target = target[:, None] == torch.arange(logits.shape[1], device=logits.device)
    loss = ops.sigmoid_focal_loss(logits, is_target.to(logits.dtype), alpha, gamma)
    return loss * weight[target, None] if weight.numel() else loss


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    output.copy_(_focal_loss(input, target, weight, gamma, alpha))


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    loss = partial(_focal_loss, target=target, weight=weight, gamma=gamma, alpha=alpha)
    _fill_gradients(loss, [input], torch.ones_like(input), [grad_input])


def _convolve(input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, **settings: Any) -> Tensor:
    """torchvision reads the kernel's size and both numbers of groups from the tensors."""
    from torchvision import ops

    stride, pad, dilation = ((settings[f"{name}_h"], settings[f"{name}_w"]) for name in ("stride", "pad", "dilation"))
    input, weight, bias, offset, mask = map(_widened, (input, weight, bias, offset, mask))
    return ops.deform_conv2d(
        input, offset, weight, bias if settings["with_bias"] else None, stride, pad, dilation, mask
    )


def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    **settings: Any,
) -> None:
    output.copy_(_convolve(input, weight, bias, offset, mask, **settings))


def modulated_deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    columns: Tensor,
    *gradients: Tensor,
    **settings: Any,
) -> None:
    """`gradients` are the buffers for the input, the weight, the bias, the offset and the mask, then the output's."""
    *buffers, grad_output = gradients
    _fill_gradients(partial(_convolve, **settings), [input, weight, bias, offset, mask], grad_output, buffers)


def _widened(tensor: Tensor) -> Tensor:
    """torchvision's operators lack bf16, and their sums would be rounded in fp16."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _fill_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], grad_output: Tensor, buffers: Sequence[Tensor]
) -> None:
    """mmcv keeps no graph, so this repeats the forward pass."""
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        output = function(*leaves)
    grads = torch.autograd.grad(output, leaves, grad_output.to(output.dtype), materialize_grads=True)
    for buffer, grad in zip(buffers, grads, strict=True):
        buffer.copy_(grad.detach())


_ON_TORCHVISION = (
    nms,
    sigmoid_focal_loss_forward,
    sigmoid_focal_loss_backward,
    modulated_deform_conv_forward,
    modulated_deform_conv_backward,
)
EXTENSIONS = [
    Extension(
        "mmcv._ext",
        {"ms_deform_attn_forward": ms_deform_attn_forward, "ms_deform_attn_backward": mmcv_ms_deform_attn_backward},
        supplies={function.__name__: function for function in _ON_TORCHVISION},
    )
]
