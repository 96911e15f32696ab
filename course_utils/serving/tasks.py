"""A lowered graph as a scheduler sees it: tasks with costs, and what each must wait for."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from course_utils.compiler.ops import custom_op
from course_utils.graphs import (
    aten,
    bytes_of,
    calls,
    communicates,
    draws_random,
    example_value,
    has_effect,
    is_call,
    op_name,
    shape_of,
    storage_id,
    written_by,
)
from course_utils.serving import experts, kernels
from course_utils.serving.collectives import (
    ALL_REDUCE,
    COLLECTIVES,
    WAIT,
    matmul_all_reduce,
    ring_share,
)
from course_utils.torch_private import tree_leaves

COMPUTE, LINK = "compute", "link"
SLOW_LINK = 200e6  # bytes per second


@dataclass(frozen=True)
class Machine:
    """What a cost model knows. The defaults are those of a modest core and a modest network."""

    flops: float = 50e9  # per second
    memory: float = 10e9  # bytes per second
    link: float = 1e9  # bytes per second
    launch: float = 5e-6  # seconds to start any op
    latency: float = 100e-6  # seconds more for one that sends anything
    handover: float = 20e-6  # seconds for one lane to wake another
    ranks: int = 2
    lanes: tuple[str, ...] = (COMPUTE, LINK)


@dataclass(frozen=True)
class Task:
    seconds: float
    needs: Sequence[Any] = ()  # the tasks that must end before this one starts
    kind: str = COMPUTE  # the kind of lane that can run it


@dataclass(frozen=True)
class Slot:
    """Where and when a task runs."""

    task: Hashable
    lane: int
    start: float
    end: float


@custom_op(lambda x, group_name="": x.clone())
def transfer(x: Tensor, group_name: str = "") -> Tensor:
    """A stand-in for a collective on a slow link: it copies x, and sleeps while the bytes "go"."""
    time.sleep(x.nbytes / SLOW_LINK)
    return x.clone()


def tasks_of(gm: GraphModule, seconds: Callable[[Node], float]) -> dict[Node, Task]:
    """A task for each call, in the graph's order."""
    return {
        node: Task(seconds(node), needs, LINK if communicates(node) else COMPUTE)
        for node, needs in dependencies(gm).items()
    }


def dependencies(gm: GraphModule) -> dict[Node, list[Node]]:
    """For each call, the earlier calls that must have ended.

    Those are its inputs. Besides, random draws and other effects keep their order, and so does a
    write with every other use of the same memory.
    """
    nodes = calls(gm)
    needs = {node: [n for n in node.all_input_nodes if n.op == "call_function"] for node in nodes}
    ordered = [node for node in nodes if _has_a_place_in_line(node)]
    pairs = list(pairwise(ordered))
    reads = {node: _memory(node.all_input_nodes) for node in nodes}
    for writer in nodes:
        if written := _memory(_will_write(writer)):
            others = (node for node in nodes if node is not writer and reads[node] & written)
            pairs += [(min(writer, other), max(writer, other)) for other in others]
    for first, second in pairs:
        if first not in needs[second]:
            needs[second].append(first)
    return needs


def flops_of(node: Node) -> int:
    """Two for each multiply-add of a matrix product. Other arithmetic is too little to count."""
    if is_call(node, aten.mm.default, aten.bmm.default, kernels.int8_matmul, matmul_all_reduce):
        return 2 * _elements(node) * _known(shape_of(node.args[0])[-1])
    if is_call(node, aten.addmm.default):
        return 2 * _elements(node) * _known(shape_of(node.args[1])[-1])
    if is_call(node, experts.grouped_mm, experts.grouped_swiglu):
        return 2 * _known(shape_of(node.args[0])[0]) * _elements(tree_leaves(node.args[1])[0])
    if is_call(node, experts.fused_experts):
        _, chosen, _, gate_up, down = map(tree_leaves, node.args)
        return 2 * _elements(chosen[0]) * (_elements(gate_up[0]) + _elements(down[0]))
    return 0


def bytes_sent(node: Node, ranks: int) -> float:
    """What this rank sends. A collective starts at once, so its bytes count at its wait."""
    if is_call(node, WAIT) and is_call(start := node.all_input_nodes[0], *COLLECTIVES):
        return bytes_of(start.all_input_nodes[0]) * ring_share(start.target, ranks)
    if is_call(node, matmul_all_reduce):
        return bytes_of(node) * ring_share(ALL_REDUCE, ranks)
    return bytes_of(node) if is_call(node, transfer) else 0


def _is_functionalized(node: Node) -> bool:
    return op_name(node).startswith("auto_functionalized")


def _will_write(node: Node) -> list[Node]:
    """What the call writes, or will write once it has been turned back into its op."""
    if _is_functionalized(node):
        return tree_leaves(node.kwargs.get("_all_bases", node.all_input_nodes))
    return written_by(node) if is_call(node, aten.copy_.default) else []


def _has_a_place_in_line(node: Node) -> bool:
    if _is_functionalized(node):
        return torch.Tag.nondeterministic_seeded in getattr(node.args[0], "tags", ())
    is_ordered_otherwise = communicates(node) or is_call(node, aten.copy_.default)
    return draws_random(node) or (has_effect(node) and not is_ordered_otherwise)


def _tensors(nodes: Sequence[Node]) -> list[Tensor]:
    values = tree_leaves([example_value(node) for node in nodes])
    return [value for value in values if isinstance(value, Tensor)]


def _memory(nodes: Sequence[Node]) -> set[int]:
    return set(map(storage_id, _tensors(nodes)))


def _elements(node: Node) -> int:
    return _known(example_value(node).numel())


def _known(size: Any) -> int:
    return size if type(size) is int else 0
