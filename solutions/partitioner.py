"""Lab 08: what to save and what to compute again, as a minimum cut."""

import math
from collections.abc import Callable, Collection, Sequence
from itertools import combinations
from typing import Any

import networkx as nx
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from course_utils.graphs import calls, example_value, storage_id
from course_utils.labs.partitioner import (
    bytes_kept,
    gradient_nodes,
    is_size,
    is_tangent,
    multiply_adds,
    split_joint,
    storage_bytes,
)

Halves = tuple[GraphModule, GraphModule]


def backward_nodes(joint: GraphModule) -> set[Node]:
    """The tangents, and every call that depends on one."""
    found = {node for node in joint.graph.nodes if is_tangent(node)}
    # The nodes are in order, so all of a node's inputs have been decided before it.
    for node in calls(joint):
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def may_recompute(node: Node, products: Collection[Node] = ()) -> bool:
    """Whether the backward pass may run this node of the forward pass again."""
    if node.op == "placeholder":
        return False
    # A second draw would give backward another mask than forward used.
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        return False
    return multiply_adds(node) == 0 or node in products


def saving_cost(node: Node, parameters: Collection[Node]) -> float:
    """The bytes that stay in use if the node's value is saved."""
    if is_size(node):
        return 0
    value = example_value(node)
    if not isinstance(value, Tensor):
        return math.inf
    # By storage and not by node, since a transposed weight is as free as the weight.
    if any(storage_id(value) == storage_id(example_value(other)) for other in parameters):
        return 0
    return storage_bytes(value)


def flow_network(
    joint: GraphModule,
    results: int,
    recomputable: Callable[[Node], bool],
    cost: Callable[[Node], float],
) -> nx.DiGraph:
    """A network in which a cut between "source" and "sink" is a set of nodes to save."""
    network, backward = nx.DiGraph(), backward_nodes(joint)
    network.add_nodes_from(["source", "sink"])
    gradients = gradient_nodes(joint, results)
    for node in joint.graph.nodes:
        if node in backward or node.op == "output":
            continue
        # Only this edge has a capacity, so only this one can be cut.
        network.add_edge((node, "in"), (node, "out"), capacity=cost(node))
        if not recomputable(node):
            network.add_edge("source", (node, "in"))
        for operand in node.all_input_nodes:
            network.add_edge((operand, "out"), (node, "in"))
        is_read_by_backward = not backward.isdisjoint(node.users)
        if is_read_by_backward or node in gradients:
            network.add_edge((node, "out"), "sink")
    return network


def min_cut_partition(
    joint: GraphModule,
    inputs: Any,
    *,
    num_fwd_outputs: int,
    static_lifetime_input_indices: Sequence[int] = (),
    products: Collection[Node] = (),
    **options: Any,
) -> Halves:
    """Split the joint graph so that the fewest bytes are saved."""
    placeholders = joint.graph.find_nodes(op="placeholder")
    parameters = [placeholders[index] for index in static_lifetime_input_indices]
    network = flow_network(
        joint,
        num_fwd_outputs,
        recomputable=lambda node: may_recompute(node, products),
        cost=lambda node: saving_cost(node, parameters),
    )
    _, (before, after) = nx.minimum_cut(network, "source", "sink")
    saved = [n for n in joint.graph.nodes if (n, "in") in before and (n, "out") in after]
    return split_joint(joint, saved, num_fwd_outputs)


def within_budget(budget: int) -> Callable[..., Halves]:
    """A partitioner that keeps at most `budget` bytes, at the least repeated work."""

    def partition(joint: GraphModule, inputs: Any, **options: Any) -> Halves:
        backward = backward_nodes(joint)
        products = [node for node in calls(joint) if multiply_adds(node) and node not in backward]
        choices = [c for size in range(len(products) + 1) for c in combinations(products, size)]
        results, state = options["num_fwd_outputs"], options["static_lifetime_input_indices"]
        for choice in sorted(choices, key=lambda choice: sum(map(multiply_adds, choice))):
            halves = min_cut_partition(joint, inputs, products=choice, **options)
            if bytes_kept(halves[0], results, state) <= budget:
                return halves
        raise ValueError(f"No partition keeps as little as {budget} bytes.")

    return partition


def break_recomputation(x: Tensor) -> Tensor:
    """A program to which `save_inputs_and_draws` gives wrong gradients."""
    return x * torch.bernoulli(torch.full_like(x, 0.5))


what_the_cut_ignores = """
The cut counts a pointwise op as free to repeat. Run one op at a time, it is not: each reads and
writes a whole tensor, so our backward pass is slower than the default one. It becomes nearly free
only when a compiler fuses it into the loop that needs its result, and then saving less also means
reading less. The cut also counts only what is held between the two passes. While backward runs,
the recomputed tensors exist again, so for one block the peak falls far less than the chart shows.
The gain comes in a deep model, where all the blocks hold saved tensors and only one recomputes.
"""

what_the_cut_ignores_rubric = [
    "Says that a repeated pointwise op still reads and writes a whole tensor.",
    "Says that this stops mattering once a compiler fuses it.",
    "Says that the recomputed tensors exist again during the backward pass.",
    "Says that this stops mattering in a deep model, where one block recomputes at a time.",
]
