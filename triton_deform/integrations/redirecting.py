"""Copies of a host's functions that call the plain operator where the originals call their samplers.

A copy shares the original's globals, so it sees what the host changes later. Only its name for the sampler differs,
and that private name is all that the host's module gains.
"""

import dis
import functools
import inspect
import itertools
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NoReturn

from torch import nn

from triton_deform.functional import Backend
from triton_deform.integrations import reading
from triton_deform.integrations.kinds import Unsupported
from triton_deform.integrations.reading import (
    ATTRIBUTE_LOADS,
    is_host_code,
    names_in,
    original,
    reached,
    reached_from_forward,
)
from triton_deform.integrations.sampler_trials import may_be_sampler, prove_sampler, samples_itself
from triton_deform.integrations.samplers import Sampler

Overrides = dict[type, dict[str, Any]]  # new attributes for a layer's class and for its bases

_aliases = itertools.count()
# For each backend, what takes the place of the functions that layers hold as attributes.
_held_replacements: dict[str, dict[Any, Any]] = {}


class Redirection:
    """Everything that one layer's `forward` reaches, with its samplers replaced.

    Without a backend it serves trial calls, in which falling back on the host's sampler would prove nothing.
    """

    def __init__(self, layer: nn.Module, host: type, backend: Backend | None) -> None:
        self.samplers: list[str] = []  # the names of those that run the plain operator
        self.doubts: list[str] = []  # why the others do not
        self.overrides: Overrides = {host: {}}
        self._backend, self._done = backend, dict[Any, Any]()
        self.held: dict[str, str] = {}  # the private name of each attribute of the layer that holds a sampler

        functions = reached_from_forward(host)
        names = ["forward", *(name for function in functions if is_host_code(function) for name in names_in(function))]
        for name in dict.fromkeys(names):
            self._redirect_held(layer, host, name)
        for name in dict.fromkeys(names):
            for base, method in _definitions(host, name):
                if method in functions and (new := self.redirected(method, is_method=True)) is not method:
                    self.overrides.setdefault(base, {})[name] = new

    def redirected(self, item: Any, is_method: bool = False) -> Any:
        """The item itself if it leads to no sampler that can be replaced."""
        item = original(item)
        if isinstance(item, functools.partial):
            function = self.redirected(item.func) if self._accepts(item) else item.func
            return item if function is item.func else functools.partial(function, *item.args, **item.keywords)
        if isinstance(item, MethodType) and reading.is_autograd_function(item.__self__):
            stand_in = self.redirected(item.__self__)
            return item if stand_in is item.__self__ else stand_in.apply
        if not isinstance(item, (FunctionType, type)):
            return item
        if item not in self._done:
            self._done[item] = item  # It may call itself.
            self._done[item] = self._replace(item, is_method)
        return self._done[item]

    def _replace(self, item: Any, is_method: bool) -> Any:
        if reading.package_of(item) == "triton_deform":
            if any(map(samples_itself, reached([item]))):  # The host already imports it from us.
                self.samplers.append(item.__name__)
            return item
        verdict = _verdict(item, is_method)
        if isinstance(verdict, Sampler):
            self.samplers.append(verdict.name)
            otherwise = verdict.function if self._backend else functools.partial(_refuse, verdict)
            sample = verdict.replacement(self._backend or "torch", otherwise)
            return type(item.__name__, (), {"apply": staticmethod(sample)}) if verdict.is_compiled else sample
        doubts = len(self.doubts)
        new = self._copy(item) if isinstance(item, FunctionType) else item
        if verdict and new is item and doubts == len(self.doubts):
            self.doubts.append(verdict)
        return new

    def _accepts(self, held: Any) -> bool:
        """Whether a partial's keywords are ones that its sampler was tried with."""
        if isinstance(held, functools.partial) and isinstance(verdict := _verdict(held.func, False), Sampler):
            try:
                verdict.check(held.keywords)
            except Unsupported as reason:
                self.doubts.append(str(reason))
                return False
        return True

    def _redirect_held(self, layer: nn.Module, host: type, name: str) -> None:
        """The attribute stays as it is, because it is pickled. Copies read it through a private property."""
        inherited = inspect.getattr_static(host, name, None)
        held = vars(layer).get(name, inherited.__func__ if isinstance(inherited, staticmethod) else None)
        function = held.func if isinstance(held, functools.partial) else held
        if self._accepts(held) and (new := self.redirected(function)) is not original(function):
            replacements = _held_replacements.setdefault(str(self._backend), {})
            replacements[function] = new
            self.held[name] = f"_triton_deform_{self._backend}_{name}"
            self.overrides[host][self.held[name]] = _held_property(name, replacements)

    def _copy(self, function: FunctionType) -> FunctionType:
        cells = function.__closure__ or ()
        contents = [reading.content(cell) for cell in cells]
        changed = [item if isinstance(item, type) else self.redirected(item) for item in contents]
        renames = self._renames(function) if is_host_code(function) else {}
        if not renames and all(new is original(old) for new, old in zip(changed, contents, strict=True)):
            return function
        closure = [
            cell if new is old else CellType(new) for cell, new, old in zip(cells, changed, contents, strict=True)
        ]
        return copy_function(function, _renamed(function.__code__, renames), tuple(closure))

    def _renames(self, function: FunctionType) -> dict[str, str]:
        """Globals and attributes share one table of names, so a name that has two meanings is left alone."""
        renames, names = {}, names_in(function)
        uses = _uses(function)
        for name in names:
            item = function.__globals__.get(name)
            if name in self.held and uses[name] == {"of the layer"}:
                renames[name] = self.held[name]
            elif uses[name] <= {"global", "namespace"}:
                new = self.redirected(item)
                if new is item and uses[name] == {"namespace"}:
                    new = self._namespace(item, names)
                if new is not original(item):
                    renames[name] = f"_triton_deform_{next(_aliases)}_{name}"
                    function.__globals__[renames[name]] = new
        return renames

    def _namespace(self, item: Any, names: list[str]) -> Any:
        """For `module.sampler(...)` and `Base.forward(self, ...)`."""
        if not reading.is_namespace(item) or reading.is_autograd_function(item):
            return item
        entries = {}
        for name in names:
            entry = vars(item).get(name)
            entry = entry.__func__ if isinstance(entry, staticmethod) else entry
            if (new := self.redirected(entry)) is entry:
                new = self._namespace(entry, [other for other in names if other != name])
            if new is not original(entry):
                entries[name] = new
        return _Namespace(_triton_deform_rest=item, **entries) if entries else item


class _Namespace(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        return getattr(self._triton_deform_rest, name)


def copy_function(function: FunctionType, code: CodeType, closure: tuple[CellType, ...]) -> FunctionType:
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function))
    copy.__doc__, copy.__annotations__ = function.__doc__, function.__annotations__
    return copy


def is_sampler(held: Any) -> bool:
    """Whether a function that a layer holds is itself a sampler that we can replace."""
    return isinstance(_verdict(held.func if isinstance(held, functools.partial) else held, False), Sampler)


def _verdict(item: Any, is_method: bool) -> Sampler | str | None:
    """A sampler that we can replace, the reason why we cannot, or None for a function that is no sampler."""
    return _tried(item, is_method, tuple(reached([item]))) if may_be_sampler(item, is_method) else None


@functools.cache
def _tried(item: Any, is_method: bool, helpers: tuple[FunctionType, ...]) -> Sampler | str:
    """It is tried again once one of its `helpers` has been replaced."""
    try:
        return prove_sampler(item, is_method)
    except Unsupported as reason:
        return f"its sampler {reason}"


def _refuse(sampler: Sampler, /, *args: Any, **kwargs: Any) -> NoReturn:
    unknown = f"{sampler.name}() is called in a way that was not tried"
    raise Unsupported(next(iter(sampler.quirks.values()), unknown))


def _held_property(name: str, replacements: dict[Any, Any]) -> property:
    def read(layer: nn.Module) -> Callable[..., Any]:
        held = getattr(layer, name)
        if isinstance(held, functools.partial):
            return functools.partial(replacements.get(held.func, held.func), *held.args, **held.keywords)
        return replacements.get(held, held)

    return property(read)


def _definitions(host: type, name: str) -> list[tuple[type, Any]]:
    return [(base, original(vars(base)[name])) for base in host.__mro__ if name in vars(base)]


def _uses(function: FunctionType) -> dict[str, set[str]]:
    """The ways in which the function uses each of its names."""
    uses: dict[str, set[str]] = {name: set() for name in names_in(function)}
    for code in reading.codes(function.__code__):
        steps = reading.instructions(code)
        for before, step, after in zip(steps[-1:] + steps, steps, steps[1:], strict=False):
            if step.opname == "LOAD_GLOBAL":
                uses[step.argval].add("namespace" if after.opname in ATTRIBUTE_LOADS else "global")
            elif step.opcode in dis.hasname:
                is_own = step.opname in ATTRIBUTE_LOADS and reading.operands(before)[-1:] == ["self"]
                uses[step.argval].add("of the layer" if is_own else "other")
    return uses


def _renamed(code: CodeType, renames: dict[str, str]) -> CodeType:
    constants = tuple(_renamed(item, renames) if isinstance(item, CodeType) else item for item in code.co_consts)
    return code.replace(co_names=tuple(renames.get(name, name) for name in code.co_names), co_consts=constants)
