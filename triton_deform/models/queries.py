"""The three sources of object queries: learned embeddings, learned anchor boxes, and the encoder's proposals."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from triton_deform.models.config import DetectorConfig
from triton_deform.models.features import Memory
from triton_deform.models.heads import Head, Prediction
from triton_deform.models.layers import mlp
from triton_deform.models.position import sine_embedding


class Queries(NamedTuple):
    content: Tensor  # (B, Q, C)
    position: Tensor | None  # (B, Q, C). Anchors get a new one before each layer.
    references: Tensor | None  # points (B, Q, 2) or boxes (B, Q, 4). DETR has none.
    proposals: Prediction | None = None


def _embed_boxes(boxes: Tensor, like: Tensor) -> Tensor:
    """(..., 4) to (..., 2·C), for `like` of width C."""
    return sine_embedding(boxes * (2 * math.pi), like.shape[-1] // 2).to(like.dtype)


class LearnedQueries(nn.Module):
    """DETR learns only positions. Deformable DETR also learns contents, and reads a point off each position."""

    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(config.num_queries, config.width * (1 + config.deformable)))
        self.point = nn.Linear(config.width, 2) if config.deformable else None
        if self.point is not None:
            nn.init.xavier_uniform_(self.point.weight)

    def forward(self, memory: Memory) -> Queries:
        embedding = self.embedding.expand(len(memory.tokens), -1, -1)
        if self.point is None:
            return Queries(torch.zeros_like(embedding), embedding, None)
        position, content = embedding.chunk(2, -1)
        return Queries(content, position, self.point(position).to(position.dtype).sigmoid())


class AnchorQueries(nn.Module):
    """DAB-DETR: a query is a box, and its position embedding follows that box from layer to layer."""

    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        count, width = config.num_queries, config.width
        anchors = torch.cat([0.05 + 0.9 * torch.rand(count, 2), torch.full((count, 2), 0.125)], 1)
        self.anchors, self.content = nn.Parameter(anchors.logit()), nn.Parameter(torch.randn(count, width))
        self.box_to_position = mlp(2 * width, width, width)
        self.scale = mlp(width, width, width) if config.decoder_layers > 1 else None

    def forward(self, memory: Memory) -> Queries:
        batch = len(memory.tokens)
        return Queries(self.content.expand(batch, -1, -1), None, self.anchors.sigmoid().expand(batch, -1, -1))

    def position(self, boxes: Tensor, content: Tensor, layer: int) -> Tensor:
        """Once the content has seen the image, it scales the embedding."""
        position = self.box_to_position(_embed_boxes(boxes, content))
        return position if layer == 0 or self.scale is None else position * self.scale(content)


class ProposalQueries(nn.Module):
    """Two-stage Deformable DETR: every token proposes a box, and the most confident become the queries."""

    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        width, self.count = config.width, config.num_queries
        self.prepare = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))
        self.head = Head(width, 1, focal=True)
        self.box_to_query = nn.Sequential(nn.Linear(2 * width, 2 * width), nn.LayerNorm(2 * width))

    def forward(self, memory: Memory) -> Queries:
        if (tokens := memory.tokens.shape[1]) < self.count:
            raise ValueError(f"the images give {tokens} tokens, too few to propose num_queries={self.count} boxes")
        levels = [torch.cat([xy, torch.full_like(xy, 0.05 * 2**n)], -1) for n, xy in enumerate(memory.centres())]
        priors = torch.cat(levels, 1)
        unusable = (memory.padding | ((priors <= 0.01) | (priors >= 0.99)).any(-1))[..., None]
        proposals = self.head(self.prepare(memory.tokens.masked_fill(unusable, 0)), priors)
        proposals = proposals._replace(boxes=proposals.boxes.masked_fill(unusable, 1))
        best = proposals.logits.topk(self.count, 1).indices
        boxes = proposals.boxes.detach().take_along_dim(best, 1)
        position, content = self.box_to_query(_embed_boxes(boxes, memory.tokens)).chunk(2, -1)
        return Queries(content, position, boxes, proposals)


SOURCES = {"learned": LearnedQueries, "anchors": AnchorQueries, "proposals": ProposalQueries}
