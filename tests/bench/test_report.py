"""Targets and reports, from made-up rows."""

import pytest

from bench.judging.targets import losses, verdicts
from triton_deform.comparison import report, results
from triton_deform.comparison.implementations import OURS
from triton_deform.comparison.results import Row


def case(times, workload="detr-encoder", pattern="local", interface="op", **figures):
    labels = ("Test GPU", workload, pattern, interface, "forward", "bf16")
    return [
        Row(*labels, impl, "half" if impl == "deformops" else "fp32", gpu_us=time, **{"wall_us": 99.0, **figures})
        for impl, time in times.items()
    ]


def judge(rows, target):
    (verdict,) = [verdict for verdict in verdicts(rows) if verdict.target == target]
    return verdict


ROWS = [
    *case({"deformops": 5.0, "stock": 90.0, "grid_sample": 80.0, "dcnv4": None, OURS: 10.0}),
    *case({"stock": 10.0, OURS: 10.0}, "tsa-base"),
    *case({"stock": 5.0, OURS: 10.0}, "tsa-base", "uniform"),
    *case({"stock": 1000.0, OURS: 10.0}, "detr-decoder"),
    *case({"stock": 1.0}, "sca-base"),  # cut short
]


def test_a_mean_is_over_dense_local_cases_against_fp32_sums():
    assert judge(ROWS, "op, dense / fastest peer")[3:] == (2, pytest.approx(8**0.5), 1, 2, "met")
    assert judge(ROWS, "op, dense / stock")[3:] == (2, pytest.approx(3), 1, 4, "missed")
    assert judge(ROWS, "op, dense / half-precision sums")[3:] == (1, pytest.approx(0.5), 0.5, None, "")
    assert judge(ROWS, "fused / fastest peer").outcome == "not measured"


def test_one_lost_row_misses_the_any_row_target_and_is_listed():
    verdict = judge(ROWS, "any row / fastest peer")
    assert verdict.mean > 1 and verdict.outcome == "missed"
    lost = [(row.workload, row.pattern, row.impl, ratio) for row, ratio in losses(ROWS)]
    assert lost == [("detr-encoder", "local", "deformops", 0.5), ("tsa-base", "uniform", "stock", 0.5)]


def test_a_target_is_not_met_by_leaving_out_our_failure():
    rows = ROWS + case({"stock": 10.0, OURS: None}, "mask2former")
    assert judge(rows, "op, dense / fastest peer").outcome == "our rows failed"


def test_host_time_and_memory_are_judged_against_their_allowances():
    rows = case({OURS: 10.0}, "detr-decoder", interface="fused", host_us=10.0, peak_mb=2.1, needed_mb=2.0)
    assert judge(rows, "decoder, host time / 20 µs").outcome == "met"
    assert judge(rows, "fused, memory / allowance").outcome == "missed"


def test_the_report_says_what_a_run_lacks():
    text = report.render(ROWS)
    assert "missing from this run: deformops-softmax, deformops-triton, deformops-triton-softmax." in text
    assert "Nothing was compiled" in text
    assert "dcnv4" in text.partition("## Rows without a time")[2]


def test_the_csv_has_the_agreed_columns_and_reads_back(tmp_path):
    results.write(tmp_path / "rows.csv", ROWS)
    header = "gpu,workload,pattern,interface,pass,dtype,impl,accumulate,gpu_us,wall_us,peak_mb,rel_error,"
    assert (tmp_path / "rows.csv").read_text().startswith(header)
    assert results.read(tmp_path / "rows.csv") == ROWS
