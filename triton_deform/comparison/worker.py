"""Run calls in a worker process. A GPU fault, a failed capture, an abort or the OOM killer then costs one call."""

import multiprocessing
import signal
from collections.abc import Callable, Generator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Failure(NamedTuple):
    message: str


def isolated(function: Callable[..., T], calls: Sequence[tuple[Any, ...]]) -> Generator[T | Failure, None, None]:
    """Yield `function(*call)` for each call. After a failure the remaining calls get a new worker."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])  # A new worker starts at once, and CUDA is not yet initialised.
    done = 0
    while done < len(calls):
        receiver, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(function, calls[done:], sender))
        worker.start()
        sender.close()
        try:
            result: Any = None
            while done < len(calls) and not isinstance(result, Failure):
                try:
                    result = receiver.recv()
                except EOFError:
                    worker.join()
                    result = Failure(f"the process died with exit code {worker.exitcode}")
                done += 1
                yield result
        finally:
            worker.kill()
            worker.join()
            receiver.close()


def _work(function: Callable[..., Any], calls: Sequence[tuple[Any, ...]], sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears Ctrl-C too, and ends this process.
    try:
        for call in calls:
            sender.send(function(*call))
    except Exception as error:
        sender.send(Failure(" ".join(f"{type(error).__name__}: {error}".split())[:300]))
