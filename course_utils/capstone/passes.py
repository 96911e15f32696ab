"""The starter backend's passes, and those that prepare a held graph for Inductor.

A *held* graph is Dynamo's, with the model's weights as its own constants. Each pass is right, and
knows one spelling of its pattern.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn.utils.fusion import fuse_conv_bn_weights

from course_utils.compiler.ops import custom_op
from course_utils.compiler.packing import pack_weights
from course_utils.graphs import (
    add_constant,
    arguments,
    calls,
    chain_from,
    constant_of,
    dtype_of,
    example_value,
    is_undisturbed,
    op_name,
    other_factor,
    replace_with,
    same_kind,
    shape_of,
    tidy,
    writes_to_inputs,
    written_by,
)
from course_utils.requirements import Requirement
from course_utils.serving.kernels import rms_norm, swiglu
from course_utils.torch_private.inductor import with_real_tensors


@custom_op()
def add_relu(a: Tensor, b: Tensor) -> Tensor:
    """`relu(a + b)`, in one buffer."""
    return torch.add(a, b).relu_()


def match_unit(square: Node) -> tuple[Node, float, Node] | None:
    """Read `unit = h * rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)` from its `pow`.

    Return the node of h, eps, and the node of unit. Writes in between are not looked for.
    """
    steps = ["pow", "mean", "add"]
    chain = chain_from(square, [*steps, "rsqrt", "mul"])
    chain = chain or chain_from(square, [*steps, "pow", "mul"])
    if chain is None or any("out" in node.kwargs for node in chain):
        return None
    power, mean, shifted, root, _ = map(arguments, chain)
    h, last = power["input"], len(shape_of(power["input"])) - 1
    over_rows = mean.get("dim") in (-1, last, [-1], [last], (-1,), (last,)) and mean["keepdim"]
    adds_eps = type(shifted["other"]) is float and shifted["alpha"] == 1
    has_the_powers = power["exponent"] == 2 and root.get("exponent", -0.5) == -0.5
    is_a_scale = has_the_powers and over_rows and adds_eps and mean["dtype"] is None
    is_a_unit = is_a_scale and other_factor(chain[-1], chain[-2]) is h
    return (h, shifted["other"], chain[-1]) if is_a_unit else None


def bake_batch_norms(gm: GraphModule) -> int:
    """Fold each batch norm into the weights of the 2-d convolution before it, once and for all."""
    count = 0
    for chain in [] if writes_to_inputs(gm) else _chains(gm, "conv2d", "batch_norm"):
        conv, norm = map(arguments, chain)
        names = "running_mean", "running_var", "weight", "bias"
        operands = [conv["weight"], conv["bias"], *(norm[name] for name in names)]
        weight, bias, mean, var, gamma, beta = tensors = list(map(constant_of, operands))
        known = all((a is None) == (b is None) for a, b in zip(operands, tensors, strict=True))
        if norm["training"] or not known or len(shape_of(chain[0])) != 4:
            continue
        assert weight is not None and mean is not None and var is not None
        # In half precision the new weights are rounded again, and every pixel gets the same error.
        if weight.element_size() < 4:
            continue
        baked = fuse_conv_bn_weights(weight, bias, mean, var, norm["eps"], gamma, beta)
        conv["weight"], conv["bias"] = (add_constant(chain[1], t) for t in baked)
        replace_with(chain[1], torch.conv2d, *conv.values())
        count += 1
    tidy(gm)
    return count


def fuse_add_relu(gm: GraphModule) -> int:
    """Turn `relu(a + b)` into `add_relu(a, b)`."""
    count = 0
    for add, relu in _chains(gm, "add", "relu"):
        a, b, alpha, *out = arguments(add).values()
        if same_kind(a, b) and alpha == 1 and not out:
            replace_with(relu, add_relu, a, b)
            count += 1
    tidy(gm)
    return count


def fuse_gates(gm: GraphModule) -> int:
    """Turn `silu(gate) * up` into `swiglu(gate, up)`."""
    count = 0
    for silu, product in _chains(gm, "silu", "mul"):
        gate, up = arguments(silu)["input"], other_factor(product, silu)
        if same_kind(gate, up) and not written_by(silu) and example_value(product).is_contiguous():
            replace_with(product, swiglu, gate, up)
            count += 1
    tidy(gm)
    return count


def fuse_plain_norms(gm: GraphModule) -> int:
    """Turn `weight * unit` into `rms_norm(h, weight, eps)`."""
    count = 0
    for square in calls(gm):
        if (match := match_unit(square)) and (chain := chain_from(match[2], ["mul", "mul"])):
            (h, eps, unit), product = match, chain[1]
            weight = other_factor(product, unit)
            alike = (shape_of(weight), dtype_of(weight)) == (shape_of(h)[-1:], dtype_of(product))
            if alike and same_kind(h, product) and _can_become_one_call(square, product):
                replace_with(product, rms_norm, h, weight, eps)
                count += 1
    tidy(gm)
    return count


STARTER = (bake_batch_norms, fuse_add_relu, fuse_plain_norms, fuse_gates)


def open_kernels(gm: GraphModule) -> int:
    """Spell our custom ops in torch's own ops again, for a compiler that can fuse those."""
    formulas = {
        add_relu: lambda a, b: F.relu(a + b),
        swiglu: lambda gate, up: (F.silu(gate) * up).contiguous(),
        rms_norm: lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps).contiguous(),
    }
    fused = [node for node in calls(gm) if node.target in formulas]
    for node in fused:
        formula = formulas[node.target]
        formula.__name__ = f"open_{op_name(node)}"
        replace_with(node, formula, *node.args)
    gm.recompile()
    return len(fused)


def put_channels_last(gm: GraphModule) -> int:
    """Store the weights of 2-d convolutions in the order in which Inductor wants to read them."""
    if not _may_change_strides(gm):  # as it does those of their results
        return 0
    count = 0
    for conv in calls(gm):
        old = arguments(conv)["weight"] if op_name(conv) == "conv2d" else None
        if old is not None and (weight := constant_of(old)) is not None:
            reordered = weight.clone(memory_format=torch.channels_last)
            conv.replace_input_with(old, add_constant(conv, reordered))
            count += 1
    tidy(gm)
    return count


def pack_linears(gm: GraphModule) -> int:
    """Turn each float32 linear layer into `packed_linear`."""
    return 0 if writes_to_inputs(gm) else pack_weights(gm, min_elements=0)


def pack_convolutions(gm: GraphModule) -> int:
    """Give each float32 convolution to oneDNN, with its weight in blocks."""
    if not Requirement.ONEDNN.is_met or not _may_change_strides(gm):
        return 0
    convs = [node for node in calls(gm) if op_name(node) == "conv2d" and _can_pack(node)]
    for conv in convs:
        _pack_convolution(conv)
    tidy(gm)
    return len(convs)


def _can_pack(conv: Node) -> bool:
    given = arguments(conv)
    weight, shape = constant_of(given["weight"]), shape_of(given["input"])
    if weight is None or not weight.is_cpu or isinstance(given["padding"], str):
        return False
    if given["bias"] is not None and not example_value(given["bias"]).is_contiguous():
        return False  # oneDNN would ignore its strides
    is_a_batch = len(shape) == 4 and 0 not in shape
    return is_a_batch and weight.dtype == dtype_of(conv) == torch.float32


def _pack_convolution(conv: Node) -> None:
    x, weight, bias, *pairs, groups = arguments(conv).values()
    stride, padding, dilation = ([n, n] if isinstance(n, int) else [*n, *n][:2] for n in pairs)
    settings, onednn = (padding, stride, dilation, groups), torch.ops.mkldnn
    with with_real_tensors():
        blocks = onednn._reorder_convolution_weight(constant_of(weight), *settings, shape_of(x))
        packed = add_constant(conv, blocks)
    # Inductor knows this op, and moves into it the sum and the ReLU that follow.
    convolve = onednn._convolution_pointwise.default
    replace_with(conv, convolve, x, packed, bias, *settings, "none", [], "")


def _may_change_strides(gm: GraphModule) -> bool:
    """With other strides a view could fail, and a write could reach further."""
    return not any(
        written_by(node) or op_name(node) in ("view", "as_strided") for node in calls(gm)
    )


def _chains(gm: GraphModule, *names: str) -> list[list[Node]]:
    chains = (chain_from(node, names) for node in calls(gm))
    found = [chain for chain in chains if chain and is_undisturbed(chain[0], chain[-1])]
    return list({chain[-1]: chain for chain in found}.values())  # two may end in one node


def _can_become_one_call(first: Node, last: Node) -> bool:
    return is_undisturbed(first, last) and example_value(last).is_contiguous()
