"""Lab 12: from a loop over experts to one op."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from course_utils.graphs import (
    add_call,
    arguments,
    aten,
    dtype_of,
    escapes,
    find_calls,
    is_call,
    is_given,
    is_pointwise,
    result_of,
    shape_of,
    source_of,
    tidy,
)
from course_utils.labs.moe_fusions import CAT, SPLIT, counts_for, siblings, sizes_of, split_again
from course_utils.serving.experts import (
    combine,
    dispatch,
    fused_experts,
    grouped_mm,
    grouped_swiglu,
)
from course_utils.serving.kernels import swiglu


def split_behind(nodes: Sequence[Any]) -> Node | None:
    """The split of a matrix into runs of rows whose pieces these are, all and in order."""
    if not nodes or not all(is_call(node, operator.getitem) for node in nodes):
        return None
    split = source_of(nodes[0])
    if not is_call(split, SPLIT):
        return None
    # Only in a matrix do 0 and -2 both mean the rows.
    is_matrix = len(shape_of(source_of(split))) == 2
    cuts_rows = arguments(split)["dim"] in (0, -2)
    # With a piece missing, misplaced or from another split, they do not make up the source.
    expected = [(split, i) for i in range(len(sizes_of(split)))]
    is_complete = [node.args for node in nodes] == expected
    return split if is_matrix and cuts_rows and is_complete else None


def cancel_splits(gm: GraphModule) -> int:
    """Remove a cat that undoes a split, and a split that undoes a cat. Return how many."""

    def is_along_rows(node: Node) -> bool:
        return arguments(node)["dim"] in (0, -2)

    def undoes_a_cat(split: Node) -> bool:
        cat = source_of(split)
        if not is_call(cat, CAT):
            return False
        parts = arguments(cat)["tensors"]
        # A piece is a part only if the split cuts just where the cat joined.
        joins_rows = is_along_rows(cat) and len(shape_of(cat)) == 2
        same_sizes = [shape_of(part)[0] for part in parts] == sizes_of(split)
        # A cat promotes its parts to one dtype, so a piece may differ from its part in that.
        same_dtypes = all(dtype_of(part) == dtype_of(cat) for part in parts)
        return joins_rows and same_sizes and same_dtypes

    count = 0
    for node in find_calls(gm, CAT, SPLIT):
        # If it escapes, the caller could write to the older tensor that takes its place.
        if escapes(node) or not is_along_rows(node):
            continue
        if is_call(node, CAT):
            split = split_behind(arguments(node)["tensors"])
            if split is not None:
                node.replace_all_uses_with(source_of(split))
                count += 1
        elif undoes_a_cat(node):
            parts = arguments(source_of(node))["tensors"]
            for piece in node.users:
                piece.replace_all_uses_with(parts[piece.args[1]])
            count += 1
    tidy(gm)
    return count


def sink_splits(gm: GraphModule) -> int:
    """Do once, before a split, what is done to each of its pieces. Return how many ops moved."""

    def works_by_row(node: Node) -> bool:
        if is_call(node, aten.slice.Tensor):
            return arguments(node)["dim"] in (1, -1)
        return is_pointwise(node) or is_call(node, swiglu)

    def is_shared(column: Sequence[Any]) -> bool:
        all_alike = column.count(column[0]) == len(column)
        # A matrix could line up with the rows of each piece, and not with those of the whole.
        return all_alike and len(shape_of(column[0])) < 2

    count = 0
    for nodes in siblings(gm):
        first = min(nodes)  # nodes compare by their place in the graph
        # Any other op could mix the rows of different pieces.
        if not works_by_row(first):
            continue
        # The caller expects separate tensors, and would get views of one.
        if any(map(escapes, nodes)):
            continue
        args, splits = [], []
        for column in zip(*(node.args for node in nodes), strict=True):
            split = split_behind(column)
            if split is not None:
                args.append(source_of(split))
                splits.append(split)
            elif is_shared(column):
                args.append(column[0])
        every_column_fits = len(args) == len(first.args)
        # Splits of different sizes would pair the wrong rows.
        same_sizes = len({tuple(sizes_of(split)) for split in splits}) == 1
        if every_column_fits and same_sizes:
            whole = add_call(first, first.target, *args, **first.kwargs)
            split_again(nodes, whole, splits[0])
            count += 1
    tidy(gm)
    return count


def group_products(gm: GraphModule) -> int:
    """Turn a product of each piece of a split into one `grouped_mm`. Return how many were made."""
    count = 0
    for nodes in siblings(gm):
        if not is_call(nodes[0], aten.mm.default):
            continue
        # The caller expects separate tensors, and would get views of one.
        if any(map(escapes, nodes)):
            continue
        split = split_behind([node.args[0] for node in nodes])
        weights: list[Any] = [node.args[1] for node in nodes]
        # One call needs every weight at once, and a computed one may need another's product.
        all_given = all(map(is_given, weights))
        # The products become the rows of one matrix, so they must be equally wide.
        same_shapes = len({shape_of(weight) for weight in weights}) == 1
        if split is None or not all_given or not same_shapes:
            continue
        counts = counts_for(split)  # last, since it may add a constant to the graph
        if counts is None:
            continue
        whole = add_call(min(nodes), grouped_mm, source_of(split), weights, counts)
        split_again(nodes, whole, split)
        count += 1
    tidy(gm)
    return count


def fuse_grouped_swiglu(gm: GraphModule) -> int:
    """Fuse each `swiglu` of the two halves of a `grouped_mm`. Return how many there were."""

    def is_private_slice(node: Node) -> bool:
        return is_call(node, aten.slice.Tensor) and len(node.users) == 1

    def columns(node: Node) -> range | None:
        x, dim, start, end, step = arguments(node).values()
        # The exercise spares you this: a bound that the data decide is a node, and may be anything.
        if isinstance(start, Node) or isinstance(end, Node):
            return None
        return range(shape_of(x)[1])[start:end:step] if dim in (1, -1) else None

    count = 0
    for node in find_calls(gm, swiglu):
        gate, up = arguments(node).values()
        # Another user of a half would keep the old product, whose work would then be done twice.
        if not is_private_slice(gate) or not is_private_slice(up):
            continue
        product = source_of(gate)
        if not is_call(product, grouped_mm):
            continue
        # Both halves must come from this product, and nothing else may read it.
        if set(product.users) != {gate, up}:
            continue
        width = shape_of(product)[1]
        left, right = range(width // 2), range(width // 2, width)
        # The fused op always takes its gate from the left half.
        if columns(gate) == left and columns(up) == right:
            node.replace_all_uses_with(add_call(node, grouped_swiglu, *product.args))
            count += 1
    tidy(gm)
    return count


def fuse_experts(gm: GraphModule) -> int:
    """Make one op of a dispatch, its experts and their combine. Return how many were made."""
    count = 0
    for node in find_calls(gm, combine):
        results, order, shares = arguments(node).values()
        if not is_call(results, grouped_mm):
            continue
        hidden, down, down_counts = arguments(results).values()
        if not is_call(hidden, grouped_swiglu):
            continue
        rows, gate_up, counts = arguments(hidden).values()
        if not is_call(rows, operator.getitem):
            continue
        routing = source_of(rows)
        if not is_call(routing, dispatch):
            continue
        x, chosen, _ = arguments(routing).values()
        # The fused op routes by `chosen` alone, and would ignore any other order or counts.
        dispatched = [result_of(routing, i) for i in range(3)]
        same_routing = [rows, order, counts] == dispatched and down_counts is counts
        # Another user would keep the old calls, whose work would then be done twice.
        is_private = all(len(step.users) == 1 for step in (rows, hidden, results))
        # The exercise spares you this: `combine` takes other shapes, which the fused op misreads.
        shares_fit = shape_of(shares) == shape_of(chosen)
        if same_routing and is_private and shares_fit:
            fused = add_call(node, fused_experts, x, chosen, shares, gate_up, down)
            node.replace_all_uses_with(fused)
            count += 1
    tidy(gm)
    return count


def break_split_sinking(x: Tensor) -> Tensor:
    """A program that goes wrong if any op on every piece is done before the split instead."""
    return torch.cat([piece.cumsum(0) for piece in x.split([3, 5])])


what_the_host_knows = """
The loop needs the counts as Python integers, to cut the rows and to size each product. On a GPU
they are computed on the device, so the host must wait for the queue to drain and copy them back,
once in every layer, and the device idles until new work arrives. The shapes also differ from call
to call, so the launches cannot be recorded once and replayed. grouped_mm takes the counts as a
tensor and has a result of fixed shape, so the host never needs them. On a CPU there is no queue
and no copy, and our kernel is the same loop, so little changes.
"""

what_the_host_knows_rubric = [
    "Says that the loop needs the counts as Python integers.",
    "Says that the host must wait for the device to get them.",
    "Says that the device idles meanwhile, or that changing shapes prevent replaying the launches.",
    "Says that the grouped op takes the counts as a tensor, so the host never needs them.",
]
