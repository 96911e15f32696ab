"""One small instruction set in place of the bytecode of Python 3.11 to 3.14.

Every operator becomes `OPERATOR`, with the function that does its job. The empty slots, caches and
combined instructions that make Python quick, and that change with each version, are gone.
"""

import dis
import inspect
import operator
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple


class Unsupported(Exception):
    """The function has something that the small instruction set lacks."""


class Instruction(NamedTuple):
    name: str
    arg: Any = None

    def __repr__(self) -> str:
        parts = self.arg if self.name in ("OPERATOR", "CALL", "POP_JUMP_IF") else [self.arg]
        shown = [getattr(part, "__name__", None) or repr(part) for part in parts if part != ()]
        return self.name if self.name in _WITHOUT_ARG else f"{self.name} {' '.join(shown)}"


@dataclass(frozen=True, eq=False)
class Code:
    """A function's instructions. A jump's target is a position among them."""

    name: str
    instructions: tuple[Instruction, ...]


def code_of(function: Any) -> Code:
    """Translate a Python function's bytecode, or raise `Unsupported` with the reason."""
    return _translated(function.__code__)


# What the instructions do that have no function in Python's `operator` module.


def build_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def build_list(*items: Any) -> list[Any]:
    return list(items)


def extended(items: list[Any], more: Iterable[Any]) -> list[Any]:
    return [*items, *more]


def appended(items: list[Any], item: Any) -> list[Any]:
    return [*items, item]


def star_call(function: Callable[..., Any], args: Iterable[Any]) -> Any:
    return function(*args)


def join_text(*parts: str) -> str:
    return "".join(parts)


def throw(error: Any) -> None:
    raise error


_WITHOUT_ARG = ("POP_TOP", "RETURN_VALUE")
_AS_THEY_ARE = (*_WITHOUT_ARG, "COPY", "SWAP", "UNPACK_SEQUENCE", "LOAD_CONST", "LOAD_ATTR")
_IGNORED = (
    *("COPY_FREE_VARS", "END_FOR", "EXTENDED_ARG", "KW_NAMES", "NOP", "NOT_TAKEN", "POP_ITER"),
    *("PRECALL", "PUSH_NULL", "RESUME"),
)
_ARITHMETIC = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod"},
    **{"**": "pow", "@": "matmul", "&": "and", "|": "or", "^": "xor", "<<": "lshift"},
    ">>": "rshift",
}
BINARY: dict[str, Callable[..., Any]] = {
    **{sign: getattr(operator, f"__{name}__") for sign, name in _ARITHMETIC.items()},
    **{f"{sign}=": getattr(operator, f"i{name}") for sign, name in _ARITHMETIC.items()},
    **{"<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne},
    **{">": operator.gt, ">=": operator.ge, "[]": operator.getitem},
}
# Each with its function and the number of values that it takes. None: as many as its argument says.
_OPERATORS: dict[str, tuple[Callable[..., Any], int | None]] = {
    "BINARY_SUBSCR": (operator.getitem, 2),
    "BUILD_LIST": (build_list, None),
    "BUILD_SLICE": (slice, None),
    "BUILD_STRING": (join_text, None),
    "BUILD_TUPLE": (build_tuple, None),
    "FORMAT_SIMPLE": (format, 1),
    "FORMAT_WITH_SPEC": (format, 2),
    "GET_ITER": (iter, 1),
    "INTRINSIC_LIST_TO_TUPLE": (tuple, 1),
    "INTRINSIC_UNARY_POSITIVE": (operator.pos, 1),
    "LIST_APPEND": (appended, 2),
    "LIST_EXTEND": (extended, 2),
    "LIST_TO_TUPLE": (tuple, 1),
    "UNARY_INVERT": (operator.invert, 1),
    "UNARY_NEGATIVE": (operator.neg, 1),
    "UNARY_NOT": (operator.not_, 1),
    "UNARY_POSITIVE": (operator.pos, 1),
}
_BEGIN_AN_ASSERT = ("LOAD_ASSERTION_ERROR", "LOAD_COMMON_CONSTANT")
_CONVERSIONS = {1: str, 2: repr, 3: ascii}
# These look at the frame that calls them, which would be the interpreter's.
_NEED_A_REAL_FRAME = {"super", "locals", "globals", "vars", "eval", "exec"}
_NOT_PLAIN = {
    inspect.CO_VARARGS | inspect.CO_VARKEYWORDS: "*args or **kwargs",
    inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR: "yield or async",
}


@cache
def _translated(code: CodeType) -> Code:
    real = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    _expect_plain(code, real)
    groups = [
        _translate(real[:index], each, following, code)
        for index, (each, following) in enumerate(pairwise([*real, real[-1]]))
    ]

    def position_of(offset: int) -> int:
        return sum(len(g) for each, g in zip(real, groups, strict=True) if each.offset < offset)

    found = []
    for name, arg in (instruction for group in groups for instruction in group):
        if name in ("JUMP", "FOR_ITER"):
            arg = position_of(arg)
        elif name == "POP_JUMP_IF":
            arg = arg[0], position_of(arg[1])
        found.append(Instruction(name, arg))
    return Code(code.co_name, tuple(found))


def _expect_plain(code: CodeType, real: list[dis.Instruction]) -> None:
    """Python 3.11 makes a function of a comprehension, and later versions a `try`."""
    if code.co_exceptiontable or any(isinstance(value, CodeType) for value in code.co_consts):
        what = "`try`, `with`, `yield`, a comprehension or a function inside it"
        raise Unsupported(f"{code.co_name} has {what}")
    for flags, what in _NOT_PLAIN.items():
        if code.co_flags & flags:
            raise Unsupported(f"{code.co_name} has {what}")
    for each in real:
        if each.opname == "LOAD_GLOBAL" and each.argval in _NEED_A_REAL_FRAME:
            raise Unsupported(f"{code.co_name} uses {each.argval}()")


def _translate(
    earlier: list[dis.Instruction],
    real: dis.Instruction,
    following: dis.Instruction,
    code: CodeType,
) -> list[tuple[str, Any]]:
    name = real.argrepr if real.opname == "CALL_INTRINSIC_1" else real.opname
    value, number = real.argval, real.arg or 0
    # From 3.13 on, the iterator of a finished loop is popped apart. Our FOR_ITER has done that.
    ends_a_loop = sys.version_info[:2] == (3, 13) and earlier and earlier[-1].opname == "END_FOR"
    if name in _IGNORED or ends_a_loop:
        return []
    if name in _AS_THEY_ARE:
        return [(name, value)]
    if name in _OPERATORS:
        function, count = _OPERATORS[name]
        return [("OPERATOR", (function, number if count is None else count))]
    if "_FAST" in name and name != "DELETE_FAST":  # one variable, or two in one instruction
        verbs = [word for word in name.split("_") if word in ("LOAD", "STORE")]
        variables = [value] if isinstance(value, str) else value
        return [(f"{verb}_FAST", each) for verb, each in zip(verbs, variables, strict=True)]
    if "JUMP" in name:
        return _jump(name, value)
    if name in ("CALL", "CALL_KW"):
        return _call(earlier, real, following, code)
    # From 3.13 on, a value is first made a bool. Our jump and our `not` do that for themselves.
    is_tested = following.opname in ("POP_JUMP_IF_FALSE", "POP_JUMP_IF_TRUE", "UNARY_NOT")
    to_bool: list[tuple[str, Any]] = [] if is_tested else [("OPERATOR", (bool, 1))]
    match name:
        case "TO_BOOL":
            return to_bool
        case "LOAD_SMALL_INT":
            return [("LOAD_CONST", value)]
        case _ if name in _BEGIN_AN_ASSERT:
            return [("LOAD_CONST", AssertionError)]
        case "RETURN_CONST":
            return [("LOAD_CONST", value), ("RETURN_VALUE", None)]
        case "LOAD_GLOBAL" | "LOAD_DEREF":
            return [("LOAD_GLOBAL", value)]
        case "LOAD_METHOD":
            return [("LOAD_ATTR", value)]
        case "FOR_ITER":
            return [(name, value)]
        case "BINARY_OP":
            return [("OPERATOR", (BINARY[real.argrepr], 2))]
        case "COMPARE_OP":
            return [("OPERATOR", (BINARY[value], 2)), *to_bool * real.argrepr.startswith("bool")]
        case "IS_OP":
            return [("OPERATOR", (operator.is_not if number else operator.is_, 2))]
        case "CONTAINS_OP":
            negation = [("OPERATOR", (operator.not_, 1))] * number
            return [("SWAP", 2), ("OPERATOR", (operator.contains, 2)), *negation]
        case "BINARY_SLICE":
            return [("OPERATOR", (slice, 2)), ("OPERATOR", (operator.getitem, 2))]
        case "STORE_SLICE":
            return [("OPERATOR", (slice, 2)), *_store(operator.setitem)]
        case "STORE_SUBSCR":
            return _store(operator.setitem)
        case "STORE_ATTR":
            return [("LOAD_CONST", value), *_store(setattr)]
        case "CALL_FUNCTION_EX":
            return [("LOAD_CONST", star_call), ("SWAP", 3), ("SWAP", 2), ("CALL", (2, ()))]
        case "CONVERT_VALUE":
            return [("OPERATOR", (_CONVERSIONS[number], 1))]
        case "FORMAT_VALUE":
            return _format(conversion=number & 3, has_spec=bool(number & 4))
        case "RAISE_VARARGS" if number == 1:
            return [("OPERATOR", (throw, 1))]
    raise Unsupported(f"{code.co_name} has the instruction {name}")


def _jump(name: str, target: int) -> list[tuple[str, Any]]:
    if "_IF_" not in name:
        return [("JUMP", target)]
    jump = "POP_JUMP_IF", ("FALSE" not in name and "NOT_NONE" not in name, target)
    if name.endswith("NONE"):
        return [("LOAD_CONST", None), ("OPERATOR", (operator.is_, 2)), jump]
    return [("COPY", 1), jump, ("POP_TOP", None)] if name.endswith("OR_POP") else [jump]


def _call(
    earlier: list[dis.Instruction],
    real: dis.Instruction,
    following: dis.Instruction,
    code: CodeType,
) -> list[tuple[str, Any]]:
    count = real.argval
    last = next(each for each in reversed(earlier) if each.opname != "PRECALL")
    if real.opname == "CALL_KW":
        return [("POP_TOP", None), ("CALL", (count, last.argval))]
    # `assert x, message` is a call of no arguments, with the message in the place of `self`.
    asserts = (each.positions for each in earlier if each.opname in _BEGIN_AN_ASSERT)
    if following.opname == "RAISE_VARARGS" and real.positions in asserts:
        count = 1
    keywords = code.co_consts[last.arg or 0] if last.opname == "KW_NAMES" else ()
    return [("CALL", (count, keywords))]


def _store(function: Callable[..., Any]) -> list[tuple[str, Any]]:
    """The stack has the value, the object and the key, and the function wants the value last."""
    return [("SWAP", 2), ("SWAP", 3), ("OPERATOR", (function, 3)), ("POP_TOP", None)]


def _format(conversion: int, has_spec: bool) -> list[tuple[str, Any]]:
    swap = [("SWAP", 2)] * has_spec
    convert = [*swap, ("OPERATOR", (_CONVERSIONS[conversion], 1)), *swap] if conversion else []
    return [*convert, ("OPERATOR", (format, 1 + has_spec))]
