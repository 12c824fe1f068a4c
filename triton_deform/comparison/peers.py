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
from triton_deform.workloads import Workload


class Levels:
    """The level tables, made once as a model would.

    The peers' kernels take one P. Unequal counts are met at no cost by listing a level several times: 3, 6 and 3
    points become four rows of 3.
    """

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.shapes, self.points, self.step = workload.shapes, workload.points, math.gcd(*workload.points)
        rows = [level for level, count in enumerate(self.points) for _ in range(count // self.step)]
        self.count = len(rows)
        self.rows = torch.tensor(rows, device=device)
        self.table = torch.tensor(self.shapes, device=device)[self.rows]
        self.starts = torch.tensor([0, *accumulate(h * w for h, w in self.shapes)], device=device)[self.rows]
        self.sizes = self.table.flip(1)[:, None].float()  # (W, H)
        self.box_steps = 2.0 * torch.tensor(self.points, device=device)[self.rows, None, None]


# value (B, S, M, D), levels, locations (B, Q, M, L, P, 2) and weights (B, Q, M, L, P) to (B, Q, M·D)
Kernel = Callable[[Tensor, Levels, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Peer:
    name: str
    load: Callable[[], Kernel]
    gpu_only: bool = False
    takes_logits: bool = False  # The softmax is inside the kernel.
    narrow_weights: bool = False  # Weights come in value's dtype instead of fp32.
    half_sums: Callable[[torch.device], bool] = lambda device: False  # of a half-precision value's gradient
    refusal: Callable[[Workload], str] = lambda workload: ""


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


def _stock() -> Kernel:
    from torch_ms_deform_attn import ms_deform_attn

    def kernel(value: Tensor, levels: Levels, locations: Tensor, weights: Tensor) -> Tensor:
        return ms_deform_attn(value.float(), levels.table, levels.starts, locations, weights, 64).to(value.dtype)

    return kernel


def _dcnv4() -> Kernel:
    from DCNv4 import FlashDeformAttnFunction

    apply = torch.compiler.disable(FlashDeformAttnFunction.apply)  # Dynamo would unroll its Python loops over B·Q.

    def kernel(value: Tensor, levels: Levels, locations: Tensor, logits: Tensor) -> Tensor:
        # It wants one dtype throughout, and has no bf16 backward.
        dtype = torch.float32 if value.dtype == torch.bfloat16 and value.requires_grad else value.dtype
        points = torch.cat([locations.flatten(3).to(dtype), logits.flatten(3).to(dtype)], -1)
        return apply(value.to(dtype), levels.table, levels.starts, points, 64, levels.step).to(value.dtype)

    return kernel


def _dcnv4_refusal(workload: Workload) -> str:
    step = math.gcd(*workload.points)
    fits = step in (4, 8) and sum(workload.points) // step <= 5 and workload.channels % 8 == 0
    return "" if fits else "needs P of 4 or 8, at most 5 levels and D a multiple of 8"


def grid_sample(value: Tensor, levels: Levels, locations: Tensor, weights: Tensor) -> Tensor:
    """It samples in the locations' dtype, as it does under autocast."""
    wide = value.to(locations.dtype)
    out = reference.sample(wide, levels.shapes, locations.flatten(3, 4), weights.flatten(3), levels.points)
    return out.to(value.dtype)


def _deformops_peer(**options: str) -> Peer:
    fp32_sums = "backend" in options
    return Peer(
        "-".join(["deformops", *options.values()]),
        functools.partial(_deformops, **options),
        gpu_only=fp32_sums,
        takes_logits="method" in options,
        narrow_weights=True,
        half_sums=lambda device: not fp32_sums and _deformops_half_sums(device),
    )


STOCK = Peer("stock", _stock)
GRID_SAMPLE = Peer("grid_sample", lambda: grid_sample)
PEERS = {
    peer.name: peer
    for peer in (
        _deformops_peer(),
        _deformops_peer(method="softmax"),
        _deformops_peer(backend="triton"),
        _deformops_peer(backend="triton", method="softmax"),
        STOCK,
        Peer("dcnv4", _dcnv4, gpu_only=True, takes_logits=True, narrow_weights=True, refusal=_dcnv4_refusal),
        GRID_SAMPLE,
    )
}


def absence(name: str, device: str) -> str:
    """Why a peer cannot run at all, or nothing if it can."""
    if PEERS[name].gpu_only and device == "cpu":
        return "needs a GPU"
    try:
        PEERS[name].load()
    except ImportError as error:
        return f"missing ({error})"
    return ""
