"""Where a call's config comes from. Settings hold for the whole process, since autograd has its own threads."""

import logging
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from tqdm import tqdm

from triton_deform.checks import check_levels
from triton_deform.kernels.config import Config
from triton_deform.problem import Pass, Problem, Tensors
from triton_deform.tuning import candidates, store

if TYPE_CHECKING:
    from triton_deform.tuning.search import Result, Timer

FORWARD_SECONDS, BACKWARD_SECONDS = 5.0, 10.0  # for the search on first use

generation = 0  # Plans choose again when this changes.

_log = logging.getLogger("triton_deform")
_searching = threading.Lock()
_chosen: dict[tuple[Path, str], Config] = {}
_overrides: dict[bool, Config | None] = {False: None, True: None}  # by whether the pass is backward
_autotune: bool | None = None
_recorded: dict[tuple[torch.device, str], tuple[Problem, Pass, bool]] | None = None


def choose(problem: Problem, tensors: Tensors, pass_: Pass, deterministic: bool) -> tuple[Config, bool]:
    """The config for a pass, and whether later calls may keep it."""
    if (forced := _overrides[pass_.backward]) is not None:
        return forced, True
    fallback, gpu = candidates.heuristic(problem, pass_, deterministic), gpu_name(problem.device)
    if deterministic or gpu is None:
        return fallback, True
    key, table = candidates.key(problem, pass_), store.user_table(gpu)
    capturing = is_capturing()
    if _recorded is not None and not capturing and (readable := _with_shapes(problem, tensors)):
        _recorded.setdefault((problem.device, key), (readable, pass_, problem.shapes is None))
    with _searching:
        config = (
            _chosen.get((table, key)) or store.read(table).get(key) or store.read(store.shipped_table(gpu)).get(key)
        )
        if config is None:
            if not _searches_allowed():
                return fallback, True
            if capturing or (readable := _with_shapes(problem, tensors)) is None:
                return fallback, False
            config = _first_use(readable, pass_, problem.shapes is None) or fallback
        _chosen[table, key] = config
    return config, True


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


def _with_shapes(problem: Problem, tensors: Tensors) -> Problem | None:
    """A search may wait for the GPU. It cannot use shapes that do not describe the value."""
    if tensors.shapes is None or problem.shapes is not None:
        return problem
    shapes = tuple((height, width) for height, width in tensors.shapes.tolist())
    try:
        check_levels(shapes, None, problem.pixels)
    except ValueError:
        return None
    return replace(problem, shapes=shapes)


def _first_use(problem: Problem, pass_: Pass, gpu_shapes: bool) -> Config | None:
    budget = BACKWARD_SECONDS if pass_.backward else FORWARD_SECONDS
    # A new thread has none of the caller's modes: vmap, for one, forbids random numbers.
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(tune_pass, problem, pass_, budget, wide=False, gpu_shapes=gpu_shapes).result()
    if result is not None:
        _log.warning("triton_deform tuned %s", describe_result(problem, pass_, result))
    return result and result.config


def describe_result(problem: Problem, pass_: Pass, result: "Result") -> str:
    gain = f"{result.heuristic_us / result.us:.2f}× the heuristic"
    return f"[{candidates.key(problem, pass_)}]: {result.us:.1f} µs, {gain}, best of {result.tried} ({result.config})"


def tune_pass(
    problem: Problem,
    pass_: Pass,
    budget: float,
    wide: bool = True,
    timer: "Timer | None" = None,
    gpu_shapes: bool = False,
) -> "Result | None":
    """Search one pass and, on a GPU, store the result. Returns None if memory ran out."""
    from triton_deform.tuning import search

    key, gpu = candidates.key(problem, pass_), gpu_name(problem.device)
    configs = candidates.candidates(problem, pass_, wide)
    if gpu is not None and (stored := store.read(store.user_table(gpu)).get(key)) is not None:
        configs = list(dict.fromkeys([configs[0], stored, *configs]))  # A short search must not lose a long one's find.
    try:
        with (
            torch.cuda.device(problem.device.index if problem.device.type == "cuda" else -1),
            tqdm(
                configs, "backward" if pass_.backward else "forward", leave=False, disable=None if wide else True
            ) as progress,
        ):
            trials = search.trials(problem, pass_, gpu_shapes)
            result = search.search(trials, progress, timer or search.gpu_timer, budget)
    except torch.OutOfMemoryError:
        _log.warning("triton_deform has too little memory to tune [%s], and uses its heuristic.", key)
        return None
    if gpu is not None:
        table = store.user_table(gpu)
        store.write(table, gpu, key, result.config, us=round(result.us, 2), heuristic_us=round(result.heuristic_us, 2))
        _chosen[table, key] = result.config
        if wide:
            _invalidate()
    return result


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
    """Use these configs for every pass that runs inside the block."""
    for name, config in (("forward", forward), ("backward", backward)):
        if config is not None and not isinstance(config, Config):
            raise TypeError(f"{name} must be a triton_deform.tuning.Config, got {config!r}")
    before = dict(_overrides)
    _overrides.update({False: forward or before[False], True: backward or before[True]})
    _invalidate()
    try:
        yield
    finally:
        _overrides.update(before)
        _invalidate()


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
    for (_, key), (problem, pass_, gpu_shapes) in calls.items():
        if (result := tune_pass(problem, pass_, budget, gpu_shapes=gpu_shapes)) is not None:
            results[key] = result
            tqdm.write(describe_result(problem, pass_, result))
