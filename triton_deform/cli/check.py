"""Run every operator forward and backward, and compare it with fp64 and, on a GPU, with the speed of grid_sample."""

import argparse
import os
import platform
import shutil
import sysconfig
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import torch

from triton_deform import accuracy, reference, workloads
from triton_deform.problem import PLAIN, TRAINING, Needs, Problem, Tensors

ON_GPU = ("detr-encoder", "tsa-maptr", "sca-tiny", "N=6,shared=1,Q=900,levels=32x88+16x44,P=13", "internimage-stage3")
ON_CPU = (
    "levels=6x8+3x4,M=2",
    "T=2,levels=8x6,M=2",
    "N=3,Z=2,Q=36,levels=5x8,M=2",
    "N=3,shared=1,Q=2,levels=5x8,M=2,P=2",
    "window=3,levels=3x4,M=2,D=8",
)


def run(arguments: argparse.Namespace) -> int:
    gpu, backend = torch.cuda.is_available(), "triton" if find_spec("triton") else "torch"
    if not gpu:
        os.environ["TRITON_INTERPRET"] = "1"
    triton_version = __import__("triton").__version__ if backend == "triton" else "not installed"
    print(f"Python {platform.python_version()}, torch {torch.__version__}, Triton {triton_version}")
    print(f"Device: {torch.cuda.get_device_name() if gpu else 'CPU'}")
    if backend == "torch":
        print("Backend: PyTorch. The kernels need Triton, which comes with the GPU builds of torch for Linux.")
    elif gpu:
        print("Backend: Triton. A first run also compiles and tunes the kernels.")
    else:
        print("Backend: Triton's interpreter, at a small size, because there is no GPU. Your calls will use PyTorch.")

    passed = True
    for name, problem in problems(ON_GPU if gpu else ON_CPU, "cuda" if gpu else "cpu"):
        try:
            passed &= _check(name, problem, backend, timed=gpu and backend == "triton")
        except Exception:
            for remedy in missing_tools() if gpu else ():
                print(remedy, flush=True)
            raise
    print("All results are right." if passed else "FAILED: some results are wrong. Please report this output.")
    return 0 if passed else 1


def problems(names: Sequence[str], device: str) -> list[tuple[str, Problem]]:
    """The first workload on the plain operator, and then each on its own, in fp32 and in bf16."""
    layers = [workloads.parse(name) for name in names]
    pairs = product([layers[0].plain(), *layers], (torch.float32, torch.bfloat16))
    return [(layer.name, layer.problem(dtype, device)) for layer, dtype in pairs]


def _check(name: str, problem: Problem, backend: str, timed: bool) -> bool:
    tensors, call = workloads.inputs(problem), accuracy.operator(problem, backend)
    grad_out = accuracy.smooth_grad_out(problem, tensors)
    errors = accuracy.errors(problem, tensors, grad_out, accuracy.evaluate(call, tensors, grad_out))
    wrong = [f"{part} {error.found:.1e} > {error.limit:.1e}" for part, error in errors.items() if not error.ok]
    output = errors.pop("output").found
    line = f"{problem.operator:22} {name:41} {str(problem.dtypes[0])[6:]:8} error {output:.0e}"
    line += f", gradients {max(error.found for error in errors.values()):.0e}"
    if timed:
        line += ", {:.1f}× grid_sample forward, {:.1f}× with backward".format(*speed_ups(problem, tensors, call))
    print(line, f"WRONG: {', '.join(wrong)}" if wrong else "ok", sep="  ", flush=True)
    return not wrong


def speed_ups(problem: Problem, tensors: Tensors, call: accuracy.Operator) -> list[float]:
    from triton_deform.tuning import search

    def grid_sample(tensors: Tensors) -> torch.Tensor:
        if problem.operator != PLAIN or problem.shapes is None:
            return reference.attend(problem, tensors)
        locations, weights = tensors.offsets.flatten(3, 4), tensors.logits.flatten(3)
        return reference.sample(tensors.value.float(), problem.shapes, locations, weights, problem.points)

    grad_out = torch.ones_like(call(tensors))

    def time(operator: accuracy.Operator, backward: bool) -> float:
        needs = TRAINING if backward else Needs()
        return search.gpu_timer(lambda: accuracy.evaluate(operator, tensors, grad_out, needs))

    return [time(grid_sample, backward) / time(call, backward) for backward in (False, True)]


def missing_tools() -> list[str]:
    """Triton builds a small launcher in C the first time that it runs."""
    remedies = []
    if not any(shutil.which(compiler) for compiler in (os.environ.get("CC", "gcc"), "clang")):
        remedies.append("Triton needs a C compiler. Install one (apt install gcc), or name it in CC.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        version = sysconfig.get_python_version()
        remedies.append(f"Triton needs Python's headers. Install them (apt install python{version}-dev).")
    return remedies
