"""DN-DETR: in training, noised copies of the ground truth join the queries, and the decoder must restore them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triton_deform.models.boxes import Objects
from triton_deform.models.config import DetectorConfig
from triton_deform.models.queries import Queries


class Denoising(nn.Module):
    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        self.config = config
        self.label_embedding = nn.Embedding(config.classes, config.width)

    def forward(self, queries: Queries, objects: Objects) -> tuple[Queries, Tensor]:
        """Append the groups, each with one query for each object. Also returns the mask for their attention."""
        assert queries.references is not None
        config, groups = self.config, self.config.denoising_groups
        labels, boxes = objects.labels.repeat(1, groups), objects.boxes.repeat(1, groups, 1).to(queries.references)
        flipped = torch.rand(labels.shape, device=labels.device) < config.label_noise
        labels = torch.where(flipped, torch.randint_like(labels, config.classes), labels)
        reach = torch.cat([boxes[..., 2:] / 2, boxes[..., 2:]], -1) * config.box_noise  # The centre stays in the box.
        boxes = (boxes + reach * (2 * torch.rand_like(boxes) - 1)).clamp(0, 1)
        content = torch.cat([queries.content, self.label_embedding(labels)], 1)
        allowed = attention_mask(config.num_queries, objects.real, groups)
        return Queries(content, None, torch.cat([queries.references, boxes], 1)), allowed


def attention_mask(matching: int, real: Tensor, groups: int) -> Tensor:
    """(B, Q, Q), true where the row's query may read the column's. The `matching` queries come first.

    Every query reads the matching ones. A noised object is read only within its group, and padding by no one.
    """
    group = F.pad(torch.arange(1, groups + 1, device=real.device).repeat_interleave(real.shape[1]), (matching, 0))
    readable = F.pad(real.repeat(1, groups), (matching, 0), value=True)
    return ((group == 0) | (group == group[:, None])) & readable[:, None]
