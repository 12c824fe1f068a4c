"""The set loss: each object is matched to one query, and every other query learns to report nothing."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from triton_deform.models.boxes import Objects, Target, generalized_iou, stack_targets
from triton_deform.models.detector import Output
from triton_deform.models.heads import Prediction

NO_OBJECT_WEIGHT = 0.1
FOCAL_ALPHA, FOCAL_GAMMA = 0.25, 2


class Weights(NamedTuple):
    """Of the three terms, in the matching and in the loss. The defaults are transformers'."""

    classes: float = 1.0
    l1: float = 5.0
    giou: float = 2.0


DEFAULT_WEIGHTS = Weights()


def set_loss(
    output: Output, targets: Sequence[Target], weights: Weights = DEFAULT_WEIGHTS, *, distributed: bool = False
) -> dict[str, Tensor]:
    """The weighted losses, to be summed: "final", and where they exist "auxiliary", "proposals" and "denoising".

    Args:
        distributed: divide by the mean number of objects over all ranks, so that each object counts the same.
            Every rank must then make the call.
    """
    final = output.final
    objects = stack_targets(targets, len(final.boxes), final.scores().shape[-1], final.boxes.device)
    objects = objects._replace(boxes=objects.boxes.to(final.boxes.dtype))
    count = objects.real.sum().to(final.boxes.dtype)
    if distributed:
        dist.all_reduce(count.div_(dist.get_world_size()))
    count = count.clamp(min=1)

    def matched(prediction: Prediction, objects: Objects) -> Tensor:
        images, queries, indices = match(prediction, objects, weights)
        truth = objects.labels[images, indices], objects.boxes[images, indices]
        return _loss(prediction, (images, queries), *truth, count, weights)

    def denoised(prediction: Prediction) -> Tensor:
        """Each query knows its object, so nothing is matched. Padding is left out."""
        groups = max(1, prediction.boxes.shape[1] // max(1, objects.real.shape[1]))
        real = objects.real.repeat(1, groups)
        truth = objects.labels.repeat(1, groups)[real], objects.boxes.repeat(1, groups, 1)[real]
        prediction = prediction._replace(logits=prediction.logits[real], boxes=prediction.boxes[real])
        return _loss(prediction, (slice(None),), *truth, count * groups, weights)

    losses = {"final": matched(final, objects)}
    if len(output.layers) > 1:
        losses["auxiliary"] = torch.stack([matched(layer, objects) for layer in output.layers[:-1]]).sum()
    if output.proposals is not None:
        losses["proposals"] = matched(output.proposals, objects._replace(labels=torch.zeros_like(objects.labels)))
    if output.denoised:
        losses["denoising"] = torch.stack([denoised(layer) for layer in output.denoised]).sum()
    return losses


@torch.no_grad()
def match(prediction: Prediction, objects: Objects, weights: Weights = DEFAULT_WEIGHTS) -> Tensor:
    """The cheapest one-to-one pairs, as three rows: image, query and object. Surplus objects stay unmatched."""
    logits = prediction.logits
    classes = _focal(logits, True) - _focal(logits, False) if prediction.focal else -prediction.scores()
    costs = weights.classes * classes.take_along_dim(objects.labels[:, None], 2)
    costs = costs + _box_loss(prediction.boxes[:, :, None], objects.boxes[:, None], weights)
    finite = costs.nan_to_num(0, 0, 0).cpu().numpy()  # A diverged model shows in the loss, where GradScaler looks.
    pairs = [
        (image, query, index)
        for image, count in enumerate(objects.real.sum(1).tolist())
        for query, index in zip(*linear_sum_assignment(finite[image, :, :count]), strict=True)
    ]
    return torch.tensor(pairs, dtype=torch.int64, device=logits.device).view(-1, 3).T


def _loss(
    prediction: Prediction,
    chosen: tuple[Tensor | slice, ...],
    labels: Tensor,
    boxes: Tensor,
    count: Tensor,
    weights: Weights,
) -> Tensor:
    """The `chosen` queries must give `labels` and `boxes`, and the others no object."""
    logits, columns = prediction.logits, prediction.logits.shape[-1]
    wanted = labels.new_full(logits.shape[:-1], columns if prediction.focal else columns - 1)
    wanted[chosen] = labels
    if prediction.focal:
        present = wanted[..., None] == torch.arange(columns, device=wanted.device)
        classes = torch.where(present, _focal(logits, True), _focal(logits, False)).sum() / count
    else:
        class_weights = F.pad(logits.new_ones(columns - 1), (0, 1), value=NO_OBJECT_WEIGHT)
        classes = F.cross_entropy(logits.flatten(0, 1), wanted.flatten(), class_weights)
    return weights.classes * classes + _box_loss(prediction.boxes[chosen], boxes, weights).sum() / count


def _focal(logits: Tensor, present: bool) -> Tensor:
    """The focal loss of each logit if its class is present, or if it is absent."""
    wrong = -logits if present else logits
    return (FOCAL_ALPHA if present else 1 - FOCAL_ALPHA) * wrong.sigmoid() ** FOCAL_GAMMA * F.softplus(wrong)


def _box_loss(predicted: Tensor, true: Tensor, weights: Weights) -> Tensor:
    return weights.l1 * (predicted - true).abs().sum(-1) + weights.giou * (1 - generalized_iou(predicted, true))
