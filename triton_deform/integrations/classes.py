"""The subclass that a patched layer becomes: the host's class with some other methods.

Changing the class, and nothing in the instance, keeps parameters, hooks, `isinstance` checks and replicas intact.
"""

from typing import Any

from torch import nn

from triton_deform.functional import Backend


class Switched:
    """The mark of a patched layer."""

    _triton_deform: tuple[Any, Backend]  # the host's class, and the backend

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Pickle finds classes by name, and this one is made at run time.
        from triton_deform.integrations.switching import restore

        host, backend = self._triton_deform
        return (restore, (host, None, backend), *super().__reduce_ex__(2)[2:])


def host_of(layer: nn.Module) -> Any:
    return layer._triton_deform[0] if isinstance(layer, Switched) else type(layer)


def switched_class(host: type, overrides: dict[type, dict[str, Any]], backend: Backend) -> type[nn.Module]:
    """A base's overrides come just before that base in the order of resolution, so that `super()` finds them."""

    def subclass(name: str, bases: tuple[type, ...], attributes: dict[str, Any]) -> Any:
        return type(name, bases, {**attributes, "__module__": __name__})

    shadows = [subclass(base.__name__, (base,), overrides[base]) for base in host.__mro__[1:] if base in overrides]
    # Wrapping policies and device maps match layers by their class's name.
    attributes = {**overrides.get(host, {}), "_triton_deform": (host, backend)}
    return subclass(host.__name__, (Switched, host, *shadows), attributes)
