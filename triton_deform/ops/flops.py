"""What `torch.utils.flop_counter` counts. As for PyTorch's own attention, that is the weighted sums alone."""

from types import ModuleType
from typing import Any

import torch
import wrapt
from torch import Tensor

from triton_deform.checks import describe
from triton_deform.geometry import in_image
from triton_deform.ops.library import unpack
from triton_deform.problem import Needs


def _forward(*arguments: Any, out_val: Any = None) -> int:
    """A multiplication and an addition for each channel of each pixel that a sample reads."""
    tensors, options = unpack(arguments)
    problem = describe(tensors, options)
    samples = problem.batch * problem.views * problem.queries * problem.samples
    has_data = type(tensors.offsets) in (Tensor, torch.nn.Parameter) and not tensors.offsets.is_meta
    if has_data and tensors.visible is not None:  # Without data, every camera counts.
        samples = int(tensors.visible.sum()) * problem.samples
    elif has_data and problem.traits.locations == "shared":
        samples = int(in_image(tensors.offsets).sum()) * len(problem.points)
    return 2 * samples * problem.heads * (1 if problem.discrete else 4) * problem.channels


def _backward(grad_out: Tensor, needs: list[bool], *arguments: Any, out_val: Any = None) -> int:
    """The value's gradient repeats the forward's work, and so do the other gradients together."""
    wanted = Needs._make(needs)
    return _forward(*arguments) * (wanted.value + wanted.points)


def _register(flop_counter: ModuleType) -> None:
    flop_counter.register_flop_formula(torch.ops.triton_deform.attend, get_raw=True)(_forward)
    flop_counter.register_flop_formula(torch.ops.triton_deform.attend_backward, get_raw=True)(_backward)


# Importing the counter here would import Triton, before the caller has had the chance to set TRITON_INTERPRET.
wrapt.register_post_import_hook(_register, "torch.utils.flop_counter")
