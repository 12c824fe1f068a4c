"""`patch` on stand-ins for the layers of Deformable-DETR, mmcv, GroundingDINO, BEVFormer, RT-DETR and D-FINE."""

import copy
import inspect
import io
import pickle
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import triton_deform
from tests.integrations import forks, hosts
from tests.integrations.hosts import results
from triton_deform import compat, patch, unpatch
from triton_deform.integrations.joining import joined
from triton_deform.problem import FUSED, PLAIN

LAYERS = {
    "deformable-detr": (hosts.MSDeformAttn, FUSED),
    "groundingdino": (partial(hosts.Grounding, batch_first=False), FUSED),
    "mmcv": (partial(hosts.Mmcv, batch_first=False), FUSED),
    "mmcv-batch-first": (hosts.Mmcv, FUSED),
    "rt-detr": (hosts.RtDetr, FUSED),
    "rt-detr-v2": (hosts.RtDetrV2, FUSED),
    "d-fine": (hosts.DFine, FUSED),
    "tsa": (hosts.Temporal, "temporal_self_attn"),
    "sca": (hosts.Spatial, "spatial_cross_attn"),
}
each_layer = pytest.mark.parametrize(("build", "operator"), LAYERS.values(), ids=LAYERS)


@each_layer
@pytest.mark.parametrize("batch", [1, 3])
def test_results_and_gradients_are_kept(build, operator, batch):
    host = build()
    layer, arguments = copy.deepcopy(host), hosts.arguments(host, batch)
    report = patch(layer)
    assert (report.switched, report.skipped) == ({"": operator}, {})
    actual, operators = hosts.record_operators(lambda: results(layer, arguments))
    assert operators == [operator]
    torch.testing.assert_close(actual, results(host, arguments))
    torch.testing.assert_close(layer.state_dict(), host.state_dict(), rtol=0, atol=0)
    assert inspect.signature(layer.forward) == inspect.signature(host.forward)
    assert isinstance(layer, type(host))
    assert hosts.record_operators(lambda: host(**arguments))[1] == []


@pytest.mark.parametrize("padded", [False, True])
def test_temporal_without_history(padded):
    host = hosts.Temporal()
    layer, arguments = copy.deepcopy(host), hosts.arguments(host) | {"value": None}
    arguments["key_padding_mask"] = torch.rand(6, hosts.PIXELS) > 0.5 if padded else None
    patch(layer)
    torch.testing.assert_close(results(layer, arguments), results(host, arguments))


@each_layer
def test_a_patched_layer_copies_saves_and_moves(build, operator):
    layer = build().eval()
    arguments = hosts.arguments(layer)
    expected = layer(**arguments)
    patch(layer)
    torch.save(layer, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    moved = copy.deepcopy(layer).to("meta").to_empty(device="cpu")
    moved.load_state_dict(layer.state_dict())
    clones = [copy.deepcopy(layer), saved, moved]
    for parameter in layer.parameters():  # No clone may still read the first layer.
        nn.init.zeros_(parameter)
    for clone in clones:
        output, operators = hosts.record_operators(partial(clone, **arguments))
        assert operators == [operator]
        torch.testing.assert_close(output, expected)


@pytest.mark.parametrize("build", [hosts.Mmcv, hosts.Temporal, hosts.Spatial, hosts.DFine, forks.GatedDFine])
def test_a_patched_layer_compiles_to_one_graph(build):
    layer = build().eval()
    arguments = hosts.arguments(layer)
    expected = results(layer, arguments)
    patch(layer)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(compiled, arguments), expected)


def test_a_layer_whose_extension_cannot_run():
    layer, twin = hosts.OnExtension(), hosts.MSDeformAttn()
    twin.load_state_dict(layer.state_dict())
    patch(layer)
    assert not hasattr(hosts.MSDA, "ms_deform_attn_forward")
    arguments = hosts.arguments(layer)
    torch.testing.assert_close(results(layer, arguments), results(twin, arguments))


def test_repeat_and_undo():
    model = nn.ModuleDict({"a": hosts.MSDeformAttn(), "b": hosts.Spatial()})
    for _ in range(2):
        assert patch(model) == patch(model)
        assert str(patch(model)) == "switched a: fused (fused_ms_deform_attn)\nswitched b: fused (spatial_cross_attn)"
        assert unpatch(model) == ["a", "b"]
        assert type(model.b.deformable_attention) is hosts.Anchored
        assert (type(model.a), type(model.b)) == (hosts.MSDeformAttn, hosts.Spatial)
    assert unpatch(model) == []


def test_undo_refuses_a_layer_that_was_wrapped_since():
    model = nn.Sequential(hosts.Mmcv(), hosts.Mmcv())
    patch(model)
    model[1].forward = partial(model[1].forward)
    with pytest.raises(ValueError, match="1 was wrapped after patching"):
        unpatch(model)
    assert type(model[0]) is not hosts.Mmcv


def test_patching_depends_on_no_mode_and_leaves_no_trace():
    with torch.device("meta"):
        layer = hosts.Temporal().half()
    calls, state = [], torch.get_rng_state()
    layer.register_forward_hook(lambda *args: calls.append(args))
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert patch(layer).switched
    assert torch.equal(torch.get_rng_state(), state)
    assert not calls


def test_adapters_and_hooks_still_run():
    layer, calls = hosts.MSDeformAttn(), []
    layer.value_proj = nn.Sequential(nn.Linear(8, 3), nn.Tanh(), nn.Linear(3, 8))
    arguments = hosts.arguments(layer)
    expected = layer(**arguments)
    for module in (layer, layer.sampling_offsets):
        module.register_forward_hook(lambda module, *_: calls.append(module))
    patch(layer)
    torch.testing.assert_close(
        layer(*list(arguments.values())[:3], *hosts.TABLES.values(), arguments["input_padding_mask"]), expected
    )
    assert calls == [layer.sampling_offsets, layer]


def test_bad_calls_still_fail():
    layer = hosts.MSDeformAttn()
    arguments = hosts.arguments(layer)
    patch(layer)
    with pytest.raises(TypeError, match="'padding_mask'"):
        layer(**arguments, padding_mask=None)
    with pytest.raises(TypeError, match="'query'"):
        layer(arguments["query"], **arguments)
    with pytest.raises(TypeError, match="at most 6 arguments"):
        layer(*arguments.values(), None)
    with pytest.raises(ValueError, match="level_start_index must be the running sum"):
        layer(**arguments | {"input_level_start_index": torch.tensor([0, 6])})


def test_finding_nothing_is_an_error():
    with pytest.raises(ValueError, match="no deformable attention layer"):
        patch(nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got dict"):
        patch({})


def test_our_own_layers_count_as_switched():
    model = nn.Sequential(triton_deform.nn.SpatialCrossAttention(8))
    assert patch(model) == triton_deform.PatchReport({"0": "spatial_cross_attn"}, {})
    assert unpatch(model) == []


def test_a_wrapper_is_told_what_to_pass():
    wrapper = SimpleNamespace(loss=nn.Linear(2, 2), context=SimpleNamespace(network=nn.Sequential(hosts.Mmcv())))
    with pytest.raises(TypeError, match=r"got SimpleNamespace. Pass `model.context.network`, or call .*enable"):
        patch(wrapper)


@pytest.mark.parametrize("build", [hosts.Mmcv, hosts.Temporal, hosts.Spatial, hosts.DFine, forks.GatedDFine])
def test_the_backend_reaches_the_operator_and_is_saved(build):
    layer = build()
    arguments = hosts.arguments(layer)
    for backend in ("torch", "auto"):
        patch(layer, backend=backend)
        for each in (layer, pickle.loads(pickle.dumps(layer))):
            assert hosts.record_operators(partial(each, **arguments), field="backend")[1] == [backend]
    with pytest.raises(ValueError, match="backend must be 'auto', 'triton' or 'torch', got 'cuda'"):
        patch(layer, backend="cuda")


def test_the_report_groups_layers_and_names_depths_and_causes():
    layers = {"encoder": [hosts.Mmcv] * 3, "decoder": [forks.Gated] * 2, "bev": [forks.GeometryKernelAttention]}
    model = nn.ModuleDict({name: nn.ModuleList(build() for build in builds) for name, builds in layers.items()})
    with pytest.warns(UserWarning, match="skipped bev.0: it is geometric kernel attention"):
        report = patch(model)
    assert str(report).splitlines() == [
        "switched encoder.* (3 layers): fused (fused_ms_deform_attn)",
        "switched decoder.* (2 layers): sampler only (ms_deform_attn), because core() uses `gate`",
        "skipped bev.0: it is geometric kernel attention, which is switched through its extension and not by patch. "
        "Its calls to `GeometricKernelAttention` run on triton_deform after triton_deform.compat.install() or enable()",
    ]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("DeformableFeatureAggregation", "calls to `deformable_aggregation_ext` run"),
        ("DCNv3", "calls to `DCNv3` run"),
        ("DCNv4", "calls to `DCNv4` run"),
        ("FlashDeformAttn", "calls to `DCNv4` run"),
        ("DCNv2", "which patch does not serve"),
        ("ModulatedDeformConv2dPack", "which patch does not serve"),
    ],
)
def test_other_deformable_layers_are_told_their_stand_in(name, advice):
    model = nn.Sequential(compat.DCNv4(), type(name, (nn.Module,), {})())
    with pytest.warns(UserWarning, match=advice):
        assert patch(model).switched == {"0": "dcn"}


@pytest.mark.parametrize("hook_first", [False, True])
def test_hooks_on_a_part_that_fusing_bypasses_run(hook_first):
    host = hosts.Spatial()
    layer, arguments = copy.deepcopy(host), hosts.arguments(host)
    if not hook_first:
        patch(layer)
    hooks = [each.deformable_attention.register_forward_hook(lambda *call: 2 * call[2]) for each in (host, layer)]
    if hook_first:
        assert "`deformable_attention` has hooks" in patch(layer).unfused[""]
    actual, operators = hosts.record_operators(lambda: results(layer, arguments))
    assert operators == [PLAIN] * hosts.CAMERAS
    torch.testing.assert_close(actual, results(host, arguments))
    hooks[1].remove()
    assert hosts.record_operators(lambda: layer(**arguments))[1] == ["spatial_cross_attn"]


def test_a_part_or_a_sampler_that_is_swapped_after_patching_runs():
    class Doubled(hosts.Anchored):
        def forward(self, *inputs):
            return 2 * super().forward(*inputs)

    discrete = partial(hosts.sample_levels, method="discrete")
    for host, name, new in (
        (hosts.Spatial(), "deformable_attention", Doubled()),
        (hosts.DFine(), "ms_deformable_attn_core", discrete),
    ):
        layer, arguments = copy.deepcopy(host), hosts.arguments(host)
        patch(layer)
        for each in (host, layer):
            setattr(each, name, new)
        torch.testing.assert_close(results(layer, arguments), results(host, arguments))


def test_a_call_that_cannot_be_fused_gets_the_sampler():
    host = hosts.RtDetrV2()
    layer, arguments = copy.deepcopy(host), hosts.arguments(host)
    arguments["reference_points"] = torch.rand(3, 5, 8, 4)  # a box for each point
    patch(layer)
    actual, operators = hosts.record_operators(lambda: results(layer, arguments))
    assert operators == [PLAIN]
    torch.testing.assert_close(actual, results(host, arguments))


def test_levels_are_joined_without_a_copy_only_where_they_adjoin():
    value, shapes = torch.randn(2, 18, 2, 4, requires_grad=True), hosts.TABLES["spatial_shapes"].tolist()
    levels = hosts.split_levels(value, shapes)
    levels[1].register_hook(torch.neg)
    whole = joined(levels)
    assert whole.data_ptr() == value.data_ptr() and torch.equal(whole, value)
    whole.square().sum().backward()
    torch.testing.assert_close(value.grad, 2 * torch.cat([value[:, :12], -value[:, 12:]], 1))
    for others in (levels[::-1], (levels[0], levels[1] + 1), (levels[0].clone(), levels[1])):
        assert torch.equal(joined(others), torch.cat(others, 3).permute(0, 3, 1, 2))
    assert torch.equal(torch.vmap(lambda one: joined(hosts.split_levels(one, shapes)))(value[None])[0], value)
