"""The deformable attention layers of Hugging Face transformers.

They return their softmaxed weights, so that softmax is still computed beside the fused operator.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from triton_deform.compat.functions import sampling_of
from triton_deform.functional import Backend
from triton_deform.integrations.kinds import (
    Call,
    Kind,
    Layer,
    Trial,
    attend,
    attend_boxes,
    is_one_box,
    like_grid_sample,
    split_heads,
    trials,
)
from triton_deform.problem import FUSED, Shapes


def _standard(
    layer: Layer,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    reference_points: Tensor,
    attention_mask: Tensor | None = None,
    position_embeddings: Tensor | None = None,
    spatial_shapes: Tensor | None = None,
    spatial_shapes_list: Shapes | None = None,
    level_start_index: Tensor | None = None,
    *,
    masks_padding: bool,
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    query = hidden_states if position_embeddings is None else hidden_states + position_embeddings
    padding = attention_mask if masks_padding or attention_mask is None else ~attention_mask
    shapes = spatial_shapes if spatial_shapes_list is None else spatial_shapes_list
    if shapes is None:
        raise TypeError("spatial_shapes_list or spatial_shapes must be given, got neither")
    axes = layer.n_heads, layer.n_levels, layer.n_points
    output, logits = attend(
        layer, query, encoder_hidden_states, padding, reference_points, shapes, level_start_index, axes, backend
    )
    return output, logits.flatten(3).softmax(-1).view_as(logits)


def _rt_detr_v2(
    layer: Layer,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    reference_points: Tensor,
    spatial_shapes_list: Shapes,
    attention_mask: Tensor | None = None,
    position_embeddings: Tensor | None = None,
    level_start_index: Tensor | None = None,
    *,
    backend: Backend,
) -> tuple[Tensor, Tensor] | None:
    if not is_one_box(reference_points):
        return None
    query = hidden_states if position_embeddings is None else hidden_states + position_embeddings
    padding = None if attention_mask is None else ~attention_mask
    value = split_heads(layer.value_proj(encoder_hidden_states), padding, layer.n_heads)
    inputs = query, value, reference_points, spatial_shapes_list
    settings = layer.n_points_list, layer.n_points_scale, backend, sampling_of(layer.method)
    sampled, logits = attend_boxes(layer, *inputs, *settings, level_start_index)
    return layer.output_proj(sampled), logits.softmax(-1)


def _d_fine(
    layer: Layer,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    reference_points: Tensor,
    spatial_shapes_list: Shapes,
    attention_mask: Tensor | None = None,
    *,
    backend: Backend,
) -> tuple[Tensor, Tensor] | None:
    if not is_one_box(reference_points):
        return None
    value = split_heads(encoder_hidden_states, None, layer.n_heads)
    if attention_mask is not None:  # It masks after splitting, so its mask has a head axis.
        value = value.masked_fill(~attention_mask[..., None], 0)
    inputs = hidden_states, value, reference_points, spatial_shapes_list
    sampling = sampling_of(layer.decoder_method)
    sampled, logits = attend_boxes(layer, *inputs, layer.num_points_list, layer.num_points_scale, backend, sampling)
    weights = logits.softmax(-1)
    if sampling == "discrete":
        return sampled.to(torch.promote_types(sampled.dtype, weights.dtype)), weights
    return like_grid_sample(sampled, logits), weights


def _call(trial: Trial, references: Tensor) -> Call:
    call = {
        "hidden_states": trial.query(),
        "encoder_hidden_states": trial.value(),
        "reference_points": references,
        "spatial_shapes": trial.shapes,
        "spatial_shapes_list": trial.sizes,
        "level_start_index": trial.starts,
    }
    if trial.full:
        call |= {"attention_mask": trial.mask(), "encoder_attention_mask": trial.mask()}
        call |= {"position_embeddings": trial.query(), "output_attentions": True}
    return call


def _standard_calls(layer: Layer) -> Iterator[Call]:
    for trial in trials(layer.n_levels, layer.d_model):
        yield _call(trial, trial.references())


def _rt_detr_v2_calls(layer: Layer) -> Iterator[Call]:
    for trial in trials(layer.n_levels, layer.d_model):
        for references in trial.points_and_box():
            yield _call(trial, references)


def _d_fine_calls(layer: Layer) -> Iterator[Call]:
    for call in _rt_detr_v2_calls(layer):
        if "attention_mask" in call:
            call["attention_mask"] = call["attention_mask"][..., None]
        yield call


UNUSED = ("encoder_attention_mask", "output_attentions")
BOX_UNUSED = (*UNUSED, "spatial_shapes")
READS = (
    *("position_embeddings", "torch_compilable_check", "is_torchdynamo_compiling"),
    *("offset_scale", "n_points_list", "n_points_scale", "num_points_list", "num_points_scale"),
)
PINS = ("method", "decoder_method", "ms_deformable_attn_core")
KINDS = [
    Kind(FUSED, partial(_standard, masks_padding=False), _standard_calls, READS, UNUSED, PINS, absorbs="attn"),
    Kind(FUSED, partial(_standard, masks_padding=True), _standard_calls, READS, UNUSED, PINS, absorbs="attn"),
    Kind(FUSED, _rt_detr_v2, _rt_detr_v2_calls, READS, BOX_UNUSED, PINS),
    Kind(FUSED, _d_fine, _d_fine_calls, READS, BOX_UNUSED, PINS),
]
