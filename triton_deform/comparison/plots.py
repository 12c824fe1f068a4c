"""Times and peak memory as labelled bars. A figure has a line of panels for each workload."""

from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from triton_deform.comparison.cases import PASSES
from triton_deform.comparison.implementations import OURS
from triton_deform.comparison.report import rounded
from triton_deform.comparison.results import Row, grouped, our_row, ratio

OUR_COLOUR, PEER_COLOUR = "#d95f02", "#8c9bab"


@rc_context({"text.parse_math": False, "font.size": 9})
def plot(rows: Sequence[Row], folder: Path) -> None:
    """Write one figure for each interface, pattern and dtype."""
    for own in grouped(rows, lambda row: (row.interface, row.pattern, row.dtype)):
        figure(own).savefig(folder / f"{own[0].interface}-{own[0].pattern}-{own[0].dtype}.png", dpi=110)


def figure(rows: Sequence[Row]) -> Figure:
    passes = [pass_ for pass_ in PASSES if any(row.pass_ == pass_ for row in rows)]
    workloads = grouped(rows, lambda row: (row.gpu, row.workload))
    names = [sorted({row.impl for row in own}, key=lambda name: (not name.startswith(OURS), name)) for own in workloads]
    heights = [0.7 + 0.24 * len(each) for each in names]
    result = Figure((2.2 + 5.6 * len(passes), 0.5 + sum(heights)), layout="constrained")
    first, devices = rows[0], " and ".join(dict.fromkeys(row.gpu for row in rows))
    title = f"{devices}: {first.interface} interface, {first.pattern} pattern, {first.dtype}. Shorter is better."
    result.suptitle(title, fontsize="large")
    bands = result.subfigures(len(workloads), squeeze=False, height_ratios=heights)[:, 0]
    for band, own, shown in zip(bands, workloads, names, strict=True):
        band.suptitle(own[0].workload, x=0.01, horizontalalignment="left", fontweight="bold")
        panels = band.subplots(1, 2 * len(passes), sharey=True, width_ratios=[3, 2] * len(passes))
        for pass_, times, memory in zip(passes, panels[::2], panels[1::2], strict=True):
            _draw_case([row for row in own if row.pass_ == pass_], shown, times, memory)
            times.set_title(f"{pass_}: {'wall' if own[0].on_cpu else 'GPU'} time", loc="left", fontsize="medium")
            memory.set_title("peak memory", loc="left", fontsize="medium")
        half = {row.impl for row in own if row.accumulate == "half"}
        panels[0].set_yticks(range(len(shown)), [name + " (half sums)" * (name in half) for name in shown])
        panels[0].set_ylim(len(shown) - 0.5, -0.5)
    return result


def _draw_case(case: Sequence[Row], names: Sequence[str], times: Axes, memory: Axes) -> None:
    ours = our_row(case)

    def bars(axes: Axes, column: str, label: Callable[[Row], str]) -> None:
        lengths = [getattr(row, column) or 0 for row in case]
        colours = [OUR_COLOUR if row.ours else PEER_COLOUR for row in case]
        drawn = axes.barh([names.index(row.impl) for row in case], lengths, color=colours)
        axes.bar_label(drawn, [label(row) for row in case], padding=3)
        axes.set(xlim=(0, 1.7 * max(lengths, default=0) or 1), xticks=[])  # The labels need room, and replace an axis.
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)

    def time_label(row: Row) -> str:
        if row.time is None:
            return row.note.partition(": ")[0]
        relative = None if row is ours else ratio(row, ours)
        return f"{rounded(row.time, 1e3)} ms" + ("" if relative is None else f" ({relative:.2f}×)")

    bars(times, "time", time_label)
    bars(memory, "peak_mb", lambda row: "" if row.peak_mb is None else f"{rounded(row.peak_mb)} MB")
