"""DCNv4's layer, for models that take it from a `DCNv4` package that is not installed."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from triton_deform.checks import expect, shape_of
from triton_deform.compat.dcnv4 import DCNv4Function

ROW_MULTIPLE = 8  # Checkpoints hold `offset_mask` with its outputs padded to this.


class DCNv4(nn.Module):
    """It has the original's arguments, parameters and initialisation. Like that, it ignores unknown keywords."""

    def __init__(
        self,
        channels: int = 64,
        kernel_size: int = 3,
        stride: int = 1,
        pad: int = 1,
        dilation: int = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        dw_kernel_size: int | None = None,
        center_feature_scale: bool = False,
        remove_center: bool = False,
        output_bias: bool = True,
        without_pointwise: bool = False,
        **ignored: Any,
    ) -> None:
        super().__init__()
        if group < 1 or channels % group:
            raise ValueError(f"channels must be a multiple of group, got {channels} and {group}")
        self.channels, self.group, self.group_channels = channels, group, channels // group
        self.kernel_size, self.stride, self.pad, self.dilation = kernel_size, stride, pad, dilation
        self.offset_scale, self.remove_center, self.dw_kernel_size = offset_scale, int(remove_center), dw_kernel_size
        self.center_feature_scale, self.without_pointwise = center_feature_scale, without_pointwise

        if dw_kernel_size is not None:
            padding = (dw_kernel_size - 1) // 2
            self.offset_mask_dw = nn.Conv2d(channels, channels, dw_kernel_size, padding=padding, groups=channels)
        row = 3 * group * (kernel_size**2 - self.remove_center)
        self.offset_mask = nn.Linear(channels, row + -row % ROW_MULTIPLE)
        if not without_pointwise:
            self.value_proj = nn.Linear(channels, channels)
            self.output_proj = nn.Linear(channels, channels, output_bias)
        if center_feature_scale:
            self.center_feature_scale_proj_weight = nn.Parameter(torch.zeros(group, channels))
            self.center_feature_scale_proj_bias = nn.Parameter(torch.zeros(group))
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        """FlashInternImage calls it by this name."""
        for parameter in self.offset_mask.parameters():
            nn.init.zeros_(parameter)
        for projection in () if self.without_pointwise else (self.value_proj, self.output_proj):
            nn.init.xavier_uniform_(projection.weight)
            if projection.bias is not None:
                nn.init.zeros_(projection.bias)

    def forward(self, input: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """`input` and the result are (B, H·W, C). `shape` is (H, W), and may be left out for a square map."""
        pixels = shape_of(expect("input", input, [("B",), ("H·W",), ("C", self.channels)]))[1]
        height, width = (int(math.sqrt(pixels)),) * 2 if shape is None else shape
        if not torch.jit.is_tracing() and height * width != pixels:
            raise ValueError(f"shape must be (H, W) with H·W = {pixels}, the pixels of input, got {shape}")
        image = input.unflatten(1, (height, width))
        value = image if self.without_pointwise else self.value_proj(input).view_as(image)
        guide = input
        if self.dw_kernel_size is not None:
            guide = self.offset_mask_dw(image.movedim(3, 1)).movedim(1, 3).flatten(1, 2)
        offset_mask = self.offset_mask(guide).unflatten(1, (height, width))

        sizes = [size for size in (self.kernel_size, self.stride, self.pad, self.dilation) for _ in "hw"]
        settings = (*sizes, self.group, self.group_channels, self.offset_scale)
        out = DCNv4Function.apply(value, offset_mask, *settings, None, self.remove_center)
        if self.center_feature_scale:
            out = self._blend(out, value)
        out = out.flatten(1, 2)
        return out if self.without_pointwise else self.output_proj(out)

    def _blend(self, sampled: Tensor, value: Tensor) -> Tensor:
        """A learnt gate mixes each group's own pixel back into what it sampled."""
        gate = nn.functional.linear(sampled, self.center_feature_scale_proj_weight, self.center_feature_scale_proj_bias)
        sampled, value = (tensor.unflatten(3, (self.group, self.group_channels)) for tensor in (sampled, value))
        return sampled.addcmul(gate.sigmoid()[..., None], value - sampled).flatten(3)
