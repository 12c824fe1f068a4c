"""Which classes are deformable layers."""

import inspect
import re
from types import FunctionType
from typing import Any

from triton_deform.integrations.reading import is_host_code, names_in, reached_from_forward
from triton_deform.integrations.sampler_trials import ENTRY_POINTS, may_be_sampler, samples_itself

_ATTENTION = re.compile(r"Deform(able)?Att(n|ention)\w{0,2}$")
_SUMS = frozenset({"sum", "einsum", "matmul", "bmm", *ENTRY_POINTS})
# What other deformable layers compute, by their names, and the extension whose stand-in serves each.
_OTHERS = {
    re.compile(r"Geometr(y|ic)KernelAttention$"): ("geometric kernel attention", "GeometricKernelAttention"),
    re.compile(r"DeformableFeatureAggregation$"): ("deformable aggregation", "deformable_aggregation_ext"),
    re.compile(r"^DCNv3"): ("deformable convolution", "DCNv3"),
    re.compile(r"^DCNv4"): ("deformable convolution", "DCNv4"),
    re.compile(r"^FlashDeformAttn$"): ("FlashDeformAttn", "DCNv4"),
    re.compile(r"^DCNv\d|Deform(able)?Conv(\dd)?(Pack)?$"): ("deformable convolution", None),
}


def other_operator(host: type) -> tuple[str, str | None] | None:
    """What the layer computes and its extension, if it is deformable but not this attention."""
    names = [base.__name__ for base in host.__mro__]
    return next((other for pattern, other in _OTHERS.items() if any(map(pattern.search, names))), None)


def is_attention(host: type) -> bool:
    """Whether the class has the name or builds the parts of deformable attention."""
    if any(_ATTENTION.search(base.__name__) for base in host.__mro__):
        return True
    names = {name for function in _constructors(host) for name in names_in(function)}
    return not names.isdisjoint(("sampling_offsets", "deformable_attention"))


def may_sample(host: Any) -> bool:
    """Whether the class may call a sampler, whatever its own name and those of its parts."""
    named = [function.__globals__.get(name) for function in _constructors(host) for name in names_in(function)]
    functions = [*filter(inspect.isfunction, named), *reached_from_forward(host)]
    return any(_samples_and_sums(function) and may_be_sampler(function) for function in functions)


def _samples_and_sums(function: FunctionType) -> bool:
    """Losses, warps and augmentations call `grid_sample` too, but do not add the samples up."""
    return samples_itself(function) and not _SUMS.isdisjoint(names_in(function))


def _constructors(host: type) -> list[FunctionType]:
    found = (
        inspect.unwrap(vars(base)["__init__"])
        for base in host.__mro__
        if is_host_code(base) and "__init__" in vars(base)
    )
    return [function for function in found if inspect.isfunction(function)]
