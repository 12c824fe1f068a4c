"""From references, offsets and logits to a sampler's positions and weights, and the gradients' way back.

Every operator places a sample at `origin + offset · step`. Neither origins nor steps depend on the head.
"""

import torch
from torch import Tensor

from triton_deform.cpu.sampler import Sampler, for_each_point
from triton_deform.geometry import tap_positions

FEW_LOGITS = 2**12  # Up to here, one slow operation beats several fast ones.


class Placement:
    """The constants that place samples in one sampler's coordinates."""

    def __init__(self, sampler: Sampler) -> None:
        problem, dtype = sampler.problem, sampler.dtype
        self.problem, self.scale = problem, sampler.scale
        self.shift = torch.full_like(self.scale, sampler.shift)
        # The step of an offset that counts pixels, and of one that counts a box of size 1.
        self.pixel_step = self.scale / for_each_point(problem, [shape[::-1] for shape in sampler.shapes], dtype)
        self.box_step = self.scale * for_each_point(
            problem, [[problem.offset_scale / n] for n in problem.points], dtype
        )
        # The reference that each point starts from, and the points that start from each reference.
        by_anchor = problem.traits.anchored
        sources = [
            point % problem.anchors if by_anchor else level
            for level, count in enumerate(problem.points)
            for point in range(count)
        ]
        self.sources = torch.tensor(sources, device=problem.device)
        self.references = problem.reference_count

    def origins_and_steps(self, references: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each is (B, views, 1, Q, K, 2), or (K, 2) if all queries share it."""
        if (window := self.problem.window) is not None:
            taps = tap_positions(
                window, self.problem.queries, self.problem.grid[1], self.problem.offset_scale, self.scale
            )
            origins = self.shift.addcmul(taps.add_(0.5), self.pixel_step)
            return origins[None, None, None], self.pixel_step * self.problem.offset_scale
        if references is None:
            return self.shift, self.scale
        references = references.unsqueeze(2).to(self.scale.dtype)
        if self.references > 1:
            references = references.index_select(4, self.sources)
        if not self.problem.box:
            return self.shift.addcmul(references, self.scale), self.pixel_step
        centres, sizes = references.split_with_sizes((2, 2), -1)
        return self.shift.addcmul(centres, self.scale), sizes * self.box_step

    def reference_gradient(self, grad_origins: Tensor, grad_steps: Tensor | None) -> Tensor:
        """(B, views, Q, L or Z, 2 or 4)"""
        grad = grad_origins * self.scale
        if grad_steps is not None:
            grad = torch.cat([grad, grad_steps * self.box_step], -1)
        return torch.stack([grad[:, :, 0, :, self.sources == row].sum(3) for row in range(self.references)], 3)


def softmax(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """For many logits, this is several times faster than `Tensor.softmax` over a short axis."""
    if logits.numel() <= FEW_LOGITS or logits.shape[-1] >= 16:
        return logits.softmax(-1, dtype)
    planes = logits.movedim(-1, 0).to(dtype, copy=True, memory_format=torch.contiguous_format)
    planes.sub_(planes.amax(0)).exp_()
    return planes.div_(planes.sum(0)).movedim(0, -1)


def softmax_gradient(weights: Tensor, grad_weights: Tensor) -> Tensor:
    """It overwrites `grad_weights`."""
    return grad_weights.mul_(weights).addcmul_(weights, grad_weights.sum(-1, keepdim=True), value=-1)
