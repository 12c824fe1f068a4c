"""Other people's kernels for the plain operator, behind one signature. Each is imported only when it is loaded."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from triton_deform import reference
from triton_deform.problem import Problem
from triton_deform.workloads import Workload

NEEDS_GPU = "needs a GPU"


class Levels:
    """The level tables, made once as a model would.

    The peers' kernels take one P. Unequal counts are met at no cost by listing a level several times: 3, 6 and 3
    points become four rows of 3.
    """

    def __init__(self, layer: Workload | Problem, device: torch.device) -> None:
        assert layer.shapes is not None
        self.shapes, self.points, self.step = layer.shapes, layer.points, math.gcd(*layer.points)
        self.discrete = layer.discrete
        rows = [level for level, count in enumerate(self.points) for _ in range(count // self.step)]
        self.count = len(rows)
        self.rows = torch.tensor(rows, device=device)
        self.table = torch.tensor(self.shapes, device=device)[self.rows]
        self.starts = torch.tensor([0, *accumulate(h * w for h, w in self.shapes)], device=device)[self.rows]
        self.sizes = self.table.flip(1)[:, None].float()  # (W, H)
        self.box_steps = torch.tensor(self.points, device=device)[self.rows, None, None] / layer.offset_scale


# value (B, S, M, D), levels, locations (B, Q, M, L, P, 2) and weights (B, Q, M, L, P) to (B, Q, M·D)
Kernel = Callable[[Tensor, Levels, Tensor, Tensor], Tensor]


def _bilinear_only(problem: Problem) -> str:
    return "it has no discrete sampling" if problem.discrete else ""


@dataclass(frozen=True)
class Peer:
    name: str
    load: Callable[[], Kernel]
    install: str = ""  # the commands that install it
    gpu_only: bool = False
    takes_logits: bool = False  # The softmax is inside the kernel.
    narrow_weights: bool = False  # Weights come in value's dtype instead of fp32.
    half_sums: Callable[[torch.device], bool] = lambda device: False  # of a half-precision value's gradient
    refusal: Callable[[Problem], str] = _bilinear_only


def _deformops(**options: Any) -> Kernel:
    from deformops.registry import Backend, msda

    if "backend" in options:
        options["backend"] = Backend(options["backend"])
        msda.load(options["backend"])  # Its lazy loading takes a lock, which would break a compiled graph.

    def kernel(value: Tensor, levels: Levels, locations: Tensor, weights: Tensor) -> Tensor:
        return msda(value, levels.table, levels.starts, locations, weights, **options)

    return kernel


def _deformops_half_sums(device: torch.device) -> bool:
    return device.type == "cpu" or torch.cuda.get_device_capability(device) >= (9, 0)


def _original(operator: Callable[..., Tensor]) -> Kernel:
    """Deformable DETR's kernel. It takes one dtype, so the value is widened instead of rounding the locations."""

    def kernel(value: Tensor, levels: Levels, locations: Tensor, weights: Tensor) -> Tensor:
        step = len(value)  # With the whole batch as `im2col_step`, any B works and takes one launch.
        return operator(value.to(locations.dtype), levels.table, levels.starts, locations, weights, step).to(
            value.dtype
        )

    return kernel


def _stock() -> Kernel:
    from torch_ms_deform_attn import ms_deform_attn

    return _original(ms_deform_attn)


def _mmcv() -> Kernel:
    from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction

    return _original(
        torch.compiler.disable(MultiScaleDeformableAttnFunction.apply)
    )  # Dynamo cannot trace its extension.


def _dcnv4() -> Kernel:
    from DCNv4 import FlashDeformAttnFunction

    apply = torch.compiler.disable(FlashDeformAttnFunction.apply)  # Dynamo would unroll its Python loops over B·Q.

    def kernel(value: Tensor, levels: Levels, locations: Tensor, logits: Tensor) -> Tensor:
        # It wants one dtype throughout, and has no bf16 backward.
        dtype = torch.float32 if value.dtype == torch.bfloat16 and value.requires_grad else value.dtype
        points = torch.cat([locations.flatten(3).to(dtype), logits.flatten(3).to(dtype)], -1)
        return apply(value.to(dtype), levels.table, levels.starts, points, 64, levels.step).to(value.dtype)

    return kernel


def _dcnv4_refusal(problem: Problem) -> str:
    step = math.gcd(*problem.points)
    fits = step in (4, 8) and problem.samples // step <= 5 and problem.channels % 8 == 0
    return _bilinear_only(problem) if fits else "it needs P of 4 or 8, at most 5 levels and D a multiple of 8"


def grid_sample(value: Tensor, levels: Levels, locations: Tensor, weights: Tensor) -> Tensor:
    """It samples in the locations' dtype, as it does under autocast."""
    wide = value.to(locations.dtype)
    out = reference.sample(
        wide, levels.shapes, locations.flatten(3, 4), weights.flatten(3), levels.points, levels.discrete
    )
    return out.to(value.dtype)


def _deformops_peer(**options: str) -> Peer:
    fp32_sums = "backend" in options
    return Peer(
        "-".join(["deformops", *options.values()]),
        functools.partial(_deformops, **options),
        "pip install deformops==3.0.1  # needs Python 3.12 and torch 2.11",
        gpu_only=fp32_sums,
        takes_logits="method" in options,
        narrow_weights=True,
        half_sums=lambda device: not fp32_sums and _deformops_half_sums(device),
    )


def _from_source(requirement: str) -> str:
    return f'pip install "setuptools>=77" wheel ninja && pip install --no-build-isolation {requirement}'


STOCK = Peer("stock", _stock, _from_source("torch-ms-deform-attn==0.1.1"))
GRID_SAMPLE = Peer("grid_sample", lambda: grid_sample, refusal=lambda problem: "")
PEERS = {
    peer.name: peer
    for peer in (
        _deformops_peer(),
        _deformops_peer(method="softmax"),
        _deformops_peer(backend="triton"),
        _deformops_peer(backend="triton", method="softmax"),
        STOCK,
        Peer("mmcv", _mmcv, "pip install openmim && mim install mmcv  # mmcv-lite has no kernel", gpu_only=True),
        Peer(
            "dcnv4",
            _dcnv4,
            _from_source("DCNv4==1.0.0.post2"),
            gpu_only=True,
            takes_logits=True,
            narrow_weights=True,
            refusal=_dcnv4_refusal,
        ),
        GRID_SAMPLE,
    )
}


def absence(name: str, device: str) -> str:
    """Why a peer cannot run at all, or nothing if it can. A broken installation raises its own error."""
    if PEERS[name].gpu_only and device == "cpu":
        return NEEDS_GPU
    try:
        PEERS[name].load()
    except ModuleNotFoundError as error:
        return f"not installed ({error})"
    return ""
