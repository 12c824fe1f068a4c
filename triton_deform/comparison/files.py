"""Results on disk: a folder for each run, and rows as CSV."""

import csv
import io
import math
from collections.abc import Iterable
from dataclasses import fields
from itertools import count
from pathlib import Path
from typing import Any

from triton_deform.comparison.cases import DTYPES, INTERFACES, PASSES, PATTERNS
from triton_deform.comparison.results import Row

RESULTS, REPORT = "results.csv", "report.md"
COLUMNS = [field.name.rstrip("_") for field in fields(Row)]
_OPTIONAL = ("host_us", "needed_mb", "note")
_NUMBERS = [field.name for field in fields(Row) if field.default is None]
_CHOICES = {
    "pattern": PATTERNS,
    "interface": INTERFACES,
    "pass": PASSES,
    "dtype": tuple(DTYPES),
    "accumulate": ("fp32", "half"),
}


def new_folder(out: Path) -> Path:
    """A folder for one run: `out` if it holds no earlier results, and otherwise `out/run-2`, `out/run-3` and so on."""
    plots = [f"{interface}-*.png" for interface in INTERFACES]
    for number in count(1):
        folder = out if number == 1 else out / f"run-{number}"
        folder.mkdir(parents=True, exist_ok=True)
        if not any(path for pattern in (RESULTS, *plots) for path in folder.glob(pattern)):
            try:
                (folder / REPORT).touch(exist_ok=False)  # Of two runs that start together, only one can make it.
                break
            except FileExistsError:
                pass
    return folder


def write(path: Path, rows: Iterable[Row]) -> None:
    """Replace the file in one step, so that it is whole whenever a run is stopped."""
    partial = path.with_suffix(".partial")
    with partial.open("w", newline="", encoding="utf-8") as file:
        lines = ([f"{cell:.6g}" if isinstance(cell, float) else cell for cell in vars(row).values()] for row in rows)
        csv.writer(file, lineterminator="\n").writerows([COLUMNS, *lines])
    partial.replace(path)


def read(path: Path) -> list[Row]:
    """Read results as `write` or a spreadsheet saved them. A ValueError names the row at fault and the cause."""
    try:
        records = _records(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError(f'{path} is not UTF-8 text. In a spreadsheet, save it as "CSV UTF-8"') from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None
    rows: dict[tuple[str, ...], Row] = {}
    for number, record in records.items():
        try:
            row = Row(*(_cell(column, record.get(column, "")) for column in COLUMNS))
            if rows.setdefault((*row.case, row.impl), row) is not row:
                raise ValueError(f"an earlier row already has {row.impl} on this case. Keep one run in a file")
        except ValueError as error:
            raise ValueError(f"{path}, row {number}: {error}") from None
    return list(rows.values())


def _records(text: str) -> dict[int, dict[str, str]]:
    """Each row's cells by column, under the row's number in a spreadsheet."""
    required = [column for column in COLUMNS if column not in _OPTIONAL]

    def known(line: list[str]) -> int:
        return len({cell.lower() for cell in line} & set(COLUMNS))

    # The delimiter is the one that splits a line into our columns, and that line is the header.
    tables = {
        mark: [[" ".join(cell.split()) for cell in line] for line in csv.reader(io.StringIO(text), delimiter=mark)]
        for mark in ",;\t"
    }
    delimiter = max(tables, key=lambda mark: max(map(known, tables[mark]), default=0))
    lines = tables[delimiter] or [[]]
    first = lines.index(max(lines, key=known))
    header = [cell.lower() for cell in lines[first]]
    if missing := [column for column in required if column not in header]:
        raise ValueError(f"it holds no results, because it lacks the columns {', '.join(missing)}")
    if twice := [column for column in COLUMNS if header.count(column) > 1]:
        raise ValueError(f"row {first + 1} names the column {twice[0]} twice")

    records = {}
    for number, line in enumerate(lines[first + 1 :], first + 2):
        if any(line):
            if any(line[len(header) :]) or len(line) <= max(map(header.index, required)):
                raise ValueError(f"row {number} has {len(line)} cells, and the header has {len(header)}")
            records[number] = dict(zip(header, line, strict=False))
    if not records:
        raise ValueError("it holds no results, only a header")
    # A comma is the decimal mark only if no number has a point. Beside points it could group thousands.
    numbers = [(record, column) for record in records.values() for column in _NUMBERS if column in record]
    if delimiter != "," and not any("." in record[column] for record, column in numbers):
        for record, column in numbers:
            record[column] = record[column].replace(",", ".")
    return records


def _cell(column: str, text: str) -> Any:
    if column in _CHOICES:
        if text.lower() not in _CHOICES[column]:
            raise ValueError(f"{column} must be one of {', '.join(_CHOICES[column])}, got {text!r}")
        return text.lower()
    if column not in _NUMBERS:
        if not text and column not in _OPTIONAL:
            raise ValueError(f"{column} is empty")
        return text
    if not text:
        return None
    try:
        number = float(text)
    except ValueError:
        raise ValueError(
            f"{column} must be a number, got {text!r}. Use one decimal mark in the file, and no thousands separator"
        ) from None
    # The error of a wrong result may be NaN or infinite.
    if column != "rel_error" and (not 0 <= number < math.inf or (number == 0 and column.endswith("_us"))):
        raise ValueError(f"{column} must be positive and finite, got {text!r}")
    return number
