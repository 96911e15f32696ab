"""The patterns of labs 10 and 12 as Hugging Face's models spell them, for `CompilerBackend`.

The labs' passes match one graph each. These walk from node to node, and step over casts and views.
"""

import operator
from typing import Any

import torch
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
    other_factor,
    shape_of,
    source_of,
    tidy,
)
from course_utils.serving.experts import fused_experts
from course_utils.serving.kernels import rms_norm, swiglu
from solutions import backend_pipeline, moe_fusions

HALVES = torch.bfloat16, torch.float16


class _Mismatch(Exception):
    """The graph departs from the pattern here."""


def fuse_half_norms(gm: GraphModule) -> int:
    """Before `sink_views`, which would move the casts away from their norms."""
    return _fuse_spelt_norms(gm) if _has_half_precision(gm) else 0


def fuse_half_swiglu(gm: GraphModule) -> int:
    """Likewise. Lab 10's pattern has the casts already."""
    return backend_pipeline.fuse_swiglu(gm) if _has_half_precision(gm) else 0


def fuse_norms(gm: GraphModule) -> int:
    """Lab 10's pattern, and then the others."""
    count = backend_pipeline.fuse_norms(gm)
    if others := _fuse_spelt_norms(gm):
        backend_pipeline.fuse_norms(gm)  # it also gives each norm the sum before it
    return count + others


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
        _replace_cast(total, fused)
        count += 1
    tidy(gm)
    return count


def _has_half_precision(gm: GraphModule) -> bool:
    return any(dtype_of(node) in HALVES for node in calls(gm))


# Norms


def _fuse_spelt_norms(gm: GraphModule) -> int:
    count = 0
    for mean in find_calls(gm, aten.mean.dim):
        try:
            x, eps, unit = _read_unit(mean)
            weight, product = _read_scaling(unit, width=shape_of(x)[-1])
        except _Mismatch:
            continue
        # The kernel takes one dtype. Gemma's weight, 1 + w, would lose digits in half precision.
        if dtype_of(weight) != dtype_of(x) or _result_dtype(product) != dtype_of(x):
            wide = torch.promote_types(dtype_of(x), dtype_of(product))
            x, weight = _cast(product, x, wide), _cast(product, weight, wide)
        _replace_cast(product, add_call(product, rms_norm, x, weight, eps))
        count += 1
    tidy(gm)
    return count


def _read_unit(mean: Node) -> tuple[Node, float, Node]:
    """`unit = x * (x.pow(2).mean(-1, keepdim=True) + eps) ** -0.5`. Return x, eps and unit."""
    square, dims, keepdim, dtype = arguments(mean).values()
    _expect(is_call(square, aten.pow.Tensor_Scalar) and square.args[1] == 2)
    x = _before_widening(source_of(square))
    _expect(keepdim and dtype is None and dims in ([-1], [len(shape_of(x)) - 1]))
    _expect(shape_of(x) and dtype_of(x).is_floating_point)
    shifted = _only_user(mean)
    _expect(is_call(shifted, aten.add.Tensor, aten.add.Scalar) and not shifted.kwargs)
    _, eps, *alpha = shifted.args
    _expect(isinstance(eps, float) and not alpha)
    root = _only_user(shifted)
    is_a_power = is_call(root, aten.pow.Tensor_Scalar) and root.args[1] == -0.5
    _expect(is_a_power or is_call(root, aten.rsqrt.default))
    unit = _only_user(root)
    _expect(_before_widening(other_factor(unit, root)) is x)
    return x, float(eps), unit  # type: ignore[arg-type]


def _read_scaling(unit: Node, width: Any) -> tuple[Node, Node]:
    """The weight that multiplies the unit, perhaps after a cast, and that product."""
    precision = dtype_of(unit).itemsize
    if is_call(cast := _only_user(unit), CAST):
        _expect(dtype_of(cast).is_floating_point)
        unit = cast
    product = _only_user(unit)
    weight = _before_widening(other_factor(product, unit))
    _expect(shape_of(weight) == (width,) and dtype_of(product).is_floating_point)
    _expect(dtype_of(product).itemsize <= precision)  # or the whole norm would move to its dtype
    return weight, product


# Mixtures of experts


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
    """In float32, transformers calls an op of its own."""
    _expect(isinstance(node, Node) and op_name(node) in ("_grouped_mm", "grouped_mm_fallback"))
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


# Steps of a walk


def _expect(condition: object) -> None:
    if not condition:
        raise _Mismatch


def _operands(node: Any, op: Any, count: int = 2) -> tuple[Any, ...]:
    _expect(is_call(node, op) and len(node.args) == count and not node.kwargs)
    return tuple(node.args)


def _only_user(node: Node) -> Node:
    """With a second user the step would have to stay, and fusing would add work."""
    _expect(len(node.users) == 1)
    return next(iter(node.users))


def _before_reshapes(node: Node) -> Node:
    return _before_reshapes(source_of(node)) if is_call(node, RESHAPE) else node


def _before_widening(node: Any) -> Node:
    _expect(isinstance(node, Node))
    widens = is_call(node, CAST) and dtype_of(node) == torch.float32
    return source_of(node) if widens and dtype_of(source_of(node)) in HALVES else node


def _final_cast(node: Node) -> Node:
    """The cast that is the node's only user, or else the node."""
    user = next(iter(node.users))
    return user if len(node.users) == 1 and is_call(user, CAST) else node


def _result_dtype(node: Node) -> torch.dtype:
    return dtype_of(_final_cast(node))


def _cast(before: Node, node: Node, dtype: torch.dtype) -> Node:
    return node if dtype_of(node) == dtype else add_call(before, CAST, node, dtype)


def _replace_cast(old: Node, new: Node) -> None:
    """A result that the model goes on to cast to the kernel's own dtype needs no cast at all."""
    if _result_dtype(old) == dtype_of(new):
        _final_cast(old).replace_all_uses_with(new)
    else:
        old.replace_all_uses_with(_cast(old, new, dtype_of(old)))
