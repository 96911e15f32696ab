"""Lab 18: a small stand-in for `SymInt`, and the code that its exercises fix or call."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from course_utils.graphs import Tracker
from course_utils.torch_private import fresh_compiler

N = sympy.Symbol("n", integer=True)


def _symbolic(function: Callable[[Any, Any], Any], swapped: bool = False) -> Any:
    def method(self: "Size", other: "Size | int") -> "Size":
        operands = self.expression, getattr(other, "expression", other)
        return Size(self.env, function(*(operands[::-1] if swapped else operands)))

    return method


class Size:
    """It acts like an integer, and keeps a formula. Only its `env` knows the value."""

    def __init__(self, env: Any, expression: Any = N) -> None:
        self.env, self.expression = env, expression

    def __bool__(self) -> bool:  # for `if`, `while`, `and` and `or`
        is_number = isinstance(self.expression, sympy.Expr)
        return self.env.decide(sympy.Ne(self.expression, 0) if is_number else self.expression)

    def __index__(self) -> int:  # for `range(size)` and `a_list[size]`
        return self.env.specialise(self.expression)

    def __repr__(self) -> str:
        return str(self.expression)

    __add__ = __radd__ = _symbolic(operator.add)
    __mul__ = __rmul__ = _symbolic(operator.mul)
    __sub__, __rsub__ = _symbolic(operator.sub), _symbolic(operator.sub, swapped=True)
    __floordiv__, __mod__ = _symbolic(operator.floordiv), _symbolic(operator.mod)
    __lt__, __le__, __gt__, __ge__ = map(_symbolic, (sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge))
    __eq__, __ne__ = _symbolic(sympy.Eq), _symbolic(sympy.Ne)


def graphs_serving(rule: Callable[[Any], Any], sizes: Sequence[int]) -> list[int]:
    """Which of Dynamo's graphs of `x + rule(len(x))` serves each size, called in this order."""
    with fresh_compiler():
        tracker = Tracker()
        compiled = torch.compile(
            lambda x: x + rule(x.shape[0]), backend=tracker, dynamic=True, fullgraph=True
        )
        for size in sizes:
            compiled(torch.zeros(size))
    return tracker.served


def windows(x: Tensor, width: int, step: int) -> Tensor:
    """Each stretch of `width` elements of the vector x that starts at a multiple of `step`."""
    starts = range(0, len(x) - width + 1, step)
    rows = [x[start : start + width] for start in starts]
    return torch.stack(rows) if rows else x.new_empty(0, width)


def summarise_best(x: Tensor, scores: Tensor, summarise: Callable[[Tensor], Tensor]) -> Tensor:
    """A summary of the rows of x that share the highest score."""
    return summarise(x[scores == scores.max()])


def early_exit(x: Tensor, block: Callable[[Tensor], Tensor]) -> Tensor:
    """The block is dear, so it is skipped for an x that is small already."""
    if x.abs().max() <= 1:
        return x
    return block(x)


def chunked_attention(x: Tensor, chunk: int) -> Tensor:
    """Each token, a row of x, attends to the tokens of its own chunk. The last may be short."""
    results = []
    for start in range(0, x.shape[0], chunk):
        part = x[start : start + chunk]
        results.append((part @ part.T).softmax(-1) @ part)
    return torch.cat(results)
