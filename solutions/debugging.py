"""Reference answers of lab 17."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from course_utils.graphs import aten, dtype_of, find_calls, is_call, replace_with, source_of, tidy


def mend_checked_layers(backend: Any) -> Callable[[Tensor, Sequence[Tensor]], Tensor]:
    """Return a function that does what `checked_layers` does, with all the layers in one graph."""

    @torch.compile(backend=backend, fullgraph=True)
    def layers(x: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        finite = []
        for weight in weights:
            x = x.tanh() @ weight
            finite.append(x.isfinite().all())
        return x, torch.stack(finite)

    def checked(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
        result, finite = layers(x, weights)
        if not finite.all():
            raise FloatingPointError(f"layer {finite.tolist().index(False)}")
        return result

    return checked


def mend_warmup(steps: int) -> nn.Module:
    """Return a module that behaves like `Warmup(steps)`, and compiles once."""

    class MendedWarmup(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.step: Tensor = nn.Buffer(torch.tensor(0))

        def forward(self, x: Tensor) -> Tensor:
            self.step = self.step + 1  # not in place: an earlier call's backward may read it
            return x * (self.step / steps).clamp(max=1)

    return MendedWarmup()


def mend_stack(blocks: Sequence[Any], backend: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a function of x and the gates that runs the blocks in turn, all on one graph."""

    @torch.compile(backend=backend, fullgraph=True)
    def one_block(linear: nn.Module, x: Tensor, gate: Tensor) -> Tensor:
        return x + gate * linear(x).tanh()

    def stack(x: Tensor, gates: Tensor) -> Tensor:
        for block in blocks:
            x = one_block(block.linear, x, gates[block.index])
        return x

    return stack


def steady_seconds(
    compiled: Callable[[Any], Any], batches: Sequence[Any], clock: Callable[[], float]
) -> float:
    """The mean time of a call on these batches, with no compilation in it."""
    for batch in [*batches, *batches]:
        compiled(batch)
    with torch.compiler.set_stance("fail_on_recompile"):
        start = clock()
        for batch in batches:
            compiled(batch)
        return (clock() - start) / len(batches)


def extract_nodes(
    nodes: Sequence[Node], values: Mapping[Node, Any]
) -> tuple[GraphModule, list[Any]]:
    """A graph of only these nodes, which returns all their values, and the inputs to run it on."""
    graph, copies, inputs = Graph(), {}, []
    for read in (read for node in nodes for read in node.all_input_nodes):
        if read not in nodes and read not in copies:
            copies[read] = graph.placeholder(read.name)
            inputs.append(values[read])
    for node in nodes:
        copies[node] = graph.node_copy(node, lambda read: copies[read])
    graph.output([copies[node] for node in nodes])
    return GraphModule(nn.Module(), graph), inputs


def minimise(items: Sequence[Any], fails: Callable[[list[Any]], bool]) -> list[Any]:
    """Some of the items, in order, that still fail, and would not with any one of them gone."""
    kept, size = list(items), len(items)
    while True:
        size, start, before = max(size // 2, 1), 0, len(kept)
        while start < len(kept):
            if fails(fewer := kept[:start] + kept[start + size :]):
                kept = fewer
            else:
                start += size
        # One removal can make another possible, so the last round must have removed nothing.
        if size == 1 and len(kept) == before:
            return kept


def mend_roots(gm: GraphModule) -> int:
    """Replace each root of a square with one cheaper call. Return how many there were."""
    count = 0
    for root in find_calls(gm, aten.sqrt.default):
        square = source_of(root)
        if not is_call(square, aten.pow.Tensor_Scalar) or square.args[1] != 2:
            continue
        x = source_of(square)
        # For integers and for complex numbers, the absolute value has another dtype than the root.
        if dtype_of(x).is_floating_point:
            replace_with(root, aten.abs.default, x)
            count += 1
    tidy(gm)
    return count


what_the_minimiser_assumes = """
The minimiser feeds each piece the values that eager recorded, so it assumes that a node depends on
nothing but those values. A write in place breaks that: the recorded tensor has since been changed,
and leaving out the write changes what later nodes read. It also assumes that the test gives the
same verdict each time, which a race or a random draw would break. And it can slip from one fault to
another, if a small piece fails for a new reason, such as an error or mere rounding. So the test
should ask for the same symptom, and the fix must be tried on the whole model.
"""
what_the_minimiser_assumes_rubric = [
    "Says that a node is assumed to depend only on the recorded values of its inputs.",
    "Gives a program that breaks an assumption: a write in place, a random draw or a race.",
    "Sees that the small graph may fail for another reason than the whole one did.",
    "Gives a remedy: testing for the same symptom, or trying the fix on the whole model.",
]
