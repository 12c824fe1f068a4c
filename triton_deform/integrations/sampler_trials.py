"""Find out by trial calls whether a host's function is a sampler, and how it takes its arguments."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from types import FunctionType, ModuleType
from typing import Any

import torch

from triton_deform import compat
from triton_deform.compat.assigning import assign
from triton_deform.integrations.branches import Moves, check_branches, recording
from triton_deform.integrations.kinds import Call, Trial, Unsupported, by_level, noise
from triton_deform.integrations.probing import Differs, compare, failure, most_telling, results
from triton_deform.integrations.reading import (
    instructions,
    is_autograd_function,
    is_host_code,
    names_in,
    operands,
    reached,
)
from triton_deform.integrations.samplers import BY_LEVEL, OPTIONS, PIXELS_FIRST, PIXELS_LAST, Form, Sampler
from triton_deform.integrations.screening import screen

ENTRY_POINTS = ("ms_deform_attn_forward", "ms_deform_attn_backward")
ORDERS = (
    ("value", "shapes", "locations", "weights"),
    ("value", "shapes", "locations", "weights", "points"),
    ("value", "shapes", "locations", "weights", "points", "method"),
    ("value", "shapes", "starts", "locations", "weights", "step"),
    ("value", "shapes", "starts", "locations", "weights"),
    ("value", "shapes", "sizes", "starts", "locations", "weights", "step"),
)
OPTIONAL_ROLES = {"sizes": "shapes", "step": "im2col"}  # by a word in the parameter's name
RANKS = ((6, 5), (6, 4), (5, 4))  # of the locations and the weights, whose L and P axes may be one
_SAMPLER_NAME = re.compile(r"deform(able)?_?att", re.IGNORECASE)


def samples_itself(function: FunctionType) -> bool:
    """Whether it calls `grid_sample` or an extension, or has a sampler's name."""
    if function.__module__ == compat.MSDeformAttnFunction.__module__ or _SAMPLER_NAME.search(function.__name__):
        return True
    return is_host_code(function) and not {"grid_sample", ENTRY_POINTS[0]}.isdisjoint(names_in(function))


def may_be_sampler(item: Any, is_method: bool = False) -> bool:
    """Whether it takes enough arguments, and samples sooner or later. A method must have no use for its layer."""
    if not is_autograd_function(item):
        if not (isinstance(item, FunctionType) and is_host_code(item)):
            return False
        code = item.__code__
        if code.co_argcount - len(item.__defaults__ or ()) - is_method < len(ORDERS[0]):
            return False
        uses_layer = "super" in code.co_names or any(
            code.co_varnames[0] in operands(step) for step in instructions(code)
        )
        if is_method and uses_layer:
            return False
    return any(map(samples_itself, reached([item])))


def prove_sampler(item: Any, is_method: bool = False) -> Sampler:
    """Raise `Unsupported` unless some way of calling it gives the plain operator's results and gradients."""
    functions = [function for function in reached([item]) if is_host_code(function)]
    reasons = []
    with ExitStack() as undo:
        _stand_in_for_extensions(undo, functions)
        for function in functions:
            screen(function, ("im2col_step", *ENTRY_POINTS, "<", "<=", ">", ">="))
        for sampler in _readings(item, is_method):
            try:
                _try_variants(sampler, functions)
                return sampler
            except Unsupported as reason:
                reasons.append(reason)
    raise most_telling(reasons) if reasons else Unsupported(f"{item.__name__}() takes unknown arguments")


def _stand_in_for_extensions(undo: ExitStack, functions: list[FunctionType]) -> None:
    """A compiled extension does not run on a CPU, if it is there at all. It is taken to be the standard one."""

    def backward(*args: Any, **kwargs: Any) -> Any:
        has_buffers = len(args) > 7
        return (compat.mmcv_ms_deform_attn_backward if has_buffers else compat.ms_deform_attn_backward)(*args, **kwargs)

    extension = ModuleType("extension")
    vars(extension).update(zip(ENTRY_POINTS, (compat.ms_deform_attn_forward, backward), strict=True))
    for function in functions:
        scope = _Scope()
        scope.__dict__ = function.__globals__
        for first, second in pairwise(instructions(function.__code__)):
            if first.opname == "LOAD_GLOBAL" and second.argval in ENTRY_POINTS:
                assign(undo, scope, **{first.argval: extension})


class _Scope:
    """A function's globals as attributes."""


def _readings(item: Any, is_method: bool) -> Iterator[Sampler]:
    """A sampler for each order of arguments that the signature allows."""
    is_compiled = is_autograd_function(item)
    signature = inspect.signature(item.forward if is_compiled else item).parameters.values()
    ordinary = [each for each in signature if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    has_context = is_compiled and item.setup_context is torch.autograd.Function.setup_context
    names = [each.name for each in ordinary[has_context:]]
    defaults = {each.name: each.default for each in ordinary if each.default is not each.empty}
    takes_more = is_compiled and any(each.kind is each.VAR_POSITIONAL for each in signature)
    for order in ORDERS:
        parameters = [*names, *order[len(names) :]] if takes_more else names
        leading, rest = parameters[is_method:][: len(order)], parameters[is_method + len(order) :]
        if len(leading) == len(order) and all(name in defaults for name in rest):
            roles = {role: name for role, word in OPTIONAL_ROLES.items() for name in rest if word in name}
            roles |= dict(zip(order, leading, strict=True))
            sampler = Sampler(item.__name__, item.apply if is_compiled else item, parameters, defaults, roles)
            if is_compiled:  # `torch.amp.custom_fwd` holds the dtype to which it casts under autocast.
                closure = inspect.getclosurevars(item.forward).nonlocals
                sampler.is_compiled, sampler.autocast_dtype = True, closure.get("cast_inputs")
            yield sampler


def _try_variants(sampler: Sampler, functions: list[FunctionType]) -> None:
    """Fill in the forms that match, and the quirks of the variants in which none does."""
    moves: Moves = {}
    reasons: list[Unsupported] = []
    for options in product(*(OPTIONS[name] for name in sampler.options)):
        before, matches = len(reasons), False
        for layout, ranks, as_tensor in product((PIXELS_FIRST, PIXELS_LAST, BY_LEVEL), RANKS, (False, True)):
            form = Form(options, layout != BY_LEVEL, *ranks)
            if sampler.layouts.get(form, layout) == layout and ("points" not in sampler.roles or ranks == RANKS[-1]):
                try:
                    for code, made in _try_form(sampler, functions, form, layout, as_tensor).items():
                        moves.setdefault(code, set()).update(made)
                    sampler.layouts[form], matches = layout, True
                except Exception as error:  # A host's code may raise anything.
                    reasons.append(failure(sampler.name, error))
        if not matches:
            variant = ", ".join(f"{name}={option!r}" for name, option in zip(sampler.options, options, strict=True))
            sampler.quirks[options] = f"with {variant}, {most_telling(reasons[before:])}"
    if not sampler.layouts:
        raise most_telling(reasons)
    check_branches(moves, (*OPTIONS, *sampler.constants), ENTRY_POINTS)


def _try_form(sampler: Sampler, functions: list[FunctionType], form: Form, layout: str, as_tensor: bool) -> Moves:
    """Returns the moves that the host's code made. `as_tensor` is how the level shapes are given."""
    moves: Moves = {}
    guess = replace(sampler, layouts={form: layout})
    ours = guess.replacement("torch", sampler.function)
    for call in _calls(sampler, form, layout, as_tensor):
        with recording(functions, moves):
            expected = results(partial(_in_order, sampler.function), call, {})
        compare(sampler.name, results(partial(_in_order, ours), call, {}), expected)
        if expected["output"].dtype != torch.float64:
            sampler.dtype = expected["output"].dtype
    if not moves:
        raise Differs(f"{sampler.name}() could not be watched")
    return moves


def _in_order(function: Callable[..., Any], /, **call: Any) -> Any:
    """An autograd Function takes no keywords."""
    return function(*call.values())


def _calls(sampler: Sampler, form: Form, layout: str, as_tensor: bool) -> Iterator[Call]:
    """Maps that are wide, tall and single rows, one to four levels, and points inside, outside and far away."""
    for batch, levels, heads, count, spread in ((2, 1, 3, 4, 1), (1, 3, 1, 1, 1), (7, 4, 2, 3, 1), (3, 2, 8, 2, 8)):
        trial = Trial(batch, levels, heads * 5, queries=0 if levels == 3 else 9 - batch, spread=spread)
        points = [count + level % 2 * ("points" in sampler.roles) for level in range(levels)]
        merged, split = (batch, trial.queries, heads, sum(points)), (batch, trial.queries, heads, levels, count)
        value = trial.value().unflatten(-1, (heads, -1))
        if layout != PIXELS_FIRST:
            value = value.permute(0, 2, 3, 1).contiguous()
        inputs = {
            "value": by_level(value, trial.sizes) if layout == BY_LEVEL else value,
            "shapes": trial.shapes if as_tensor else trial.sizes,
            "sizes": None if levels == 2 and sampler.roles.get("sizes") in sampler.defaults else trial.sizes,
            "starts": trial.starts,
            "locations": 0.5 + 0.4 * min(spread, 3) * noise(*(split if form.location_rank == 6 else merged), 2),
            "weights": spread * noise(*(split if form.weight_rank == 5 else merged)),
            "points": points,
            "step": 64,
        }
        call = dict.fromkeys(sampler.parameters) | sampler.defaults
        call |= {name: inputs.get(role) for role, name in sampler.roles.items()}
        yield call | dict(zip(sampler.options, form.options, strict=True))
