"""Find the Python code that a host's function can reach, without running any."""

import dis
import functools
import inspect
import sys
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from torch.autograd import Function

ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_LIBRARIES = frozenset({"torch", "triton_deform", *sys.stdlib_module_names})

# The host's own method behind each one that `enable` has put on a class. Decorators would copy an attribute.
originals: WeakKeyDictionary[FunctionType, FunctionType] = WeakKeyDictionary()


def original(item: Any) -> Any:
    return originals.get(item, item) if isinstance(item, FunctionType) else item


def package_of(item: Any) -> str:
    """The top-level package that defines a function, a class or a module."""
    if isinstance(item, (FunctionType, ModuleType)):
        name = (item.__globals__ if isinstance(item, FunctionType) else vars(item)).get("__name__")
    else:
        name = getattr(item, "__module__", None)
    return str(name).partition(".")[0]


def is_host_code(item: Any) -> bool:
    return package_of(item) not in _LIBRARIES


def is_namespace(item: Any) -> bool:
    """Whether it is a module or a class of the host's, in which its code may look functions up."""
    return isinstance(item, (ModuleType, type)) and is_host_code(item)


def is_autograd_function(item: Any) -> bool:
    return isinstance(item, type) and issubclass(item, Function)


def codes(code: CodeType) -> Iterator[CodeType]:
    """The code, and the comprehensions and functions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes(constant)


def names_in(function: FunctionType) -> list[str]:
    """The globals and attributes that it names."""
    return list(dict.fromkeys(name for code in codes(function.__code__) for name in code.co_names))


def instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def operands(step: dis.Instruction) -> list[Any]:
    """Some instructions name two variables, and some constants hold several values."""
    return list(step.argval) if isinstance(step.argval, (tuple, frozenset)) else [step.argval]


def content(cell: CellType) -> Any:
    with suppress(ValueError):  # It is empty while the enclosing function or class body is still running.
        return cell.cell_contents


def forward_of(host: type) -> Any:
    return original(inspect.getattr_static(host, "forward"))


def forward_owner(host: type) -> type:
    """The class that defines the host's `forward`."""
    return next(base for base in host.__mro__ if "forward" in vars(base))


def reached_from_forward(host: type) -> list[FunctionType]:
    return reached([forward_of(host)], [vars(base) for base in host.__mro__ if is_host_code(base)])


def reached(
    roots: Iterable[Any], classes: Sequence[Mapping[str, Any]] = (), skip: Container[str] = ()
) -> list[FunctionType]:
    """The functions behind `roots`, and all that they name in turn, as globals or as methods in `classes`.

    Names in `skip` are not followed. Of a library's function, only what it wraps is.
    """
    pending, found = list(roots), dict[FunctionType, None]()
    while pending:
        for function in _functions(pending.pop()):
            if function not in found:
                found[function] = None
                pending += map(content, function.__closure__ or ())
                if is_host_code(function):
                    pending += _named(function, classes, [name for name in names_in(function) if name not in skip])
    return list(found)


def _functions(item: Any) -> list[FunctionType]:
    if isinstance(item, MethodType) and is_autograd_function(item.__self__):
        return _functions(item.__self__)
    if isinstance(item, (staticmethod, classmethod, MethodType)):
        return _functions(item.__func__)
    if isinstance(item, functools.partial):
        return _functions(item.func)
    if isinstance(item, property):
        return _functions(item.fget)
    if isinstance(item, type) and (
        is_autograd_function(item) or "apply" in vars(item) or package_of(item) == "triton_deform"
    ):
        methods = (inspect.getattr_static(item, name, None) for name in ("apply", "forward", "backward"))
        return [function for method in methods for function in _functions(method)]
    return [original(item)] if isinstance(item, FunctionType) else []


def _named(function: FunctionType, classes: Sequence[Mapping[str, Any]], names: list[str]) -> list[Any]:
    items = [function.__globals__[name] for name in names if name in function.__globals__]
    namespaces = []
    for item in items:  # The list grows, for `package.module.function`.
        if is_namespace(item) and item not in namespaces:
            namespaces.append(item)
            items += [vars(item)[name] for name in names if name in vars(item)]
    for name in names:
        definitions = [attributes[name] for attributes in classes if name in attributes]
        items += definitions if "super" in names else definitions[:1]
    return [*items, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
