"""Lab 11: what a backend can do once the weights are constants."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from course_utils.graphs import (
    WHOLE_VIEWS,
    add_call,
    add_constant,
    arguments,
    aten,
    calls,
    constant_of,
    dtype_of,
    elements,
    escapes,
    example_value,
    find_calls,
    has_effect,
    is_call,
    shape_of,
    source_of,
    storage_id,
    tidy,
)
from course_utils.serving.kernels import dequantize, quantize


def predict_kept(gm: GraphModule, weights: int) -> list[int]:
    """The positions of the inputs that freezing keeps, if the first `weights` are the model's."""
    written = {source_of(node) for node in find_calls(gm, aten.copy_.default)}
    results = map(example_value, gm.graph.output_node().all_input_nodes)
    returned = {storage_id(value) for value in results if isinstance(value, torch.Tensor)}
    kept = []
    for index, node in enumerate(gm.graph.find_nodes(op="placeholder")):
        is_weight = index < weights
        if not is_weight or node in written or storage_id(example_value(node)) in returned:
            kept.append(index)
    return kept


def box_frozen(run: Callable[..., Any], kept: Sequence[int]) -> Callable[[list[Any]], Any]:
    """A boxed function of all the inputs, which calls `run` with the kept ones."""

    def boxed(inputs: list[Any]) -> Any:
        chosen = [inputs[index] for index in kept]
        inputs.clear()
        return run(*chosen)

    boxed._boxed_call = True  # type: ignore[attr-defined]
    return boxed


def find_constants(gm: GraphModule, allowance: int = 65_536) -> set[Node]:
    """The calls that can be run while compiling, and whose results are worth keeping."""
    found: set[Node] = set()
    for node in calls(gm):
        inputs = node.all_input_nodes
        # A random draw must be made again on each call, and a returned tensor must be a new one.
        if has_effect(node) or escapes(node):
            continue
        if not all(source in found or constant_of(source) is not None for source in inputs):
            continue
        # The limit is on growth, so that the transpose of a large weight still counts.
        if elements(node) <= allowance + sum(map(elements, inputs)):
            found.add(node)
    return found


def fold_constants(gm: GraphModule) -> int:
    """Store the constant values that the rest of the graph uses, and return how many there are."""
    constants = find_constants(gm)
    values: dict[Node, Any] = {}

    def value(node: Node) -> Any:
        return values[node] if node in values else constant_of(node)

    for node in sorted(constants):
        args, kwargs = map_arg((node.args, node.kwargs), value)
        values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    # A value that only other constants read need not be stored.
    edge = [node for node in values if not constants.issuperset(node.users)]
    for node in edge:
        node.replace_all_uses_with(add_constant(node, values[node]))
    tidy(gm)
    return len(edge)


def merge_linears(gm: GraphModule) -> int:
    """Make one product of those that share an input. Return the number of groups merged."""
    groups = defaultdict(list)
    for node in find_calls(gm, aten.mm.default, aten.addmm.default):
        *bias, x, weight = node.args
        # Only constants can be joined once. Anything else would be copied on every call.
        if any(constant_of(operand) is None for operand in (*bias, weight)):
            continue
        if node.kwargs:  # the merged product would lose `alpha` and `beta`
            continue
        if any(shape_of(b) != shape_of(node)[1:] for b in bias):  # joined, it would not line up
            continue
        if escapes(node):  # the caller would get a view of the shared result
            continue
        groups[node.target, x].append(node)

    merged = [nodes for nodes in groups.values() if len(nodes) > 1]
    for nodes in merged:
        first = nodes[0]
        x = first.args[-2]  # read it again, since an earlier merge may have replaced it
        bias = []
        if is_call(first, aten.addmm.default):
            bias = [add_call(first, aten.cat.default, [node.args[0] for node in nodes])]
        weight = add_call(first, aten.cat.default, [node.args[-1] for node in nodes], 1)
        whole = add_call(first, first.target, *bias, x, weight)
        start = 0
        for node in nodes:
            stop = start + shape_of(node)[1]
            node.replace_all_uses_with(add_call(node, aten.slice.Tensor, whole, 1, start, stop))
            start = stop
    tidy(gm)
    return len(merged)


def lift_quantize(gm: GraphModule) -> int:
    """Quantise before a chain of views instead of after it. Return the number of calls moved."""
    count = 0
    for node in find_calls(gm, quantize):
        x, scale, zero = arguments(node).values()
        views = []
        while is_call(x, *WHOLE_VIEWS):
            views.append(x)
            x = source_of(x)
        # If it escapes, the caller would get a view in place of a tensor of its own.
        if not views or escapes(node):
            continue
        lifted = add_call(node, quantize, x, scale, zero)
        for view in reversed(views):
            lifted = add_call(node, view.target, lifted, *view.args[1:], **view.kwargs)
        node.replace_all_uses_with(lifted)
        count += 1
    tidy(gm)
    return count


def combine_quantize(gm: GraphModule) -> int:
    """Drop each `quantize` whose int8 values the graph already has. Return how many have gone."""
    known: dict[tuple[Any, ...], Node] = {}
    count = 0
    for node in find_calls(gm, quantize, dequantize):
        x, scale, zero, *_ = arguments(node).values()
        if is_call(node, dequantize):
            # With fewer digits, some of the 256 values come back as their neighbours.
            if dtype_of(node) in (torch.float32, torch.float64):
                known[node, scale, zero] = x
            continue
        earlier = known.setdefault((x, scale, zero), node)
        # An escaping call stays, since the caller may write to its result.
        if earlier is not node and not escapes(node):
            node.replace_all_uses_with(earlier)
            count += 1
    tidy(gm)
    return count


why_this_order = """
Freezing computes every node that depends only on weights, and so destroys any pattern that has
such a node in it. The int8 pattern includes the dequantize of a weight: after freezing that is one
float constant, four times the size, and nothing says that it was ever int8. So that pass goes
first. Merging linears has the opposite need. Until the weights are constants, the cat would copy
them on every call, which costs more than the merge saves. Constant folding then has to run once
more, after the merge, because it is what computes the cat.
"""

why_this_order_rubric = [
    "Says that freezing computes the weight's dequantize, so that the int8 pattern is gone.",
    "Connects the larger bar with int8 weights that have become float.",
    "Says that merging linears needs constant weights, or the cat would run on every call.",
    "Puts `fold_constants` after `merge_linears`, since it computes the cat.",
]
