"""The PyTorch steps that Deformable DETR and BEVFormer run around a plain kernel.

The operators take the fields of `Tensors` and the layers take our modules' arguments and parameters, so both sides of
a comparison see the same inputs. Unlike the originals, nothing here waits for the GPU except `seen_queries`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from triton_deform.comparison.peers import Kernel, Levels, Peer
from triton_deform.geometry import in_image
from triton_deform.nn import MSDeformAttn, SpatialCrossAttention, TemporalSelfAttention


def seen_queries(visible: Tensor) -> list[Tensor]:
    """For each sample and camera of `visible` (B, N, Q), the queries that it sees. This waits for the GPU."""
    return [camera.nonzero()[:, 0] for camera in visible.flatten(0, 1)]


class Formulation:
    def __init__(self, peer: Peer, kernel: Kernel, levels: Levels) -> None:
        self.kernel, self.levels = kernel, levels
        self.takes_logits, self.narrow_weights = peer.takes_logits, peer.narrow_weights

    def plain(self, value: Tensor, offsets: Tensor, logits: Tensor) -> Tensor:
        return self.kernel(value, self.levels, offsets, logits)

    def fused(self, value: Tensor, references: Tensor, offsets: Tensor, logits: Tensor) -> Tensor:
        levels = self.levels
        if levels.count > len(levels.points):
            references = references.index_select(2, levels.rows)
        origins = references[:, :, None, :, None]
        offsets = offsets.reshape(*offsets.shape[:3], levels.count, levels.step, 2)
        if references.shape[-1] == 4:
            return self._attend(value, origins[..., :2] + offsets / levels.box_steps * origins[..., 2:], logits)
        return self._attend(value, origins + offsets / levels.sizes, logits)

    def temporal(self, value: Tensor, references: Tensor, offsets: Tensor, logits: Tensor) -> Tensor:
        """Frames join the batch, and are averaged afterwards."""
        frames_first = (value, references, offsets.movedim(3, 1), logits.movedim(3, 1))
        sampled = self.fused(*(tensor.flatten(0, 1).contiguous() for tensor in frames_first))
        return sampled.unflatten(0, value.shape[:2]).mean(1)

    def spatial(
        self, value: Tensor, references: Tensor, offsets: Tensor, logits: Tensor, visible: Tensor, seen: list[Tensor]
    ) -> Tensor:
        """Cameras join the batch, each with the queries that it sees."""
        offsets, logits = _for_cameras(offsets, seen), _for_cameras(logits, seen)
        return self._cameras(value.flatten(0, 1), references, offsets, logits, visible, seen)

    def aggregation(self, value: Tensor, offsets: Tensor, logits: Tensor) -> Tensor:
        """Cameras join the batch, and each location is copied for every head and level."""
        seen = in_image(offsets)
        weights = logits.where(seen[..., None, None], 0).permute(0, 3, 1, 5, 4, 2).flatten(0, 1)
        locations = offsets.where(seen[..., None], -2).permute(0, 3, 1, 2, 4).flatten(0, 1)[:, :, None, None]
        sampled = self._weigh(value.flatten(0, 1), locations.expand(*weights.shape, 2), weights)
        return sampled.unflatten(0, value.shape[:2]).sum(1)

    def convolution(self, taps: Tensor, scale: float, value: Tensor, offsets: Tensor, logits: Tensor) -> Tensor:
        """`taps` (Q, 1, K, 2) are the pixels that offsets of zero would read."""
        locations = (taps + 0.5 + scale * offsets.to(taps.dtype)) / self.levels.sizes[0]
        return self._weigh(value, locations[:, :, :, None], logits[:, :, :, None])

    def detr_layer(self, layer: MSDeformAttn, query: Tensor, reference_points: Tensor, input_flatten: Tensor) -> Tensor:
        value = layer.project_value(input_flatten, None)
        return layer.output_proj(self.fused(value, reference_points, *layer.project_query(query)))

    def temporal_layer(
        self, layer: TemporalSelfAttention, query: Tensor, query_pos: Tensor, value: Tensor, reference_points: Tensor
    ) -> Tensor:
        queue, references = (tensor.unflatten(0, (len(query), -1)) for tensor in (value, reference_points))
        features = torch.cat([*queue.unbind(1)[:-1], query + query_pos], -1)
        points = layer.project_query(features, frame_axis=True)
        return layer.output_proj(self.temporal(layer.project_value(queue, None), references, *points)) + query

    def spatial_layer(
        self,
        layer: SpatialCrossAttention,
        query: Tensor,
        value: Tensor,
        reference_points_cam: Tensor,
        bev_mask: Tensor,
        seen: list[Tensor],
    ) -> Tensor:
        """Queries are rebatched first, so each camera projects its own copy."""
        inner = layer.deformable_attention
        value = inner.project_value(value.permute(2, 0, 1, 3).flatten(0, 1), None)
        offsets, logits = inner.project_query(_for_cameras(query, seen))
        references, visible = reference_points_cam.transpose(0, 1), bev_mask.any(-1).transpose(0, 1)
        return layer.output_proj(self._cameras(value, references, offsets, logits, visible, seen)) + query

    def _attend(self, value: Tensor, locations: Tensor, logits: Tensor) -> Tensor:
        if not self.takes_logits:
            logits = logits.flatten(3).softmax(-1, dtype=value.dtype if self.narrow_weights else locations.dtype)
        return self.kernel(value, self.levels, locations, logits.reshape(locations.shape[:-1]))

    def _weigh(self, value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        weights = weights.to(value.dtype if self.narrow_weights else locations.dtype)
        return self.kernel(value, self.levels, locations.contiguous(), weights.contiguous())

    def _cameras(
        self, value: Tensor, references: Tensor, offsets: Tensor, logits: Tensor, visible: Tensor, seen: list[Tensor]
    ) -> Tensor:
        """Value, offsets and logits are already rebatched."""
        batch, cameras, queries = visible.shape
        anchors = _rebatch([camera for sample in references for camera in sample], seen)
        steps = (offsets / self.levels.sizes).unflatten(4, (-1, anchors.shape[2]))
        sampled = self._attend(value, (anchors[:, :, None, None, None] + steps).flatten(4, 5), logits)
        totals = [sampled.new_zeros(queries, sampled.shape[-1]) for _ in range(batch)]
        for row, (camera, chosen) in enumerate(zip(sampled.unbind(), seen, strict=True)):
            totals[row // cameras].index_add_(0, chosen, camera[: len(chosen)])
        total = totals[0][None] if batch == 1 else torch.stack(totals)
        return total / visible.sum(1).clamp(min=1)[..., None]


def _rebatch(rows: Sequence[Tensor], seen: list[Tensor]) -> Tensor:
    return pad_sequence([row.index_select(0, chosen) for row, chosen in zip(rows, seen, strict=True)], batch_first=True)


def _for_cameras(shared: Tensor, seen: list[Tensor]) -> Tensor:
    """(B, Q, ...) to (B·N, the most queries that a camera sees, ...)."""
    return _rebatch([sample for sample in shared.unbind() for _ in range(len(seen) // len(shared))], seen)
