"""RMSNorm as Hugging Face's models spell it, with casts at any of its steps."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from course_utils.capstone.passes import match_scale
from course_utils.graphs import (
    CAST,
    add_call,
    calls,
    dtype_of,
    is_call,
    other_factor,
    shape_of,
    source_of,
    tidy,
)
from course_utils.serving.kernels import rms_norm
from solutions.compiler.matching import (
    Mismatch,
    cast,
    expect,
    only_user,
    replace_cast,
    result_dtype,
)

HALVES = torch.bfloat16, torch.float16


def fuse_norms(gm: GraphModule) -> int:
    """Turn each into `rms_norm`, and return how many there were."""
    count = 0
    for widened, eps, scale in filter(None, map(match_scale, calls(gm))):
        try:
            x, unit = _before_widening(widened), only_user(scale)
            expect(shape_of(x) and dtype_of(x).is_floating_point)
            expect(_before_widening(other_factor(unit, scale)) is x)
            weight, product = _read_scaling(unit, width=shape_of(x)[-1])
        except Mismatch:
            continue
        # The kernel takes one dtype. Gemma's weight, 1 + w, would lose digits in half precision.
        if dtype_of(weight) != dtype_of(x) or result_dtype(product) != dtype_of(x):
            wide = torch.promote_types(dtype_of(x), dtype_of(product))
            x, weight = cast(product, x, wide), cast(product, weight, wide)
        replace_cast(product, add_call(product, rms_norm, x, weight, eps))
        count += 1
    tidy(gm)
    return count


def _read_scaling(unit: Node, width: Any) -> tuple[Node, Node]:
    """The weight that multiplies the unit, perhaps after a cast, and that product."""
    precision = dtype_of(unit).itemsize
    if is_call(user := only_user(unit), CAST):
        expect(dtype_of(user).is_floating_point)
        unit = user
    product = only_user(unit)
    weight = _before_widening(other_factor(product, unit))
    expect(shape_of(weight) == (width,) and dtype_of(product).is_floating_point)
    expect(dtype_of(product).itemsize <= precision)  # or the whole norm would move to its dtype
    return weight, product


def _before_widening(node: Any) -> Node:
    expect(isinstance(node, Node))
    widens = is_call(node, CAST) and dtype_of(node) == torch.float32
    return source_of(node) if widens and dtype_of(source_of(node)) in HALVES else node
