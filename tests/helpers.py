"""Small calls, and the one comparison with fp64 that the tests share."""

from dataclasses import replace

import torch

from triton_deform import accuracy, workloads
from triton_deform.problem import EVERY_GRADIENT

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ALL = EVERY_GRADIENT

# name: (workload, whether through the plain operator, changes to the problem)
VARIANTS = {
    "boxes-one-level": ("Q=7,levels=3x5,M=2,D=8,P=2,box=1", False, {}),
    "plain": ("B=2,levels=3x5+2x1,M=1,D=8,P=2", True, {}),
    "plain-ragged": ("Q=7,levels=3x5+4x2,M=2,D=8,P=1+2", True, {}),
    "plain-discrete": ("Q=7,levels=3x5+4x2,M=2,D=8,P=2", True, {"discrete": True}),
    "points": ("levels=3x9+2x1,M=2,D=8,P=2", False, {}),
    "boxes": ("B=2,Q=7,levels=3x5+4x2,M=2,D=8,P=2+1,box=1", False, {"offset_scale": 0.3}),
    "boxes-discrete": ("Q=7,levels=3x5+4x2,M=2,D=8,P=2,box=1", False, {"discrete": True}),
    "tsa": ("B=2,T=2,levels=3x9,M=1,D=8,P=2", False, {}),
    "sca": ("B=2,N=3,Z=2,Q=16,levels=3x5+4x2,M=1,D=8,P=2", False, {}),
    "aggregation": ("B=2,N=3,shared=1,Q=5,levels=3x5+4x2,M=2,D=8,P=2", False, {}),
    "dcn": ("B=2,window=2,levels=2x3,M=2,D=8", False, {"offset_scale": 1.5}),
}
OPERATORS = ["plain", "points", "tsa", "sca", "aggregation", "dcn"]


def make(text, plain=False, dtype=torch.float32, device=DEVICE, **changes):
    """A problem and its inputs. Cameras see queries at random: some are seen by none, and some by all."""
    workload = workloads.parse(text)
    problem = replace((workload.plain() if plain else workload).problem(dtype, device), **changes)
    tensors = workloads.inputs(problem)
    if tensors.visible is not None:
        generator = torch.Generator(device).manual_seed(3)
        visible = torch.rand(tensors.visible.shape, generator=generator, device=device) < 0.55
        visible[:, :, 0], visible[:, :, -1] = False, True
        references = torch.rand(tensors.references.shape, generator=generator, device=device)
        tensors = tensors._replace(visible=visible, references=references.to(tensors.references.dtype))
    if problem.traits.locations == "shared":
        generator = torch.Generator(device).manual_seed(3)
        locations = torch.rand(tensors.offsets.shape, generator=generator, device=device)
        locations[:, :-1] = 1.4 * locations[:, :-1] - 0.2
        locations[:, :1] = -0.1
        tensors = tensors._replace(offsets=locations.to(tensors.offsets.dtype))
    return problem, tensors


def variant(name, dtype=torch.float32, device=DEVICE, **more):
    text, plain, changes = VARIANTS[name]
    return make(text, plain, dtype, device, **changes, **more)


def run(problem, tensors, backend, grad_out=None, needs=ALL):
    grad_out = accuracy.smooth_grad_out(problem, tensors) if grad_out is None else grad_out
    return accuracy.evaluate(accuracy.operator(problem, backend), tensors, grad_out, needs)


def assert_right(problem, tensors, backend, grad_out=None, needs=ALL):
    """The output and each gradient meet the numerical contract and have their input's dtype, and no input changes."""
    grad_out = accuracy.smooth_grad_out(problem, tensors) if grad_out is None else grad_out
    inputs = [tensor for tensor in (*tensors, grad_out) if tensor is not None]
    before = [tensor.clone() for tensor in inputs]
    results = run(problem, tensors, backend, grad_out, needs)
    torch.testing.assert_close(inputs, before, rtol=0, atol=0, equal_nan=True)
    assert_results(problem, tensors, grad_out, results)
    return results


def assert_results(problem, tensors, grad_out, results):
    errors = accuracy.errors(problem, tensors, grad_out, results)
    assert all(error.ok for error in errors.values()), errors
    for name, result in results.items():
        assert result.dtype == getattr(tensors, name.removeprefix("grad_").replace("output", "value")).dtype
