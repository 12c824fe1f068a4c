"""The attention of `DCNv4.ext`: given locations, and a softmax. `im2col_step` and the launch parameters are ignored.

It runs on the fused operator, so the softmax is never written to memory. With the whole map as every query's box, and
an `offset_scale` that cancels the division by P, that operator's offsets are locations.
"""

import torch
from torch import Tensor

from triton_deform.checks import INTEGERS, expect, shape_of
from triton_deform.compat import passes
from triton_deform.compat.packing import pack, unpack
from triton_deform.ops import attend
from triton_deform.problem import FUSED, Options, Tensors


def flash_deform_attn_forward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc_attn: Tensor,
    im2col_step: int = 64,
    K: int = 8,
    d_stride: int = 0,
    block_thread: int = 0,
) -> Tensor:
    """value (B, S, M, D) and sampling_loc_attn (B, Q, M, L·K·3), with K points on each level. Returns (B, Q, M·D)."""
    return attend(*_fused_call(value, spatial_shapes, level_start_index, sampling_loc_attn, K))


@torch.no_grad()
def flash_deform_attn_backward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc_attn: Tensor,
    grad_output: Tensor,
    im2col_step: int = 64,
    K: int = 8,
    d_stride: int = 0,
    block_thread: int = 0,
) -> list[Tensor]:
    """The gradients of the value and of sampling_loc_attn."""
    call = _fused_call(value, spatial_shapes, level_start_index, sampling_loc_attn, K)
    grad_value, grad_locations, grad_logits = passes.gradients(*call, grad_output)
    packed = pack(grad_locations, grad_logits, sampling_loc_attn.shape[2:].numel())
    return [grad_value, packed.view_as(sampling_loc_attn)]


class FlashDeformAttnFunction:
    """Stands in for DCNv4's Function. `apply` calls the operator, so it also compiles and exports."""

    apply = staticmethod(flash_deform_attn_forward)


def _fused_call(value: Tensor, shapes: Tensor, starts: Tensor, packed: Tensor, points: int) -> tuple[Tensors, Options]:
    batch, _, heads, _ = shape_of(expect("value", value, [("B",), ("S",), ("M",), ("D",)]))
    levels = shape_of(expect("spatial_shapes", shapes, [("L",), ("", 2)], INTEGERS))[0]
    axes = [("B", batch), ("Q",), ("M", heads), (f"3·L·{points}", 3 * levels * points)]
    expect("sampling_loc_attn", packed, axes, device=value.device)
    locations, logits = unpack(packed.flatten(2), heads, levels * points)
    # (0, 0, 1, 1), made on the device: a copy from the host would wait for it.
    whole_map = torch.arange(4, dtype=torch.float32, device=value.device) // 2
    tensors = Tensors(value, whole_map.expand(1, packed.shape[1], 1, 4), locations, logits, None, shapes, starts)
    return tensors, Options(FUSED, (), (points,) * levels, "bilinear", float(points), (), passes.backend)
