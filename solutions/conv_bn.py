"""Lab 03: folding batch norm into the convolution before it."""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from course_utils.graphs import (
    arguments,
    batch_norm_arguments,
    called_module,
    calls,
    count_ops,
    example_value,
    has_effect,
    has_hooks,
    nodes_between,
    propagate_shapes,
    replace_module,
    switches_mode,
    written_by,
)


def fold_conv_bn(
    weight: Tensor,
    bias: Tensor | None,
    mean: Tensor,
    var: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """The weight and bias of one convolution that does the work of both layers."""
    # In half precision a small eps would vanish beside the variance.
    scale = torch.rsqrt(var.to(torch.promote_types(var.dtype, torch.float32)) + eps)
    if gamma is not None:
        scale = scale * gamma
    shift = (-mean if bias is None else bias - mean) * scale
    if beta is not None:
        shift = shift + beta
    per_filter = scale.reshape(-1, *[1] * (weight.dim() - 1))
    return (weight * per_filter).to(weight.dtype), shift.to(weight.dtype)


def foldable_conv(node: Node) -> Node | None:
    """If the node is a batch norm that can be folded into a convolution, return that node."""
    if node.target is not F.batch_norm or arguments(node)["training"]:
        return None
    conv = arguments(node)["input"]
    batched_rank = {F.conv1d: 3, F.conv2d: 4, F.conv3d: 5}
    if conv.target not in batched_rank or len(conv.users) > 1:
        return None
    # Without a batch dimension, the axis that batch norm scales is not the channel axis.
    output = example_value(conv)
    if output is None or output.dim() != batched_rank[conv.target]:
        return None
    if any(written_by(other) or switches_mode(other) for other in nodes_between(conv, node)):
        return None
    return conv


def rewrite_conv_bn(gm: GraphModule) -> int:
    """Fold each foldable pair, computing the new weights in the graph. Return how many."""
    graph = gm.graph
    # Decide first: a new fold node between another pair's halves would look like a write.
    pairs = [(conv, norm) for norm in calls(gm) if (conv := foldable_conv(norm))]
    for conv, norm in pairs:
        c, n = arguments(conv), arguments(norm)
        statistics = [n[key] for key in ("running_mean", "running_var", "weight", "bias", "eps")]
        # Only at the batch norm is every operand sure to exist.
        with graph.inserting_before(norm):
            folded = graph.call_function(fold_conv_bn, (c["weight"], c["bias"], *statistics))
            c["weight"] = graph.call_function(operator.getitem, (folded, 0))
            c["bias"] = graph.call_function(operator.getitem, (folded, 1))
            fused = graph.create_node("call_function", conv.target, tuple(c.values()))
        norm.replace_all_uses_with(fused, propagate_meta=True)
        graph.erase_node(norm)
        graph.erase_node(conv)
    gm.recompile()
    return len(pairs)


def fold_modules(gm: GraphModule) -> int:
    """Bake batch norms into the conv modules of a symbolic trace whose inputs are batched."""
    count = 0
    for node in calls(gm):
        norm = batch_norm_arguments(node)
        if norm is None or norm["training"]:
            continue
        source = norm["input"]
        conv = called_module(source)
        if type(conv) not in (nn.Conv1d, nn.Conv2d, nn.Conv3d) or has_hooks(conv):
            continue
        statistics = [norm[k] for k in ("running_mean", "running_var", "weight", "bias", "eps")]
        if len(source.users) > 1 or any(isinstance(value, Node) for value in statistics):
            continue
        # The user's model, and any other call in this graph, still need the original.
        folded = copy.deepcopy(conv)
        weight, bias = fold_conv_bn(conv.weight, conv.bias, *statistics)
        folded.weight, folded.bias = nn.Parameter(weight), nn.Parameter(bias)
        replace_module(source, folded)
        node.replace_all_uses_with(source)
        gm.graph.erase_node(node)
        count += 1
    gm.recompile()
    return count


def outwit_cache(model: nn.Sequential, run: Callable[[Tensor], Tensor], x: Tensor) -> None:
    """Use the model so that some call of `run(x)` returns a stale result."""
    run(x)
    # Training updates the running statistics inside the kernel, where no version counter sees it.
    model.train()
    model(x)
    model.eval()
    run(x)


class FusionBackend:
    """A backend that applies passes in order, and adds to `reports` for each graph."""

    def __init__(self, passes: Sequence[Callable[[GraphModule], int]]) -> None:
        """Keep the passes, and start with no reports."""
        self.passes = list(passes)
        self.reports: list[dict[str, Any]] = []

    def __call__(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        """Optimise the graph, report on it, and return the function that runs it."""
        before = count_ops(gm)
        rewrites = []
        for a_pass in self.passes:
            rewrites.append(a_pass(gm))
            propagate_shapes(gm)
        gm.graph.eliminate_dead_code(is_impure_node=has_effect)
        gm.graph.lint()
        gm.recompile()
        self.reports.append({"before": before, "after": count_ops(gm), "rewrites": rewrites})
        return gm.forward


when_folding_pays = """
On every call the fold does work in proportion to the size of the weight, and saves work in
proportion to the size of the convolution's output. So it pays in the first row, where outputs far
outnumber weights, and loses in the second. A larger batch multiplies the outputs and leaves the
weights alone, so the second row would move towards a gain. The cost is worth accepting whenever
the weights may change or need gradients, as in fine-tuning, because a baked fold is then wrong.
"""

when_folding_pays_rubric = [
    "Says that the added work grows with the size of the weight.",
    "Says that the saved work grows with the size of the output.",
    "Concludes that a larger batch moves the second row towards a gain.",
    "Accepts the cost where the weights may change, or need gradients.",
]
