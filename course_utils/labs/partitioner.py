"""Lab 08: read a joint graph, cut it in two, and say what a cut costs."""

import math
from collections.abc import Iterable
from typing import Any

from torch import SymBool, SymFloat, SymInt, Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import optimization_hint

from course_utils.graphs import Partition, add_call, aten, calls, example_value, op_name, storage_id
from course_utils.torch_private import extract_halves, inputs_written


def is_tangent(node: Node) -> bool:
    """Whether the node is an input that only the backward pass has: the gradient of a result."""
    return node.op == "placeholder" and str(node.target).startswith("tangents")


def gradient_nodes(joint: GraphModule, results: int) -> list[Node]:
    """The joint graph's outputs after its first `results`: what the backward pass returns."""
    return [node for node in _outputs(joint)[results:] if node is not None]


def multiply_adds(node: Node) -> int:
    """The work of a matrix product or a convolution, and 0 for any other node."""
    if op_name(node) in ("mm", "bmm", "addmm", "baddbmm"):
        return optimization_hint(example_value(node).numel() * _shape(node.args[-1])[-2])
    if op_name(node) == "convolution":
        return optimization_hint(example_value(node).numel() * math.prod(_shape(node.args[1])[1:]))
    return 0


def split_joint(
    joint: GraphModule, saved: Iterable[Node], results: int
) -> tuple[GraphModule, GraphModule]:
    """A forward graph that also returns `saved`, and a backward graph that starts from them.

    If the step overwrites an input, as batch norm does its statistics, a copy of it is saved.
    """
    chosen = set(saved)
    in_order = [node for node in joint.graph.nodes if node in chosen]
    sizes = [node for node in in_order if is_size(node)]
    tensors = [node for node in in_order if not is_size(node)]
    forward, backward = extract_halves(joint, tensors, sizes, num_fwd_outputs=results)
    overwritten = {storage_id(example_value(node)) for node in inputs_written(joint)}
    outputs = _outputs(forward)
    for index, node in enumerate(outputs[results:], start=results):
        if isinstance(value := example_value(node), Tensor) and storage_id(value) in overwritten:
            first_call = next(each for each in forward.graph.nodes if each.op != "placeholder")
            outputs[index] = add_call(max(node.next, first_call), aten.clone.default, node)
    forward.graph.output_node().args = (tuple(outputs),)
    forward.recompile()
    return forward, backward


def is_size(node: Node) -> bool:
    """Whether the node's value is a symbolic number. With static shapes there are none."""
    return isinstance(example_value(node), SymInt | SymFloat | SymBool)


def storage_bytes(tensor: Tensor) -> int:
    """For symbolic sizes, at those of the call that was traced."""
    return optimization_hint(tensor.untyped_storage().nbytes())


def bytes_kept(forward: GraphModule, results: int, state: Iterable[int]) -> int:
    """The memory that a forward graph keeps for backward, apart from the inputs in `state`."""
    inputs = forward.graph.find_nodes(op="placeholder")
    values = map(example_value, _outputs(forward)[results:])
    storages = {storage_id(v): storage_bytes(v) for v in values if isinstance(v, Tensor)}
    for index in state:
        storages.pop(storage_id(example_value(inputs[index])), None)
    return sum(storages.values())


def costs(part: Partition) -> tuple[int, int]:
    """The bytes kept for backward, and the multiply-adds that backward does a second time."""
    done = {node.name for node in calls(part.forward)}
    again = sum(multiply_adds(node) for node in calls(part.backward) if node.name in done)
    return bytes_kept(part.forward, part.results, part.state), again


def _outputs(gm: GraphModule) -> list[Node]:
    outputs: Any = gm.graph.output_node().args[0]
    return list(outputs)


def _shape(node: object) -> tuple[int, ...]:
    assert isinstance(node, Node)
    return example_value(node).shape
