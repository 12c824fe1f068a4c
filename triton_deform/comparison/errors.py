"""The fp64 reference of a case, and the error against it."""

import copy
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from triton_deform.comparison.cases import Case, Data
from triton_deform.comparison.implementations import Results, adapt, formulate, prepare
from triton_deform.comparison.peers import GRID_SAMPLE, Levels, grid_sample

CHUNK_ELEMENTS = 2**25  # Sampled channels held at once. A whole fp64 layer would need tens of gigabytes.
# Past these a result is wrong and is not timed. An unrelated result scores 1 or more, and peers that keep locations
# or sums in half precision are far from 0.
FULL_PRECISION_LIMIT, HALF_PRECISION_LIMIT = 1e-3, 0.5
# The location gradient jumps at pixel centres, so wherever a module rounds an offset these have no one right value.
BEHIND_OFFSETS = ("query", "query_pos", "sampling_offsets")


def reference(case: Case, data: Data) -> Results:
    """What `grid_sample` and its surrounding steps give in fp64, from the same rounded inputs."""
    case = replace(case, problem=replace(case.problem, dtypes=(torch.float64,) * 4))
    inputs = {name: x.double() if x.is_floating_point() else x for name, x in data.inputs.items()}
    module = None if data.module is None else copy.deepcopy(data.module).double()
    bind = formulate(case, module, GRID_SAMPLE, _in_chunks)
    step, _ = prepare(case, Data(adapt(case, GRID_SAMPLE, inputs), data.grad_out.double(), module), bind)
    with torch.set_grad_enabled(case.backward):
        results = step()
    if module is None:
        return results
    # TSA's value also feeds the offsets.
    skipped = (*BEHIND_OFFSETS, *(["value"] if case.problem.frames > 1 else []))
    return {name: x for name, x in results.items() if not any(part in skipped for part in name.split("."))}


def limit(case: Case) -> float:
    half = any(dtype.itemsize < 4 for dtype in case.problem.dtypes)
    return HALF_PRECISION_LIMIT if half else FULL_PRECISION_LIMIT


def error(results: Results, expected: Results) -> float:
    """The largest Σ|result − expected| / Σ|expected| over the tensors. It is NaN if any of them is."""
    errors = [
        (results[name].flatten() - exact.flatten()).abs().sum() / exact.abs().sum().clamp(min=1e-30)
        for name, exact in expected.items()
    ]
    return torch.stack(errors).max().item()


def _in_chunks(value: Tensor, levels: Levels, locations: Tensor, weights: Tensor) -> Tensor:
    queries = max(1, CHUNK_ELEMENTS // (weights[:, 0].numel() * value.shape[-1]))
    if queries >= weights.shape[1]:
        return grid_sample(value, levels, locations, weights)
    chunks = zip(locations.split(queries, 1), weights.split(queries, 1), strict=True)
    return torch.cat([checkpoint(grid_sample, value, levels, *chunk, use_reentrant=False) for chunk in chunks], 1)
