"""The transformer's layers. Each step adds to its input and then normalises."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from triton_deform.models.config import DetectorConfig
from triton_deform.models.features import Memory
from triton_deform.nn import MSDeformAttn


def mlp(*widths: int) -> nn.Sequential:
    """Linear layers with a ReLU between each two."""
    steps = [step for sizes in pairwise(widths) for step in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*steps[:-1])


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.mlp, self.dropout, self.norm = mlp(width, hidden, width), nn.Dropout(dropout), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x + self.dropout(self.mlp(x)))


class DenseAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(width, width) for _ in range(4))
        for projection in (self.q_proj, self.k_proj, self.v_proj, self.o_proj):
            nn.init.xavier_uniform_(projection.weight)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, allowed: Tensor | None) -> Tensor:
        """`allowed` (B, Q or 1, K) is true where a query may read a key."""
        q, k, v = (
            x.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for x in (self.q_proj(query), self.k_proj(key), self.v_proj(value))
        )
        mixed = F.scaled_dot_product_attention(q, k, v, None if allowed is None else allowed[:, None])
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class EncoderLayer(nn.Module):
    """Attention to the image, then the feed-forward step. In the encoder the image's own tokens are the queries."""

    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        self.image_attention = (
            MSDeformAttn(config.width, config.levels, config.heads, config.points, backend=config.backend)
            if config.deformable
            else DenseAttention(config.width, config.heads)
        )
        self.image_norm, self.dropout = nn.LayerNorm(config.width), nn.Dropout(config.dropout)
        self.feed_forward = FeedForward(config.width, config.feed_forward, config.dropout)

    def forward(self, x: Tensor, position: Tensor, references: Tensor | None, memory: Memory) -> Tensor:
        """Dense attention has no `references` (B, Q, 2 or 4)."""
        query, tokens = x + position, memory.tokens
        if references is None:
            seen = self.image_attention(query, tokens + memory.position, tokens, ~memory.padding[:, None])
        else:
            on_levels = memory.on_levels(references)
            seen = self.image_attention(query, on_levels, tokens, memory.shapes, input_padding_mask=memory.padding)
        return self.feed_forward(self.image_norm(x + self.dropout(seen)))


class DecoderLayer(EncoderLayer):
    """The queries first attend to one another, which is how they learn not to report an object twice."""

    def __init__(self, config: DetectorConfig) -> None:
        super().__init__(config)
        self.query_attention, self.query_norm = DenseAttention(config.width, config.heads), nn.LayerNorm(config.width)

    def forward(
        self, x: Tensor, position: Tensor, references: Tensor | None, memory: Memory, allowed: Tensor | None = None
    ) -> Tensor:
        query = x + position
        x = self.query_norm(x + self.dropout(self.query_attention(query, query, x, allowed)))
        return super().forward(x, position, references, memory)
