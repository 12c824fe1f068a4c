"""A row of results, and the ratios between rows."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from triton_deform.comparison.implementations import OURS

CPU = "CPU"  # The `gpu` column of a run without one starts with this.
PENDING = "not measured: the run stopped first"


@dataclass(frozen=True)
class Row:
    """One implementation on one case. docs/compare.md describes the fields, which are the columns of the CSV."""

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
    def case(self) -> tuple[str, ...]:
        return self.gpu, self.workload, self.interface, self.dtype, self.pattern, self.pass_

    @property
    def on_cpu(self) -> bool:
        return self.gpu.startswith(CPU)

    @property
    def time(self) -> float | None:
        """The time in microseconds that ratios are made of. A row that failed has none."""
        return self.wall_us if self.on_cpu else self.gpu_us

    @property
    def ours(self) -> bool:
        return self.impl.startswith(OURS)

    @property
    def failed(self) -> bool:
        return self.time is None and self.note != PENDING


def grouped(rows: Iterable[Row], key: Callable[[Row], Hashable] = lambda row: row.case) -> list[list[Row]]:
    """The rows of each case, or of each value of another key, in the order in which they first appear."""
    groups: dict[Hashable, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return list(groups.values())


def our_row(case: Sequence[Row], mode: str = "") -> Row | None:
    return next((row for row in case if row.impl == OURS + mode and row.time is not None), None)


def ratio(rival: Row | None, ours: Row | None, column: str = "time") -> float | None:
    """The rival's figure over ours, so above 1 we are ahead."""
    if rival is None or ours is None or getattr(rival, column) is None or not getattr(ours, column):
        return None
    return getattr(rival, column) / getattr(ours, column)
