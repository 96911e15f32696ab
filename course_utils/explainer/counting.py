"""The bytes that a launch moves, and the arithmetic that it does."""

import math
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.utils.flop_counter import flop_registry

from course_utils.codegen.indexing import count, value_of
from course_utils.codegen.products import Attention, Dots, Product
from course_utils.codegen.terms import Reduction, Term, Write
from course_utils.codegen.writer import Step
from course_utils.graphs import example_value, is_pointwise, is_view, op_name
from course_utils.torch_private import tree_leaves

_LOOKUPS = "embedding", "index", "index_select", "gather"  # which read no more than they give
_REDUCTIONS = "sum", "mean", "amax", "amin", "max", "min", "var", "norm", "softmax", "pool"


def bytes_in(value: Any) -> int:
    return sum(_elements(tensor) * tensor.element_size() for tensor in tensors_in(value))


def bytes_of_a_call(node: Node) -> int:
    written = bytes_in(example_value(node))
    read = bytes_in(list(map(example_value, node.all_input_nodes)))
    return written + (min(read, written) if op_name(node) in _LOOKUPS else read)


def operations_of_a_call(node: Node) -> int:
    """Outside a product, each step counts as one, even an exponential."""
    if products := products_in(node):
        return products
    if any(word in _REDUCTIONS for word in op_name(node).split("_")):
        return max(map(_elements, tensors_in(map_arg(node.args, example_value))), default=0)
    is_arithmetic = is_pointwise(node) and not is_view(node) and op_name(node) != "clone"
    return sum(map(_elements, tensors_in(example_value(node)))) if is_arithmetic else 0


def products_in(node: Node) -> int:
    """Its multiplications and additions, if it is a product, a convolution or attention."""
    operands: Any = map_arg((node.args, node.kwargs), example_value)
    args, kwargs = operands
    name, results = op_name(node), tensors_in(example_value(node))
    if name.startswith("_scaled_dot_product"):
        query, key, value = args[:3]
        return 2 * _hint(
            math.prod(query.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])
        )
    if name in ("packed_linear", "_linear_pointwise", "_mkl_linear"):
        return 2 * _elements(results[0]) * _hint(args[0].shape[-1])
    if name.startswith("_convolution_pointwise"):
        weight = [each for each in args if isinstance(each, Tensor) and each.dim() > 2][-1]
        return 2 * _elements(results[0]) * _hint(math.prod(weight.shape[1:]))
    if formula := flop_registry.get(getattr(node.target, "overloadpacket", None)):
        return _hint(formula(*args, **kwargs, out_val=example_value(node)))
    return 0


def counts_of_a_step(step: Step, symbols: Mapping[sympy.Symbol, int]) -> tuple[int, int, bool]:
    """Its bytes, its operations, and whether it has a product."""

    def size(term: Term) -> int:
        return value_of(count(term.shape), symbols)

    root, inside = step.terms[-1], set(step.terms)
    needed, operations = {root: size(root)}, 0  # of each term, how many elements
    for term in reversed(step.terms):
        takes_all = isinstance(term, Product | Attention | Dots | Reduction)
        for source in term.sources[: 1 if isinstance(term, Write) else None]:
            wanted = size(source) if takes_all else min(size(source), needed.get(term, 0))
            needed[source] = max(needed.get(source, 0), wanted)
        operations += value_of(_operations_for_each_element(term), symbols) * needed.get(term, 0)
    read = (
        min(n, size(_under(t))) * t.dtype.itemsize for t, n in needed.items() if t not in inside
    )
    has_a_product = any(isinstance(term, Product | Attention | Dots) for term in inside)
    return size(root) * root.dtype.itemsize + sum(read), operations, has_a_product


def _under(term: Term) -> Term:
    """What a view shows, which is smaller than a convolution's overlapping windows."""
    return _under(term.sources[0]) if term.is_view else term


def _operations_for_each_element(term: Term) -> Any:
    if isinstance(term, Attention):
        _, keys, values, *_ = term.sources
        return (
            2 * keys.shape[-1] * sympy.sympify(keys.shape[-2] + values.shape[-1]) / term.shape[-1]
        )
    if isinstance(term, Product | Dots):
        return 2 * count(term.sources[0].shape[len(term.shape) - 1 :])
    if isinstance(term, Reduction):
        return sympy.sympify(count(term.sources[0].shape)) / count(term.shape)
    return int(term.is_one_to_one and not term.is_free)


def tensors_in(value: Any) -> list[Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, Tensor)]


def _elements(tensor: Tensor) -> int:
    """An expanded tensor has fewer than its shape says."""
    strides = tensor.stride() if tensor.layout == torch.strided else [1] * tensor.dim()
    return math.prod(_hint(n) for n, step in zip(tensor.shape, strides, strict=True) if _hint(step))


def _hint(size: int | torch.SymInt) -> int:
    """A symbolic size counts as what it was in the first call."""
    return optimization_hint(size, fallback=1)
