"""Prove that a kind computes what a host's layer does, and give its forward the host's signature.

Both run on a twin, which has the layer's class and settings, and new random fp64 weights on the CPU. So the proof holds
whatever the real weights are and wherever they live, and the real layer never runs.
"""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

import torch
from torch import nn

from triton_deform.functional import Backend
from triton_deform.integrations.branches import Moves, check_branches, recording
from triton_deform.integrations.classes import host_of, switched_class
from triton_deform.integrations.kinds import PROJECTIONS, Forward, Kind, Unsupported, noise
from triton_deform.integrations.probing import compare, failure, results
from triton_deform.integrations.reading import content, forward_of, is_host_code, original, reached
from triton_deform.integrations.redirecting import Redirection, copy_function, is_sampler
from triton_deform.integrations.screening import screen

_WIDTHS = ("in_features", "out_features")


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


def prove(layer: nn.Module, kind: Kind) -> None:
    """Raise `Unsupported` unless `kind` gives the layer's results and gradients on every call that it accepts."""
    try:
        functions: dict[nn.Module, list[FunctionType]] = {}
        twin = _twin(layer, kind, inspect.unwrap(forward_of(host_of(layer))), functions)
        own = functions.pop(layer)
        inner = [function for some in functions.values() for function in some if function not in own]
        check_branches(_try_calls(twin, kind, own + inner), kind.pins, kind.names, inner)
    except Exception as error:  # A host's code may raise anything.
        raise failure("forward", error) from (None if isinstance(error, Unsupported) else error)


def fused_forward(layer: nn.Module, kind: Kind, backend: Backend, otherwise: Forward) -> Forward:
    """The host's forward with `kind` inside its decorators. `otherwise` gets the calls that are not proved."""
    decorated = forward_of(host_of(layer))
    host, compute, proven = inspect.unwrap(decorated), kind.forward, pinned_state(layer, kind)
    names, ours = tuple(_arguments(host)), _arguments(compute)
    used = tuple(name for name in names if name in ours)
    takes_any = inspect.getfullargspec(host).varkw is not None

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if len(args) > len(names):
            raise TypeError(f"forward() takes at most {len(names)} arguments, got {len(args)}")
        for name in kwargs:
            if name in names[: len(args)] or not (takes_any or name in names):
                raise TypeError(f"forward() got an unexpected or repeated argument {name!r}")
        if pinned_state(self, kind) == proven and not is_observed(self, kind):
            given = dict(zip(names[: len(args)], args, strict=True), **kwargs)
            result = compute(self, backend=backend, **{name: given[name] for name in used if name in given})
            if result is not None:
                return result
        return otherwise(self, *args, **kwargs)

    forward.__doc__ = host.__doc__
    vars(forward)["__signature__"] = inspect.signature(host)
    return _decorated_like(decorated, forward)


def pinned_state(layer: nn.Module, kind: Kind) -> list[Any]:
    """What the proof relied on, and users may change later."""
    state: list[Any] = []
    for part in _parts(layer, kind):
        if part is not layer:
            state.append(host_of(part))
        for name in kind.pins:
            item = getattr(part, name, None)
            state += [item.func, *item.args, *item.keywords.values()] if isinstance(item, functools.partial) else [item]
    return state


def is_observed(layer: nn.Module, kind: Kind) -> bool:
    """Whether the submodule that fusing would bypass has hooks, or a forward of its own."""
    for part in _parts(layer, kind)[1:]:
        if part._forward_hooks or part._forward_pre_hooks or part._backward_hooks or part._backward_pre_hooks:
            return True
        if "forward" in part.__dict__:
            return True
    return False


def widths(projection: nn.Module) -> tuple[int, int] | None:
    """Those of a linear layer, which may be quantised, sharded or inside an adapter."""
    sized: list[Any] = [part for part in projection.modules() if all(hasattr(part, name) for name in _WIDTHS)]
    last = 0 if hasattr(projection, "out_features") else -1
    return (sized[0].in_features, sized[last].out_features) if sized else None


def _parts(layer: nn.Module, kind: Kind) -> list[nn.Module]:
    inner = layer._modules.get(kind.absorbs) if kind.absorbs else None
    return [layer] if inner is None else [layer, inner]


def _try_calls(twin: nn.Module, kind: Kind, functions: list[FunctionType]) -> Moves:
    host = forward_of(type(twin))
    theirs, ours = _arguments(host), _arguments(kind.forward)
    parameters, moves, compared = dict(twin.named_parameters()), Moves(), False

    def fused(**call: Any) -> Any:
        return kind.forward(twin, backend="torch", **{name: call[name] for name in call if name in ours})

    for offered in kind.calls(twin):
        call = {name: item for name, item in offered.items() if name in theirs}
        actual = results(fused, call, parameters)
        # A call that the kind declines will run the host's code, whatever that does. It still shows a branch.
        with recording(functions, moves), suppress(*[] if actual else [Exception]):
            expected = results(functools.partial(host, twin), call, parameters)
        if actual:
            compare("forward", actual, expected)
            compared = True
    if not (compared and moves):
        raise Unsupported("forward() has settings that no fused operator serves")
    return moves


def _twin(layer: nn.Module, kind: Kind, forward: Forward, functions: dict[nn.Module, list[FunctionType]]) -> nn.Module:
    """A twin that runs `forward` on our samplers. The host's code around those is screened and added to `functions`."""
    host = host_of(layer)
    redirection = Redirection(layer, host, None)
    if redirection.doubts:
        raise Unsupported(redirection.doubts[0])
    for name in (*redirection.held, *(name for name in kind.pins if callable(vars(layer).get(name)))):
        if name not in kind.pins or not is_sampler(getattr(layer, name)):
            raise Unsupported(f"forward() uses `{name}`")
    overrides = redirection.overrides
    overrides[host]["forward"] = redirection.redirected(forward, is_method=True)
    classes = [{**vars(base), **overrides.get(base, {})} for base in host.__mro__ if is_host_code(base)]
    functions[layer] = list(filter(is_host_code, reached([overrides[host]["forward"]], classes, skip=kind.names)))
    for function in functions[layer]:
        screen(function, kind.names, layer)
    twin = object.__new__(switched_class(host, overrides, "torch"))
    nn.Module.__init__(twin)
    vars(twin).update({name: item for name, item in vars(layer).items() if name not in vars(twin)})
    for name, buffer in layer.named_buffers(recurse=False):
        twin.register_buffer(name, noise(*buffer.shape))
    for name, child in layer._modules.items():
        if child is not None and name in PROJECTIONS:
            twin.add_module(name, _linear(name, child))
        elif name == "dropout":
            twin.add_module(name, nn.Softsign())  # It shows where dropout is applied.
        elif child is not None and name == kind.absorbs:
            twin.add_module(name, _twin(child, kind, forward_of(host_of(child)), functions))
    return twin


class _Projection(nn.Sequential):
    """A linear layer that can only be called. A host that reads its `weight` would bypass hooks that we run."""

    in_features: int


def _linear(name: str, projection: nn.Module) -> nn.Module:
    if (sizes := widths(projection)) is None:
        raise Unsupported(f"its `{name}` is not a linear layer")
    linear = nn.Linear(*sizes, dtype=torch.float64)
    if name == "sampling_offsets":
        with torch.no_grad():
            linear.bias[::5] *= 10 * linear.in_features**0.5  # Some points go far, as trained ones do.
    twin = _Projection(linear)
    twin.in_features = linear.in_features
    return twin


def _arguments(forward: Forward) -> dict[str, Any]:
    """The default of each ordinary argument after the layer."""
    _, *parameters = inspect.signature(forward).parameters.values()
    return {item.name: item.default for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD}


def _decorated_like(host: Any, forward: Callable[..., Any]) -> Forward:
    """Put the host's decorators, such as mmcv's `force_fp32`, around `forward`."""
    host = original(host)
    inner = getattr(host, "__wrapped__", None)
    if inner is None:
        return forward
    cells = getattr(host, "__closure__", None) or ()
    if not any(content(cell) is inner for cell in cells):
        raise Unsupported("forward() has a decorator that cannot be carried over")
    forward = _decorated_like(inner, forward)
    closure = tuple(CellType(forward) if content(cell) is inner else cell for cell in cells)
    return functools.update_wrapper(copy_function(host, host.__code__, closure), forward)
