"""Lab 01: capturing graphs with Dynamo."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.passes.shape_prop import ShapeProp

from course_utils.torch_private import FakeTensorMode


def op_histogram(gm: GraphModule) -> Counter[str]:
    """Count the graph's calls by function name, method name or module class name."""
    counts: Counter[str] = Counter()
    for node in gm.graph.nodes:
        if node.op == "call_function":
            counts[node.target.__name__] += 1
        elif node.op == "call_method":
            counts[node.target] += 1
        elif node.op == "call_module":
            counts[type(gm.get_submodule(node.target)).__name__] += 1
    return counts


class RecordingBackend:
    """A backend that keeps each graph it is given in `graphs` and counts its runs in `runs`."""

    def __init__(self) -> None:
        """Start with no graphs and no runs."""
        self.graphs: list[GraphModule] = []
        self.runs: list[int] = []

    def __call__(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        """Record the graph, and return a function that counts a run and runs it."""
        index = len(self.graphs)
        self.graphs.append(gm)
        self.runs.append(0)

        def run(*inputs: Any) -> Any:
            self.runs[index] += 1
            return gm.forward(*inputs)

        return run


def annotate_shapes(gm: GraphModule, inputs: Sequence[Any]) -> None:
    """Set `meta["tensor_meta"]` on each tensor node for these inputs, and change nothing else."""
    # Fake tensors make the tensor ops harmless. A node that switches grad mode still runs.
    with torch.set_grad_enabled(torch.is_grad_enabled()):
        ShapeProp(gm, fake_mode=FakeTensorMode()).propagate(*inputs)


def clip_in_one_graph(x: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    """Do what `clip_and_score` does, gradients included, with no graph break."""
    # The original's .item() hid the length from autograd.
    length = x.detach().norm()
    x = x * (limit / length.clamp(min=limit))
    positive = x > 0
    return x, (x * positive).sum() / positive.sum().clamp(min=1)


def predict_compiles(shapes: Sequence[tuple[int, ...]]) -> list[bool]:
    """For each call in turn, say whether Dynamo compiles. Do not ask Dynamo."""
    dynamic: set[int] = set()
    # One guard for each graph: an exact size for each dimension, or None for "2 or more".
    guards: list[list[int | None]] = []

    def admits(guard: list[int | None], shape: tuple[int, ...]) -> bool:
        pairs = zip(guard, shape, strict=True)
        return all(size >= 2 if exact is None else size == exact for exact, size in pairs)

    compiles = []
    for shape in shapes:
        compiles.append(not any(admits(guard, shape) for guard in guards))
        if compiles[-1]:
            dynamic |= {dim for dim, size in enumerate(shape) if size != shapes[0][dim]}
            guards.append([None if d in dynamic and n >= 2 else n for d, n in enumerate(shape)])
    return compiles


why_parameters_are_inputs = """
An optimiser changes the weights after every step. If their values were constants of the graph,
the graph would either be stale or need a guard on the values and a new compilation at each step.
As inputs they are read on every call, so one graph serves all of training, and can serve other
instances of the same class. The price is that the backend may assume nothing about their values:
it cannot precompute anything from them, such as a folded or repacked weight, unless the user
promises that they are frozen.
"""

why_parameters_are_inputs_rubric = [
    "Says that the weights change at each step of training.",
    "Says that constants would be stale, or need a guard on their values and a new compilation "
    "each step.",
    "Says that a backend may assume nothing about the values of inputs.",
    "Gives work that can then not be done in advance, such as `2 * self.weight`.",
]
