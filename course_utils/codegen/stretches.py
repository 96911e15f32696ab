"""The pass. It cuts a graph into stretches that we write code for, and calls that stay ATen's."""

import operator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from course_utils.codegen.building import build
from course_utils.codegen.fusion import in_order
from course_utils.codegen.parts import PARTS, Parts
from course_utils.codegen.program import Program, Signature
from course_utils.codegen.reading import Reader, is_guarded, overlaps_itself
from course_utils.codegen.rules import VIEWS, WRITES, find
from course_utils.codegen.schedule import schedule
from course_utils.codegen.terms import AtenIsFaster, Given, LeftToAten, Term
from course_utils.codegen.writer import Step
from course_utils.compiler.notices import say_once
from course_utils.compiler.watching import C_COMPILER, WATCHER
from course_utils.graphs import attribute_of, example_value, is_view, spelling, tidy, written_by
from course_utils.torch_private import dense_storage, tree_leaves


def generate_kernels(gm: GraphModule, parts: Parts) -> int:
    """Replace each stretch with one call of C, and return the number of kernels in them.

    A call that stays gets the reason in `meta["left_to_aten"]`.
    """
    before = PARTS.set(parts)
    try:
        return _generate(gm, parts)
    finally:
        PARTS.reset(before)


def _generate(gm: GraphModule, parts: Parts) -> int:
    symbols = {
        value.node.expr: node
        for node in gm.graph.find_nodes(op="placeholder")
        if isinstance(value := example_value(node), torch.SymInt) and value.node.expr.is_Symbol
    }
    stretch, closed = _Stretch(symbols), list[_Closed]()
    for node in [node for node in gm.graph.nodes if node.op not in ("placeholder", "get_attr")]:
        if stretch.has_read_what_is_written_by(node):
            closed += stretch.close(node)
            stretch = _Stretch(symbols)
        if not stretch.take(node) and stretch.must_come_before(node):
            closed += stretch.close(node)
            stretch = _Stretch(symbols)
    _say_what_is_left(gm)
    if not closed:
        return 0
    with WATCHER.get().stage(C_COMPILER):
        built = build([step for each in closed for step in each.steps], parts)
    programs = {c.call: Program(c.steps, c.signature, built, parts.plan_memory) for c in closed}
    for call, program in programs.items():
        call.target = program.as_a_function()
    tidy(gm)
    return sum(len(program.steps) for program in programs.values())


@dataclass
class _Closed:
    """A stretch that has its call in the graph, and waits for the C compiler."""

    call: Node
    steps: list[Step]
    signature: Signature


class _Stretch:
    """Calls that are put off until something else needs them, and then all run at once.

    A view is never a result. Whatever needs one gets its base, and ATen makes the view.
    """

    def __init__(self, symbols: dict[sympy.Symbol, Node]) -> None:
        self._symbols, self._reader = symbols, Reader(symbols)
        self._is_a_member: dict[Node, bool] = {}  # False for a view or a size of a member
        self._writes: list[Term] = []

    def has_read_what_is_written_by(self, node: Node) -> bool:
        """Its kernels are fused and put off, so a write must not come among their reads."""
        written = set(map(_memory, written_by(node))) - {None}
        return bool(written) and not written.isdisjoint(map(_memory, self._reader.given.values()))

    def must_come_before(self, node: Node) -> bool:
        has_an_order = node.op == "output" or written_by(node) or self._writes
        return bool(has_an_order) or self._follows(node)

    def take(self, node: Node) -> bool:
        """Make the call a part of the stretch. Return False if it is one for ATen."""
        if node in self._is_a_member or node.op == "output":
            return node.op != "output"
        try:
            if find(WRITES, node.target):
                self._take_write(node)
            elif not _is_a_size(node) and not find(VIEWS, node.target):
                self._is_a_member |= dict.fromkeys(self._reader.call(node), True)
            elif self._follows(node):
                if not _is_a_size(node):
                    self._reader.view(node)
                self._is_a_member[node] = False
        except LeftToAten as reason:
            node.meta["left_to_aten"] = reason.with_traceback(None)
            return False
        return True

    def close(self, before: Node) -> list[_Closed]:
        """Put one call in the place of the members, if there are any."""
        if not self._is_a_member:
            return []
        members = (node for node, is_one in self._is_a_member.items() if is_one)
        needed = list(filter(self._is_used_outside, members))
        results, nodes = list(map(self._reader.result, needed)), self._reader.given
        roots = [*self._writes, *results]
        given = [term for term in in_order(roots) if isinstance(term, Given)]
        inputs = [term for term in given if not term.is_constant]
        signature = Signature(
            symbols=list(self._symbols),
            inputs=inputs,
            unguarded=[n for n, term in enumerate(inputs) if not is_guarded(nodes[term])],
            constants={t.place.buffer: attribute_of(nodes[t]) for t in given if t.is_constant},
            results=results,
        )
        operands = (*self._symbols.values(), *(nodes[term] for term in inputs))
        return [_Closed(self._replace(needed, operands, before), schedule(roots), signature)]

    def _replace(self, needed: list[Node], operands: tuple[Node, ...], before: Node) -> Node:
        graph = before.graph
        with graph.inserting_before(before):
            call = graph.create_node("call_function", Program, operands, name="kernels")
            for number, node in enumerate(needed):
                pick = graph.call_function(operator.getitem, (call, number))
                node.replace_all_uses_with(pick, propagate_meta=True)
        for node in reversed(self._is_a_member):
            if not node.users:
                graph.erase_node(node)
        for view in (node for node in self._is_a_member if node.users):
            before.prepend(view)
        return call

    def _take_write(self, node: Node) -> None:
        """Only to an input, as to a KV cache, and only of values that do not come from it."""
        target: Any = node.args[0]
        base, reader = target, self._reader
        while base.op != "placeholder" and find(VIEWS, base.target):
            base = base.args[0]
        if (
            base.op != "placeholder"
            or not is_guarded(base)
            or overlaps_itself(example_value(target))
        ):
            raise AtenIsFaster("it writes to memory that no kernel is given")
        write = reader.write(node)
        operands = tree_leaves(node.args[1:])
        read = in_order([reader.operand(each) for each in operands if isinstance(each, Node)])
        if any(
            _memory(reader.given[term]) == _memory(base) for term in read if term in reader.given
        ):
            raise AtenIsFaster("it reads what it writes")
        node.replace_all_uses_with(target)
        self._writes.append(write)
        self._is_a_member[node] = True

    def _follows(self, node: Node) -> bool:
        return any(each in self._is_a_member for each in node.all_input_nodes)

    def _is_used_outside(self, node: Node) -> bool:
        is_a_member = self._is_a_member
        return any(
            user not in is_a_member or (not is_a_member[user] and self._is_used_outside(user))
            for user in node.users
        )


def _is_a_size(node: Node) -> bool:
    """Whether it is worked out from sizes alone."""
    is_a_number = isinstance(example_value(node), torch.SymInt | torch.SymBool | int)
    is_about_sizes = "sym_" in str(node.target) or not hasattr(node.target, "namespace")
    return is_a_number and is_about_sizes and node.target is not operator.getitem


def _memory(node: Node) -> int | None:
    return dense_storage(example_value(node))


def _say_what_is_left(gm: GraphModule) -> None:
    """Nobody expects us to compile a view, an assertion, or another library's op."""
    say_once(
        *(
            f"{spelling(node)} is left to ATen, as {reason}."
            for node in gm.graph.nodes
            if type(reason := node.meta.get("left_to_aten")) is LeftToAten
            and getattr(node.target, "namespace", None) in ("aten", "prims")
            and not is_view(node)
            and example_value(node) is not None
        ),
        name_single_ops=True,
    )
