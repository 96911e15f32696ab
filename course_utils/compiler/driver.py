"""The one driver. It takes a graph through the phases, and records what each pass did."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch.fx import GraphModule

from course_utils.compiler.freezing import freezing
from course_utils.compiler.guards import guarded, symbolic_sizes
from course_utils.compiler.layouts import (
    Boxed,
    copy_complex_views,
    note_layouts,
    output_layouts,
    reads_raw_memory,
    restore_layouts,
    restoring_outputs,
)
from course_utils.compiler.lowering import Decompositions, lower_with
from course_utils.compiler.notices import say_once
from course_utils.compiler.watching import LOWERING, WATCHER
from course_utils.graphs import calls
from course_utils.graphs.capture import Partitioner
from course_utils.graphs.editing import updating_layouts
from course_utils.graphs.passes import NamedPass, Phase, Stage, named
from course_utils.torch_private import default_partition, inductor, make_boxed_func

Runner = Callable[[GraphModule], Callable[..., Any]]


class Compiler:
    """A backend for Dynamo or for lab 20's tracer. Within a phase, passes run in the order given.

    A graph that needs gradients is cut in two. Given a `partitioner`, each half gets the final
    passes. Any other graph goes through every phase, and the `runner` makes a function of it.
    If it `takes_symbolic_sizes` for a graph, that gets no `LOWERED` or `FROZEN` pass. If not, the
    graph is compiled for each size. `stages` gets a list for each graph that met a pass.
    """

    def __init__(
        self,
        passes: Iterable[NamedPass],
        runner: Runner,
        decompositions: Decompositions = inductor.decompositions,
        partitioner: Partitioner | None = None,
        freezing: bool = False,
        takes_symbolic_sizes: Callable[[GraphModule], bool] = lambda captured: False,
    ) -> None:
        self.passes, self.runner, self.decompositions = list(passes), runner, decompositions
        self.partitioner, self.freezing = partitioner, freezing
        self.takes_symbolic_sizes = takes_symbolic_sizes
        self.stages: list[list[Stage]] = []

    def __call__(self, captured: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        record = _run(self.passes_in(Phase.CAPTURED), captured)

        def compile_graph(gm: GraphModule, examples: list[Any]) -> Callable[..., Any]:
            own = record.copy()
            with WATCHER.get().stage(LOWERING):
                compiled = self.lower(gm, examples, own)
            self.stages += [own] if own else []
            record.clear()  # those passes ran once, for however many sizes
            return compiled

        return guarded(compile_graph, captured, inputs, self.takes_symbolic_sizes(captured))

    @property
    def rewrites(self) -> Counter[str]:
        """How often each pass has fired, over all graphs."""
        counts: Counter[str] = Counter()
        for stage in chain.from_iterable(self.stages):
            counts[stage.name] += stage.rewrites
        return counts

    def passes_in(self, phase: Phase) -> list[NamedPass]:
        return [a_pass for a_pass in self.passes if a_pass.phase is phase]

    def lower(self, gm: GraphModule, inputs: list[Any], record: list[Stage]) -> Callable[..., Any]:
        """All that comes after the passes on the captured graph."""

        def rewrite_half(half: GraphModule) -> None:
            if self.partitioner:
                record.extend(_run(self.passes_in(Phase.FINAL), half))
            else:
                say_once("A graph that needs gradients runs uncompiled. Use torch.no_grad().")

        return lower_with(
            partial(self._compile_inference, record),
            gm,
            inputs,
            decompositions=self.decompositions,
            partitioner=self.partitioner or default_partition,
            rewrite_half=rewrite_half,
        )

    def _compile_inference(self, record: list[Stage], gm: GraphModule, inputs: list[Any]) -> Boxed:
        layouts = output_layouts(gm)
        note_layouts(gm)
        record += _run([named(copy_complex_views, Phase.LOWERED, changes_shapes=True)], gm)
        # Only fixed strides can be put back.
        may_change_strides = not symbolic_sizes(inputs) and not any(
            map(reads_raw_memory, calls(gm))
        )
        record += _run(self.passes_in(Phase.LOWERED), gm) if may_change_strides else []
        last = [*self.passes_in(Phase.FROZEN)] if may_change_strides else []
        last += [named(restore_layouts, Phase.FINAL), *self.passes_in(Phase.FINAL)]
        before = len(record)

        def finish(gm: GraphModule) -> Callable[..., Any]:
            record[before:] = _run(last, gm)  # other weights make the same stages again
            return restoring_outputs(layouts, WATCHER.get().running(gm, self.runner(gm)), gm)

        can_freeze = self.freezing and not torch.is_grad_enabled()
        return make_boxed_func(freezing(gm, inputs, finish) if can_freeze else finish(gm))


def _run(passes: list[NamedPass], gm: GraphModule) -> list[Stage]:
    record = []
    for each in passes:
        old = set(gm.graph.nodes)
        layouts = updating_layouts(gm) if each.changes_shapes else nullcontext()
        with WATCHER.get().stage(each.name, gm), layouts:
            count = each.run(gm)
        new = set(gm.graph.nodes)
        created, erased = ({node.name for node in nodes} for nodes in (new - old, old - new))
        record.append(Stage(each.name, count, created, erased, gm.code))
    if passes:
        gm.recompile()
    return record
