"""The command line."""

import argparse
import sys
from collections.abc import Sequence

from triton_deform.cli import check, compare, run, tune


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m triton_deform")
    commands = parser.add_subparsers(required=True, metavar="{check,compare,run,tune}")
    commands.add_parser("check", help=check.__doc__, description=check.__doc__).set_defaults(run=check.run)
    comparer = commands.add_parser("compare", help=compare.__doc__, description=compare.__doc__)
    compare.add_arguments(comparer)
    comparer.set_defaults(run=compare.run)
    run.add_arguments(commands.add_parser("run", help=run.__doc__, description=run.__doc__))
    tuner = commands.add_parser("tune", help=tune.__doc__, description=tune.__doc__)
    tune.add_arguments(tuner)
    tuner.set_defaults(run=tune.run)
    arguments = parser.parse_args(argv)
    return arguments.run(arguments)


if __name__ == "__main__":
    sys.exit(main())
