"""From a program to the *lowered* graph that a serving backend's passes work on.

A lowered graph has ATen ops and fixed shapes, and a fake tensor in each node's `meta["val"]`. It
writes to nothing until its end, where a `copy_` updates each input that the program changed.
"""

import copy
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_guarding_hint

from course_utils.graphs import aten, example_value, find_calls, propagate, source_of, tidy
from course_utils.graphs.capture import first_graph, stop_at
from course_utils.serving.layouts import output_layouts, restoring_outputs
from course_utils.torch_private import aot_autograd, make_boxed_func
from course_utils.torch_private.inductor import (
    decompositions,
    freeze,
    hold_weights,
    with_real_tensors,
)

# It gets a lowered graph, and a function that freezes it and returns the positions of the inputs
# that are kept. What it returns is boxed.
Compiler = Callable[[GraphModule, Callable[[], list[int]]], Callable[[list[Any]], Any]]


def inference_backend(
    compiler: Compiler, freezing: bool = False, buffers: bool = True
) -> Callable[..., Any]:
    """A `torch.compile` backend around `compiler`. Graphs that need gradients run as they are.

    With `freezing`, the parameters can be frozen, and unless `buffers` is false, the buffers too.
    """

    def backend(captured: GraphModule, inputs: list[Any]) -> Any:
        fix_sizes(inputs)
        fix_floats(captured)
        can_freeze = freezing and not torch.is_grad_enabled()
        if can_freeze:
            inputs = hold_weights(captured, inputs, buffers)
        expected = len([*captured.parameters(), *captured.buffers(), *inputs])

        def compile_lowered(gm: GraphModule, fakes: list[Any]) -> Any:
            def freeze_weights() -> list[int]:
                # aot_autograd merges inputs that overlap and are written, and `freeze` cannot tell.
                if not can_freeze or len(fakes) != expected:
                    return list(range(len(fakes)))
                kept = freeze(captured, gm, fakes)
                propagate(gm)
                tidy(gm)
                return kept

            with with_real_tensors():
                normalise(gm)
                layouts = output_layouts(gm)
                return restoring_outputs(layouts, compiler(gm, freeze_weights), gm)

        return aot_autograd(
            fw_compiler=lambda gm, _: make_boxed_func(gm),
            inference_compiler=compile_lowered,
            decompositions=decompositions(),
            keep_inference_input_mutations=True,
        )(captured, inputs)

    return backend


def fix_sizes(inputs: list[Any]) -> None:
    """Inside a backend, add guards so that another size gets another graph."""
    for size in inputs:
        if isinstance(size, torch.SymInt):
            int(size)


def fix_floats(captured: GraphModule) -> None:
    """After a model with another `eps`, Dynamo makes that an input, which no pattern matches."""
    for node in captured.graph.find_nodes(op="call_method", target="item"):
        value = example_value(node)
        if isinstance(value, torch.SymFloat) and has_guarding_hint(value):
            float(value)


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
        return first_graph(program, args, inference_backend(compiler, freezing=True))[0], kept


def normalise(gm: GraphModule) -> None:
    """Make a graph from aot_autograd into a lowered one."""
    # A reshape works whatever strides a pass leaves its input with. A view may not.
    for node in find_calls(gm, aten.view.default):
        node.target = aten.reshape.default
    # `x[:, :n]` leaves a slice of all the rows, if their number depends on the data.
    for node in find_calls(gm, aten.slice.Tensor):
        if node.args[2:] == (0, sys.maxsize):
            node.replace_all_uses_with(source_of(node))
    # These only repeat the split's own tests, and would keep its sizes alive after it has gone.
    for node in find_calls(gm, aten._assert_scalar.default):
        if _only_about_split_sizes(node):
            gm.graph.erase_node(node)
    tidy(gm)


def _only_about_split_sizes(node: Node) -> bool:
    if node.target is aten._local_scalar_dense.default:
        return any(user.target is aten.split_with_sizes.default for user in node.users)
    return bool(node.all_input_nodes) and all(map(_only_about_split_sizes, node.all_input_nodes))
