"""BEVFormer's `TemporalSelfAttention` and `SpatialCrossAttention`.

Unlike `triton_deform.nn`, these keep the originals' coupling between the samples of a batch.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from triton_deform.functional import Backend, spatial_cross_attn, temporal_self_attn
from triton_deform.integrations.kinds import Call, Kind, Layer, Trial, noise, project, trials
from triton_deform.integrations.mmcv import PINS, READS, swapped
from triton_deform.problem import SCA, TSA

FRAMES = 2  # The original asserts it.


def _always_one(batch: int) -> bool:
    """A graph that is recorded on one sample may later run on more."""
    return not (torch.jit.is_tracing() or torch.compiler.is_exporting()) and batch == 1


def _temporal(
    layer: Layer,
    query: Tensor,
    reference_points: Tensor,
    spatial_shapes: Tensor,
    value: Tensor | None = None,
    identity: Tensor | None = None,
    query_pos: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    level_start_index: Tensor | None = None,
    *,
    backend: Backend,
) -> Tensor:
    current = swapped(layer, query if query_pos is None else query + query_pos)
    batch = current.shape[0]

    def by_frame(rows: Tensor) -> Tensor:
        return rows.expand(batch * FRAMES, *rows.shape[1:]).view(batch, FRAMES, *rows.shape[1:])

    # Sample b is conditioned on row b of the interleaved queue, which is its own history only for b = 0.
    if value is None:
        bev = swapped(layer, query)
        queue = bev[:, None]
        history = bev if _always_one(batch) else bev[torch.arange(batch, device=bev.device) // FRAMES]
    else:
        value = swapped(layer, value)
        queue, history = by_frame(value), value[:batch]
    padding = None if key_padding_mask is None else by_frame(key_padding_mask)
    axes = layer.num_heads, FRAMES, layer.num_levels, layer.num_points
    queue, offsets, logits = project(layer, torch.cat([history, current], -1), queue, padding, axes)
    sampled = temporal_self_attn(
        queue.expand(-1, FRAMES, -1, -1, -1),
        spatial_shapes,
        by_frame(reference_points),
        offsets,
        logits,
        level_start_index=level_start_index,
        backend=backend,
    )
    return layer.dropout(swapped(layer, layer.output_proj(sampled))) + (query if identity is None else identity)


def _temporal_calls(layer: Layer) -> Iterator[Call]:
    for trial in trials(layer.num_levels, layer.value_proj.in_features):
        trial.queries, rows = trial.pixels, trial.batch * FRAMES
        features = {"query": trial.query(), "key": trial.query()}
        if trial.full or not layer.batch_first:
            features["value"] = trial.spread * noise(rows, trial.pixels, trial.width)
        if trial.full:
            features["identity"] = trial.query()
        if trial.batch > 1:
            features["query_pos"] = trial.query()
        yield {
            **{name: swapped(layer, tensor) for name, tensor in features.items()},
            "key_padding_mask": trial.mask(rows, trial.pixels) if trial.full else None,
            "reference_points": trial.references(rows, trial.queries, trial.levels),
            "spatial_shapes": trial.shapes,
            "level_start_index": trial.starts,
        }


def _spatial(
    layer: Layer,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    spatial_shapes: Tensor,
    reference_points_cam: Tensor,
    bev_mask: Tensor,
    residual: Tensor | None = None,
    query_pos: Tensor | None = None,
    level_start_index: Tensor | None = None,
    *,
    backend: Backend,
) -> Tensor | None:
    if key is None or residual is not None:  # The original fails on both.
        return None
    inner, batch = layer.deformable_attention, query.shape[0]
    value, offsets, logits = project(
        inner,
        query if query_pos is None else query + query_pos,
        (key if value is None else value).permute(2, 0, 1, 3),
        None,
        (inner.num_heads, inner.num_levels, inner.num_points),
    )
    # Every sample sums over the cameras that see sample 0's query, and divides by the number that see its own.
    visible = bev_mask.bool().any(-1).transpose(0, 1)
    sampled = spatial_cross_attn(
        value,
        spatial_shapes,
        reference_points_cam.transpose(0, 1),
        visible[:1].expand(batch, -1, -1),
        offsets,
        logits,
        level_start_index=level_start_index,
        backend=backend,
    )
    if not _always_one(batch):
        counts = visible.sum(1).clamp(min=1)[..., None].to(sampled.dtype)
        sampled = sampled * (counts[:1] / counts)
    return layer.dropout(layer.output_proj(sampled)) + query


def _spatial_calls(layer: Layer) -> Iterator[Call]:
    inner, cameras = layer.deformable_attention, layer.num_cams
    points = inner.num_points
    for batch, anchors, spread in ((1, points, 1), (7, points // 2 if points % 2 == 0 else points, 1), (2, 1, 16)):
        trial = Trial(batch, inner.num_levels, inner.value_proj.in_features, queries=7, spread=spread)
        maps, axes = (cameras, trial.pixels, batch), (cameras, batch, trial.queries, anchors)
        mask = trial.mask(*axes) & trial.mask(*axes[:3], 1)
        mask[:, :, 0], mask[:, 0, 1] = False, True
        call = {
            "query": trial.query(),
            "key": noise(*maps, trial.width),
            "value": None,
            "spatial_shapes": trial.shapes,
            "reference_points_cam": trial.references(*axes),
            "bev_mask": mask,
            "level_start_index": trial.starts,
        }
        if batch > 1:
            call |= {"value": spread * noise(*maps, trial.width), "query_pos": trial.query()}
            call |= {"key_padding_mask": trial.mask(*maps), "reference_points": noise(batch, anchors, trial.queries, 3)}
        yield call
    yield call | {"residual": trial.query()}
    yield call | {"key": None}


KINDS = [
    Kind(TSA, _temporal, _temporal_calls, (*READS, "num_bev_queue"), unused=("key", "flag"), pins=PINS),
    Kind(
        SCA,
        _spatial,
        _spatial_calls,
        (*READS, "num_cams", "max", ">"),
        unused=("key_padding_mask", "reference_points", "flag"),
        pins=PINS,
        absorbs="deformable_attention",
    ),
]
