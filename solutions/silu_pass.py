"""Lab 02: turning `y * sigmoid(y)` into `F.silu(y)`, safely."""

import operator
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from course_utils.graphs import (
    arguments,
    calls,
    draws_random,
    example_value,
    memory_of,
    nodes_between,
    switches_mode,
    written_by,
)


def match_silu(node: Node) -> tuple[Node, Node] | None:
    """If the node is `y * sigmoid(y)` in any spelling, return the nodes `(y, sigmoid)`."""
    products = (operator.mul, torch.mul, torch.multiply, "mul", "multiply")
    sigmoids = (torch.sigmoid, F.sigmoid, torch.special.expit, "sigmoid")

    def is_call(value: object, targets: tuple[object, ...]) -> bool:
        if not isinstance(value, Node):
            return False
        # A placeholder's or a module's target is a string too, and could be "mul".
        return value.op in ("call_function", "call_method") and value.target in targets

    if not is_call(node, products):
        return None
    left, right = arguments(node)["input"], arguments(node)["other"]
    for y, sigmoid in ((left, right), (right, left)):
        if is_call(sigmoid, sigmoids) and arguments(sigmoid)["input"] is y:
            return y, sigmoid
    return None


def safe_to_fuse(y: Node, sigmoid: Node, product: Node) -> bool:
    """Whether `F.silu(y)`, computed where `product` is, can stand in for it."""
    value = example_value(y)
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return False
    if written_by(sigmoid) or written_by(product):
        return False
    operands = {memory_of(y), memory_of(sigmoid)}
    for node in nodes_between(sigmoid, product):
        if switches_mode(node) or any(memory_of(t) in operands for t in written_by(node)):
            return False
    return True


def rewrite_silu(gm: GraphModule) -> int:
    """Replace each safe `y * sigmoid(y)` with `F.silu(y)`. Return how many were replaced."""
    count = 0
    for product in calls(gm):
        match = match_silu(product)
        if match is None or not safe_to_fuse(*match, product):
            continue
        y, sigmoid = match
        with gm.graph.inserting_before(product):
            silu = gm.graph.call_function(F.silu, (y,))
        product.replace_all_uses_with(silu, propagate_meta=True)
        gm.graph.erase_node(product)
        if not sigmoid.users:
            gm.graph.erase_node(sigmoid)
        count += 1
    gm.recompile()
    return count


def remove_dead_code(gm: GraphModule) -> int:
    """Erase the nodes that no caller could miss. Return how many were erased."""
    writers = defaultdict(list)
    for node in gm.graph.nodes:
        for target in written_by(node):
            writers[memory_of(target)].append(node)

    # Placeholders count as impure, so marking them keeps every write to an input.
    pending = [n for n in gm.graph.nodes if n.is_impure() or draws_random(n) or switches_mode(n)]
    live = set()
    while pending:
        node = pending.pop()
        if node not in live:
            live.add(node)
            pending += node.all_input_nodes + writers[memory_of(node)]

    dead = [node for node in gm.graph.nodes if node not in live]
    for node in reversed(dead):
        gm.graph.erase_node(node)
    gm.recompile()
    return len(dead)


def break_squares(x: Tensor) -> Tensor:
    """A program that `square_lookalikes` miscompiles."""
    return torch.rand_like(x) * torch.rand_like(x)


why_passes_decline = """
A declined rewrite costs a little speed, and the program is still right. A wrong rewrite changes
results with no error, in code that the user never sees, and may surface weeks later as a model
that trains badly. So a pass must prove that it is safe, and decline where it cannot. In a graph
with no writes, each node stands for one value for ever. The search for writes between the
sigmoid and the product, and with it the whole question of shared memory, would go, as would the
test for out=. The dtype test would stay: silu still does not take integers.
"""

why_passes_decline_rubric = [
    "Says that declining costs only speed.",
    "Says that a wrong rewrite changes results with no error.",
    "Names a test that would go: for writes in between, for shared memory, or for `out=`.",
    "Names a test that would stay, such as that of the dtype.",
]
