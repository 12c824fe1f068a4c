"""The sampler for most calls. It copies a few planes at a time to a table with a border of zeros.

No corner then needs a mask, and the rows that neighbouring queries read lie close together. A *spot* is one position
of the bordered maps, and the table has a row of channels for each spot and head.
"""

from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from triton_deform.cpu.bags import BORDER, BagSampler, Cells, Tiled, bags, stable_sort
from triton_deform.cpu.sampler import for_each_point
from triton_deform.problem import Problem

CHUNK_SAMPLES = 2**17  # The temporaries of this many samples stay in a CPU's cache.
TABLE_ELEMENTS = 2**22  # Planes share a table up to this size.
SAMPLES_PER_ROW = 4  # A chunk's backward pass goes over its whole table, so large planes get larger chunks.


class TableSampler(BagSampler):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        # The border to the right of a line is the one to the left of the next.
        self.pitches = [width + BORDER for _, width in self.shapes]
        lengths = [(height + 2 * BORDER) * (width + BORDER) + BORDER for height, width in self.shapes]
        *firsts, self.length = accumulate(lengths, initial=0)  # in spots
        self.origins = [first + BORDER * (pitch + 1) for first, pitch in zip(firsts, self.pitches, strict=True)]
        self.samples = max(CHUNK_SAMPLES, SAMPLES_PER_ROW * self.length, problem.samples)  # in a chunk, at most
        self.index_dtype = torch.int32 if self.corners * self.samples < 2**31 else torch.int64
        self.pitch, self.origin, self.strides = (
            Tiled(for_each_point(problem, each, self.index_dtype))
            for each in (self.pitches, self.origins, [(1, pitch) for pitch in self.pitches])
        )

    def chunk_size(self, queries: int) -> tuple[int, int]:
        most = self.samples // self.problem.samples
        return min(most // queries, TABLE_ELEMENTS // (self.length * self.problem.channels)), most

    def load(self, value: Tensor, before: Tensor | None) -> Tensor:
        """The table (b, v, spots, m, D)."""
        shape = (*value.shape[:2], self.length, value.shape[2], value.shape[4])
        table = before if before is not None and before.shape == shape else value.new_zeros(shape, dtype=self.dtype)
        for level, pixels in enumerate(self._levels(value)):
            self._inside(table, level).copy_(pixels)
        return table

    def rows(self, maps: Tensor, corner: Tensor) -> tuple[Tensor, Tensor]:
        return maps.flatten(0, 3), self._all_corners(corner)

    def scatter(self, cells: Cells, weights: Tensor, grad: Tensor, grad_value: Tensor, add: bool) -> None:
        batch, views, heads, _, channels = grad_value.shape
        shape, rows = (batch, views, self.length, heads, channels), batch * views * self.length * heads
        if len(weights) < rows or self.problem.discrete:  # Few samples: sort every corner, and go over the table once.
            order, owners, firsts = self._by_row(self._all_corners(cells.corner), rows, len(grad))
            factors = self.factors(cells.fraction, weights, interleaved=True).index_select(0, order)
            total = bags(grad, owners, firsts, factors).view(shape)
        else:  # Many samples: one sort serves all corners, which lie a fixed number of rows after the top left one.
            order, owners, firsts = self._by_row(self._top_left(cells.corner), rows, len(grad))
            fraction = [each.index_select(0, order) for each in cells.fraction]
            corners = self.factors(fraction, weights.index_select(0, order)).chunk(4)
            total, low = (bags(grad, owners, firsts, left).view(shape) for left in corners[::2])
            for line, right in zip((total, low), corners[1::2], strict=True):
                line[:, :, 1:].add_(bags(grad, owners, firsts, right).view(shape)[:, :, :-1])
            for level in range(len(self.shapes)):
                self._inside(total, level).add_(self._inside(low, level, lines_up=1))
        for level, target in enumerate(self._levels(grad_value)):
            (target.add_ if add else target.copy_)(self._inside(total, level))

    def _by_row(self, keys: Tensor, rows: int, queries: int) -> tuple[Tensor, Tensor, Tensor]:
        """The order that sorts the keys, the query that each then came from, and where each row's keys start."""
        keys, order = stable_sort(keys)
        counts, order = keys.bincount(minlength=rows), order.to(self.index_dtype)
        firsts = counts.cumsum(0).sub_(counts).to(self.index_dtype)
        return order, order.div(len(keys) // queries, rounding_mode="trunc"), firsts

    def _all_corners(self, corner: Tensor) -> Tensor:
        """The rows of each sample's corners, (samples · corners)."""
        left, heads = self._top_left(corner), corner.shape[2]
        if self.problem.discrete:
            return left
        rows = left.new_empty(len(left), 4)
        top_left, top_right, low_left, low_right = rows.unbind(1)
        top_left.copy_(left)
        torch.add(left, heads, out=top_right)
        self.pitch.apply(partial(Tensor.add_, alpha=heads), left)
        low_left.copy_(left)
        torch.add(left, heads, out=low_right)
        return rows.view(-1)

    def _top_left(self, corner: Tensor) -> Tensor:
        """The row of each sample's top left corner, (samples)."""
        xy = corner.to(self.index_dtype)
        self.strides.apply(Tensor.mul_, xy)
        rows = torch.add(*xy.view(-1, 2).unbind(1))
        self.origin.apply(Tensor.add_, rows)
        if (planes := corner.shape[:3].numel()) > 1:
            heads, count = corner.shape[2], partial(torch.arange, dtype=rows.dtype, device=rows.device)
            starts = count(0, planes * self.length, heads * self.length)[:, None] + count(heads)
            by_plane = rows.view(planes, -1)
            torch.add(starts.view(-1, 1), by_plane, alpha=heads, out=by_plane)
        return rows

    def _levels(self, planes: Tensor) -> list[Tensor]:
        """Planes (b, v, m, S, D) as a map (b, v, m, H, W, D) for each level."""
        levels = planes.split_with_sizes(self.areas, 3)
        return [level.unflatten(3, shape) for level, shape in zip(levels, self.shapes, strict=True)]

    def _inside(self, table: Tensor, level: int, lines_up: int = 0) -> Tensor:
        """A level's map (b, v, m, H, W, D) in a table, without the border."""
        (batch, views, _, heads, channels), (*outer, spot, head, channel) = table.shape, table.stride()
        pitch, shape = self.pitches[level], (batch, views, heads, *self.shapes[level], channels)
        first = self.origins[level] - lines_up * pitch
        return table.as_strided(shape, (*outer, head, pitch * spot, spot, channel), first * spot)
