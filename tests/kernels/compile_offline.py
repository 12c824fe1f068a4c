"""Run by test_compile.py in a process without the interpreter: `python -m tests.kernels.compile_offline JOB TARGET`."""

import re
import sys
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

import torch
import triton

from bench.counting import offline
from tests.helpers import ALL, make, run
from triton_deform import accuracy, tuning, workloads
from triton_deform.kernels.compiling import compile_together
from triton_deform.kernels.passes import build
from triton_deform.kernels.signature import Signature
from triton_deform.ops.triton_plan import TritonPlan
from triton_deform.problem import FORWARD, TRAINING, Needs, Pass
from triton_deform.tuning import trials


def both_passes(problem, tensors, needs=ALL, deterministic=False):
    torch.use_deterministic_algorithms(deterministic)
    run(problem, tensors, "triton", torch.ones(problem.output_shape), needs)
    torch.use_deterministic_algorithms(False)


def small(text, plain=False, dtype=torch.float32, **changes):
    return make(text, plain, dtype, "cpu", **changes)


def unaligned(tensor):
    return None if tensor is None else tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape)


def variants(driver):
    """Every operator, option, dtype and algorithm, with axes of size 1 and unaligned tensors."""
    problem, tensors = small("Q=1,levels=1x1,M=1,D=1,P=1", True)
    both_passes(problem, tensors._make(map(unaligned, tensors)), deterministic=True)
    problem, tensors = small("B=2,Q=5,levels=3x4+2x2,M=2,D=8,P=2+1,box=1", dtype=torch.float16, discrete=True)
    both_passes(problem, tensors._make(map(unaligned, tensors)), deterministic=True)
    both_passes(*small("T=2,levels=3x4,M=2,D=71,P=1,box=1", dtype=torch.float64), deterministic=True)
    with tuning.override(tuning.Config(8, 2, 2, 2, 2, 4), tuning.Config(32, 2, 4, 2, band=4, algorithm="binned")):
        both_passes(*small("N=3,Z=2,Q=9,levels=3x4+2x2,M=2,D=32,P=2", dtype=torch.bfloat16))
    both_passes(*small("N=2,shared=1,Q=3,levels=3x4+2x2,M=7,D=8,P=2"), deterministic=True)
    both_passes(*small("window=3,stride=2,levels=3x4,M=2,D=16", dtype=torch.float16))
    # Tables in GPU memory.
    problem, tensors = small("levels=3x4+2x2,M=2,D=16,P=1")
    tensors = tensors._replace(shapes=torch.tensor(problem.shapes), starts=torch.tensor([0, 12], dtype=torch.int32))
    signature = Signature(replace(problem, shapes=None), tensors)
    build(signature, tuning.Config(band=4), FORWARD)(tensors)
    signature.device_starts, signature.host_starts = True, None
    build(signature, tuning.Config(band=4), Pass(True, ALL))(tensors, torch.ones(problem.output_shape))
    assert {kernel.name for kernel in driver.compiled} == {
        "forward_kernel",
        "backward_kernel",
        "sort_kernel",
        "walk_kernel",
        "carry_kernel",
    }


def machine_code(driver):
    """The heuristic's kernels for a dense call have the properties that they were designed for."""
    for name, plain, dtype in [("detr-encoder", True, torch.float32), ("tsa-maptr", False, torch.bfloat16)]:
        workload = workloads.WORKLOADS[name]
        problem = (workload.plain() if plain else workload).problem(dtype)
        tensors = workloads.inputs(problem)
        driver.launches.clear()
        both_passes(problem, tensors, TRAINING)
        kernels = {id(kernel): kernel for kernel, _ in driver.launches}.values()
        forward, _, _, walk, _ = kernels
        for kernel in kernels:
            code, registers = offline.instructions(kernel), offline.resources(kernel)["REG"]
            assert kernel.metadata.shared == 0 and not any("BAR" in line for line in code)
            assert not any("LDL" in line or "STL" in line for line in offline.sampling_loop(code))
            assert registers <= 80, f"fewer than 24 warps of {kernel.name} stay resident"
        gathers = [
            line for line in offline.sampling_loop(offline.instructions(forward)) if line[0] == "@" and "LDG" in line
        ]
        assert len(gathers) >= 16 and all("LDG.E.128" in line for line in gathers)
        atomics = [line for line in offline.instructions(walk) if "RED" in line or "ATOM" in line]
        assert atomics and all("REDG.E.ADD.F32x4" in line for line in atomics)


def changing_sizes(driver):
    """Multi-scale training compiles nothing new, and a forward call is one launch."""
    for kind in ("T=2,", "N=2,Z=1,Q={q},"):
        counts = []
        for batch, height, width in [(1, 3, 5), (2, 16, 16), (3, 1, 2), (2, 17, 1), (16, 2, 4)]:
            problem, tensors = small(f"{kind.format(q=height**2)}B={batch},levels={height}x{width},M=1,D=3,P=1")
            if "N" in kind:  # The module's layout, whose stride between pixels grows with B.
                value = torch.empty(2, problem.pixels, batch + 1, 1, 3).permute(2, 0, 1, 3, 4)[:batch]
                tensors = tensors._replace(value=value)
            for deterministic in (False, False, "T" in kind):  # A second call takes the short way to the kernel.
                both_passes(problem, tensors, TRAINING, deterministic)
            driver.launches.clear()
            accuracy.operator(problem, "triton")(tensors)
            assert len(driver.launches) == 1
            counts.append(len(driver.compiled))
        assert len(set(counts)) == 1, counts


def with_jit_hooks(driver):
    """Triton writes a kernel's constants as JSON for these hooks, which serving frameworks set."""
    seen = []
    triton.knobs.runtime.jit_cache_hook = lambda **details: None
    triton.knobs.runtime.jit_post_compile_hook = lambda **details: seen.append(details["fn"].name)
    both_passes(*small("Q=1,levels=1x1,M=1,D=1,P=1", True), deterministic=True)
    assert len(seen) == len(driver.compiled) == 6


def compiling_together(driver):
    """It compiles every kernel that the passes then run, and launches none."""
    problem, tensors = small("N=2,Z=1,Q=4,levels=2x2,M=1,D=4,P=1")
    tensors = tensors._replace(value=unaligned(tensors.value))
    trial_for = trials.trials(trials.Call.of(problem, Signature(problem, tensors), tensors), Pass(True, TRAINING))
    batch, compiled = [trial_for(tuning.Config(algorithm="binned", block=block)) for block in (32, 64)], []
    cache = tempfile.TemporaryDirectory()
    triton.knobs.cache.dir = cache.name

    def note(cache_hit, **details):
        compiled.extend([] if cache_hit else [threading.current_thread()])

    triton.knobs.compilation.listener = note
    compile_together(batch, problem.device, 2)
    assert not driver.launches and len(compiled) == 5 and threading.current_thread() not in compiled
    for trial in batch:
        trial()
    with tuning.override(backward=tuning.Config(algorithm="binned")):
        TritonPlan(problem, tensors, None).backward(tensors, torch.ones(problem.output_shape), TRAINING)
    assert len(compiled) == 5


def exact_coordinates(driver):
    """Counting a sample takes no step that another compilation could round differently."""
    sources = []
    triton.knobs.compilation.listener = lambda metadata_group, **details: sources.extend(
        Path(path).read_text() for name, path in metadata_group.items() if name == "sort_kernel.ttir"
    )
    problems = [small("window=3,levels=2x2,M=1,D=4", offset_scale=0.7), small("Q=2,levels=2x2+1x1,M=1,D=4,P=1+3,box=1")]
    for problem, tensors in problems:
        backward = build(Signature(problem, tensors), tuning.Config(algorithm="binned"), Pass(True, Needs(value=True)))
        backward(tensors, torch.ones(problem.output_shape))
    counting = [source for source in sources if "tt.atomic_rmw" in source]
    assert len(counting) == len(problems)
    for source in counting:
        sums = " ".join(re.findall(r"arith\.(?:addf|subf) (%\w+, %\w+)", source)).replace(",", "").split()
        assert "math.fma" in source and "arith.divf" not in source
        assert not set(re.findall(r"(%\w+) = arith\.mulf", source)) & set(sums)


if __name__ == "__main__":
    globals()[sys.argv[1]](offline.activate(sys.argv[2]))
