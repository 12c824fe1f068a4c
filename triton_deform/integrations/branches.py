"""Make sure that trial calls took every branch of a host's code, since they prove nothing about the others."""

import dis
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from types import CodeType, FrameType, FunctionType
from typing import Any

from triton_deform.integrations.kinds import HOST_DEVICES, Unsupported
from triton_deform.integrations.reading import codes, instructions, operands

# What a question about the device or the dtype is made of. Trials run in fp64 on a CPU, so they get only one answer.
MACHINE = re.compile(r"is_available|is_(cuda|mlu|npu)|IS_(CUDA|MLU|NPU)_AVAILABLE|dtype")
# The branch that they miss may cast tensors and hand them to a sampler.
_CASTS = re.compile(
    r"torch|cuda|device|type|to|float|half|contiguous|b?float(16|32)|apply|Exception|_triton_deform_\w+"
)
_ARITHMETIC = ("BINARY_", "INPLACE_", "UNARY_NEG", "UNARY_INV", "STORE_SUBSCR", "STORE_SLICE")

Moves = dict[CodeType, set[tuple[int, int]]]  # the offsets of each two instructions that ran in a row


@contextmanager
def recording(functions: Iterable[FunctionType], moves: Moves) -> Iterator[None]:
    """Add the moves that these functions make in this thread, which must have no debugger."""
    watched = {code for function in functions for code in codes(function.__code__)}

    def enter(frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_code not in watched:
            return None
        made, last = moves.setdefault(frame.f_code, set()), frame.f_lasti

        def advance(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal last
            if event == "opcode":
                made.add((last, frame.f_lasti))
                last = frame.f_lasti
            return advance

        frame.f_trace = advance
        frame.f_trace_opcodes = True
        return advance

    sys._getframe().f_trace_opcodes = True  # Python 3.12 reports instructions only if a frame asked before `settrace`.
    sys.settrace(enter)
    try:
        yield
    finally:
        sys.settrace(None)


def check_branches(
    moves: Moves, pinned: Collection[str], expected: Collection[str], inner: Collection[FunctionType] = ()
) -> None:
    """Raise `Unsupported` for a branch that was never taken.

    It does no harm if it only raises, or if it depends only on settings in `pinned`, which every call checks again.
    Nor does one that depends on the device, the dtype or what is `expected`, and at most casts tensors.
    `inner` functions get their arguments from the others, so whether one is None was settled by a branch there.
    """
    fed = {function.__code__ for function in inner}
    for code, made in moves.items():
        flow = _Flow(code, made)
        unexplained = set(range(len(flow.steps))) - flow.successors.keys() - flow.cut_off()
        skipped = set[int]()  # what ran in the trials, and would not on another device
        for jump, missed in flow.one_way_jumps():
            names, strings = flow.condition(jump)
            is_for_host_device = "device" in names and bool(strings) and strings <= set(HOST_DEVICES)
            is_settled = code in fed and flow.tests_for_none(jump)
            if flow.only_checks(jump, missed) or is_for_host_device or is_settled or _among(names, pinned):
                unexplained -= flow.unrun_from(missed)
            elif _among(names, expected) or any(map(MACHINE.fullmatch, names)):
                skipped.update(range(jump + 1, missed))
            else:
                raise flow.doubt(jump)
        for index in sorted(unexplained | skipped):
            if not _at_most_casts(flow.steps[index], expected):
                raise flow.doubt(index)


def _at_most_casts(step: dis.Instruction, expected: Collection[str]) -> bool:
    if step.opcode in dis.hasname:
        return step.argval in expected or any(words.fullmatch(step.argval) for words in (MACHINE, _CASTS))
    is_number = step.opname.endswith(("_CONST", "_INT")) and type(step.argval) in (int, float)
    return not (is_number or step.opname.startswith(_ARITHMETIC))


def _among(names: set[str], allowed: Collection[str]) -> bool:
    return bool(names) and all(name in allowed for name in names)


class _Flow:
    """One code object's instructions, by index, and the ways that the trials took through them."""

    def __init__(self, code: CodeType, moves: set[tuple[int, int]]) -> None:
        self.code, self.steps = code, instructions(code)
        # An instruction also answers for the prefixes before it.
        ends = pairwise([-2, *(step.offset for step in self.steps)])
        self.at = {offset: index for index, (start, end) in enumerate(ends) for offset in range(start + 1, end + 1)}
        self.successors: dict[int, set[int]] = {}  # for each instruction that ran
        for source, target in moves:
            first, second = self.at[source], self.at.get(target, len(self.steps))
            self.successors.setdefault(first, set()).update({second} - {first})
            self.successors.setdefault(second, set())

    def ways_on(self, index: int) -> set[int]:
        step = self.steps[index]
        if step.opname.startswith(("RETURN_", "RAISE_", "RERAISE")):
            return set()
        if step.opcode not in (*dis.hasjrel, *dis.hasjabs):
            return {index + 1}
        return {self.at[step.argval]} | ({index + 1} if "_IF_" in step.opname or "JUMP" not in step.opname else set())

    def one_way_jumps(self) -> Iterator[tuple[int, int]]:
        """Each conditional jump that always went the same way, with the way that it missed."""
        for index, taken in sorted(self.successors.items()):
            if "_IF_" in self.steps[index].opname and len(taken) == 1:
                for missed in self.ways_on(index) - taken:
                    yield index, missed

    def unrun_from(self, start: int) -> set[int]:
        found, pending = set[int](), [start]
        while pending:
            if (index := pending.pop()) not in found and index not in self.successors and index < len(self.steps):
                found.add(index)
                pending += self.ways_on(index)
        return found

    def cut_off(self) -> set[int]:
        """What follows an instruction at which the host always failed."""
        failed = [index for index, taken in self.successors.items() if not taken]
        return {behind for index in failed for way in self.ways_on(index) for behind in self.unrun_from(way)}

    def tests_for_none(self, jump: int) -> bool:
        return "NONE" in self.steps[jump].opname or self.steps[jump - 1].opname == "IS_OP"

    def only_checks(self, jump: int, missed: int) -> bool:
        """Whether the missed way always raises, or merely skips the rest of a condition that guards a `raise`."""
        if behind := self.unrun_from(missed):
            returns = any(self.steps[index].opname.startswith("RETURN_") for index in behind)
            if not returns and all(self.ways_on(index) <= behind for index in behind):
                return True
        skipped = [step.opname for step in self.steps[jump + 1 : missed]]
        acts = any(name.startswith(("STORE_", "POP_TOP", "RETURN_")) for name in skipped)
        return skipped[-1:] == ["RAISE_VARARGS"] and not acts

    def condition(self, jump: int) -> tuple[set[str], set[str]]:
        """The names, but for `self`, and the strings in the condition that ends at this jump."""
        names, strings = set[str](), set[str]()
        for step in reversed(self.steps[:jump]):
            words = operands(step)
            if step.opcode in dis.hasconst:
                strings.update(word for word in words if isinstance(word, str))
            elif "LOAD_" in step.opname and "INT" not in step.opname:
                names.update(words[-1:] if step.opname.startswith("STORE_") else words)  # Some do both.
            if "JUMP" in step.opname or step.opname.startswith(("STORE_", "POP_TOP", "RETURN_", "RAISE_")):
                break
        return names - {"self"}, strings

    def doubt(self, index: int) -> Unsupported:
        offset = self.steps[index].offset
        line = next(line for start, end, line in self.code.co_lines() if start <= offset < end)
        return Unsupported(f"{self.code.co_name}() has a branch at line {line} that no trial call takes")
