"""What a pass is, and what a pass manager is given and reports."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from torch.fx import GraphModule

# It changes a graph in place, and returns its number of rewrites.
Pass = Callable[[GraphModule], int]


class Phase(Enum):
    """Which graph a pass takes. A compiler goes through them in this order."""

    CAPTURED = auto()  # Dynamo's or a tracer's, with every spelling and every write
    LOWERED = auto()  # ATen's ops, for inference
    FROZEN = auto()  # the same, once any weights that may be frozen are constants
    FINAL = auto()  # the same with its strides settled, or a half of a training step


@dataclass(frozen=True)
class NamedPass:
    """A pass with what a pass manager needs to know of it."""

    name: str
    run: Pass
    changes_shapes: bool = False  # or strides: it may leave example values out of date
    phase: Phase = Phase.LOWERED  # which graph it takes


@dataclass(frozen=True)
class Stage:
    """What one pass did."""

    name: str
    rewrites: int
    created: set[str]  # the names of nodes
    erased: set[str]
    code: str  # the graph's Python afterwards


def named(run: Pass, phase: Phase, changes_shapes: bool = False) -> NamedPass:
    """Under its function's name, even if some arguments are bound."""
    name = getattr(getattr(run, "func", run), "__name__", repr(run))
    return NamedPass(name, run, changes_shapes, phase)


def until_quiet(gm: GraphModule, *passes: Pass) -> list[int]:
    """Run the passes in turn until none rewrites anything. Return the total of each."""
    totals = [0] * len(passes)
    for _ in range(len(gm.graph.nodes) + 1):
        counts = [a_pass(gm) for a_pass in passes]
        if not any(counts):
            return totals
        totals = [total + count for total, count in zip(totals, counts, strict=True)]
    raise RuntimeError("The passes never stop reporting rewrites.")
