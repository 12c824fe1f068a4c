"""Compare triton_deform with the installed peers: error, time and peak memory."""

import argparse
import math
import re
import sys
from collections.abc import Sequence
from contextlib import closing
from itertools import product
from pathlib import Path

import torch
from tqdm import tqdm

from triton_deform.comparison import report, results
from triton_deform.comparison.cases import DTYPES, INTERFACES, PASSES, PATTERNS, TRAINING, Case, obstacle
from triton_deform.comparison.implementations import OURS, implementations
from triton_deform.comparison.measure import blank_row, device_name, measure
from triton_deform.comparison.peers import PEERS, absence
from triton_deform.comparison.plots import plot
from triton_deform.comparison.results import Row
from triton_deform.comparison.worker import Failure, isolated
from triton_deform.workloads import SYNTAX, WORKLOADS, parse

FOLDER = Path(__file__).parent
CPU_WORKLOADS = ("tsa-tiny", "sca-tiny", "rtdetr-decoder")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if one of our own rows failed, and 130 if interrupted."""
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        rows = results.read(args.report) if args.report else []
        cases = [] if args.report else _cases(args)
        args.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    interrupted = False
    if cases:
        try:
            _run(cases, args, rows)
        except KeyboardInterrupt:
            interrupted = True
    if rows:
        text = report.render(rows)
        (args.out / "report.md").write_text(text, encoding="utf-8")
        print(text)
        plot(rows, args.out)
        print(f"{'Interrupted. ' * interrupted}The results are in {args.out}")
    return 130 if interrupted else int(any(row.impl.startswith(OURS) and row.time is None for row in rows))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help=f"{SYNTAX}. Names: {', '.join(WORKLOADS)}. Default: all on a GPU, {', '.join(CPU_WORKLOADS)} on a CPU",
    )
    add("--interface", nargs="+", choices=INTERFACES, default=INTERFACES, help="default: all")
    add("--pattern", nargs="+", choices=PATTERNS, default=PATTERNS, help="default: both")
    add("--dtype", nargs="+", choices=DTYPES, default=("fp32", "bf16"), help="default: fp32 bf16")
    add("--pass", nargs="+", choices=PASSES, default=PASSES, dest="passes", help="default: both")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, metavar="PEER", help=f"default: {' '.join(PEERS)}")
    add("--compile", action=argparse.BooleanOptionalAction, help="torch.compile rows too. Default: only on a GPU")
    add("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--seconds", type=float, default=0.2, help="for each timing (default: %(default)s)")
    add("--out", type=Path, default=FOLDER / "out", help="for results.csv, report.md and plots (default: bench/out)")
    add("--save", action="store_true", help="also write a finished run to bench/results/<device>.csv")
    add("--report", type=Path, metavar="CSV", help="measure nothing: make the report and plots from this file")
    return parser


def _cases(args: argparse.Namespace) -> list[Case]:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU, and torch finds none")
    if not 0 <= args.seconds < math.inf:
        raise ValueError(f"--seconds must be zero or more, got {args.seconds}")
    workloads = [parse(text) for text in args.workloads or (WORKLOADS if args.device == "cuda" else CPU_WORKLOADS)]
    cases = []
    for interface, workload in product(args.interface, workloads):
        if reason := obstacle(workload, interface):
            print(f"{workload.name} has no {interface} rows: {reason}")
            continue
        for dtype, pattern, pass_ in product(args.dtype, args.pattern, args.passes):
            cases.append(Case(workload, interface, dtype, pattern, pass_ == TRAINING, args.device))
    if not cases:
        raise ValueError("there is nothing to measure")
    return list(dict.fromkeys(cases))


def _present(names: Sequence[str], device: str) -> list[str]:
    reasons = dict(zip(names, isolated(absence, [(name, device) for name in names]), strict=True))
    for name, reason in reasons.items():
        print(f"{name}: {f'missing ({reason.message})' if isinstance(reason, Failure) else reason or 'found'}")
    return [name for name, reason in reasons.items() if not reason]


def _run(cases: Sequence[Case], args: argparse.Namespace, rows: list[Row]) -> None:
    """Append to `rows`, and write the CSV after each."""
    name = device_name(args.device)
    print(f"{name}, torch {torch.__version__}")
    peers = _present(list(args.peers), args.device)
    compiled = args.device == "cuda" if args.compile is None else args.compile
    jobs = [(case, rival, args.seconds) for case in cases for rival in implementations(case, peers, compiled)]
    with closing(isolated(measure, jobs)) as outcomes, tqdm(jobs, unit="row") as progress:
        for case, implementation, _ in progress:
            progress.set_postfix_str(f"{case.workload.name} {case.interface} {case.dtype} {implementation.name}")
            row = next(outcomes)
            rows.append(blank_row(case, implementation, f"failed: {row.message}") if isinstance(row, Failure) else row)
            results.write(args.out / "results.csv", rows)
    if args.save:
        results.write(FOLDER / "results" / f"{'-'.join(re.findall('[a-z0-9]+', name.lower()))}.csv", rows)


if __name__ == "__main__":
    sys.exit(main())
