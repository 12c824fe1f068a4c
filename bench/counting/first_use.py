"""What searching on first use costs in compilation and in memory, on the stand-in driver."""

import logging
import os
import random
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from triton_deform import accuracy, workloads
from triton_deform.comparison.meters import peak_bytes
from triton_deform.problem import TRAINING, Pass, Problem, Tensors

HEADERS = ("dtype", "Keys met", "Searches", "Kernels", "CPU seconds", "Longest chain")
MEMORY_HEADERS = ("Workload", "Call MB", "Search MB", "Search / call")
STEPS = 200


def _layers(sizes: random.Random, dtype: torch.dtype) -> list[Problem]:
    """One step of DINO: a padded batch of two images, and 900 queries plus those for denoising."""
    short = sizes.randrange(480, 801, 32)
    long = min(1333, int(short * sizes.uniform(1, 1.8)))
    shapes = tuple((-(-short // stride), -(-long // stride)) for stride in (8, 16, 32, 64))
    encoder = replace(workloads.WORKLOADS["detr-encoder"], shapes=shapes, queries=sum(h * w for h, w in shapes))
    decoder = replace(workloads.WORKLOADS["detr-decoder"], shapes=shapes, queries=900 + sizes.randrange(201))
    return [encoder.problem(dtype), decoder.problem(dtype)]


def _step(problem: Problem) -> None:
    """No kernel runs, so the inputs need no values."""
    batch, queries, heads, levels = problem.batch, problem.queries, problem.heads, len(problem.points)
    points = (batch, queries, heads, levels, problem.points[0])
    shapes = [(batch, problem.pixels, heads, problem.channels), (batch, queries, levels, 2 + 2 * problem.box)]
    pairs = zip([*shapes, (*points, 2), points], problem.dtypes, strict=True)
    value, references, offsets, logits = (torch.empty(shape, dtype=dtype) for shape, dtype in pairs)
    call, grad_out = accuracy.operator(problem, "triton"), value.new_empty(problem.output_shape)
    accuracy.evaluate(call, Tensors(value, references, offsets, logits), grad_out, TRAINING)


def first_use(dtype: torch.dtype) -> list[Any]:
    """Compilation in 200 multi-scale DETR steps, from empty caches. The chain adds up each search's slowest kernel."""
    from bench.counting import offline
    from triton_deform.kernels.launch import Launch
    from triton_deform.tuning import candidates, jobs, search, selection

    offline.activate("sm_90").recording = False
    logging.getLogger("triton_deform").setLevel(logging.ERROR)  # Each search would log the stand-in timer's figure.
    searches: list[list[float]] = []
    compile_one: Callable[..., None] = Launch.compile

    def timed(*arguments: Any) -> None:
        before = time.process_time() + sum(os.times()[2:4])  # The assembler is a child process.
        compile_one(*arguments)
        searches[-1].append(time.process_time() + sum(os.times()[2:4]) - before)

    def one_by_one(runs: Any, device: torch.device, threads: int) -> None:
        searches.append([])
        compile_together(runs, device, 1)

    compile_together = jobs.compile_together
    vars(jobs).update(compile_together=one_by_one)
    vars(selection).update(gpu_name=lambda device: "Stand-in", is_capturing=lambda: False)
    vars(search).update(compile_threads=lambda: 8, gpu_timer=lambda trial: 1.0, agree=lambda *digests: True)
    Launch.compile = timed  # type: ignore[method-assign, assignment]
    sizes, keys = random.Random(0), set()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TRITON_CACHE_DIR=folder, TRITON_DEFORM_CACHE_DIR=folder, TRITON_DEFORM_AUTOTUNE="1")
        for _ in range(STEPS):
            for problem in _layers(sizes, dtype):
                keys.add((problem.box, candidates.Bucket.of(problem)))
                _step(problem)
    compiled = [seconds for batch in searches for seconds in batch if seconds > 0.05]  # The rest were in the cache.
    name = str(dtype).removeprefix("torch.")
    return [name, 2 * len(keys), len(searches), len(compiled), sum(compiled), sum(map(max, searches))]


def search_memory(name: str) -> list[Any]:
    """Peak memory of a bf16 training step with its inputs, and what a backward search allocates beside it."""
    from bench.counting import offline
    from triton_deform.tuning import candidates, search, trials

    offline.activate("sm_90").recording = False
    vars(search).update(agree=lambda *digests: True)  # No kernel runs, so no result is right.
    problem, backward = workloads.WORKLOADS[name].problem(torch.bfloat16), Pass(True, TRAINING)
    tensors = workloads.inputs(problem)
    grad_out = tensors.value.new_empty(problem.output_shape)

    def step() -> None:
        accuracy.evaluate(accuracy.operator(problem, "triton"), tensors, grad_out, TRAINING)

    def timer(trial: trials.Trial) -> float:
        trial()
        return 1.0

    def run_search() -> None:
        configs = candidates.candidates(problem, backward)
        search.search(trials.trials(trials.Call(problem), backward), configs, timer, budget=float("inf"))

    inputs = sum(tensor.nbytes for tensor in (*tensors, grad_out) if tensor is not None)
    call, searched = inputs + peak_bytes(step, "cpu"), peak_bytes(run_search, "cpu")
    return [name, round(call / 1e6), round(searched / 1e6), searched / call]
