"""Finding the fastest of some configs within a budget."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import triton.testing

from triton_deform.kernels.config import Config
from triton_deform.tuning.trials import Digest, Trial, agree, digests

Timer = Callable[[Trial], float]  # microseconds
MARGIN = 0.98  # A config must beat the best so far by more than a timing's noise.
MOST_THREADS = 8  # More would only wait for the GIL, which about a fifth of a compilation holds.

_log = logging.getLogger("triton_deform")


class Result(NamedTuple):
    config: Config
    us: float
    heuristic_us: float
    tried: int
    untried: tuple[Config, ...] = ()  # those that the budget had no room for


def gpu_timer(trial: Trial) -> float:
    return 1000 * triton.testing.do_bench(trial, warmup=3, rep=20, return_mode="median")


def compile_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MOST_THREADS)


def search(
    trial_for: Callable[[Config], Trial],
    configs: Sequence[Config],
    timer: Timer,
    budget: float,
    prepare: Callable[[list[Trial]], object] = lambda trials: None,
    least: int = 2,
    clock: Callable[[], float] = time.monotonic,
) -> Result:
    """The fastest config whose result is that of the first, which is the heuristic.

    Configs go in batches of one for each core, which `prepare` compiles together. The first batch has at least
    `least`. After it, no batch is begun that would end past `budget` seconds if it took as long as the last.
    """
    start, size = clock(), compile_threads()
    waiting, batch_size = list(configs), max(size, least)
    best, expected = Result(configs[0], 0, 0, 0), list[Digest]()
    while waiting:
        began, batch, waiting = clock(), waiting[:batch_size], waiting[batch_size:]
        trials = [trial_for(config) for config in batch]
        prepare(trials)
        for config, trial in zip(batch, trials, strict=True):
            best = best._replace(tried=best.tried + 1)
            if best.tried == 1:
                expected, us = digests(trial()), timer(trial)
                best = best._replace(us=us, heuristic_us=us)
            elif _is_right(config, trial, expected) and (us := timer(trial)) < MARGIN * best.us:
                best = best._replace(config=config, us=us)
        now, batch_size = clock(), size
        if (now - start) + (now - began) > budget:
            break
    return best._replace(untried=tuple(waiting))


def _is_right(config: Config, trial: Trial, expected: list[Digest]) -> bool:
    try:
        right = agree(digests(trial()), expected)
    except triton.runtime.errors.OutOfResources:
        return False
    if not right:
        _log.warning("triton_deform rejects the config %s: its result is wrong. Please report this.", config)
    return right
