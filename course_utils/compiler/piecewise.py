"""Piecewise compilation: cut a captured graph, and compile pieces that are the same only once.

Where to cut, and when two pieces are the same, are lab 23's answers. A piece is compiled at its
first call, since only then are its real inputs known.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.fx.passes.split_module import split_module

from course_utils.compiler.guards import Backend
from course_utils.compiler.notices import say_once
from course_utils.graphs import calls, communicates, example_value, op_name, spelling
from course_utils.graphs.effects import mode_switches
from course_utils.torch_private import compile_lock, guard_on, tree_leaves

ChooseCuts = Callable[[GraphModule], Collection[Node]]  # the calls after which a new piece begins
PieceKey = Callable[[GraphModule, list[Tensor]], Hashable]  # equal if one compilation serves both

# `split_module` repeats these switches in each piece that they reach. The last one only counts.
_MAY_REACH_A_CUT = "_set_grad_enabled", "_enter_autocast", "_exit_autocast", "_log_api_usage_once"
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


def compile_in_pieces(
    backend: Backend,
    captured: GraphModule,
    inputs: list[Any],
    choose_cuts: ChooseCuts | None = None,
    piece_key: PieceKey | None = None,
) -> Callable[..., Any]:
    """A function that does what the graph does. If it cannot be cut, the backend gets it whole."""

    def whole(reason: str) -> Callable[..., Any]:
        say_once(f"A graph is compiled whole, and not in pieces, since {reason}.")
        return backend(captured, inputs)

    if not choose_cuts or not piece_key:
        return whole("that takes lab 23's choose_cuts and piece_key")
    if reason := _obstacle(captured, inputs):
        return whole(reason)
    if not (cuts := choose_cuts(captured)):
        return whole("it has no attention after which it can be cut")
    compiled: dict[Hashable, Callable[..., Any]] = {}  # for one graph, and so for one set of modes

    def compile_once(piece: GraphModule, given: list[Tensor]) -> Callable[..., Any]:
        with compile_lock:
            if (key := piece_key(piece, given)) not in compiled:
                compiled[key] = backend(piece, given)
            return compiled[key]

    outer, pieces = split(captured, cuts)
    for name, piece in pieces.items():
        delattr(outer, name)  # or only a module could take its place
        setattr(outer, name, _at_its_first_call(compile_once, piece))
    return outer.forward


def split(gm: GraphModule, cuts: Collection[Node]) -> tuple[GraphModule, dict[str, GraphModule]]:
    """A graph that calls the pieces in turn, and those by their names in it."""
    numbers, number = {}, 0
    for node in calls(gm):
        numbers[node] = number
        number += node in cuts
    outer = split_module(gm, gm, numbers.__getitem__, keep_original_order=True, tuple_return=True)
    names = [str(node.target) for node in calls(outer) if node.op == "call_module"]
    pieces = {name: getattr(outer, name) for name in names}
    # Inside a backend, these are of a class that writes its code on demand, and is slower to call.
    return GraphModule(outer, outer.graph), {n: GraphModule(p, p.graph) for n, p in pieces.items()}


def is_attention(node: Node) -> bool:
    return op_name(node) == "scaled_dot_product_attention"


def _at_its_first_call(compile_once: Backend, piece: GraphModule) -> Callable[..., Any]:
    """No tracer guards what passes between pieces. One that ran uncompiled may change strides."""
    versions: list[tuple[Callable[..., bool], Callable[..., Any]]] = []

    def run(*given: Tensor) -> Any:
        for accepts, compiled in versions:
            if accepts(*given):
                return compiled(*given)
        accepts, compiled = guard_on(*given), compile_once(piece, list(given))
        versions.append((accepts, compiled))
        return compiled(*given)

    return run


def _obstacle(captured: GraphModule, inputs: Sequence[Any]) -> str:
    values = tree_leaves([example_value(node) for node in captured.graph.nodes])
    tensors = [value for value in values if isinstance(value, Tensor)]
    results = tree_leaves([example_value(node) for node in calls(captured)])
    if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
        return "it has a sparse or nested tensor"
    if any(isinstance(value, _SYMBOLIC) for value in values) or free_symbols(tensors):
        return "it has symbolic sizes or numbers. Try dynamic=False"
    if any(type(value) not in (Tensor, nn.Parameter) for value in inputs):
        return "an input is not a plain tensor"
    if any(isinstance(value, Tensor) and value.grad_fn for value in results):
        return "it needs gradients"
    if any(map(communicates, calls(captured))):
        return "it has collectives"
    switches = mode_switches(captured.graph)
    if switch := next((node for node in switches if op_name(node) not in _MAY_REACH_A_CUT), None):
        return f"{spelling(switch)} would have to hold from one piece to the next"
    return ""
