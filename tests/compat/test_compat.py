"""The extensions' signatures, and `install`."""

import importlib
import subprocess
import sys
from types import ModuleType

import pytest
import torch

from tests.integrations.hosts import TABLES, record_operators, sample
from triton_deform import compat
from triton_deform.compat.extension import Extension

SHAPES, STARTS = TABLES.values()
BATCH, STEP = 3, 2  # The extension refuses a batch that its step does not divide.


@pytest.fixture
def inputs():
    sizes = [(BATCH, 18, 2, 5), (BATCH, 7, 2, 2, 3, 2), (BATCH, 7, 2, 2, 3)]
    return [torch.rand(size, dtype=torch.float64, requires_grad=True) for size in sizes]


def oracle(value, locations, weights):
    output = sample(value, SHAPES, locations, weights)
    grad = torch.randn_like(output)
    return output, grad, torch.autograd.grad(output, (value, locations, weights), grad)


CALLS = {
    "core": lambda v, loc, w: compat.ms_deform_attn_core_pytorch(v, SHAPES, loc, w),
    "mmcv": lambda v, loc, w: compat.multi_scale_deformable_attn_pytorch(v, SHAPES, loc, w),
    "transformers": lambda v, loc, w: compat.multi_scale_deformable_attention(v, SHAPES.tolist(), loc, w),
    "ultralytics": lambda v, loc, w: compat.multi_scale_deformable_attn_pytorch(
        v, SHAPES.tolist(), loc.flatten(3, 4), w.flatten(3)
    ),
    "rfdetr": lambda v, loc, w: compat.ms_deform_attn_core_pytorch(v.permute(0, 2, 3, 1), SHAPES, loc, w.flatten(3)),
    "rfdetr-export": lambda v, loc, w: compat.ms_deform_attn_core_pytorch(
        v.permute(0, 2, 3, 1), None, loc.flatten(3, 4), w.flatten(3), value_spatial_shapes_hw=SHAPES.tolist()
    ),
    "v2": lambda v, loc, w: compat.multi_scale_deformable_attention_v2(
        v, SHAPES, loc.flatten(3, 4), w.flatten(3), [3, 3]
    ),
    **{
        name: lambda v, loc, w, name=name: getattr(compat, name).apply(v, SHAPES, STARTS, loc, w, STEP)
        for name in (
            "MSDeformAttnFunction",
            *(f"MultiScaleDeformableAttnFunction{end}" for end in ("", "_fp32", "_fp16")),
        )
    },
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_functions(call, inputs):
    expected, grad, grads = oracle(*inputs)
    output = call(*inputs)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(torch.autograd.grad(output, inputs, grad), grads)


def test_bevformers_functions_cast_only_the_value_under_autocast(inputs):
    value, locations, weights = (tensor.float() for tensor in inputs)
    with torch.autocast("cpu"):
        wide = CALLS["MultiScaleDeformableAttnFunction_fp32"](value.half(), locations, weights)
        narrow = CALLS["MultiScaleDeformableAttnFunction_fp16"](value, locations, weights)
    torch.testing.assert_close(wide, sample(value.half().float(), SHAPES, locations, weights))
    torch.testing.assert_close(narrow, wide.half())


@pytest.mark.parametrize("name", ["MultiScaleDeformableAttention", "groundingdino._C", "detrex._C", "mmcv._ext"])
def test_installed_entry_points(name, inputs):
    expected, grad, grads = oracle(*inputs)
    arguments = inputs[0], SHAPES, STARTS, *inputs[1:]
    compat.install()
    extension = importlib.import_module(name)
    torch.testing.assert_close(extension.ms_deform_attn_forward(*arguments, im2col_step=STEP), expected)
    buffers = [torch.zeros_like(tensor) for tensor in inputs] if name == "mmcv._ext" else []
    returned, forwards = record_operators(lambda: extension.ms_deform_attn_backward(*arguments, grad, *buffers, STEP))
    torch.testing.assert_close(buffers or returned, grads)
    assert not forwards


def test_bad_input(inputs):
    (value, locations, weights), grad = inputs, oracle(*inputs)[1]
    wrong = value, SHAPES, torch.tensor([0, 6]), locations, weights
    with pytest.raises(ValueError, match="level_start_index must be the running sum"):
        compat.MSDeformAttnFunction.apply(*wrong, STEP)
    with pytest.raises(ValueError, match="level_start_index must be the running sum"):
        compat.ms_deform_attn_backward(*wrong, grad, STEP)
    arguments = value, SHAPES, STARTS, locations, weights
    with pytest.raises(ValueError, match="grad_output must have shape"):
        compat.ms_deform_attn_backward(*arguments, grad[:1], STEP)
    buffers = [torch.zeros_like(tensor) for tensor in (value, locations, locations)]
    with pytest.raises(ValueError, match="grad_attn_weight must have shape"):
        compat.mmcv_ms_deform_attn_backward(*arguments, grad, *buffers)
    assert not any(buffer.any() for buffer in buffers)
    with pytest.raises(ValueError, match="method must be 'default' or 'discrete'"):
        compat.multi_scale_deformable_attention_v2(value, SHAPES, locations, weights, [3, 3], "nearest")
    with pytest.raises(ValueError, match=r"value, with weights of four axes, must have shape \(B, M=2, D, S\)"):
        compat.ms_deform_attn_core_pytorch(value, SHAPES, locations, weights.flatten(3))
    with pytest.raises(ValueError, match="an extension must be one of"):
        compat.install("mmcv._ext", "mmcv")
    assert "mmcv._ext" not in sys.modules


def test_a_built_extension_keeps_its_other_operators(monkeypatch):
    built = ModuleType("mmcv._ext")
    built.nms, built.ms_deform_attn_forward = min, max
    monkeypatch.setitem(sys.modules, "mmcv._ext", built)
    compat.install("mmcv._ext")
    compat.install("mmcv._ext")
    assert (built.nms, built.ms_deform_attn_forward) == (min, compat.ms_deform_attn_forward)
    assert "MultiScaleDeformableAttention" not in sys.modules
    compat.uninstall()
    assert built.ms_deform_attn_forward is max
    assert not hasattr(built, "ms_deform_attn_backward")


def test_packages_without_their_extension(monkeypatch):
    for name in ("mmcv", "groundingdino"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    compat.install()
    from groundingdino import _C
    from mmcv import _ext

    assert _C.ms_deform_attn_forward is compat.ms_deform_attn_forward
    roi_align = _ext.roi_align_forward  # `mmcv.ops` looks every operator up on import.
    with pytest.raises(NotImplementedError, match="roi_align_forward needs a compiled mmcv"):
        roi_align()
    compat.uninstall()
    assert not set(compat.EXTENSIONS) & set(sys.modules)
    assert not hasattr(sys.modules["mmcv"], "_ext")


@pytest.mark.parametrize("source", [None, "raise ImportError('undefined symbol')"], ids=["missing", "broken"])
def test_an_extension_that_its_package_imports(package, source):
    package("detrex", "_C", source)
    compat.install()
    assert "detrex" not in sys.modules
    assert importlib.import_module("detrex").extension.ms_deform_attn_forward is compat.ms_deform_attn_forward


def test_an_extension_that_is_built_and_imported_later(package):
    package("detrex", "_C", "get_cuda_version, ms_deform_attn_forward = min, max")
    compat.install()
    extension = importlib.import_module("detrex").extension
    assert (extension.get_cuda_version, extension.ms_deform_attn_forward) == (min, compat.ms_deform_attn_forward)
    compat.uninstall()
    assert extension.ms_deform_attn_forward is max


def test_an_extension_of_any_package(package, monkeypatch):
    package("some_checkout", "some_ext")
    monkeypatch.setitem(compat.EXTENSIONS, ".some_ext", Extension(".some_ext", {"forward": min}))
    before = list(sys.meta_path)
    compat.install()
    assert importlib.import_module("some_checkout").extension.forward is min
    compat.uninstall()
    assert sys.meta_path == before and "some_checkout.some_ext" not in sys.modules


def test_importing_the_package_loads_and_installs_nothing():
    script = """
import sys, torch
before, hooks = set(sys.modules), dict(vars(torch.nn.Module))
import triton_deform
assert hooks == vars(torch.nn.Module)
assert not any(finder.__module__.startswith("triton_deform") for finder in sys.meta_path)
print(*set(sys.modules) - before)
"""
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "triton_deform.compat" in loaded
    assert not {*compat.EXTENSIONS, "triton", "transformers", "mmcv", "groundingdino", "onnx"} & set(loaded)
