"""The project's own suite: `python -m triton_deform compare` on every workload, held against the targets."""

import argparse
import re
import sys
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from bench.judging.report import render
from triton_deform.cli import compare
from triton_deform.comparison import Row, files
from triton_deform.comparison.cases import INTERFACES, PATTERNS
from triton_deform.workloads import WORKLOADS

FOLDER = Path(__file__).parent


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    run = compare.perform(arguments, lambda run: render(run.rows))
    if arguments.save and not (arguments.report or run.interrupted or run.out_of_time):
        print(f"The rows are also in {_save(run.rows)}")
    return compare.exit_code(run)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    everything = compare.Defaults(
        gpu_workloads=list(WORKLOADS),
        cpu_workloads=("tsa-tiny", "sca-tiny", "rtdetr-decoder"),
        interfaces=INTERFACES,
        patterns=PATTERNS,
        dtypes=("fp32", "bf16"),
        compile_on_gpu=True,
        deterministic=True,
        time_limit=None,
        out=FOLDER / "out",
    )
    compare.add_arguments(parser, everything)
    parser.add_argument("--save", action="store_true", help="also write a finished run to bench/results/<device>.csv")
    return parser


def _save(rows: Sequence[Row]) -> Path:
    """Write to the device's file or, where that exists, to a numbered one beside it."""
    folder, device = FOLDER / "results", "-".join(re.findall("[a-z0-9]+", rows[0].gpu.lower()))
    paths = (folder / (f"{device}.csv" if number == 1 else f"{device}-run-{number}.csv") for number in count(1))
    path = next(path for path in paths if not path.exists())
    folder.mkdir(exist_ok=True)
    files.write(path, rows)
    return path


if __name__ == "__main__":
    sys.exit(main())
