"""What the extensions of DCNv3 and DCNv4 share."""

from typing import Any, NamedTuple

from torch import Tensor

from triton_deform.checks import check_window_inputs, expect, read_window
from triton_deform.compat import passes
from triton_deform.functional import dcn
from triton_deform.problem import DCN, Options, Tensors

# The arguments that follow the tensors in every entry point.
_SETTINGS = (
    *(f"{size}_{axis}" for size in ("kernel", "stride", "pad", "dilation") for axis in "hw"),
    *("group", "group_channels", "offset_scale"),
)
Pair = tuple[int, int]


class Convolution(NamedTuple):
    """A call's numbers. Its methods take offsets and weights in the layout of `dcn`."""

    sizes: tuple[Pair, Pair, Pair, Pair]  # the kernel's size, the stride, the padding and the dilation, as (h, w)
    group: int
    group_channels: int
    offset_scale: float
    remove_center: bool

    @property
    def taps(self) -> int:
        height, width = self.sizes[0]
        return height * width - self.remove_center

    def forward(self, input: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
        arguments = self._in_groups(input), offsets, weights, *self.sizes, self.offset_scale
        return dcn(*arguments, remove_center=self.remove_center, backend=passes.backend)

    def backward(self, input: Tensor, offsets: Tensor, weights: Tensor, grad_output: Tensor) -> list[Tensor]:
        """The gradients of the three inputs, in their shapes."""
        x, window = self._in_groups(input), read_window(*self.sizes, self.remove_center)
        grid = check_window_inputs(x, offsets, weights, window)
        expect("grad_output", grad_output, [("B",), ("Ho", grid[0]), ("Wo", grid[1]), ("M·D",)])
        tensors = Tensors(x.flatten(1, 2), None, offsets.flatten(1, 2), weights.flatten(1, 2))
        options = Options(DCN, x.shape[1:3], tuple(window), "bilinear", float(self.offset_scale), grid, passes.backend)
        grads = passes.gradients(tensors, options, grad_output.flatten(1, 2))
        return [grad.view_as(like) for grad, like in zip(grads, (input, offsets, weights), strict=True)]

    def _in_groups(self, input: Tensor) -> Tensor:
        axes = [("B",), ("H",), ("W",), ("group·group_channels", self.group * self.group_channels)]
        return expect("input", input, axes).unflatten(3, (self.group, self.group_channels))


def read_settings(arguments: tuple[Any, ...], *names: str, **defaults: Any) -> tuple[Convolution, dict[str, Any]]:
    """Read the arguments that follow an entry point's tensors: the settings, then `names`, then optional ones."""
    expected = (*_SETTINGS, *names, *defaults)
    if not len(expected) - len(defaults) <= len(arguments) <= len(expected):
        raise TypeError(f"the arguments after the tensors must be {', '.join(expected)}, got {len(arguments)} of them")
    named = {**defaults, **dict(zip(expected, arguments, strict=False))}
    sizes, centre = (arguments[0:2], arguments[2:4], arguments[4:6], arguments[6:8]), bool(named["remove_center"])
    return Convolution(sizes, named["group"], named["group_channels"], named["offset_scale"], centre), named
