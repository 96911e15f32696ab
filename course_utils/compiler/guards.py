"""What the stages assume of a graph's inputs, and what sees to it that each call is like that."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import has_guarding_hint

from course_utils.graphs import calls, example_value, storage_id, written_by

Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]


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


def unless_aliased(
    backend: Backend, captured: GraphModule, inputs: list[Any]
) -> Callable[..., Any]:
    """Compile the graph, but run it as it is whenever it writes to memory that two inputs share.

    Lowering takes the writes out, so the other input would not see them. No tracer guards on that.
    """
    written = _written_inputs(captured)

    def positions() -> list[int]:
        placeholders = captured.graph.find_nodes(op="placeholder")
        return [index for index, node in enumerate(placeholders) if node.target in written]

    if _are_shared(positions(), inputs):
        return captured.forward
    compiled = backend(captured, inputs)
    if not (places := positions()):  # asked again, since frozen weights are inputs no more
        return compiled
    return lambda *given: (captured.forward if _are_shared(places, given) else compiled)(*given)


def _written_inputs(captured: GraphModule) -> set[Any]:
    """The targets of the placeholders that the graph writes to, directly or through a view."""
    values = (example_value(target) for node in calls(captured) for target in written_by(node))
    memory = set(map(_memory, values)) - {None}
    placeholders = captured.graph.find_nodes(op="placeholder")
    return {node.target for node in placeholders if _memory(example_value(node)) in memory}


def _are_shared(positions: list[int], inputs: Sequence[Any]) -> bool:
    by_memory = defaultdict(list)
    for index, value in enumerate(inputs):
        by_memory[_memory(value)].append(index)
    pairs = ((i, j) for i in positions for j in by_memory[_memory(inputs[i])] if i != j)
    return any(_may_overlap(inputs[i], inputs[j]) for i, j in pairs)


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    """Of two views of one piece of memory. aot_autograd too can tell contiguous ones apart."""
    first, second = sorted((a, b), key=lambda view: view.storage_offset())
    are_plain = a.is_contiguous() and b.is_contiguous() and a.dtype == b.dtype
    return not are_plain or first.storage_offset() + first.numel() > second.storage_offset()


def _memory(value: Any) -> int | None:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return storage_id(value) if is_dense else None
