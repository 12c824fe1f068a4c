"""What can be counted or timed without a GPU, for triton_deform and deformops. None of it is a speed-up."""

import argparse
import contextlib
import multiprocessing
import os
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor
from tqdm import tqdm

from bench.counting import first_use
from bench.counting.footprint import HEADERS, WORKLOADS, footprint
from triton_deform import accuracy, functional, reference, tuning, workloads
from triton_deform.kernels.config import query_grid
from triton_deform.problem import FORWARD, TRAINING, Needs, Pass, Problem, Tensors
from triton_deform.tuning import candidates
from triton_deform.workloads import Workload

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
Row = list[Any]


def _deformops(problem: Problem) -> accuracy.Operator | None:
    """Its Triton operator with fp32 sums. This skips its dispatcher and checks, which refuse CPU tensors."""
    if find_spec("deformops") is None:
        return None
    from deformops.backends.triton import msda_query_tiled_fp32acc

    assert problem.shapes is not None
    vars(torch.cuda)["device"] = contextlib.nullcontext
    shapes = torch.tensor(problem.shapes, dtype=torch.int32)
    starts = torch.tensor([0, *accumulate(h * w for h, w in problem.shapes[:-1])], dtype=torch.int32)
    return lambda t: msda_query_tiled_fp32acc.forward(t.value, shapes, starts, t.offsets, t.logits)


def machine_code() -> list[Row]:
    """Warp instructions for each sample in the sampling loop, on sm_90."""
    from bench.counting import offline

    driver = offline.activate("sm_90")
    rows: list[Row] = []
    for name, dtype in DTYPES.items():
        problem = workloads.WORKLOADS["detr-encoder"].plain().problem(dtype)
        tensors, grad_out = workloads.inputs(problem), torch.empty(problem.output_shape, dtype=dtype)
        ours, binned = accuracy.operator(problem, "triton"), candidates.heuristic(problem, Pass(True, TRAINING))
        direct = candidates.heuristic_for(problem, Pass(True, TRAINING), "direct")
        for label, call, config in [
            ("ours", ours, binned),
            ("direct", ours, direct),
            ("deformops", _deformops(problem), None),
        ]:
            if call is None:
                rows.append(["deformops is missing", name])
                continue
            driver.launches.clear()
            with tuning.override(backward=config):
                accuracy.evaluate(call, tensors, grad_out, TRAINING)
            launched = {id(kernel): (kernel, programs) for kernel, programs in driver.launches[label == "direct" :]}
            for kernel, programs in launched.values():
                loop, used = offline.sampling_loop(offline.instructions(kernel)), offline.resources(kernel)
                count = len(loop) * kernel.metadata.num_warps / _samples_in_loop(kernel, programs, problem)
                barriers = sum("BAR" in line for line in loop)
                rows.append([f"{label} {kernel.name}", name, round(count, 1), used["REG"], used["STACK"], barriers])
    return rows


def _samples_in_loop(kernel: Any, programs: int, problem: Problem) -> float:
    """How many samples a program handles in one round of its sampling loop."""
    spec = kernel.spec
    if spec is None:  # deformops takes one point of each of its queries.
        return problem.batch * problem.queries * problem.heads / programs
    if kernel.name == "sort_kernel":
        return spec["threads"] * spec["group"]
    return spec["threads"] / spec["lanes"] * (1 if kernel.name == "walk_kernel" else spec["group"] * spec["unroll"])


def host_time() -> list[Row]:
    """Microseconds of Python for a warm decoder call. The driver's own launch, a few more, is not included."""
    from bench.counting import offline

    offline.activate("sm_90").recording = False
    layer = workloads.parse("B=2,Q=9,levels=4x4+3x3+2x2+1x1,box=1")  # A CPU fills buffers that a GPU would.
    plain, fused = layer.plain().problem(), layer.problem()
    calls = [("ms_deform_attn", plain, _bound(plain)), ("fused_ms_deform_attn", fused, _bound(fused))]
    rows = []
    for name, problem, call in [*calls, ("deformops, without its dispatcher", plain, _deformops(plain))]:
        if call is not None:
            tensors, grad_out = workloads.inputs(problem), torch.ones(problem.output_shape)
            leaves = [tensor.requires_grad_() for tensor in (tensors.value, tensors.offsets, tensors.logits)]
            with torch.no_grad():
                inference = _least_us(partial(call, tensors))
            rows.append(
                [
                    name,
                    inference,
                    _least_us(partial(call, tensors)),
                    _least_us(partial(_step, call, tensors, leaves, grad_out)),
                ]
            )
    return rows


def _step(call: accuracy.Operator, tensors: Tensors, leaves: list[Tensor], grad_out: Tensor) -> None:
    torch.autograd.grad(call(tensors), leaves, grad_out)


def _bound(problem: Problem) -> accuracy.Operator:
    operator = partial(getattr(functional, problem.operator), backend="triton")
    return lambda t: operator(t.value, problem.shapes, *t[1 + (t.references is None) : 4])


def _least_us(call: Callable[[], Any]) -> float:
    return round(min(timeit.repeat(call, number=200, repeat=15)) / 200 * 1e6, 1)


def atomic_rows(layer: Workload) -> float:
    """Rows that the binned backward adds atomically for each sample, counted as its kernels run for one head."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.interpreter import interpreter_builder as builder

    from triton_deform.kernels import binned, passes, signature

    problem = replace(layer, heads=1, channels=8).problem()
    tensors, added, atomic = workloads.inputs(problem), [], builder.create_atomic_rmw

    def counted(operation: Any, pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
        added.append(int((mask.data != 0).sum()) * (values.data.dtype.kind == "f"))
        return atomic(operation, pointers, values, mask, *rest)

    builder.create_atomic_rmw = counted
    # The interpreter's time goes by the number of programs, and one head must not be cut into parts.
    large = tuning.Config(queries=1024, warps=16, chunks=2)
    vars(binned).update(_SORT=large, _WALK=large, MOST_PARTS=1)
    config = tuning.Config(algorithm="binned", block=64)
    backward = passes.Backward(signature.Signature(problem, tensors), config, Needs(value=True), deterministic=False)
    assert backward.binned is not None
    backward.binned(tensors, torch.ones(problem.output_shape), torch.zeros(tensors.value.shape))
    pairs = problem.batch * problem.views * problem.queries if tensors.visible is None else int(tensors.visible.sum())
    return sum(added) / problem.channels / (pairs * problem.samples)


def distinct_rows(layer: Workload, queries: int, band: int) -> float:
    """The distinct value rows that a program of `queries` queries reads for each sample, modelled for one sample."""
    problem = replace(layer, batch=1, channels=1).problem()
    _, references, offsets, _, visible, *_ = problem.canonical(workloads.inputs(problem))
    assert problem.shapes is not None and references is not None
    grid, order, first = query_grid(problem), [], 0
    for height, width in [(1, problem.queries)] if grid is None else [grid] if grid else problem.shapes:
        order += [rows.T.flatten() for rows in (first + torch.arange(height * width)).view(height, width).split(band)]
        first += height * width
    owner = (torch.cat(order).argsort() // queries)[:, None] * problem.heads + torch.arange(problem.heads)
    distinct = samples = 0
    for view in range(problem.views):
        seen = slice(None) if visible is None else visible[0, view]
        locations = reference.locate(problem, references[:, view], offsets[:, :, :, view % problem.frames])[0, seen]
        for (height, width), level in zip(problem.shapes, locations.split(problem.points, 2), strict=True):
            corner = (level * torch.tensor([width, height]) - 0.5).floor().long()
            x, y = (corner[..., None, :] + torch.tensor([[0, 0], [1, 0], [0, 1], [1, 1]])).unbind(-1)
            rows = (owner[seen][..., None, None] * height + y) * width + x
            distinct += len(rows[(x >= 0) & (x < width) & (y >= 0) & (y < height)].unique())
            samples += level[..., 0].numel()
    return distinct / samples


def traffic(layer: Workload) -> Row:
    config = candidates.heuristic(layer.problem(), FORWARD)
    return [
        layer.name,
        atomic_rows(layer),
        distinct_rows(layer, config.queries, config.band),
        distinct_rows(layer, 32, 1),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.counts", description=__doc__)
    default = [workloads.WORKLOADS["detr-encoder"]]
    parser.add_argument("workloads", nargs="*", type=workloads.parse, default=default, help="to count rows for")
    layers = parser.parse_args().workloads
    os.environ["TRITON_INTERPRET"] = "0"

    def isolated(job: Callable[..., Any], *arguments: Any) -> Any:
        """Each job changes Triton for its whole process."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(job, *arguments).result()

    def show(title: str | None, rows: list[Row], *headers: str) -> None:
        print(title, tabulate(rows, headers, "github", floatfmt=".3g"), "", sep="\n\n", flush=True)

    show(
        machine_code.__doc__,
        isolated(machine_code),
        "Kernel",
        "dtype",
        "Instructions",
        "Registers",
        "Spilled",
        "Barriers",
    )
    show(footprint.__doc__, isolated(footprint), *HEADERS)
    show(
        first_use.first_use.__doc__,
        [isolated(first_use.first_use, dtype) for dtype in DTYPES.values()],
        *first_use.HEADERS,
    )
    rows = [isolated(first_use.search_memory, name) for name in WORKLOADS]
    show(first_use.search_memory.__doc__, rows, *first_use.MEMORY_HEADERS)
    show(host_time.__doc__, isolated(host_time), "Call", "no_grad", "Forward", "Forward + backward")
    rows = [isolated(traffic, layer) for layer in tqdm(layers, "running the kernels in the interpreter", disable=None)]
    title = "Rows for each sample, local pattern. Direct atomics, ours and deformops', add up to 4."
    show(title, rows, "Workload", "Atomic, binned", "Read, ours", "Read, deformops")


if __name__ == "__main__":
    main()
