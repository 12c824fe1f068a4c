"""Rows as Markdown: one table of every figure, and then what the run lacks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from triton_deform.comparison.cases import FORWARD, PASSES
from triton_deform.comparison.implementations import COMPILED, OURS
from triton_deform.comparison.peers import NEEDS_GPU, PEERS
from triton_deform.comparison.results import Row, grouped, our_row, ratio

LONGEST_NAME = 20  # A longer workload name gets a number, and is spelled out below the table.
_LABELS = ("gpu", "workload", "interface", "dtype", "pattern")
_INTERFACES = {
    "op": "ms_deform_attn, against each peer's kernel",
    "fused": "a fused operator, against each peer's kernel plus its softmax and locations in PyTorch",
    "module": "a whole attention layer, with its linear projections",
}


def render(rows: Sequence[Row], missing: Mapping[str, str]) -> str:
    """`missing` gives the reason for each peer that was wanted and did not run."""
    shared = [label for label in _LABELS if len({getattr(row, label) for row in rows}) == 1]
    varying = [label for label in _LABELS if label not in shared]
    title = [getattr(rows[0], label) + f" {label}" * (label in ("interface", "pattern")) for label in shared]
    long_names = dict.fromkeys(row.workload for row in rows if len(row.workload) > LONGEST_NAME)
    numbers = {name: f"[{number}]" for number, name in enumerate(long_names, 1) if "workload" in varying}

    sections = [f"# {', '.join(title)}", _figures(rows, varying, numbers, "time"), _legend(rows, numbers)]
    if missing:
        sections += ["## Missing peers", *_missing(missing)]
    if untimed := [row for row in rows if row.time is None]:
        lines = [[*_labels(row, varying, numbers), row.pass_, row.impl, row.note] for row in untimed]
        sections += ["## Rows without a time", table(lines, [*varying, "pass", "implementation", "why"])]
    if on_gpu := [row for row in rows if not row.on_cpu]:
        sections += ["## Eager wall time, which includes Python", _figures(on_gpu, varying, numbers, "wall_us")]
    return "\n\n".join(sections) + "\n"


def table(lines: Iterable[Sequence[Any]], headers: Sequence[str], right: range = range(0)) -> str:
    """Cells are printed as they are, and the columns in `right` are aligned to the right."""
    cells = [
        ["" if cell is None else " ".join(str(cell).split()).replace("|", "\\|") for cell in line] for line in lines
    ]
    alignment = ["right" if column in right else "left" for column in range(len(headers))]
    return tabulate(cells, headers, tablefmt="github", disable_numparse=True, colalign=alignment)


def rounded(number: float | None, scale: float = 1) -> str:
    """Three significant digits, or a whole number, of `number / scale`."""
    if number is None:
        return ""
    return f"{number / scale:,.0f}" if number / scale >= 99.95 else f"{number / scale:#.3g}"


def _labels(row: Row, varying: Sequence[str], numbers: Mapping[str, str]) -> list[str]:
    return [numbers.get(getattr(row, label), getattr(row, label)) for label in varying]


def _figures(rows: Sequence[Row], varying: Sequence[str], numbers: Mapping[str, str], time: str) -> str:
    """A line for each implementation, with the passes side by side."""
    passes = [pass_ for pass_ in PASSES if any(row.pass_ == pass_ for row in rows)]
    lines = []
    for group in grouped(rows, lambda row: tuple(getattr(row, label) for label in _LABELS)):
        labels = _labels(group[0], varying, numbers)
        ours = {case[0].pass_: our_row(case) for case in grouped(group)}
        for own in sorted(grouped(group, lambda row: row.impl), key=lambda own: not own[0].ours):
            line = [*labels, own[0].impl + " *" * any(row.accumulate == "half" for row in own)]
            for pass_ in passes:
                line += _cells(next((row for row in own if row.pass_ == pass_), None), ours.get(pass_), time)
            errors = [row.rel_error for row in own if row.rel_error is not None]
            worst = max(errors, key=lambda error: (error != error, error), default=None)  # NaN is the worst.
            lines.append([*line, "" if worst is None else f"{worst:.0e}"])
            labels = [""] * len(labels)
    headers = [*varying, "implementation"]
    for pass_ in passes:
        headers += ["forward ms" if pass_ == FORWARD else "+backward ms", "speed-up", "peak MB"]
    return table(lines, [*headers, "error"], range(len(varying) + 1, len(headers) + 1))


def _cells(row: Row | None, ours: Row | None, time: str) -> list[str]:
    if row is None or row.time is None:
        return ["" if row is None else row.note.partition(": ")[0], "", ""]
    speed_up = None if row is ours else ratio(row, ours, time)
    return [rounded(getattr(row, time), 1e3), "" if speed_up is None else f"{speed_up:.2f}x", rounded(row.peak_mb)]


def _legend(rows: Sequence[Row], numbers: Mapping[str, str]) -> str:
    notes = [f"{number} is {name}" for name, number in numbers.items()]
    notes.append(f"The speed-up is that line's time over the time of {OURS}: above 1, {OURS} is faster.")
    notes.append("The error is relative to an fp64 result, over the output and the gradients.")
    notes += [
        f"The {name} interface is {what}."
        for name, what in _INTERFACES.items()
        if any(row.interface == name for row in rows)
    ]
    if any(row.accumulate == "half" for row in rows):
        notes.append("A star marks a peer that sums the value's gradient in half precision. The others sum in fp32.")
    if any(row.on_cpu for row in rows):
        notes.append("On a CPU these are wall times of the PyTorch backend. They say nothing about the Triton kernels.")
    if not all(row.on_cpu for row in rows):
        notes.append("On a GPU these are times of CUDA graph replays, which leave Python out.")
    if not any(row.impl.endswith(COMPILED) for row in rows):
        notes.append("Nothing was compiled in this run, and some peers are faster with --compile.")
    return "\n".join(f"- {note}" for note in notes)


def _missing(missing: Mapping[str, str]) -> list[str]:
    """Peers that come in one package are listed together."""
    together: dict[tuple[str, str], list[str]] = {}
    for name, reason in missing.items():
        together.setdefault((reason, "" if reason == NEEDS_GPU else PEERS[name].install), []).append(name)
    return [
        f"{', '.join(names)}: {reason}." + f" To install:\n\n    {install}" * bool(install)
        for (reason, install), names in together.items()
    ]
