"""Products with a constant matrix go to oneDNN, which keeps the matrix in blocks of its own."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils.weak import WeakIdKeyDictionary

from course_utils.compiler.ops import custom_op
from course_utils.graphs import (
    add_constant,
    arguments,
    aten,
    calls,
    constant_of,
    dtype_of,
    is_call,
    op_name,
    replace_with,
    shape_of,
    tidy,
)
from course_utils.requirements import Requirement

PRODUCTS = aten.mm.default, aten.addmm.default
MIN_PACKED_ELEMENTS = 2**16  # oneDNN takes longer to start than a smaller product takes

_PACKED = WeakIdKeyDictionary()


@custom_op(fake=lambda x, weight, bias=None: x.new_empty(*x.shape[:-1], weight.shape[0]))
def packed_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` from oneDNN. The first call copies the weight into the blocks that it reads."""
    onednn = torch.ops.mkldnn
    if (packed := _PACKED.get(weight)) is None:
        packed = _PACKED[weight] = onednn._reorder_linear_weight(weight, math.prod(x.shape[:-1]))
    bias = None if bias is None else bias.contiguous()  # oneDNN ignores its strides
    return onednn._linear_pointwise.default(x, packed, bias, "none", [], "")


def pack_weights(gm: GraphModule, min_elements: int = MIN_PACKED_ELEMENTS) -> int:
    """Turn each float32 linear layer, lowered or not, whose weight is a constant into ours."""
    count = 0
    for node in calls(gm) if Requirement.ONEDNN.is_met else []:
        x, weight, bias = _as_a_linear_layer(node)
        if weight is None or weight.dim() != 2 or weight.numel() < min_elements:
            continue
        fits = shape_of(bias) == weight.shape[:1] and dtype_of(bias) == weight.dtype
        if bias is not None and not fits:  # eager would broadcast it, and oneDNN does not
            continue
        has_rows = len(shape_of(x)) > 1 and all(type(n) is int and n > 0 for n in shape_of(x))
        if has_rows and weight.is_cpu and dtype_of(node) == weight.dtype == torch.float32:
            # A tensor object of this graph's own, so that its packed copy goes when the graph does.
            replace_with(node, packed_linear, x, add_constant(node, weight), bias)
            count += 1
    tidy(gm)
    return count


def _as_a_linear_layer(node: Node) -> tuple[Any, Tensor | None, Any]:
    """The operands that `F.linear` would take. The weight is None unless it is a constant."""
    if op_name(node) == "linear" and "out" not in node.kwargs:
        x, weight, bias = arguments(node).values()
        return x, constant_of(weight), bias
    if is_call(node, *PRODUCTS) and not node.kwargs:
        *biases, x, matrix = node.args
        if (constant := constant_of(matrix)) is not None:
            return x, constant.t(), biases[0] if biases else None
    return None, None, None
