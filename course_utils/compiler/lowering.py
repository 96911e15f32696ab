"""The one way from a captured graph to ATen's ops, which is through aot_autograd.

A *lowered* graph has ATen ops, and a fake tensor in each node's `meta["val"]`. It writes to
nothing until its end, where a `copy_` updates each input that the program changed.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from course_utils.compiler.layouts import Boxed
from course_utils.graphs import aten, example_value, find_calls, source_of, tidy
from course_utils.graphs.capture import Partitioner
from course_utils.torch_private import (
    aot_autograd,
    as_if_in_dynamo,
    default_partition,
    inductor,
    make_boxed_func,
    viewed_again,
)

Decompositions = Callable[[], dict[Any, Callable[..., Any]]]


def lower_with(
    compile_inference: Callable[[GraphModule, list[Any]], Boxed],
    captured: GraphModule,
    inputs: list[Any],
    *,
    decompositions: Decompositions = inductor.decompositions,
    partitioner: Partitioner = default_partition,
    rewrite_half: Callable[[GraphModule], object] = lambda gm: None,
) -> Callable[..., Any]:
    """If the graph needs gradients, the partitioner cuts it in two, and each half is rewritten.

    If not, it goes to `compile_inference`, with a real example of each of its inputs.
    """
    given = [*captured.parameters(), *captured.buffers(), *inputs]
    weights = [index for index, value in enumerate(given) if isinstance(value, nn.Parameter)]
    trains = torch.is_grad_enabled() and any(
        isinstance(value, Tensor) and value.requires_grad for value in given
    )

    def inference(gm: GraphModule, _: list[Any]) -> Boxed:
        with inductor.with_real_tensors():
            normalise(gm)
            return compile_inference(gm, given)

    def partition(joint: GraphModule, joint_inputs: Any, **options: Any) -> Any:
        if options.get("static_lifetime_input_indices") is None:  # Dynamo would have named them
            options["static_lifetime_input_indices"] = weights
        return partitioner(joint, joint_inputs, **options)

    def compile_half(half: GraphModule, _: Any) -> Boxed:
        with inductor.with_real_tensors():
            rewrite_half(half)
        return make_boxed_func(half.forward)

    backend = aot_autograd(
        inference_compiler=inference,
        partition_fn=partition,
        fw_compiler=compile_half,
        decompositions=decompositions(),
        keep_inference_input_mutations=not trains,  # lab 08 cuts graphs that have no write
    )
    with as_if_in_dynamo(inputs) as examples:
        compiled = backend(captured, examples)
    given.clear()  # or the compiled graph would keep the first call's inputs alive
    if not torch.is_grad_enabled():
        return compiled
    return lambda *inputs: [viewed_again(result, inputs) for result in compiled(*inputs)]


def normalise(gm: GraphModule) -> None:
    """Make a graph from aot_autograd into a lowered one."""
    # A reshape works whatever strides a pass leaves its input with. A view may not.
    for node in find_calls(gm, aten.view.default):
        node.target = aten.reshape.default
    # PyTorch's formula for a group norm spells one so, and then no pass could change any strides.
    for node in filter(_is_a_reshape, find_calls(gm, aten.as_strided.default)):
        node.target, node.args, node.kwargs = aten.reshape.default, node.args[:2], {}
    # `x[:, :n]` leaves a slice of all the rows, if their number depends on the data.
    for node in find_calls(gm, aten.slice.Tensor):
        if node.args[2:] == (0, sys.maxsize):
            node.replace_all_uses_with(source_of(node))
    # These only repeat the split's own tests, and would keep its sizes alive after it has gone.
    for node in find_calls(gm, aten._assert_scalar.default):
        if _only_about_split_sizes(node):
            gm.graph.erase_node(node)
    tidy(gm)


def _is_a_reshape(node: Node) -> bool:
    new, old = example_value(node), example_value(source_of(node))
    if free_unbacked_symbols([new, old]):
        return False
    is_the_same_memory = new.numel() == old.numel() and new.storage_offset() == old.storage_offset()
    return bool(is_the_same_memory) and new.is_contiguous() and old.is_contiguous()


def _only_about_split_sizes(node: Node) -> bool:
    if node.target is aten._local_scalar_dense.default:
        return any(user.target is aten.split_with_sizes.default for user in node.users)
    return bool(node.all_input_nodes) and all(map(_only_about_split_sizes, node.all_input_nodes))
