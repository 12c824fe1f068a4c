"""What the three ways to read the maps have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_deform.problem import Problem


def for_each_point(problem: Problem, of_levels: Sequence[Any], dtype: torch.dtype) -> Tensor:
    """(K, ...) from one entry for each level."""
    repeated = [entry for entry, count in zip(of_levels, problem.points, strict=True) for _ in range(count)]
    return torch.tensor(repeated, dtype=dtype, device=problem.device)


class Sampler(ABC):
    """Weighted sums of samples, and their gradients. It holds only constants, so threads may share it.

    A chunk has the axes (b, v, m, q). Its contiguous `positions` (..., K, 2) are `location · scale + shift`, and may be
    huge or NaN. A sampler may overwrite them. Its `weights` are (..., K). Its `grad` (..., D) is the gradient of the
    sums, and views may share it.
    """

    scale: Tensor  # (K, 2)
    shift: float

    def __init__(self, problem: Problem) -> None:
        assert problem.shapes is not None
        self.problem, self.shapes, self.dtype = problem, problem.shapes, problem.compute_dtype
        self.areas = [height * width for height, width in self.shapes]

    @abstractmethod
    def chunk_size(self, queries: int) -> tuple[int, int]:
        """The most planes and the most queries that a chunk should have."""

    @abstractmethod
    def load(self, value: Tensor, before: Any) -> Any:
        """Prepare some planes (b, v, m, S, D) for reading. It may reuse the memory of those loaded `before`."""

    @abstractmethod
    def sample(self, maps: Any, positions: Tensor, weights: Tensor) -> Tensor:
        """Each query's weighted sum, (b, v, m, q, D)."""

    @abstractmethod
    def differentiate(
        self,
        maps: Any,
        positions: Tensor,
        weights: Tensor,
        grad: Tensor,
        grad_value: Tensor | None,
        add: bool,
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return the gradients of the positions and the weights, unless `maps` is None because nobody needs them.

        It also writes the planes' gradient to `grad_value` (b, v, m, S, D) if that is given, or with `add` adds it.
        """
