"""`DCNv3`, InternImage's extension. Release 1.1 added the last argument, `remove_center`. `im2col_step` is ignored."""

from typing import Any

from torch import Tensor

from triton_deform.checks import expect
from triton_deform.compat.convolution import Convolution, read_settings
from triton_deform.compat.dcnv3_version import answer_version_query
from triton_deform.compat.extension import Extension


def dcnv3_forward(input: Tensor, offset: Tensor, mask: Tensor, *arguments: Any) -> Tensor:
    """input (B, H, W, M·D), offset (B, Ho, Wo, M·K·2) and mask (B, Ho, Wo, M·K), which is used as given."""
    convolution, _ = read_settings(arguments, "im2col_step", remove_center=0)
    return convolution.forward(input, *_by_tap(convolution, offset, mask))


def dcnv3_backward(input: Tensor, offset: Tensor, mask: Tensor, *arguments: Any) -> list[Tensor]:
    """The gradients of the input, the offset and the mask."""
    convolution, named = read_settings(arguments, "grad_output", "im2col_step", remove_center=0)
    grads = convolution.backward(input, *_by_tap(convolution, offset, mask), named["grad_output"])
    return [grad.flatten(3) for grad in grads]


def _by_tap(convolution: Convolution, offset: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    groups, taps, pixel_axes = convolution.group, convolution.taps, [("B",), ("Ho",), ("Wo",)]
    expect("offset", offset, [*pixel_axes, ("group·K·2", groups * taps * 2)])
    expect("mask", mask, [*pixel_axes, ("group·K", groups * taps)])
    return offset.unflatten(3, (groups, taps, 2)), mask.unflatten(3, (groups, taps))


ENTRY_POINTS = {"dcnv3_forward": dcnv3_forward, "dcnv3_backward": dcnv3_backward}
EXTENSIONS = [Extension("DCNv3", ENTRY_POINTS, on_import=answer_version_query)]
