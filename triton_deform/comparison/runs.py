"""A whole comparison: find the peers, measure every row, and publish the results."""

from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from tqdm import tqdm

from triton_deform.comparison import files, report
from triton_deform.comparison.cases import Case
from triton_deform.comparison.implementations import implementations
from triton_deform.comparison.measure import blank_row, measure
from triton_deform.comparison.peers import PEERS, absence
from triton_deform.comparison.results import PENDING, Row
from triton_deform.comparison.worker import Failure, Worker

MAX_SECONDS = 3600  # for one timing


@dataclass(frozen=True)
class Settings:
    peers: Sequence[str]
    modes: Collection[str]  # of `implementations`
    seconds: float  # for each timing
    time_limit: float | None  # in seconds, for the whole run

    def __post_init__(self) -> None:
        if isinstance(self.peers, str) or any(name not in PEERS for name in self.peers):
            raise ValueError(f"peers must be a list of names among {', '.join(PEERS)}, got {self.peers!r}")
        if not 0 <= self.seconds <= MAX_SECONDS:
            raise ValueError(f"seconds must be from 0 to {MAX_SECONDS}, got {self.seconds}")
        if self.time_limit is not None and not self.time_limit > 0:
            raise ValueError(f"the time limit must be positive, got {self.time_limit}")


@dataclass
class Run:
    rows: list[Row] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)  # why each of these peers did not run
    interrupted: bool = False
    out_of_time: bool = False


def execute(cases: Sequence[Case], settings: Settings, folder: Path | None) -> Run:
    """Measure until done, interrupted or out of time. The CSV in `folder` is brought up to date after every row."""
    run = Run()
    try:
        with closing(Worker(settings.time_limit)) as worker:
            _measure_all(cases, settings, folder, worker, run)
    except KeyboardInterrupt:
        run.interrupted = True
    except TimeoutError:
        run.out_of_time = True
    return run


def _measure_all(cases: Sequence[Case], settings: Settings, folder: Path | None, worker: Worker, run: Run) -> None:
    device = "cuda" if any(case.device == "cuda" for case in cases) else "cpu"
    for name in dict.fromkeys(settings.peers):
        if reason := worker.call(absence, name, device):
            run.missing[name] = f"cannot be loaded ({reason.message})" if isinstance(reason, Failure) else reason
    present = [name for name in dict.fromkeys(settings.peers) if name not in run.missing]
    jobs = [(case, implementations(case, present, settings.modes)) for case in cases]
    with tqdm(total=sum(len(rivals) for _, rivals in jobs), unit="row", leave=False, disable=None) as progress:
        for case, rivals in jobs:
            # All of a case's rows are listed from the start, so that nobody takes a part of it for the whole.
            first = len(run.rows)
            run.rows += [blank_row(case, rival, PENDING) for rival in rivals]
            for index, rival in enumerate(rivals, first):
                progress.set_postfix_str(f"{case.name} {case.interface} {case.dtype} {rival.name}")
                row = worker.call(measure, case, rival, settings.seconds)
                run.rows[index] = blank_row(case, rival, f"failed: {row.message}") if isinstance(row, Failure) else row
                if folder is not None:
                    files.write(folder / files.RESULTS, run.rows)
                progress.update()


def publish(run: Run, folder: Path | None, appendix: str = "") -> None:
    """Print the report, and write it and the plots to `folder`."""
    if run.rows:
        text = report.render(run.rows, run.missing) + appendix
        if folder is not None:  # First, so that a closed pipe does not lose it.
            (folder / files.REPORT).write_text(text, encoding="utf-8")
        print(text, flush=True)
        if folder is not None:
            if find_spec("matplotlib") is None:
                print("Plots need matplotlib: pip install matplotlib")
            else:
                from triton_deform.comparison.plots import plot

                plot(run.rows, folder)
            print(f"The results are in {folder}")
    if run.interrupted or run.out_of_time:
        print(f"The run {'was interrupted' if run.interrupted else 'reached its time limit'} before the last row.")
