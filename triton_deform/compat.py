"""The call signatures of the CUDA extensions and of their PyTorch fallbacks. `im2col_step` is accepted and ignored."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

from triton_deform.checks import describe, expect
from triton_deform.functional import LevelStarts, Sampling, SpatialShapes, ms_deform_attn
from triton_deform.ops.library import backward_op
from triton_deform.problem import PLAIN, Options, Tensors

EXTENSIONS = ("MultiScaleDeformableAttention", "mmcv._ext", "groundingdino._C")

_OPTIONS = Options(PLAIN, (), (), "bilinear", 0.5, (), "auto")
_installed = ExitStack()


def ms_deform_attn_core_pytorch(
    value: Tensor, value_spatial_shapes: SpatialShapes, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    """Deformable-DETR's name for `ms_deform_attn`."""
    return ms_deform_attn(value, value_spatial_shapes, sampling_locations, attention_weights)


multi_scale_deformable_attn_pytorch = multi_scale_deformable_attention = ms_deform_attn_core_pytorch


def multi_scale_deformable_attention_v2(
    value: Tensor,
    value_spatial_shapes: SpatialShapes,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: Sequence[int],
    method: str = "default",
) -> Tensor:
    """RT-DETRv2's and D-FINE's sampler, whose L and P axes are one axis of ΣP."""
    return ms_deform_attn(
        value,
        value_spatial_shapes,
        sampling_locations,
        attention_weights,
        points_per_level=num_points_list,
        sampling=sampling_of(method),
    )


def sampling_of(method: str) -> Sampling:
    """The `sampling` option that RT-DETRv2's `method` stands for."""
    if method not in ("default", "discrete"):
        raise ValueError(f"method must be 'default' or 'discrete', got {method!r}")
    return "discrete" if method == "discrete" else "bilinear"


def ms_deform_attn_forward(
    value: Tensor,
    value_spatial_shapes: SpatialShapes,
    value_level_start_index: LevelStarts,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int = 64,
) -> Tensor:
    """The forward entry point of all three extensions."""
    return ms_deform_attn(
        value, value_spatial_shapes, sampling_locations, attention_weights, level_start_index=value_level_start_index
    )


@torch.no_grad()
def ms_deform_attn_backward(
    value: Tensor,
    value_spatial_shapes: SpatialShapes,
    value_level_start_index: LevelStarts,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    im2col_step: int = 64,
) -> list[Tensor]:
    """The gradients of the value, the locations and the weights. It does not repeat the forward pass."""
    shapes, starts = (
        table if table is None or isinstance(table, Tensor) else torch.tensor(table, device="cpu")
        for table in (value_spatial_shapes, value_level_start_index)
    )
    tensors = Tensors(value, None, sampling_locations, attention_weights, None, shapes, starts)
    axes = list(zip(("B", "Q", "M·D"), describe(tensors, _OPTIONS).output_shape, strict=True))
    expect("grad_output", grad_output, axes, (value.dtype,), value.device)
    grad_value, _, *grad_points = backward_op(grad_output, [True, False, True, True], *tensors, *_OPTIONS)
    return [grad_value, *grad_points]


@torch.no_grad()
def mmcv_ms_deform_attn_backward(
    value: Tensor,
    value_spatial_shapes: SpatialShapes,
    value_level_start_index: LevelStarts,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    grad_value: Tensor,
    grad_sampling_loc: Tensor,
    grad_attn_weight: Tensor,
    im2col_step: int = 64,
) -> None:
    """`mmcv._ext.ms_deform_attn_backward`, which fills the caller's buffers: all three, or none if one is wrong."""
    grads = ms_deform_attn_backward(
        value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights, grad_output
    )
    buffers = {"grad_value": grad_value, "grad_sampling_loc": grad_sampling_loc, "grad_attn_weight": grad_attn_weight}
    for (name, buffer), grad in zip(buffers.items(), grads, strict=True):
        expect(name, buffer, [("", size) for size in grad.shape], device=grad.device)
    torch._foreach_copy_(list(buffers.values()), grads)


class MSDeformAttnFunction:
    """Stands in for the extension's Function. `apply` calls the operator, so it also compiles and exports."""

    autocast_dtype: torch.dtype | None = None

    @classmethod
    def apply(
        cls,
        value: Tensor,
        value_spatial_shapes: SpatialShapes,
        value_level_start_index: LevelStarts,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int = 64,
    ) -> Tensor:
        castable = isinstance(value, Tensor) and value.dtype in (torch.float32, torch.float16, torch.bfloat16)
        if cls.autocast_dtype is not None and castable and torch.is_autocast_enabled(value.device.type):
            value = value.to(cls.autocast_dtype)
        return ms_deform_attn_forward(
            value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights
        )


MultiScaleDeformableAttnFunction = MSDeformAttnFunction


class MultiScaleDeformableAttnFunction_fp32(MSDeformAttnFunction):
    """BEVFormer's variant: under autocast the value, and so the result, is fp32."""

    autocast_dtype = torch.float32


class MultiScaleDeformableAttnFunction_fp16(MSDeformAttnFunction):
    """BEVFormer's variant: under autocast the value, and so the result, is fp16. Locations are not rounded."""

    autocast_dtype = torch.float16


def install(*extensions: str) -> None:
    """Make the deformable attention of these extensions (by default, all of `EXTENSIONS`) run on triton_deform.

    Call it before importing the model's code. An extension that is built keeps its other operators.
    """
    for name in extensions:
        if name not in EXTENSIONS:
            raise ValueError(f"an extension must be one of {', '.join(EXTENSIONS)}, got {name!r}")
    for name in extensions or EXTENSIONS:
        try:
            module = importlib.import_module(name)
        except ImportError:  # not built, or built for another torch
            module = _register(name)
        backward = mmcv_ms_deform_attn_backward if name == "mmcv._ext" else ms_deform_attn_backward
        assign(
            _installed, vars(module), ms_deform_attn_forward=ms_deform_attn_forward, ms_deform_attn_backward=backward
        )


def uninstall() -> None:
    """Undo every `install`."""
    _installed.close()


def assign(undo: ExitStack, namespace: dict[str, Any], /, **entries: Any) -> None:
    """Set entries of a namespace until `undo` closes."""
    for key, entry in entries.items():
        if key in namespace:
            undo.callback(namespace.__setitem__, key, namespace[key])
        else:
            undo.callback(namespace.pop, key, None)
        namespace[key] = entry


def _register(name: str) -> ModuleType:
    module = importlib.util.module_from_spec(ModuleSpec(name, loader=None))
    if name == "mmcv._ext":
        # Importing `mmcv.ops` asserts that every one of its operators exists.
        vars(module)["__getattr__"] = _missing_operator
    assign(_installed, sys.modules, **{name: module})
    package, _, child = name.rpartition(".")
    if sys.modules.get(package) is not None:
        assign(_installed, vars(sys.modules[package]), **{child: module})
    return module


def _missing_operator(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)
    return functools.partial(_refuse, name)


def _refuse(name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        f"mmcv._ext.{name} needs a compiled mmcv: triton_deform.compat provides only deformable attention."
    )
