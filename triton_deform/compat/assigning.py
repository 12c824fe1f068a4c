"""Changes to other packages' modules and classes that can be undone."""

from contextlib import ExitStack
from typing import Any

_ABSENT = object()


def assign(undo: ExitStack, owner: Any, /, **attributes: Any) -> None:
    """Set attributes of a module or a class until `undo` closes."""
    for name, attribute in attributes.items():
        if (before := vars(owner).get(name, _ABSENT)) is not attribute:
            undo.callback(_put_back, owner, name, attribute, before)
            setattr(owner, name, attribute)


def _put_back(owner: Any, name: str, ours: Any, before: Any) -> None:
    if vars(owner).get(name) is not ours:  # Someone else has set it since.
        return
    if before is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, before)
