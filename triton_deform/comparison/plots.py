"""One figure for each interface and pattern: every implementation's time over ours, for every workload."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from bench.judging.targets import our_row, ratio
from triton_deform.comparison.implementations import COMPILED, DETERMINISTIC, OURS
from triton_deform.comparison.peers import PEERS
from triton_deform.comparison.report import basis
from triton_deform.comparison.results import Row, by_case

T = TypeVar("T")
_COLOURS = {OURS: "black"} | {name: f"C{number}" for number, name in enumerate(PEERS)}
_MARKERS = {"": "o", COMPILED: "D", DETERMINISTIC: "s"}


def plot(rows: Sequence[Row], folder: Path) -> None:
    for interface, pattern in _distinct((row.interface, row.pattern) for row in rows):
        own = [row for row in rows if (row.interface, row.pattern) == (interface, pattern)]
        figure = _figure(own)
        figure.suptitle(f"{rows[0].gpu}: {interface} interface, {pattern} pattern")
        figure.savefig(folder / f"{interface}-{pattern}.png", dpi=120)


def _figure(rows: Sequence[Row]) -> Figure:
    workloads, dtypes = _distinct(row.workload for row in rows), _distinct(row.dtype for row in rows)
    passes, impls = _distinct(row.pass_ for row in rows), _distinct(row.impl for row in rows if row.impl != OURS)
    height = max(4.5, 1.2 + len(dtypes) * (0.6 + 0.5 * len(workloads)))
    figure = Figure((6 + 4 * len(passes), height), layout="constrained")
    grid = figure.subplots(len(dtypes), len(passes), sharex=True, sharey=True, squeeze=False)
    marks = {}
    for case in by_case(rows):
        axes, ours = grid[dtypes.index(case[0].dtype), passes.index(case[0].pass_)], our_row(case)
        for row in case:
            if row.impl == OURS or (score := ratio(row, ours)) is None:
                continue
            base, plus, mode = row.impl.partition("+")
            y = workloads.index(row.workload) + 0.7 * ((impls.index(row.impl) + 0.5) / len(impls) - 0.5)
            half = row.accumulate == "half"
            (mark,) = axes.plot(
                score, y, _MARKERS[plus + mode], color=_COLOURS[base], fillstyle="none" if half else "full"
            )
            marks[impls.index(row.impl), row.impl + ", half-precision sums" * half] = mark
    for dtype, line in zip(dtypes, grid, strict=True):
        for pass_, axes in zip(passes, line, strict=True):
            _decorate(axes, f"{dtype}, {pass_}", workloads)
    figure.supxlabel(f"{basis(rows)} ÷ {OURS}'s (left of the line, we lose)", fontsize="medium")
    keys = sorted(marks)
    figure.legend([marks[key] for key in keys], [key[1] for key in keys], loc="outside right center", fontsize="small")
    return figure


def _decorate(axes: Axes, title: str, workloads: Sequence[str]) -> None:
    axes.axvline(1, color="black", linewidth=1)
    axes.set(title=title, xscale="log")
    axes.xaxis.set_major_locator(LogLocator(2))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}" if x >= 1 else f"1/{1 / x:g}"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(workloads)), workloads)
    axes.set_ylim(len(workloads) - 0.5, -0.5)
    axes.grid(axis="x", color="0.85")
    for band in range(0, len(workloads), 2):
        axes.axhspan(band - 0.5, band + 0.5, color="0.96", zorder=0)


def _distinct(items: Iterable[T]) -> list[T]:
    return list(dict.fromkeys(items))
