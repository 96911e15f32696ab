"""The pass. It cuts a graph into stretches that we write code for, and calls that stay ATen's."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from course_utils.compiler.notices import say_once
from course_utils.graphs import (
    constant_of,
    example_value,
    is_view,
    spelling,
    storage_id,
    tidy,
    written_by,
)
from solutions.compiler.codegen import terms
from solutions.compiler.codegen.building import Built, build
from solutions.compiler.codegen.formulas import DTYPES
from solutions.compiler.codegen.fusion import in_order
from solutions.compiler.codegen.indexing import count, size_of
from solutions.compiler.codegen.program import Program, Signature
from solutions.compiler.codegen.rules import RULES, VIEWS, WRITES, Out, find
from solutions.compiler.codegen.schedule import schedule
from solutions.compiler.codegen.terms import AtenIsFaster, Given, LeftToAten, Result, Term
from solutions.compiler.codegen.values import Buffer, Place
from solutions.compiler.codegen.writer import Step


def generate_kernels(gm: GraphModule) -> int:
    """Replace each stretch with one call of C, and return the number of kernels in them.

    A call that stays gets the reason in `meta["left_to_aten"]`.
    """
    symbols = {
        value.node.expr: node
        for node in gm.graph.find_nodes(op="placeholder")
        if isinstance(value := example_value(node), torch.SymInt) and value.node.expr.is_Symbol
    }
    closed, stretch = [], _Stretch(symbols)
    for node in [node for node in gm.graph.nodes if node.op not in ("placeholder", "get_attr")]:
        if stretch.must_end_before(node):
            closed, stretch = [*closed, *stretch.close(node)], _Stretch(symbols)
        if not stretch.take(node) and stretch.is_needed_by(node):
            closed, stretch = [*closed, *stretch.close(node)], _Stretch(symbols)
    if closed:
        built = build([step for each in closed for step in each.steps])
        for each in closed:
            each.finish(built)
    tidy(gm)
    _say_what_is_left(gm)
    return sum(len(each.call.target.program.steps) for each in closed)  # type: ignore[union-attr]


def programs_in(gm: GraphModule) -> list[Program]:
    return [node.target.program for node in gm.graph.nodes if hasattr(node.target, "program")]


@dataclass
class _Closed:
    """A stretch that has its call in the graph, and waits for the C compiler."""

    call: Node
    steps: list[Step]
    signature: Signature

    def finish(self, built: Built) -> None:
        program = Program(self.steps, self.signature, built)

        def run_kernels(*arguments: Any) -> list[Tensor]:
            return program(*arguments)

        vars(run_kernels).update(program=program)
        self.call.target = run_kernels


@dataclass
class _Stretch:
    """Calls that are put off until something else needs them, and then all run at once."""

    symbols: dict[sympy.Symbol, Node]
    members: list[Node] = field(default_factory=list)
    followers: dict[Node, None] = field(default_factory=dict)  # views of members, and their sizes
    pending: set[Node] = field(default_factory=set)  # both of those
    writes: list[Term] = field(default_factory=list)
    lowered: dict[Node, Any] = field(default_factory=dict)
    given: dict[Term, Node] = field(default_factory=dict)

    def must_end_before(self, node: Node) -> bool:
        """Kernels may be fused and put off, so none may read what another of the stretch changes."""
        changed = {_memory(target) for target in written_by(node)} - {None}
        return bool(changed) and not changed.isdisjoint(map(_memory, self.given.values()))

    def is_needed_by(self, node: Node) -> bool:
        """Whether a call of ATen's has to come after the stretch."""
        has_an_order = node.op == "output" or written_by(node) or self.writes
        return bool(has_an_order) or not self.pending.isdisjoint(node.all_input_nodes)

    def take(self, node: Node) -> bool:
        """Make the call a part of the stretch, if we can."""
        if node in self.pending or node.op == "output":
            return node in self.pending
        follows = not self.pending.isdisjoint(node.all_input_nodes)
        try:
            if _is_a_size(node) or find(VIEWS, node.target):
                if follows and not _is_a_size(node):
                    self.lowered[node] = self._lower(node, VIEWS)
                if follows:
                    self.followers[node] = None
                    self.pending.add(node)
            elif find(WRITES, node.target):
                self._take_write(node)
            else:
                self._take_member(node)
        except LeftToAten as reason:
            node.meta["left_to_aten"] = reason
            return False
        return True

    def close(self, before: Node) -> list[_Closed]:
        """Put one call in the place of the members."""
        if not self.members:
            return []
        needed = [node for node in self.members if self._is_used_outside(node)]
        results = list(map(self._result, needed))
        roots = [*self.writes, *results]
        steps, graph = schedule(roots), before.graph
        given = [term for term in in_order(roots) if isinstance(term, Given)]
        inputs = [term for term in given if not term.is_constant]
        signature = Signature(
            list(self.symbols),
            inputs,
            [n for n, term in enumerate(inputs) if not _is_guarded(self.given[term])],
            {t.place.buffer: constant_of(self.given[t]) for t in given if t.is_constant},  # type: ignore[misc]
            results,
        )
        with graph.inserting_before(before):
            operands = (*self.symbols.values(), *(self.given[term] for term in inputs))
            call = graph.call_function(generate_kernels, operands)
            for number, node in enumerate(needed):
                pick = graph.call_function(operator.getitem, (call, number))
                node.replace_all_uses_with(pick, propagate_meta=True)
        for node in sorted(self.pending, reverse=True):
            if not node.users:
                graph.erase_node(node)
        for node in (follower for follower in self.followers if follower.users):
            before.prepend(node)
        return [_Closed(call, steps, signature)]

    def _take_member(self, node: Node) -> None:
        lowered = self._lower(node, RULES)
        results = {} if isinstance(lowered, Term) else dict(enumerate(lowered))
        picks = {user: results.get(user.args[1]) for user in node.users if results}  # type: ignore[arg-type]
        if None in picks.values():
            raise LeftToAten("a further result of it is used")
        for each, term in {node: lowered, **picks}.items():
            self.lowered[each] = term
            self.members.append(each)
            self.pending.add(each)

    def _take_write(self, node: Node) -> None:
        target: Any = node.args[0]
        write = self._lower(node, WRITES)
        (base,) = (term for term in in_order([self._operand(target)]) if not term.sources)
        is_an_input = base in self.given and _is_guarded(self.given[base]) and not base.is_constant
        others = [self._operand(each) for each in node.all_input_nodes if each is not target]
        read = (self.given.get(term) for term in in_order(others))
        reads_it = _memory(target) in map(_memory, filter(None, read)) or node.args[1] is target
        if not is_an_input or reads_it or _overlaps_itself(example_value(target)):
            raise AtenIsFaster("it writes to memory that the kernels do not get, or that it reads")
        node.replace_all_uses_with(target)
        self.writes.append(write)
        self.members.append(node)
        self.pending.add(node)

    def _lower(self, node: Node, table: dict[Any, Callable[..., Any]]) -> Any:
        if (rule := find(table, node.target)) is None:
            raise LeftToAten("there is no rule for it")
        value = example_value(node)
        args, kwargs = map_arg((node.args, node.kwargs), self._operand)
        if table is WRITES:
            return rule(None, *args, **kwargs)
        if table is VIEWS:
            outs = self._out(value) if isinstance(value, Tensor) else list(map(self._out, value))
            return rule(outs, *args, **kwargs)
        if isinstance(value, Tensor):
            return self._as(rule(self._out(value), *args, **kwargs), value)
        made = rule(self._out(value[0]), *args, **kwargs)
        return [self._as(term, each) for term, each in zip(made, value, strict=False)]

    def _as(self, term: Term, value: Tensor) -> Term:
        if _overlaps_itself(value) or size_of(value.storage_offset()) != 0:
            raise LeftToAten("its result is laid out as a view")
        return term if term.dtype == self._out(value).dtype else terms.cast(term, value.dtype)

    def _operand(self, node: Node) -> Any:
        """A view from before the stretch is lowered when it is first read."""
        if node not in self.lowered:
            value = example_value(node)
            if isinstance(value, torch.SymInt | int):
                return self._size(value)
            try:
                self.lowered[node] = self._lower(node, VIEWS)
            except LeftToAten:
                out = self._out(value)
                place = Place(Buffer(out.dtype, count(out.shape)), self._strides(value))
                is_constant = constant_of(node) is not None and _is_guarded(node)
                self.lowered[node] = Given(*out, place=place, is_constant=is_constant)
                self.given[self.lowered[node]] = node
        return self.lowered[node]

    def _out(self, value: Any) -> Out:
        if not isinstance(value, Tensor) or value.layout != torch.strided or not value.is_cpu:
            raise LeftToAten("it is not on dense tensors of the CPU")
        if value.dtype not in DTYPES or value.dtype == torch.float64:
            raise LeftToAten(f"it has a tensor of {value.dtype}")
        if 0 in (shape := tuple(map(self._size, value.shape))):
            raise AtenIsFaster("it has an empty tensor")
        self._strides(value)
        return Out(shape, value.dtype)

    def _strides(self, value: Tensor) -> tuple[Any, ...]:
        return tuple(map(self._size, value.stride()))

    def _size(self, size: Any) -> Any:
        found = size_of(size)
        if not isinstance(found, int) and not found.free_symbols <= self.symbols.keys():
            raise LeftToAten("a size depends on the data")
        return found

    def _result(self, node: Node) -> Result:
        source, strides = self.lowered[node], self._strides(example_value(node))
        place = Place(Buffer(source.dtype, count(source.shape)), strides)
        return Result(source.shape, source.dtype, [source], terms.same_as(source), place=place)

    def _is_used_outside(self, node: Node) -> bool:
        return any(self._outside_users(node))

    def _outside_users(self, node: Node) -> Iterator[Node]:
        for user in node.users:
            if user not in self.pending:
                yield user
            elif user in self.followers:
                yield from self._outside_users(user)


def _is_a_size(node: Node) -> bool:
    """Whether it is worked out from sizes alone."""
    is_a_number = isinstance(example_value(node), torch.SymInt | torch.SymBool | int)
    is_about_sizes = "sym_" in str(node.target) or not hasattr(node.target, "namespace")
    return is_a_number and is_about_sizes and node.target is not operator.getitem


def _is_guarded(node: Node) -> bool:
    """Whether its tensor is sure to be laid out as its example is, and to hold its own values."""
    return node.op in ("placeholder", "get_attr") and not example_value(node).is_neg()


def _overlaps_itself(value: Tensor) -> bool:
    pairs = zip(value.shape, value.stride(), strict=True)
    return any(size_of(stride) == 0 and size_of(size) != 1 for size, stride in pairs)


def _memory(node: Node) -> int | None:
    value = example_value(node)
    return storage_id(value) if isinstance(value, Tensor) and value.layout == torch.strided else None


def _say_what_is_left(gm: GraphModule) -> None:
    """Of ATen's own ops. Nobody expects us to compile a view, or another library's op."""
    reasons = [
        f"{spelling(node)} is left to ATen, as {reason}."
        for node in gm.graph.nodes
        if type(reason := node.meta.get("left_to_aten")) is LeftToAten
        and getattr(node.target, "namespace", None) in ("aten", "prims")
        and not is_view(node)
        and example_value(node) is not None  # as for an assertion
    ]
    say_once(*reasons)
