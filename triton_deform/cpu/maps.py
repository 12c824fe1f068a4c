"""The maps as a table with a border of zeros, so that no corner needs a mask.

A spot is one position of the bordered maps, and a cell is one head's row of channels at a spot.
"""

from collections.abc import Callable, Iterator
from itertools import accumulate

import torch
from torch import Tensor

from triton_deform.problem import Problem

BORDER = 2  # A sample clamped to two pixels before a map touches only zeros.
TABLE_ELEMENTS = 2**22  # Small samples of a batch share a table up to this size.
SPARSE = 8  # From this many pixels for each sample on, copying the sampled rows is cheaper than copying the maps.

Reader = Callable[[Tensor], tuple[Tensor, Tensor]]  # from cells to a table, and their rows in it


class BorderedMaps:
    def __init__(self, problem: Problem) -> None:
        assert problem.shapes is not None
        self.problem, self.shapes = problem, problem.shapes
        # The border to the right of a row is the one to the left of the next, and likewise for levels.
        areas = [(height + 2 * BORDER) * (width + BORDER) + BORDER for height, width in self.shapes]
        *firsts, self.area = accumulate(areas, initial=0)
        self.pitches = [width + BORDER for _, width in self.shapes]
        self.origins = [first + BORDER * (pitch + 1) for first, pitch in zip(firsts, self.pitches, strict=True)]
        self.sparse = problem.pixels >= SPARSE * problem.queries * problem.samples
        self.group = min(max(1, TABLE_ELEMENTS // (self.area * problem.heads * problem.channels)), problem.batch)
        if self.sparse:  # As many as lie together in a dense value.
            self.group = problem.batch if problem.views == 1 else 1
        self.index_dtype = torch.int32 if self.group * self.area * problem.heads < 2**31 else torch.int64

    def groups(self) -> Iterator[tuple[slice, int]]:
        """The samples of the batch, and the view, that share a table."""
        for first in range(0, self.problem.batch, self.group):
            for view in range(self.problem.views):
                yield slice(first, min(first + self.group, self.problem.batch)), view

    def readers(self, value: Tensor) -> Iterator[Reader]:
        """One for each of the groups. Each is good until the next is made."""
        if self.sparse:
            yield from (self._gatherer(value[group, view]) for group, view in self.groups())
            return
        table = value.new_zeros(self.group, self.area, *value.shape[3:], dtype=self.problem.compute_dtype)
        for group, view in self.groups():
            self._fill(table, value[group, view])
            yield lambda cells: (table.flatten(0, 2), cells)

    def locator(self, planes: range, outside: int) -> Callable[[Tensor], Tensor]:
        """From a group's cells to their rows in a dense (planes, S, M). The border gets M rows from `outside`."""
        problem, device = self.problem, self.problem.device
        starts = torch.arange(planes.start, planes.stop, planes.step, device=device)[:, None] * problem.pixels
        shifts = starts.new_full((len(planes), self.area), outside // problem.heads)
        self._fill(shifts, starts + torch.arange(problem.pixels, device=device))
        shifts = shifts.view(-1).sub_(torch.arange(shifts.numel(), device=device)).mul_(problem.heads)
        return lambda cells: shifts.index_select(0, cells.div(problem.heads, rounding_mode="trunc")).add_(cells)

    def _gatherer(self, maps: Tensor) -> Reader:
        source, locate = maps.flatten(0, 2), self.locator(range(len(maps)), -self.problem.heads)

        def read(cells: Tensor) -> tuple[Tensor, Tensor]:
            rows = locate(cells.flatten())
            table = source.index_select(0, rows.clamp_min(0)).to(self.problem.compute_dtype)
            table.index_fill_(0, (rows < 0).nonzero()[:, 0], 0)
            return table, torch.arange(len(rows), dtype=cells.dtype, device=cells.device).view_as(cells)

        return read

    def _fill(self, table: Tensor, maps: Tensor) -> None:
        """Copy flattened maps (b, S, ...) to their spots in a table."""
        levels = maps.split([height * width for height, width in self.shapes], 1)
        for shape, origin, pitch, level in zip(self.shapes, self.origins, self.pitches, levels, strict=True):
            lines = table[: len(maps), origin : origin + shape[0] * pitch].unflatten(1, (shape[0], pitch))
            lines[:, :, : shape[1]] = level.unflatten(1, shape)
