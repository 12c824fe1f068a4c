"""Sampling as weighted bags of a table's rows, which `embedding_bag` sums without storing a gathered row.

A query's output is a bag of the value's rows. The value gradient is the transposed product: with the samples sorted by
pixel, a pixel's gradient is a bag of `grad_output` rows. Nothing is added atomically, so every sum has a fixed order.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from triton_deform.cpu.sampler import Sampler, for_each_point
from triton_deform.problem import Problem

BORDER = 2  # A sample that is clamped to two pixels before a map touches no pixel.
RADIX_KEYS = 2**15  # From this many keys on, torch sorts by radix on a CPU, several times faster.
TILE_ELEMENTS = 512  # Constants for each point are repeated to about this length, for vectorised arithmetic.

_dot_rows = torch.ops.aten._embedding_bag_per_sample_weights_backward.default


class Cells(NamedTuple):
    """The square of four pixels around each of a chunk's samples."""

    corner: Tensor  # (b, v, m, q, K, 2): x and y of the top left pixel, from -BORDER to the map's size, as floats
    fraction: Sequence[Tensor]  # each (samples): how far the sample lies to the right of that pixel, and below it


class BagSampler(Sampler):
    """A subclass says where the rows are, and how their gradients get back."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.scale = for_each_point(problem, [shape[::-1] for shape in self.shapes], self.dtype)
        self.shift = 0.5 if problem.discrete else -0.5
        self.corners = 1 if problem.discrete else 4
        self.limits = Tiled(self.scale - int(problem.discrete))

    @abstractmethod
    def rows(self, maps: Any, corner: Tensor) -> tuple[Tensor, Tensor]:
        """A table, and the rows in it of each sample's corners, (samples · corners). Outside a map, a row is zero.

        A sample's corners come together, so that they are read while their cache lines are at hand.
        """

    @abstractmethod
    def scatter(self, cells: Cells, weights: Tensor, grad: Tensor, grad_value: Tensor, add: bool) -> None:
        """The value's part of `differentiate`, with flat weights and a gradient (queries, D)."""

    def sample(self, maps: Any, positions: Tensor, weights: Tensor) -> Tensor:
        cells = self._cells(positions)
        table, rows = self.rows(maps, cells.corner)
        factors = self.factors(cells.fraction, weights.reshape(-1), interleaved=True)
        return bags(table, rows, self._firsts(rows), factors).view(*weights.shape[:-1], -1)

    def differentiate(
        self, maps: Any, positions: Tensor, weights: Tensor, grad: Tensor, grad_value: Tensor | None, add: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        cells, shape, weights = self._cells(positions), weights.shape, weights.reshape(-1)
        grad = grad.expand(*shape[:-1], -1).contiguous().view(-1, grad.shape[-1])
        if grad_value is not None:
            self.scatter(cells, weights, grad, grad_value, add)
        if maps is None:
            return None, None
        table, rows = self.rows(maps, cells.corner)
        owners = torch.arange(len(grad), dtype=rows.dtype, device=rows.device)[:, None]
        owners = owners.expand(-1, self.problem.samples * self.corners).contiguous().view(-1)
        dots = _dot_rows(grad, table, rows, self._firsts(rows), owners, 0)
        if self.problem.discrete:
            return None, dots.view(shape)

        (top_left, top_right, low_left, low_right), (right, down) = dots.view(-1, 4).unbind(1), cells.fraction
        top_slope, low_slope = top_right - top_left, low_right - low_left
        top = top_left.addcmul(top_slope, right)
        slope_y = low_left.addcmul(low_slope, right).sub_(top)
        grad_positions = weights.new_empty(len(weights), 2)
        torch.mul(top_slope.lerp_(low_slope, down), weights, out=grad_positions[:, 0])
        torch.mul(slope_y, weights, out=grad_positions[:, 1])
        return grad_positions.view(*shape, 2), top.addcmul_(slope_y, down).view(shape)

    def factors(self, fraction: Sequence[Tensor], weights: Tensor, interleaved: bool = False) -> Tensor:
        """Each corner's part of the weights: (corners · samples) or, in the order of `rows`, (samples · corners)."""
        if self.problem.discrete:
            return weights
        factors = weights.new_empty(4 * len(weights))
        top_left, top_right, low_left, low_right = factors.view(-1, 4).unbind(1) if interleaved else factors.chunk(4)
        right, down = fraction
        left, low = 1 - right, weights * down
        top = weights - low
        torch.mul(top, left, out=top_left)
        torch.mul(top, right, out=top_right)
        torch.mul(low, left, out=low_left)
        torch.mul(low, right, out=low_right)
        return factors

    def _cells(self, positions: Tensor) -> Cells:
        least = 0 if self.problem.discrete else -BORDER
        self.limits.apply(Tensor.clamp_max_, positions.nan_to_num_(least).clamp_min_(least))
        corner = positions.floor()
        return Cells(corner, [each.contiguous() for each in positions.sub_(corner).view(-1, 2).unbind(1)])

    def _firsts(self, rows: Tensor) -> Tensor:
        """Where each query's rows start."""
        return torch.arange(0, len(rows), self.problem.samples * self.corners, dtype=rows.dtype, device=rows.device)


class Tiled:
    """A constant (K, ...) for each point. Arithmetic is only vectorised along a long axis, and K is short."""

    def __init__(self, constant: Tensor) -> None:
        self.tile = constant.flatten().tile(max(1, TILE_ELEMENTS // constant.numel()))

    def apply(self, operation: Callable[[Tensor, Tensor], object], tensor: Tensor) -> None:
        """Run an in-place `operation(tensor, constant)` on a contiguous tensor that ends in the constant's axes."""
        flat, length = tensor.view(-1), self.tile.numel()
        whole, rest = flat.split_with_sizes((flat.numel() - flat.numel() % length, flat.numel() % length))
        operation(whole.view(-1, length), self.tile)
        if rest.numel():
            operation(rest, self.tile[: rest.numel()])


def bags(table: Tensor, rows: Tensor, firsts: Tensor, factors: Tensor) -> Tensor:
    """For each run of `rows` that starts at one of `firsts`, the sum of those rows of the table times their factors."""
    return F.embedding_bag(rows, table, firsts, mode="sum", per_sample_weights=factors)


def stable_sort(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The sorted keys and their order. The keys are padded to a radix sort's size where that is the faster one."""
    count = len(keys)
    if RADIX_KEYS // 6 <= count < RADIX_KEYS:
        keys = torch.cat([keys, keys.max().expand(RADIX_KEYS - count)])
    keys, order = keys.sort(stable=True)
    return keys[:count], order[:count]
