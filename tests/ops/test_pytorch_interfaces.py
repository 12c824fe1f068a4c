"""The operators behave like PyTorch's own: under compilers, tracers and function transforms."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

import triton_deform
from tests.helpers import DEVICE, OPERATORS, assert_results, make, run, variant
from triton_deform import accuracy, workloads
from triton_deform.ops import library
from triton_deform.ops.library import backward_op, forward_op
from triton_deform.problem import Needs, Options

each = pytest.mark.parametrize("name", OPERATORS)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@each
def test_opcheck(name):
    problem, tensors = variant(name)
    options = Options(
        problem.operator, sum(problem.shapes, ()), tuple(problem.window or ()), "bilinear", 0.5, problem.grid, "auto"
    )
    needs = [tensor is not None for tensor in tensors[:4]]
    checks = ("test_schema", "test_faketensor")
    grad_out = torch.randn(problem.output_shape, device=DEVICE)
    reports = [torch.library.opcheck(backward_op, (grad_out, needs, *tensors, *options), test_utils=checks)]
    leaves = [t.requires_grad_() if t is not None and t.is_floating_point() else t for t in tensors]
    reports.append(torch.library.opcheck(forward_op, (*leaves, *options)))
    assert all(set(report.values()) == {"SUCCESS"} for report in reports)


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("kind", ["plain", "box=1,", "T=2,", "N=3,Z=2,"])
def test_new_sizes_do_not_recompile(kind, as_tensor):
    counter = CompileCounterWithBackend("aot_eager")
    compiled, counts = None, set()
    for queries, levels in [(11, "13x5+6x7"), (17, "9x8+3x4"), (30, "6x4+2x3")]:
        problem, tensors = make(
            f"{kind.replace('plain', '')}B=2,Q={queries},levels={levels},M=2,D=4,P=2", kind == "plain"
        )
        if as_tensor:
            tensors = tensors._replace(shapes=torch.tensor(problem.shapes, device=DEVICE))
        operator = getattr(triton_deform, problem.operator)
        compiled = compiled or torch.compile(operator, backend=counter, fullgraph=True, dynamic=True)
        grad_out = accuracy.smooth_grad_out(problem, tensors)
        results = accuracy.evaluate(
            lambda t, f=compiled, p=problem: f(*workloads.arguments(p, t)[0]), tensors, grad_out
        )
        assert_results(problem, tensors, grad_out, results)
        counts.add(counter.frame_count)
    assert len(counts) == 1 and 0 not in counts


@pytest.mark.parametrize(("name", "dynamic"), [("boxes", True), ("sca", False)])
def test_inductor(name, dynamic):
    problem, tensors = variant(name)
    grad_out = accuracy.smooth_grad_out(problem, tensors)
    compiled = torch.compile(getattr(triton_deform, problem.operator), fullgraph=True, dynamic=dynamic)

    def call(tensors):
        arguments, options = workloads.arguments(problem, tensors)
        return compiled(*arguments, **options, backend="triton")

    assert_results(problem, tensors, grad_out, accuracy.evaluate(call, tensors, grad_out))


@each
def test_meta_tensors(name):
    problem, tensors = variant(name)
    meta = tensors._make(None if tensor is None else tensor.to("meta") for tensor in tensors)
    results = run(problem, meta, "auto", torch.empty(problem.output_shape, device="meta"))
    expected = run(problem, tensors, "auto")
    assert {k: (v.shape, v.device.type) for k, v in results.items()} == {
        k: (v.shape, "meta") for k, v in expected.items()
    }


def test_a_plan_from_inference_mode_serves_training():
    problem, tensors = make("Q=6,levels=7x3,M=3,D=4,P=2")
    with torch.inference_mode():
        out = accuracy.operator(problem)(tensors)
    grad_out = accuracy.smooth_grad_out(problem, tensors)
    assert_results(problem, tensors, grad_out, run(problem, tensors, "auto", grad_out) | {"output": out})


@each
def test_only_the_inputs_are_saved(name):
    problem, tensors = variant(name)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), lambda _: None):
        accuracy.operator(problem)(tensors._replace(value=tensors.value.requires_grad_()))
    assert sorted(saved) == sorted(tensor.data_ptr() for tensor in tensors if tensor is not None)


@each
def test_per_sample_gradients(name):
    problem, tensors = variant(name, torch.float64)
    if tensors.references is not None:
        tensors = tensors._replace(references=tensors.references[:1])
    names = [field for field in tensors._fields[:4] if getattr(tensors, field) is not None]

    def loss(*leaves):
        return accuracy.operator(problem)(tensors._replace(**dict(zip(names, leaves, strict=True)))).square().sum()

    gradient = torch.func.grad(loss, tuple(range(len(names))))
    *shared, logits = (getattr(tensors, field) for field in names)
    stacked = torch.stack([logits, logits * 2, logits + 1], 1)
    found = torch.vmap(gradient, (*[None] * len(shared), 1))(*shared, stacked)
    for index in range(3):
        leaves = [tensor.clone().requires_grad_() for tensor in (*shared, stacked[:, index])]
        torch.testing.assert_close([grad[index] for grad in found], list(torch.autograd.grad(loss(*leaves), leaves)))


def test_jacobians():
    problem, tensors = make("Q=2,levels=2x3,M=1,D=2,P=2", dtype=torch.float64)

    def call(logits):
        return accuracy.operator(problem)(tensors._replace(logits=logits))

    expected = torch.autograd.functional.jacobian(call, tensors.logits)
    torch.testing.assert_close(torch.func.jacrev(call)(tensors.logits), expected)
    torch.testing.assert_close(torch.autograd.functional.jacobian(call, tensors.logits, vectorize=True), expected)


def test_other_derivatives_are_errors_and_never_zeros():
    problem, tensors = variant("points")
    offsets = tensors.offsets

    def call(offsets):
        return accuracy.operator(problem)(tensors._replace(offsets=offsets)).sum()

    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(call, (offsets,), (offsets,))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.hessian(call)(offsets)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(torch.vmap(call), (offsets[None],), (offsets[None],))
    with pytest.raises(Exception, match="forward-mode"):
        torch.compile(lambda x: torch.func.jvp(call, (x,), (x,)), backend="aot_eager")(offsets)
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        call(forward_ad.make_dual(offsets, offsets))
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.func.grad(lambda x: torch.func.grad(call)(x).square().sum())(offsets)
    (grad,) = torch.autograd.grad(call(offsets.requires_grad_()), offsets, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        (grad.square().sum() + offsets.sum()).backward()


def test_threads():
    calls = [variant(name) for name in OPERATORS * 3]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda call: run(*call, "auto"), calls))
    torch.testing.assert_close(found, [run(*call, "auto") for call in calls])


def test_shapes_changed_in_place_are_read_again():
    problem, tensors = make("Q=5,levels=3x5,M=1,D=4,P=2", plain=True)
    shapes = torch.tensor([[5, 3]], device=DEVICE)
    swapped = accuracy.operator(problem)(tensors._replace(shapes=shapes))
    out = accuracy.operator(problem)(tensors._replace(shapes=shapes.copy_(shapes.flip(1))))
    assert torch.equal(out, accuracy.operator(problem)(tensors)) and not torch.allclose(out, swapped)


def test_a_pullback_that_outlives_its_transform():
    problem, tensors = variant("points")
    grad_out = accuracy.smooth_grad_out(problem, tensors)
    _, pullback = torch.func.vjp(lambda x: accuracy.operator(problem)(tensors._replace(offsets=x)), tensors.offsets)
    with torch.no_grad():
        (grad,) = pullback(grad_out)
    assert_results(problem, tensors, grad_out, {"grad_offsets": grad})


def test_exported_programs_and_batched_gradients_refuse_other_derivatives_too():
    problem, tensors = make("Q=2,levels=2x3,M=1,D=2,P=2")

    class Layer(torch.nn.Module):
        def forward(self, offsets):
            return accuracy.operator(problem)(tensors._replace(offsets=offsets))

    offsets, exported = tensors.offsets, torch.export.export(Layer(), (tensors.offsets,)).module()
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(exported, (offsets,), (offsets,))
    jacobian = torch.autograd.functional.jacobian(Layer(), offsets.requires_grad_(), vectorize=True, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        (jacobian.square().sum() + offsets.sum()).backward()


@pytest.mark.parametrize(
    "changes",
    [
        {"spatial_shapes": [(np.int64(3), np.int32(5)), (4, np.int64(2))]},
        {"spatial_shapes": [(torch.tensor(3), 5), (torch.tensor(4), torch.tensor(2, dtype=torch.int32))]},
        {"spatial_shapes": np.array([(3, 5), (4, 2)]), "level_start_index": np.array([0, 15])},
        {"level_start_index": [0, torch.tensor(15)], "query_grid": (np.int64(1), np.int64(7))},
        {"offset_scale": np.float32(0.25)},
    ],
    ids=["numpy", "0-d", "arrays", "starts", "scale"],
)
def test_numbers_in_other_forms_work_eagerly_and_in_one_graph(changes):
    problem, tensors = variant("boxes")
    names = ("value", "spatial_shapes", "reference_points", "sampling_offsets", "attention_logits")
    arguments, options = workloads.arguments(problem, tensors)
    given = dict(zip(names, arguments, strict=True)) | options | {"offset_scale": 0.25}
    operator = triton_deform.fused_ms_deform_attn
    expected = operator(**given)
    for call in (operator, torch.compile(operator, fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(call(**given | changes), expected)


def test_a_compiled_call_follows_numpy_numbers_and_checks_a_list_of_starts():
    problem, tensors = variant("plain")
    compiled = torch.compile(triton_deform.ms_deform_attn, backend="aot_eager")
    for first in [(3, 5), (5, 3)]:
        given = tensors.value, [tuple(map(np.int64, first)), (2, 1)], tensors.offsets, tensors.logits
        torch.testing.assert_close(compiled(*given), triton_deform.ms_deform_attn(*given))
    with pytest.raises(ValueError, match="level_start_index must be the running sum"):
        compiled(tensors.value, problem.shapes, tensors.offsets, tensors.logits, level_start_index=[0, 14])


@pytest.mark.parametrize("field", ["shapes", "starts", "references", "visible", "value"])
def test_a_tensor_from_inference_mode_serves_training(field):
    problem, tensors = variant("sca")
    tensors = tensors._replace(shapes=torch.tensor(problem.shapes), starts=torch.tensor([0, 15]))
    with torch.inference_mode():
        cached = tensors._replace(**{field: getattr(tensors, field).clone()})
    grad_out = accuracy.smooth_grad_out(problem, tensors)
    results = run(problem, cached, "auto", grad_out, Needs(offsets=True, logits=True))
    assert_results(problem, tensors, grad_out, results)


def test_empty_lists_may_come_as_none():
    """That is how AOTInductor calls the operator."""
    problem, tensors = variant("plain")
    tensors = tensors._replace(shapes=torch.tensor(problem.shapes))
    found = library._forward(*tensors, problem.operator, None, None, "bilinear", 0.5, None, "auto")
    assert torch.equal(found, accuracy.operator(problem)(tensors))


def test_dcn_compiles_once_for_all_sizes():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda *t: triton_deform.dcn(*t, stride=2), backend=counter, fullgraph=True, dynamic=True)
    counts = set()
    for levels in ("13x10", "9x18", "20x12"):
        problem, tensors = make(f"B=3,window=3,stride=2,levels={levels},M=2,D=4")
        grad_out = accuracy.smooth_grad_out(problem, tensors)
        results = accuracy.evaluate(
            lambda t, p=problem: compiled(*workloads.arguments(p, t)[0][:3]).flatten(1, 2), tensors, grad_out
        )
        assert_results(problem, tensors, grad_out, results)
        counts.add(counter.frame_count)
    assert len(counts) == 1 and 0 not in counts
