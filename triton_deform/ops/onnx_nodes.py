"""The fused ONNX nodes that TensorRT's and mmdeploy's plugins run. Each is the plain operator with one P."""

from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from triton_deform import reference
from triton_deform.ops import unfused
from triton_deform.problem import Problem, Tensors


class Node(NamedTuple):
    name: str
    attributes: dict[str, Any]
    keeps_heads: bool  # Its output is (B, Q, M, D) instead of (B, Q, M·D).


_TENSORRT = "nvidia::MultiscaleDeformableAttnPlugin_TRT"
NODES = {
    "tensorrt": Node(_TENSORRT, {"plugin_version": "1"}, keeps_heads=True),
    "tensorrt-v2": Node(_TENSORRT, {"plugin_version": "2"}, keeps_heads=True),
    "mmdeploy": Node("mmdeploy::MMCVMultiScaleDeformableAttention", {"im2col_step": 64}, keeps_heads=False),
}
chosen: ContextVar[str] = ContextVar("fused ONNX node", default="")


def attend(target: str, problem: Problem, tensors: Tensors, table: Tensor) -> Tensor:
    """Any operator as one node for each view, between standard operators."""
    refusal = f"the {target!r} node cannot express {{}}: export this model without fused_nodes"
    if problem.discrete:
        raise ValueError(refusal.format("sampling='discrete'"))
    if problem.compute_dtype != torch.float32:
        raise ValueError(refusal.format("a value of dtype torch.float64"))
    # TensorRT plans its memory ahead, so no size may depend on what a camera sees.
    return unfused.around(partial(_sample, target, problem, table), problem, tensors, table, skip_unseen=False)


def _sample(target: str, problem: Problem, table: Tensor, value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    points, node = problem.points, NODES[target]
    batch, queries = weights.shape[:2]
    axes = (batch, queries, problem.heads, len(points), max(points))
    # A point that only fills up its level lies outside the map, so it does not meet a NaN pixel either.
    locations = _padded(locations, [2 * count for count in points], -2.0).reshape(*axes, 2)
    weights = _padded(weights, list(points), 0.0).reshape(axes)
    areas = table[:, 0] * table[:, 1]
    inputs = value, table.int(), (areas.cumsum(0) - areas).int(), locations, weights
    heads = (problem.heads, problem.channels) if node.keeps_heads else (problem.heads * problem.channels,)
    if torch.jit.is_tracing():
        result = _TracedNode.apply(*inputs, target)
    else:
        shape = (batch, queries, *heads)
        result = torch.onnx.ops.symbolic(node.name, inputs, node.attributes, dtype=value.dtype, shape=shape, version=1)
    return result.reshape(batch, queries, problem.heads * problem.channels)


def _padded(tensor: Tensor, counts: list[int], filler: float) -> Tensor:
    """Make the levels' parts of the last axis equally long."""
    if min(counts) == max(counts):
        return tensor
    parts = zip(tensor.split(counts, 3), counts, strict=True)
    return torch.cat([F.pad(part, (0, max(counts) - count), value=filler) for part, count in parts], 3)


class _TracedNode(torch.autograd.Function):
    """The node for `torch.onnx.export(dynamo=False)`, which runs the model and so needs its real result."""

    @staticmethod
    def forward(
        ctx: Any, value: Tensor, table: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, target: str
    ) -> Tensor:
        points = [int(weights.shape[4])] * int(weights.shape[3])
        result = reference.sample(value, table.tolist(), locations.flatten(3, 4), weights.flatten(3), points)
        return result.unflatten(2, value.shape[2:]) if NODES[target].keeps_heads else result

    @staticmethod
    def symbolic(graph: Any, *inputs: Any) -> Any:
        *tensors, target = inputs
        node = NODES[target]
        suffixes = {int: "i", str: "s"}
        attributes = {f"{name}_{suffixes[type(item)]}": item for name, item in node.attributes.items()}
        rank = 4 if node.keeps_heads else 3
        return graph.op(node.name, *tensors, **attributes).setType(tensors[0].type().with_sizes([None] * rank))
