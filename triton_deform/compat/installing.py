"""Make the imports of compiled extensions resolve to their stand-ins."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from triton_deform.compat import aggregation, dcnv3, dcnv4_package, geometric_kernel, mmcv, ms_deform_attn
from triton_deform.compat.assigning import assign
from triton_deform.compat.extension import Extension

_FILES = ms_deform_attn, mmcv, aggregation, dcnv3, dcnv4_package, geometric_kernel
EXTENSIONS = {extension.name: extension for file in _FILES for extension in file.EXTENSIONS}

_installed = ExitStack()


def install(*extensions: str) -> None:
    """Make these extensions (by default, all of `EXTENSIONS`) run on triton_deform.

    Call it before importing the model's code. It imports nothing itself. An extension that is built keeps its other
    operators.
    """
    for name in extensions:
        if name not in EXTENSIONS:
            raise ValueError(f"an extension must be one of {', '.join(EXTENSIONS)}, got {name!r}")
    install_until(_installed, extensions or tuple(EXTENSIONS))


def uninstall() -> None:
    """Undo every `install`."""
    _installed.close()


def install_until(undo: ExitStack, names: Sequence[str]) -> None:
    """Install extensions until `undo` closes."""
    for name in names:
        importer = _watch(undo, EXTENSIONS[name])
        package = name.rpartition(".")[0]
        if package and name not in sys.modules and not _has_submodules(package):
            sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, importer))
            importer.exec_module(sys.modules[name])


def _watch(undo: ExitStack, extension: Extension) -> "_Importer":
    """Switch the extension and its submodules where they are imported already, and when they are."""
    for module_name, module in list(sys.modules.items()):
        if module is not None and extension.is_named(module_name):
            assign(undo, module, **extension.replaces)
    for submodule in extension.submodules:
        _watch(undo, submodule)
    importer = _Importer(extension, undo)
    sys.meta_path.insert(0, importer)
    undo.callback(sys.meta_path.remove, importer)
    return importer


class _Importer(MetaPathFinder, Loader):
    """Steps in when a host imports the extension. Some hosts do so while their own package is being imported."""

    def __init__(self, extension: Extension, undo: ExitStack) -> None:
        self.extension, self.undo = extension, undo

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not self.extension.is_named(name):
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Importer))
        built = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if built and built.origin is None:  # A mere folder of that name, such as a checkout, is not the extension.
            built = None
        return ModuleSpec(name, self, loader_state=built, is_package=bool(self.extension.submodules))

    def exec_module(self, module: ModuleType) -> None:
        name, built = module.__name__, module.__spec__ and module.__spec__.loader_state
        if self.extension.on_import:
            self.extension.on_import(self.undo)
        if built:
            with suppress(*self.extension.load_errors):
                loaded = sys.modules[name] = importlib.util.module_from_spec(built)
                built.loader.exec_module(loaded)
                assign(self.undo, loaded, **self.extension.replaces)
                return
        sys.modules[name] = module
        vars(module).update(self.extension.supplies, **self.extension.replaces)
        self.undo.callback(_forget, name)
        for submodule in self.extension.submodules:
            importlib.import_module(submodule.name)
        if not self.extension.submodules:  # Importing `mmcv.ops` asserts that every one of its operators exists.
            vars(module)["__getattr__"] = functools.partial(_missing_operator, self.extension.name.lstrip("."))


def _has_submodules(package: str) -> bool:
    """Whether Python will ask the importers for a module of this package."""
    if package in sys.modules:
        return hasattr(sys.modules[package], "__path__")
    return importlib.util.find_spec(package) is not None


def _forget(name: str) -> None:
    sys.modules.pop(name, None)
    package, _, child = name.rpartition(".")
    getattr(sys.modules.get(package), "__dict__", {}).pop(child, None)


def _missing_operator(module: str, name: str) -> Callable[..., NoReturn]:
    if name.startswith("_"):
        raise AttributeError(name)
    return functools.partial(_refuse, module, name)


def _refuse(module: str, name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    package = module.partition(".")[0]
    raise NotImplementedError(f"{module}.{name} needs a compiled {package}: triton_deform has no stand-in for it.")
