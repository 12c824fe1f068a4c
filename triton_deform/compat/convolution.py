"""What the extensions of DCNv3 and DCNv4 share."""

from typing import Any, NamedTuple

from torch import Tensor

from triton_deform.checks import check_window_inputs, expect, read_window
from triton_deform.compat import passes
from triton_deform.functional import dcn
from triton_deform.problem import DCN, Options, Tensors

SETTINGS = 11  # how many of an entry point's arguments, after its tensors, begin a `Convolution`


class Convolution(NamedTuple):
    """A call's numbers, in the extensions' order. Its methods take offsets and weights in the layout of `dcn`."""

    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    pad_h: int
    pad_w: int
    dilation_h: int
    dilation_w: int
    group: int
    group_channels: int
    offset_scale: float
    remove_center: int

    @property
    def taps(self) -> int:
        return self.kernel_h * self.kernel_w - bool(self.remove_center)

    def forward(self, input: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
        x, centre = self._in_groups(input), bool(self.remove_center)
        return dcn(x, offsets, weights, *self._sizes(), self.offset_scale, remove_center=centre, backend=passes.backend)

    def backward(self, input: Tensor, offsets: Tensor, weights: Tensor, grad_output: Tensor) -> list[Tensor]:
        """The gradients of the three inputs, in their shapes."""
        x, window = self._in_groups(input), read_window(*self._sizes(), self.remove_center)
        grid = check_window_inputs(x, offsets, weights, window)
        expect("grad_output", grad_output, [("B",), ("Ho", grid[0]), ("Wo", grid[1]), ("M·D",)])
        tensors = Tensors(x.flatten(1, 2), None, offsets.flatten(1, 2), weights.flatten(1, 2))
        options = Options(DCN, x.shape[1:3], tuple(window), "bilinear", float(self.offset_scale), grid, passes.backend)
        grads = passes.gradients(tensors, options, grad_output.flatten(1, 2))
        return [grad.view_as(like) for grad, like in zip(grads, (input, offsets, weights), strict=True)]

    def _in_groups(self, input: Tensor) -> Tensor:
        axes = [("B",), ("H",), ("W",), ("group·group_channels", self.group * self.group_channels)]
        return expect("input", input, axes).unflatten(3, (self.group, self.group_channels))

    def _sizes(self) -> tuple[Any, Any, Any, Any]:
        """The kernel's size, the stride, the padding and the dilation, each as (h, w)."""
        return self[0:2], self[2:4], self[4:6], self[6:8]


def read_settings(arguments: tuple[Any, ...], *names: str, **defaults: Any) -> tuple[Convolution, dict[str, Any]]:
    """Read the arguments that follow an entry point's tensors: the settings, then `names`, then optional ones."""
    least, later = SETTINGS + len(names), (*names, *defaults)
    if not least <= len(arguments) <= least + len(defaults):
        expected = ", ".join([*Convolution._fields[:SETTINGS], *later])
        raise TypeError(f"the arguments after the tensors must be {expected}, got {len(arguments)} of them")
    rest = defaults | dict(zip(later, arguments[SETTINGS:], strict=False))
    return Convolution._make([*arguments[:SETTINGS], rest["remove_center"]]), rest
