"""Cases, formulations and single rows, in this process."""

import sys
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest
import torch

from triton_deform import ms_deform_attn, reference
from triton_deform.comparison import errors, meters
from triton_deform.comparison.cases import INTERFACES, Case
from triton_deform.comparison.implementations import COMPILED, DETERMINISTIC, OURS, Implementation, implementations
from triton_deform.comparison.measure import UNCAPTURED, measure
from triton_deform.comparison.peers import GRID_SAMPLE, PEERS, absence, grid_sample
from triton_deform.problem import EVERY_GRADIENT, Pass, Tensors
from triton_deform.tuning import selection
from triton_deform.workloads import parse

POINTS, BOXES = "B=2,M=2,D=8,levels=6x5+3x4", "B=2,Q=7,M=2,D=8,levels=6x5+3x4,box=1"
UNEQUAL = "B=2,Q=7,M=2,D=8,levels=6x5+3x4+2x2,P=3+6+3,box=1"
FRAMES, CAMERAS = "B=2,T=2,M=2,D=8,levels=6x5", "B=2,N=6,Z=2,Q=49,M=2,D=8,levels=6x5+3x4"
SHARED, WINDOW = "B=2,N=6,shared=1,Q=9,M=2,D=8,levels=6x5+3x4", "B=2,window=3,stride=2,M=2,D=8,levels=6x5"
DISCRETE = "Q=7,M=2,D=8,levels=6x5+3x4,box=1,discrete=1"


def make(text, interface="fused", dtype="fp32", pattern="local", backward=True, device="cpu"):
    return Case.of(parse(text), interface, dtype, pattern, backward, device)


LAYERS = [
    (text, interface)
    for text, interface in product((POINTS, BOXES, UNEQUAL, FRAMES, CAMERAS, SHARED, WINDOW), INTERFACES)
    if not make(text, interface).obstacle
]


@pytest.mark.parametrize(("text", "interface"), [layer for layer in LAYERS if layer[1] != "module"])
def test_the_formulations_equal_the_packages_definition(text, interface):
    case = make(text, interface)
    data = case.data()
    inputs = {name: x.double().requires_grad_() if x.is_floating_point() else x for name, x in data.inputs.items()}
    out = reference.attend(case.problem, Tensors(**{"references": None, **inputs}), torch.float64)
    out.backward(data.grad_out.double())
    expected = {"out": out, **{name: inputs[name].grad for name in ("value", "offsets", "logits")}}
    assert errors.error(errors.reference(case, data), expected) < 1e-12


def test_the_reference_is_the_same_in_chunks(monkeypatch):
    case = make(POINTS)
    whole = errors.reference(case, case.data())
    monkeypatch.setattr(errors, "CHUNK_ELEMENTS", 5000)
    assert errors.error(errors.reference(case, case.data()), whole) < 1e-12


@pytest.mark.parametrize("name", [OURS, *(name for name, peer in PEERS.items() if not peer.gpu_only)])
def test_every_layer_is_right_and_timed(name):
    if name != OURS and (reason := absence(name, "cpu")):
        pytest.skip(f"{name} is {reason}")
    for (text, interface), (dtype, limit) in product(LAYERS, [("fp32", 1e-5), ("bf16", 0.05)]):
        row = measure(make(text, interface, dtype), Implementation(name), 0)
        assert row.rel_error < limit, row
        assert row.on_cpu and row.gpu_us is None and row.wall_us > 0 and row.peak_mb > 0


@pytest.mark.parametrize("text", [POINTS, BOXES, FRAMES, CAMERAS])
def test_a_modules_uniform_pattern_covers_each_map(text, monkeypatch):
    seen = []
    monkeypatch.setattr(errors, "grid_sample", lambda *args: seen.append(args[2]) or grid_sample(*args))
    case = make(text, "module", pattern="uniform", backward=False)
    errors.reference(case, case.data())
    used = seen[0][seen[0].flatten(2).any(2)]  # without the padding of rebatched cameras
    for level in used.unbind(2):
        assert level.min() >= 0 and level.max() <= 1
        assert level.std().item() == pytest.approx(12**-0.5, abs=0.04)


@pytest.mark.parametrize(
    "fault",
    [
        lambda value, levels, xy, weights: grid_sample(value, levels, xy.flip(-1), weights),
        lambda value, levels, xy, weights: grid_sample(value, levels, 2 * xy - xy.detach(), weights),
        lambda *args: grid_sample(*args) * torch.nan,
    ],
    ids=["swapped axes", "doubled location gradient", "NaN"],
)
def test_a_wrong_result_is_not_timed(fault, monkeypatch):
    monkeypatch.setitem(PEERS, "faulty", replace(GRID_SAMPLE, load=lambda: fault))
    row = measure(make(POINTS), Implementation("faulty"), 0)
    assert row.time is None and row.note == "failed: wrong result"


@pytest.mark.parametrize(("text", "name"), [(UNEQUAL, "dcnv4"), (DISCRETE, "stock")])
def test_a_peer_is_not_called_on_what_it_cannot_take(text, name):
    row = measure(make(text), Implementation(name), 0)
    assert row.time is None and row.note.startswith("unsupported")


@pytest.mark.parametrize("name", [OURS, "grid_sample"])
@pytest.mark.parametrize(
    ("text", "interface", "changes", "limit"),
    [
        (DISCRETE, "fused", {}, 1e-5),
        (BOXES, "fused", {"offset_scale": 0.3}, 1e-5),
        (CAMERAS, "fused", {"dtypes": (torch.float64,) * 4}, 1e-12),
        (FRAMES, "module", {"dtypes": (torch.float64,) * 4}, 1e-12),
        (BOXES, "op", {"dtypes": (torch.float32, *[torch.float16] * 3)}, 0.05),
        (BOXES, "fused", {"dtypes": (torch.bfloat16,) * 4}, 0.05),
    ],
)
def test_other_calls_that_models_make(text, interface, changes, limit, name):
    case = make(text, interface)
    case = replace(case, problem=replace(case.problem, **changes), needs=EVERY_GRADIENT)
    assert measure(case, Implementation(name), 0).rel_error < limit


def test_mmcv_is_called_as_its_own_layer_calls_it(monkeypatch):
    def apply(value, shapes, starts, locations, weights, step):
        assert value.dtype == locations.dtype == weights.dtype and shapes.dtype == starts.dtype == torch.int64
        assert len(value) % min(len(value), step) == 0
        assert all(tensor.is_contiguous() for tensor in (value, shapes, starts, locations, weights))
        return ms_deform_attn(value, shapes, locations, weights, level_start_index=starts)

    module = SimpleNamespace(MultiScaleDeformableAttnFunction=SimpleNamespace(apply=apply))
    monkeypatch.setitem(sys.modules, "mmcv.ops.multi_scale_deform_attn", module)
    for text in ("B=65,Q=2,M=2,D=4,levels=3x4+2x2", FRAMES, CAMERAS):
        assert measure(make(text, dtype="bf16"), Implementation("mmcv"), 0).rel_error < 0.05


@pytest.mark.parametrize(("mode", "deterministic"), [(DETERMINISTIC, True), (COMPILED, False)])
def test_a_mode_holds_for_its_row_only(mode, deterministic, monkeypatch):
    seen = set()

    def spy(function, **options):
        return lambda *args, **kwargs: seen.add("compiled") or function(*args, **kwargs)

    monkeypatch.setattr(torch, "compile", spy)
    monkeypatch.setattr(meters, "peak_bytes", lambda *_: seen.add(torch.are_deterministic_algorithms_enabled()) or 1)
    assert measure(make(POINTS), Implementation(OURS, mode), 0).impl == OURS + mode
    assert seen == ({True} if deterministic else {False, "compiled"})
    assert not torch.are_deterministic_algorithms_enabled()


def test_who_is_compared_at_each_interface():
    peers, modes = ["stock", "grid_sample"], [COMPILED, DETERMINISTIC]

    def names(*args, **options):
        return [each.name for each in implementations(make(POINTS, *args, **options), peers, modes)]

    sampled = ["grid_sample", "grid_sample+compile"]
    assert names("op") == [OURS, "triton_deform+deterministic", "stock", *sampled]
    assert names("fused", backward=False) == [OURS, "stock", "stock+compile", *sampled]
    assert names("module") == [OURS, "triton_deform+compile", "stock", "stock+compile", *sampled]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_peak_memory_counts_temporaries_and_not_inputs(device):
    given = torch.ones(10**6, device=device)
    assert meters.peak_bytes(lambda: given.neg().neg().neg(), device) == 8 * 10**6


@pytest.mark.gpu
@pytest.mark.parametrize("name", [OURS, "grid_sample"])
@pytest.mark.parametrize("interface", ["fused", "module"])
def test_training_steps_are_captured(name, interface):
    row = measure(make(CAMERAS, interface, "bf16", device="cuda"), Implementation(name), 0.01)
    assert not row.on_cpu and row.gpu_us > 0 and 0 < row.host_us <= row.wall_us
    assert row.note == ("" if name == OURS else UNCAPTURED)


@pytest.mark.parametrize("algorithm", ["direct", "binned"])
def test_a_row_with_a_forced_algorithm_runs_under_it(algorithm, monkeypatch):
    case, chosen = make(POINTS), []

    def note(*arguments):
        chosen.append(selection.choose(case.problem, Pass(True, case.needs), False, None)[0].algorithm)

    monkeypatch.setattr("triton_deform.comparison.measure._measure", note)
    (forced,) = implementations(case, [], [f"+{algorithm}"])[1:]
    measure(case, forced, 0)
    assert chosen == [algorithm] and forced.name == f"triton_deform+{algorithm}"
