"""One entry to both passes."""

from collections.abc import Callable
from typing import Any

from triton_deform.kernels.arguments import Layout
from triton_deform.kernels.backward import Backward
from triton_deform.kernels.config import Config
from triton_deform.kernels.forward import Forward
from triton_deform.problem import Needs


def build(layout: Layout, config: Config, needs: Needs, deterministic: bool = False) -> Callable[..., Any]:
    """The backward pass for `needs`, or the forward pass if that is empty."""
    return Backward(layout, config, needs, deterministic) if needs else Forward(layout, config)
