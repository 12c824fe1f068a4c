"""The convolutions of `DCNv3` and `DCNv4`."""

import importlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.compat.calls import differentiate, memory, observed, random
from triton_deform import compat, dcn
from triton_deform.kernels.signature import must_copy

GROUPS, CHANNELS, STEP = 2, 3, 5
# The extension's settings, what `dcn` calls them, and the (Ho, Wo, K) that they give a 3×4 map. No two are equal.
UNEVEN = (3, 2, 2, 1, 1, 0, 1, 3, GROUPS, CHANNELS, 1.5), ((3, 2), (2, 1), (1, 0), (1, 3), 1.5), (2, 1, 6)
USUAL = (3, 3, 2, 2, 1, 1, 1, 1, GROUPS, CHANNELS, 1.0), (3, 2), (2, 2, 8)
CASES = pytest.mark.parametrize(("case", "remove_center"), [(UNEVEN, 0), (USUAL, 1)], ids=["uneven", "no centre"])


def make(case):
    lines, columns, taps = case[2]
    points = (2, lines, columns, GROUPS, taps)
    return random(2, 3, 4, GROUPS * CHANNELS), 2 * random(*points, 2) - 1, random(*points)


def convolve(case, remove_center, x, offsets, weights):
    x = x.unflatten(3, (GROUPS, CHANNELS))
    return dcn(x, offsets, weights, *case[1], remove_center=bool(remove_center), backend="torch")


def packed(offsets, weights):
    row = torch.cat([offsets.flatten(4), weights], 4).flatten(3)
    return F.pad(row, (0, -row.shape[3] % 8))


@CASES
def test_dcnv3(case, remove_center, backend):
    inputs, extension = make(case), importlib.import_module("DCNv3")
    expected, grad, grads = differentiate(partial(convolve, case, remove_center), *inputs)
    arguments = *(tensor.flatten(3) for tensor in inputs), *case[0]
    last = (STEP, 1) if remove_center else (STEP,)  # Release 1.0 has no `remove_center`.
    torch.testing.assert_close(extension.dcnv3_forward(*arguments, *last), expected)
    actual, [only] = observed(lambda: extension.dcnv3_backward(*arguments, grad, *last))
    torch.testing.assert_close(actual, [each.flatten(3) for each in grads])
    assert memory(only.tensors.value, only.tensors.offsets, only.tensors.logits) == memory(*inputs)


@pytest.mark.parametrize(("case", "remove_center", "softmax"), [(UNEVEN, 0, False), (USUAL, 1, True)])
def test_dcnv4(case, remove_center, softmax, backend):
    (x, offsets, weights), extension = make(case), importlib.import_module("DCNv4.ext")

    def oracle(x, offsets, weights):
        return convolve(case, remove_center, x, offsets, weights.softmax(-1) if softmax else weights)

    expected, grad, (grad_x, *grad_points) = differentiate(oracle, x, offsets, weights)
    arguments, last = (x, packed(offsets, weights), *case[0], STEP), (remove_center, 8, 256, softmax)
    torch.testing.assert_close(extension.dcnv4_forward(*arguments, *last), expected)
    torch.testing.assert_close(extension.dcnv4_backward(*arguments, grad, *last), [grad_x, packed(*grad_points)])


@CASES
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_dcnv4s_function(case, remove_center, compiled):
    x, offsets, weights = make(case)
    expected, grad, (grad_x, *grad_points) = differentiate(partial(convolve, case, remove_center), x, offsets, weights)

    def function(x, row):
        return compat.DCNv4Function.apply(x, row, *case[0], STEP, remove_center)

    function = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=False) if compiled else function
    actual = differentiate(function, x, packed(offsets, weights))
    torch.testing.assert_close(actual, (expected, grad, [grad_x, packed(*grad_points)]))


def test_dcnv4s_packed_tensor_is_read_in_place():
    x, offsets, weights = make(UNEVEN)
    row = packed(offsets, weights).requires_grad_()
    _, [only] = observed(lambda: compat.DCNv4Function.apply(x, row, *UNEVEN[0], STEP, 0))
    assert memory(only.tensors.offsets, only.tensors.logits) == memory(row)
    assert not any(must_copy(only.problem, only.tensors))


def test_bad_input():
    compat.install()
    v3, v4 = importlib.import_module("DCNv3"), importlib.import_module("DCNv4")
    x, offset, mask = (tensor.flatten(3) for tensor in make(UNEVEN))
    settings = UNEVEN[0]
    with pytest.raises(ValueError, match=r"input must have shape \(B, H, W, group·group_channels=6\)"):
        v3.dcnv3_forward(x[..., :4], offset, mask, *settings, STEP)
    with pytest.raises(ValueError, match=r"mask must have shape \(B, Ho, Wo, group·K=12\)"):
        v3.dcnv3_forward(x, offset, offset, *settings, STEP)
    with pytest.raises(ValueError, match=r"grad_output must have shape \(B, Ho=2, Wo=1, M·D\)"):
        v3.dcnv3_backward(x, offset, mask, *settings, x, STEP)
    with pytest.raises(TypeError, match=r"must be kernel_h, .*, im2col_step, remove_center, got 11 of them"):
        v3.dcnv3_forward(x, offset, mask, *settings)
    with pytest.raises(ValueError, match="offset_mask must hold at least group·K·3 = 36 numbers"):
        v4.DCNv4Function.apply(x, offset, *settings, STEP, 0)
    with pytest.raises(ValueError, match=r"shape must be \(H, W\) with H·W = 12, the pixels of input, got None"):
        v4.DCNv4(6, group=2)(torch.rand(1, 12, 6))


def test_dcnv4s_layer():
    options = {"dw_kernel_size": 3, "center_feature_scale": True, "remove_center": True, "output_bias": False}
    layer = compat.DCNv4(6, group=2, offset_scale=2.0, act_layer="GELU", **options).double()
    assert {name: tuple(tensor.shape) for name, tensor in layer.state_dict().items()} == {
        "center_feature_scale_proj_weight": (2, 6),
        "center_feature_scale_proj_bias": (2,),
        "offset_mask_dw.weight": (6, 1, 3, 3),
        "offset_mask_dw.bias": (6,),
        "offset_mask.weight": (48, 6),
        "offset_mask.bias": (48,),
        "value_proj.weight": (6, 6),
        "value_proj.bias": (6,),
        "output_proj.weight": (6, 6),
    }
    assert not any(parameter.any() for parameter in layer.offset_mask.parameters())
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)

    image = torch.rand(2, 3, 4, 6).double()
    value = layer.value_proj(image)
    row = layer.offset_mask(layer.offset_mask_dw(image.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)).view(2, 3, 4, 2, 24)
    points = row[..., :16].unflatten(4, (8, 2)), row[..., 16:]
    sampled = dcn(value.view(2, 3, 4, 2, 3), *points, offset_scale=2.0, remove_center=True)
    gate = (sampled @ layer.center_feature_scale_proj_weight.T + layer.center_feature_scale_proj_bias).sigmoid()
    expected = layer.output_proj(sampled.lerp(value, gate.repeat_interleave(3, 3)))
    torch.testing.assert_close(layer(image.flatten(1, 2), (3, 4)), expected.flatten(1, 2))


def test_dcnv4s_layer_without_projections_on_a_square_map_under_autocast():
    layer, x = compat.DCNv4(6, group=2, without_pointwise=True), torch.rand(1, 9, 6)
    with torch.no_grad():
        layer.offset_mask.bias[[22, 49]] = 1  # the weight of each group's middle tap
    with torch.autocast("cpu"):
        torch.testing.assert_close(layer(x), x)
