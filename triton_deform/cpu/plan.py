"""Both passes as weighted bags of rows.

A query's output is a bag of the value's rows. The value gradient is the transposed product: with the samples sorted by
pixel, a pixel's gradient is a bag of `grad_output` rows. No sum depends on scheduling, so the backend is deterministic.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from triton_deform.cpu.maps import BORDER, BorderedMaps, Reader
from triton_deform.problem import SCA, Gradients, Needs, Problem, Tensors, reference_gradient

CHUNK_SAMPLES = 2**17  # The temporaries of this many samples stay in a CPU's cache.
RADIX_KEYS = 2**15  # From this many keys on, torch sorts by radix on a CPU, several times faster.

Rows = tuple[Any, Any]  # Indexes the (B, Q) axes and leaves two axes: a pair of slices or of index tensors.


class _Samples(NamedTuple):
    """The samples of some queries in one view, each (b, q, M·K)."""

    cell: Tensor  # of the top left corner
    fx: Tensor
    fy: Tensor
    weight: Tensor


class TorchPlan:
    def __init__(self, problem: Problem) -> None:
        assert problem.shapes is not None
        self.problem, self.dtype, self.maps = problem, problem.compute_dtype, BorderedMaps(problem)
        self.index_dtype = self.maps.index_dtype

        def each_sample(values: list[Any], dtype: torch.dtype) -> Tensor:
            repeated = [item for item, count in zip(values, problem.points, strict=True) for _ in range(count)]
            return torch.tensor(repeated * problem.heads, dtype=dtype, device=problem.device)

        heads = torch.arange(problem.heads, dtype=self.index_dtype, device=problem.device)
        self.pitch = each_sample(self.maps.pitches, self.index_dtype) * problem.heads
        self.origin = each_sample(self.maps.origins, self.index_dtype) * problem.heads
        self.origin += heads.repeat_interleave(problem.samples)
        self.size = each_sample([shape[::-1] for shape in problem.shapes], self.dtype).T.contiguous()[:, None, None]
        self.box_step = each_sample([problem.offset_scale / count for count in problem.points], self.dtype)
        # The reference that each sample starts from.
        sources = [
            point % problem.anchors if problem.operator == SCA else level
            for level, count in enumerate(problem.points)
            for point in range(count)
        ]
        self.source = torch.tensor(sources, device=problem.device)

    def forward(self, tensors: Tensors) -> Tensor:
        problem, tensors = self.problem, self.problem.canonical(tensors)
        out = torch.empty(problem.output_shape, dtype=self.dtype, device=problem.device)
        if problem.views > 1 or tensors.visible is not None:
            out.zero_()
        share = self._share(tensors)
        for (group, view), read in zip(self.maps.groups(), self.maps.readers(tensors.value), strict=True):
            for rows in self._chunks(tensors, group, view):
                samples = self._samples(tensors, group, view, rows)
                weight = samples.weight if share is None else samples.weight * share[rows]
                total = None
                for cell, factor in zip(self._corners(samples), self._factors(samples, weight), strict=True):
                    (table, cell), factor = read(cell), factor.view(-1, problem.samples)
                    bag = F.embedding_bag(cell.view_as(factor), table, mode="sum", per_sample_weights=factor)
                    total = bag if total is None else total.add_(bag)
                assert total is not None
                total = total.view(*weight.shape[:2], -1)
                if problem.views > 1:
                    out[rows] += total
                else:
                    out[rows] = total
        return out.to(tensors.value.dtype)

    def backward(self, tensors: Tensors, grad_out: Tensor, needs: Needs) -> Gradients:
        inputs, tensors = tensors.differentiable, self.problem.canonical(tensors)
        problem, share = self.problem, self._share(tensors)
        grads = [None] + [
            tensor.new_zeros(tensor.shape, dtype=self.dtype) if need and tensor is not None else None
            for tensor, need in (
                (tensors.references, needs.references),
                (tensors.offsets, needs.offsets),
                (tensors.logits, needs.logits),
            )
        ]
        readers = self.maps.readers(tensors.value) if needs.points else iter(())
        # The value's rows, and a spare pixel that takes what lands on a border.
        spare = tensors.value.numel() // problem.channels
        grad_rows = self.size.new_zeros(spare + problem.heads, problem.channels) if needs.value else None
        for group, view in self.maps.groups():
            read = next(readers, None)
            planes = range(group.start * problem.views + view, group.stop * problem.views, problem.views)
            locate = None if grad_rows is None else self.maps.locator(planes, spare)
            for rows in self._chunks(tensors, group, view):
                samples, grad = self._samples(tensors, group, view, rows), grad_out[rows].to(self.dtype)
                grad = (grad if share is None else grad * share[rows]).contiguous().view(-1, problem.channels)
                if read is not None:
                    self._point_gradients(tensors, view, rows, samples, self._dots(read, grad, samples), grads)
                if grad_rows is not None and locate is not None:
                    self._scatter(grad_rows, locate, grad, samples)
        grads[0] = None if grad_rows is None else grad_rows[:spare]
        return tuple(
            None if grad is None or given is None else finish(given, grad)
            for given, grad, finish in zip(inputs, grads, (_like, reference_gradient, _like, _like), strict=True)
        )

    def _share(self, tensors: Tensors) -> Tensor | None:
        """Each view's part in a query's mean, (B, Q, 1), or None where there is one view."""
        problem = self.problem
        if problem.views == 1:
            return None
        if tensors.visible is not None:
            return tensors.visible.sum(1)[..., None].to(self.dtype).reciprocal()
        return self.size.new_full((), 1 / problem.views).expand(problem.batch, problem.queries, 1)

    def _chunks(self, tensors: Tensors, group: slice, view: int) -> Iterator[Rows]:
        count = max(1, CHUNK_SAMPLES // (self.problem.heads * self.problem.samples))
        if tensors.visible is not None:
            seen = tensors.visible[group, view].nonzero()
            for first in range(0, len(seen), count):
                batch, query = seen[first : first + count].T
                yield (batch + group.start)[None], query[None]
            return
        step = max(1, count // self.problem.queries)
        for first in range(group.start, group.stop, step):
            for query in range(0, self.problem.queries, count):
                yield slice(first, min(first + step, group.stop)), slice(query, query + count)

    def _planes(self, pairs: Tensor) -> Tensor:
        """(b, q, M, K, 2) as a new (2, b, q, M·K): arithmetic is vectorised only along a long last axis."""
        planes = pairs.movedim(-1, 0)
        return planes.new_empty(planes.shape, dtype=self.dtype).copy_(planes).flatten(3)

    def _references(self, references: Tensor, view: int, rows: Rows) -> Tensor:
        """Each sample's reference, (2 or 4, b, q, M·K or 1)."""
        own = references[:, view][rows].movedim(-1, 0).to(self.dtype)
        return own if own.shape[-1] == 1 else own[..., self.source].repeat(1, 1, 1, self.problem.heads)

    def _samples(self, tensors: Tensors, group: slice, view: int, rows: Rows) -> _Samples:
        problem, frame = self.problem, view % self.problem.frames
        xy = self._planes(tensors.offsets[:, :, :, frame][rows])
        weight = tensors.logits[:, :, :, frame][rows].to(self.dtype)
        if tensors.references is None:
            xy.mul_(self.size)
        else:
            weight = _softmax(weight)
            reference = self._references(tensors.references, view, rows)
            if problem.box:
                xy.mul_(self.box_step).mul_(reference[2:]).add_(reference[:2]).mul_(self.size)
            else:
                xy.addcmul_(reference, self.size)
        if problem.discrete:
            corner = xy.add_(0.5).nan_to_num_(0).clamp_min_(0).clamp_max_(self.size - 1)
        else:
            corner = xy.sub_(0.5).nan_to_num_(-BORDER).clamp_min_(-BORDER).clamp_max_(self.size).floor()
            xy.sub_(corner)
        x, y = corner.to(self.index_dtype)
        cell = y.mul_(self.pitch).add_(x, alpha=problem.heads).add_(self.origin)
        if group.stop - group.start > 1:
            batch = torch.arange(problem.batch, dtype=self.index_dtype, device=problem.device)[rows[0]] - group.start
            cell += batch.view(len(cell), -1, 1) * (self.maps.area * problem.heads)
        return _Samples(cell, xy[0], xy[1], weight.flatten(2).contiguous())

    def _corners(self, samples: _Samples) -> list[Tensor]:
        cell = samples.cell
        if self.problem.discrete:
            return [cell]
        below = cell + self.pitch
        return [cell, cell + self.problem.heads, below, below + self.problem.heads]

    def _factors(self, samples: _Samples, weight: Tensor) -> list[Tensor]:
        if self.problem.discrete:
            return [weight]
        low = weight * samples.fy
        top = weight - low
        top_right, low_right = top * samples.fx, low * samples.fx
        return [top.sub_(top_right), top_right, low.sub_(low_right), low_right]

    def _dots(self, read: Reader, grad: Tensor, samples: _Samples) -> list[Tensor]:
        """`grad · corner` for each corner, by ATen's gathered dot product, which stores no gathered row."""
        bags = torch.arange(len(grad), dtype=self.index_dtype, device=grad.device)
        firsts, owners = bags * self.problem.samples, bags[:, None].repeat(1, self.problem.samples).view(-1)
        dot = torch.ops.aten._embedding_bag_per_sample_weights_backward
        return [dot(grad, *read(cell.flatten()), firsts, owners, 0).view_as(cell) for cell in self._corners(samples)]

    def _point_gradients(
        self, tensors: Tensors, view: int, rows: Rows, samples: _Samples, dots: list[Tensor], grads: list[Tensor | None]
    ) -> None:
        """Add these queries' part to the gradients of the references, offsets and logits."""
        problem, frame = self.problem, view % self.problem.frames
        _, grad_references, grad_offsets, grad_logits = grads
        shape = (*samples.cell.shape[:2], problem.heads, problem.samples)
        if problem.discrete:
            grad_weight = dots[0]
        else:
            top_slope, low_slope = dots[1].sub_(dots[0]), dots[3].sub_(dots[2])
            top = dots[0].addcmul_(top_slope, samples.fx)
            slope_y = dots[2].addcmul_(low_slope, samples.fx).sub_(top)
            grad_weight = top.addcmul_(slope_y, samples.fy)
            grad_xy = torch.stack([top_slope.lerp_(low_slope, samples.fy), slope_y]).mul_(samples.weight)
            if tensors.references is None or problem.box:
                grad_xy.mul_(self.size)
            if grad_references is not None:
                if problem.box:
                    offsets = self._planes(tensors.offsets[:, :, :, frame][rows]).nan_to_num_(0, 0, 0)
                    parts = torch.cat([grad_xy, grad_xy * offsets * self.box_step])
                else:
                    parts = grad_xy * self.size
                total = parts.new_zeros(*shape[:2], *grad_references.shape[3:])
                total.index_add_(2, self.source, parts.view(-1, *shape).sum(3).movedim(0, -1))
                grad_references[:, view][rows] = total
            if grad_offsets is not None:
                if problem.box:
                    assert tensors.references is not None
                    grad_xy *= self._references(tensors.references, view, rows)[2:].nan_to_num(0, 0, 0) * self.box_step
                for axis in range(2):
                    grad_offsets[:, :, :, frame, :, axis][rows] += grad_xy[axis].view(shape)
        if grad_logits is not None:
            grad_weight = grad_weight.view(shape)
            if tensors.references is not None:
                weight = samples.weight.view(shape)
                grad_weight.mul_(weight).addcmul_(weight, grad_weight.sum(-1, keepdim=True), value=-1)
            grad_logits[:, :, :, frame][rows] += grad_weight

    def _scatter(self, grad_rows: Tensor, locate: Callable[[Tensor], Tensor], grad: Tensor, samples: _Samples) -> None:
        cells, order = _sort(samples.cell.flatten())
        counts = cells.unique_consecutive(return_counts=True)[1]
        firsts = counts.cumsum(0).sub_(counts)
        owners = order.int().div_(self.problem.samples, rounding_mode="trunc")
        leaders, firsts = order.index_select(0, firsts), firsts.int()
        for cell, factor in zip(self._corners(samples), self._factors(samples, samples.weight), strict=True):
            factor = factor.flatten().index_select(0, order)
            bag = F.embedding_bag(owners, grad, firsts, mode="sum", per_sample_weights=factor)
            rows = locate(cell.flatten().index_select(0, leaders))
            grad_rows.index_copy_(0, rows, bag.add_(grad_rows.index_select(0, rows)))


def _sort(keys: Tensor) -> tuple[Tensor, Tensor]:
    """A stable sort, padded to a radix sort's size where that is the faster one."""
    count = len(keys)
    if RADIX_KEYS // 4 <= count < RADIX_KEYS:
        keys = torch.cat([keys, keys.max().expand(RADIX_KEYS - count)])
    keys, order = keys.sort(stable=True)
    return keys[:count], order[:count]


def _softmax(logits: Tensor) -> Tensor:
    """Several times faster than `Tensor.softmax` over a short axis."""
    if logits.shape[-1] >= 16:
        weights = (logits - logits.amax(-1, keepdim=True)).exp_()
        return weights.div_(weights.sum(-1, keepdim=True))
    planes = logits.movedim(-1, 0).clone(memory_format=torch.contiguous_format)
    planes.sub_(planes.amax(0)).exp_()
    return planes.div_(planes.sum(0)).movedim(0, -1)


def _like(given: Tensor, grad: Tensor) -> Tensor:
    return grad.view(given.shape).to(given.dtype)
