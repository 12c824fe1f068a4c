"""Test, tune and compare on a GPU within ten minutes. Every stage leaves its results in one folder as it goes."""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from tabulate import tabulate

ROOT = Path(__file__).parent.parent
HEADLINE = ("detr-encoder", "tsa-base", "sca-base")
PEERS = ("deformops", "deformops-triton", "stock", "grid_sample")
REHEARSAL = ("Q=12,M=2,D=8,levels=6x5+3x3", "T=2,M=2,D=8,levels=6x5", "N=6,Q=36,M=2,D=8,levels=6x5")
GRACE = 15  # seconds for an interrupted stage to write what it has
PASSED, STOPPED = "passed", "stopped at its deadline"


class Stage(NamedTuple):
    name: str
    arguments: Sequence[str]  # of `python -m`
    deadline: float  # in minutes from the start of the run, so a stage inherits the time that others left
    must_finish: bool = True


def stages(out: Path, rehearse: bool, scale: float = 1) -> list[Stage]:
    """The first five minutes show that the kernels are right and how fast they are. The rest widens that."""

    def tests(name: str, *arguments: str) -> list[str]:
        # Compilation is most of these tests' time. Without a GPU they are the ordinary test run's job.
        workers = ["--collect-only", "-q"] if rehearse else ["-n", "auto"]
        return ["pytest", "-q", f"--junitxml={out / name}.xml", *workers, *arguments]

    def compare(name: str, *arguments: str) -> list[str]:
        common = ["--interface", "op", "fused", "--pattern", "local", "--no-compile", "--no-deterministic"]
        common += ["--seconds", "0.05", "--out", str(out / name), "--device", "cpu" if rehearse else "cuda"]
        return ["bench", *(REHEARSAL if rehearse else HEADLINE), *common, *arguments]

    first_tests = ["tests/kernels", "-k", "(every_variant and (triton or binned)) or (cold_call and points)"]
    # The budget is for each search, and a workload has eight: two operators, two dtypes and two passes.
    tuned = [*(["--rehearse"] if rehearse else HEADLINE), "--budget", f"{2 * scale:g}"]
    return [
        Stage("compilation", ["bench.counting.precompile", *HEADLINE, *["--count"] * rehearse], 1.5 * scale, False),
        Stage("check", ["triton_deform", "check"], 2.25 * scale),
        Stage("comparison", compare("untuned", "--algorithms", "--peers", *PEERS), 4.25 * scale),
        Stage("first tests", tests("first-tests", *first_tests), 5 * scale),
        Stage("GPU tests", tests("gpu-tests", "-m", "gpu", *["-n", "4"] * (not rehearse)), 7 * scale, False),
        Stage("tuning", ["triton_deform", "tune", *tuned], 8.5 * scale, False),
        Stage("tuned comparison", compare("tuned", "--peers", "deformops-triton"), 9 * scale, False),
        Stage("kernel tests", tests("kernel-tests", "tests/kernels", "-m", "not gpu"), 9.7 * scale, False),
    ]


def run(stage: Stage, seconds: float, environment: dict[str, str]) -> str:
    """Run a stage for at most `seconds`, then interrupt it. Returns its outcome."""
    if seconds <= 0:
        return STOPPED
    with subprocess.Popen([sys.executable, "-m", *stage.arguments], cwd=ROOT, env=environment) as process:
        try:
            code = process.wait(seconds)
            return f"failed with exit code {code}" if code else PASSED
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
        try:
            process.wait(GRACE)
        except subprocess.TimeoutExpired:
            process.kill()
    return STOPPED


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.acceptance", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="go through the stages on the CPU, at tiny sizes")
    parser.add_argument("--minutes", type=float, default=10, help="stretches every deadline (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=ROOT / "bench/out/acceptance", help="default: bench/out/acceptance")
    args = parser.parse_args(argv)
    if not args.rehearse and not torch.cuda.is_available():
        parser.error("torch finds no GPU. Pass --rehearse to go through the stages on the CPU")
    if not args.minutes > 0:
        parser.error(f"--minutes must be positive, got {args.minutes}")
    out = args.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job's stages would inherit "ignore".

    lines, good, start = [], True, time.monotonic()
    for stage in stages(out, args.rehearse, args.minutes / 10):
        print(f"\n== {stage.name}: python -m {' '.join(stage.arguments)}", flush=True)
        environment = {**os.environ, "TRITON_DEFORM_CACHE_DIR": str(out / "tuning")}
        environment["TRITON_DEFORM_AUTOTUNE"] = "0"  # Searches on first use would take the stages' time.
        began = time.monotonic()
        outcome = run(stage, start + 60 * stage.deadline - began, environment)
        good &= outcome == PASSED or (outcome == STOPPED and not stage.must_finish)
        lines.append((stage.name, round(time.monotonic() - began), outcome))
        summary = tabulate(lines, ("rehearsed stage" if args.rehearse else "stage", "seconds", "outcome"), "github")
        (out / "stages.md").write_text(summary + "\n", encoding="utf-8")
    print(f"\n{summary}\n\nThe results are in {out}")
    return int(not good)


if __name__ == "__main__":
    sys.exit(main())
