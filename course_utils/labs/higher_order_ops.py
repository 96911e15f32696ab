"""Lab 09: subgraphs, operators that run them, and their forward and backward halves."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node, symbolic_trace
from torch.fx.experimental.proxy_tensor import make_fx

from course_utils.graphs import calls, example_value, written_by
from course_utils.torch_private import (
    DispatchKey,
    FakeTensorMode,
    HigherOrderOperator,
    ProxyTorchDispatchMode,
    below_autograd,
    current_fake_mode,
    outside_all_modes,
)

Rule = Callable[..., Any]

_numbers = itertools.count(1)
_deferrals: list[None] = []


@dataclass(frozen=True)
class Placements:
    """How each input and each output of a subgraph is laid out across ranks."""

    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]


def subgraph_of(function: Callable[..., Any], placements: Placements | None = None) -> GraphModule:
    """Trace a function that returns a tuple of tensors and writes to nothing."""
    subgraph = symbolic_trace(function)
    if any(map(written_by, calls(subgraph))):
        raise ValueError("A subgraph may not write to a tensor.")
    subgraph.meta["placements"] = placements
    return subgraph


class Operator(HigherOrderOperator):
    """It is called as `op(subgraph, *operands)`, and returns a tuple of tensors."""

    def __call__(self, subgraph: GraphModule, *operands: Any) -> Any:
        return super().__call__(subgraph, *operands)


def make_operator(
    eager: Rule | None = None,
    fake: Rule | None = None,
    functional: Rule | None = None,
    proxy: Rule | None = None,
    autograd: Rule | None = None,
) -> Operator:
    """A new operator with these rules. Each rule gets the operator as its first argument."""
    # torch takes a rule only once, and finds an operator by its name.
    op = Operator(f"local_map{next(_numbers)}")
    registrations: list[tuple[Callable[[Rule], Any], Rule | None]] = [
        (op.py_impl(DispatchKey.CompositeExplicitAutograd), eager),
        (op.py_impl(FakeTensorMode), fake),
        (op.py_functionalize_impl, functional),
        (op.py_impl(ProxyTorchDispatchMode), proxy),
        (op.py_impl(DispatchKey.Autograd), autograd or _skip_autograd),
    ]
    for register, rule in registrations:
        if rule is not None:
            register(partial(rule, op))
    return op


def _skip_autograd(op: Operator, subgraph: GraphModule, *operands: Any) -> Any:
    with below_autograd():
        return op(subgraph, *operands)


@contextlib.contextmanager
def defer_inlining() -> Iterator[None]:
    """Ask operators to stay in one piece through autograd."""
    _deferrals.append(None)
    try:
        yield
    finally:
        _deferrals.pop()


def inlining_is_deferred() -> bool:
    return bool(_deferrals)


@dataclass(frozen=True)
class Halves:
    """`forward(*operands)` returns the results and then the activations that it saves.

    `backward(*operands, *activations, *tangents)` takes a contiguous tangent for each `tracked`
    result, and returns a gradient for each `learnable` operand.
    """

    forward: GraphModule
    backward: GraphModule
    results: int  # how many there are
    tracked: list[int]  # the positions of the results that require a gradient
    learnable: list[int]  # the positions of the operands that do


@contextlib.contextmanager
def stand_ins(operands: Sequence[Any]) -> Iterator[list[Any]]:
    """Give fake twins of the operands, and hide the block from any trace or checkpoint."""
    mode = current_fake_mode(operands) or FakeTensorMode(allow_non_fake_inputs=True)
    # A checkpoint's own hooks would count what is saved here as part of its region.
    plain_saving = torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t)
    with outside_all_modes(), plain_saving, mode:
        yield [_twin(value) if isinstance(value, Tensor) else value for value in operands]


def trace_halves(
    joint: Callable[..., Any], operands: Sequence[Any], tangents: Sequence[Tensor]
) -> tuple[GraphModule, GraphModule]:
    """Trace `joint(operands, tangents) -> (results, gradients)` into the two graphs of `Halves`."""
    count, counts = len(operands), []

    def flat(*inputs: Any) -> list[Tensor]:
        results, gradients = joint(list(inputs[:count]), list(inputs[count:]))
        counts.append(len(results))
        return [*results, *gradients]

    graph = make_fx(flat)(*operands, *tangents).graph
    # The halves run below autograd, where a detach means nothing.
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)
    *nodes, output = graph.nodes
    inputs, steps = nodes[: count + len(tangents)], nodes[count + len(tangents) :]
    outputs: list[Node] = list(output.args[0])
    results, gradients = outputs[: counts[0]], outputs[counts[0] :]

    # The forward pass ran first, and ended when its last result was there.
    end = max((steps.index(node) + 1 for node in results if node in steps), default=0)
    while end < len(steps) and steps[end].target is operator.getitem:
        end += 1
    early, late = steps[:end], steps[end:]
    needed = {*gradients, *(operand for node in late for operand in node.all_input_nodes)}
    for node in reversed(early):
        if node in needed and _is_free(node):
            needed.update(node.all_input_nodes)
    saved = [node for node in early if node in needed and not _is_free(node)]
    repeated = [node for node in early if node in needed and _is_free(node)]
    return (
        _extract(inputs[:count], early, results + saved),
        _extract([*inputs[:count], *saved, *inputs[count:]], repeated + late, gradients),
    )


def _twin(tensor: Tensor) -> Tensor:
    twin = torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )
    return twin.requires_grad_(tensor.requires_grad)


def _is_free(node: Node) -> bool:
    """Backward makes views, sizes and constants again, since the operator would copy them."""
    if node.target is operator.getitem:
        return _is_free(node.all_input_nodes[0])
    is_size = not isinstance(example_value(node), Tensor | tuple | list)
    return is_size or node.op == "get_attr" or getattr(node.target, "is_view", False)


def _extract(inputs: list[Node], steps: list[Node], outputs: list[Node]) -> GraphModule:
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in steps:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return GraphModule(inputs[0].graph.owning_module or nn.Module(), graph)
