"""InternImage's wrapper reads `pkg_resources.get_distribution("DCNv3").version` just after it imports `DCNv3`."""

import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module, metadata
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

from triton_deform.compat.assigning import assign

_DCNV3 = SimpleNamespace(project_name="DCNv3", version="1.1")


def answer_version_query(undo: ExitStack) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It warns that it is deprecated, and not every wrapper uses it.
            module = import_module("pkg_resources")
    except ImportError:  # setuptools 82 dropped it.
        sys.meta_path.append(lender := _Lender())
        undo.callback(sys.meta_path.remove, lender)
        undo.callback(lender.take_back)
    else:
        assign(undo, module, get_distribution=partial(_get_distribution, module.get_distribution))


def _get_distribution(otherwise: Callable[[Any], Any], dist: Any) -> Any:
    return _DCNV3 if isinstance(dist, str) and dist.lower() == "dcnv3" else otherwise(dist)


class _Lender(MetaPathFinder, Loader):
    """Lends a `pkg_resources` to the wrapper alone. Other libraries must find it missing, and use their fallbacks."""

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "pkg_resources":
            return None
        codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1)))
        importing = next(code for code in codes if "importlib" not in code.co_filename)
        return ModuleSpec(name, self) if "DCNv3" in importing.co_names else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["get_distribution"] = self.get_distribution

    def get_distribution(self, dist: str) -> Any:
        self.take_back()
        return _get_distribution(metadata.distribution, dist)

    def take_back(self) -> None:
        if getattr(sys.modules.get("pkg_resources"), "__loader__", None) is self:
            del sys.modules["pkg_resources"]
