"""What is compared: a workload at one interface, pattern, dtype and pass, with its seeded inputs."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from triton_deform import workloads
from triton_deform.nn import MSDeformAttn, SpatialCrossAttention, TemporalSelfAttention
from triton_deform.problem import FUSED, SCA, TSA, Problem
from triton_deform.workloads import Pattern, Workload

INTERFACES = ("op", "fused", "module")
PATTERNS = ("local", "uniform")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FORWARD, TRAINING = PASSES = ("forward", "forward+backward")

Inputs = dict[str, Tensor]
CONSTANTS = {"references", "visible", "reference_points", "reference_points_cam", "bev_mask"}  # They get no gradient.


class Data(NamedTuple):
    inputs: Inputs  # the fields of `Tensors`, or the module's arguments
    grad_out: Tensor
    module: nn.Module | None


@dataclass(frozen=True)
class Case:
    workload: Workload
    interface: str
    dtype: str
    pattern: Pattern
    backward: bool
    device: str

    @property
    def problem(self) -> Problem:
        workload = self.workload.plain() if self.interface == "op" else self.workload
        return workload.problem(DTYPES[self.dtype], self.device)

    def data(self) -> Data:
        problem = self.problem
        tensors = workloads.inputs(problem, self.pattern)
        inputs = {name: tensor for name, tensor in tensors._asdict().items() if tensor is not None}
        generator = torch.Generator(self.device).manual_seed(1)
        grad_out = torch.randn(problem.output_shape, generator=generator, device=self.device)
        if tensors.references is not None:
            # A pixel's centre plus a half-precision offset is often a centre, where the location gradient jumps.
            jitter = torch.rand(tensors.references.shape, generator=generator, device=self.device)
            inputs["references"] = tensors.references + 1e-3 * jitter
        if self.interface != "module" or problem.operator == FUSED:  # BEVFormer's layers end by adding an fp32 query.
            grad_out = grad_out.to(problem.dtypes[0])
        if self.interface != "module":
            return Data(inputs, grad_out, None)
        # Parameters and features are rounded first, so that the reference sees what autocast leaves of them.
        module = _module(problem, self.pattern, generator).to(problem.dtypes[0]).float()
        return Data(_module_inputs(problem, self.pattern, inputs, generator), grad_out, module)


def obstacle(workload: Workload, interface: str) -> str:
    """Why a workload does not exist at an interface, or nothing if it does."""
    if interface != "op" and workload.points[0] % workload.anchors:
        return "BEVFormer's formulation needs P to be a multiple of Z"
    if interface == "module" and len(set(workload.points)) > 1:
        return "the modules have one P for all levels"
    if interface == "module" and workload.operator == TSA and workload.queries != workload.problem().pixels:
        return "TemporalSelfAttention needs one query for each pixel"
    return ""


@torch.no_grad()
def _module(problem: Problem, pattern: Pattern, generator: torch.Generator) -> nn.Module:
    """Our module, with weights that turn features of unit variance into offsets of the pattern."""
    width, heads, levels, points = problem.output_shape[2], problem.heads, len(problem.points), problem.points[0]
    module: nn.Module
    inner: nn.Module
    if problem.operator == SCA:
        module = SpatialCrossAttention(width, problem.views, heads, levels, points, dropout=0)
        inner = module.deformable_attention
    elif problem.operator == TSA:
        module = inner = TemporalSelfAttention(width, heads, levels, points, problem.views, dropout=0)
    else:
        module = inner = MSDeformAttn(width, levels, heads, points)
    for layer in module.to(problem.device).modules():
        if isinstance(layer, nn.Linear):
            layer.weight.normal_(std=layer.in_features**-0.5, generator=generator)
    offsets = inner.sampling_offsets
    if pattern == "local":
        offsets.weight.mul_(workloads.NOISE)
        return module
    # Each offset is one uniform feature, stretched to reach from the middle of its map to the edges.
    spans = torch.tensor(problem.shapes).flip(1)[:, None]
    spans = torch.full_like(spans, 2 * points) if problem.box else spans
    spans = spans.expand(heads * problem.frames, levels, points, 2).flatten()
    feature = torch.arange(offsets.out_features) % offsets.in_features
    offsets.weight.copy_(torch.eye(offsets.in_features)[feature] * spans[:, None] / math.sqrt(12))
    offsets.bias.zero_()
    return module


def _module_inputs(problem: Problem, pattern: Pattern, fused: Inputs, generator: torch.Generator) -> Inputs:
    """Features are fp32, as a LayerNorm leaves them under autocast."""

    def features(*shape: int) -> Tensor:
        empty = torch.empty(*shape, problem.output_shape[2], device=problem.device)
        return empty.uniform_(-math.sqrt(3), math.sqrt(3), generator=generator).to(problem.dtypes[0]).float()

    batch, views, pixels, references = problem.batch, problem.views, problem.pixels, fused["references"]
    query = features(batch, problem.queries)
    if pattern == "uniform":
        references = torch.ones_like(references)
        references[..., :2] = 0.5
    if problem.operator == SCA:
        mask = fused["visible"][..., None].expand(references.shape[:-1])
        return {
            "query": query,
            "value": features(views, pixels, batch),
            "reference_points_cam": references.transpose(0, 1).contiguous(),
            "bev_mask": mask.transpose(0, 1).contiguous(),
        }
    if problem.operator == TSA:
        return {
            "query": query,
            "query_pos": torch.zeros_like(query),
            "value": features(batch * views, pixels),
            "reference_points": references.flatten(0, 1),
        }
    return {"query": query, "reference_points": references, "input_flatten": features(batch, pixels)}
