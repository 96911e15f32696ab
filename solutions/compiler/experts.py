"""Mixtures of experts: lab 12's passes in turn, and the mixture of Hugging Face's models."""

import operator
from typing import Any

from torch.fx import GraphModule, Node

from course_utils.graphs import (
    CAST,
    RESHAPE,
    add_call,
    arguments,
    aten,
    calls,
    dtype_of,
    find_calls,
    is_call,
    is_given,
    op_name,
    shape_of,
    source_of,
    tidy,
    until_quiet,
)
from course_utils.serving.experts import fused_experts
from course_utils.serving.kernels import swiglu
from solutions import moe_fusions

GROUPED_PRODUCTS = "_grouped_mm", "grouped_mm_fallback"  # in float32, transformers has its own


class _Mismatch(Exception):
    """The graph departs from the pattern here."""


def has_experts(gm: GraphModule) -> bool:
    return any(op_name(node) in ("dispatch", *GROUPED_PRODUCTS) for node in calls(gm))


def group_experts(gm: GraphModule) -> int:
    """Sink splits until they cancel. Return the ops moved, products grouped and pairs cancelled."""
    passes = moe_fusions.sink_splits, moe_fusions.group_products, moe_fusions.cancel_splits
    return sum(until_quiet(gm, *passes))


def fuse_experts(gm: GraphModule) -> int:
    """Lab 12's pattern, and a mixture whose products are grouped already."""
    count = moe_fusions.fuse_experts(gm)
    for total in find_calls(gm, aten.sum.dim_IntList):
        try:
            x, chosen, shares, *stacks = _read_mixture(total)
        except _Mismatch:
            continue
        experts = range(shape_of(stacks[0])[0])
        weights = [
            [add_call(total, aten.select.int, each, 0, e) for e in experts] for each in stacks
        ]
        chosen, shares = (
            add_call(total, RESHAPE, n, [shape_of(x)[0], -1]) for n in (chosen, shares)
        )
        fused = add_call(total, fused_experts, x, chosen, shares, *weights)
        total.replace_all_uses_with(add_call(total, CAST, fused, dtype_of(total)))
        count += 1
    tidy(gm)
    return count


def _read_mixture(total: Node) -> tuple[Node, ...]:
    """Read upwards from the weighted sum. Return x, chosen, shares, and two stacks of weights."""
    weighted, dims, keepdim, dtype = arguments(total).values()
    _expect(dims == [1] and not keepdim and dtype is None and len(shape_of(weighted)) == 3)
    tokens, slots, _ = shape_of(weighted)
    rows, shares = _operands(weighted, aten.mul.Tensor)
    _expect(shape_of(rows) == shape_of(weighted) and shape_of(shares) == (tokens, slots, 1))
    # Each row goes back to the place that the sort took it from.
    _, places, results = _operands(_before_reshapes(rows), aten.index_put.default, 3)
    gated, down, ends = _operands_of_a_grouped_product(results)
    both = _source_of_halves(*_operands(gated, swiglu))
    sorted_rows, gate_up, same_ends = _operands_of_a_grouped_product(both)
    x, token_numbers = _operands(sorted_rows, aten.index.Tensor)
    _expect(len(places) == len(token_numbers) == 1 and same_ends is ends)
    order, quotient = places[0], token_numbers[0]
    _expect(is_call(quotient, aten.div.Tensor_mode) and quotient.args == (order, slots))
    _expect(shape_of(order) == (tokens * slots,) and shape_of(x)[0] == tokens)
    sort, which = _operands(order, operator.getitem)
    (chosen,) = _operands(sort, aten.sort.default, 1)
    _expect(which == 1)
    _expect_ends_of_runs(ends, sort, experts=shape_of(gate_up)[0])
    _expect(is_given(gate_up) and is_given(down))
    return x, chosen, shares, gate_up, down


def _operands_of_a_grouped_product(node: Any) -> tuple[Any, ...]:
    _expect(isinstance(node, Node) and op_name(node) in GROUPED_PRODUCTS)
    _expect(len(node.args) == 3 and not node.kwargs)
    _expect([len(shape_of(operand)) for operand in node.args] == [2, 3, 1])
    return node.args


def _source_of_halves(gate: Node, up: Node) -> Node:
    split, first = _operands(gate, operator.getitem)
    _expect(first == 0 and _operands(up, operator.getitem) == (split, 1))
    _expect(is_call(split, aten.split.Tensor))
    whole, size, dim = arguments(split).values()
    _expect(dim in (1, -1) and shape_of(whole)[1] == 2 * size)
    return whole


def _expect_ends_of_runs(ends: Node, sort: Node, experts: int) -> None:
    """They must be the running totals of a histogram of the sorted choices."""
    _expect(is_call(ends, aten.cumsum.default))
    choices, *bins = _operands(source_of(ends), aten.histc.default, 4)
    values, _ = _operands(choices, CAST)
    _expect(bins == [experts, 0, experts - 1] and _operands(values, operator.getitem) == (sort, 0))


def _before_reshapes(node: Node) -> Node:
    return _before_reshapes(source_of(node)) if is_call(node, RESHAPE) else node


def _operands(node: Any, op: Any, count: int = 2) -> tuple[Any, ...]:
    _expect(is_call(node, op) and len(node.args) == count and not node.kwargs)
    return tuple(node.args)


def _expect(condition: object) -> None:
    if not condition:
        raise _Mismatch
