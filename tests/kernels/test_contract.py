"""The numerical contract, for the kernels (with both ways to sum the value gradient) and the PyTorch backend."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import triton_deform
from tests.helpers import ALL, DEVICE, OPERATORS, VARIANTS, assert_right, make, run, variant
from triton_deform import accuracy

NAN, INF = float("nan"), float("inf")
unbinned = pytest.mark.parametrize("backend", ["triton", "torch", "tables", "sparse"], indirect=True)


@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant(name, backend):
    assert_right(*variant(name), backend)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["plain-ragged", "boxes", "tsa", "sca", "aggregation", "dcn"])
def test_every_dtype(name, dtype, backend):
    assert_right(*variant(name, dtype), backend)


@unbinned
@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.float32, torch.bfloat16, torch.float16, torch.float64),
        (torch.bfloat16,) * 4,
        (torch.float64, torch.float32, torch.bfloat16, torch.float16),
    ],
)
def test_mixed_dtypes(dtypes, backend):
    assert_right(*variant("boxes", dtypes=dtypes), backend)


@pytest.mark.parametrize("channels", [1, 12, 14, 30, 71, 1025, 3096])
def test_any_head_size(channels, backend):
    assert_right(
        *make(f"Q=2,levels=3x2,M=1,D={channels},P=1" if channels > 100 else f"Q=5,levels=3x4,M=3,D={channels},P=2"),
        backend,
    )


@unbinned
@pytest.mark.parametrize(
    "text",
    [
        "Q=3,levels=1x1+1x6+5x1,M=1,D=4,P=3",
        "Q=1,levels=4x3,M=1,D=2,P=13",
        "T=3,Q=5,levels=2x3+3x2,M=2,D=4,P=1,box=1",
        "T=1,levels=2x3,M=1,D=4",
        "N=1,Z=3,Q=5,levels=2x3,M=1,D=4,P=5",
        "N=40,Z=1,Q=3,levels=2x3,M=1,D=4,P=2",
        "N=1,shared=1,Q=3,levels=2x3,M=3,D=71,P=1",
        "window=1,levels=1x1,M=3,D=5",
    ],
)
def test_odd_sizes(text, backend):
    assert_right(*make(text), backend)


@pytest.mark.parametrize("batch", [65, 96, 154, 70_000])
def test_any_batch_on_the_default_backend(batch):
    assert_right(*make(f"B={batch},Q=2,levels=2x3,M=2,D=2,P=1"), "auto")


@unbinned
@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("axis", ["batch", "queries"])
def test_empty_calls(name, axis, backend):
    if (name, axis) == ("dcn", "queries"):
        pytest.skip("a window has at least one output pixel")
    problem, tensors = variant(name)
    value, references, offsets, logits, visible, *_ = tensors
    if axis == "batch":
        tensors = tensors._make(None if tensor is None else tensor[:0] for tensor in tensors)
    else:
        references = None if references is None else references[..., :0, :, :]
        visible = None if visible is None else visible[..., :0]
        tensors = tensors._make((value, references, offsets[:, :0], logits[:, :0], visible, None, None))
    shape = replace(problem, **{axis: 0}).output_shape
    results = run(problem, tensors, backend, torch.ones(shape, device=DEVICE))
    assert results["output"].shape == shape
    assert results["grad_value"].shape == tensors.value.shape and not results["grad_value"].any()


def test_any_subset_of_gradients(backend):
    problem, tensors = make("Q=3,levels=3x4,M=1,D=4,P=1" if backend == "triton" else "Q=3,levels=3x4,M=1,D=4,P=2")
    for needs in product((False, True), repeat=4):
        assert len(assert_right(problem, tensors, backend, needs=needs)) == 1 + sum(needs)


@unbinned
@pytest.mark.parametrize("name", ["boxes", "tsa", "sca"])
def test_references_broadcast(name, backend):
    problem, tensors = variant(name)
    index = {"boxes": (slice(1), slice(None), slice(1)), "tsa": (slice(1), slice(1)), "sca": slice(1)}[name]
    assert_right(problem, tensors._replace(references=tensors.references[index]), backend)


def test_a_value_expanded_over_frames(backend):
    problem, tensors = variant("tsa")
    assert_right(problem, tensors._replace(value=tensors.value[:, :1].expand_as(tensors.value)), backend)


@unbinned
def test_gradcheck(backend):
    for text, plain in [("Q=2,levels=2x3,M=1,D=2,P=1", True), ("T=2,Q=2,levels=3x4,M=1,D=2,P=2,box=1", False)]:
        problem, tensors = make(text, plain, torch.float64)
        names = [name for name in tensors._fields[:4] if getattr(tensors, name) is not None]
        leaves = [getattr(tensors, name).requires_grad_() for name in names]

        def call(*leaves, problem=problem, tensors=tensors, names=names):
            return accuracy.operator(problem, backend)(tensors._replace(**dict(zip(names, leaves, strict=True))))

        assert torch.autograd.gradcheck(call, leaves, fast_mode=True, nondet_tol=1e-12)


@unbinned
def test_values_worked_out_by_hand(backend):
    value = torch.tensor([1.0, 2, 3, 10, 20, 30], device=DEVICE).view(1, 6, 1, 1)  # 2 lines of 3
    points = [[1 / 6, 0.25], [5 / 6, 0.75], [0.5, 0.5], [0, 0.25], [1, 1], [2 / 3, 0.25]]
    locations = torch.tensor(points, device=DEVICE).view(1, 6, 1, 1, 1, 2)
    weights = torch.full((1, 6, 1, 1, 1), 2.0, device=DEVICE)
    out = triton_deform.ms_deform_attn(value, [(2, 3)], locations, weights, backend=backend)
    assert out.flatten().tolist() == pytest.approx([2, 60, 22, 1, 15, 5], abs=1e-5)
    locations[0, :, 0, 0, 0] = torch.tensor([[0.1, 0.1], [0.2, 0.2], [0.2, 0.3], [-9, 9], [INF, -INF], [NAN, NAN]])
    out = triton_deform.ms_deform_attn(value, [(2, 3)], locations, weights, sampling="discrete", backend=backend)
    assert out.flatten().tolist() == [2, 4, 40, 20, 6, 2]


def restride(tensor, draw):
    """The same numbers with permuted axes, gaps between them and an unaligned start."""
    if tensor is None:
        return None
    axes = list(range(tensor.dim()))
    free = draw(st.sampled_from([0, 2, len(axes) - 1, len(axes)]))
    order = draw(st.permutations(axes[:free])) + axes[free:]
    gaps = [draw(st.integers(0, 1)) if axis < free else 0 for axis in order]
    shape = [tensor.shape[axis] + gap for axis, gap in zip(order, gaps, strict=True)]
    start = draw(st.integers(0, 3))
    room = tensor.new_full((start + torch.Size(shape).numel(),), NAN)[start:].view(shape)
    room = room[tuple(slice(tensor.shape[axis]) for axis in order)]
    return room.permute([order.index(axis) for axis in axes]).copy_(tensor)


@settings(max_examples=12)
@given(st.data())
def test_any_shape_and_strides(backend, data):
    def number(most):
        return data.draw(st.integers(1, most))

    kind = data.draw(st.sampled_from(["", "box=1,", "T=2,", f"N=2,Z={number(3)},", "N=2,shared=1,", "plain"]))
    levels = "+".join(f"{number(9)}x{number(9)}" for _ in range(number(2)))
    queries = data.draw(st.sampled_from(["", f"Q={number(9)},"])) if "N" not in kind else f"Q={number(9)},"
    text = (
        f"{kind.replace('plain', '')}B={number(2)},{queries}M={number(2)},D={number(9)},P={number(2)},levels={levels}"
    )
    problem, tensors = make(text, kind == "plain")
    grad_out = restride(accuracy.smooth_grad_out(problem, tensors), data.draw)
    assert_right(problem, tensors._make(restride(tensor, data.draw) for tensor in tensors), backend, grad_out)


def test_a_stride_0_grad_output(backend):
    problem, tensors = variant("plain-ragged")
    assert_right(problem, tensors, backend, torch.ones((), device=DEVICE).expand(problem.output_shape))


@pytest.mark.parametrize("name", ["plain-ragged", "points", "boxes", "boxes-one-level"])
def test_a_wild_location_is_outside_the_map(name, backend):
    problem, tensors = variant(name)
    offsets = tensors.offsets.clone()
    pairs = offsets.view(problem.batch, problem.queries, -1, 2)
    for query, wild in enumerate([NAN, INF, -INF, 1e30, -3e9]):
        pairs[:, query, :, query % 2] = wild
    tensors = tensors._replace(offsets=offsets)
    if tensors.references is not None:
        tensors.references[:, 5, :, -1] = INF
    results = assert_right(problem, tensors, backend)
    assert all(result.isfinite().all() for result in results.values())
    assert not any(results[part][:, :5].any() for part in results if part != "grad_value")


@pytest.mark.parametrize("name", ["plain", "plain-discrete", "tsa"])
@pytest.mark.parametrize("wild", [NAN, INF])
def test_a_wild_grad_output_reaches_exactly_the_pixels_that_it_touches(name, wild, backend):
    problem, tensors = variant(name)
    tensors.offsets[0, 3] = 0.4
    grad_out = accuracy.smooth_grad_out(problem, tensors)
    grad_out[0, 3, 1] = wild
    spoiled = ~assert_right(problem, tensors, backend, grad_out, (True, False, False, False))["grad_value"].isfinite()
    assert 0 < spoiled.sum() <= 4 * problem.views * problem.samples


def test_nan_in_a_pixel_shows_only_where_it_is_sampled(backend):
    problem, tensors = make("Q=6,levels=4x4,M=1,D=4,P=1", plain=True)
    points = [[3 / 16, 3 / 16], [9 / 16, 11 / 16], [-0.2, 0.1], [0.1, -0.9], [NAN, NAN], [17 / 16, 1 / 16]]
    tensors.offsets.view(6, 2).copy_(torch.tensor(points))
    tensors.value[0, [0, 4]] = NAN
    results = assert_right(problem, tensors, backend)
    assert results["output"].isnan().any(-1).flatten().tolist() == [True] + [False] * 5
    assert results["grad_value"].isfinite().all()


@unbinned
@pytest.mark.parametrize("name", ["plain", "points", "sca"])
@pytest.mark.parametrize("wild", [NAN, INF])
def test_a_wild_weight_shows_even_outside_the_map(name, wild, backend):
    problem, tensors = variant(name)
    tensors.offsets[0, -1] = 1e9
    tensors.logits[0, -1, :, 0, 0] = wild
    finite = accuracy.operator(problem, backend)(tensors).isfinite()
    assert not finite[0, -1].any() and finite[0, :-1].all()


@unbinned
def test_extreme_logits(backend):
    problem, tensors = variant("points")
    tensors.logits[:, :, 0] += 3000
    tensors.logits[:, :, 1] -= 3000
    tensors.logits[:, 0, :, 0] = -INF
    assert all(result.isfinite().all() for result in assert_right(problem, tensors, backend).values())


def test_unseen_cameras_never_reach_the_result(backend):
    problem, tensors = variant("sca")
    tensors.visible[:, 0] = False
    grad_out = accuracy.smooth_grad_out(problem, tensors)
    clean = assert_right(problem, tensors, backend, grad_out)
    wild = torch.tensor([7e6, INF, NAN, 0.5], device=DEVICE).view(2, 2)
    tensors.references[~tensors.visible] = wild
    tensors.value[:, 0] = tensors.logits[:, 0] = tensors.offsets[:, 0] = grad_out[:, 0] = NAN
    torch.testing.assert_close(run(problem, tensors, backend, grad_out), clean)
    assert not clean["output"][:, 0].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_gradients_are_summed_in_fp32(dtype, backend):
    """4096 ones would add up to 2048 in fp16 and to 256 in bf16."""
    problem, tensors = make("Q=1024,levels=2x2,M=1,D=1,P=4", True, dtype)
    tensors.offsets.fill_(0.25), tensors.logits.fill_(1)
    grad = run(problem, tensors, backend, torch.ones(problem.output_shape, device=DEVICE), (True, *[False] * 3))
    assert grad["grad_value"].flatten().tolist() == [4096, 0, 0, 0]


@unbinned
def test_autocast_changes_nothing(backend):
    problem, tensors = make("Q=9,levels=1x200,M=1,D=4,P=1", plain=True)
    with torch.autocast(DEVICE, torch.bfloat16):
        results = run(problem, tensors, backend, needs=ALL)
    torch.testing.assert_close(results, assert_right(problem, tensors, backend))


def test_tiny_weights_under_a_loss_scale_in_fp16(backend):
    problem, tensors = variant("plain", torch.float16)
    grad_out = accuracy.smooth_grad_out(problem, tensors) * 4096
    assert_right(problem, tensors._replace(logits=tensors.logits * 1e-6), backend, grad_out)


@unbinned
def test_a_lazily_negated_value(backend):
    problem, tensors = make("Q=3,levels=2x3,M=2,D=1,P=1")
    negated = tensors._replace(value=torch.complex(tensors.value, tensors.value).conj().imag)
    call = accuracy.operator(problem, backend)
    torch.testing.assert_close(call(negated), -call(tensors))
