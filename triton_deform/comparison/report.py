"""Rows as Markdown: every figure, the targets, and where we lose."""

from collections.abc import Iterable, Sequence
from typing import Any

from tabulate import tabulate

from bench.judging.targets import losses, our_row, ratio, verdicts
from triton_deform.comparison.implementations import COMPILED
from triton_deform.comparison.peers import PEERS
from triton_deform.comparison.results import Row, by_case

_CASE = ("workload", "interface", "dtype", "pattern", "pass")


def basis(rows: Sequence[Row]) -> str:
    return "CPU wall time" if rows[0].on_cpu else "GPU time"


def render(rows: Sequence[Row]) -> str:
    sections = [f"# {rows[0].gpu}", f"Ratios are of {basis(rows)} unless named otherwise. Above 1, we are ahead."]
    if absent := [name for name in PEERS if not any(row.impl == name for row in rows)]:
        sections.append(f"Peers that are missing from this run: {', '.join(absent)}.")
    if not any(row.impl.endswith(COMPILED) for row in rows):
        sections.append("Nothing was compiled in this run, so the fastest peer may be missing.")
    for case in by_case(rows):
        sections += [f"## {', '.join(case[0].case)}", _case(case)]

    failed = [(*row.case, row.impl, row.note) for row in rows if row.time is None]
    if failed:
        sections += ["## Rows without a time", _table(failed, (*_CASE, "impl", "why"))]
    lost = [(*rival.case, rival.impl, rival.accumulate, score) for rival, score in losses(rows)]
    sections += ["## Where we lose", _table(lost, (*_CASE, "to", "sums", "ratio")) if lost else "In no timed case."]
    headers = ("target", "pass", "dtype", "cases", "geometric mean", "worst", "goal", "outcome")
    sections += ["## Targets", _table(verdicts(rows), headers)]
    return "\n\n".join(sections) + "\n"


def _case(case: Sequence[Row]) -> str:
    ours = our_row(case)
    times = {"CPU µs": "wall_us"} if case[0].on_cpu else {"GPU µs": "gpu_us", "wall µs": "wall_us"}
    lines = [
        (
            row.impl,
            row.accumulate,
            *(getattr(row, column) for column in times.values()),
            ratio(row, ours),
            row.peak_mb,
            row.rel_error,
            row.note.partition(": ")[0],
        )
        for row in case
    ]
    formats = ("", "", *[".1f"] * len(times), ".2f", ".1f", ".1e")
    return _table(lines, ("impl", "sums", *times, "ratio", "peak MB", "error", "note"), formats)


def _table(lines: Iterable[Sequence[Any]], headers: Sequence[str], formats: str | Sequence[str] = ".2f") -> str:
    return tabulate([list(line) for line in lines], headers, tablefmt="github", floatfmt=formats)
