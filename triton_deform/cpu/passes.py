"""Both passes, chunk by chunk, for tensors with `Problem.canonical` axes. Every query meets every view here."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_deform.cpu.chunks import Box, boxes, deposit, piece
from triton_deform.cpu.points import Placement, softmax, softmax_gradient
from triton_deform.cpu.sampler import Sampler
from triton_deform.problem import Gradients, Needs, Tensors


class _Operands(NamedTuple):
    """A call's tensors, with the axes (B, views, M) first."""

    value: Tensor
    origins: Tensor
    steps: Tensor
    offsets: Tensor
    logits: Tensor


class Passes:
    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self.placement, self.dtype = sampler, Placement(sampler), sampler.dtype

    def forward(self, tensors: Tensors) -> Tensor:
        """The sum over the views, (B, Q, M·D), in the dtype of the sums."""
        operands, (batch, queries, heads) = self._operands(tensors), tensors.logits.shape[:3]
        out = tensors.value.new_empty((batch, queries, heads * tensors.value.shape[4]), dtype=self.dtype)
        by_head = _by_head(out, heads)
        for maps, box in self._chunks(operands, load=True):
            deposit(by_head, box, self.sampler.sample(maps, *self._points(operands, box)))
        return out

    def backward(
        self, tensors: Tensors, grad_out: Tensor, share: Tensor | None, needs: Needs, grad_value: Tensor | None
    ) -> Gradients:
        """Fill `grad_value`, if given, and return the gradients of the references, the offsets and the logits.

        `grad_out` (B, Q, M·D) times any `share` (B, Q, 1) is the gradient of the sum over the views.
        """
        operands, problem = self._operands(tensors), self.sampler.problem
        grad_out, share = _by_head(grad_out, problem.heads), None if share is None else _by_head(share, 1)
        grad_planes = None if grad_value is None else grad_value.transpose(2, 3)
        new = Tensor.new_zeros if problem.discrete else Tensor.new_empty  # Discrete positions have no gradient.
        grad_offsets = new(tensors.offsets, tensors.offsets.shape, dtype=self.dtype) if needs.offsets else None
        grad_logits = tensors.logits.new_empty(tensors.logits.shape, dtype=self.dtype) if needs.logits else None
        grad_origins = new(operands.origins, operands.origins.shape) if needs.references else None
        grad_steps = new(operands.steps, operands.steps.shape) if needs.references and problem.box else None
        # An infinite factor puts a sample outside the map, and the other factor's gradient is then 0 and not 0 · inf.
        steps = operands.steps.nan_to_num(0, 0, 0) if problem.box else operands.steps

        for maps, box in self._chunks(operands, load=needs.points):
            positions, weights = self._points(operands, box)
            if problem.window is not None:  # DCN's own kernels give no gradient to a tap at exactly -1.
                positions.masked_fill_(positions == self.placement.shift - 0.5 * self.placement.pixel_step, -torch.inf)
            grad = piece(grad_out, box)
            if grad.dtype != self.dtype:
                grad = grad.to(self.dtype)
            if share is not None:
                grad = grad * piece(share, box)
            target = None if grad_planes is None else piece(grad_planes, box[:3])
            again = bool(box and box[3].start)  # An earlier chunk of queries has written to these planes.
            grad_positions, grad_weights = self.sampler.differentiate(maps, positions, weights, grad, target, again)
            if grad_logits is not None and grad_weights is not None:
                if problem.traits.softmax:
                    softmax_gradient(weights, grad_weights)
                deposit(grad_logits.transpose(1, 3), box, grad_weights)
            if grad_positions is None:
                continue
            if grad_origins is not None:
                deposit(grad_origins, box, grad_positions)
            if grad_steps is not None:
                deposit(grad_steps, box, grad_positions * piece(operands.offsets, box).nan_to_num(0, 0, 0))
            if grad_offsets is not None:
                deposit(grad_offsets.transpose(1, 3), box, grad_positions.mul_(_own(steps, box)))
        grad_references = None if grad_origins is None else self.placement.reference_gradient(grad_origins, grad_steps)
        return grad_references, grad_offsets, grad_logits

    def _operands(self, tensors: Tensors) -> _Operands:
        origins, steps = self.placement.origins_and_steps(tensors.references)
        offsets, logits = tensors.offsets.transpose(1, 3), tensors.logits.transpose(1, 3)
        return _Operands(tensors.value.transpose(2, 3), origins, steps, offsets, logits)

    def _chunks(self, operands: _Operands, load: bool) -> Iterator[tuple[Any, Box]]:
        """Each chunk's box, with its planes as the sampler has loaded them."""
        planes, queries = operands.value.shape[:3], operands.logits.shape[3]
        most_planes, most_queries = self.sampler.chunk_size(queries)
        maps = None
        if planes.numel() <= most_planes and queries <= most_queries:
            yield self.sampler.load(operands.value, maps) if load else None, ()
            return
        for group in boxes(planes, most_planes):
            maps = self.sampler.load(piece(operands.value, group), maps) if load else None
            for span in boxes((queries,), most_queries):
                yield maps, group + span

    def _points(self, operands: _Operands, box: Box) -> tuple[Tensor, Tensor]:
        """A chunk's positions and weights."""
        weights, offsets = piece(operands.logits, box), piece(operands.offsets, box)
        if self.sampler.problem.traits.softmax:
            weights = softmax(weights, self.dtype)
        elif weights.dtype != self.dtype:
            weights = weights.to(self.dtype)
        positions = weights.new_empty((*weights.shape, 2))
        torch.addcmul(_own(operands.origins, box), offsets, _own(operands.steps, box), out=positions)
        return positions, weights


def _own(origins_or_steps: Tensor, box: Box) -> Tensor:
    return origins_or_steps if origins_or_steps.dim() == 2 else piece(origins_or_steps, box)


def _by_head(rows: Tensor, heads: int) -> Tensor:
    """(B, Q, M·D) as (B, 1, M, Q, D)."""
    return rows.view(rows.shape[0], 1, rows.shape[1], heads, -1).transpose(2, 3)
