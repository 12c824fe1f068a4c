"""Every export route gives the model's results, at the example's sizes and at others."""

import copy
import re
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import triton_deform
from tests import export_cases as cases
from tests.export_cases import EXAMPLE, KINDS, OTHER_SIZES, Model, assert_follows_sizes, in_onnx_runtime, inputs
from tests.helpers import VARIANTS, assert_results, variant
from triton_deform import accuracy
from triton_deform.export import decompose

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
STORED = Path(__file__).parent / "ops" / "stored"
each_kind = pytest.mark.parametrize("kind", KINDS)
each_form = pytest.mark.parametrize("tables", ["lists", "tensors"])


def onnx_runner(path):
    """A function that runs a file of standard operators on a dictionary of inputs."""
    run = in_onnx_runtime(pytest.importorskip("onnx").load(path))
    return lambda inputs: run(*inputs.values())


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@each_kind
@each_form
def test_a_trace_follows_sizes_and_does_not_warn(kind, tables):
    model = Model(kind, tables)
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        trace = cases.traced(model, inputs(*EXAMPLE))
    assert {node.kind().partition("::")[0] for node in trace.inlined_graph.nodes()} == {"aten", "prim"}
    assert_follows_sizes(trace, model)


@each_kind
def test_a_trace_of_one_sample_and_one_query_follows_sizes(kind):
    model = Model(kind)
    assert_follows_sizes(cases.traced(model, inputs(*OTHER_SIZES[-1])), model)


@pytest.mark.parametrize("kind", ["discrete", "boxes", "detr_layer", "temporal_layer", "spatial_layer"])
def test_a_trace_has_at_most_five_axes_where_its_caller_has(kind):
    example = inputs(*EXAMPLE)
    trace, ranks = cases.traced(Model(kind), example), []

    class Ranks(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            ranks.append(getattr(result, "ndim", 0))
            return result

    with Ranks(), torch.no_grad():
        trace(*example)
    assert max(ranks) in (4, 5)


class Operator(nn.Module):
    """An operator as a model whose inputs are the tensors that it has."""

    def __init__(self, problem, tensors):
        super().__init__()
        self.call, self.blank = accuracy.operator(problem), tensors._make([None] * len(tensors))
        self.names = [name for name, tensor in tensors._asdict().items() if tensor is not None]

    def given(self, tensors):
        return tuple(getattr(tensors, name) for name in self.names)

    def forward(self, *given):
        return self.call(self.blank._replace(**dict(zip(self.names, given, strict=True))))


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_a_trace_keeps_the_numerical_contract(name, dtype):
    problem, tensors = variant(name, dtype, "cpu")
    model, grad_out = Operator(problem, tensors), accuracy.smooth_grad_out(problem, tensors)
    trace = cases.traced(model, model.given(tensors))
    results = accuracy.evaluate(lambda given: trace(*model.given(given)), tensors, grad_out)
    assert_results(problem, tensors, grad_out, results)
    assert results["output"].is_contiguous()


@pytest.mark.parametrize("name", ["plain", "plain-discrete", "boxes", "tsa", "sca"])
def test_onnx_runtime_treats_what_is_not_finite_as_the_operator_does(name, tmp_path):
    problem, tensors = variant(name, device="cpu")
    model = Operator(problem, tensors)
    pytest.importorskip("onnx")
    torch.onnx.export(model, model.given(tensors), tmp_path / "model.onnx", opset_version=16, dynamo=False)
    tensors.offsets.view(-1)[::5][:4] = torch.tensor([torch.nan, torch.inf, -torch.inf, 3e30])
    tensors.logits.view(-1)[-1] = torch.nan
    if tensors.visible is not None:
        tensors.logits[:, 0], tensors.offsets[:, 1, 0, 0] = torch.nan, torch.nan  # No camera sees query 0.
        tensors.references[~tensors.visible] = torch.nan
    expected = model(*model.given(tensors))
    assert expected.isnan().any() and not expected.isnan().all()
    found = onnx_runner(tmp_path / "model.onnx")(dict(enumerate(model.given(tensors))))
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_cameras_that_see_nothing():
    model = Model("spatial")
    run = in_onnx_runtime(cases.onnx_by_tracing(model, inputs(*EXAMPLE)))
    fine, coarse, query = inputs(*EXAMPLE)
    blind = torch.linalg.lstsq(model.project.weight[90:93].detach(), torch.full((3, 1), -9.0)).solution
    given = fine, coarse, blind[:, 0].expand_as(query).contiguous()
    assert not model(*given).any() and not run(*given).any()


@pytest.mark.parametrize("name", ["plain", "plain-discrete", "sca"])
def test_a_trace_fails_on_shapes_or_cameras_that_do_not_fit(name):
    problem, tensors = variant(name, device="cpu")
    tensors = tensors._replace(shapes=torch.tensor(problem.shapes))
    model = Operator(problem, tensors)
    trace = cases.traced(model, model.given(tensors))
    wrong = [tensors._replace(shapes=tensors.shapes - torch.tensor([[1, 0], [0, 0]]))]
    if tensors.visible is not None:
        more = {name: getattr(tensors, name).repeat_interleave(2, 1) for name in ("value", "references", "visible")}
        wrong.append(tensors._replace(**more))
    for given in wrong:
        with pytest.raises(RuntimeError, match=r"shape|size"):
            trace(*model.given(given))


def test_an_onnx_graph_fails_on_shapes_that_leave_pixels_over(tmp_path):
    problem, tensors = variant("plain", device="cpu")
    tensors = tensors._replace(shapes=torch.tensor(problem.shapes))
    model = Operator(problem, tensors)
    pytest.importorskip("onnx")
    torch.onnx.export(model, model.given(tensors), tmp_path / "model.onnx", opset_version=16, dynamo=False)
    run = onnx_runner(tmp_path / "model.onnx")
    tensors.shapes[0, 0] -= 1
    with pytest.raises(Exception, match="cannot be reshaped"):
        run(dict(enumerate(model.given(tensors))))


def test_tracing_checks_the_examples_tables():
    problem, tensors = variant("plain", device="cpu")
    for change, message in [
        ({"shapes": torch.tensor([(3, 5), (2, 2)])}, "must add up to the S = 17"),
        ({"starts": torch.tensor([0, 14])}, re.escape("running sum of H·W, [0, 15], got [0, 14]")),
        ({"logits": tensors.logits[:1]}, re.escape("(B=2, Q=17, M=1, L=2, P=2), got (1, 17, 1, 2, 2)")),
    ]:
        model = Operator(problem, tensors._replace(**change))
        with pytest.raises(ValueError, match=message):
            cases.traced(model, model.given(tensors._replace(**change)))


@each_kind
@each_form
def test_onnx_by_tracing_follows_sizes(kind, tables):
    model = Model(kind, tables)
    assert_follows_sizes(in_onnx_runtime(cases.onnx_by_tracing(model, inputs(*EXAMPLE))), model)


@pytest.mark.parametrize("opset", [11, 12])
def test_discrete_sampling_exports_to_old_opsets(opset):
    model = Model("discrete")
    assert_follows_sizes(in_onnx_runtime(cases.onnx_by_tracing(model, inputs(*EXAMPLE), opset)), model)


@pytest.mark.parametrize(
    ("kind", "tables"),
    [("discrete", "tensors"), ("detr_layer", "lists"), slow("temporal", "tensors"), slow("spatial_layer", "lists")],
)
def test_onnx_by_dynamo_follows_sizes(kind, tables):
    model = Model(kind, tables)
    assert_follows_sizes(in_onnx_runtime(cases.onnx_by_dynamo(model, inputs(*EXAMPLE))), model)


def test_onnx_export_refuses_shapes_that_do_not_describe_the_value():
    pytest.importorskip("onnxscript")
    problem, tensors = variant("plain", device="cpu")
    model = Operator(replace(problem, shapes=((3, 5), (2, 2))), tensors)
    with pytest.raises(torch.onnx.OnnxExporterError, match="must add up to the S = 17"):
        torch.onnx.export(model, model.given(tensors), dynamo=True, verbose=False)


@each_kind
def test_a_program_holds_the_operator_and_follows_sizes(kind):
    model = Model(kind)
    program = cases.program(model, inputs(*EXAMPLE))
    assert torch.ops.triton_deform.attend.default in [node.target for node in program.graph.nodes]
    assert_follows_sizes(program.module(), model, OTHER_SIZES[:2])


@pytest.mark.parametrize(("kind", "tables"), [("boxes", "lists"), slow("spatial", "tensors")])
def test_a_decomposed_program_holds_standard_operators_and_follows_sizes(kind, tables):
    model = Model(kind, tables)
    program = cases.decomposed(model, inputs(*EXAMPLE))
    assert {getattr(node.target, "namespace", "aten") for node in program.graph.nodes} == {"aten"}
    assert_follows_sizes(program.module(), model, OTHER_SIZES[:2])


def test_decompose_takes_only_a_program():
    with pytest.raises(TypeError, match=re.escape("must be the result of torch.export.export, got Model")):
        decompose(Model("plain"))


@pytest.mark.slow
def test_aot_inductor_follows_sizes(tmp_path):
    model, path = Model("fused", "tensors"), str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(cases.program(model, inputs(*EXAMPLE)), package_path=path)
    assert_follows_sizes(torch._inductor.aoti_load_package(path), model, OTHER_SIZES[:2])


@pytest.mark.parametrize("route", ["trace", "onnx", slow("program")])
def test_a_patched_layer_follows_sizes(route):
    hosts = pytest.importorskip("transformers.models.mask2former.modeling_mask2former")

    class Host(Model):
        def host(self, pixels, query, shapes, starts):
            references = self.references(query, 2, 4)
            return self.layer(query, None, pixels, reference_points=references, spatial_shapes_list=shapes)[0]

    host = Host("host")
    host.layer = hosts.Mask2FormerPixelDecoderEncoderMultiscaleDeformableAttention(cases.WIDTH, cases.HEADS, 2, 3)
    model, example = copy.deepcopy(host), inputs(*EXAMPLE)
    triton_deform.patch(model)
    exports = {
        "trace": lambda: cases.traced(model, example),
        "onnx": lambda: in_onnx_runtime(cases.onnx_by_tracing(model, example)),
        "program": lambda: in_onnx_runtime(cases.onnx_of_a_program(model, example)),
    }
    assert_follows_sizes(exports[route](), host)


def test_files_load_in_a_new_process(tmp_path):
    """A trace and a decomposed program load without this package, and a program as it is loads after its import."""
    model, example = Model("boxes"), inputs(*EXAMPLE)
    program = torch.export.export(model, example)
    torch.export.save(program, tmp_path / "program.pt2")
    torch.export.save(decompose(program), tmp_path / "decomposed.pt2")
    torch.save((example, model(*example)), tmp_path / "call.pt")
    if hasattr(torch.jit, "trace"):
        torch.jit.trace(model, example).save(tmp_path / "trace.pt")
    script = """if True:
        import os, sys, torch
        os.chdir(sys.argv[1])
        inputs, expected = torch.load("call.pt")
        models = [torch.export.load("decomposed.pt2").module()]
        models += [torch.jit.load("trace.pt")] if os.path.exists("trace.pt") else []
        torch.testing.assert_close([model(*inputs) for model in models], [expected] * len(models))
        assert "triton_deform" not in sys.modules
        sys.path.insert(0, sys.argv[2])
        import triton_deform
        torch.testing.assert_close(torch.export.load("program.pt2").module()(*inputs), expected)
    """
    root = Path(triton_deform.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", script, tmp_path, root], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def stored():
    """A program with all four operators and one call of it, as version 0.1.0 wrote them on torch 2.11."""
    if torch.__version__ < "2.9":
        pytest.skip("this release of torch cannot read the archives of torch 2.11")
    return torch.export.load(STORED / "program.pt2"), torch.load(STORED / "call.pt")


def test_a_stored_program_runs_and_trains(stored):
    program, call = stored
    value, *others = call["inputs"]
    output = program.module()(value.requires_grad_(), *others)
    output.square().sum().backward()
    torch.testing.assert_close((output, value.grad), (call["output"], call["grad_value"]))


@pytest.mark.slow
def test_a_stored_program_decomposes(stored):
    program, call = stored
    torch.testing.assert_close(decompose(program).module()(*call["inputs"]), call["output"])
