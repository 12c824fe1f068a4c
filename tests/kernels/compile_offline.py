"""Run by test_compile.py in a process without the interpreter: `python -m tests.kernels.compile_offline JOB TARGET`."""

import sys
from dataclasses import replace

import torch

from bench.counting import offline
from tests.helpers import ALL, make, run
from triton_deform import accuracy, tuning, workloads
from triton_deform.kernels.passes import build
from triton_deform.kernels.signature import Signature
from triton_deform.problem import FORWARD, TRAINING, Pass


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
        (forward, _), (backward, _) = driver.launches
        for kernel in (forward, backward):
            code = offline.instructions(kernel)
            assert kernel.metadata.shared == 0
            assert not any("LDL" in line or "STL" in line for line in offline.sampling_loop(code))
            assert not plain or offline.resources(kernel)["STACK"] == 0
            assert not any("BAR" in line for line in code)
        gathers = [
            line for line in offline.sampling_loop(offline.instructions(forward)) if line[0] == "@" and "LDG" in line
        ]
        assert len(gathers) >= 16 and all("LDG.E.128" in line for line in gathers)
        atomics = [line for line in offline.instructions(backward) if "RED" in line or "ATOM" in line]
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


if __name__ == "__main__":
    globals()[sys.argv[1]](offline.activate(sys.argv[2]))
