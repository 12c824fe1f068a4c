"""Promises that only a GPU can show."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import triton_deform
from tests.helpers import OPERATORS, assert_results, assert_right, make, run, variant
from triton_deform import accuracy, tuning, workloads
from triton_deform.ops import plans
from triton_deform.problem import EVERY_GRADIENT, FORWARD, Pass
from triton_deform.tuning import candidates, store

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["direct", "binned"])
def algorithm(request, monkeypatch):
    monkeypatch.setattr(plans, "_plans", {})
    with tuning.override(backward=tuning.Config(algorithm=request.param)):
        yield


@pytest.mark.parametrize("name", ["detr-encoder", "tsa-base", "sca-tiny", "dfine-decoder"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_real_sizes(name, dtype, algorithm):
    problem = workloads.WORKLOADS[name].problem(dtype, "cuda")
    assert_right(problem, workloads.inputs(problem), "auto")


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("tables", [False, True])
def test_a_cold_call_never_waits_and_can_be_captured(name, tables, algorithm):
    problem, tensors = variant(name)
    grad_out = accuracy.smooth_grad_out(problem, tensors)
    if tables:
        tensors = tensors._replace(shapes=torch.tensor(problem.shapes, device="cuda"))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(problem, tensors, "auto", grad_out)
    tensors.value.normal_()
    graph.replay()
    assert_results(problem, tensors, grad_out, results)
    run(problem, tensors, "auto", grad_out)  # The first call outside a capture reads and checks the table.
    torch.cuda.set_sync_debug_mode("error")
    try:
        run(problem, tensors, "auto", grad_out)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_side_streams_in_threads(algorithm):
    problem, tensors = variant("tsa")
    grad_out = accuracy.smooth_grad_out(problem, tensors)
    torch.cuda.synchronize()

    def work(scale):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**7)  # A kernel on any other stream would read the value too early.
            scaled = tensors._replace(value=tensors.value * scale)
            assert_results(problem, scaled, grad_out, run(problem, scaled, "auto", grad_out))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 9)))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
def test_a_gpu_that_is_not_the_current_one(algorithm):
    assert_right(*variant("sca", device="cuda:1"), "auto")
    assert torch.cuda.current_device() == 0


def test_more_than_2_to_the_31_elements(algorithm):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    side = 2900
    value = torch.zeros(1, side * side, 8, 32, dtype=torch.bfloat16, device="cuda")
    value[0, -1] = 3
    locations = torch.ones(1, 1, 8, 1, 1, 2, device="cuda")
    out = triton_deform.ms_deform_attn(value.requires_grad_(), [(side, side)], locations, locations[..., 0])
    out.sum().backward()
    assert value.numel() > 2**31 and (out == 0.75).all()
    assert (value.grad[0, -1] == 0.25).all() and not value.grad[0, :-1].any()


def test_deterministic_across_calls_and_processes(pytestconfig):
    code = """if True:
        import hashlib, torch
        from tests.helpers import make, run
        from triton_deform import accuracy
        for name in ("tsa-tiny", "sca-tiny", "detr-decoder"):
            problem, tensors = make(name)
            grad_out = accuracy.smooth_grad_out(problem, tensors)
            torch.use_deterministic_algorithms(True)
            first = run(problem, tensors, "auto", grad_out)
            for _ in range(100):
                torch.testing.assert_close(run(problem, tensors, "auto", grad_out), first, rtol=0, atol=0)
            torch.use_deterministic_algorithms(False)
            print([hashlib.sha256(result.cpu().numpy().tobytes()).hexdigest() for result in first.values()])
    """
    outputs = {subprocess.check_output([sys.executable, "-c", code], cwd=pytestconfig.rootpath) for _ in range(2)}
    assert len(outputs) == 1


def test_the_first_call_searches_stores_and_is_right(monkeypatch):
    monkeypatch.setattr(plans, "_plans", {})
    monkeypatch.setenv("TRITON_DEFORM_AUTOTUNE", "1")
    problem, tensors = make("tsa-tiny")
    state = torch.cuda.get_rng_state()
    assert_right(problem, tensors, "auto")
    assert torch.equal(state, torch.cuda.get_rng_state())
    table = store.read(store.user_table(torch.cuda.get_device_name()))
    assert table.keys() == {candidates.key(problem, pass_) for pass_ in (FORWARD, Pass(True, EVERY_GRADIENT))}


def test_a_cold_capture_with_default_settings_does_not_search(monkeypatch):
    monkeypatch.setattr(plans, "_plans", {})
    monkeypatch.setenv("TRITON_DEFORM_AUTOTUNE", "1")
    problem, tensors = variant("points")
    grad_out, graph = accuracy.smooth_grad_out(problem, tensors), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(problem, tensors, "auto", grad_out)
    graph.replay()
    assert_results(problem, tensors, grad_out, results)
    assert not store.user_table(torch.cuda.get_device_name()).exists()


def test_reduce_overhead_with_a_search_in_its_warm_up(monkeypatch):
    monkeypatch.setattr(plans, "_plans", {})
    monkeypatch.setenv("TRITON_DEFORM_AUTOTUNE", "1")
    problem, tensors = variant("points")
    grad_out = accuracy.smooth_grad_out(problem, tensors)
    arguments, _ = workloads.arguments(problem, tensors)
    compiled = torch.compile(triton_deform.fused_ms_deform_attn, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        results = accuracy.evaluate(lambda t: compiled(t.value, arguments[1], *t[1:4]), tensors, grad_out)
        assert_results(problem, tensors, grad_out, results)
