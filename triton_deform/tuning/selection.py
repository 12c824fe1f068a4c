"""Where a call's config comes from. Settings hold for the whole process, since autograd has its own threads."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from tqdm import tqdm

from triton_deform.kernels.config import Config
from triton_deform.problem import Pass, Problem
from triton_deform.tuning import candidates, store

if TYPE_CHECKING:
    from triton_deform.tuning.search import Result, Timer
    from triton_deform.tuning.trials import Call

generation = 0  # Plans choose again when this changes.

_log = logging.getLogger("triton_deform")
_searching = threading.Lock()
_chosen: dict[Path | str, dict[str, store.Entry]] = {}  # by table, or by GPU if it has none, and then by key
_overrides: dict[object, tuple[Config | None, Config | None]] = {}  # forward and backward, for each open block
_autotune: bool | None = None
_recorded: dict[tuple[torch.device, str], tuple["Call", Pass]] | None = None


def choose(problem: Problem, pass_: Pass, deterministic: bool, read_call: Callable[[], "Call"]) -> tuple[Config, bool]:
    """The config for a pass, and whether later calls may keep it. `read_call` may wait for the GPU."""
    for forced in reversed(list(_overrides.values())):
        if (config := forced[pass_.backward]) is not None:
            return config, True
    fallback, gpu = candidates.heuristic(problem, pass_, deterministic), gpu_name(problem.device)
    if deterministic or gpu is None:
        return fallback, True
    key, capturing = candidates.key(problem, pass_), is_capturing()
    if _recorded is not None and not capturing and (problem.device, key) not in _recorded:
        _recorded[problem.device, key] = read_call(), pass_
    with _searching:
        chosen = _chosen_for(gpu)
        if key not in chosen:
            entry = _serving(problem, pass_, _known(gpu))
            if entry is None or entry.untried:
                if capturing or not _searches_allowed():
                    return fallback if entry is None else entry.config, not (capturing and _searches_allowed())
                entry = store.Entry(_search(read_call(), pass_, gpu, entry) or (entry.config if entry else fallback))
            chosen[key] = entry
        return chosen[key].config, True


def _chosen_for(gpu: str) -> dict[str, store.Entry]:
    return _chosen.setdefault(store.user_table(gpu) or gpu, {})


def _known(gpu: str) -> dict[str, store.Entry]:
    return store.read(store.shipped_table(gpu)) | store.read(store.user_table(gpu)) | _chosen_for(gpu)


def _serving(problem: Problem, pass_: Pass, known: dict[str, store.Entry]) -> store.Entry | None:
    """The call's own entry, or else the nearest of a bucket that has the same candidates."""
    own = candidates.candidates(problem, pass_)
    for bucket in candidates.nearest_buckets(problem):
        entry = known.get(candidates.key(problem, pass_, bucket))
        if entry is not None and candidates.candidates(problem, pass_, bucket=bucket) == own:
            return entry
    return None


def _search(call: "Call", pass_: Pass, gpu: str, unfinished: store.Entry | None) -> Config | None:
    """Search on first use, unless another process does so first. Nothing that goes wrong here stops the call."""
    problem = call.problem
    try:
        from triton_deform.tuning import jobs

        with store.turn_to_search(store.user_table(gpu)):
            known = _known(gpu)
            if (entry := _serving(problem, pass_, known)) is not None and entry != unfinished:
                return entry.config
            keys = (candidates.key(problem, pass_, bucket) for bucket in candidates.nearest_buckets(problem))
            neighbour = next((store.Entry(known[key].config) for key in keys if key in known), None)
            return jobs.first_use(call, pass_, gpu, unfinished or neighbour)
    except Exception as error:  # If the kernels themselves are at fault, the call will raise that next.
        key = candidates.key(problem, pass_)
        _log.warning("triton_deform could not tune [%s], and goes on untuned: %s: %s", key, type(error).__name__, error)
        return None


def gpu_name(device: torch.device) -> str | None:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


def is_capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


def _searches_allowed() -> bool:
    if _recorded is not None:
        return False
    if _autotune is not None:
        return _autotune
    return os.environ.get("TRITON_DEFORM_AUTOTUNE", "").strip().lower() not in ("0", "false", "off", "no")


def _invalidate() -> None:
    global generation
    generation += 1


def set_autotune(enabled: bool | None) -> None:
    """Switch the search on first use on or off. None leaves it to TRITON_DEFORM_AUTOTUNE. Tables still serve."""
    global _autotune
    _autotune = enabled
    _invalidate()


@contextmanager
def override(forward: Config | None = None, backward: Config | None = None) -> Iterator[None]:
    """Use these configs for every pass that runs inside the block. Of several open blocks, the latest wins."""
    for name, config in (("forward", forward), ("backward", backward)):
        if config is not None and not isinstance(config, Config):
            raise TypeError(f"{name} must be a triton_deform.tuning.Config, got {config!r}")
    block = object()
    _overrides[block] = forward, backward
    _invalidate()
    try:
        yield
    finally:
        del _overrides[block]
        _invalidate()


def tune_pass(call: "Call", pass_: Pass, budget: float, timer: "Timer | None" = None) -> "Result | None":
    """Search one pass widely and, on a GPU, store and use the result. Returns None if memory ran out."""
    from triton_deform.tuning import jobs

    gpu = gpu_name(call.problem.device)
    serving = None if gpu is None else _serving(call.problem, pass_, _known(gpu))
    result = jobs.wide(call, pass_, gpu, serving, budget, timer)
    if gpu is not None and result is not None:
        _chosen_for(gpu)[candidates.key(call.problem, pass_)] = store.Entry(result.config)
        _invalidate()
    return result


@contextmanager
def tune(budget: float = 60.0) -> Iterator[dict[str, "Result"]]:
    """Note the passes that run on a GPU inside the block, and search each for up to `budget` seconds when it ends.

    It yields a dictionary that then holds the results by key. Each is stored as soon as it is found.
    """
    global _recorded
    if _recorded is not None:
        raise RuntimeError("tune() is already recording")
    calls = _recorded = {}
    results: dict[str, Result] = {}
    _invalidate()
    try:
        yield results
    finally:
        _recorded = None
        _invalidate()
    if not calls:
        _log.warning(
            "triton_deform has nothing to tune: no call ran on a GPU, without an override or deterministic mode."
        )
        return
    from triton_deform.tuning.jobs import describe_result

    for (_, key), (call, pass_) in calls.items():
        if (result := tune_pass(call, pass_, budget)) is not None:
            results[key] = result
            tqdm.write(describe_result(call.problem, pass_, result))
