"""The starter backend: hold the weights, run passes, and then run the graph or compile it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import GraphModule

from course_utils.compiler.driver import Compiler
from course_utils.compiler.guards import fix_sizes
from course_utils.graphs import example_value
from course_utils.graphs.capture import first_graph, stop_at
from course_utils.graphs.passes import NamedPass, Pass, Phase, Stage, named
from course_utils.torch_private.inductor import compile_with_inductor, hold_weights


class Backend(Compiler):
    """For inference on weights that no longer change. `rewrites` counts by each pass's name.

    The passes get the held graph, in order. A `NamedPass`, as in lab 10, gets the lowered graph
    after those. With `inductor`, Inductor compiles what they leave.
    """

    def __init__(self, passes: Iterable[Pass | NamedPass], inductor: bool = False) -> None:
        records = (p if isinstance(p, NamedPass) else named(p, Phase.CAPTURED) for p in passes)
        super().__init__(records, runner=_with_inductor if inductor else lambda gm: gm.forward)
        self.inductor = inductor

    def __call__(self, captured: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        if torch.is_grad_enabled():
            raise RuntimeError("This backend is for inference. Call the model under no_grad.")
        return super().__call__(*take_weights(captured, inputs))

    def lower(self, gm: GraphModule, inputs: list[Any], record: list[Stage]) -> Callable[..., Any]:
        gm = GraphModule(gm, gm.graph)  # which leaves behind the weights that were replaced
        if self.passes != self.passes_in(Phase.CAPTURED):
            return super().lower(gm, inputs, record)
        return compile_with_inductor(gm, inputs, lowered=False) if self.inductor else gm.forward


def held_graph(program: Callable[..., Any], *args: Any) -> tuple[GraphModule, list[Any]]:
    """The graph that a `Backend`'s first pass gets for `program(*args)`, and its inputs."""
    with torch.no_grad():
        return first_graph(program, args, lambda gm, inputs: stop_at(take_weights(gm, inputs)[0]))


def take_weights(captured: GraphModule, inputs: list[Any]) -> tuple[GraphModule, list[Any]]:
    """Inside a backend, make Dynamo's graph a held one. Return it and its remaining inputs."""
    fix_sizes(inputs)
    return captured, hold_weights(captured, inputs, buffers=True)


def _with_inductor(lowered: GraphModule) -> Callable[..., Any]:
    fakes = list(map(example_value, lowered.graph.find_nodes(op="placeholder")))
    boxed = compile_with_inductor(lowered, fakes, lowered=True)
    return lambda *inputs: boxed(list(inputs))
