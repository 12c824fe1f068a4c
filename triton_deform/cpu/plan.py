"""A call on the PyTorch backend: the mean over its views, and the gradients in their inputs' forms."""

from dataclasses import replace

from torch import Tensor

from triton_deform.cpu import cameras
from triton_deform.cpu.maps import PassesBySampler
from triton_deform.problem import Gradients, Needs, Problem, Tensors, reference_gradient


class TorchPlan:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.dtype = problem, problem.compute_dtype
        self.passes = PassesBySampler(problem)

    def forward(self, tensors: Tensors) -> Tensor:
        tensors = self.problem.canonical(tensors)
        if tensors.visible is None:
            out = self.passes.choose(self.problem, backward=False).forward(tensors)
        else:
            out = tensors.value.new_zeros(self.problem.output_shape, dtype=self.dtype)
            for group in cameras.split(tensors):
                group.add(
                    out[group.sample], self.passes.choose(self._sizes(group), backward=False).forward(group.tensors)
                )
        if (share := self._share(tensors)) is not None:
            out.mul_(share)
        return out if out.dtype == tensors.value.dtype else out.to(tensors.value.dtype)

    def backward(self, tensors: Tensors, grad_out: Tensor, needs: Needs) -> Gradients:
        inputs, tensors = tensors.differentiable, self.problem.canonical(tensors)
        share = self._share(tensors)
        grad_value = tensors.value.new_empty(tensors.value.shape, dtype=self.dtype) if needs.value else None
        run = self.passes.choose(self.problem, backward=True).backward if tensors.visible is None else self._by_camera
        grads = (grad_value, *run(tensors, grad_out, share, needs, grad_value))
        return tuple(
            None if grad is None or given is None else finish(given, grad)
            for given, grad, finish in zip(inputs, grads, (_like, reference_gradient, _like, _like), strict=True)
        )

    def _by_camera(
        self, tensors: Tensors, grad_out: Tensor, share: Tensor | None, needs: Needs, grad_value: Tensor | None
    ) -> Gradients:
        """Like `Passes.backward`."""
        assert tensors.visible is not None
        grad_references, *shared = totals = [
            tensor.new_zeros(tensor.shape, dtype=self.dtype) if need and tensor is not None else None
            for tensor, need in zip(tensors.differentiable[1:], needs[1:], strict=True)
        ]
        for group in cameras.split(tensors):
            grad, own_share = cameras.pick(grad_out[group.sample], group.queries), None
            if share is not None:  # Only several cameras can need padding.
                own_share = cameras.pick(share[group.sample], group.queries).masked_fill_(group.padding[..., None], 0)
            target = None if grad_value is None else grad_value[group.sample, group.cameras, None]
            passes = self.passes.choose(self._sizes(group), backward=True)
            own_references, *parts = passes.backward(group.tensors, grad, own_share, needs, target)
            for total, part in zip(shared, parts, strict=True):
                if total is not None and part is not None:
                    group.add(total[group.sample], part)
            if grad_references is not None and own_references is not None:
                own = zip(grad_references[group.sample, group.cameras], group.seen, own_references, strict=True)
                for total, seen, part in own:
                    total.index_copy_(0, seen, part[0, : len(seen)])
        if grad_value is not None:
            for sample, camera in (~tensors.visible.any(2)).nonzero().tolist():
                grad_value[sample, camera] = 0
        return tuple(totals)

    def _sizes(self, group: cameras.Cameras) -> Problem:
        return replace(self.problem, batch=group.queries.shape[0], views=1, queries=group.queries.shape[1])

    def _share(self, tensors: Tensors) -> Tensor | None:
        """Each view's part in a query's mean, (B, Q, 1) or (1, 1, 1), or None where there is one view."""
        if self.problem.views == 1:
            return None
        if tensors.visible is None:
            return tensors.value.new_full((1, 1, 1), 1 / self.problem.views, dtype=self.dtype)
        return tensors.visible.sum(1, dtype=self.dtype).clamp_min_(1).reciprocal_().unsqueeze(-1)


def _like(given: Tensor, grad: Tensor) -> Tensor:
    grad = grad.view(given.shape)
    return grad if grad.dtype == given.dtype else grad.to(given.dtype)
