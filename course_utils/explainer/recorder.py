"""Watch a compiler: the time of each stage, what each pass changes, and each launch of a call."""

import operator
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.fx import GraphModule, Interpreter, Node

from course_utils.codegen.program import Program
from course_utils.codegen.writer import Step
from course_utils.compiler.watching import Watcher
from course_utils.explainer import counting
from course_utils.explainer.facts import Block, Change, Facts, Launch, Listing, Op, op_of
from course_utils.graphs import calls, example_value, is_view, source_of
from course_utils.loops.launching import kernel_launched_by
from course_utils.torch_private import dense_storage

Runs = list[tuple[Listing, list[float]]]  # the graphs of one call, with each launch's seconds


class Recorder(Watcher):
    """While `runs` is a list, each graph that is called is timed launch by launch."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.runs: Runs | None = None
        self.is_first_call = True
        self._codes: dict[str, str] = {}
        self._open = [""]  # the stages that we are in. Time counts for the innermost
        self._since = time.perf_counter()

    @contextmanager
    def stage(self, name: str, gm: GraphModule | None = None) -> Iterator[None]:
        if not self.is_first_call:
            yield
            return
        with self._charging(""):
            before = {node: (node.target, node.all_input_nodes) for node in calls(gm)} if gm else {}
            old = {node: op_of(node) for node in before}
        with self._charging(name):
            yield
        if gm:
            with self._charging(""):
                self._note_changes(name, gm, before, old)

    def running(self, gm: GraphModule, run: Callable[..., Any]) -> Callable[..., Any]:
        timer = _Timer(gm, self._codes)
        return lambda *inputs: run(*inputs) if self.runs is None else timer.time(inputs, self.runs)

    def wrote(self, kernel: str, code: str) -> None:
        self._codes[kernel] = code

    def takes_notice(self, sentences: tuple[str, ...], name_single_ops: bool) -> bool:
        if not name_single_ops:  # the page lists those with their lines
            self.facts.notices += [each for each in sentences if each not in self.facts.notices]
        return True

    @contextmanager
    def _charging(self, name: str) -> Iterator[None]:
        """The stage with no name is our own work."""
        self._charge()
        self._open.append(name)
        try:
            yield
        finally:
            self._charge()
            self._open.pop()

    def _charge(self) -> None:
        before, self._since = self._since, time.perf_counter()
        if name := self._open[-1]:
            self.facts.stages[name] = self.facts.stages.get(name, 0) + self._since - before

    def _note_changes(
        self, name: str, gm: GraphModule, before: dict[Node, Any], old: dict[Node, Op]
    ) -> None:
        after = {node: node.target for node in calls(gm)}
        erased = [node for node, (target, _) in before.items() if after.get(node) != target]
        created = [node for node in after if node not in before or before[node][0] != after[node]]
        _note_origins(created, {node: before[node][1] for node in erased})
        change = self.facts.changes.setdefault(name, Change())
        change.erased += Counter(old[node] for node in erased if not _only_picks(node))
        change.created += Counter(op_of(node) for node in created if not _only_picks(node))


def _note_origins(created: list[Node], erased: dict[Node, list[Node]]) -> None:
    """A call that took over an erased one's value stands for it, and for what only that needed."""
    by_value = {id(example_value(node)): node for node in erased}
    roots = {new: old for new in created if (old := by_value.get(id(example_value(new))))}
    others = erased.keys() - roots.values()
    for new, root in roots.items():
        found, waiting = [], [root]
        while waiting:
            if (node := waiting.pop()) not in found:
                found.append(node)
                waiting += (each for each in erased[node] if each in others)
        new.meta["origins"] = _ops_of(found[::-1])


def _ops_of(nodes: list[Node]) -> tuple[Op, ...]:
    """Those of the calls as they were lowered, before a pass fused any."""
    nodes = [node for node in nodes if not _only_picks(node)]
    nodes = [node for node in nodes if not is_view(node)] or nodes
    return tuple(op for node in nodes for op in node.meta.get("origins") or [op_of(node)])


def _only_picks(node: Node) -> bool:
    return node.target is operator.getitem


class _Timer(Interpreter):
    """Runs a graph that the driver has finished."""

    def __init__(self, gm: GraphModule, codes: dict[str, str]) -> None:
        super().__init__(gm)
        self.extra_traceback, self._codes = False, codes
        self._listing: Listing | None = None
        self._launching = set(filter(_launches, calls(gm)))

    def time(self, inputs: tuple[Any, ...], runs: Runs) -> Any:
        self._seconds: list[float] = []
        self._arguments: dict[Node, tuple[Any, ...]] = {}  # of each stretch
        results = self.run(*inputs)
        self._listing = self._listing or self._list()
        runs.append((self._listing, self._seconds))
        return results

    def run_node(self, node: Node) -> Any:
        if node not in self._launching:
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if program := _program_of(node):
            self._arguments[node] = args
            return program(*args, around=self._timed)
        with self._timed():
            return node.target(*args, **kwargs)  # type: ignore[operator]

    @contextmanager
    def _timed(self, step: Step | None = None) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds.append(time.perf_counter() - start)

    def _list(self) -> Listing:
        launches, blocks = list[Launch](), list[Block]()
        lives: dict[int | None, Block] = {}  # of what lies outside the arena, by its storage
        starts: dict[Node, int] = {}
        given = {_storage(n) for n in self.graph.nodes if n.op in ("placeholder", "get_attr")}
        for node in self.graph.nodes:
            first = len(launches)
            if program := _program_of(node):
                arguments = self._arguments[node]
                symbols = program.symbols_in(arguments)
                launches += (_of_a_step(step, symbols) for step in program.steps)
                for life, span in program.arena_for(arguments):
                    life = range(first + life.start, first + life.stop)
                    blocks.append(Block(life, len(span), span.start))
            elif node in self._launching:
                launches.append(_of_a_call(node, self._codes))
            starts[node] = starts[source_of(node)] if _only_picks(node) else first
            for each in (node, *node.all_input_nodes):
                if (key := _storage(each)) and key not in given:
                    block = lives.get(key) or Block(range(starts[each], 0), _bytes(each))
                    lives[key] = block._replace(life=range(block.life.start, len(launches)))
        return Listing(launches, [*blocks, *lives.values()])


def _storage(node: Node) -> int | None:
    return dense_storage(example_value(node))


def _bytes(node: Node) -> int:
    return counting.bytes_in(example_value(node))


def _program_of(node: Node) -> Program | None:
    return getattr(node.target, "program", None)


def _launches(node: Node) -> bool:
    """Views, sizes and assertions take no time to speak of."""
    has_a_tensor = _bytes(node) > 0 and not is_view(node) and not _only_picks(node)
    return node.op == "call_function" and (has_a_tensor or bool(_program_of(node)))


def _of_a_step(step: Step, symbols: dict[Any, int]) -> Launch:
    counts = counting.counts_of_a_step(step, symbols)
    return Launch(step.label, _ops_of(step.origins), *counts, code=step.source)


def _of_a_call(node: Node, codes: dict[str, str]) -> Launch:
    ops, moved = _ops_of([node]), counting.bytes_of_a_call(node)
    if kernel := kernel_launched_by(node):
        code = codes.get(kernel.name) or repr(kernel)
        return Launch(kernel.name, ops, moved, kernel.operations, False, code)
    reason = str(node.meta.get("left_to_aten", "this compiler generates no code for it"))
    counts = moved, counting.operations_of_a_call(node), bool(counting.products_in(node))
    return Launch(op_of(node).name, ops, *counts, why_left=reason)
