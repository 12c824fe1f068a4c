"""Boxes and ground truth. A box is (centre x, centre y, width, height), from 0 to 1 across the unpadded image."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from triton_deform.checks import expect


class Target(NamedTuple):
    """The objects of one image. There may be none."""

    labels: Tensor  # (N,), int64
    boxes: Tensor  # (N, 4)


class Objects(NamedTuple):
    """The targets of a batch, padded to the longest."""

    labels: Tensor  # (B, N)
    boxes: Tensor  # (B, N, 4)
    real: Tensor  # (B, N), false for padding


def stack_targets(targets: Sequence[Target], batch: int, classes: int, device: torch.device) -> Objects:
    """Check the targets and move them to `device`."""
    if len(targets) != batch:
        raise ValueError(f"targets must hold one Target for each of the {batch} images, got {len(targets)}")
    for image, target in enumerate(targets):
        if not isinstance(target, Target):
            raise TypeError(f"targets[{image}] must be a Target(labels, boxes), got {type(target).__name__}")
        expect(f"targets[{image}].labels", target.labels, [("N",)], (torch.int64,))
        expect(f"targets[{image}].boxes", target.boxes, [("N", len(target.labels)), ("", 4)])
    labels = pad_sequence([target.labels for target in targets], batch_first=True)
    boxes = pad_sequence([target.boxes for target in targets], batch_first=True, padding_value=0.5)
    real = pad_sequence([torch.ones_like(target.labels, dtype=torch.bool) for target in targets], batch_first=True)
    box_rule = "(centre x, centre y, width, height), each from 0 to 1 and with a size above 0"
    for name, values, good, rule in (
        ("labels", labels, (labels >= 0) & (labels < classes), f"from 0 to {classes - 1}"),
        ("boxes", boxes, ((boxes >= 0) & (boxes <= 1)).all(-1) & (boxes[..., 2:] > 0).all(-1), box_rule),
    ):
        if not good.all():
            image, index = (~good).nonzero()[0].tolist()
            raise ValueError(f"targets[{image}].{name}[{index}] must be {rule}, got {values[image, index].tolist()}")
    return Objects(labels.to(device), boxes.to(device), real.to(device))


def corners(boxes: Tensor) -> Tensor:
    """Boxes as (left, top, right, bottom)."""
    centre, size = boxes.chunk(2, -1)
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def generalized_iou(first: Tensor, second: Tensor) -> Tensor:
    """IoU minus the empty share of the enclosing box. The leading axes broadcast, to pair boxes or to cross them."""
    a, b = corners(first), corners(second)
    low, high = torch.minimum(a, b), torch.maximum(a, b)
    overlap = _area((low[..., 2:] - high[..., :2]).clamp(min=0))
    enclosing = _area(high[..., 2:] - low[..., :2])
    union = _area(first[..., 2:]) + _area(second[..., 2:]) - overlap
    return overlap / union - (enclosing - union) / enclosing


def _area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]


def move(references: Tensor | None, change: Tensor) -> Tensor:
    """Boxes from a head's output, which is a step in logit space from boxes, from points or from nothing."""
    if references is not None:
        change = change + F.pad(references.logit(1e-5), (0, 4 - references.shape[-1]))
    return change.to(torch.promote_types(change.dtype, torch.float32)).sigmoid()
