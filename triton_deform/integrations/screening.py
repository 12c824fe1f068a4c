"""Read a host's code for state and side effects, which trial calls cannot show.

Tensor operations need no reading, since the trials run them. `branches` makes sure that they run all of them.
"""

import builtins
import dis
import inspect
import re
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from triton_deform.integrations.branches import MACHINE
from triton_deform.integrations.kinds import Unsupported
from triton_deform.integrations.reading import ATTRIBUTE_LOADS, codes, content, instructions, is_host_code, package_of

NUMBERS = frozenset({*range(-6, 7), 0.5})  # axes, numbers of coordinates, and half a box
STATELESS = ("torch", "triton_deform", "typing", "math")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST")
_EFFECTS = ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL")


def screen(function: FunctionType, expected: Collection[str], layer: nn.Module | None = None) -> None:
    """Raise `Unsupported` unless the function's result follows from its arguments and the names in `expected`."""
    outer = function.__code__
    cells = dict(zip(outer.co_freevars, map(content, function.__closure__ or ()), strict=True))
    scope, keywords = vars(builtins) | function.__globals__, inspect.getargs(outer).varkw

    def doubt(finding: str) -> Unsupported:
        return Unsupported(
            f"{outer.co_name}() {re.sub('_triton_deform_[0-9]+_', '', finding)}"
        )  # The host's name for it.

    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    constants: list[Any] = [parameter.default for parameter in parameters if parameter.name not in expected]
    for code in codes(outer):
        owner, is_context = None, False  # An autograd Function keeps what its backward pass needs in `ctx`.
        for step in _deciding_steps(code):
            name, item = step.argval, None
            if step.opname in _CONSTANT_LOADS:
                constants.append(name)
            elif step.opname in _EFFECTS and not is_context:
                raise doubt(f"changes `{name}`")
            elif "WITH" in step.opname:
                raise doubt("has a `with` block")
            elif isinstance(name, str) and (name in expected or MACHINE.fullmatch(name)):
                pass
            elif step.opname == "COMPARE_OP" and name not in ("==", "!="):
                raise doubt(f"compares with `{name}`")
            elif step.opname == "LOAD_GLOBAL" or (step.opname == "LOAD_DEREF" and name in cells):
                item = (scope if step.opname == "LOAD_GLOBAL" else cells).get(name)
                if not _is_stateless(item, layer):
                    raise doubt(f"uses `{name}`")
            elif step.opname in ATTRIBUTE_LOADS and isinstance(owner, (ModuleType, type)):
                item = inspect.getattr_static(owner, name, None)
                if is_host_code(owner) and not _is_stateless(item, layer):
                    raise doubt(f"uses `{name}`")
            elif step.opname in ATTRIBUTE_LOADS and layer is not None and _is_state_of(layer, name):
                raise doubt(f"uses `{name}`")
            elif keywords and step.opcode in (*dis.haslocal, *dis.hasfree) and keywords in _flatten(name):
                raise doubt(f"reads **{keywords}")
            owner, is_context = item, _flatten(name)[-1:] == ["ctx"]
    for constant in _flatten(tuple(constants)):
        if isinstance(constant, (int, float)) and constant not in NUMBERS:
            raise doubt(f"uses the number {constant}")


def _deciding_steps(code: CodeType) -> Iterator[dis.Instruction]:
    """The instructions but for lines that raise, which decide no result."""
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end)}
    steps = instructions(code)
    raising = {lines[step.offset] for step in steps if step.opname == "RAISE_VARARGS"}
    return (step for step in steps if lines[step.offset] not in raising)


def _is_stateless(item: Any, layer: nn.Module | None) -> bool:
    """A host's functions count, because each is screened in its turn."""
    item = item.__func__ if isinstance(item, staticmethod) else item
    if isinstance(item, (FunctionType, ModuleType)) and is_host_code(item):
        return True
    if isinstance(item, type) and (package_of(item) == "builtins" or item in type(layer).__mro__):
        return True
    if any(item is builtin for builtin in (len, sum, isinstance)):
        return True
    return (callable(item) or isinstance(item, ModuleType)) and package_of(item) in STATELESS


def _is_state_of(layer: nn.Module, name: str) -> bool:
    if any(name in held for held in (vars(layer), layer._modules, layer._parameters, layer._buffers)):
        return True
    inherited = inspect.getattr_static(type(layer), name, len)
    return not (callable(inherited) or isinstance(inherited, (property, classmethod)))


def _flatten(constant: Any) -> list[Any]:
    if isinstance(constant, slice):
        constant = constant.start, constant.stop, constant.step
    if isinstance(constant, (tuple, frozenset)):
        return [item for part in constant for item in _flatten(part)]
    return [constant]
