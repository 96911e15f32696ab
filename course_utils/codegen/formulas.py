"""Each operation and dtype in C."""

import math
from pathlib import Path
from typing import NamedTuple

import torch

from course_utils.loops.c_code import HEADER as LAB_HEADER
from course_utils.loops.c_code import STARTS, c_float
from course_utils.loops.operators import FORMULAS

HEADER = LAB_HEADER + Path(__file__).with_name("header.c").read_text("utf-8")

COMPARISONS = "eq", "ge", "gt", "le", "lt", "ne", "isnan", "isinf"

_LOGIC = {"logical_and": "{0} & {1}", "logical_or": "{0} | {1}", "logical_xor": "{0} ^ {1}"}
_FOR_ANY = {op: FORMULAS[op] for op in (*COMPARISONS[:6], "clone", "logical_not", "relu", "where")}
_AFTER = {"after": "{1}"}  # the first operand is there for its effect

FOR_FLOATS = FORMULAS | {
    **_AFTER,
    "ceil": "__builtin_ceilf({0})",
    "expm1": "exponential_less_one({0})",
    "floor": "__builtin_floorf({0})",
    "isinf": "__builtin_fabsf({0}) == __builtin_inff()",
    "isnan": "{0} != {0}",
    "log1p": "log_of_one_plus({0})",
    "round": "__builtin_rintf({0})",
    "trunc": "__builtin_truncf({0})",
}
# Signed overflow is undefined in C, and eager wraps.
FOR_INTEGERS = {
    **_FOR_ANY,
    **_AFTER,
    **_LOGIC,
    **{op.replace("logical", "bitwise"): formula for op, formula in _LOGIC.items()},
    "abs": "{0} < 0 ? -(unsigned long){0} : (unsigned long){0}",
    "add": "(unsigned long){0} + {1}",
    "bitwise_not": "~{0}",
    "checked_index": "checked({0}, {1}, fault)",
    "divide_floor": "{0} / {1} - ({0} % {1} < 0)",
    "divide_fmod": "{0} % {1}",
    "divide_remainder": "{0} % {1} + ({0} % {1} < 0 ? {1} : 0)",
    "divide_trunc": "{0} / {1}",
    "is_below": "(unsigned long){0} < (unsigned long){1}",
    "maximum": "{0} < {1} ? {1} : {0}",
    "minimum": "{1} < {0} ? {1} : {0}",
    "mul": "(unsigned long){0} * {1}",
    "neg": "-(unsigned long){0}",
    "square": "(unsigned long){0} * {0}",
    "sub": "(unsigned long){0} - {1}",
    "wrapped_index": "checked({0} < 0 ? {0} + {1} : {0}, {1}, fault)",
}


class Spelling(NamedTuple):
    """A dtype's type in memory, and how a value is converted to it, loaded, and stored."""

    in_memory: str
    convert: str = "{0}"
    load: str = "{0}"
    store: str = "{0}"


def _half(name: str) -> Spelling:
    formulas = (f"{verb}_{name}({{0}})" for verb in ("round_to", "from", "as"))
    return Spelling("unsigned short", *formulas)


DTYPES = {
    torch.float32: Spelling("float"),
    torch.bfloat16: _half("bfloat16"),
    torch.float16: _half("float16"),
    torch.bool: Spelling("unsigned char", "{0} != 0", "{0} != 0"),  # a view may hold any byte
    torch.uint8: Spelling("unsigned char", "(unsigned char)(long){0}"),
    torch.int8: Spelling("signed char", "(signed char)(long){0}"),
    torch.int16: Spelling("short", "(short)(long){0}"),
    torch.int32: Spelling("int", "(int){0}"),
    torch.int64: Spelling("long"),
    torch.float64: Spelling("double"),  # only for totals
}


def type_of(dtype: torch.dtype) -> str:
    """Of a value in a register."""
    if dtype.is_floating_point:
        return "double" if dtype == torch.float64 else "float"
    return "long" if dtype == torch.int64 else "int"


def formula(op: str, dtype: torch.dtype, of: torch.dtype) -> str:
    """For a result of this dtype, whose last operand is `of` that one."""
    if op == "convert":
        return DTYPES[dtype].convert
    return (FOR_FLOATS if of.is_floating_point or dtype.is_floating_point else FOR_INTEGERS)[op]


def reduction(op: str, dtype: torch.dtype) -> tuple[str, str]:
    """Its name to OpenMP, and what its total starts from."""
    if op == "add":
        return "+", "0"
    if dtype.is_floating_point:
        return op, c_float((STARTS | {"minimum": math.inf})[op])
    return op[:3], "-__LONG_MAX__ - 1" if op == "maximum" else "__LONG_MAX__"
