"""What a tracer records: the opaque operator, or standard operators for ONNX."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from triton_deform import reference
from triton_deform.checks import check_levels, describe, read_shapes
from triton_deform.ops.library import forward_op
from triton_deform.problem import Options, Tensors


def _exporting_to_onnx() -> bool:
    return torch.onnx.is_in_onnx_export()


# The exporter's second attempt is strict, and there Dynamo would fold the question to False. This mark is
# `torch.compiler.assume_constant_result`, without its import of Dynamo and Triton.
vars(_exporting_to_onnx)["_dynamo_marked_constant"] = True


def trace(tensors: Tensors, options: Options) -> Tensor:
    if not _exporting_to_onnx():
        return forward_op(*tensors, *options)
    problem = describe(tensors, options)
    shapes: Any
    if torch.jit.is_tracing() and tensors.shapes is not None:
        shapes = [row.unbind() for row in tensors.shapes.unbind()]  # Numbers would become constants of the graph.
    else:
        shapes = read_shapes(tensors, options)
        sides = [side for shape in shapes for side in shape]
        if all(type(size) is int for size in (*sides, problem.pixels)):
            check_levels(shapes, None, problem.pixels)
        for side in sides:
            torch._check(side >= 1)  # A tensor's sides are known only when the graph runs.
    return reference.attend(replace(problem, shapes=shapes), tensors)
