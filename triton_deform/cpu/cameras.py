"""Spatial cross-attention as calls of a few cameras each, with only the queries that those cameras see."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from triton_deform.cpu.chunks import boxes
from triton_deform.problem import Tensors

TOGETHER_SAMPLES = 2**19  # Cameras share a call up to this many samples, unseen ones included.


class Cameras(NamedTuple):
    """Some cameras of one sample, as the batch of a call with one view.

    Each is padded to the busiest one by repeating its first query, or query 0 if it sees none.
    """

    sample: int
    cameras: slice
    seen: list[Tensor]  # each camera's queries
    queries: Tensor  # (cameras, q), padded
    padding: Tensor  # (cameras, q)
    tensors: Tensors

    def add(self, totals: Tensor, parts: Tensor) -> None:
        """Add each camera's results (cameras, q, ...) to its queries' `totals` (Q, ...). It overwrites `parts`."""
        for seen, part in zip(self.seen, parts, strict=True):
            # `index_add_` would be atomic on a GPU.
            totals.index_copy_(0, seen, part[: len(seen)].add_(totals.index_select(0, seen)))


def split(tensors: Tensors) -> Iterator[Cameras]:
    """Go through a call with `Problem.canonical` axes. Cameras that see nothing may be left out."""
    assert tensors.visible is not None and tensors.references is not None
    batch, count = tensors.visible.shape[:2]
    together = TOGETHER_SAMPLES // tensors.logits.shape[1:].numel()
    for sample in range(batch):
        for (cameras,) in boxes((count,), together):
            seen = [visible.nonzero().view(-1) for visible in tensors.visible[sample, cameras]]
            queries = pad_sequence(seen, batch_first=True, padding_value=-1)
            if queries.numel():
                padding = queries < 0
                queries = torch.where(padding, queries[:, :1].clamp_min(0), queries)
                references = tensors.references[sample, cameras].take_along_dim(queries[..., None, None], 1)
                offsets, logits = (pick(each[sample], queries) for each in (tensors.offsets, tensors.logits))
                own = Tensors(tensors.value[sample, cameras, None], references[:, None], offsets, logits)
                yield Cameras(sample, cameras, seen, queries, padding, own)


def pick(rows: Tensor, queries: Tensor) -> Tensor:
    """(Q, ...) to (cameras, q, ...)."""
    return rows.index_select(0, queries.view(-1)).unflatten(0, queries.shape)
