"""A row of results, and its CSV form."""

import csv
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

CPU = "CPU"  # The `gpu` column of a run without one starts with this.


@dataclass(frozen=True)
class Row:
    gpu: str
    workload: str
    pattern: str
    interface: str
    pass_: str
    dtype: str
    impl: str
    accumulate: str
    gpu_us: float | None = None
    wall_us: float | None = None
    peak_mb: float | None = None
    rel_error: float | None = None
    host_us: float | None = None
    needed_mb: float | None = None
    note: str = ""

    @property
    def case(self) -> tuple[str, str, str, str, str]:
        return self.workload, self.interface, self.dtype, self.pattern, self.pass_

    @property
    def on_cpu(self) -> bool:
        return self.gpu.startswith(CPU)

    @property
    def time(self) -> float | None:
        """The time that ratios are made of. A row that failed has none."""
        return self.wall_us if self.on_cpu else self.gpu_us


COLUMNS = [field.name.rstrip("_") for field in fields(Row)]
_NUMBERS = {field.name for field in fields(Row) if field.default is None}


def write(path: Path, rows: Iterable[Row]) -> None:
    """Replace the file in one step, so that it is whole whenever a run is stopped."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    with partial.open("w", newline="", encoding="utf-8") as file:
        lines = ([f"{cell:.6g}" if isinstance(cell, float) else cell for cell in vars(row).values()] for row in rows)
        csv.writer(file, lineterminator="\n").writerows([COLUMNS, *lines])
    partial.replace(path)


def read(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8") as file:
        lines = list(csv.reader(file))
    if len(lines) < 2 or lines[0] != COLUMNS or any(len(line) != len(COLUMNS) for line in lines):
        raise ValueError(f"{path} holds no results: expected rows with the columns {', '.join(COLUMNS)}")

    def cell(column: str, text: str) -> Any:
        return text if column not in _NUMBERS else float(text) if text else None

    return [Row(*map(cell, COLUMNS, line)) for line in lines[1:]]


def by_case(rows: Iterable[Row]) -> list[list[Row]]:
    cases: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        cases.setdefault(row.case, []).append(row)
    return list(cases.values())
