"""`patch` on stand-ins for the layers of Deformable-DETR, mmcv, GroundingDINO and BEVFormer, and on forks of them."""

import copy
import inspect
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import triton_deform
from tests.integrations import hosts
from tests.integrations.hosts import MSDA, locate, sample
from triton_deform import patch, unpatch

FUSED = "fused_ms_deform_attn"
LAYERS = {
    "deformable-detr": (hosts.MSDeformAttn, FUSED),
    "groundingdino": (partial(hosts.Grounding, batch_first=False), FUSED),
    "mmcv": (partial(hosts.Mmcv, batch_first=False), FUSED),
    "mmcv-batch-first": (hosts.Mmcv, FUSED),
    "tsa": (hosts.Temporal, "temporal_self_attn"),
    "sca": (hosts.Spatial, "spatial_cross_attn"),
}
each_layer = pytest.mark.parametrize(("build", "operator"), LAYERS.values(), ids=LAYERS)


def results(layer, arguments):
    """The output and every gradient, under the same dropout."""
    inputs = {
        name: item.clone().requires_grad_()
        for name, item in arguments.items()
        if item is not None and item.is_floating_point()
    }
    torch.manual_seed(1)
    output = layer(**(arguments | inputs))
    return output, torch.autograd.grad(output.sin().sum(), [*inputs.values(), *layer.parameters()], allow_unused=True)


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
    nn.init.zeros_(layer.output_proj.weight)  # No clone may still read the first layer.
    for clone in clones:
        output, operators = hosts.record_operators(partial(clone, **arguments))
        assert operators == [operator]
        torch.testing.assert_close(output, expected)


@pytest.mark.parametrize("build", [hosts.Mmcv, hosts.Temporal, hosts.Spatial])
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
        assert str(patch(model)) == "switched a: fused_ms_deform_attn\nswitched b: spatial_cross_attn"
        assert unpatch(model) == ["a", "b"]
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


class HalvedOffsets(hosts.MSDeformAttn):
    def points(self, query):
        offsets, weights = super().points(query)
        return offsets / 2, weights


class ClampedLocations(hosts.MSDeformAttn):
    def core(self, value, shapes, starts, locations, weights):
        return sample(value, shapes, locations.clamp(0, 1), weights)


class ClampedOffsets(hosts.MSDeformAttn):
    def attend(self, query, references, value, shapes, starts, padding):
        offsets, weights = self.points(query)
        locations = locate(references, offsets.clamp(-6, 6), shapes)
        return self.output_proj(sample(self.heads(value, padding), shapes, locations, weights))


class NoLocationGradient(hosts.MSDeformAttn):
    def core(self, value, shapes, starts, locations, weights):
        return sample(value, shapes, torch.tensor(locations), weights)


class OnlyWhenLarge(hosts.MSDeformAttn):
    def core(self, value, shapes, starts, locations, weights):
        return sample(value, shapes, locations, weights * 2 if value.shape[1] > 1000 else weights)


class OnlyInTraining(hosts.MSDeformAttn):
    def core(self, value, shapes, starts, locations, weights):
        return sample(value, shapes, locations, F.dropout(weights, 0.5, self.training))


class Gated(hosts.MSDeformAttn):
    gate = 0.0  # no different yet

    def core(self, value, shapes, starts, locations, weights):
        return sample(value, shapes, locations, weights + self.gate)


class Recording(hosts.MSDeformAttn):
    def core(self, value, shapes, starts, locations, weights):
        self.last_locations = locations
        return sample(value, shapes, locations, weights)


class ShiftedFunction(hosts.ExtensionFunction):
    @staticmethod
    def forward(ctx, value, shapes, starts, locations, weights):
        ctx.save_for_backward(value, shapes, starts, locations, weights)
        return MSDA.ms_deform_attn_forward(value, shapes, starts, locations + 0.5, weights, 2)


class OnShiftedFunction(hosts.MSDeformAttn):
    def core(self, *tensors):
        return ShiftedFunction.apply(*tensors)


class ExtraArgument(hosts.Grounding):
    def forward(self, query, value, reference_points, spatial_shapes, scale=1):
        return scale * self.attend(query, reference_points, value, spatial_shapes, None, None)


class ExtraKeyword(hosts.Grounding):
    def forward(self, query, value, reference_points, spatial_shapes, **kwargs):
        output = self.attend(query, reference_points, value, spatial_shapes, None, None)
        return -output if "negate" in kwargs else output


class OwnHistory(hosts.Temporal):
    def history(self, queue, batch):
        return queue[::2]


class OwnCameras(hosts.Spatial):
    def chosen(self, seen):
        return seen


def instance_forward():
    layer = hosts.Mmcv()
    layer.forward = partial(layer.forward, query_pos=1)
    return layer


def hooked_inside():
    layer = hosts.Spatial()
    layer.deformable_attention.register_forward_hook(lambda module, inputs, output: 2 * output)
    return layer


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (HalvedOffsets, "uses `(super|__class__)`"),
        (ClampedLocations, "output differs"),
        (ClampedOffsets, "output differs"),
        (NoLocationGradient, "gradient of query differs"),
        (OnlyWhenLarge, "uses the number 1000"),
        (OnlyInTraining, "uses `training`"),
        (Gated, "uses `gate`"),
        (Recording, "uses `last_locations`"),
        (OnShiftedFunction, "output differs"),
        (ExtraArgument, "takes other arguments"),
        (ExtraKeyword, r"reads \*\*kwargs"),
        (OwnHistory, "output differs"),
        (OwnCameras, "output differs"),
        (instance_forward, "replaced on the instance"),
        (hooked_inside, "has hooks"),
    ],
)
def test_a_fork_is_reported_and_left_alone(build, reason):
    fork = build().eval()
    before = type(fork)
    with pytest.raises(ValueError, match=f"skipped the model: .*{reason}"):
        patch(fork)
    with pytest.warns(UserWarning, match=f"skipped 1: .*{reason}"):
        report = patch(nn.Sequential(hosts.MSDeformAttn(), fork))
    assert list(report.switched) == ["0"]
    assert "1" in report.skipped
    assert type(fork) is before
