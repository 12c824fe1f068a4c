"""Running a pass on seeded inputs that are laid out like a caller's, and checking its result."""

import functools
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_deform import workloads
from triton_deform.kernels.config import Config
from triton_deform.kernels.passes import build
from triton_deform.kernels.signature import Signature
from triton_deform.problem import Pass, Problem, Tensors

Trial = Callable[[], Any]
FOLD = 256  # numbers of a result for each number of its digest
PIECE = 2**20  # numbers that are digested at once


class Strided(NamedTuple):
    """How a tensor lies in memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int  # in elements, past a multiple of 16 bytes

    @classmethod
    def of(cls, tensor: Tensor) -> "Strided":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.data_ptr() % 16 // tensor.element_size())

    def holding(self, source: Tensor) -> Tensor:
        """`source` in this layout. Where the layout is broadcast, its first entry serves."""
        if source.dim() != len(self.shape):
            source = source.view(self.shape)
        if Strided.of(source) == self:
            return source
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        tensor = source.new_empty(self.misalignment + span).as_strided(self.shape, self.strides, self.misalignment)
        own = tuple(slice(size if stride else 1) for size, stride in zip(self.shape, self.strides, strict=True))
        tensor[own].copy_(source[own])
        return tensor


class Call(NamedTuple):
    """All that a search needs to run the kernels that a call will run. It holds none of the call's values."""

    problem: Problem  # with its level shapes
    signature: Signature | None = None  # The rest is left out for dense inputs and shapes on the host.
    layouts: tuple[Strided | None, ...] = ()
    level_tables: tuple[dict[str, Any] | None, ...] = (None, None)  # the dtype and device of each

    @classmethod
    def of(cls, problem: Problem, signature: Signature, tensors: Tensors) -> "Call":
        layouts = tuple(None if tensor is None else Strided.of(tensor) for tensor in tensors.batched)
        tables = tuple(
            None if table is None else {"dtype": table.dtype, "device": table.device} for table in tensors.level_tables
        )
        return cls(problem, signature, layouts, tables)

    def inputs(self) -> Tensors:
        tensors = list(workloads.inputs(self.problem).batched)
        for index, layout in enumerate(self.layouts):
            if layout is not None and (source := tensors[index]) is not None:
                tensors[index] = layout.holding(source)
        shapes = self.problem.shapes or ()
        starts = list(accumulate((height * width for height, width in shapes[:-1]), initial=0))
        pairs = zip((shapes, starts), self.level_tables, strict=True)
        return Tensors._make(tensors + [like and torch.tensor(rows, **like) for rows, like in pairs])


def trials(call: Call, pass_: Pass) -> Callable[[Config], Trial]:
    """The pass with each config. It writes only to buffers of its own."""
    problem, tensors, arguments = call.problem, call.inputs(), []
    signature = call.signature or Signature(problem, tensors)
    if pass_.backward:
        generator = torch.Generator(problem.device).manual_seed(1)
        arguments.append(tensors.value.new_empty(problem.output_shape).normal_(generator=generator))
    return lambda config: functools.partial(build(signature, config, pass_), tensors, *arguments)


class Digest(NamedTuple):
    """A result as short weighted sums, which differ about as much as results do and take little memory."""

    sums: Tensor
    tolerance: float  # Configs differ in the order of their sums.


def digests(result: Any) -> list[Digest]:
    """One for the output, or for each gradient."""
    found = []
    for tensor in [result] if isinstance(result, Tensor) else [part for part in result if part is not None]:
        weights = torch.arange(FOLD, dtype=torch.float32, device=tensor.device).square_().cos_()
        folded, rest = tensor.flatten().tensor_split([tensor.numel() // FOLD * FOLD])
        sums = [(piece * weights).sum(1) for piece in folded.view(-1, FOLD).split(PIECE // FOLD)]
        found.append(Digest(torch.cat([*sums, rest.float()]), max(2 * torch.finfo(tensor.dtype).eps, 1e-4)))
    return found


def agree(found: list[Digest], expected: list[Digest]) -> bool:
    """A NaN fails the comparison."""
    pairs = zip(found, expected, strict=True)
    return all(bool((ours.sums - right.sums).norm() <= right.tolerance * right.sums.norm()) for ours, right in pairs)
