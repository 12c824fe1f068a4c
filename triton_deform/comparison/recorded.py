"""Compare the calls that a model makes."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from triton_deform.comparison import files, runs
from triton_deform.comparison.cases import Case
from triton_deform.comparison.implementations import COMPILED
from triton_deform.comparison.peers import PEERS
from triton_deform.comparison.results import Row
from triton_deform.problem import PLAIN, Needs, Problem
from triton_deform.recording import Observed, Recorder
from triton_deform.workloads import spell


@contextmanager
def compare(
    *,
    peers: Sequence[str] = tuple(PEERS),
    compile: bool = False,
    seconds: float = 0.2,
    time_limit: float | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Iterator[list[Row]]:
    """Note the operator calls inside the block. When it ends, time each kind beside the peers and print the table.

    The timings use seeded inputs of the calls' sizes and dtypes. The block yields a list that then holds the rows.

    Args:
        peers: the names of those to compare with. One that is not installed is listed as missing.
        compile: also time the peers under `torch.compile`.
        seconds: the length of each timing.
        time_limit: stop measuring after this many seconds, and report what is done.
        out: a folder for the CSV, the report and the plots. Without it, nothing is written.
    """
    settings = runs.Settings(peers, [COMPILED] * compile, seconds, time_limit)
    calls: dict[Problem, Needs] = {}
    rows: list[Row] = []

    def note(observed: Observed) -> None:
        if 0 not in observed.problem.output_shape:
            needs = zip(calls.get(observed.problem, Needs()), observed.pass_.needs, strict=True)
            calls[observed.problem] = Needs._make(map(any, needs))

    with Recorder(note):
        yield rows
    if not (cases := _cases(calls)):
        print("There is nothing to compare. A model calls triton_deform's operators after triton_deform.patch(model).")
        return
    torch.cuda.empty_cache()  # The measuring process needs the memory that this one has only cached.
    folder = None if out is None else files.new_folder(Path(out))
    run = runs.execute(cases, settings, folder)
    rows += run.rows
    runs.publish(run, folder)
    if run.interrupted:
        raise KeyboardInterrupt


def _cases(calls: Mapping[Problem, Needs]) -> list[Case]:
    """A forward case for each kind of call, and one with the backward pass where that ran."""
    cases: list[Case] = []
    spelled: Counter[str] = Counter()
    for problem, needs in calls.items():
        name, interface = spell(problem), "op" if problem.operator == PLAIN else "fused"
        spelled[name] += 1
        if spelled[name] > 1:  # The calls differ in more than their sizes, for example in a dtype.
            name += f" (call {spelled[name]})"
        own = [Case(name, problem, interface, "local", each) for each in dict.fromkeys([Needs(), needs])]
        if own[0].obstacle:
            print(f"{name} is left out: {own[0].obstacle}.")
        else:
            cases += own
    return cases
