"""See what a term describes, without a C compiler."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from course_utils.codegen.fusion import in_order
from course_utils.codegen.indexing import Quotient, Size, Variable, count, strides_for, variable
from course_utils.codegen.terms import Given, Lowering, Term
from course_utils.codegen.values import Buffer, Choice, Fetch, Place, Position
from course_utils.errors import CourseError
from course_utils.loops.bodies import Apply, Constant, Value


class Meaningless(CourseError):
    """The term has no values that can be worked out."""


@dataclass(eq=False, kw_only=True)
class _Known(Given):
    tensor: Tensor


def term_of(tensor: Tensor, symbolic: Collection[int] = ()) -> Term:
    """The tensor as an input. The sizes of the `symbolic` dimensions become symbols."""
    shape = list[Size](tensor.shape)
    for dim in symbolic:
        shape[dim] = sympy.Dummy("size", integer=True, positive=True)
    strides = strides_for(tuple(shape), range(len(shape)))
    place = Place(Buffer(tensor.dtype, count(shape)), strides)
    return _Known(tuple(shape), tensor.dtype, place=place, tensor=tensor)


def values_of(term: Term) -> Tensor:
    """For views, padding and pointwise ops, on inputs that `term_of` made."""
    return _Evaluation(term).result


class _Evaluation:
    """Asks for one element, as a kernel would, and works that out for all indices at once."""

    def __init__(self, term: Term) -> None:
        inputs = [each for each in in_order([term]) if isinstance(each, _Known)]
        self._memory = {each.place.buffer: each.tensor.flatten() for each in inputs}
        self._symbols = {
            size: number
            for each in inputs
            for size, number in zip(each.shape, each.tensor.shape, strict=True)
            if not isinstance(size, int)
        }
        shape = [self._number(size) for size in term.shape]
        index = [variable(f"i{dim}", size) for dim, size in enumerate(term.shape)]
        grids = torch.meshgrid(*map(torch.arange, shape), indexing="ij") if shape else ()
        self._grids = dict(zip(index, grids, strict=True))
        element = Lowering({}).at(term, index)
        self.result = self._value(element, torch.tensor(True)).expand(shape).to(term.dtype)

    def _value(self, value: Value, is_needed: Tensor) -> Tensor:
        match value:
            case Constant(number):
                return torch.tensor(number)
            case Position(index):
                return torch.as_tensor(self._number(index))
            case Fetch(buffer, position):
                memory, at = self._memory[buffer], self._value(position, is_needed)
                if (is_needed & ((at < 0) | (at >= len(memory)))).any():
                    raise Meaningless("An element is read from outside its tensor.")
                return memory[at.clamp(0, len(memory) - 1)]
            case Choice(condition, then, otherwise):
                holds = self._value(condition, is_needed)
                first = self._value(then, is_needed & holds)
                return torch.where(holds, first, self._value(otherwise, is_needed & ~holds))
            case Apply(op, operands, dtype):
                given = [self._value(operand, is_needed) for operand in operands]
                if op == "is_below":
                    return (given[0] >= 0) & (given[0] < given[1])
                return (given[0] if op == "convert" else getattr(torch, op)(*given)).to(dtype)
        raise Meaningless(f"values_of cannot work out a {type(value).__name__}.")

    def _number(self, index: Size) -> Any:
        """An integer, or a tensor of them if it depends on the index."""
        index = sympy.sympify(index)
        if isinstance(index, Variable):
            return self._grids[index]
        if isinstance(index, Quotient):
            return self._number(index.args[0]) // self._number(index.args[1])
        if not index.has(Variable):
            known = sympy.sympify(index.xreplace(self._symbols))
            if (number := known.replace(Quotient, lambda x, n: x // n)).is_Integer:
                return int(number)
        elif index.is_Add or index.is_Mul:
            return (sum if index.is_Add else math.prod)(map(self._number, index.args))
        raise Meaningless(f"A size or an index is {index}. Use whole numbers, +, - and *.")
