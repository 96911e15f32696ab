"""What a pass is, and what a pass manager is given and reports."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import GraphModule

# It changes a graph in place, and returns its number of rewrites.
Pass = Callable[[GraphModule], int]


@dataclass(frozen=True)
class NamedPass:
    """A pass with what a pass manager needs to know of it."""

    name: str
    run: Pass
    changes_shapes: bool = False  # or strides: it may leave example values out of date


@dataclass(frozen=True)
class Stage:
    """What one pass did."""

    name: str
    rewrites: int
    created: set[str]  # the names of nodes
    erased: set[str]
    code: str  # the graph's Python afterwards


def until_quiet(gm: GraphModule, *passes: Pass) -> list[int]:
    """Run the passes in turn until none rewrites anything. Return the total of each."""
    totals = [0] * len(passes)
    for _ in range(len(gm.graph.nodes) + 1):
        counts = [a_pass(gm) for a_pass in passes]
        if not any(counts):
            return totals
        totals = [total + count for total, count in zip(totals, counts, strict=True)]
    raise RuntimeError("The passes never stop reporting rewrites.")
