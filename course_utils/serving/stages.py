"""What a pass manager is given, and what it reports."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import GraphModule


@dataclass(frozen=True)
class Pass:
    """`run` changes a graph in place, and returns its number of rewrites."""

    name: str
    run: Callable[[GraphModule], int]
    changes_shapes: bool = False  # or strides: it may leave example values out of date


@dataclass(frozen=True)
class Stage:
    """What one pass did."""

    name: str
    rewrites: int
    created: set[str]  # the names of nodes
    erased: set[str]
    code: str  # the graph's Python afterwards


def until_quiet(gm: GraphModule, *passes: Callable[[GraphModule], int]) -> list[int]:
    """Run the passes in turn until none rewrites anything. Return the total of each."""
    totals = [0] * len(passes)
    for _ in range(len(gm.graph.nodes) + 1):
        counts = [a_pass(gm) for a_pass in passes]
        if not any(counts):
            return totals
        totals = [total + count for total, count in zip(totals, counts, strict=True)]
    raise RuntimeError("The passes never stop reporting rewrites.")
