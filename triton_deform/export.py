"""What exporting needs beyond PyTorch's own calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

from triton_deform.ops import onnx_nodes
from triton_deform.ops.library import forward_op, unpack
from triton_deform.ops.tracing import decomposed

__all__ = ["decompose", "fused_nodes"]


def decompose(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """A copy of `program` in standard operators alone, which converters accept and which loads without this package."""
    if not isinstance(program, torch.export.ExportedProgram):
        raise TypeError(f"program must be the result of torch.export.export, got {type(program).__name__}")

    def decomposition(*arguments: Any) -> Tensor:
        return decomposed(*unpack(arguments))

    return program.run_decompositions({forward_op: decomposition})


@contextmanager
def fused_nodes(target: Literal["tensorrt", "tensorrt-v2", "mmdeploy"]) -> Iterator[None]:
    """Inside this block, `torch.onnx.export` writes the node of a TensorRT plugin in place of `GridSample`.

    Args:
        target: "tensorrt" for TensorRT's built-in plugin, "tensorrt-v2" for its second version, which TensorRT has
            from 10.11, or "mmdeploy" for mmdeploy's.
    """
    if target not in tuple(onnx_nodes.NODES):
        raise ValueError(f"target must be one of {', '.join(map(repr, onnx_nodes.NODES))}, got {target!r}")
    token = onnx_nodes.chosen.set(target)
    try:
        yield
    finally:
        onnx_nodes.chosen.reset(token)
