"""What is compared: a workload at one interface, pattern, dtype and pass, with its seeded inputs."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from triton_deform import workloads
from triton_deform.nn import MSDeformAttn, SpatialCrossAttention, TemporalSelfAttention
from triton_deform.problem import FUSED, SCA, TRAINING, TSA, Needs, Problem
from triton_deform.workloads import Pattern, Workload

INTERFACES = ("op", "fused", "module")
PATTERNS = ("local", "uniform")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp64": torch.float64}
FORWARD, WITH_BACKWARD = PASSES = ("forward", "forward+backward")

Inputs = dict[str, Tensor]
CONSTANTS = {"reference_points", "reference_points_cam", "bev_mask"}  # These arguments of a module get no gradient.


class Data(NamedTuple):
    inputs: Inputs  # the fields of `Tensors`, or the module's arguments
    grad_out: Tensor
    module: nn.Module | None


@dataclass(frozen=True)
class Case:
    name: str
    problem: Problem
    interface: str
    pattern: Pattern
    needs: Needs  # Without any gradient, the case is a forward pass.

    @classmethod
    def of(
        cls, workload: Workload, interface: str, dtype: str, pattern: Pattern, backward: bool, device: str
    ) -> "Case":
        problem = (workload.plain() if interface == "op" else workload).problem(DTYPES[dtype], device)
        return cls(workload.name, problem, interface, pattern, TRAINING if backward else Needs())

    @property
    def backward(self) -> bool:
        return any(self.needs)

    @property
    def device(self) -> str:
        return self.problem.device.type

    @property
    def dtype(self) -> str:
        return next(name for name, dtype in DTYPES.items() if dtype == self.problem.dtypes[0])

    @property
    def half(self) -> bool:
        """Whether the value is in half precision."""
        return self.problem.dtypes[0].itemsize < 4

    @property
    def obstacle(self) -> str:
        """Why the case cannot be compared, or nothing if it can."""
        problem, module = self.problem, self.interface == "module"
        if self.device not in ("cpu", "cuda"):
            return f"only a CPU or a CUDA or ROCm GPU can be timed, and it runs on {self.device}"
        if problem.operator == SCA and problem.points[0] % problem.anchors:
            return "BEVFormer's formulation needs P to be a multiple of Z"
        if module and not problem.traits.softmax:
            return f"{problem.operator} has no module"
        if module and (len(set(problem.points)) > 1 or problem.discrete):
            return "the modules sample bilinearly, with one P for all levels"
        if module and problem.operator == TSA and problem.queries != problem.pixels:
            return "TemporalSelfAttention needs one query for each pixel"
        return ""

    def differentiates(self, name: str) -> bool:
        """Whether one of the inputs gets a gradient."""
        if self.interface == "module":
            return self.backward and name not in CONSTANTS
        return getattr(self.needs, name, False)

    def data(self) -> Data:
        problem = self.problem
        tensors = workloads.inputs(problem, self.pattern)
        inputs = {name: tensor for name, tensor in tensors._asdict().items() if tensor is not None}
        generator = torch.Generator(problem.device).manual_seed(1)
        grad_out = torch.randn(
            problem.output_shape, generator=generator, device=problem.device, dtype=problem.compute_dtype
        )
        if tensors.references is not None:
            # A pixel's centre plus a half-precision offset is often a centre, where the location gradient jumps.
            jitter = torch.rand(tensors.references.shape, generator=generator, device=problem.device)
            inputs["references"] = (tensors.references + 1e-3 * jitter).to(problem.dtypes[1])
        if self.interface != "module" or problem.operator == FUSED:  # BEVFormer's layers end by adding an fp32 query.
            grad_out = grad_out.to(problem.dtypes[0])
        if self.interface != "module":
            return Data(inputs, grad_out, None)
        # Parameters and features are rounded first, so that the reference sees what autocast leaves of them.
        module = _module(problem, self.pattern, generator).to(problem.dtypes[0]).to(problem.compute_dtype)
        return Data(_module_inputs(problem, self.pattern, inputs, generator), grad_out, module)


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
    """Features are at least fp32, as a LayerNorm leaves them under autocast."""

    def features(*shape: int) -> Tensor:
        empty = torch.empty(*shape, problem.output_shape[2], device=problem.device)
        empty.uniform_(-math.sqrt(3), math.sqrt(3), generator=generator)
        return empty.to(problem.dtypes[0]).to(problem.compute_dtype)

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
