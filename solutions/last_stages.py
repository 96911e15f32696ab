"""The passes that `CompilerBackend` adds for a CPU, after those of the labs."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from course_utils.capstone.passes import packed_linear
from course_utils.graphs import (
    add_call,
    add_constant,
    arguments,
    aten,
    calls,
    constant_of,
    dtype_of,
    example_value,
    find_calls,
    is_call,
    result_of,
    shape_of,
    tidy,
)
from course_utils.requirements import Requirement
from course_utils.serving.kernels import add_rms_norm, rms_norm, swiglu
from course_utils.serving.lanes import lane_of
from solutions import loop_codegen

PRODUCTS = aten.mm.default, aten.addmm.default
MIN_PACKED_ELEMENTS = 2**16  # oneDNN takes longer to start than a smaller product takes


def join_before_transposing(gm: GraphModule) -> int:
    """Turn `cat([a.T, b.T], 1)` into `cat([a, b]).T`, for the weights that lab 11 has merged.

    A copy that transposes is several times slower, and packing would have to make a second one.
    """
    count = 0
    for joined in find_calls(gm, aten.cat.default):
        parts, dim = arguments(joined).values()
        is_a_weight = all(is_call(user, *PRODUCTS) for user in joined.users)
        if is_a_weight and dim == 1 and all(map(_is_a_transposed_constant, parts)):
            upright = [add_call(joined, aten.t.default, part) for part in parts]
            whole = add_call(joined, aten.cat.default, upright)
            joined.replace_all_uses_with(add_call(joined, aten.t.default, whole))
            count += 1
    tidy(gm)
    return count


def pack_weights(gm: GraphModule) -> int:
    """Hand each product with a large constant matrix to oneDNN, which keeps it in blocks."""
    count = 0
    for node in find_calls(gm, *PRODUCTS):
        *bias, x, matrix = node.args
        weight = constant_of(matrix)
        if weight is None or weight.numel() < MIN_PACKED_ELEMENTS or node.kwargs:
            continue
        has_fixed_rows = type(shape_of(x)[0]) is int and shape_of(x)[0] > 0
        if has_fixed_rows and _is_float32_on_cpu(node) and Requirement.ONEDNN.is_met:
            product = add_call(node, packed_linear, x, add_constant(node, weight.t()))
            node.replace_all_uses_with(
                add_call(node, aten.add.Tensor, product, *bias) if bias else product
            )
            count += 1
    tidy(gm)
    return count


def open_fusions(gm: GraphModule) -> int:
    """Spell the fused ops in ATen's again, so that the code generator can write them."""
    fused = list(filter(_is_float32_on_cpu, find_calls(gm, rms_norm, add_rms_norm, swiglu)))
    for node in fused:
        if node.target is swiglu:
            gate, up = node.args
            silu = add_call(node, aten.mul.Tensor, gate, add_call(node, aten.sigmoid.default, gate))
            node.replace_all_uses_with(add_call(node, aten.mul.Tensor, silu, up))
        elif node.target is rms_norm:
            node.replace_all_uses_with(_norm(node, *node.args))
        else:
            total = add_call(node, aten.add.Tensor, *node.args[:2])
            for index, value in enumerate([_norm(node, total, *node.args[2:]), total]):
                if old := result_of(node, index):
                    old.replace_all_uses_with(value)
    tidy(gm)
    return len(fused)


def generate_kernels(gm: GraphModule) -> int:
    """Lab 21's pass. It computes nodes later than they stand, so it leaves lanes alone."""
    return 0 if any(map(lane_of, calls(gm))) else loop_codegen.generate_kernels(gm)


def _is_a_transposed_constant(node: Node) -> bool:
    value = constant_of(node)
    return value is not None and value.dim() == 2 and value.t().is_contiguous()


def _is_float32_on_cpu(node: Node) -> bool:
    first = node.all_input_nodes[0]
    return dtype_of(first) == torch.float32 and example_value(first).is_cpu


def _norm(before: Node, x: Any, weight: Any, eps: Any) -> Node:
    square = add_call(before, aten.mul.Tensor, x, x)
    mean = add_call(before, aten.mean.dim, square, [-1], True)
    scale = add_call(before, aten.rsqrt.default, add_call(before, aten.add.Tensor, mean, eps))
    return add_call(before, aten.mul.Tensor, add_call(before, aten.mul.Tensor, x, scale), weight)
