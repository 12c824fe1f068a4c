"""Search widely for the fastest kernel configs on this GPU, and store them."""

import argparse
import os
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from itertools import product

import torch
from tqdm import tqdm

from triton_deform import workloads
from triton_deform.problem import FORWARD, TRAINING, Pass
from triton_deform.tuning import candidates, selection, store

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PASSES = {"forward": FORWARD, "backward": Pass(True, TRAINING)}
REHEARSAL = "levels=4x4,M=1,D=8,P=4"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def workload(text: str) -> workloads.Workload:
        try:
            return workloads.parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    names = ", ".join(workloads.WORKLOADS)
    parser.add_argument("workloads", nargs="*", type=workload, help=f"each is {workloads.SYNTAX}. Default: {names}")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["fp32", "bf16"], help="default: fp32 bf16")
    parser.add_argument("--passes", nargs="+", choices=PASSES, default=list(PASSES), help="default: both")
    interfaces = ["op", "fused"]
    parser.add_argument(
        "--interfaces", nargs="+", choices=interfaces, default=interfaces, help="op is ms_deform_attn. Default: both"
    )
    parser.add_argument("--budget", type=float, default=30, help="seconds for each search. Default: 30")
    parser.add_argument(
        "--rehearse", action="store_true", help="without a GPU: one tiny layer in the interpreter, with nothing stored"
    )


def run(arguments: argparse.Namespace) -> int:
    gpu = torch.cuda.is_available() and not arguments.rehearse
    if find_spec("triton") is None or not (gpu or arguments.rehearse):
        print("Tuning needs a GPU and Triton. With only Triton, --rehearse tries the steps.", file=sys.stderr)
        return 1
    layers = arguments.workloads or list(workloads.WORKLOADS.values())
    if not gpu:
        os.environ["TRITON_INTERPRET"] = "1"
        layers = [workloads.parse(REHEARSAL)]
        print("Rehearsal in Triton's interpreter: its times say nothing about a GPU, and nothing is stored.")
    # These import Triton, which reads TRITON_INTERPRET when it is imported.
    from triton_deform.tuning.jobs import describe_result
    from triton_deform.tuning.trials import Call

    device = torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")
    jobs = {}
    for layer, interface, dtype, name in product(layers, arguments.interfaces, arguments.dtypes, arguments.passes):
        problem = (layer.plain() if interface == "op" else layer).problem(DTYPES[dtype], device)
        jobs[candidates.key(problem, PASSES[name])] = layer.name, problem, PASSES[name]

    status = 0
    try:
        for name, problem, pass_ in tqdm(jobs.values(), "tuning", unit="search", disable=None):
            result = selection.tune_pass(Call(problem), pass_, arguments.budget, timer=None if gpu else _wall_timer)
            if result is None:
                status = 1
            else:
                tqdm.write(f"{name} {describe_result(problem, pass_, result)}")
    except KeyboardInterrupt:
        print("Interrupted. The finished searches are kept.")
        status = 130
    if (gpu_name := selection.gpu_name(device)) is not None:
        table = store.user_table(gpu_name)
        saved = len(jobs.keys() & store.read(table).keys())
        print(f"{table} holds {saved} of these {len(jobs)} results.")
        status = status or int(saved < len(jobs))
    return status


def _wall_timer(trial: Callable[[], object]) -> float:
    start = time.perf_counter()
    trial()
    return 1e6 * (time.perf_counter() - start)
