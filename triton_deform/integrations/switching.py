"""The subclass that a switched layer becomes: the host's class with another `forward`.

Changing the class, and nothing in the instance, keeps parameters, hooks, `isinstance` checks and replicas intact.
"""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from torch import nn

from triton_deform.integrations import bevformer, deformable_detr, mmcv, transformers
from triton_deform.integrations.kinds import Kind, Unsupported

KINDS = {kind.name: kind for host in (deformable_detr, mmcv, bevformer, transformers) for kind in host.KINDS}
Forward = Callable[..., Any]


class Switched:
    """The mark of a switched layer."""

    _triton_deform: tuple[Any, str]  # the host's class and the kind's name

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Pickle finds classes by name, and this one is made at run time.
        return (restore, self._triton_deform, *super().__reduce_ex__(2)[2:])


def restore(host: Any, kind: str) -> nn.Module:
    """An empty switched layer. Saved models name this function."""
    return object.__new__(switched_class(host, kind))


@functools.cache
def switched_class(host: Any, kind: str) -> type[nn.Module]:
    forward = _decorated_like(host.forward, replacement(inspect.unwrap(host.forward), KINDS[kind]))
    # Wrapping policies and device maps match layers by their class's name.
    return type(host.__name__, (Switched, host), {"forward": forward, "_triton_deform": (host, kind)})


def fits(host: Forward, kind: Kind) -> bool:
    """Whether the host's forward takes all that `kind` needs, and nothing that it does not know."""
    ours, theirs = _arguments(kind.forward), _arguments(host)
    return (
        all(name in theirs for name, default in ours.items() if default is inspect.Parameter.empty)
        and all(
            name in kind.unused or (name in ours and (default is None or default is inspect.Parameter.empty))
            for name, default in theirs.items()
        )
        and not inspect.getfullargspec(host).varargs
        and not inspect.getfullargspec(host).kwonlyargs
    )


def replacement(host: Forward, kind: Kind) -> Forward:
    """`kind.forward` with the signature of the host's."""
    names, ours, compute = tuple(_arguments(host)), _arguments(kind.forward), kind.forward
    used = tuple(name for name in names if name in ours)
    takes_any = inspect.getfullargspec(host).varkw is not None

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if len(args) > len(names):
            raise TypeError(f"forward() takes at most {len(names)} arguments, got {len(args)}")
        for name in kwargs:
            if name in names[: len(args)] or not (takes_any or name in names):
                raise TypeError(f"forward() got an unexpected or repeated argument {name!r}")
        given = dict(zip(names, args, strict=False), **kwargs)
        return compute(self, **{name: given[name] for name in used if name in given})

    forward.__doc__ = host.__doc__
    vars(forward)["__signature__"] = inspect.signature(host)
    return forward


def _arguments(forward: Forward) -> dict[str, Any]:
    """The default of each ordinary argument after the layer."""
    _, *parameters = inspect.signature(forward).parameters.values()
    return {item.name: item.default for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD}


def _decorated_like(host: Forward, forward: Forward) -> Forward:
    """Put the host's decorators, such as mmcv's `force_fp32`, around `forward`."""
    inner = getattr(host, "__wrapped__", None)
    if inner is None:
        return forward
    cells = getattr(host, "__closure__", None) or ()
    if not any(cell.cell_contents is inner for cell in cells):
        raise Unsupported("its forward has a decorator that cannot be carried over")
    forward = _decorated_like(inner, forward)
    closure = tuple(CellType(forward) if cell.cell_contents is inner else cell for cell in cells)
    wrapper = FunctionType(host.__code__, host.__globals__, None, host.__defaults__, closure)
    wrapper.__kwdefaults__ = host.__kwdefaults__
    return functools.update_wrapper(wrapper, forward)
