"""The sampler for very small calls and very narrow heads: PyTorch's `grid_sample`, one level at a time.

It takes few operations, and it is vectorised over the samples instead of the channels. It serves only on a CPU,
because elsewhere its backward pass adds atomically.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from triton_deform.cpu.sampler import Sampler
from triton_deform.problem import Problem

SAMPLED_ELEMENTS = 2**20  # in a chunk, unless one sample's heads have more
OUTSIDE = 3.0  # At this position and at its negative, a sample touches no pixel even of a 1×1 map.
_BILINEAR_WITH_ZEROS = (0, 0, False)  # the interpolation, the padding, and align_corners

_grid_sample_backward = torch.ops.aten.grid_sampler_2d_backward.default


class GridSampler(Sampler):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.scale, self.shift = torch.full((problem.samples, 2), 2.0, dtype=self.dtype, device=problem.device), -1.0

    def chunk_size(self, queries: int) -> tuple[int, int]:
        """Threads share the work by planes, so a chunk has all heads."""
        problem = self.problem
        most = SAMPLED_ELEMENTS // (problem.samples * problem.channels)
        return max(problem.heads, most // queries), max(most // problem.heads, problem.pixels // problem.samples, 1)

    def load(self, value: Tensor, before: Sequence[Tensor] | None) -> Sequence[Tensor]:
        """A map (planes, D, H, W) for each level."""
        planes = (value if value.dtype == self.dtype else value.to(self.dtype)).flatten(0, 2).mT
        levels = planes.split_with_sizes(self.areas, 2) if len(self.areas) > 1 else [planes]
        return [level.view(*level.shape[:2], *shape) for level, shape in zip(levels, self.shapes, strict=True)]

    def sample(self, maps: Sequence[Tensor], positions: Tensor, weights: Tensor) -> Tensor:
        sampled = _sampled(maps, self._grids(positions)).mul_(_for_channels(weights))
        return sampled.sum(2).view(*weights.shape[:3], -1, weights.shape[3]).mT

    def differentiate(
        self,
        maps: Sequence[Tensor] | None,
        positions: Tensor,
        weights: Tensor,
        grad: Tensor,
        grad_value: Tensor | None,
        add: bool,
    ) -> tuple[Tensor | None, Tensor | None]:
        planes, grids = weights.shape[:3], self._grids(positions)
        grad = _for_channels(grad.expand(*planes, -1, -1)).transpose(1, 2)  # (planes, D, 1, q)
        grad_weights = None
        if maps is not None:
            grad_weights = _sampled(maps, grids).mul_(grad).sum(1).mT.view(weights.shape)
        else:  # The maps' own gradient depends only on their sizes.
            maps = [grad.new_zeros(()).expand(*grad.shape[:2], *shape) for shape in self.shapes]
        levels = zip(self._by_level(grad * _for_channels(weights), 2), maps, grids, strict=True)
        wanted = (grad_value is not None, True)
        grads = [_grid_sample_backward(*level, *_BILINEAR_WITH_ZEROS, wanted) for level in levels]
        if grad_value is not None:
            # With the heads and channels as one axis, torch transposes a single sample's maps block by block.
            target = grad_value.transpose(2, 3).flatten(3).squeeze((0, 1))
            total = _joined([level.view(*target.shape[:-2], target.shape[-1], -1) for level, _ in grads], -1)
            (target.add_ if add else target.copy_)(total.mT)
        if grad_weights is None:
            return None, None
        return _joined([level for _, level in grads], 1).transpose(1, 2).view(positions.shape), grad_weights

    def _grids(self, positions: Tensor) -> Sequence[Tensor]:
        """(planes, P, q, 2) for each level. With the queries last, arithmetic runs along a long axis."""
        positions.nan_to_num_(OUTSIDE).clamp_(-OUTSIDE, OUTSIDE)
        return self._by_level(positions.flatten(0, 2).transpose(1, 2), 1)

    def _by_level(self, tensor: Tensor, axis: int) -> Sequence[Tensor]:
        return tensor.split_with_sizes(self.problem.points, axis) if len(self.areas) > 1 else [tensor]


def _sampled(maps: Sequence[Tensor], grids: Sequence[Tensor]) -> Tensor:
    """(planes, D, K, q)"""
    levels = zip(maps, grids, strict=True)
    return _joined([torch.grid_sampler_2d(level, grid, *_BILINEAR_WITH_ZEROS) for level, grid in levels], 2)


def _for_channels(tensor: Tensor) -> Tensor:
    """(b, v, m, q, K) as a contiguous (planes, 1, K, q)."""
    return tensor.mT.contiguous().view(-1, 1, tensor.shape[4], tensor.shape[3])


def _joined(levels: list[Tensor], axis: int) -> Tensor:
    return torch.cat(levels, axis) if len(levels) > 1 else levels[0]
