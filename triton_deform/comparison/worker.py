"""Run calls in another process. A GPU fault, a failed capture, an abort or a lack of memory then costs one call.

`multiprocessing` would run the caller's script again in that process, which a script without a main guard cannot bear.
"""

import contextlib
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

T = TypeVar("T")
# The worker imports from where its parent does, and leaves Ctrl-C to the parent. Its standard output carries the
# results, so whatever a peer prints goes to stderr.
_PROGRAM = f"""
import os, signal, sys
sys.path[:] = sys.argv[1:]
signal.signal(signal.SIGINT, signal.SIG_IGN)
results = os.dup(1)
os.dup2(2, 1)
from {__name__} import serve
serve(results)
"""


class Failure(NamedTuple):
    message: str


class Worker:
    """A process that starts with the first call, and is replaced after a failure. Close it when done."""

    def __init__(self, time_limit: float | None = None) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self.deadline = time.monotonic() + (threading.TIMEOUT_MAX if time_limit is None else time_limit)

    def call(self, function: Callable[..., T], *arguments: Any) -> T | Failure:
        """Raises TimeoutError once `time_limit` seconds have passed since the worker was made."""
        if self.process is None:
            command = [sys.executable, "-c", _PROGRAM, *map(str, sys.path)]
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process = self.process
        assert process.stdin is not None and process.stdout is not None
        timer = threading.Timer(min(self.deadline - time.monotonic(), threading.TIMEOUT_MAX / 2), process.kill)
        timer.start()
        try:
            process.stdin.write(pickle.dumps((torch.get_num_threads(), function, arguments)))
            process.stdin.flush()
            result = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            if time.monotonic() >= self.deadline:
                raise TimeoutError from None
            result = Failure(f"the process died with exit code {process.wait()}")
        finally:
            timer.cancel()
        if isinstance(result, Failure):
            self.close()
        return result

    def close(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            with contextlib.suppress(OSError), process:  # A request may still be waiting for a dead worker.
                process.kill()


def serve(descriptor: int) -> None:
    """The worker's side: answer requests until the parent is gone."""
    with contextlib.suppress(EOFError, BrokenPipeError), open(descriptor, "wb") as results:
        while True:
            threads, function, arguments = pickle.load(sys.stdin.buffer)
            torch.set_num_threads(threads)
            try:
                result = function(*arguments)
            except Exception as error:
                result = Failure(" ".join(f"{type(error).__name__}: {error}".split())[:300])
            pickle.dump(result, results)
            results.flush()
