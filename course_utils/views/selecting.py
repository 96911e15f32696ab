"""Choose what to draw of a graph: which nodes changed, and which lie near them."""

from collections import deque
from collections.abc import Sequence

from torch.fx import Graph, Node
from torch.fx.node import map_arg


def changed_nodes(graph: Graph, other: Graph) -> list[Node]:
    """The nodes of `graph` for which `other` has no node of the same name, target and constants."""
    known = {_identity(node) for node in other.nodes}
    return [node for node in graph.nodes if _identity(node) not in known]


def neighbourhood(nodes: Sequence[Node], focus: Sequence[Node], limit: int) -> list[Node]:
    """All of `nodes` if they fit the limit; otherwise those nearest to the focus, in order.

    A focus too large to show with some context is cut to its first part.
    """
    if len(nodes) <= limit:
        return list(nodes)
    candidates = set(nodes)
    start = [node for node in focus if node in candidates] or list(nodes)
    queue = deque(start[: max(limit // 2, 1)])
    chosen: set[Node] = set()
    while queue and len(chosen) < limit:
        node = queue.popleft()
        if node in candidates and node not in chosen:
            chosen.add(node)
            queue += [*node.all_input_nodes, *node.users]
    return [node for node in nodes if node in chosen]


def _identity(node: Node) -> tuple[str, object, str]:
    return node.name, node.target, repr(map_arg((node.args, node.kwargs), lambda _: "node"))
