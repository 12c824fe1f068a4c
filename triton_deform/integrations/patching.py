"""Switch the deformable attention layers of one model, and switch them back."""

import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from triton_deform.checks import check_backend
from triton_deform.compat import DCNv4
from triton_deform.functional import Backend
from triton_deform.integrations.classes import Switched, host_of
from triton_deform.integrations.finding import is_attention, may_sample, other_operator
from triton_deform.integrations.report import PatchReport, grouped, why_other, why_skipped
from triton_deform.integrations.switching import KINDS, UNKNOWN, Route, route_of
from triton_deform.nn import MSDeformAttn, SpatialCrossAttention, TemporalSelfAttention
from triton_deform.problem import DCN, FUSED, PLAIN, SCA, TSA

_OWN: dict[type, str] = {MSDeformAttn: FUSED, TemporalSelfAttention: TSA, SpatialCrossAttention: SCA, DCNv4: DCN}


def patch(model: nn.Module, *, backend: Backend = "auto") -> PatchReport:
    """Switch the deformable attention layers of this one model to triton_deform, in place.

    A layer that is proved equal to a known one is fused. Any other keeps its `forward`, and gets the plain operator in
    place of its sampler, if that is proved equal. The rest are left alone, with a warning. `unpatch` undoes it.

    Args:
        backend: that of the layers switched by this call. Patching again can change it.

    Raises:
        ValueError: if no layer could be switched.
    """
    check_backend(backend)
    _check_model(model)
    survey = _Survey(model, backend)
    report = survey.report
    if not report.switched:
        found = f"no layer that it can switch:\n{report}" if report.skipped else "no deformable attention layer"
        raise ValueError(f"in this {type(model).__name__}, triton_deform.patch found {found}")
    if report.skipped:
        lines = "\n".join(grouped("skipped", report.skipped))
        warnings.warn(f"triton_deform.patch left some layers as they were:\n{lines}", stacklevel=2)
    for layer, new_class in survey.classes.items():
        layer.__class__ = new_class
    return report


def unpatch(model: nn.Module) -> list[str]:
    """Undo `patch`. Returns the names of the layers that were switched back."""
    _check_model(model)
    layers: dict[str, Any] = {name: layer for name, layer in model.named_modules() if isinstance(layer, Switched)}
    for name, layer in layers.items():
        if _is_wrapped(layer):
            raise ValueError(f"{name or 'the model'} was wrapped after patching: remove that wrapper before unpatching")
    absorbed = {layer._modules.get(kind.absorbs) for layer in layers.values() for kind in KINDS if kind.absorbs}
    for layer in layers.values():
        layer.__class__ = host_of(layer)
    return [name for name, layer in layers.items() if layer not in absorbed]


class _Survey:
    """What patching would do to a model. It changes nothing."""

    def __init__(self, model: nn.Module, backend: Backend) -> None:
        self.report, self.classes = PatchReport({}, {}), dict[nn.Module, type[nn.Module]]()
        self._backend, self._seen = backend, set[nn.Module]()
        self._may_sample = functools.cache(may_sample)
        self._visit("", model, self.report, "")

    def _visit(self, name: str, layer: nn.Module, report: PatchReport, parent_unfused: str) -> None:
        if layer in self._seen:
            return
        self._seen.add(layer)
        if type(layer) in _OWN:
            report.switched[name] = _OWN[type(layer)]
            return
        route, skipped = self._judge(layer)
        operator, remark = route.outcome(layer) if route else (None, "")
        if route and operator:
            report.switched[name] = operator
            if operator == PLAIN:
                report.unfused[name] = (remark == UNKNOWN and parent_unfused) or remark
            if not (isinstance(layer, Switched) and _is_wrapped(layer)):
                self.classes[layer] = route.patched_class
        listed = len(report.switched) + len(report.skipped)
        for label, child in layer.named_children():
            # The part that fusing bypasses is switched too, for the calls that go through it, but is not listed.
            is_absorbed = route and route.kind and label == route.kind.absorbs
            child_report = PatchReport({}, {}) if is_absorbed else report
            self._visit(f"{name}.{label}".lstrip("."), child, child_report, route.unfused if route else "")
        if skipped and not operator and listed == len(report.switched) + len(report.skipped):  # No part speaks for it.
            report.skipped[name] = skipped

    def _judge(self, layer: nn.Module) -> tuple[Route | None, str]:
        """The layer's route, if it may have one, and what to say if it is not switched."""
        host = host_of(layer)
        is_named = is_attention(host) or "sampling_offsets" in layer._modules
        if other := other_operator(host):
            return None, why_other(*other)
        if not (is_named or self._may_sample(host)):
            return None, ""
        if isinstance(layer, torch.jit.ScriptModule):
            return None, "it is TorchScript. Patch before scripting or tracing"
        if "forward" in vars(layer) and not isinstance(layer, Switched):
            return None, "its forward was replaced on the instance, for example by device hooks. Patch before that"
        route = route_of(layer, self._backend)
        return route, why_skipped(route.doubts) if is_named else ""


def _is_wrapped(layer: nn.Module) -> bool:
    return Switched not in type(layer).__bases__ or "forward" in vars(layer)


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        held = next(_held_modules(model, "model", depth=3), None)
        advice = f". Pass `{held}`, or call triton_deform.enable() if its trainer builds a new model" if held else ""
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}{advice}")


def _held_modules(wrapper: Any, path: str, depth: int) -> Iterator[str]:
    """Where a wrapper keeps modules with deformable attention."""
    for name, item in getattr(wrapper, "__dict__", {}).items():
        if isinstance(item, nn.Module):
            if any(is_attention(type(layer)) for layer in item.modules()):
                yield f"{path}.{name}"
        elif depth > 1:
            yield from _held_modules(item, f"{path}.{name}", depth - 1)
