"""Lab 07: the rewrites that Inductor makes before autograd, made safe."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node, Transformer

from course_utils.graphs import (
    arguments,
    calls,
    draws_random,
    example_value,
    has_hooks,
    nodes_between,
    op_name,
    switches_mode,
    written_by,
)
from course_utils.labs.pre_grad_passes import (
    SEEDED,
    Step,
    fuse_relu_into_onednn,
    linear_then_swap,
    swap_then_linear,
    swap_then_matmul,
)
from solutions.conv_bn import fold_modules

Table = Mapping[Any, Callable[..., Any]]


def replace_functions(gm: GraphModule, table: Table, fallback_random: bool = False) -> int:
    """Point calls of the table's keys at its values. Return how many calls were changed."""
    count = 0
    for node in calls(gm):
        if node.target not in table:
            continue
        # A replacement would draw other numbers than eager does.
        if fallback_random and draws_random(node):
            continue
        try:
            inspect.signature(table[node.target]).bind(*node.args, **node.kwargs)
        except TypeError:  # the new call would fail, and only when the graph ran
            continue
        node.target = table[node.target]
        count += 1
    gm.recompile()
    return count


def remove_identity(gm: GraphModule) -> int:
    """Remove the calls of plain `nn.Identity` layers from a symbolic trace. Return how many."""
    removed = []

    class WithoutIdentity(Transformer):
        def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
            layer = self.fetch_attr(target)
            # A subclass or a hook may do more than return the input.
            if type(layer) is not nn.Identity or has_hooks(layer):
                return super().call_module(target, args, kwargs)
            removed.append(target)
            return args[0] if args else kwargs["input"]

    gm.graph = WithoutIdentity(gm).transform().graph
    return len(removed)


def sink_cat_after_pointwise(gm: GraphModule) -> int:
    """Move a relu, tanh or sigmoid above the cat that feeds it. Return how many were moved."""
    count = 0
    for cat in calls(gm):
        if op_name(cat) not in ("cat", "concat", "concatenate"):
            continue
        # The cat and the views will carry the op's results, so each must have no other user.
        chain = [cat]
        while len(chain[-1].users) == 1:
            chain += chain[-1].users
            if op_name(chain[-1]) not in ("view", "reshape", "flatten", "squeeze", "unsqueeze"):
                break
        op = chain[-1]
        if op_name(op) not in ("relu", "tanh", "sigmoid"):
            continue
        if written_by(cat) or written_by(op):  # what they write would change, or be lost
            continue
        if any(map(switches_mode, nodes_between(cat, op))):  # the op would run in another mode
            continue
        pieces, dim = arguments(cat)["tensors"], arguments(cat)["dim"]
        if isinstance(pieces, Node):  # the list is made at run time, so its pieces have no nodes
            continue
        # A cat may promote its pieces, and a view may read their bits as another dtype.
        dtypes = {getattr(example_value(node), "dtype", None) for node in (*pieces, *chain)}
        if len(dtypes) > 1 or None in dtypes:
            continue
        # Where the cat is, the pieces still hold the values that it read.
        with gm.graph.inserting_before(cat):
            mapped = [gm.graph.call_method(op_name(op), (piece,)) for piece in pieces]
        cat.args, cat.kwargs = (mapped, dim), {}
        op.replace_all_uses_with(chain[-2])
        gm.graph.erase_node(op)
        count += 1
    gm.recompile()
    return count


def swapped_source(node: Node) -> Node | None:
    """If the node only swaps the last two dimensions of a tensor, return that tensor's node."""
    name, value = op_name(node), example_value(node)
    if not isinstance(value, Tensor) or value.dim() < 2:
        return None
    rank = value.dim()
    if name == "permute":
        order = [dim % rank for dim in arguments(node)["dims"]]
        swaps = order == [*range(rank - 2), rank - 1, rank - 2]
    elif name == "transpose":
        exchanged = {arguments(node)[key] % rank for key in ("dim0", "dim1")}
        swaps = exchanged == {rank - 2, rank - 1}
    else:
        # `T` reverses all the dimensions, which is a swap only for a matrix.
        swaps = name in ("t", "mT") or (name == "T" and rank == 2)
    return node.all_input_nodes[0] if swaps else None


def fuse_permutes(gm: GraphModule) -> int:
    """Fuse matrix products with the swaps beside them. Return how many products were rewritten."""

    def joins(swap: Node, first: Node, last: Node) -> bool:
        # Fusing moves the swap to the product, which it must not do past a write or a mode switch.
        disturbed = any(written_by(n) or switches_mode(n) for n in nodes_between(first, last))
        return swapped_source(swap) is not None and not disturbed

    def is_swapped_and_copied(linear: Node, weight: Node) -> bool:
        if len(linear.users) != 1:  # another user would need the result as it was
            return False
        (swap,) = linear.users
        # The fused result has other strides, and only `contiguous` hides that from a later view.
        if [op_name(user) for user in swap.users] != ["contiguous"]:
            return False
        (copied,) = swap.users
        # With a vector for a weight, the swap exchanges two dimensions of the batch.
        return joins(swap, linear, copied) and example_value(weight).dim() == 2

    # Decide first: the fused functions are not torch's, so `written_by` takes them for writes.
    plans: list[tuple[Node, Any, tuple[Any, ...], set[Node]]] = []
    for node in calls(gm):
        # The fused functions have no `out=`, so a product's own write would be lost.
        if op_name(node) not in ("linear", "matmul", "bmm") or written_by(node):
            continue
        a, b, *bias = arguments(node).values()
        if op_name(node) != "linear":
            swaps = {operand for operand in (a, b) if joins(operand, operand, node)}
            sources = [swapped_source(n) if n in swaps else n for n in (a, b)]
            if swaps:
                plans.append((node, swap_then_matmul, (*sources, a in swaps, b in swaps), swaps))
        elif is_swapped_and_copied(node, b):
            plans.append((node, linear_then_swap, (a, b, *bias), set(node.users)))
        elif joins(a, a, node):
            plans.append((node, swap_then_linear, (swapped_source(a), b, *bias), {a}))

    for node, fused, args, swaps in plans:
        node.op, node.target, node.args, node.kwargs = "call_function", fused, args, {}
        for swap in swaps:
            if fused is linear_then_swap:
                swap.replace_all_uses_with(node)
                node.meta = swap.meta
            if not swap.users:
                gm.graph.erase_node(swap)
    gm.recompile()
    return len(plans)


def run_steps(
    gm: GraphModule, inputs: Sequence[Any], steps: Sequence[Step], settings: Mapping[str, bool]
) -> dict[str, int]:
    """Run the steps that apply, in order. Return the count of each one that ran, by name."""
    waiting, ordered = list(steps), []
    while waiting:
        names = {step.name for step in waiting}
        ready = next((step for step in waiting if names.isdisjoint(step.after)), None)
        if ready is None:
            raise ValueError(f"These steps wait for each other: {', '.join(sorted(names))}.")
        waiting.remove(ready)
        ordered.append(ready)

    # Grad mode being off is not enough, since the graph may switch it back on.
    inference = not torch.is_grad_enabled() and not any(map(switches_mode, calls(gm)))
    devices = {value.device.type for value in inputs if isinstance(value, Tensor)}
    examples = map(example_value, gm.graph.find_nodes(op="placeholder"))
    static = not any(isinstance(value, torch.SymInt) for value in examples)

    report = {}
    for step in ordered:
        if step.setting is not None and not settings.get(step.setting):
            continue
        if step.device is not None and not devices <= {step.device}:
            continue
        if step.inference_only and not inference:
            continue
        if step.static_only and not static:
            continue
        report[step.name] = step.run(gm)
    return report


def break_sinking(x: Tensor) -> Tensor:
    """A program that `sink_carelessly` miscompiles."""
    half = x.half()
    return torch.cat([half, half]).view(torch.bfloat16).tanh()


_FROZEN: dict[str, Any] = {"setting": "freezing", "device": "cpu", "inference_only": True}

# For `run_steps`. Each pass finds nothing to do in the kind of graph that it is not written for.
PIPELINE = [
    Step("seeded random", partial(replace_functions, table=SEEDED), ("permutes",), "seeded_random"),
    Step("sink cat", sink_cat_after_pointwise),
    Step("permutes", fuse_permutes, setting="permute_fusion"),
    Step("identity", remove_identity, **_FROZEN),
    Step("conv-BN", fold_modules, after=("identity",), **_FROZEN),
    Step(
        "oneDNN", fuse_relu_into_onednn, after=("conv-BN", "sink cat"), static_only=True, **_FROZEN
    ),
]

why_before_autograd = """
Before autograd a pass edits one graph, and the backward pass is derived from the result, so the
two cannot disagree. It also still sees the calls as they were written: one dropout or linear, not
the several ATen ops that they become. Seeded dropout needs exactly that, because it changes what
is saved for backward, which is settled once the joint graph is traced. The price is that the graph
is neither functional nor normalised, so each pass must cope with writes, modes and every spelling.
Sinking a pointwise op needs nothing from that level, and would be simpler and safer afterwards.
"""

why_before_autograd_rubric = [
    "Says that the backward pass is derived from the edited graph, or that calls are still as "
    "they were written.",
    "Names a pass that has to run early, such as seeded dropout.",
    "Gives the reason: it changes what is saved, or needs a call that is later decomposed.",
    "Names a pass that could run later, such as sinking a pointwise op.",
]
