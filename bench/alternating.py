"""Timing a host's version of something beside ours."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

Step = Callable[[], Any]


def alternate(steps: Sequence[Step], rounds: int, threads: int, device: str = "cpu") -> list[float]:
    """Each step's median time in ms. They take turns, so that a busy machine slows all alike."""
    # On one CPU thread, the process's own time leaves out what other programs take.
    clock = time.process_time if device == "cpu" and threads == 1 else time.perf_counter
    synchronize = torch.get_device_module(device).synchronize
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(1 + rounds):
        for step, own in zip(steps, times, strict=True):
            synchronize()
            start = clock()
            step()
            synchronize()
            own.append(clock() - start)
    return [statistics.median(own[1:]) * 1e3 for own in times]  # The first round warms up and tunes.
