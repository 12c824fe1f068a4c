"""Which calls `torch.compile(mode="reduce-overhead")` records in a CUDA graph, shown on tensors without data."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import detect_fake_mode
from torch._inductor import scheduler
from torch._inductor.compile_fx import compile_fx
from torch._subclasses import FakeTensorMode

import triton_deform
from tests.helpers import assert_right, variant
from triton_deform.ops import lowering

SHAPES, STARTS = [(4, 4), (2, 2)], [0, 16]
# the form of spatial_shapes, the form of level_start_index, the backend, and whether a graph may record the call
CALLS = [
    ("list", None, "auto", True),
    ("list", "list", "triton", True),
    ("gpu", "gpu", "auto", True),
    ("gpu", "list", "auto", True),
    ("cpu", None, "auto", False),
    ("cpu", "list", "auto", False),
    ("gpu", "cpu", "auto", False),
    ("list", None, "torch", False),
]
each_call = pytest.mark.parametrize(("shapes", "starts", "backend", "recorded"), CALLS)


@pytest.fixture(autouse=True)
def _fresh_compiler(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    torch.compiler.reset()


class Layer(torch.nn.Module):
    def forward(self, value, shapes, locations, weights, starts, backend):
        return triton_deform.ms_deform_attn(
            value, shapes, locations, weights, level_start_index=starts, backend=backend
        )


def arguments(device, shapes, starts, backend):
    def table(numbers, size, form):
        if form in ("cpu", "gpu"):
            return torch.empty(size, dtype=torch.int64, device="cpu" if form == "cpu" else device)
        return form and numbers

    value, locations, weights = (
        torch.empty(size, device=device) for size in [(2, 20, 2, 4), (2, 3, 2, 2, 2, 2), (2, 3, 2, 2, 2)]
    )
    return value, table(SHAPES, (2, 2), shapes), locations, weights, table(STARTS, (2,), starts), backend


class Partitioned(BaseException):
    """It ends a compilation before the kernels, which would need a GPU."""


@each_call
def test_inductors_partitions(shapes, starts, backend, recorded, monkeypatch):
    def codegen(self):
        for nodes, signature in zip(*self.graph_partition(), strict=True):
            if any("triton_deform" in str(getattr(node.node, "op_overload", "")) for node in nodes):
                raise Partitioned(signature)

    monkeypatch.setattr(scheduler.Scheduler, "codegen", codegen)
    monkeypatch.setattr(scheduler, "has_triton", lambda: True)
    options = {"triton.cudagraphs": True, "graph_partition": True, "fx_graph_cache": False}
    options |= {"pattern_matcher": False, "joint_graph_constant_folding": False}  # These two make real tensors.

    def inductor(graph, example):
        own = [detect_fake_mode().from_tensor(tensor, static_shapes=True) for tensor in example]
        return compile_fx(graph, own, config_patches=options)

    compiled = torch.compile(Layer(), fullgraph=True, backend=inductor)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.inference_mode(), pytest.raises(Partitioned) as stop:
        compiled(*arguments("cuda", shapes, starts, backend))
    (partition,) = stop.value.args
    assert partition.skip_cudagraph is not recorded
    assert not recorded or {node.get_device().type for node in partition.input_nodes.values()} == {"cuda"}


def compiled_operators(model, given):
    """Our operators in the graphs that a compiler gets for the forward and the backward pass."""
    operators = []

    def record(graph, example):
        targets = [node.target for node in graph.graph.nodes]
        operators.extend(target for target in targets if getattr(target, "namespace", "") == "triton_deform")
        return lambda *tensors: graph(*tensors)

    given[0].requires_grad_()
    torch.compile(model, fullgraph=True, backend=aot_autograd(fw_compiler=record))(*given).sum().backward()
    return operators


@each_call
@pytest.mark.filterwarnings("ignore:.*boxed arguments")
def test_the_backward_pass_follows_the_forward(shapes, starts, backend, recorded):
    operators = compiled_operators(Layer(), arguments("meta", shapes, starts, backend))
    assert [torch.Tag.cudagraph_unsafe not in operator.tags for operator in operators] == [recorded] * 2


@pytest.mark.filterwarnings("ignore:.*boxed arguments")
def test_a_program_holds_the_usual_operator_and_stays_out_when_it_is_compiled():
    given = arguments("meta", "cpu", None, "auto")
    program = torch.export.export(Layer(), given).run_decompositions({})
    assert torch.ops.triton_deform.attend.default in [node.target for node in program.graph.nodes]
    operators = compiled_operators(program.module(), given)
    assert [torch.Tag.cudagraph_unsafe in operator.tags for operator in operators] == [True] * 2


def test_a_call_outside_the_graphs_is_right(monkeypatch):
    monkeypatch.setattr(lowering, "_needs_the_host", lambda arguments: True)
    compiled = torch.compile(triton_deform.fused_ms_deform_attn, fullgraph=True, backend="aot_eager")
    monkeypatch.setattr(triton_deform.functional, "fused_ms_deform_attn", compiled)
    assert_right(*variant("boxes"), "torch")


@pytest.mark.gpu
@each_call
def test_on_a_gpu(shapes, starts, backend, recorded):
    value, _, locations, weights, *_ = arguments("cuda", "list", None, backend)
    tables = [
        torch.tensor(numbers, device="cpu" if form == "cpu" else "cuda") if form in ("cpu", "gpu") else form and numbers
        for numbers, form in ((SHAPES, shapes), (STARTS, starts))
    ]
    compiled = torch.compile(Layer(), mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        leaf = torch.rand_like(value).requires_grad_()
        given = leaf, tables[0], locations.uniform_(), weights.uniform_(), tables[1], backend
        results = [(out, *torch.autograd.grad(out.sum(), leaf)) for out in (compiled(*given), Layer()(*given))]
        torch.testing.assert_close(*results)
