"""Generated detection data: rectangles, ellipses and triangles of random colours on noise."""

import contextlib
import io
from collections.abc import Sequence

import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor

from triton_deform.geometry import pixel_centres
from triton_deform.models import Detections, Target
from triton_deform.models.boxes import corners, generalized_iou

CLASSES = ("rectangle", "ellipse", "triangle")
SIDE = 64  # pixels
MOST_OBJECTS = 5
SMALLEST, LARGEST = 0.16, 0.4  # a box's width and height, as a share of the image's


def generate(count: int, generator: torch.Generator) -> tuple[Tensor, list[Target]]:
    """Images (count, 3, SIDE, SIDE) and their targets. Some images are empty."""

    def uniform(*shape: int) -> Tensor:
        return torch.rand(count, *shape, generator=generator)

    size = SMALLEST + (LARGEST - SMALLEST) * uniform(MOST_OBJECTS, 2)
    centre = size / 2 + (1 - size) * uniform(MOST_OBJECTS, 2)
    boxes, labels = torch.cat([centre, size], -1), (uniform(MOST_OBJECTS) * len(CLASSES)).long()
    covers_another = (generalized_iou(boxes[:, :, None], boxes[:, None]) > 0).tril(-1).any(-1)
    drawn = (uniform(MOST_OBJECTS) < 0.55) & ~covers_another

    x, y = ((pixel_centres(SIDE, SIDE, boxes).T - centre[..., None]) / size[..., None] * 2).unbind(2)
    outlines = [torch.maximum(x.abs(), y.abs()), x**2 + y**2, torch.maximum(2 * x.abs() - y, y)]
    inside = (torch.stack(outlines).gather(0, labels[None, ..., None].expand(1, *x.shape))[0] <= 1) & drawn[..., None]
    images, colours = 0.3 * uniform(3, 1), 0.4 + 0.6 * uniform(MOST_OBJECTS, 3, 1)
    for index in range(MOST_OBJECTS):
        images = torch.where(inside[:, index, None], colours[:, index], images)
    images = images + 0.2 * (uniform(3, SIDE**2) - 0.5)
    targets = [Target(*(field[kept] for field in fields)) for *fields, kept in zip(labels, boxes, drawn, strict=True)]
    return images.view(count, 3, SIDE, SIDE), targets


def average_precision(found: Sequence[Detections], targets: Sequence[Target]) -> dict[str, float]:
    """COCO's AP at an IoU of 0.5, and its mean from 0.5 to 0.95, by pycocotools."""
    truth = _coco([(corners(boxes) * SIDE, labels, torch.ones(len(labels))) for labels, boxes in targets])
    evaluation = COCOeval(truth, _coco([(each.corners, each.labels, each.scores) for each in found]), "bbox")
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {"AP50": float(evaluation.stats[1]), "AP": float(evaluation.stats[0])}


def _coco(images: Sequence[tuple[Tensor, Tensor, Tensor]]) -> COCO:
    """Each image's corners, labels and scores."""
    rows = [
        {"image_id": image, "category_id": label, "score": score, "bbox": [x, y, right - x, bottom - y]}
        | {"area": (right - x) * (bottom - y), "iscrowd": 0}
        for image, fields in enumerate(images)
        for (x, y, right, bottom), label, score in zip(*(field.tolist() for field in fields), strict=True)
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(images))],
        "categories": [{"id": label} for label in range(len(CLASSES))],
        "annotations": [row | {"id": number} for number, row in enumerate(rows, 1)],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        coco.createIndex()
    return coco
