"""One row: check an implementation against the reference, then time it."""

import functools
import math
import platform
from dataclasses import replace

import torch

from triton_deform.comparison import errors, meters
from triton_deform.comparison.cases import PASSES, Case, Data
from triton_deform.comparison.implementations import DETERMINISTIC, FORCED, Implementation, Results, adapt, prepare
from triton_deform.comparison.results import CPU, Row
from triton_deform.problem import SCA, Pass
from triton_deform.tuning import candidates, override

ROTATION_BYTES = 2**28  # Several times the largest L2 cache, so that no step finds its inputs there.
MAX_SETS = {"cuda": 64, "cpu": 2}
UNCAPTURED = "gpu_us leaves out the search for each camera's queries"


def device_name(device: torch.device | str) -> str:
    if torch.device(device).type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{CPU} {platform.machine()} {torch.backends.cpu.get_cpu_capability()} (threads={torch.get_num_threads()})"


def blank_row(case: Case, implementation: Implementation, note: str = "") -> Row:
    peer, device = implementation.peer, case.problem.device
    half = peer is not None and case.needs.value and case.half and peer.half_sums(device)
    labels = (case.name, case.pattern, case.interface, PASSES[case.backward], case.dtype, implementation.name)
    return Row(device_name(device), *labels, "half" if half else "fp32", note=note)


def measure(case: Case, implementation: Implementation, seconds: float) -> Row:
    """Each timing takes about `seconds`."""
    if implementation.peer is not None and (refusal := implementation.peer.refusal(case.problem)):
        return blank_row(case, implementation, f"unsupported: {refusal}")
    with meters.one_stream(case.problem.device):
        data, expected = _checked_data(case)
        algorithm = FORCED.get(implementation.mode)
        forced = candidates.heuristic_for(case.problem, Pass(True, case.needs), algorithm) if algorithm else None
        with torch.set_grad_enabled(case.backward), override(backward=forced):
            if implementation.mode != DETERMINISTIC:
                return _measure(case, implementation, data, expected, seconds)
            torch.use_deterministic_algorithms(True)
            try:
                return _measure(case, implementation, data, expected, seconds)
            finally:
                torch.use_deterministic_algorithms(False)


@functools.lru_cache(maxsize=1)
def _checked_data(case: Case) -> tuple[Data, Results]:
    data = case.data()
    return data, errors.reference(case, data)


def _measure(case: Case, implementation: Implementation, data: Data, expected: Results, seconds: float) -> Row:
    row, peer = blank_row(case, implementation), implementation.peer
    if peer is not None:
        data = data._replace(inputs=adapt(case, peer, data.inputs))
        if case.interface == "op" and peer.takes_logits:  # It returns the logits' gradient, not the weights'.
            expected = {name: tensor for name, tensor in expected.items() if name != "logits"}
    bind = implementation.binder(case, data.module)
    first = prepare(case, data, bind)
    results = first[0]()
    error, needed = errors.error(results, expected), _needed_bytes(results)
    del results
    if not error <= errors.limit(case):
        return replace(row, rel_error=error, note="failed: wrong result")

    size = sum(tensor.nbytes for tensor in data.inputs.values())
    count = min(max(2, math.ceil(ROTATION_BYTES / size)), MAX_SETS[case.device])
    whole, capturable = zip(first, *(prepare(case, data, bind) for _ in range(count - 1)), strict=True)
    for step in whole:
        step()
    wall, host = meters.wall_times(whole, case.device, seconds)
    row = replace(
        row,
        wall_us=wall,
        peak_mb=meters.peak_bytes(whole[0], case.device) / 1e6,
        rel_error=error,
        needed_mb=None if case.interface == "module" else needed / 1e6,
    )
    if case.device == "cpu":
        return row
    replays = min(max(5, round(seconds * 1e6 / (wall * count))), 100)
    note = UNCAPTURED if peer is not None and case.problem.operator == SCA else ""
    return replace(row, gpu_us=meters.gpu_time(capturable, replays), host_us=host, note=note)


def _needed_bytes(results: Results) -> int:
    """The output, the gradients and, for a half-precision value, its gradient's fp32 accumulator."""
    grad_value = results.get("value")
    accumulator = 4 * grad_value.numel() if grad_value is not None and grad_value.element_size() < 4 else 0
    return accumulator + sum(tensor.nbytes for tensor in results.values())
