"""Bad input gets an error that names the argument, what came and what was expected."""

import re

import numpy as np
import pytest
import torch

import triton_deform
from tests.helpers import variant
from triton_deform import workloads

NAMES = {
    "plain": "value spatial_shapes sampling_locations attention_weights",
    "points": "value spatial_shapes reference_points sampling_offsets attention_logits",
    "tsa": "value spatial_shapes reference_points sampling_offsets attention_logits",
    "sca": "value spatial_shapes reference_points visible sampling_offsets attention_logits",
    "aggregation": "value spatial_shapes sampling_locations attention_weights",
    "dcn": "x offsets weights",
}


def call(name, **changes):
    problem, tensors = variant(name, device="cpu")
    arguments = dict(zip(NAMES[name].split(), workloads.arguments(problem, tensors)[0], strict=name != "dcn"))
    if name == "dcn":
        arguments["kernel_size"] = 2
    for argument, change in changes.items():
        arguments[argument] = change(arguments[argument]) if callable(change) else change
    return getattr(triton_deform, problem.operator)(**arguments)


@pytest.mark.parametrize(
    ("name", "argument"), [(name, a) for name, names in NAMES.items() for a in names.split() if a != "spatial_shapes"]
)
def test_every_tensor_is_checked_even_after_a_good_call(name, argument):
    call(name)
    for change, error, what in [
        (lambda t: t[None], ValueError, r"must have shape \(B.*got \(1, "),
        (lambda t: t.long(), TypeError, "must have dtype .* got torch.int64"),
        (lambda t: t.numpy(), TypeError, "must be a tensor, got ndarray"),
        (None, TypeError, "must be a tensor, got NoneType"),
        (lambda t: t.to_sparse(), TypeError, "must be a dense tensor"),
    ]:
        with pytest.raises(error, match=f"^{argument} {what}"):
            call(name, **{argument: change})
    if argument not in ("value", "x"):
        with pytest.raises(ValueError, match=f"^{argument} must be on cpu .* got meta"):
            call(name, **{argument: lambda t: t.to("meta")})
        with pytest.raises(ValueError, match=f"^{argument} must have shape"):
            call(name, **{argument: lambda t: torch.cat([t, t])})


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"spatial_shapes": [(3, 9), (2, 2)]}, ValueError, "add up to the S = 29 pixels of value, got 31"),
        ({"spatial_shapes": torch.tensor([(3, 9), (2, 2)])}, ValueError, "add up to the S = 29"),
        ({"spatial_shapes": [(-3, -9), (2, 1)]}, ValueError, "spatial_shapes must hold sides from 1"),
        ({"spatial_shapes": [(29, 1)]}, ValueError, "L=1"),
        ({"spatial_shapes": []}, ValueError, "at least one (H, W)"),
        ({"spatial_shapes": [3, 9]}, TypeError, "spatial_shapes must be (H, W) pairs"),
        ({"spatial_shapes": [(3.0, 9), (2, 1)]}, TypeError, "spatial_shapes must be (H, W) pairs"),
        ({"spatial_shapes": None}, TypeError, "spatial_shapes must be (H, W) pairs"),
        ({"spatial_shapes": torch.ones(2, 2)}, TypeError, "spatial_shapes must have dtype"),
        ({"spatial_shapes": torch.tensor([3, 9])}, ValueError, "spatial_shapes must have shape (L, 2)"),
        ({"level_start_index": [0, 26]}, ValueError, "running sum of H·W, [0, 27], got [0, 26]"),
        ({"level_start_index": torch.tensor([0])}, ValueError, "level_start_index must have shape (L=2)"),
        ({"points_per_level": [4]}, ValueError, "points_per_level must hold 2 positive counts"),
        ({"points_per_level": [2, 2]}, ValueError, "ΣP=4"),
        ({"points_per_level": 4}, TypeError, "points_per_level must be a list of integers"),
        ({"query_grid": (5, 5)}, ValueError, "query_grid must be (H, W) with H·W = Q = 29"),
        ({"sampling": "nearest"}, ValueError, "sampling must be 'bilinear' or 'discrete', got 'nearest'"),
        ({"backend": "cuda"}, ValueError, "backend must be 'auto', 'triton' or 'torch', got 'cuda'"),
        ({"offset_scale": "half"}, TypeError, "offset_scale must be a number"),
        ({"reference_points": lambda t: t[..., :1]}, ValueError, "L=2 or 1, 2 or 4)"),
    ],
)
def test_other_arguments(changes, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call("points", **changes)


@pytest.mark.parametrize(
    "shapes",
    [np.array([[3, 9], [2, 1]]), [torch.Size([3, 9]), [2, 1]], torch.tensor([[3, 2], [9, 1]], dtype=torch.int32).T],
)
def test_shapes_in_other_forms(shapes):
    assert torch.equal(call("points", spatial_shapes=shapes, level_start_index=[0, 27]), call("points"))


def test_limits_are_refused_at_once():
    def huge(*shape):
        return torch.zeros(()).expand(shape)

    with pytest.raises(ValueError, match="at most 1073741824 pixels"):
        triton_deform.ms_deform_attn(
            huge(1, 2**32, 1, 1), [(2**16, 2**16)], huge(1, 1, 1, 1, 1, 2), huge(1, 1, 1, 1, 1)
        )
    with pytest.raises(ValueError, match="split the batch"):
        triton_deform.ms_deform_attn(huge(1, 1, 1, 1), [(1, 1)], huge(1, 2**31, 1, 1, 1, 2), huge(1, 2**31, 1, 1, 1))
    with pytest.raises(ValueError, match="at most 63 cameras"):
        points = huge(1, 1, 1, 1, 1, 2), huge(1, 1, 1, 1, 1)
        triton_deform.spatial_cross_attn(
            huge(1, 64, 1, 1, 1), [(1, 1)], huge(1, 64, 1, 1, 2), huge(1, 64, 1) > 0, *points
        )


def test_meta_tensors_are_checked_against_a_list_of_shapes():
    points = torch.empty(1, 1, 1, 1, 1, 2, device="meta")
    with pytest.raises(ValueError, match="add up to the S = 7"):
        triton_deform.ms_deform_attn(torch.empty(1, 7, 1, 1, device="meta"), [(2, 3)], points, points[..., 0])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kernel_size": 2.0}, TypeError, "kernel_size must be an integer or an (h, w) pair of integers, got 2.0"),
        ({"stride": (1, 1, 1)}, TypeError, "stride must be an integer or an (h, w) pair"),
        ({"stride": 0}, ValueError, "stride must be from 1 to"),
        ({"padding": (0, -1)}, ValueError, "padding must be from 0 to"),
        ({"dilation": 9}, ValueError, "x must be at least as large as the window"),
        ({"padding": 0}, ValueError, "offsets must have shape (B=2, Ho=1, Wo=2, M=2, K=4, 2), got (2, 3, 4, 2, 4, 2)"),
        ({"offsets": lambda t: t.transpose(1, 2)}, ValueError, "offsets must have shape (B=2, Ho=3, Wo=4"),
        ({"remove_center": True}, ValueError, "remove_center needs an odd kernel_size"),
        ({"offset_scale": "1"}, TypeError, "offset_scale must be a number"),
    ],
)
def test_bad_windows(changes, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call("dcn", **changes)
