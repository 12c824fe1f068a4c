"""`enable` and `disable`."""

import copy
import gc
import importlib.util
import pickle
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.integrations import forks, hosts
from tests.integrations.hosts import record_operators, results
from triton_deform import compat, disable, enable, patch
from triton_deform.problem import FUSED, PLAIN, SCA


@pytest.fixture(autouse=True)
def _disabled():
    yield
    disable()


def operators_of(layer, **options):
    arguments = hosts.arguments(layer)
    return record_operators(lambda: layer(**arguments), **options)[1]


@pytest.mark.parametrize(
    ("build", "operator"), [(hosts.Mmcv, FUSED), (hosts.Spatial, SCA), (hosts.DFine, FUSED), (forks.GatedDFine, PLAIN)]
)
def test_layers_are_switched_whenever_they_were_made_and_pickle_without_us(build, operator):
    layer = build()
    arguments, saved = hosts.arguments(layer), pickle.dumps(layer)
    expected = results(layer, arguments)
    classes = {base: dict(vars(base)) for base in build.__mro__}
    enable()
    for each in (layer, copy.deepcopy(layer), pickle.loads(saved)):
        actual, operators = record_operators(lambda each=each: results(each, arguments))
        assert operators == [operator]
        torch.testing.assert_close(actual, expected)
        assert type(each) is build and b"triton_deform" not in pickle.dumps(each)
    assert operators_of(build()) == [operator]
    disable()
    assert operators_of(layer) == []
    assert classes == {base: vars(base) for base in classes}


def test_no_layer_is_kept_alive():
    enable()
    layer = hosts.Mmcv()
    assert operators_of(layer) == [FUSED]
    reference, layer = weakref.ref(layer), None
    gc.collect()
    assert reference() is None


def test_a_host_that_is_imported_later():
    enable()
    spec = importlib.util.spec_from_file_location("later_host", hosts.__file__)
    spec.loader.exec_module(later := importlib.util.module_from_spec(spec))
    layer = later.DFine()
    assert record_operators(lambda: layer(**later.arguments(layer)))[1] == [FUSED]


def test_it_installs_the_extensions_and_leaves_an_earlier_install_alone():
    enable()
    assert importlib.import_module("MultiScaleDeformableAttention").ms_deform_attn_forward
    disable()
    assert importlib.util.find_spec("MultiScaleDeformableAttention") is None
    compat.install("detrex._C")
    try:
        enable()
        disable()
        assert sys.modules["detrex._C"].ms_deform_attn_forward is compat.ms_deform_attn_forward
    finally:
        compat.uninstall()


def test_one_line_is_logged_for_each_kind_of_layer(caplog):
    enable()
    enable()
    for layer in (hosts.Mmcv(), hosts.Mmcv(batch_first=False), forks.Gated(), forks.Gated(), hosts.DFine("discrete")):
        operators_of(layer)
    fused, sampler, skipped = caplog.messages
    assert fused == "triton_deform switched tests.integrations.hosts.Mmcv: fused (fused_ms_deform_attn)"
    assert sampler.endswith("forks.Gated: sampler only (ms_deform_attn), because core() uses `gate`")
    assert skipped.startswith("triton_deform skipped tests.integrations.hosts.DFine: with method='discrete'")


def test_the_backend_can_change_and_a_patched_layer_keeps_its_own():
    layer, patched = hosts.Mmcv(), forks.ThroughSuper()
    enable()
    patch(patched)
    enable(backend="torch")
    assert (operators_of(layer, field="backend"), operators_of(patched, field="backend")) == (["torch"], ["auto"])
    with pytest.raises(ValueError, match="backend must be"):
        enable(backend="cuda")
    assert operators_of(layer) == [FUSED]
    disable()
    assert operators_of(patched) == [PLAIN]


def test_the_first_call_disturbs_no_checkpointing_and_no_random_numbers():
    layer = type("Unseen", (hosts.Mmcv,), {})()
    arguments = hosts.arguments(layer)
    expected = results(layer, arguments)
    enable()
    wrapper = nn.Module()
    wrapper.layer, wrapper.forward = layer, lambda **call: checkpoint(layer, use_reentrant=False, **call)
    torch.testing.assert_close(results(wrapper, arguments), expected)


def test_the_first_call_may_be_compiled():
    graphs = []
    enable()
    for gain, layer in ((1, hosts.DFine()), (2, forks.GatedDFine())):
        arguments = hosts.arguments(layer)
        output = torch.compile(layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)(
            **arguments
        )
        assert len(graphs) == gain and "triton_deform.attend" in graphs[-1].code
        torch.testing.assert_close(output, layer(**arguments))


@pytest.mark.filterwarnings("ignore")
def test_other_users_of_grid_sample_are_not_disturbed(caplog):
    layer, image = forks.Warping(), torch.randn(1, 2, 3, 4)
    expected = layer(image)
    enable()
    scripted = torch.jit.script(layer) if hasattr(torch.jit, "script") else forks.Warping()
    assert torch.equal(layer(image), expected) and torch.equal(scripted(image), expected)
    assert not caplog.messages
    assert list(patch(nn.Sequential(layer, scripted, hosts.Mmcv())).switched) == ["2"]


class Fixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = hosts.RtDetrV2()

    def forward(self, query, boxes, value):
        return self.layer(query, boxes, value, [(4, 3), (2, 3)])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("route", ["export", "trace"])
def test_exports_hold_the_hosts_own_code(route):
    if route == "trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this release of torch has no torch.jit.trace")
    enable()
    model, inputs = Fixed(), (torch.randn(2, 5, 8), torch.rand(2, 5, 1, 4), torch.randn(2, 18, 8))
    assert record_operators(lambda: model(*inputs))[1] == [FUSED]
    graph = (
        torch.jit.trace(model, inputs).inlined_graph if route == "trace" else torch.export.export(model, inputs).graph
    )
    assert "grid_sampler" in str(graph) and "attend" not in str(graph)
