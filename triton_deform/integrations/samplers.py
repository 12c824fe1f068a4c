"""The plain operator with the signature of a host's sampler. A call unlike the trials goes to the host's own."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_deform.compat.functions import sample_any_layout
from triton_deform.functional import Backend
from triton_deform.integrations.joining import joined
from triton_deform.integrations.kinds import HOST_DEVICES, Call, Unsupported, is_autocast

# How hosts lay out the value, from and to our (B, S, M, D).
PIXELS_FIRST, PIXELS_LAST, BY_LEVEL = "(B, S, M, D)", "(B, M, D, S)", "a (B, M, D, H·W) for each level"
# Arguments that select a variant of the sampler, with the values that are tried.
OPTIONS = {"method": ("default", "discrete"), "value_shape": ("default", "reshape")}


class Form(NamedTuple):
    """What can be seen of a call's variant and layout."""

    options: tuple[str, ...]
    is_tensor: bool
    location_rank: int
    weight_rank: int


@dataclass
class Sampler:
    """A host's sampler, and what trial calls have shown about it."""

    name: str
    function: Callable[..., Tensor]
    parameters: list[str]
    defaults: Call
    roles: dict[str, str]  # the parameter that holds "value", "shapes", "locations", "weights" and so on
    layouts: dict[Form, str] = field(default_factory=dict)  # the value's, for each form that matched
    quirks: dict[tuple[str, ...], str] = field(default_factory=dict)  # why these options did not match
    dtype: torch.dtype | None = None  # the result's, if the inputs have no say in it
    autocast_dtype: torch.dtype | None = torch.float32  # the result's under autocast, unless the value decides
    is_compiled: bool = False  # An extension returns the value's dtype, where PyTorch's operators promote.

    @property
    def options(self) -> list[str]:
        return [name for name in OPTIONS if name in self.parameters]

    @property
    def constants(self) -> Call:
        """The arguments that we have no use for. The trials left them at their defaults."""
        return {name: item for name, item in self.defaults.items() if name not in (*self.roles.values(), *OPTIONS)}

    def check(self, keywords: Call) -> None:
        """Raise `Unsupported` if calls with these keywords will go to the host's own sampler."""
        given = self.defaults | keywords
        if quirk := self.quirks.get(tuple(given.get(name, "") for name in self.options)):
            raise Unsupported(quirk)
        for name in keywords:
            if not (
                keywords[name] in OPTIONS[name] if name in OPTIONS else _is_default(self.constants, name, keywords)
            ):
                raise Unsupported(f"{self.name}() is called with {name}={keywords[name]!r}")

    def replacement(self, backend: Backend, otherwise: Callable[..., Tensor]) -> Callable[..., Tensor]:
        parameters, defaults, roles = self.parameters, self.defaults, self.roles
        options, constants, expected = self.options, self.constants, sorted(parameters)
        layouts = [(tuple(form), layout) for form, layout in self.layouts.items()]
        dtype, autocast_dtype, is_compiled = self.dtype, self.autocast_dtype, self.is_compiled

        def sample(*args: Any, **kwargs: Any) -> Tensor:
            given = {**defaults, **dict(zip(parameters[: len(args)], args[: len(parameters)], strict=True)), **kwargs}
            if len(args) + len(kwargs) > len(parameters) or sorted(given) != expected:
                return otherwise(*args, **kwargs)
            inputs = {role: given[name] for role, name in roles.items()}
            value, locations, weights = inputs["value"], inputs["locations"], inputs["weights"]
            variant = tuple([given[name] for name in options])
            seen = variant, isinstance(value, Tensor), locations.dim(), weights.dim()
            matches = [layout for form, layout in layouts if form == seen]
            if (
                not matches
                or locations.device.type in HOST_DEVICES
                or not all([_is_default(constants, name, given) for name in constants])  # noqa: C419
                or (not torch.jit.is_tracing() and locations.shape[:3] != weights.shape[:3])  # The host may broadcast.
            ):
                return otherwise(*args, **kwargs)
            if matches[0] != PIXELS_FIRST:
                value = joined(value) if matches[0] == BY_LEVEL else value.permute(0, 3, 1, 2)
            if dtype is not None:
                value = value.to(dtype)
            shapes = inputs["shapes"] if inputs.get("sizes") is None else inputs["sizes"]
            discrete = "discrete" in variant
            output = sample_any_layout(
                value,
                shapes,
                locations.detach() if discrete else locations,  # An optimiser tells a gradient of None from zero.
                weights,
                inputs.get("points"),
                "discrete" if discrete else "bilinear",
                inputs.get("starts"),
                backend,
            )
            like = value.dtype if is_compiled else torch.promote_types(value.dtype, weights.dtype)
            if autocast_dtype is not None and like != torch.float64 and is_autocast(value):
                # Discrete sampling has no `grid_sample`, and autocast widens a sum only on a GPU.
                like = like if discrete and not value.is_cuda else autocast_dtype
            return output.to(dtype or like)

        return sample


def _is_default(constants: Call, name: str, given: Call) -> bool:
    if name not in constants:
        return True
    item, default = given[name], constants[name]
    return item == default if isinstance(item, (str, int, float)) else item is default
