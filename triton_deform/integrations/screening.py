"""Read a host's code for whatever trial calls could miss.

A trial cannot show that a fork acts only in training, only above some size, only with a flag set or a keyword given,
or that it stores something. Each of those needs a name or a number that the originals have no use for.
"""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from triton_deform.integrations.kinds import Unsupported

ENTRY_POINT = "ms_deform_attn_forward"
_WORDS = """
    sampling_offsets attention_weights value_proj output_proj dropout attn deformable_attention im2col_step
    d_model n_heads n_levels n_points embed_dim embed_dims num_heads num_levels num_points head_dim ratio batch_first
    num_bev_queue num_cams offset_scale method decoder_method n_points_list num_points_list n_points_scale
    num_points_scale

    torch nn functional F shape size dim ndim dtype device is_cuda is_mlu is_npu type cuda is_available
    IS_CUDA_AVAILABLE IS_MLU_AVAILABLE IS_NPU_AVAILABLE float16 bfloat16 float32 float64 int64 long
    to type_as float half bool contiguous view view_as reshape permute transpose movedim flatten unflatten squeeze
    unsqueeze expand expand_as repeat split unbind flip stack cat concat tensor as_tensor new_tensor tolist item arange
    zeros zeros_like new_zeros masked_fill softmax grid_sample sum prod mean any nonzero clamp max

    apply save_for_backward saved_tensors ms_deform_attn_forward ms_deform_attn_backward _C MSDA ext_module
    torch_compilable_check len range enumerate zip int list tuple append format ValueError Exception
"""
VOCABULARY = frozenset(_WORDS.split())
NUMBERS = frozenset({*range(-6, 7), 0.5})  # axes, numbers of coordinates, and half a box
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST")


def screen(layer: nn.Module) -> list[Any]:
    """Check `layer.forward` and the functions that it reaches. Returns the extension modules that they call."""
    pending, seen, extensions = [inspect.unwrap(type(layer).forward)], set(), []
    while pending:
        function = pending.pop()
        if function in seen:
            continue
        seen.add(function)
        if not isinstance(function, FunctionType):
            raise Unsupported(f"it runs {function!r}, which is not a Python function")
        if _belongs_to(function, "triton_deform"):
            continue
        code = function.__code__
        scope = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
        keywords = inspect.getargs(code).varkw
        _check_numbers(code, (function.__defaults__, *(function.__kwdefaults__ or {}).values()))
        for step in _steps(code):
            if step.opname in _CONSTANT_LOADS:
                _check_numbers(code, step.argval)
            elif step.opcode in dis.hasname or (step.opcode in dis.hasfree and step.argval in code.co_freevars):
                name, on_object = step.argval, step.opname.endswith(("_ATTR", "_METHOD"))
                target = inspect.getattr_static(layer, name, None) if on_object else scope.get(name)
                called = _functions(target) if name != "torch_compilable_check" else []
                if name not in VOCABULARY and not called:
                    raise Unsupported(f"its {code.co_name}() uses `{name}`, which the original does not")
                pending += called
                if ENTRY_POINT in code.co_names and inspect.ismodule(target) and not _belongs_to(target, "torch"):
                    extensions.append(target)
            elif keywords and step.opcode in (*dis.haslocal, *dis.hasfree) and keywords in _flatten(step.argval):
                raise Unsupported(f"its {code.co_name}() reads **{keywords}, which the original does not")
    return extensions


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    """The instructions, nested code included, but for lines that raise: those decide no result."""
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end)}
    steps = list(dis.get_instructions(code))
    raising = {lines[step.offset] for step in steps if step.opname == "RAISE_VARARGS"}
    for step in steps:
        if lines[step.offset] not in raising:
            yield from _steps(step.argval) if isinstance(step.argval, CodeType) else [step]


def _functions(target: Any) -> list[Any]:
    """The host's own Python code behind a name: a function, or the methods of an autograd Function."""
    if isinstance(target, (staticmethod, classmethod)):
        target = target.__func__
    if isinstance(target, type) and hasattr(target, "apply"):
        methods = [inspect.getattr_static(target, name, None) for name in ("apply", "forward", "backward")]
        return [function for method in methods for function in _functions(method)]
    if not isinstance(target, FunctionType):
        return []
    if _belongs_to(target, "torch"):  # perhaps a decorator, such as once_differentiable
        return _functions(getattr(target, "__wrapped__", None))
    return [target]


def _belongs_to(target: Any, package: str) -> bool:
    namespace = target.__globals__ if isinstance(target, FunctionType) else vars(target)
    return namespace.get("__name__", "").partition(".")[0] == package


def _check_numbers(code: CodeType, constant: Any) -> None:
    for item in _flatten(constant):
        if isinstance(item, (int, float)) and item not in NUMBERS:
            raise Unsupported(f"its {code.co_name}() uses the number {item}, which the original does not")


def _flatten(constant: Any) -> list[Any]:
    if isinstance(constant, slice):
        constant = constant.start, constant.stop, constant.step
    if isinstance(constant, (tuple, frozenset)):
        return [item for part in constant for item in _flatten(part)]
    return [constant]
