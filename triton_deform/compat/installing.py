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

from triton_deform.compat import mmcv, ms_deform_attn
from triton_deform.compat.extension import Extension

EXTENSIONS = {extension.name: extension for file in (ms_deform_attn, mmcv) for extension in file.EXTENSIONS}

_ABSENT = object()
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
        importer = _Importer(EXTENSIONS[name], undo)
        for module_name, module in list(sys.modules.items()):
            if module is not None and importer.extension.is_named(module_name):
                assign(undo, module, **importer.extension.replaces)
        sys.meta_path.insert(0, importer)
        undo.callback(sys.meta_path.remove, importer)
        package = name.rpartition(".")[0]
        if package and name not in sys.modules and not _has_submodules(package):
            sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, importer))
            importer.exec_module(sys.modules[name])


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


class _Importer(MetaPathFinder, Loader):
    """Steps in when a host imports the extension. Some hosts do so while their own package is being imported."""

    def __init__(self, extension: Extension, undo: ExitStack) -> None:
        self.extension, self.undo = extension, undo

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not self.extension.is_named(name):
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Importer))
        built = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        return ModuleSpec(name, self, loader_state=built)

    def exec_module(self, module: ModuleType) -> None:
        name, built = module.__name__, module.__spec__ and module.__spec__.loader_state
        if built:
            with suppress(ImportError):  # It may be built for another torch.
                loaded = sys.modules[name] = importlib.util.module_from_spec(built)
                built.loader.exec_module(loaded)
                assign(self.undo, loaded, **self.extension.replaces)
                return
        sys.modules[name] = module
        # Importing `mmcv.ops` asserts that every one of its operators exists.
        missing = functools.partial(_missing_operator, name)
        vars(module).update(self.extension.supplies, **self.extension.replaces, __getattr__=missing)
        self.undo.callback(_forget, name)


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
