"""The layers of ultralytics, rfdetr and mmcv-lite themselves."""

import copy
import importlib
from importlib.util import find_spec

import pytest
import torch

from tests.integrations.hosts import TABLES, record_operators, results
from tests.integrations.trainers.offline import environment
from triton_deform import compat, patch
from triton_deform.problem import FUSED, PLAIN

SHAPES, STARTS = TABLES.values()


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports a module of a host, offline and without its effects on other tests."""
    for name, setting in environment(tmp_path).items():
        monkeypatch.setenv(name, setting)
    monkeypatch.setattr(torch, "save", torch.save)
    precision = torch.get_float32_matmul_precision()

    def load(name):
        if find_spec(package := name.partition(".")[0]) is None:
            pytest.skip(f"needs {package}")
        return importlib.import_module(name)

    compat.install()
    yield load
    compat.uninstall()
    torch.set_float32_matmul_precision(precision)


def assert_switched(host, arguments, operator):
    for parameter in host.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    layer = copy.deepcopy(host.double())
    arguments = {
        name: item.double() if torch.is_tensor(item) and item.is_floating_point() else item
        for name, item in arguments.items()
    }
    patch(layer)
    actual, operators = record_operators(lambda: results(layer, arguments))
    assert operators == [operator]
    torch.testing.assert_close(actual, results(host, arguments))


def forked(host):
    class Fork(host):
        def forward(self, **arguments):
            return super().forward(**arguments).relu()

    return Fork


@pytest.mark.parametrize("fork", [False, True])
@pytest.mark.parametrize("references", [(1, 2), (1, 4), (6, 4)])
def test_ultralytics(load, references, fork):
    host = load("ultralytics.nn.modules").MSDeformAttn
    arguments = {"query": torch.randn(5, 7, 8), "refer_bbox": torch.rand(5, 7, *references)}
    arguments |= {
        "value": torch.randn(5, 18, 8),
        "value_shapes": SHAPES.tolist(),
        "value_mask": torch.rand(5, 18) > 0.7,
    }
    assert_switched(
        (forked(host) if fork else host)(8, 2, 2, 3), arguments, PLAIN if fork or references[0] > 1 else FUSED
    )


@pytest.mark.parametrize("variant", ["tensor", "list", "export", "fork"])
def test_rfdetr(load, variant):
    host = load("rfdetr.models.ops.modules").MSDeformAttn
    layer = (forked(host) if variant == "fork" else host)(8, 2, 2, 3)
    arguments = {"query": torch.randn(5, 7, 8), "reference_points": torch.rand(5, 7, 2, 4)}
    arguments |= {"input_flatten": torch.randn(5, 18, 8), "input_padding_mask": torch.rand(5, 18) > 0.7}
    arguments |= {"input_spatial_shapes": SHAPES, "input_level_start_index": STARTS}
    arguments["input_spatial_shapes_hw"] = None if variant == "tensor" else SHAPES.tolist()
    if variant == "export":
        layer.export()
    assert_switched(layer, arguments, PLAIN if variant in ("export", "fork") else FUSED)


def test_rfdetrs_wrapper_is_told_what_to_pass(load):
    model = load("rfdetr").RFDETRNano(pretrain_weights=None, device="cpu")
    with pytest.raises(TypeError, match=r"got RFDETRNano. Pass `model.model.model`"):
        patch(model)
    assert set(patch(model.model.model).switched.values()) == {FUSED}


def test_mmcv_lite(load):
    ops = load("mmcv.ops")
    arguments = {
        "query": torch.randn(7, 5, 8),
        "value": torch.randn(18, 5, 8),
        "reference_points": torch.rand(5, 7, 2, 2),
    }
    assert_switched(ops.MultiScaleDeformableAttention(8, 2, 2, 3).eval(), arguments | TABLES, FUSED)

    boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [9, 9, 12, 12]])
    assert ops.nms(boxes, torch.tensor([0.2, 0.9, 0.5]), 0.5)[1].tolist() == [1, 2]

    logits, target = torch.randn(4, 3, requires_grad=True), torch.tensor([0, 3, 1, 2])
    expected = load("torchvision.ops").sigmoid_focal_loss(logits, torch.eye(4)[target, :3]).sum() / 4
    losses = ops.sigmoid_focal_loss(logits, target), expected
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, logits)) for loss in losses))

    # It starts with zero offsets and a mask of a half.
    layer, image = ops.ModulatedDeformConv2dPack(4, 6, 3, padding=1), torch.randn(2, 4, 5, 7, requires_grad=True)
    outputs = layer(image), torch.conv2d(image / 2, layer.weight, layer.bias, padding=1)
    torch.testing.assert_close(
        *((each, torch.autograd.grad(each.sin().sum(), (image, layer.weight))) for each in outputs)
    )
