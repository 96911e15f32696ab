"""The one driver. It takes a graph through the phases, and records what each pass did."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any

from torch.fx import GraphModule

from course_utils.compiler.guards import unless_aliased
from course_utils.compiler.layouts import (
    Boxed,
    copy_complex_views,
    note_layouts,
    reads_raw_memory,
    restore_layouts,
)
from course_utils.compiler.lowering import Decompositions, lower_with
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
    `stages` gets a list for each graph that met a pass.
    """

    def __init__(
        self,
        passes: Iterable[NamedPass],
        runner: Runner,
        decompositions: Decompositions = inductor.decompositions,
        partitioner: Partitioner | None = None,
        freezing: bool = False,
    ) -> None:
        self.passes, self.runner, self.decompositions = list(passes), runner, decompositions
        self.partitioner, self.freezing = partitioner, freezing
        self.stages: list[list[Stage]] = []

    def __call__(self, captured: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        return unless_aliased(self._compile, captured, inputs)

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
        for_halves = self.passes_in(Phase.FINAL) if self.partitioner else []
        return lower_with(
            partial(self._compile_inference, record),
            gm,
            inputs,
            decompositions=self.decompositions,
            freezing=self.freezing,  # never a buffer: it may be a cache that another graph writes
            partitioner=self.partitioner or default_partition,
            rewrite_half=lambda half: record.extend(_run(for_halves, half)),
        )

    def _compile(self, captured: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        record = _run(self.passes_in(Phase.CAPTURED), captured)
        compiled = self.lower(captured, inputs, record)
        if record:
            self.stages.append(record)
        return compiled

    def _compile_inference(
        self, record: list[Stage], gm: GraphModule, freeze_weights: Callable[[], list[int]]
    ) -> Boxed:
        note_layouts(gm)
        record += _run([named(copy_complex_views, Phase.LOWERED, changes_shapes=True)], gm)
        may_change_strides = not any(map(reads_raw_memory, calls(gm)))
        record += _run(self.passes_in(Phase.LOWERED), gm) if may_change_strides else []
        kept = freeze_weights()
        record += _run(self.passes_in(Phase.FROZEN), gm) if may_change_strides else []
        record += _run([named(restore_layouts, Phase.FINAL), *self.passes_in(Phase.FINAL)], gm)
        run = self.runner(gm)
        return make_boxed_func(lambda *inputs: run(*[inputs[index] for index in kept]))


def _run(passes: list[NamedPass], gm: GraphModule) -> list[Stage]:
    record = []
    for each in passes:
        old = set(gm.graph.nodes)
        with updating_layouts(gm) if each.changes_shapes else nullcontext():
            count = each.run(gm)
        new = set(gm.graph.nodes)
        created, erased = ({node.name for node in nodes} for nodes in (new - old, old - new))
        record.append(Stage(each.name, count, created, erased, gm.code))
    if passes:
        gm.recompile()
    return record
