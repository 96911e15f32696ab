"""Lab 13: read and make the collectives of a lowered graph."""

from typing import Any

from torch.fx import Node

from course_utils.graphs import add_call, arguments, is_call, shape_of
from course_utils.serving.collectives import ALL_GATHER, REDUCE_SCATTER, WAIT, WORLD


def started_by(node: Any, op: Any) -> dict[str, Any] | None:
    """If the node is the only wait for an `op` among all the ranks, that op's arguments."""
    if not is_call(node, WAIT) or not is_call(start := node.args[0], op) or len(start.users) > 1:
        return None
    given = arguments(start)
    return given if given["group_name"] == WORLD else None


def erase_collective(wait: Node) -> None:
    """Erase a wait that has no users left, and its collective. `tidy` never does that."""
    if not is_call(wait, WAIT) or not wait.all_input_nodes:
        raise ValueError(f"{wait} is not the wait of a collective, or has been erased already.")
    (start,) = wait.all_input_nodes
    wait.graph.erase_node(wait)
    wait.graph.erase_node(start)


def add_reduce_scatter(before: Node, x: Node, ranks: int) -> Node:
    """Insert a reduce-scatter of x and its wait. Return the wait."""
    return add_call(before, WAIT, add_call(before, REDUCE_SCATTER, x, "sum", ranks, WORLD))


def add_all_gather(before: Node, x: Node, ranks: int) -> Node:
    """Insert an all-gather of x and its wait. Return the wait."""
    return add_call(before, WAIT, add_call(before, ALL_GATHER, x, ranks, WORLD))


def can_share_rows(node: Node, ranks: int) -> bool:
    """Whether the tensor has two dimensions or more, and the ranks divide the first."""
    shape = shape_of(node)
    return len(shape) >= 2 and type(shape[0]) is int and shape[0] % ranks == 0
