"""A fork keeps its results. In any doubt it gets only the sampler, and a sampler with a quirk is left alone."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from tests.integrations import forks, hosts
from tests.integrations.hosts import record_operators, results
from triton_deform import disable, enable, patch
from triton_deform.problem import FUSED, PLAIN

DOUBTFUL = {
    forks.AboveBatchFour: "compares with `>`",
    forks.AtBatchFive: "has a branch at line",
    forks.UnlessBatchFive: "has a branch at line",
    forks.AfterFourSamples: "differs",
    forks.ClampedValues: "differs",
    forks.OnlyWithoutGradients: "has a branch at line",
    forks.OnlyInFloat32: "has a branch at line",
    forks.ScaledInFloat32: "has a branch at line",
    forks.UnscaledInFloat32: "has a branch at line",
    forks.OnlyOnGpus: "has a branch at line",
    forks.GlobalGain: "uses `SETTINGS`",
    forks.Collecting: "uses `SEEN`",
    forks.HalvedOffsets: "output differs",
    forks.ClampedLocations: "output differs",
    forks.ClampedOffsets: "output differs",
    forks.NoLocationGradient: "gradient of query differs",
    forks.OnlyWhenLarge: "compares with `>`",
    forks.OnlyInTraining: "uses `training`",
    forks.Gated: "uses `gate`",
    forks.Recording: "changes `last_locations`",
    forks.ReadingWeights: "raised AttributeError",
    forks.OwnHistory: "output differs",
    forks.OwnCameras: "output differs",
    forks.ThroughSuper: "takes other arguments",
    forks.ThroughModule: "uses `gain`",
    forks.ThroughBase: "uses `gain`",
    forks.ThroughStaticMethod: "uses `sampler`",
    forks.GatedDFine: "uses `gain`",
    forks.Holding: "uses `sampler`",
    forks.WrappedCore: "uses `ms_deformable_attn_core`",
}


def assert_same(layer, host, arguments, operator):
    actual, operators = record_operators(lambda: results(layer, arguments))
    assert set(operators) == {operator}
    expected, operators = record_operators(lambda: results(host, arguments))
    assert not operators
    torch.testing.assert_close(actual, expected)


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("build", DOUBTFUL, ids=lambda build: build.__name__)
def test_a_doubtful_fork_gets_the_sampler_alone(build):
    host = build()
    layer, arguments = copy.deepcopy(host), hosts.arguments(host, batch=5)
    report = patch(layer)
    assert list(report.switched.values()) == [PLAIN] and not report.skipped
    assert DOUBTFUL[build] in next(iter(report.unfused.values()))
    assert_same(layer, host, arguments, PLAIN)

    expected = results(host, arguments)
    enable()
    try:
        actual, operators = record_operators(lambda: results(host, arguments))
    finally:
        disable()
    assert set(operators) == {PLAIN}
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("build", [forks.Cloning, forks.CallingSuper])
def test_a_harmless_fork_is_fused(build):
    host = build()
    layer = copy.deepcopy(host)
    assert patch(layer).switched == {"": FUSED}
    assert_same(layer, host, hosts.arguments(host), FUSED)


def test_a_layer_on_our_compat_functions_is_fused():
    assert patch(forks.OnCompat()).switched == {"": FUSED}


@pytest.mark.parametrize(("build", "extra"), [(forks.ExtraArgument, {"scale": 3}), (forks.ExtraKeyword, {"negate": 1})])
def test_a_forks_own_arguments_still_act(build, extra):
    host = build()
    layer, given = copy.deepcopy(host), hosts.arguments(host)
    patch(layer)
    arguments = {name: given[name] for name in ("query", "value", "reference_points", "spatial_shapes")}
    assert_same(layer, host, arguments | extra, PLAIN)


def test_a_layer_with_no_familiar_name():
    host = forks.Unrecognisable()
    layer = copy.deepcopy(host)
    patch(layer)
    assert_same(layer, host, {"query": torch.randn(2, 5, 8), "value": torch.randn(2, 18, 8)}, PLAIN)


def test_a_fork_on_an_extension_that_cannot_run():
    layer, twin = forks.GatedOnExtension(), forks.ThroughStaticMethod()
    twin.load_state_dict(layer.state_dict())
    patch(layer)
    assert_same(layer, twin, hosts.arguments(layer), PLAIN)


def test_a_forks_state_stays_its_own(monkeypatch):
    monkeypatch.setattr(forks, "SEEN", [])
    host, collecting = forks.GlobalGain(), forks.Collecting()
    layer, arguments = copy.deepcopy(host), hosts.arguments(host)
    patch(nn.Sequential(layer, collecting))
    assert not forks.SEEN
    monkeypatch.setattr(forks, "SETTINGS", {"gain": 3.0})
    assert_same(layer, host, arguments, PLAIN)
    collecting(**arguments)
    assert len(forks.SEEN) == 1


def test_a_sampler_that_is_replaced_before_patching_is_checked_anew(monkeypatch):
    assert patch(hosts.MSDeformAttn()).switched == {"": FUSED}
    monkeypatch.setattr(hosts, "sample", forks.swapped_sides)
    with pytest.raises(ValueError, match=r"swapped_sides\(\) computes something else"):
        patch(hosts.MSDeformAttn())


def test_a_call_unlike_the_trials_goes_to_the_hosts_sampler():
    host = forks.Holding()
    layer, arguments = copy.deepcopy(host), hosts.arguments(host)
    patch(layer)
    host.sampler = layer.sampler = partial(forks.sample_with, align_corners=True)
    output, operators = record_operators(lambda: layer(**arguments))
    assert not operators
    assert torch.equal(output, host(**arguments))


@pytest.mark.parametrize("build", [forks.GatedDFine, hosts.DFine])
def test_dtypes_under_autocast_are_kept(build):
    host = build()
    layer, arguments = copy.deepcopy(host), hosts.arguments(host)
    arguments["value"] = tuple(level.bfloat16() for level in arguments["value"])
    patch(layer)
    with torch.autocast("cpu"):
        assert layer(**arguments).dtype == host(**arguments).dtype


def test_a_sampler_that_always_returns_fp32_still_does():
    host = forks.Holding(forks.in_float32).bfloat16()
    host.output_proj.float()
    layer, arguments = copy.deepcopy(host), hosts.arguments(host)
    arguments = {name: item.bfloat16() if item.is_floating_point() else item for name, item in arguments.items()}
    patch(layer)
    output, operators = record_operators(lambda: layer(**arguments))
    assert (output.dtype, operators) == (torch.float32, [PLAIN])
    torch.testing.assert_close(output, host(**arguments))


@pytest.mark.parametrize("build", [forks.GatedDFine, hosts.DFine])
def test_shapes_can_be_inferred_on_the_meta_device(build):
    with torch.device("meta"):
        layer = build()
        value = hosts.split_levels(torch.empty(3, 18, 2, 4), shapes := [(4, 3), (2, 3)])
        patch(layer)
        assert layer(torch.empty(3, 5, 8), torch.empty(3, 5, 1, 4), value, shapes).shape == (3, 5, 8)


def instance_forward():
    layer = hosts.Mmcv()
    layer.forward = partial(layer.forward, query_pos=1)
    return layer


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (partial(hosts.DFine, "discrete"), r"with method='discrete', sample_levels\(\) computes something else"),
        (partial(forks.Holding, forks.swapped_sides), r"swapped_sides\(\) computes something else.*If you can do"),
        (partial(forks.Holding, align_corners=True), "is called with align_corners=True"),
        (forks.OnShiftedFunction, r"ShiftedFunction\(\) computes something else"),
        (forks.InlineSampling, "calls no sampler that we can find. Move its sampling"),
        (instance_forward, "replaced on the instance.*Patch before that"),
    ],
)
def test_a_layer_that_we_cannot_serve_is_reported_and_left_alone(build, reason):
    fork = build().eval()
    before = type(fork)
    with pytest.raises(ValueError, match=f"skipped the model: .*{reason}"):
        patch(fork)
    with pytest.warns(UserWarning, match=f"skipped 1: .*{reason}"):
        report = patch(nn.Sequential(hosts.MSDeformAttn(), fork))
    assert (list(report.switched), list(report.skipped)) == (["0"], ["1"])
    assert type(fork) is before


def test_a_sampler_keeps_a_branch_that_no_trial_takes():
    """The sampler that it calls in turn is replaced."""
    layer = forks.Holding(forks.thresholded)
    patch(layer)
    arguments = hosts.arguments(layer)
    assert record_operators(lambda: layer(**arguments))[1] == [PLAIN]
    many_heads = torch.randn(1, 18, 37, 1), hosts.TABLES["spatial_shapes"], None
    assert layer.core(*many_heads, torch.rand(1, 5, 37, 2, 4, 2), torch.rand(1, 5, 37, 2, 4)).eq(0).all()
