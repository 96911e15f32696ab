"""Reference answers of lab 18."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._dynamo.decorators import mark_unbacked
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true

from course_utils.graphs import example_value
from course_utils.labs.symbolic_shapes import N, Size


class TinyShapeEnv:
    """Answers questions about one size, `N`, and remembers what it has thereby assumed."""

    def __init__(self, hint: int) -> None:
        """`hint` is the size in the call that is being traced."""
        self.hint = hint
        self.guards = [N >= 2 if hint >= 2 else sympy.Eq(N, hint)]

    def decide(self, condition: Any) -> bool:
        """Whether the condition holds, in the call that is being traced."""
        holds = bool(condition.subs(N, self.hint))
        self.guards.append(condition if holds else sympy.Not(condition))
        return holds

    def specialise(self, expression: Any) -> int:
        """The expression's value, in the call that is being traced."""
        value = int(expression.subs(N, self.hint))
        self.guards.append(sympy.Eq(expression, value))
        return value

    def accepts(self, size: int) -> bool:
        """Whether the graph that was traced may be used for this size."""
        return all(guard.subs(N, size) for guard in self.guards)


def predict_graphs(rule: Callable[[Any], Any], sizes: Sequence[int]) -> list[int]:
    """For each call in turn, the number of the graph that serves it."""
    cache: list[TinyShapeEnv] = []
    served = []
    for size in sizes:
        if not any(env.accepts(size) for env in cache):
            cache.append(TinyShapeEnv(size))
            rule(Size(cache[-1]))  # tracing: only the guards that it leaves matter here
        served.append([env.accepts(size) for env in cache].index(True))
    return served


def drop_idle_reshapes(gm: GraphModule) -> int:
    """Remove each reshape, expand and narrow that is known to change nothing. Return how many."""
    count = 0
    for node in list(gm.graph.nodes):
        if node.target not in ("reshape", "expand", "narrow"):  # a method's target is its name
            continue
        source = node.args[0]
        old, new = example_value(source).shape, example_value(node).shape
        # A rank is a plain number. `a == b` only builds a formula: it is `bool` that would guard.
        if len(old) == len(new) and all(
            statically_known_true(a == b) for a, b in zip(old, new, strict=True)
        ):
            node.replace_all_uses_with(source)
            gm.graph.erase_node(node)
            count += 1
    gm.recompile()
    return count


def windows_fake(x: Tensor, width: int, step: int) -> Tensor:
    """A tensor with the shape and dtype of `windows(x, width, step)`."""
    count = (x.shape[0] - width) // step + 1
    return x.new_empty(torch.sym_max(count, 0), width)


def mend_summarise_best(x: Tensor, scores: Tensor, summarise: Callable[[Tensor], Tensor]) -> Tensor:
    """`summarise_best`, in one graph."""
    best = x[scores == scores.max()]
    torch._check(best.shape[0] >= 1)  # some row has the highest score
    return summarise(best)


def mend_early_exit(x: Tensor, block: Callable[[Tensor], Tensor]) -> Tensor:
    """`early_exit`, in one graph, which still skips the block."""
    return torch.cond(x.abs().max() <= 1, lambda x: x.clone(), block, (x,))


def serve_any_length(backend: Any, chunk: int) -> Callable[[Tensor], Tensor]:
    """Return a function that computes `chunked_attention(x, chunk)` with one graph for any x."""

    @torch.compile(backend=backend, fullgraph=True)
    def attend(x: Tensor) -> Tensor:
        chunk_of = torch.arange(x.shape[0]) // chunk
        apart = chunk_of[:, None] != chunk_of
        return (x @ x.T).masked_fill(apart, -torch.inf).softmax(-1) @ x

    def serve(x: Tensor) -> Tensor:
        mark_unbacked(x, 0)  # a dynamic size would leave a length of 1 to a second graph
        return attend(x)

    return serve


what_one_graph_costs = """
One graph compiles once, so no request ever waits for the compiler, and no new length can reach the
recompile limit. But its code must be right for every length. It cannot unroll by the length, drop
the handling of a ragged end or choose an algorithm by size, and here the mask does work that grows
with the square of the length where the loop's grew in proportion. I would take a few static graphs,
padding each request up to the next, where lengths cluster or the hardware needs fixed shapes, as
CUDA graphs do. That wastes the work on the padding, and compiles once for each bucket.
"""
what_one_graph_costs_rubric = [
    "Gives what one graph saves: compile time, pauses, or the fall back at the recompile limit.",
    "Names an optimisation that needs a known size, or the mask's extra work.",
    "Describes traffic or hardware for which a few padded, static graphs are better.",
    "Says what the buckets cost: wasted work on padding, or more compilations.",
]
