"""The starter backend: hold the weights, run passes, and then run the graph or compile it."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from course_utils.graphs import Pass, propagate
from course_utils.graphs.capture import first_graph, stop_at
from course_utils.serving.layouts import note_layouts, restore_layouts
from course_utils.serving.lowering import fix_sizes, inference_backend
from course_utils.torch_private import make_boxed_func
from course_utils.torch_private.inductor import compile_with_inductor, hold_weights


@dataclass(frozen=True)
class Lowered:
    """Marks a pass that takes the lowered graph of lab 10."""

    run: Pass


class Backend:
    """For inference on weights that no longer change. `rewrites` counts by each pass's name.

    The passes get the held graph, in order. Any that are `Lowered` come after those. With
    `inductor`, Inductor compiles what they leave.
    """

    def __init__(self, passes: Iterable[Pass | Lowered], inductor: bool = False) -> None:
        self.passes, self.inductor = list(passes), inductor
        self.rewrites: Counter[str] = Counter()

    def __call__(self, captured: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        if torch.is_grad_enabled():
            raise RuntimeError("This backend is for inference. Call the model under no_grad.")
        gm, inputs = take_weights(captured, inputs)
        for a_pass in self.passes:
            if not isinstance(a_pass, Lowered):
                self._run(a_pass, gm)
        gm = GraphModule(gm, gm.graph)  # which leaves behind the weights that were replaced
        if any(isinstance(a_pass, Lowered) for a_pass in self.passes):
            return inference_backend(self._finish_lowered)(gm, inputs)
        return compile_with_inductor(gm, inputs, lowered=False) if self.inductor else gm.forward

    def _finish_lowered(self, gm: GraphModule, _: Any) -> Any:
        note_layouts(gm)
        for a_pass in self.passes:
            if isinstance(a_pass, Lowered):
                self._run(a_pass.run, gm)
                propagate(gm)
        restore_layouts(gm)
        fakes = [node.meta["val"] for node in gm.graph.find_nodes(op="placeholder")]
        return compile_with_inductor(gm, fakes, True) if self.inductor else make_boxed_func(gm)

    def _run(self, a_pass: Pass, gm: GraphModule) -> None:
        self.rewrites[getattr(a_pass, "__name__", repr(a_pass))] += a_pass(gm)


def held_graph(program: Callable[..., Any], *args: Any) -> tuple[GraphModule, list[Any]]:
    """The graph that a `Backend`'s first pass gets for `program(*args)`, and its inputs."""
    with torch.no_grad():
        return first_graph(program, args, lambda gm, inputs: stop_at(take_weights(gm, inputs)[0]))


def take_weights(captured: GraphModule, inputs: list[Any]) -> tuple[GraphModule, list[Any]]:
    """Inside a backend, make Dynamo's graph a held one. Return it and its remaining inputs."""
    fix_sizes(inputs)
    return captured, hold_weights(captured, inputs, buffers=True)
