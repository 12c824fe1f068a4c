"""What each extension's file declares. To add one, write such a file and list it in `installing._FILES`."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Extension:
    # The name under which hosts import it. With a leading dot, it is that module of any package: `from . import name`.
    name: str
    # These take the place of a built extension's own.
    replaces: Mapping[str, Any]
    # These are there only if the extension is not built.
    supplies: Mapping[str, Any] = field(default_factory=dict)
    # The modules of a package, by their full names.
    submodules: tuple["Extension", ...] = ()
    # If loading the built one raises one of these, it counts as not built. It may be built for another torch.
    load_errors: tuple[type[Exception], ...] = (ImportError,)
    # This runs when a host imports it, and is given the stack that undoes the installation.
    on_import: Callable[[ExitStack], None] | None = None

    def is_named(self, module: str) -> bool:
        return f".{module}".endswith(self.name) if self.name.startswith(".") else module == self.name
