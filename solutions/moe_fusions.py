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
    if not is_call(split, SPLIT) or len(shape_of(source_of(split))) != 2:
        return None
    in_order = [node.args for node in nodes] == [(split, i) for i in range(len(sizes_of(split)))]
    return split if in_order and arguments(split)["dim"] in (0, -2) else None


def cancel_splits(gm: GraphModule) -> int:
    """Remove a cat that undoes a split, and a split that undoes a cat. Return how many."""
    count = 0
    for node in find_calls(gm, CAT, SPLIT):
        source, *_, dim = arguments(node).values()
        if escapes(node) or dim not in (0, -2):
            continue
        if is_call(node, CAT) and (split := split_behind(source)):
            node.replace_all_uses_with(source_of(split))
            count += 1
        elif is_call(source, CAT) and len(shape_of(source)) == 2:  # a cat's own source is a list
            parts, dim = arguments(source).values()
            fits = [shape_of(part)[0] for part in parts] == sizes_of(node) and dim in (0, -2)
            if fits and all(dtype_of(part) == dtype_of(source) for part in parts):
                for piece in node.users:
                    piece.replace_all_uses_with(parts[piece.args[1]])
                count += 1
    tidy(gm)
    return count


def sink_splits(gm: GraphModule) -> int:
    """Do once, before a split, what is done to each of its pieces. Return how many ops moved."""
    count = 0
    for nodes in siblings(gm):
        first = min(nodes)
        cuts_columns = is_call(first, aten.slice.Tensor) and arguments(first)["dim"] in (1, -1)
        is_by_row = is_pointwise(first) or is_call(first, swiglu) or cuts_columns
        if not is_by_row or any(map(escapes, nodes)):
            continue
        args, splits = [], []
        for column in zip(*(node.args for node in nodes), strict=True):
            if split := split_behind(column):
                args.append(source_of(split))
                splits.append(split)
            elif column.count(column[0]) == len(column) and len(shape_of(column[0])) < 2:
                args.append(column[0])
        if len(args) == len(first.args) and len({tuple(sizes_of(s)) for s in splits}) == 1:
            split_again(nodes, add_call(first, first.target, *args, **first.kwargs), splits[0])
            count += 1
    tidy(gm)
    return count


def group_products(gm: GraphModule) -> int:
    """Turn a product of each piece of a split into one `grouped_mm`. Return how many were made."""
    count = 0
    for nodes in siblings(gm):
        if not is_call(nodes[0], aten.mm.default) or any(map(escapes, nodes)):
            continue
        pieces, weights = map(list, zip(*(node.args for node in nodes), strict=True))
        if not all(is_given(w) and shape_of(w) == shape_of(weights[0]) for w in weights):
            continue
        if (split := split_behind(pieces)) and (counts := counts_for(split)):
            whole = add_call(min(nodes), grouped_mm, source_of(split), weights, counts)
            split_again(nodes, whole, split)
            count += 1
    tidy(gm)
    return count


def fuse_grouped_swiglu(gm: GraphModule) -> int:
    """Fuse each `swiglu` of the two halves of a `grouped_mm`. Return how many there were."""

    def columns(node: Node) -> range | None:
        x, dim, start, end, step = arguments(node).values()
        is_fixed = not any(isinstance(bound, Node) for bound in (start, end))
        return range(shape_of(x)[1])[start:end:step] if is_fixed and dim in (1, -1) else None

    count = 0
    for node in find_calls(gm, swiglu):
        gate, up = arguments(node).values()
        if not all(is_call(h, aten.slice.Tensor) and len(h.users) == 1 for h in (gate, up)):
            continue
        product = source_of(gate)
        if not is_call(product, grouped_mm) or set(product.users) != {gate, up}:
            continue
        width = shape_of(product)[1]
        if (columns(gate), columns(up)) == (range(width // 2), range(width // 2, width)):
            node.replace_all_uses_with(add_call(node, grouped_swiglu, *product.args))
            count += 1
    tidy(gm)
    return count


def fuse_experts(gm: GraphModule) -> int:
    """Make one op of a dispatch, its experts and their combine. Return how many were made."""
    count = 0
    for node in find_calls(gm, combine):
        second, order, shares = arguments(node).values()
        if not is_call(second, grouped_mm):
            continue
        first, down, counts_again = arguments(second).values()
        if not is_call(first, grouped_swiglu):
            continue
        rows, gate_up, counts = arguments(first).values()
        if not is_call(rows, operator.getitem) or not is_call(start := source_of(rows), dispatch):
            continue
        x, chosen, _ = arguments(start).values()
        belongs = [rows, order, counts, counts_again] == [result_of(start, i) for i in (0, 1, 2, 2)]
        is_private = all(len(step.users) == 1 for step in (rows, first, second))
        if belongs and is_private and shape_of(shares) == shape_of(chosen):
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
