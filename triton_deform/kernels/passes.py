"""One entry to both passes."""

from collections.abc import Callable
from typing import Any

from triton_deform.kernels.arguments import Layout
from triton_deform.kernels.backward import Backward
from triton_deform.kernels.config import Config
from triton_deform.kernels.forward import Forward
from triton_deform.problem import Pass


def build(layout: Layout, config: Config, pass_: Pass, deterministic: bool = False) -> Callable[..., Any]:
    return Backward(layout, config, pass_.needs, deterministic) if pass_.backward else Forward(layout, config)
