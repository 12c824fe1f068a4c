"""What the project's suite adds to a comparison's report: where we lose, and each target's outcome."""

from collections.abc import Sequence

from bench.judging.targets import losses, verdicts
from triton_deform.comparison.report import table
from triton_deform.comparison.results import Row, grouped


def render(rows: Sequence[Row]) -> str:
    sections = []
    for own in grouped(rows, lambda row: row.gpu):
        lost = [(*rival.case[1:], rival.impl, rival.accumulate, f"{score:.2f}") for rival, score in losses(own)]
        headers = ["workload", "interface", "dtype", "pattern", "pass", "to", "sums", "ratio"]
        sections += [f"## Where we lose on {own[0].gpu}", table(lost, headers) if lost else "In no timed case."]
        judged = [[f"{cell:.2f}" if isinstance(cell, float) else cell for cell in verdict] for verdict in verdicts(own)]
        headers = ["target", "pass", "dtype", "cases", "geometric mean", "worst", "goal", "outcome"]
        sections += [f"## Targets on {own[0].gpu}", table(judged, headers, range(3, 7))]
    return "".join(f"\n{section}\n" for section in sections)
