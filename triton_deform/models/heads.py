"""From decoded queries to classes and boxes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from triton_deform.models.boxes import corners, move
from triton_deform.models.layers import mlp

PRIOR = 0.01  # Focal heads start at this probability, so that the many empty queries do not swamp the first steps.


class Prediction(NamedTuple):
    logits: Tensor  # (B, Q, classes), and a last column for "no object" unless `focal`
    boxes: Tensor  # (B, Q, 4)
    focal: bool  # Each class has its own sigmoid. Otherwise they share a softmax.

    def scores(self) -> Tensor:
        """Each class's probability, (B, Q, classes)."""
        return self.logits.sigmoid() if self.focal else self.logits.softmax(-1)[..., :-1]

    def select(self, queries: slice) -> "Prediction":
        return Prediction(self.logits[:, queries], self.boxes[:, queries], self.focal)


class Detections(NamedTuple):
    """The objects found in one image, the best first."""

    scores: Tensor
    labels: Tensor
    corners: Tensor  # (N, 4): left, top, right and bottom in pixels
    queries: Tensor  # the query that found each


class Head(nn.Module):
    def __init__(self, width: int, classes: int, focal: bool, sized: bool = True) -> None:
        """`sized` says that the references are boxes. From points, the first boxes are an eighth of the image wide."""
        super().__init__()
        self.focal = focal
        self.classes, self.box = nn.Linear(width, classes + (not focal)), mlp(width, width, width, 4)
        if focal:
            weight, bias = self.box[-1].parameters()
            nn.init.constant_(self.classes.bias, math.log(PRIOR / (1 - PRIOR)))
            nn.init.zeros_(weight)
            nn.init.zeros_(bias)
            nn.init.constant_(bias[2:], 0 if sized else -2)

    def forward(self, x: Tensor, references: Tensor | None) -> Prediction:
        boxes = move(references, self.box(x))
        return Prediction(self.classes(x).to(boxes.dtype), boxes, self.focal)


@torch.no_grad()
def detect(
    prediction: Prediction, sizes: Sequence[Sequence[int]], threshold: float = 0.5, limit: int = 100
) -> list[Detections]:
    """The best `limit` pairs of a query and a class above `threshold`, for images of `sizes` (H, W). No NMS."""
    if len(sizes) != len(prediction.boxes) or any(len(size) != 2 for size in sizes):
        raise ValueError(f"sizes must hold (H, W) for each of the {len(prediction.boxes)} images, got {sizes}")
    found = []
    for scores, boxes, (height, width) in zip(prediction.scores(), corners(prediction.boxes), sizes, strict=True):
        best, pairs = scores.flatten().topk(min(limit, scores.numel()))
        kept = best > threshold
        queries, labels = pairs[kept] // scores.shape[1], pairs[kept] % scores.shape[1]
        pixels = boxes[queries].clamp(0, 1) * boxes.new_tensor([width, height, width, height])
        found.append(Detections(best[kept], labels, pixels, queries))
    return found
