"""Switch every deformable attention layer of the process.

The hosts' classes get dispatching methods, and no instance changes, so nothing of ours is ever pickled. A layer's depth
is decided at its first call, when its settings are final.
"""

import ctypes
import functools
import logging
from collections.abc import Iterator
from contextlib import ExitStack
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from triton_deform.checks import check_backend
from triton_deform.compat import passes
from triton_deform.compat.assigning import assign
from triton_deform.compat.installing import EXTENSIONS, install_until
from triton_deform.functional import Backend
from triton_deform.integrations.classes import Switched
from triton_deform.integrations.finding import is_attention, may_sample, other_operator
from triton_deform.integrations.reading import forward_owner, is_host_code, original, originals
from triton_deform.integrations.report import depth, why_skipped
from triton_deform.integrations.switching import Route, route_of
from triton_deform.ops import private

_log = logging.getLogger("triton_deform")


class _Session:
    """All that lasts from `enable` to `disable`."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.undo = backend, ExitStack()
        self.layers: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()  # the index of each one's route
        self.logged: set[str] = set()


_session: _Session | None = None
# Compiled code holds indices into this list, so it only grows. Entry 0 leaves a layer as it is.
_overrides: list[dict[type, dict[str, Any]]] = [{}]


def enable(*, backend: Backend = "auto") -> None:
    """Switch the deformable attention layers of every model in this process, as `patch` does for one.

    It covers hosts that are imported and models that are built before or after it, and it includes `compat.install()`.
    Pickles and exports hold the host's own layers. `disable` undoes it.
    """
    global _session
    check_backend(backend)
    if _session is not None and _session.backend == backend:
        return
    disable()
    _session = session = _Session(backend)
    install_until(session.undo, tuple(EXTENSIONS))
    assign(session.undo, passes, backend=backend)
    for host in set(_subclasses(nn.Module)):
        _watch(session, host)

    inherited = vars(nn.Module).get("__init_subclass__")

    def watch_subclass(host: type[nn.Module], /, **options: Any) -> None:
        (inherited.__get__(None, host) if inherited else super(nn.Module, host).__init_subclass__)(**options)
        _watch(session, host)

    assign(session.undo, nn.Module, __init_subclass__=classmethod(watch_subclass))


def disable() -> None:
    """Undo `enable`. Models that were given to `patch` stay switched."""
    global _session
    if _session is not None:
        _session.undo.close()
        _session = None


def _subclasses(base: type[nn.Module]) -> Iterator[type]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _watch(session: _Session, host: type) -> None:
    if is_host_code(host) and not issubclass(host, Switched) and (is_attention(host) or may_sample(host)):
        _dispatch(session, forward_owner(host), "forward")


def _dispatch(session: _Session, base: type, name: str) -> None:
    """Make a method of a host's class ask each layer's route what to run."""
    method = vars(base)[name]
    if not isinstance(method, FunctionType) or original(method) is not method or not is_host_code(base):
        return

    overrides, route_index, address_of = _overrides, _route_index, id

    def dispatch(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return overrides[route_index(address_of(layer))].get(base, {}).get(name, method)(layer, *args, **kwargs)

    # `torch.jit.script` compiles the source of the wrapped method with the globals of the wrapper.
    wrapper = FunctionType(dispatch.__code__, method.__globals__, closure=dispatch.__closure__)
    functools.update_wrapper(wrapper, method)
    originals[wrapper] = method
    assign(session.undo, base, **{name: wrapper})


@private.constant_result  # `torch.compile` runs it once while tracing, and does not trace it.
def _route_index(address: int) -> int:
    """It takes the address of a layer that is being called, because `torch.compile` can pass it only constants."""
    session, layer = _session, ctypes.cast(address, ctypes.py_object).value
    if session is None or isinstance(layer, Switched) or torch.jit.is_tracing() or torch.compiler.is_exporting():
        return 0
    if (index := session.layers.get(layer)) is None:
        route = route_of(layer, session.backend)
        _take_up(session, route)
        _log_once(session, layer, route)
        index = session.layers[layer] = _overrides.index(route.overrides)
    return index


def _take_up(session: _Session, route: Route) -> None:
    if route.overrides not in _overrides:
        _overrides.append(route.overrides)
    for base, attributes in route.overrides.items():
        for name, attribute in attributes.items():
            if not isinstance(attribute, property):
                _dispatch(session, base, name)
            elif name not in vars(base):
                assign(session.undo, base, **{name: attribute})


def _log_once(session: _Session, layer: nn.Module, route: Route) -> None:
    operator, remark = route.outcome(layer)
    name = f"{route.host.__module__}.{route.host.__name__}"
    if operator is not None:
        line = f"triton_deform switched {name}: {depth(operator, remark)}"
    elif other_operator(route.host):  # A stand-in serves it, if anything does.
        return
    elif is_attention(route.host) and not any(is_attention(type(child)) for child in layer.children()):
        line = f"triton_deform skipped {name}: {why_skipped(route.doubts)}"
    else:
        return
    if line not in session.logged:
        session.logged.add(line)
        _log.warning("%s", line)
