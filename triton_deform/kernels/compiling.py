"""Compiling several passes' kernels side by side. Triton releases the GIL for most of a compilation."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from triton_deform.kernels.launch import Launch, deferred


def distinct_kernels(runs: Sequence[Callable[[], Any]]) -> list[tuple[Launch, tuple[Any, ...]]]:
    """One launch, with stand-ins for its arguments, for each kernel that `runs` would need. None of them is run."""
    found: dict[Any, tuple[Launch, tuple[Any, ...]]] = {}

    def note(launch: Launch, arguments: tuple[Any, ...]) -> None:
        kernel = (launch.kernel, launch.constants, *launch.options.items(), _each(_kind, arguments))
        if kernel not in found:
            found[kernel] = launch, _each(_stand_in, arguments)

    with deferred(note):
        for run in runs:
            run()
    return list(found.values())


def compile_together(runs: Sequence[Callable[[], Any]], device: torch.device, threads: int) -> int:
    """Compile the kernels of `runs`, and return their number. One that fails will fail again when it is run."""

    def compile_one(launch: Launch, arguments: tuple[Any, ...]) -> None:
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            launch.compile(*arguments)

    jobs = distinct_kernels(runs)
    with ThreadPoolExecutor(threads) as pool:
        for job in jobs:
            pool.submit(compile_one, *job)
    return len(jobs)


def _each(function: Callable[[Any], Any], item: Any) -> Any:
    """Map over nested tuples, named or not."""
    if not isinstance(item, tuple):
        return function(item)
    return getattr(item, "_make", tuple)(_each(function, member) for member in item)


def _kind(argument: Any) -> Any:
    return argument.dtype if isinstance(argument, Tensor) else type(argument)


def _stand_in(argument: Any) -> Any:
    """A tiny tensor of the same type and alignment, so that no pass's buffers are kept until it is compiled."""
    if not isinstance(argument, Tensor):
        return argument
    return argument.new_empty(16)[argument.data_ptr() % 16 // argument.element_size() :]
