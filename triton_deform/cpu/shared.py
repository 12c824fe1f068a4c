"""Shared locations as one call of the plain operator for each camera, whose queries are the points in its image."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from triton_deform.cpu.maps import PassesBySampler
from triton_deform.cpu.passes import Passes
from triton_deform.geometry import in_image
from triton_deform.problem import PLAIN, Gradients, Needs, Problem, Tensors


class _Camera(NamedTuple):
    sample: int
    view: int
    points: Tensor  # those in its image, as indices into Q·P
    queries: Tensor  # of those points
    passes: Passes
    tensors: Tensors


class SharedLocationsPlan:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.dtype = problem, problem.compute_dtype
        self.plain = replace(problem, operator=PLAIN, batch=1, views=1, points=(1,) * len(problem.points))
        self.passes = PassesBySampler(self.plain)

    def forward(self, tensors: Tensors) -> Tensor:
        out = tensors.value.new_zeros(self.problem.output_shape, dtype=self.dtype)
        for camera in self._cameras(tensors, backward=False):
            out[camera.sample].index_add_(0, camera.queries, camera.passes.forward(camera.tensors)[0])
        return out.to(tensors.value.dtype)

    def backward(self, tensors: Tensors, grad_out: Tensor, needs: Needs) -> Gradients:
        value, _, locations, weights = tensors.differentiable
        grad_value = value.new_zeros(value.shape, dtype=self.dtype) if needs.value else None
        grad_locations = locations.new_zeros(locations.shape) if needs.offsets else None
        grad_weights = weights.new_zeros(weights.shape) if needs.logits else None
        for sample, view, points, queries, passes, own in self._cameras(tensors, backward=True):
            target = None if grad_value is None else grad_value[sample, view][None, None]
            grad = grad_out[sample].index_select(0, queries)[None]
            _, by_location, by_weight = passes.backward(own, grad, None, needs._replace(references=False), target)
            if grad_locations is not None and by_location is not None:
                total = by_location[0].flatten(1, 3).sum(1).to(locations.dtype)
                grad_locations[sample].flatten(0, 1)[:, view].index_copy_(0, points, total)
            if grad_weights is not None and by_weight is not None:
                by_level = by_weight[0, :, :, 0].transpose(1, 2).to(weights.dtype)
                grad_weights[sample].flatten(0, 1)[:, view].index_copy_(0, points, by_level)
        return None if grad_value is None else grad_value.to(value.dtype), None, grad_locations, grad_weights

    def _cameras(self, tensors: Tensors, backward: bool) -> Iterator[_Camera]:
        problem, seen = self.problem, in_image(tensors.offsets.to(self.dtype)).flatten(1, 2)
        for sample, view in seen.any(1).nonzero().tolist():
            points = seen[sample, :, view].nonzero()[:, 0]
            queries, own_points = points // problem.anchors, points % problem.anchors
            locations = tensors.offsets[sample, queries, own_points, view][None, :, None, None, None]
            weights = tensors.logits[sample, queries, own_points, view].transpose(1, 2)[None, :, :, None]
            own = Tensors(tensors.value[sample, view][None, None], None, locations.expand(*weights.shape, 2), weights)
            passes = self.passes.choose(replace(self.plain, queries=len(points)), backward)
            yield _Camera(sample, view, points, queries, passes, own)
