"""Decide how deep a layer can be switched: fused, by its sampler alone, or not at all."""

import functools
import inspect
import threading
from dataclasses import dataclass
from typing import Any

from torch import nn

from triton_deform.functional import Backend
from triton_deform.integrations import bevformer, deformable_detr, mmcv, rfdetr, rt_detr, transformers, ultralytics
from triton_deform.integrations.classes import Switched, host_of, switched_class
from triton_deform.integrations.fusing import fits, fused_forward, is_observed, prove, widths
from triton_deform.integrations.kinds import Kind, Unsupported
from triton_deform.integrations.probing import isolated, most_telling
from triton_deform.integrations.reading import forward_of, forward_owner, reached_from_forward
from triton_deform.integrations.redirecting import Overrides, Redirection
from triton_deform.problem import PLAIN

_HOSTS = deformable_detr, mmcv, bevformer, transformers, ultralytics, rfdetr, rt_detr
KINDS = [kind for host in _HOSTS for kind in host.KINDS]
UNKNOWN = "forward() takes other arguments than any known layer's"
_BOOKKEEPING = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class Route:
    """How layers of one class and with the same settings run."""

    host: type
    backend: Backend
    overrides: Overrides
    kind: Kind | None  # None if it is not fused
    has_sampler: bool  # whether a sampler of its own runs the plain operator
    unfused: str  # why it is not fused, if it takes a known layer's arguments
    doubts: tuple[str, ...]  # why samplers of its own are left as they are

    @functools.cached_property
    def patched_class(self) -> type[nn.Module]:
        return switched_class(self.host, self.overrides, self.backend) if self.kind or self.has_sampler else self.host

    def outcome(self, layer: nn.Module) -> tuple[str | None, str]:
        """The operator that the layer runs now, if any, and what keeps it from a greater depth."""
        if self.kind is None:
            return PLAIN if self.has_sampler else None, "; ".join(self.doubts) or self.unfused or UNKNOWN
        if is_observed(layer, self.kind):
            return PLAIN, f"its `{self.kind.absorbs}` has hooks or a forward of its own, which fusing would bypass"
        return self.kind.operator, ""


_routes: dict[Any, Route] = {}
_deciding = threading.Lock()


def route_of(layer: nn.Module, backend: Backend) -> Route:
    key = backend, _settings(layer)
    with _deciding:
        if key not in _routes:
            _routes[key] = isolated(functools.partial(_decide, layer, backend))
        return _routes[key]


def restore(host: Any, kind: str | None, backend: Backend = "auto") -> nn.Module:
    """An empty layer that is patched once it has its state. Saved models name this function.

    The host's code may have changed since they were saved, so the kind that some of them hold is not trusted.
    """
    return object.__new__(_loading_class(host, backend))


@functools.cache
def _loading_class(host: Any, backend: Backend) -> type[nn.Module]:
    def set_state(layer: nn.Module, state: Any) -> None:
        layer.__class__ = host
        layer.__setstate__(state)
        route = route_of(layer, backend)
        layer.__class__ = route.patched_class
        inner = layer._modules.get(route.kind.absorbs or "") if route.kind else None
        if inner is not None and not isinstance(inner, Switched):
            inner.__class__ = route_of(inner, backend).patched_class

    return switched_class(host, {host: {"__setstate__": set_state}}, backend)


def _decide(layer: nn.Module, backend: Backend) -> Route:
    host = host_of(layer)
    redirection = Redirection(layer, host, backend)
    overrides, inner = redirection.overrides, inspect.unwrap(forward_of(host))
    kinds = [kind for kind in KINDS if inspect.isfunction(inner) and fits(inner, kind)]
    fused, reasons = None, []
    for kind in kinds:
        try:
            prove(layer, kind)
            forward = fused_forward(layer, kind, backend, redirection.redirected(inner, is_method=True))
        except Unsupported as reason:
            reasons.append(reason)
        else:
            overrides.setdefault(forward_owner(host), {})["forward"], fused = forward, kind
            break
    unfused = str(most_telling(reasons)) if reasons else ""
    return Route(host, backend, overrides, fused, bool(redirection.samplers), unfused, tuple(redirection.doubts))


def _settings(layer: nn.Module) -> Any:
    """All that a decision depends on, so that equal layers and copies share one."""
    absorbed = {kind.absorbs for kind in KINDS}
    return (
        host_of(layer),
        tuple(reached_from_forward(host_of(layer))),
        tuple((name, _frozen(item)) for name, item in vars(layer).items() if name not in _BOOKKEEPING),
        tuple(layer._parameters),
        tuple((name, buffer.shape) for name, buffer in layer.named_buffers(recurse=False)),
        tuple(
            (name, child if child is None else _settings(child) if name in absorbed else widths(child))
            for name, child in layer._modules.items()
        ),
    )


def _frozen(item: Any) -> Any:
    if isinstance(item, functools.partial):
        item = item.func, item.args, tuple(item.keywords.items())
    if isinstance(item, (list, tuple)):
        return tuple(map(_frozen, item))
    is_code = inspect.isfunction(item) or isinstance(item, type) or isinstance(getattr(item, "__self__", None), type)
    return item if is_code or isinstance(item, (int, float, str)) else type(item)
