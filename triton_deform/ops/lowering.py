"""What an opaque operator becomes when its graph is compiled or converted, however long ago it was recorded."""

from collections.abc import Sequence
from typing import Any

import torch

from triton_deform.ops import private
from triton_deform.ops.library import LIBRARY, backward_op, forward_op, unpack
from triton_deform.ops.plans import uses_triton
from triton_deform.ops.tracing import decomposed


def _lower(mode: Any, operator: Any, types: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if operator is forward_op and torch.onnx.is_in_onnx_export():
        with mode:
            return decomposed(*unpack(arguments))
    # Inductor decides by an operator's tags what a CUDA graph records, so the choice must show in the operator.
    if not torch.compiler.is_exporting() and _needs_the_host(arguments if operator is forward_op else arguments[2:]):
        operator = operator.overloadpacket.uncaptured
    return mode.__torch_dispatch__(operator, types, arguments, keywords)


def _needs_the_host(arguments: Sequence[Any]) -> bool:
    """A CUDA graph takes no input on the CPU, and cannot record the PyTorch backend, which waits for the GPU."""
    tensors, options = unpack(arguments)
    on_cpu = any(table is not None and table.is_cpu for table in tensors.level_tables)
    falls_back = tensors.value.is_cuda and not uses_triton(tensors.value.device, options.backend)
    return not tensors.value.is_cpu and (on_cpu or falls_back or options.backend == "torch")


for _operator in (forward_op, backward_op):
    torch.library.register_torch_dispatch(_operator, private.CompilerMode, _lower, lib=LIBRARY)
