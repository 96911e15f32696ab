"""Read the nodes of a lowered graph as terms."""

from collections.abc import Callable, Collection
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from course_utils.codegen import terms
from course_utils.codegen.formulas import DTYPES
from course_utils.codegen.indexing import Size, count, size_of
from course_utils.codegen.rules import RULES, VIEWS, WRITES, Out, find
from course_utils.codegen.terms import AtenIsFaster, Given, LeftToAten, Result, Term
from course_utils.codegen.values import Buffer, Place
from course_utils.graphs import constant_of, example_value


class Reader:
    """For one stretch. What it cannot read raises `LeftToAten`."""

    def __init__(self, symbols: Collection[sympy.Symbol]) -> None:
        self.given: dict[Term, Node] = {}  # all that it has read from outside
        self._symbols, self._terms = set(symbols), dict[Node, Any]()

    def operand(self, node: Node) -> Any:
        """A term, or a size. A view from before the stretch is read when it is first needed."""
        if isinstance(value := example_value(node), torch.SymInt | int):
            return self._size(value)
        if node not in self._terms:
            try:
                self.view(node)
            except LeftToAten:
                self._from_outside(node)
        return self._terms[node]

    def view(self, node: Node) -> None:
        rule, value = _rule_for(node, VIEWS), example_value(node)
        out = list(map(self._out, value)) if isinstance(value, list | tuple) else self._out(value)
        self._terms[node] = self._apply(rule, out, node)

    def call(self, node: Node) -> list[Node]:
        """Return the nodes that this reads: the call, and those that pick its results."""
        rule, value = _rule_for(node, RULES), example_value(node)
        if not isinstance(value, list | tuple):
            found = {node: self._apply(rule, self._out(value), node)}
        else:
            results = self._apply(rule, self._out(value[0]), node)
            numbers: dict[Node, Any] = {pick: pick.args[1] for pick in node.users}
            if any(number >= len(results) for number in numbers.values()):
                raise LeftToAten("a further result of it is used")
            found = {pick: results[number] for pick, number in numbers.items()}
        self._terms |= {each: self._as_the_result_of(each, term) for each, term in found.items()}
        return list(dict.fromkeys([node, *found]))

    def write(self, node: Node) -> Term:
        return self._apply(_rule_for(node, WRITES), None, node)

    def result(self, node: Node) -> Result:
        """The node's tensor in memory of its own, laid out as in eager."""
        term = self._terms[node]
        place = self._place(example_value(node))
        return Result(term.shape, term.dtype, [term], terms.same_as(term), place=place)

    def _apply(self, rule: Callable[..., Any], out: Any, node: Node) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), self.operand)
        made = rule(out, *args, **kwargs)
        waiting = list(made) if isinstance(made, list) else [made]
        while waiting:
            if (term := waiting.pop()).origin is None and not isinstance(term, Given):
                term.origin = node
                waiting += term.sources
        return made

    def _as_the_result_of(self, node: Node, term: Term) -> Term:
        value = example_value(node)
        if overlaps_itself(value) or size_of(value.storage_offset()) != 0:
            raise LeftToAten("its result is laid out as a view")
        return term if term.dtype == self._out(value).dtype else terms.cast(term, value.dtype)

    def _from_outside(self, node: Node) -> None:
        constant = constant_of(node) if is_guarded(node) else None
        value = example_value(node) if constant is None else constant
        term = Given(*self._out(value), place=self._place(value), is_constant=constant is not None)
        self._terms[node], self.given[term] = term, node

    def _out(self, value: Any) -> Out:
        if not isinstance(value, Tensor) or value.layout != torch.strided or not value.is_cpu:
            raise LeftToAten("an operand is neither a dense tensor on the CPU nor a fixed number")
        if value.dtype not in DTYPES or value.dtype == torch.float64:
            raise LeftToAten(f"it has a tensor of {value.dtype}")
        if self._place(value).buffer.elements == 0:
            raise AtenIsFaster("it has an empty tensor")
        return Out(tuple(map(self._size, value.shape)), value.dtype)

    def _place(self, value: Tensor) -> Place:
        elements = count(map(self._size, value.shape))
        return Place(Buffer(value.dtype, elements), tuple(map(self._size, value.stride())))

    def _size(self, size: int | torch.SymInt) -> Size:
        found = size_of(size)
        if not isinstance(found, int) and not found.free_symbols <= self._symbols:
            raise LeftToAten("a size depends on the data")
        return found


def is_guarded(node: Node) -> bool:
    """Whether its tensor is sure to have the strides that we see, and the signs in its memory."""
    is_given = node.op in ("placeholder", "get_attr")
    return is_given and isinstance(value := example_value(node), Tensor) and not value.is_neg()


def overlaps_itself(value: Tensor) -> bool:
    pairs = zip(value.shape, value.stride(), strict=True)
    return any(size_of(stride) == 0 and size_of(size) != 1 for size, stride in pairs)


def _rule_for(node: Node, table: dict[Any, Callable[..., Any]]) -> Callable[..., Any]:
    if node.op != "call_function" or (rule := find(table, node.target)) is None:
        raise LeftToAten("there is no rule for it")
    return rule
