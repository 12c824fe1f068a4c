"""The project's targets, judged from rows. A ratio is the rival's figure over ours, so above 1 we are ahead."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import NamedTuple

from triton_deform.comparison.cases import FORWARD, WITH_BACKWARD
from triton_deform.comparison.implementations import COMPILED, DETERMINISTIC
from triton_deform.comparison.peers import GRID_SAMPLE, STOCK
from triton_deform.comparison.results import PENDING, Row, grouped, our_row, ratio
from triton_deform.problem import SCA, TSA
from triton_deform.workloads import parse

HOST_US = 20.0
ONLY_GRID_SAMPLE = "not judged: only grid_sample ran"


def our_fastest(case: Sequence[Row]) -> Row | None:
    """The peers may be compiled, so our modules may be too."""
    eager, compiled = our_row(case), our_row(case, COMPILED)
    return eager and min(eager, compiled or eager, key=lambda row: row.time or 0)


def fastest_peer(case: Sequence[Row], column: str = "time", half: bool = False) -> Row | None:
    """Among those that sum in fp32 or, with `half`, those that do not."""
    timed = [row for row in case if not row.ours and row.time is not None]
    rivals = [row for row in timed if (row.accumulate == "half") == half]
    return min(rivals, key=lambda row: getattr(row, column), default=None)


Score = Callable[[Sequence[Row]], float | None]


def _against_fastest(column: str = "time", half: bool = False) -> Score:
    return lambda case: ratio(fastest_peer(case, column, half), our_fastest(case), column)


def _against(name: str, mode: str = "") -> Score:
    return lambda case: ratio(next((row for row in case if row.impl == name), None), our_row(case, mode))


def _host_allowance(case: Sequence[Row]) -> float | None:
    ours = our_row(case)
    return HOST_US / ours.host_us if ours and ours.host_us else None


def _memory_allowance(case: Sequence[Row]) -> float | None:
    ours = our_row(case)
    if ours is None or not ours.needed_mb or not ours.peak_mb:
        return None
    return ours.needed_mb * (1.1 if ours.pass_ == WITH_BACKWARD else 1) / ours.peak_mb


def _memory_against_fastest(case: Sequence[Row]) -> float | None:
    return ratio(fastest_peer(case), our_row(case), "peak_mb")


def _kinds(name: str) -> list[str]:
    try:
        workload = parse(name)
    except ValueError:  # A file's workloads may have any names.
        return ["all"]
    kinds = {"all": True, "dense": workload.dense, "decoder": workload.box, "bev": workload.operator in (TSA, SCA)}
    return [kind for kind, holds in kinds.items() if holds]


@dataclass(frozen=True)
class Target:
    label: str
    goal: float | None
    score: Score
    interface: str | None = None
    workloads: str = "all"
    pass_: str | None = None
    every_row: bool = False  # The worst row of either pattern is judged, not the mean of the local ones.

    @property
    def about_fastest_peer(self) -> bool:
        return self.label.endswith("fastest peer")

    def covers(self, row: Row) -> bool:
        return (
            self.workloads in _kinds(row.workload)
            and self.interface in (None, row.interface)
            and self.pass_ in (None, row.pass_)
            and (self.every_row or row.pattern == "local")
        )


_ANY_ROW = Target("any row / fastest peer", 1, _against_fastest(), every_row=True)
GPU_TARGETS = (
    Target("op, dense / fastest peer", 2, _against_fastest(), "op", "dense"),
    Target("op, dense / half-precision sums", None, _against_fastest(half=True), "op", "dense"),
    Target("op, dense / stock", 4, _against(STOCK.name), "op", "dense"),
    Target("op, dense / eager grid_sample", 10, _against(GRID_SAMPLE.name), "op", "dense"),
    Target("fused / fastest peer", 3, _against_fastest(), "fused"),
    Target("fused / half-precision sums", None, _against_fastest(half=True), "fused"),
    Target("TSA and SCA modules / stock", 2, _against(STOCK.name), "module", "bev"),
    Target("decoder, wall time / fastest peer", 2, _against_fastest("wall_us"), "fused", "decoder"),
    Target(f"decoder, host time / {HOST_US:g} µs", 1, _host_allowance, "fused", "decoder", FORWARD, every_row=True),
    _ANY_ROW,
    Target("op, deterministic / stock", 1, _against(STOCK.name, DETERMINISTIC), "op", pass_=WITH_BACKWARD),
    Target("fused, memory / allowance", 1, _memory_allowance, "fused", every_row=True),
    Target("fused, memory / fastest peer", 1, _memory_against_fastest, "fused", every_row=True),
)
CPU_TARGETS = (
    Target("op, dense / eager grid_sample", 4, _against(GRID_SAMPLE.name), "op", "dense", FORWARD),
    Target("op, dense / eager grid_sample", 2, _against(GRID_SAMPLE.name), "op", "dense", WITH_BACKWARD),
    Target("op, dense / stock", 1.2, _against(STOCK.name), "op", "dense"),
    Target("any row / eager grid_sample", 0.9, _against(GRID_SAMPLE.name), every_row=True),
    _ANY_ROW,
)


class Verdict(NamedTuple):
    target: str
    pass_: str | None
    dtype: str | None = None
    cases: int = 0
    mean: float | None = None
    worst: float | None = None
    goal: float | None = None
    outcome: str = "not measured"


def verdicts(rows: Sequence[Row]) -> Iterator[Verdict]:
    """One for each target, pass and dtype."""
    for target in CPU_TARGETS if rows[0].on_cpu else GPU_TARGETS:
        groups: dict[tuple[str, str], list[float]] = {}
        failed, unrivalled = set(), set()
        for case in _finished(filter(target.covers, rows)):
            key = case[0].pass_, case[0].dtype
            if (score := target.score(case)) is not None:
                groups.setdefault(key, []).append(score)
                if target.about_fastest_peer and not _has_rival_kernel(case):
                    unrivalled.add(key)
            if any(row.ours and row.failed for row in case):
                failed.add(key)
        if not groups:
            yield Verdict(target.label, target.pass_, goal=target.goal)
        for key, scores in sorted(groups.items()):
            mean, worst = geometric_mean(scores), min(scores)
            if key in failed:
                outcome = "our rows failed"
            elif target.goal is None:
                outcome = ""
            elif (worst if target.every_row else mean) < target.goal:
                outcome = "missed"
            else:
                outcome = ONLY_GRID_SAMPLE if key in unrivalled else "met"
            yield Verdict(target.label, *key, len(scores), mean, worst, target.goal, outcome)


def _finished(rows: Iterable[Row]) -> list[list[Row]]:
    """A case that was cut short may lack its fastest peer."""
    return [case for case in grouped(rows) if all(row.note != PENDING for row in case)]


def _has_rival_kernel(case: Sequence[Row]) -> bool:
    return fastest_peer([row for row in case if not row.impl.startswith(GRID_SAMPLE.name)]) is not None


def losses(rows: Sequence[Row]) -> Iterator[tuple[Row, float]]:
    """Each case's fastest peer of either kind of sum that beats us, with the ratio."""
    for case in _finished(rows):
        for half in (False, True):
            rival = fastest_peer(case, half=half)
            if rival is not None and (score := ratio(rival, our_fastest(case))) is not None and score < 1:
                yield rival, score
