"""One search for one pass, from its candidates to its stored result. Importing this file imports Triton."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from tqdm import tqdm

from triton_deform.kernels.compiling import compile_together
from triton_deform.kernels.config import Config
from triton_deform.problem import Pass, Problem
from triton_deform.tuning import candidates, search, store, trials
from triton_deform.tuning.search import Result, Timer
from triton_deform.tuning.trials import Call, Trial

FORWARD_SECONDS, BACKWARD_SECONDS = 5.0, 10.0  # for the search on first use

_log = logging.getLogger("triton_deform")


def first_use(call: Call, pass_: Pass, gpu: str, start: store.Entry | None) -> Config | None:
    """A short search. It finishes `start` if that is an unfinished one, and otherwise just tries its config early."""
    heuristic, *others = candidates.candidates(call.problem, pass_)
    if start is None:
        configs, least = [heuristic, *others], 2
    elif start.untried:
        configs, least = [heuristic, start.config, *start.untried], 3
    else:
        configs, least = [heuristic, *others[:1], start.config, *others], 2
    budget = BACKWARD_SECONDS if pass_.backward else FORWARD_SECONDS
    # A new thread has none of the caller's modes: vmap, for one, forbids random numbers.
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(_search, call, pass_, configs, budget, least=least).result()
    if result is None:
        return None
    _save(gpu, call.problem, pass_, result)
    later = f", and a later run will try {len(result.untried)} more" if result.untried else ""
    _log.warning("triton_deform tuned %s%s", describe_result(call.problem, pass_, result), later)
    return result.config


def wide(
    call: Call, pass_: Pass, gpu: str | None, stored: store.Entry | None, budget: float, timer: Timer | None
) -> Result | None:
    """A long search, which is stored if it ran on a GPU. Returns None if memory ran out."""
    configs = candidates.candidates(call.problem, pass_, wide=True)
    if stored is not None:
        configs.insert(2, stored.config)  # A short search must not lose a long one's find.
    result = _search(call, pass_, configs, budget, timer, least=2 if stored is None else 3, progress=True)
    if gpu is not None and result is not None:
        short = candidates.candidates(call.problem, pass_)
        _save(gpu, call.problem, pass_, result._replace(untried=tuple(c for c in result.untried if c in short)))
    return result


def _search(
    call: Call,
    pass_: Pass,
    configs: Sequence[Config],
    budget: float,
    timer: Timer | None = None,
    least: int = 2,
    progress: bool = False,
) -> Result | None:
    device, configs = call.problem.device, list(dict.fromkeys(configs))
    name = "backward" if pass_.backward else "forward"
    try:
        with (
            torch.cuda.device(device.index if device.type == "cuda" else -1),
            tqdm(desc=name, total=len(configs), leave=False, disable=None if progress else True) as bar,
        ):

            def prepare(batch: list[Trial]) -> None:
                compile_together(batch, device, search.compile_threads())
                bar.update(len(batch))

            return search.search(trials.trials(call, pass_), configs, timer or search.gpu_timer, budget, prepare, least)
    except torch.OutOfMemoryError:
        key = candidates.key(call.problem, pass_)
        _log.warning("triton_deform has too little memory to tune [%s], and uses its heuristic.", key)
        return None


def _save(gpu: str, problem: Problem, pass_: Pass, result: Result) -> None:
    entry, times = store.Entry(result.config, result.untried), (round(result.us, 2), round(result.heuristic_us, 2))
    store.write(store.user_table(gpu), gpu, candidates.key(problem, pass_), entry, us=times[0], heuristic_us=times[1])


def describe_result(problem: Problem, pass_: Pass, result: Result) -> str:
    gain = f"{result.heuristic_us / result.us:.2f}× the heuristic"
    return f"[{candidates.key(problem, pass_)}]: {result.us:.1f} µs, {gain}, best of {result.tried} ({result.config})"
