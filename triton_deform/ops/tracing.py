"""What a tracer records: the opaque operator if the graph stays with this package, and other operators if it leaves."""

from typing import Any

import torch
from torch import Tensor

from triton_deform.checks import check_levels, describe, integers, pairs
from triton_deform.ops import onnx_nodes, private, unfused
from triton_deform.ops.library import forward_op
from triton_deform.ops.lists import stacked
from triton_deform.problem import Options, Problem, Tensors


def trace(tensors: Tensors, options: Options) -> Tensor:
    # The ONNX exporter's second attempt runs under Dynamo. Its operator is decomposed later, as a program's is.
    if not torch.compiler.is_dynamo_compiling() and (torch.jit.is_tracing() or torch.onnx.is_in_onnx_export()):
        return decomposed(tensors, options)
    return forward_op(*tensors, *options)


def decomposed(tensors: Tensors, options: Options) -> Tensor:
    """The call in standard operators, around a fused node where an ONNX export asks for one."""
    problem = describe(tensors, options)
    _check_example(problem, tensors, options)
    table = stacked(options.sizes).reshape(-1, 2) if tensors.shapes is None else tensors.shapes.long()
    if (target := onnx_nodes.chosen.get()) and torch.onnx.is_in_onnx_export():
        return onnx_nodes.attend(target, problem, tensors, table)
    return unfused.standard(problem, tensors, table, pairs(options.sizes or _sides(table)))


def _check_example(problem: Problem, tensors: Tensors, options: Options) -> None:
    """Check the level tables where their numbers are known now."""
    sizes, starts = options.sizes, None
    if torch.jit.is_tracing():
        sizes = sizes if tensors.shapes is None else integers("spatial_shapes", tensors.shapes.flatten().unbind())
        starts = None if tensors.starts is None else integers("level_start_index", tensors.starts.unbind())
    if sizes and all(type(size) is int for size in (*sizes, problem.pixels)):
        check_levels(pairs(sizes), starts, problem.pixels)


def _sides(table: Tensor) -> list[Any]:
    """H, W, H, W, ... as the graph will read them from the table when it runs."""
    if torch.jit.is_tracing():
        return list(table.flatten().unbind())
    sides = table.flatten().tolist()
    for side in sides:
        private.assume(side >= 1)
        torch.empty(side)  # This tells torch 2.8 that the number is a size.
    return sides
