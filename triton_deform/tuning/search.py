"""Timing configs on generated inputs."""

import functools
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton.testing
from torch import Tensor

from triton_deform import workloads
from triton_deform.kernels.config import Config
from triton_deform.kernels.passes import build
from triton_deform.kernels.signature import Signature
from triton_deform.problem import Pass, Problem

Trial = Callable[[], Any]
Timer = Callable[[Trial], float]  # microseconds
MARGIN = 0.98  # A config must beat the best so far by more than a timing's noise.

_log = logging.getLogger("triton_deform")


class Result(NamedTuple):
    config: Config
    us: float
    heuristic_us: float
    tried: int


def gpu_timer(trial: Trial) -> float:
    return 1000 * triton.testing.do_bench(trial, warmup=3, rep=20, return_mode="median")


def trials(problem: Problem, pass_: Pass, gpu_shapes: bool = False) -> Callable[[Config], Trial]:
    """The pass on seeded inputs of the call's shapes. It writes only to buffers of its own."""
    tensors = workloads.inputs(problem)
    if gpu_shapes:  # as the caller has them, which can cost the binned pass a wider sort key
        tensors = tensors._replace(shapes=torch.tensor(problem.shapes, device=problem.device))
        problem = replace(problem, shapes=None)
    signature, arguments = Signature(problem, tensors), []
    if pass_.backward:
        generator = torch.Generator(problem.device).manual_seed(1)
        arguments.append(tensors.value.new_empty(problem.output_shape).normal_(generator=generator))
    return lambda config: functools.partial(build(signature, config, pass_), tensors, *arguments)


def search(
    trial_for: Callable[[Config], Trial],
    configs: Iterable[Config],
    timer: Timer,
    budget: float,
    clock: Callable[[], float] = time.monotonic,
) -> Result:
    """The fastest config whose result is that of the first, which is the heuristic.

    A second config is always tried. After that, none is begun that would end past `budget` seconds.
    """
    start, remaining = clock(), iter(configs)
    first = next(remaining)
    trial = trial_for(first)
    expected, us = trial(), timer(trial)
    best = Result(first, us, us, 1)
    for config in remaining:
        if best.tried > 1 and (clock() - start) * (1 + 1 / best.tried) > budget:
            break
        best = best._replace(tried=best.tried + 1)
        try:
            trial = trial_for(config)
            right = _agrees(trial(), expected)
        except triton.runtime.errors.OutOfResources:
            continue
        if not right:
            _log.warning("triton_deform rejects the config %s: its result is wrong. Please report this.", config)
        elif (us := timer(trial)) < MARGIN * best.us:
            best = best._replace(config=config, us=us)
    return best


def _agrees(result: Any, expected: Any) -> bool:
    if not isinstance(expected, Tensor):
        return expected is None or all(map(_agrees, result, expected))
    # Configs differ in the order of their sums. A NaN fails the comparison.
    tolerance = max(2 * torch.finfo(expected.dtype).eps, 1e-4)
    result, expected = result.float(), expected.float()
    return bool((result - expected).norm() <= tolerance * expected.norm())
