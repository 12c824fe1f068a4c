"""Compile the kernels of `check` and of a comparison side by side, so that both then find them in Triton's cache."""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch

from triton_deform import accuracy, tuning, workloads
from triton_deform.cli import check
from triton_deform.kernels.compiling import compile_together, distinct_kernels
from triton_deform.problem import EVERY_GRADIENT, TRAINING, Needs, Pass, Problem
from triton_deform.tuning import candidates, search


def _train(problem: Problem, needs: Needs, config: tuning.Config | None) -> None:
    tensors = workloads.inputs(problem)
    # Launches are deferred only in this thread, so the backward pass must stay in it.
    with tuning.override(backward=config), torch.autograd.set_multithreading_enabled(False):
        grad_out = tensors.value.new_empty(problem.output_shape)
        accuracy.evaluate(accuracy.operator(problem, "triton"), tensors, grad_out, needs)


def _runs(layers: list[workloads.Workload], device: str) -> Iterator[Callable[[], None]]:
    for _, problem in check.problems(check.ON_GPU, device):
        yield from (partial(_train, problem, needs, None) for needs in (EVERY_GRADIENT, TRAINING))
    for layer, dtype in product([*layers, *(layer.plain() for layer in layers)], (torch.float32, torch.bfloat16)):
        problem = layer.problem(dtype, device)
        for algorithm in ("binned", "direct"):
            yield partial(_train, problem, TRAINING, candidates.heuristic_for(problem, Pass(True, TRAINING), algorithm))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.counting.precompile", description=__doc__)
    parser.add_argument("workloads", nargs="*", type=workloads.parse, help="those of the comparison")
    parser.add_argument("--count", action="store_true", help="only count the kernels, which needs no GPU")
    arguments, start = parser.parse_args(), time.monotonic()
    tuning.set_autotune(False)
    if arguments.count:
        from bench.counting import offline

        offline.activate("sm_90")
        print(f"There are {len(distinct_kernels(list(_runs(arguments.workloads, 'cpu'))))} kernels to compile.")
        return
    device = torch.device("cuda", torch.cuda.current_device())
    count = compile_together(list(_runs(arguments.workloads, "cuda")), device, search.compile_threads())
    print(f"Compiled {count} kernels in {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()
