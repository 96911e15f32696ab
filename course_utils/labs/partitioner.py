"""Lab 08: read a joint graph, cut it in two, and say what a cut costs."""

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from course_utils.graphs import Partition, calls, example_value, op_name, storage_id
from course_utils.torch_private import extract_halves


def is_tangent(node: Node) -> bool:
    """Whether the node is an input that only the backward pass has: the gradient of a result."""
    return node.op == "placeholder" and str(node.target).startswith("tangents")


def gradient_nodes(joint: GraphModule, results: int) -> list[Node]:
    """The joint graph's outputs after its first `results`: what the backward pass returns."""
    return [node for node in _outputs(joint)[results:] if node is not None]


def multiply_adds(node: Node) -> int:
    """The work of a matrix product or a convolution, and 0 for any other node."""
    if op_name(node) in ("mm", "bmm", "addmm", "baddbmm"):
        return example_value(node).numel() * _shape(node.args[-1])[-2]
    if op_name(node) == "convolution":
        return example_value(node).numel() * math.prod(_shape(node.args[1])[1:])
    return 0


def split_joint(
    joint: GraphModule, saved: Iterable[Node], results: int
) -> tuple[GraphModule, GraphModule]:
    """A forward graph that also returns `saved`, and a backward graph that starts from them."""
    chosen = set(saved)
    in_order = [node for node in joint.graph.nodes if node in chosen]
    return extract_halves(joint, in_order, saved_sym_nodes=[], num_fwd_outputs=results)


def bytes_kept(forward: GraphModule, results: int, state: Iterable[int]) -> int:
    """The memory that a forward graph keeps for backward, apart from the inputs in `state`."""
    inputs = forward.graph.find_nodes(op="placeholder")
    values = map(example_value, _outputs(forward)[results:])
    storages = {storage_id(v): v.untyped_storage() for v in values if isinstance(v, Tensor)}
    for index in state:
        storages.pop(storage_id(example_value(inputs[index])), None)
    return sum(storage.nbytes() for storage in storages.values())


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
