"""`python -m bench`, `python -m bench.acceptance` and their processes."""

import os

import pytest

from bench import __main__ as command
from bench import acceptance
from triton_deform.comparison import files


def test_the_suite_judges_targets_and_saves_beside_earlier_results(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "FOLDER", tmp_path)
    arguments = "Q=5,M=2,D=4,levels=4x3 --interface op --pattern local --dtype fp32 --peers grid_sample --device cpu"
    assert command.main([*arguments.split(), "--seconds", "0", "--save"]) == 0
    rows = files.read(tmp_path / "out/results.csv")
    assert {row.impl for row in rows} == {"triton_deform", "triton_deform+deterministic", "grid_sample"}
    assert "## Targets" in capsys.readouterr().out
    (first,) = tmp_path.glob("results/cpu-*.csv")
    assert files.read(command._save(rows[:1])) == rows[:1]
    assert files.read(first) == rows


@pytest.mark.parametrize("rehearse", [False, True])
def test_the_acceptance_run_has_valid_comparisons_and_ends_in_ten_minutes(rehearse, tmp_path):
    stages = acceptance.stages(tmp_path, rehearse)
    assert 60 * max(stage.deadline for stage in stages) + acceptance.GRACE < 600
    parsed = [command._parser().parse_args(stage.arguments[1:]) for stage in stages if stage.arguments[0] == "bench"]
    assert [(args.device, args.algorithms) for args in parsed] == [("cpu" if rehearse else "cuda", a) for a in (1, 0)]
    assert {stage.name for stage in stages if stage.deadline <= 5} >= {"check", "comparison", "first tests"}


@pytest.mark.parametrize(
    ("statement", "seconds", "outcome"),
    [
        ("pass", 60, acceptance.PASSED),
        ("1 / 0", 60, "failed with exit code 1"),
        ("import time; time.sleep(60)", 0.2, acceptance.STOPPED),
    ],
)
def test_a_stage_passes_fails_or_is_stopped(statement, seconds, outcome, monkeypatch):
    monkeypatch.setattr(acceptance, "GRACE", 0.2)
    stage = acceptance.Stage("stage", ["timeit", "-n1", "-r1", statement], 1)
    assert acceptance.run(stage, seconds, dict(os.environ)) == outcome
