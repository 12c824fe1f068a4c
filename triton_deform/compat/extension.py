"""What each extension's file declares. To add one, write such a file and list it in `installing.EXTENSIONS`."""

from collections.abc import Mapping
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

    def is_named(self, module: str) -> bool:
        return module.endswith(self.name) if self.name.startswith(".") else module == self.name
