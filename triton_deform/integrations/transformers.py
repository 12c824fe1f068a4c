"""The deformable attention layers of Hugging Face transformers.

They return their softmaxed weights, so that softmax is still computed beside the fused operator.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from triton_deform.compat import sampling_of
from triton_deform.functional import fused_ms_deform_attn, ms_deform_attn
from triton_deform.integrations.kinds import Call, Kind, Layer, Trial, attend, noise, split_heads, trials
from triton_deform.problem import FUSED, PLAIN, Shapes

UNUSED = ("encoder_attention_mask", "output_attentions")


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
) -> tuple[Tensor, Tensor]:
    query = hidden_states if position_embeddings is None else hidden_states + position_embeddings
    padding = attention_mask if masks_padding or attention_mask is None else ~attention_mask
    shapes = spatial_shapes if spatial_shapes_list is None else spatial_shapes_list
    if shapes is None:
        raise TypeError("spatial_shapes_list or spatial_shapes must be given, got neither")
    axes = layer.n_heads, layer.n_levels, layer.n_points
    output, logits = attend(
        layer, query, encoder_hidden_states, padding, reference_points, shapes, level_start_index, axes
    )
    return output, logits.flatten(3).softmax(-1).view_as(logits)


def _sample_boxes(
    layer: Layer,
    query: Tensor,
    value: Tensor,
    boxes: Tensor,
    shapes: Shapes,
    starts: Tensor | None,
    points: Sequence[int],
    scale: Tensor,
    method: str,
    fused: bool,
) -> tuple[Tensor, Tensor]:
    """What RT-DETRv2 and D-FINE share.

    `scale` starts as 1/P for each point, but checkpoints hold it, so it cannot be assumed. The fused operator
    divides by each level's P, which `offset_scale` undoes only where all levels have the same.
    """
    if boxes.shape[-1] != 4:
        raise ValueError(f"reference_points must be boxes (B, Q, 1, 4), got {tuple(boxes.shape)}")
    shape, sampling = (*query.shape[:2], layer.n_heads, sum(points)), sampling_of(method)
    offsets = layer.sampling_offsets(query).view(*shape, 2) * scale.to(query.dtype)[:, None]
    logits = layer.attention_weights(query).view(shape)
    weights = logits.softmax(-1)
    if sampling == "discrete":  # The host leaves these gradients None, which an optimiser tells from zero.
        offsets, boxes = offsets.detach(), boxes.detach()
    options: Call = {"points_per_level": points, "sampling": sampling, "level_start_index": starts}
    if fused:
        offset_scale = layer.offset_scale * points[0]
        return fused_ms_deform_attn(
            value, shapes, boxes, offsets, logits, offset_scale=offset_scale, **options
        ), weights
    locations = torch.addcmul(boxes[:, :, None, :, :2], offsets, boxes[:, :, None, :, 2:], value=layer.offset_scale)
    return ms_deform_attn(value, shapes, locations, weights, **options), weights


def _rt_detr_v2(
    layer: Layer,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    reference_points: Tensor,
    spatial_shapes_list: Shapes,
    attention_mask: Tensor | None = None,
    position_embeddings: Tensor | None = None,
    level_start_index: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    query = hidden_states if position_embeddings is None else hidden_states + position_embeddings
    padding = None if attention_mask is None else ~attention_mask
    value = split_heads(layer.value_proj(encoder_hidden_states), padding, layer.n_heads)
    inputs = query, value, reference_points, spatial_shapes_list
    settings = layer.n_points_list, layer.n_points_scale, layer.method
    sampled, weights = _sample_boxes(layer, *inputs, level_start_index, *settings, fused=True)
    return layer.output_proj(sampled), weights


def _d_fine(
    layer: Layer,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    reference_points: Tensor,
    spatial_shapes_list: Shapes,
    attention_mask: Tensor | None = None,
    *,
    fused: bool,
) -> tuple[Tensor, Tensor]:
    value = split_heads(encoder_hidden_states, None, layer.n_heads)
    if attention_mask is not None:  # It masks after splitting, so its mask has a head axis.
        value = value.masked_fill(~attention_mask[..., None], 0)
    inputs = hidden_states, value, reference_points, spatial_shapes_list
    settings = layer.num_points_list, layer.num_points_scale, layer.decoder_method
    sampled, weights = _sample_boxes(layer, *inputs, None, *settings, fused=fused)
    # No projection follows, so the dtype shows: autocast runs the host's `grid_sample` in fp32.
    widened = layer.decoder_method == "default" and torch.is_autocast_enabled(value.device.type)
    return sampled.to(torch.promote_types(sampled.dtype, torch.float32 if widened else weights.dtype)), weights


def _sampler(
    layer: Layer,
    value: Tensor,
    value_spatial_shapes_list: Shapes,
    level_start_index: Tensor | None,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """The `MultiScaleDeformableAttention` inside a layer that cannot be switched as a whole."""
    return ms_deform_attn(
        value, value_spatial_shapes_list, sampling_locations, attention_weights, level_start_index=level_start_index
    )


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
        trial.coordinates = 4
        yield _call(trial, trial.references(trial.batch, trial.queries, 1))


def _d_fine_calls(layer: Layer) -> Iterator[Call]:
    for call in _rt_detr_v2_calls(layer):
        if "attention_mask" in call:
            call["attention_mask"] = call["attention_mask"][..., None]
        yield call


def _sampler_calls(layer: Layer) -> Iterator[Call]:
    for trial in trials(levels=3, width=6):
        trial.coordinates, axes = 2, (trial.batch, trial.queries, 2, trial.levels, 4)
        yield {
            "value": trial.value().unflatten(-1, (2, 3)),
            "value_spatial_shapes": trial.shapes,
            "value_spatial_shapes_list": trial.sizes,
            "level_start_index": trial.starts,
            "sampling_locations": trial.references(*axes),
            "attention_weights": noise(*axes),
            "im2col_step": 64,
        }


_BOX_UNUSED = (*UNUSED, "spatial_shapes")
KINDS = [
    Kind("transformers", FUSED, partial(_standard, masks_padding=False), _standard_calls, UNUSED, absorbs="attn"),
    Kind("transformers.mask2former", FUSED, partial(_standard, masks_padding=True), _standard_calls, UNUSED, "attn"),
    Kind("transformers.rt_detr_v2", FUSED, _rt_detr_v2, _rt_detr_v2_calls, _BOX_UNUSED),
    Kind("transformers.d_fine", FUSED, partial(_d_fine, fused=True), _d_fine_calls, _BOX_UNUSED),
    Kind("transformers.d_fine.uneven", PLAIN, partial(_d_fine, fused=False), _d_fine_calls, _BOX_UNUSED),
    Kind("transformers.sampler", PLAIN, _sampler, _sampler_calls, ("value_spatial_shapes", "im2col_step")),
]
