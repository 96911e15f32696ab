"""Sizes and indices, as integers or SymPy expressions.

An index is a sum of multiples of `Variable`s and of `Quotient`s. A remainder is spelled
`x - n * Quotient(x, n)`, so two reshapes that undo each other cancel like any other terms.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import sympy
import torch

Size = Any  # an int, or an expression
Index = tuple[Size, ...]

TYPICAL_SIZE = 64  # what a symbolic size counts as, wherever a choice is only about speed


class Variable(sympy.Dummy):
    """It takes values from 0 up to its `size`."""

    size: Size


class Quotient(sympy.Function):
    """Whole division, of a number that is not negative."""


@cache
def variable(name: str, size: Size) -> Variable:
    """Always the same object, so that a model's layers find each other's sums in the caches."""
    made = Variable(name)
    made.size = size
    return made


def size_of(size: int | torch.SymInt) -> Size:
    """One of torch's sizes or strides. No tensor here is empty, so `Max(1, n)` is n."""
    if isinstance(size, int):
        return size
    return plain(size.node.expr.replace(_is_at_least_1, lambda part: part.args[-1]))


def _is_at_least_1(part: Any) -> bool:
    return part.func.__name__ == "Max" and part.args[:-1] == (1,)


@lru_cache(4096)
def plain(size: Size) -> Size:
    """Multiplied out, so that equal sizes compare equal."""
    size = sympy.sympify(size)
    if not all(isinstance(each, Variable) for each in size.free_symbols):  # numbers do it unasked
        size = sympy.expand(size)
    return int(size) if size.is_Integer else size


def count(sizes: Iterable[Size]) -> Size:
    return plain(math.prod(sizes))


def parts(size: Size, part: int) -> Size:
    """How many parts it takes to cover the size."""
    return -(-size // part) if isinstance(size, int) else Quotient(size + part - 1, part)


@lru_cache(4096)
def estimate(size: Size) -> int:
    if isinstance(size, int):
        return size
    return max(value_of(size, dict.fromkeys(size.free_symbols, TYPICAL_SIZE)), 1)


def value_of(size: Size, symbols: Mapping[sympy.Symbol, int]) -> int:
    numbers = {symbol: sympy.Integer(value) for symbol, value in symbols.items()}
    return int(sympy.sympify(size).xreplace(numbers).replace(Quotient, lambda x, n: x // n))


def strides_for(shape: Index, order: Sequence[int]) -> Index:
    """With no gaps. `order` has the dimensions from the outermost to the innermost."""
    inside = {dim: order[place + 1 :] for place, dim in enumerate(order)}
    return tuple(count(shape[d] for d in inside[dim]) for dim in range(len(shape)))


@lru_cache(4096)
def offset(index: Index, strides: Index) -> Size:
    terms = (
        term * stride
        for entry, stride in zip(index, strides, strict=True)
        for term in sympy.Add.make_args(sympy.sympify(entry))
    )
    return plain(sympy.Add(*terms))


@lru_cache(4096)
def reshaped(index: Index, shape: Index, other: Index) -> Index:
    """Where the element at this index lies once the tensor has the other shape."""
    if shape and other and shape[0] == other[0]:
        return index[0], *reshaped(index[1:], shape[1:], other[1:])
    if shape and other and shape[-1] == other[-1]:
        return *reshaped(index[:-1], shape[:-1], other[:-1]), index[-1]
    rest, found = offset(index, strides_for(shape, range(len(shape)))), []
    for dim, size in reversed(list(enumerate(other))):
        rest, entry = (0, rest) if count(other[:dim]) == 1 else divided(rest, size)
        found.append(entry)
    return tuple(reversed(found))


@lru_cache(4096)
def divided(index: Size, size: Size) -> tuple[Size, Size]:
    """The quotient and the remainder. There is no division in them if the sum splits cleanly."""
    whole = rest = sympy.S.Zero
    for part, factor in _factors(index).items():
        if (ratio := _exact_ratio(factor, size)) is None:
            rest += factor * part
        else:
            whole += ratio * part
    largest = _largest(rest)
    if largest is not None and sympy.sympify(plain(size - 1 - largest)).is_nonnegative:
        return plain(whole), plain(rest)
    quotient = Quotient(index, size) if largest is None else whole + Quotient(rest, size)
    return plain(quotient), offset((index, quotient), (1, -size))


@lru_cache(4096)
def step(index: Size, along: Variable) -> Size | None:
    """By how much the index grows when the variable grows by 1. None if that varies."""
    factors = _factors(index)
    is_divided = any(part != along and part.has(along) for part in factors)
    return None if is_divided else factors.get(along, 0)


@lru_cache(4096)
def variables_in(index: Size) -> frozenset[Variable]:
    return frozenset(sympy.sympify(index).atoms(Variable))


@lru_cache(4096)
def _factors(index: Size) -> dict[Any, Size]:
    """What each variable or quotient is multiplied by. The key of the rest is 1."""
    factors: dict[Any, Size] = {}
    for term in filter(None, sympy.Add.make_args(sympy.sympify(plain(index)))):
        factor, part = term.as_independent(*variables_in(term), as_Add=False)
        factors[part] = plain(factors.get(part, 0) + factor)
    return factors


def _exact_ratio(a: Size, b: Size) -> Size | None:
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    above, below = sympy.cancel(sympy.sympify(a) / b).as_numer_denom()
    return plain(above) if below == 1 else None


def _largest(index: Size) -> Size | None:
    """A bound on its values. None if a term of it may be negative."""
    total = 0
    for part, factor in _factors(index).items():
        if not sympy.sympify(factor).is_nonnegative:
            return None
        if isinstance(part, Quotient):
            above, size = _largest(part.args[0]), plain(part.args[1])
            if above is None:
                return None
            quotients = _exact_ratio(plain(above + 1), size)
            total += factor * (above if quotients is None else quotients - 1)
        else:
            total += factor * (1 if part == 1 else part.size - 1)
    return plain(total)
