"""Boxes of planes and queries, and the pieces of tensors that lie in them."""

from collections.abc import Iterator
from itertools import product

from torch import Tensor

Box = tuple[slice, ...]  # along the axes (B, views, M, Q), or the first three. The empty box stands for everything.


def boxes(sizes: tuple[int, ...], most: int) -> Iterator[Box]:
    """Cover axes of these sizes, in order, with boxes of at most `most` entries."""
    ranges = []
    for size in reversed(sizes):
        step = -(-size // -(-size // max(most, 1)))  # The boxes along an axis are as equal as can be.
        ranges.append([slice(first, first + step) for first in range(0, size, step)])
        most //= size
    return product(*reversed(ranges))


def piece(tensor: Tensor, box: Box) -> Tensor:
    """The part of a tensor in a box. An axis of size 1 is shared by all boxes."""
    if not box:
        return tensor
    return tensor[tuple(slice(None) if size == 1 else span for size, span in zip(tensor.shape, box, strict=False))]


def deposit(tensor: Tensor, box: Box, part: Tensor) -> None:
    """Write a box's result. Along shared axes the results add up, given that the boxes come in order."""
    target = piece(tensor, box)
    if part.shape != target.shape:
        part = part.sum_to_size(target.shape)
    if any(size == 1 and span.start for size, span in zip(tensor.shape, box, strict=False)):
        target.add_(part)
    else:
        target.copy_(part)
