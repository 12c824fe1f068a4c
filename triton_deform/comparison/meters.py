"""Times and memory of steps that are already warm. Times are medians, in microseconds for one step."""

import contextlib
import functools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise

import torch

Steps = Sequence[Callable[[], object]]  # one for each set of inputs


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def one_stream(device: torch.device) -> Iterator[None]:
    """Do everything inside this. A backward node runs on the stream that it was made on, which must be the one that
    is captured, and the default stream cannot be.
    """
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(_side_stream(device)):
        yield


def wall_times(steps: Steps, device: str, seconds: float) -> tuple[float, float]:
    """The time until back-to-back steps have finished, and until the host has issued them."""
    synchronize = torch.get_device_module(device).synchronize
    finished: list[float] = []
    issued: list[float] = []
    while len(finished) < 3 or sum(finished) < seconds:
        synchronize()
        start = time.perf_counter()
        for step in steps:
            step()
        issued.append(time.perf_counter() - start)
        synchronize()
        finished.append(time.perf_counter() - start)
    return statistics.median(finished) * 1e6 / len(steps), statistics.median(issued) * 1e6 / len(steps)


def gpu_time(steps: Steps, replays: int) -> float:
    """Replay one graph of all the steps. Nothing waits between replays, so the GPU does not wait for a launch."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for step in steps:
            step()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for event in events:  # The first replay uploads the graph and is not timed.
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(events)) * 1e3 / len(steps)


def peak_bytes(step: Callable[[], object], device: str) -> int:
    """The most that a step holds at once, its results included and its inputs not."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        step()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would log every start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))
