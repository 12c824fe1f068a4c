"""Run an unedited script or module with every deformable attention layer switched, as by `triton_deform.enable()`."""

import argparse
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

from triton_deform.integrations import enable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--backend BACKEND] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument("--backend", choices=("auto", "triton", "torch"), default="auto", help="default: auto")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script or the module, then its own arguments")
    parser.set_defaults(run=run, refuse=parser.error)


def run(arguments: argparse.Namespace) -> int:
    """The program's `SystemExit` or error passes through, and so sets the exit code as it would on its own."""
    if not arguments.command:
        arguments.refuse("name a script, or a module after -m")
    target = arguments.command[0]
    sys.argv = list(arguments.command)
    if arguments.is_module:
        enable(backend=arguments.backend)  # Finding a module imports its package, which may import an extension.
        if find_spec(target.partition(".")[0]) is None or find_spec(target) is None:
            arguments.refuse(f"there is no module named {target!r}")
        runpy.run_module(target, run_name="__main__", alter_sys=True)
        return 0
    script = Path(target)
    if not script.exists():
        arguments.refuse(f"there is no file {target!r}")
    if sys.path[0] == str(Path.cwd()) and not getattr(sys.flags, "safe_path", False):
        del sys.path[0]  # `python -m` put it there, where `python SCRIPT` puts the script's folder.
    if script.is_file():
        sys.path.insert(0, str(script.resolve().parent))
    enable(backend=arguments.backend)
    runpy.run_path(str(script.absolute()), run_name="__main__")
    return 0
