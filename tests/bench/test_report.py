"""Targets and reports, from made-up rows."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

import bench
from bench.judging.report import render
from bench.judging.targets import ONLY_GRID_SAMPLE, losses, verdicts
from triton_deform.comparison import files
from triton_deform.comparison.implementations import OURS
from triton_deform.comparison.results import PENDING, Row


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


@pytest.mark.parametrize("gpu", ["Test GPU", "CPU"])
def test_beating_only_grid_sample_is_not_beating_the_fastest_peer(gpu):
    def outcomes(times):
        rows = [replace(row, gpu=gpu, wall_us=row.gpu_us) for row in case({OURS: 1.0, "grid_sample": 50.0, **times})]
        return {verdict.outcome for verdict in verdicts(rows) if "fastest peer" in verdict.target} - {"not measured"}

    assert outcomes({}) == outcomes({"grid_sample+compile": 20.0, "stock": None}) == {ONLY_GRID_SAMPLE}
    assert outcomes({"stock": 10.0}) == {"met"}
    assert outcomes({"grid_sample": 0.5}) == {"missed"}


def test_a_case_that_was_cut_short_is_not_judged():
    rows = case({OURS: 1.0, "stock": 10.0}) + case({"dcnv4": None}, note=PENDING)
    assert judge(rows, "any row / fastest peer").outcome == "not measured"


def test_the_report_lists_losses_and_takes_any_workload_name():
    text = render(ROWS + case({"stock": 1.0, OURS: 4.0}, "my own layer"))
    assert re.search(r"my own layer .* stock .* 0.25", text.partition("## Targets")[0])


@pytest.mark.parametrize("path", sorted(Path(bench.__file__).parent.glob("results/cpu-*.csv")))
def test_the_published_results_open(path):
    assert "op, dense / stock" in render(files.read(path))
