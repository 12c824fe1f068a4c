"""The sampler for few samples on large maps. It copies only the sampled rows, whatever the value's strides."""

import math
from itertools import accumulate

import torch
from torch import Tensor

from triton_deform.cpu.bags import BagSampler, Cells, bags, stable_sort
from triton_deform.cpu.sampler import for_each_point
from triton_deform.problem import Problem

GATHERED_ELEMENTS = 2**20  # Planes share a chunk until their sampled rows reach this size.
NOWHERE = -(2**61)  # Adding a real row to it, or another of its kind, leaves it negative.


class SparseSampler(BagSampler):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.starts = for_each_point(problem, list(accumulate(self.areas[:-1], initial=0)), torch.int64)
        # These have the axes (x or y, first or second pixel, b, v, m, q, K).
        self.sizes = self.scale.T.long().reshape(2, 1, 1, 1, 1, 1, -1)
        self.pitches = torch.cat([torch.ones_like(self.sizes[:1]), self.sizes[:1]])
        self.sides = torch.arange(1 if problem.discrete else 2, device=problem.device).view(-1, 1, 1, 1, 1, 1)

    def chunk_size(self, queries: int) -> tuple[int, int]:
        """A chunk has all queries, so no two chunks have a row in common."""
        return GATHERED_ELEMENTS // (queries * self.problem.samples * self.corners * self.problem.channels), queries

    def load(self, value: Tensor, before: Tensor | None) -> Tensor:
        return value

    def rows(self, maps: Tensor, corner: Tensor) -> tuple[Tensor, Tensor]:
        source, rows = self._find(maps, corner)
        table = source.index_select(0, rows.clamp_min(0)).to(self.dtype)
        table.index_fill_(0, (rows < 0).nonzero().view(-1), 0)
        return table, torch.arange(len(table), device=table.device).view(self.corners, -1).T.flatten()

    def scatter(self, cells: Cells, weights: Tensor, grad: Tensor, grad_value: Tensor, add: bool) -> None:
        target, rows = self._find(grad_value.zero_(), cells.corner)
        inside = (rows >= 0).nonzero().view(-1)
        rows, order = stable_sort(rows.index_select(0, inside))
        rows, counts = rows.unique_consecutive(return_counts=True)
        order, factors = inside.index_select(0, order), self.factors(cells.fraction, weights)
        owners = order.remainder(len(weights)).div_(self.problem.samples, rounding_mode="trunc")
        target.index_copy_(0, rows, bags(grad, owners, counts.cumsum(0).sub_(counts), factors.index_select(0, order)))

    def _find(self, planes: Tensor, corner: Tensor) -> tuple[Tensor, Tensor]:
        """The planes' memory as rows of D channels, and each corner's row (corners · samples), negative if outside."""
        sizes = planes.shape[:4]
        strides = [stride if size > 1 else 0 for size, stride in zip(sizes, planes.stride(), strict=False)]
        unit = math.gcd(*strides) or 1  # Every row starts at a multiple of this.
        steps = [stride // unit for stride in strides]
        count = 1 + sum((size - 1) * step for size, step in zip(sizes, steps, strict=True))
        memory = planes.as_strided((count, planes.shape[4]), (unit, planes.stride(4)))

        xy = corner.movedim(-1, 0).unsqueeze(1).to(torch.int64, memory_format=torch.contiguous_format) + self.sides
        outside = (xy < 0).logical_or_(xy >= self.sizes)
        x, y = xy.mul_(self.pitches * steps[3])
        y.add_(self.starts, alpha=steps[3])
        for axis, (size, step) in enumerate(zip(sizes[:3], steps, strict=False)):
            if step:
                y += torch.arange(0, size * step, step, device=y.device).view(-1, *[1] * (4 - axis))
        xy.masked_fill_(outside, NOWHERE)
        return memory, (y.unsqueeze(1) + x).view(-1)
