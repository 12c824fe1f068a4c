"""The PyTorch backend through each of its samplers, whole and in chunks."""

from dataclasses import replace

import pytest
import torch

from tests.helpers import DEVICE, OPERATORS, VARIANTS, assert_right, make, run, variant
from triton_deform import accuracy, workloads
from triton_deform.comparison.meters import peak_bytes
from triton_deform.cpu import bags, cameras, grids, maps, points, sparse, tables
from triton_deform.ops import plans

NAN, INF = float("nan"), float("inf")
SAMPLERS = {"tables": tables.TableSampler, "sparse": sparse.SparseSampler, "grids": grids.GridSampler}


@pytest.fixture(params=SAMPLERS)
def sampler(request, monkeypatch):
    """`grid_sample` has no discrete sampling, so the tables stand in for it there."""

    def choose(problem, backward):
        return SAMPLERS["tables" if problem.discrete and request.param == "grids" else request.param]

    monkeypatch.setattr(maps, "choose", choose)
    monkeypatch.setattr(plans, "_plans", {})


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("size", [1, 100, 700, 10**6])
def test_every_variant_in_chunks(name, size, sampler, monkeypatch):
    monkeypatch.setattr(tables, "SAMPLES_PER_ROW", 0)
    monkeypatch.setattr(tables, "CHUNK_SAMPLES", size // 3)
    monkeypatch.setattr(sparse, "GATHERED_ELEMENTS", 8 * size)
    monkeypatch.setattr(grids, "SAMPLED_ELEMENTS", size)
    monkeypatch.setattr(cameras, "TOGETHER_SAMPLES", 2 * size)
    assert_right(*variant(name), "torch")


@pytest.mark.parametrize("text", ["B=2,Q=70,M=3,D=5,levels=3x4+1x1,P=3+2", "T=2,Q=90,M=2,D=3,levels=2x3+4x1,P=8"])
@pytest.mark.parametrize("size", [300, 10**6])
def test_many_samples_on_small_maps(text, size, sampler, monkeypatch):
    monkeypatch.setattr(points, "FEW_LOGITS", 0)
    monkeypatch.setattr(tables, "CHUNK_SAMPLES", size)
    monkeypatch.setattr(bags, "RADIX_KEYS", 2**10)  # Some sorts are then padded.
    assert_right(*make(text), "torch")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("name", OPERATORS)
def test_other_dtypes_and_single_gradients(name, dtype, sampler):
    for needs in torch.eye(4, dtype=torch.bool).tolist():
        assert_right(*variant(name, dtype), "torch", needs=needs)


LAYOUTS = {
    "expanded over the batch": lambda value: value[:1].expand_as(value),
    "expanded over the pixels": lambda value: value[:, :1].expand_as(value),
    "batch second": lambda value: value.transpose(0, 1).contiguous().transpose(0, 1),
    "channels first": lambda value: value.movedim(1, -1).contiguous().movedim(-1, 1),
    "sliced": lambda value: torch.cat([value, value], -1)[..., 1 : value.shape[-1] + 1],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_the_value(layout, sampler):
    problem, tensors = variant("boxes")
    assert_right(problem, tensors._replace(value=LAYOUTS[layout](tensors.value)), "torch")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_few_samples_never_copy_the_value(layout, dtype):
    problem, tensors = make("B=4,Q=3,M=4,levels=64x64", dtype=dtype, device="cpu")
    tensors = tensors._replace(value=LAYOUTS[layout](tensors.value))
    assert peak_bytes(lambda: accuracy.operator(problem)(tensors), "cpu") < tensors.value.nbytes / 16


@pytest.mark.parametrize("queries", [6, 200])
def test_wild_numbers_reach_only_what_they_touch(queries, sampler):
    problem, tensors = make(f"Q={queries},levels=5x4,M=2,D=4,P=1", plain=True)
    places = [[0.2, 0.2], [0.6, 0.99], [-0.2, 0.1], [INF, -1e30], [NAN, 0.5], [1.05, 0.55]]
    tensors.offsets.view(queries, 2, 2)[:] = 0.6
    tensors.offsets.view(queries, 2, 2)[:6] = torch.tensor(places)[:, None]
    tensors.value[0, [0, 12]] = NAN  # Only the first query reads pixel 0. Pixel 12 follows the last query's in memory.
    assert assert_right(problem, tensors, "torch")["output"].isnan().any(-1).nonzero()[:, 1].tolist() == [0]
    grad_out = accuracy.smooth_grad_out(problem, tensors)
    grad_out[0, 1:6] = INF
    assert_right(problem, tensors, "torch", grad_out, (True, False, False, False))


@pytest.mark.parametrize("together", [0, 10**6])
def test_padding_and_blind_cameras_reach_no_result(together, sampler, monkeypatch):
    monkeypatch.setattr(cameras, "TOGETHER_SAMPLES", together)
    problem, tensors = variant("sca", device="cpu")  # Only there do the bits repeat without deterministic mode.
    tensors.visible[:, 1] = False
    grad_out = accuracy.smooth_grad_out(problem, tensors)
    clean = assert_right(problem, tensors, "torch", grad_out)
    tensors.references[~tensors.visible] = NAN
    tensors.value[:, 1] = tensors.logits[:, 0] = tensors.offsets[:, 0] = grad_out[:, 0] = NAN
    torch.testing.assert_close(run(problem, tensors, "torch", grad_out), clean, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["tsa-tiny", "sca-tiny", "B=2,Q=20,levels=64x64,box=1", "levels=9x9,D=4"])
def test_results_are_bitwise_repeatable(name, deterministic):
    problem, tensors = make(name, device=DEVICE)
    torch.testing.assert_close(run(problem, tensors, "torch"), run(problem, tensors, "torch"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("text", "on_cpu", "elsewhere"),
    [
        ("detr-encoder", "tables", "tables"),
        ("B=16,Q=100,levels=200x200", "sparse", "sparse"),
        ("Q=10,levels=8x8", "grids", "tables"),
        ("levels=100x100,D=2", "grids", "tables"),
        ("Q=10,levels=8x8,discrete=1", "tables", "tables"),
    ],
)
def test_which_sampler_serves(text, on_cpu, elsewhere):
    problem = workloads.parse(text).problem()
    for backward in (False, True):
        assert maps.choose(problem, backward) is SAMPLERS[on_cpu]
        for device in ("cuda", "mps"):  # There `grid_sample` adds atomically.
            assert maps.choose(replace(problem, device=torch.device(device)), backward) is SAMPLERS[elsewhere]
