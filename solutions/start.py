"""The reference answer of the start notebook."""

from torch.fx import GraphModule


def count_calls(gm: GraphModule) -> int:
    """Return how many of the graph's nodes call something."""
    return sum(node.op.startswith("call_") for node in gm.graph.nodes)
