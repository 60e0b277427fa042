"""A copy of one frame's stack of values, which Python does not show. It is kept up an instruction at a time.

Only the top is copied, and some of that is UNKNOWN. An instruction that has no rule here uses all of it. So a
new version of Python can make the guards check more than they need, but not less.
"""

from __future__ import annotations

import dis
import importlib.util
import operator
import re
import sys
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from .calls import Silent, inherited_by, result_of_call
from .guards import MISSING
from .objects import CONTAINERS, class_attribute, is_class, is_constant
from .observer import UNKNOWN, Returned, Transposed
from .record import Reads

_NULL: Any = object()  # Stands beside a function that is not a method.

_NO_EFFECT = re.compile(
    r"NOP|RESUME|PRECALL|NOT_TAKEN|MAKE_CELL|COPY_FREE_VARS|JUMP_(FORWARD|BACKWARD|ABSOLUTE).*"
)
# These use some values, and give one.
_ONE_RESULT = re.compile(
    r"(UNARY|BINARY|INPLACE|BUILD|FORMAT|COMPARE)_.*|TO_BOOL|CONVERT_VALUE|MAKE_FUNCTION"
    r"|CALL_FUNCTION_EX|CALL_INTRINSIC_1|LIST_TO_TUPLE"
)
# These use one, and give none.
_NO_RESULT = re.compile(r"POP_JUMP.*_(TRUE|FALSE)|LIST_(EXTEND|APPEND)|DICT_(MERGE|UPDATE)|SET_(ADD|UPDATE)")
# Names and indices are often computed so.
_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
}
_OPERATOR_NAMES = {
    "BINARY_ADD": "+",
    "BINARY_SUBTRACT": "-",
    "BINARY_MULTIPLY": "*",
    "BINARY_FLOOR_DIVIDE": "//",
    "BINARY_MODULO": "%",
    "BINARY_SUBSCR": "[]",
}

Rule = Callable[["Shadow", dis.Instruction], None]


class Shadow:
    def __init__(self, reads: Reads, frame: FrameType) -> None:
        self._reads, self._frame = reads, frame
        self._program = _program_of(frame.f_code)
        self._stack: list[Any] = []
        self._keywords: tuple[str, ...] = ()
        self._module = ""  # That of the latest import.
        self._prefixed = -1  # The instruction that was applied at its EXTENDED_ARG.
        self.is_silent = False

    def advance(self) -> None:
        """Applies the instruction that is about to run."""
        offset = self._frame.f_lasti
        rule, instruction = self._program[offset]
        is_repeat, self._prefixed = instruction.offset == self._prefixed, -1
        if offset != instruction.offset:
            self._prefixed = instruction.offset
        if not is_repeat:
            self.is_silent = False
            if self._stack and type(self._stack[-1]) is Returned:
                self._stack[-1] = UNKNOWN
            rule(self, instruction)

    def receive(self, code: CodeType, value: object) -> bool:
        """Takes what a function has returned, if that is the result of the instruction at hand."""
        if not self._stack or type(self._stack[-1]) is not Returned or self._stack[-1].code is not code:
            return False
        self._stack[-1] = value
        return True

    def forget(self) -> None:
        self._reads.use_all(self._pop(len(self._stack)))

    def _pop(self, count: int) -> list[Any]:
        kept = max(len(self._stack) - count, 0)
        taken, self._stack[kept:] = self._stack[kept:], []
        return [UNKNOWN] * (count - len(taken)) + taken

    def _push(self, value: object) -> None:
        self._stack.append(UNKNOWN if value is MISSING else value)

    def _push_loaded(self, instruction: dis.Instruction, value: object, popped: int) -> None:
        """A load of something that is about to be called pushes a NULL beside it."""
        self._stack += [_NULL] * (dis.stack_effect(instruction.opcode, instruction.arg) + popped - 1)
        self._push(value)

    def _anything(self, instruction: dis.Instruction) -> None:
        self.forget()

    def _nothing(self, instruction: dis.Instruction) -> None:
        pass

    def _no_result(self, instruction: dis.Instruction) -> None:
        (value,) = self._pop(1)
        if not (instruction.opname.startswith("POP_JUMP") and self._is_sized(value)):
            self._reads.use(value)

    def _is_sized(self, value: object) -> bool:
        """Reads what the truth of an outside container depends on, if it is one."""
        place = self._reads.places.of(value)
        for method in () if place is None else ("__bool__", "__len__"):
            self._reads.attributes.of_class(type(value), method)
        return place is not None and type(value) in CONTAINERS and self._reads.length(place) >= 0

    def _one_result(self, instruction: dis.Instruction) -> None:
        operands = self._pop(1 - dis.stack_effect(instruction.opcode, instruction.arg))
        result = self._computed(instruction, operands)
        if result is UNKNOWN:
            is_stored = instruction.opname.startswith(("BUILD", "MAKE"))
            for operand in operands:
                self._reads.use(None if operand is _NULL else operand, directly=not is_stored)
        self._push(result)

    def _iterate(self, instruction: dis.Instruction) -> None:
        """From Python 3.15 on, an index stands beside the iterator."""
        self._reads.use_all(self._pop(1))
        self._stack += [UNKNOWN] * (1 + dis.stack_effect(instruction.opcode, instruction.arg))

    def _computed(self, instruction: dis.Instruction, operands: list[Any]) -> Any:
        name = instruction.opname
        symbol = instruction.argrepr if name == "BINARY_OP" else _OPERATOR_NAMES.get(name)
        if name in ("TO_BOOL", "UNARY_NOT") and self._is_sized(operands[0]):
            return bool(operands[0]) == (name == "TO_BOOL")
        if symbol == "[]":
            found = self._reads.item(*operands)
            return UNKNOWN if found is MISSING else found
        if name == "BUILD_TUPLE" and all(is_constant(item) or is_class(item) for item in operands):
            return tuple(operands)
        if symbol == "|" or name == "BINARY_OR":  # The union of classes in a type test.
            return (
                tuple(operands)
                if all(is_class(item) or type(item) is tuple for item in operands)
                else UNKNOWN
            )
        if not all(type(operand) in (str, int) for operand in operands):
            return UNKNOWN
        if name == "BUILD_STRING":
            return "".join(operands)
        if name == "FORMAT_SIMPLE" or (name == "FORMAT_VALUE" and instruction.arg == 0):
            return str(operands[0])
        try:
            return _OPERATORS[symbol](*operands) if symbol in _OPERATORS else UNKNOWN
        except (TypeError, ValueError, ZeroDivisionError):
            return UNKNOWN

    def _load_constant(self, instruction: dis.Instruction) -> None:
        self._push(instruction.argval)

    def _load_unknown(self, instruction: dis.Instruction) -> None:
        self._push(_NULL if instruction.opname == "PUSH_NULL" else UNKNOWN)

    def _variables(self, instruction: dis.Instruction) -> None:
        """Storing a value does not count as using it, since it is recognised when it is loaded again."""
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        stored: dict[str, Any] = {}
        for action, name in zip(re.findall("LOAD|STORE", instruction.opname), names, strict=True):
            if action == "LOAD":
                self._push(stored[name] if name in stored else self._frame.f_locals.get(name, UNKNOWN))
            else:
                (stored[name],) = self._pop(1)
                self._reads.use(stored[name] if type(stored[name]) is Transposed else None)

    def _global(self, name: str) -> Any:
        return self._reads.global_variable(self._frame.f_globals, self._frame.f_builtins, name)

    def _load_global(self, instruction: dis.Instruction) -> None:
        self._push_loaded(instruction, self._global(instruction.argval), 0)

    def _change_global(self, instruction: dis.Instruction) -> None:
        self._global(instruction.argval)
        self.forget()

    def _load_attribute(self, instruction: dis.Instruction) -> None:
        (owner,) = self._pop(1)
        self._push_loaded(instruction, self._reads.attributes.read(owner, instruction.argval), 1)

    def _load_inherited(self, instruction: dis.Instruction) -> None:
        _, kind, instance = self._pop(3)
        owner = inherited_by(kind, instance)
        self._reads.use(instance if owner is None else None)
        self._push_loaded(instruction, self._reads.attributes.read(owner or UNKNOWN, instruction.argval), 3)

    def _change_attribute(self, instruction: dis.Instruction) -> None:
        """The old value is read, so that the guard sees the change."""
        (owner,) = self._pop(1)
        if owner is UNKNOWN:
            self._reads.attributes.read_of_any(instruction.argval, may_be_missing=True)
        self._reads.attributes.read(owner, instruction.argval)
        self._store(instruction.opname == "STORE_ATTR")

    def _change_item(self, instruction: dis.Instruction) -> None:
        container, key = self._pop(2)
        if not issubclass(type(container), dict) or self._reads.item(container, key) is UNKNOWN:
            self._reads.use_all((container, key))
        self._store(instruction.opname == "STORE_SUBSCR")

    def _store(self, count: int) -> None:
        for value in self._pop(count):
            self._reads.use(value, directly=False)

    def _contains(self, instruction: dis.Instruction) -> None:
        key, container = self._pop(2)
        is_dict = class_attribute(type(container), "__contains__") is dict.__contains__
        if not is_dict or self._reads.item(container, key) is UNKNOWN:
            self._reads.use_all((key, container))
        self._push(UNKNOWN)

    def _is(self, instruction: dis.Instruction) -> None:
        self._reads.compare_identities(*self._pop(2))
        self._push(UNKNOWN)

    def _discard(self, instruction: dis.Instruction) -> None:
        self._pop(1)

    def _copy(self, instruction: dis.Instruction) -> None:
        top = self._pop(instruction.arg or 1)
        self._stack += [*top, top[0]]

    def _swap(self, instruction: dis.Instruction) -> None:
        top = self._pop(instruction.arg or 2)
        self._stack += [top[-1], *top[1:-1], top[0]]

    def _return(self, instruction: dis.Instruction) -> None:
        """The follower gets the value with the return event."""
        self._reads.use_all(value for value in self._pop(1) if type(value) is Transposed)

    def _name_keywords(self, instruction: dis.Instruction) -> None:
        self._keywords = self._frame.f_code.co_consts[instruction.arg or 0]

    def _call(self, instruction: dis.Instruction) -> None:
        name, keywords, self._keywords = instruction.opname, self._keywords, ()
        if name.endswith("_KW"):
            (keywords,) = self._pop(1)
        values = self._pop((instruction.arg or 0) + (1 if name.startswith("CALL_FUNCTION") else 2))
        callee, *args = (value for value in values if value is not _NULL)
        if callee is UNKNOWN or not is_constant(keywords):
            self._reads.use_all(args)
            return self._push(UNKNOWN)
        result = result_of_call(self._reads, self._frame, callee, args, keywords)
        self.is_silent = type(result) is Silent
        self._push(result.result if self.is_silent else result)

    def _import(self, instruction: dis.Instruction) -> None:
        """The module may stay UNKNOWN, since any module gets its place when it is first seen."""
        level, _ = self._pop(2)
        relative = "." * (level if type(level) is int else 0) + instruction.argval
        self._module = importlib.util.resolve_name(relative, self._frame.f_globals.get("__package__"))
        if self._module not in sys.modules:  # The function may go on without it.
            self._reads.places.item(self._reads.places.shared(sys.modules), self._module)
        self.is_silent = True
        self._push(UNKNOWN)

    def _import_from(self, instruction: dis.Instruction) -> None:
        self._push(self._reads.attributes.read(sys.modules.get(self._module, UNKNOWN), instruction.argval))

    def _match_class(self, instruction: dis.Instruction) -> None:
        names = self._stack[-1] if self._stack else UNKNOWN
        self.forget()
        if instruction.arg or not is_constant(names):
            return self._reads.serves_once("it matches a class pattern by position")
        for name in names:
            self._reads.attributes.read_of_any(name, may_be_missing=True)

    def _uses_any_name(self, instruction: dis.Instruction) -> None:
        self._reads.serves_once(f"its bytecode has {instruction.opname}")
        self.forget()


_RULES: dict[str, Rule] = {
    name: rule
    for names, rule in {
        "LOAD_CONST LOAD_SMALL_INT": Shadow._load_constant,
        "PUSH_NULL LOAD_CLOSURE": Shadow._load_unknown,
        "LOAD_DEREF STORE_DEREF": Shadow._variables,
        "LOAD_GLOBAL": Shadow._load_global,
        "STORE_GLOBAL DELETE_GLOBAL": Shadow._change_global,
        "LOAD_ATTR LOAD_METHOD": Shadow._load_attribute,
        "LOAD_SUPER_ATTR": Shadow._load_inherited,
        "STORE_ATTR DELETE_ATTR": Shadow._change_attribute,
        "STORE_SUBSCR DELETE_SUBSCR": Shadow._change_item,
        "GET_ITER": Shadow._iterate,
        "CONTAINS_OP": Shadow._contains,
        "IS_OP": Shadow._is,
        "POP_TOP": Shadow._discard,
        "COPY DUP_TOP": Shadow._copy,
        "SWAP ROT_TWO": Shadow._swap,
        "RETURN_VALUE": Shadow._return,
        "KW_NAMES": Shadow._name_keywords,
        "CALL CALL_KW CALL_FUNCTION CALL_FUNCTION_KW CALL_METHOD": Shadow._call,
        "IMPORT_NAME": Shadow._import,
        "IMPORT_FROM": Shadow._import_from,
        "MATCH_CLASS": Shadow._match_class,
    }.items()
    for name in names.split()
}
if sys.version_info >= (3, 15):  # None and True are among these. Python 3.14 shows only their numbers.
    _RULES["LOAD_COMMON_CONSTANT"] = Shadow._load_constant


def _rule_for(instruction: dis.Instruction) -> Rule:
    name = instruction.opname
    if name in _RULES:
        return _RULES[name]
    if re.fullmatch(r"((LOAD|STORE)_FAST(_BORROW|_CHECK|_AND_CLEAR)?_?)+", name):
        return Shadow._variables
    if re.fullmatch(r"POP_JUMP.*_NONE", name):
        return Shadow._discard
    if instruction.opcode in dis.hasname:
        return Shadow._uses_any_name
    rules = (
        (_NO_EFFECT, Shadow._nothing),
        (_ONE_RESULT, Shadow._one_result),
        (_NO_RESULT, Shadow._no_result),
    )
    return next((rule for pattern, rule in rules if pattern.fullmatch(name)), Shadow._anything)


@lru_cache(maxsize=1024)
def _program_of(code: CodeType) -> dict[int, tuple[Rule, dis.Instruction]]:
    """By offset. An EXTENDED_ARG stands for the next instruction, which some versions do not report."""
    program: dict[int, tuple[Rule, dis.Instruction]] = {}
    for instruction in reversed(list(dis.get_instructions(code))):
        is_prefix = instruction.opname == "EXTENDED_ARG"
        program[instruction.offset] = (
            program[instruction.offset + 2] if is_prefix else (_rule_for(instruction), instruction)
        )
    return program
