"""What `patch` did, and how it is put in words."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from triton_deform.problem import PLAIN


@dataclass(frozen=True)
class PatchReport:
    """Layers by their names in `model.named_modules()`."""

    switched: dict[str, str]  # the operator that each now runs
    skipped: dict[str, str]  # why each is left as it was, and what to do about it
    unfused: dict[str, str] = field(default_factory=dict)  # why each of these switched layers got only its sampler

    def __str__(self) -> str:
        switched = {name: depth(operator, self.unfused.get(name, "")) for name, operator in self.switched.items()}
        return "\n".join([*grouped("switched", switched), *grouped("skipped", self.skipped)])


def depth(operator: str, unfused: str) -> str:
    if operator != PLAIN:
        return f"fused ({operator})"
    return f"sampler only ({operator}), because {unfused}" if unfused else f"sampler only ({operator})"


def grouped(verb: str, layers: dict[str, str]) -> Iterator[str]:
    """One line for the layers that share a detail, and a name but for its indices."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, detail in layers.items():
        groups.setdefault((re.sub(r"\b\d+\b", "*", name), detail), []).append(name)
    for (pattern, detail), names in groups.items():
        label = f"{pattern} ({len(names)} layers)" if len(names) > 1 else names[0] or "the model"
        yield f"{verb} {label}: {detail}"


def why_other(operator: str, extension: str | None) -> str:
    if extension is None:
        return f"it is {operator}, which patch does not serve. It keeps its own code, and needs no change"
    return (
        f"it is {operator}, which is switched through its extension and not by patch. Its calls to `{extension}` run "
        "on triton_deform after triton_deform.compat.install() or enable()"
    )


def why_skipped(doubts: tuple[str, ...]) -> str:
    if doubts:
        return f"{'; '.join(doubts)}. If you can do without that difference, call triton_deform.ms_deform_attn there"
    return (
        "it is no layer that we know, and it calls no sampler that we can find. Move its sampling into a function of "
        "(value, shapes, locations, weights), or call triton_deform.ms_deform_attn there"
    )
