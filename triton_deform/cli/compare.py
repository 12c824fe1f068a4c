"""Compare triton_deform with every other implementation that is installed: time, peak memory and error."""

import argparse
import sys
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from triton_deform import workloads
from triton_deform.comparison import files, runs
from triton_deform.comparison.cases import DTYPES, INTERFACES, PASSES, PATTERNS, WITH_BACKWARD, Case
from triton_deform.comparison.implementations import COMPILED, DETERMINISTIC, FORCED
from triton_deform.comparison.peers import PEERS


class Defaults(NamedTuple):
    """What runs when no option says otherwise. These values give a first answer within two minutes."""

    gpu_workloads: Sequence[str] = ("detr-encoder",)  # A first call of each kind also searches for a config.
    cpu_workloads: Sequence[str] = ("tsa-tiny", "rtdetr-decoder")
    interfaces: Sequence[str] = ("op", "fused")
    patterns: Sequence[str] = ("local",)
    dtypes: Sequence[str] = ("fp32",)
    compile_on_gpu: bool = False
    deterministic: bool = False
    time_limit: float | None = 90  # seconds, when no workload is named
    out: Path = Path("compare-results")


def add_arguments(parser: argparse.ArgumentParser, defaults: Defaults | None = None) -> None:
    defaults = defaults or Defaults()
    add, switch = parser.add_argument, argparse.BooleanOptionalAction

    def choice(option: str, choices: Sequence[str], default: Sequence[str], meaning: str, dest: str) -> None:
        text = f"{meaning}. Default: {' '.join(default)}"
        add(option, nargs="+", type=str.lower, choices=choices, default=default, dest=dest, help=text)

    names = f"Names: {', '.join(workloads.WORKLOADS)}"
    usual = f"Default: {' '.join(defaults.gpu_workloads)} on a GPU, and {' '.join(defaults.cpu_workloads)} on a CPU"
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"each is {workloads.SYNTAX}. {names}. {usual}")
    choice(
        "--interface", INTERFACES, defaults.interfaces, "ms_deform_attn, the fused operators or layers", "interfaces"
    )
    choice("--pattern", PATTERNS, defaults.patterns, "samples land near their references, or anywhere", "patterns")
    choice("--dtype", list(DTYPES), defaults.dtypes, "of the value", "dtypes")
    choice("--pass", PASSES, PASSES, "forward runs under no_grad", "passes")
    add("--peers", nargs="*", type=str.lower, choices=PEERS, default=list(PEERS), metavar="PEER", help=" ".join(PEERS))
    when = "on with a GPU" if defaults.compile_on_gpu else "off"
    add("--compile", action=switch, help=f"also time under torch.compile. Default: {when}")
    add("--deterministic", action=switch, default=defaults.deterministic, help="also time our deterministic mode")
    add("--algorithms", action="store_true", help="on a GPU, also time each of our backward algorithms, untuned")
    add("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--seconds", type=float, default=0.2, help="the length of each timing. Default: %(default)s")
    limit = "none" if defaults.time_limit is None else f"{defaults.time_limit:g}, or none if a workload is named"
    add("--time-limit", type=float, metavar="SECONDS", help=f"stop then, and report what is done. Default: {limit}")
    add("--out", type=Path, default=defaults.out, help="the folder for the CSV, report and plots. Default: %(default)s")
    add("--report", type=Path, metavar="CSV", help="measure nothing, and make the report and plots from this file")
    parser.set_defaults(defaults=defaults, refuse=parser.error)


def run(arguments: argparse.Namespace) -> int:
    return exit_code(perform(arguments))


def perform(arguments: argparse.Namespace, appendix: Callable[[runs.Run], str] = lambda run: "") -> runs.Run:
    """Measure or read the rows, and publish them with an `appendix` to the report."""
    try:
        if arguments.report:
            rows = files.read(arguments.report)
        else:
            cases, settings = _cases(arguments), _settings(arguments)
        folder = files.new_folder(arguments.out)
    except (OSError, ValueError) as error:
        arguments.refuse(str(error))
    if arguments.report:
        absent = [name for name in PEERS if not any(row.impl == name for row in rows)]
        result = runs.Run(rows, dict.fromkeys(absent, "not in this file"))
    else:
        result = runs.execute(cases, settings, folder)
    runs.publish(result, folder, appendix(result))
    if result.out_of_time:
        print("Pass a larger --time-limit to finish it.")
    return result


def exit_code(result: runs.Run) -> int:
    """130 after Ctrl-C, and 1 if one of our own rows failed or none has a time."""
    ours = [row for row in result.rows if row.ours]
    return 130 if result.interrupted else int(any(row.failed for row in ours) or not any(row.time for row in ours))


def _cases(arguments: argparse.Namespace) -> list[Case]:
    gpu, defaults = arguments.device == "cuda", arguments.defaults
    if gpu and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU, and torch finds none")
    texts = arguments.workloads or (defaults.gpu_workloads if gpu else defaults.cpu_workloads)
    cases = []
    for workload, interface in product([workloads.parse(text) for text in texts], arguments.interfaces):
        own = [
            Case.of(workload, interface, dtype, pattern, pass_ == WITH_BACKWARD, arguments.device)
            for dtype, pattern, pass_ in product(arguments.dtypes, arguments.patterns, arguments.passes)
        ]
        if own[0].obstacle:
            print(f"{workload.name} has no {interface} rows: {own[0].obstacle}.", file=sys.stderr)
        else:
            cases += own
    if not cases:
        raise ValueError("there is nothing to measure")
    return list(dict.fromkeys(cases))


def _settings(arguments: argparse.Namespace) -> runs.Settings:
    defaults, compiled, time_limit = arguments.defaults, arguments.compile, arguments.time_limit
    if compiled is None:
        compiled = defaults.compile_on_gpu and arguments.device == "cuda"
    if time_limit is None and not arguments.workloads:
        time_limit = defaults.time_limit
    modes = [COMPILED] * compiled + [DETERMINISTIC] * arguments.deterministic
    modes += [*FORCED] * (arguments.algorithms and arguments.device == "cuda")
    return runs.Settings(arguments.peers, modes, arguments.seconds, time_limit)
