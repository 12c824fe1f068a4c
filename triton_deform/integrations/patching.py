"""Find a model's deformable attention layers, switch those that can be proved equal, and switch them back."""

import inspect
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from triton_deform.integrations.kinds import Unsupported
from triton_deform.integrations.probing import prove
from triton_deform.integrations.switching import KINDS, Switched, fits, switched_class
from triton_deform.nn import MSDeformAttn, SpatialCrossAttention, TemporalSelfAttention
from triton_deform.problem import FUSED, SCA, TSA

_NAME = re.compile(r"Deform(able)?Att(n|ention)\w{0,2}$")
_OWN: dict[type, str] = {MSDeformAttn: FUSED, TemporalSelfAttention: TSA, SpatialCrossAttention: SCA}


@dataclass(frozen=True)
class PatchReport:
    """Layers by their names in `model.named_modules()`."""

    switched: dict[str, str]  # the operator that each now runs
    skipped: dict[str, str]  # why each is left as it was

    def __str__(self) -> str:
        return "\n".join([*_lines("switched", self.switched), *_lines("skipped", self.skipped)])


def patch(model: nn.Module) -> PatchReport:
    """Switch the deformable attention layers of this one model to triton_deform, in place.

    A layer is switched only if its code and trial calls show that it computes what the original does. Others are
    left alone, with a warning. Patching again changes nothing, and `unpatch` undoes it.

    Raises:
        ValueError: if no layer could be switched.
    """
    report = PatchReport({}, {})
    classes: dict[nn.Module, Any] = {}
    absorbed: set[nn.Module | None] = set()
    for name, layer in _deformable_layers(model):
        if layer in absorbed:
            continue
        if type(layer) in _OWN:
            report.switched[name] = _OWN[type(layer)]
            absorbed.update(layer.children())
            continue
        try:
            classes[layer] = type(layer) if isinstance(layer, Switched) else _new_class(layer)
        except Unsupported as reason:
            report.skipped[name] = str(reason)
        else:
            kind = KINDS[classes[layer]._triton_deform[1]]
            report.switched[name] = kind.operator
            absorbed.add(layer._modules.get(kind.absorbs or ""))
    if not report.switched:
        found = f"no layer that it can switch:\n{report}" if report.skipped else "no deformable attention layer"
        raise ValueError(f"in this {type(model).__name__}, triton_deform.patch found {found}")
    if report.skipped:
        lines = "\n".join(_lines("skipped", report.skipped))
        warnings.warn(f"triton_deform.patch left some layers as they were:\n{lines}", stacklevel=2)
    for layer, new_class in classes.items():
        layer.__class__ = new_class
    return report


def unpatch(model: nn.Module) -> list[str]:
    """Undo `patch`. Returns the names of the layers that were switched back."""
    layers = {name: layer for name, layer in _deformable_layers(model) if isinstance(layer, Switched)}
    for name, layer in layers.items():
        if Switched not in type(layer).__bases__ or "forward" in vars(layer):
            raise ValueError(f"{name or 'the model'} was wrapped after patching: remove that wrapper before unpatching")
    for layer in layers.values():
        layer.__class__ = layer._triton_deform[0]
    return list(layers)


def _deformable_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Parents come before their children."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for name, layer in model.named_modules():
        inner = dict(layer.named_children()).get("deformable_attention", layer)
        samples = any("sampling_offsets" in dict(part.named_children()) for part in (layer, inner))
        if samples or any(_NAME.search(base.__name__) for base in type(layer).__mro__):
            yield name, layer


def _new_class(layer: nn.Module) -> type[nn.Module]:
    host: Any = type(layer)
    if isinstance(layer, torch.jit.ScriptModule):
        raise Unsupported("it is TorchScript: patch before scripting or tracing")
    if "forward" in vars(layer):
        raise Unsupported("its forward was replaced on the instance, for example by device hooks: patch before that")
    reasons = []
    for kind in KINDS.values():
        if fits(inspect.unwrap(host.forward), kind):
            try:
                prove(layer, kind)
                return switched_class(host, kind.name)
            except Unsupported as reason:
                reasons.append(reason)
    # Several kinds may fit the signature. One whose trial crashed is the least likely to be the layer's own.
    unknown = Unsupported("its forward takes other arguments than any known layer's")
    raise min(reasons, key=lambda reason: reason.__cause__ is not None, default=unknown)


def _lines(verb: str, layers: dict[str, str]) -> list[str]:
    return [f"{verb} {name or 'the model'}: {detail}" for name, detail in layers.items()]
