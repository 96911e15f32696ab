"""Lowered graphs in hand, and a backend around a student's function, for labs 10 to 15."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from course_utils.compiler.guards import Backend, fix_sizes, guarded
from course_utils.compiler.layouts import Boxed, output_layouts, restoring_outputs
from course_utils.compiler.lowering import lower_with
from course_utils.graphs import example_value, propagate, tidy
from course_utils.graphs.capture import first_graph, stop_at
from course_utils.torch_private import inductor, make_boxed_func

# It gets a lowered graph, and a function that freezes it and returns the positions of the inputs
# that are kept.
InferenceCompiler = Callable[[GraphModule, Callable[[], list[int]]], Boxed]


def inference_backend(
    compiler: InferenceCompiler, freezing: bool = False, buffers: bool = True
) -> Backend:
    """A `torch.compile` backend around `compiler`. Graphs that need gradients run as they are.

    With `freezing`, the parameters can be frozen, and unless `buffers` is false, the buffers too.
    """

    def backend(captured: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        fix_sizes(inputs)
        can_freeze = freezing and not torch.is_grad_enabled()
        if can_freeze:
            inputs = inductor.hold_weights(captured, inputs, buffers)
        compile_inference = partial(_with_inductors_freezing, compiler, captured, can_freeze)
        return guarded(partial(lower_with, compile_inference), captured, inputs)

    return backend


def lower(
    program: Callable[..., Any], *args: Any, frozen: bool = False
) -> tuple[GraphModule, list[Any]]:
    """The lowered graph of `program(*args)`, and the graph's inputs. Nothing is run."""

    def compiler(gm: GraphModule, freeze_weights: Callable[[], list[int]]) -> Any:
        kept = freeze_weights()
        return make_boxed_func(lambda *inputs: stop_at(gm)(*(inputs[index] for index in kept)))

    with torch.no_grad():
        return first_graph(program, args, inference_backend(compiler, frozen))


def lower_and_watch_freezing(
    program: Callable[..., Any], *args: Any
) -> tuple[GraphModule, list[int]]:
    """The lowered graph just before it is frozen, and the inputs that freezing then keeps.

    The parameters and buffers are its first inputs.
    """
    kept: list[int] = []

    def compiler(gm: GraphModule, freeze_weights: Callable[[], list[int]]) -> Any:
        before = GraphModule(gm, copy.deepcopy(gm.graph))
        kept.extend(freeze_weights())
        return make_boxed_func(stop_at(before))

    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        return first_graph(program, args, inference_backend(compiler, True))[0], kept


def _with_inductors_freezing(
    compiler: InferenceCompiler,
    captured: GraphModule,
    can_freeze: bool,
    gm: GraphModule,
    examples: list[Any],
) -> Boxed:
    fakes = list(map(example_value, gm.graph.find_nodes(op="placeholder")))

    def freeze_weights() -> list[int]:
        # aot_autograd merges inputs that overlap and are written, and `freeze` cannot tell.
        if not can_freeze or len(fakes) != len(examples):
            return list(range(len(fakes)))
        kept = inductor.freeze(captured, gm, fakes)
        propagate(gm)
        tidy(gm)
        return kept

    layouts = output_layouts(gm)
    return restoring_outputs(layouts, compiler(gm, freeze_weights), gm)
