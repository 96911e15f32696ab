"""Lab 04: the graphs of a training step, and what passes between them."""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from course_utils.graphs import Partition, calls, example_value, storage_id
from course_utils.torch_private import OpOverload, aot_autograd, make_boxed_func


class AotRecorder:
    """Two compilers for aot_autograd, which keep their graphs in `forwards` and `backwards`."""

    def __init__(self) -> None:
        """Start with no graphs."""
        self.forwards: list[GraphModule] = []
        self.backwards: list[GraphModule] = []

    def compile_forward(self, gm: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        """Record a forward graph, and return a boxed function that runs it."""
        self.forwards.append(gm)
        return make_boxed_func(gm.forward)

    def compile_backward(self, gm: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        """Record a backward graph, and return a boxed function that runs it."""
        self.backwards.append(gm)
        return make_boxed_func(gm.forward)


def graph_statistics(gm: GraphModule) -> dict[str, int | bool]:
    """The graph's "calls", how many are "in_place", and whether it is "all_aten"."""
    targets = [node.target for node in calls(gm)]
    ops = [target for target in targets if isinstance(target, OpOverload)]
    aten = sum(op.namespace == "aten" for op in ops)
    return {
        "calls": len(targets),
        "in_place": sum(op._schema.is_mutable for op in ops),
        "all_aten": aten + targets.count(operator.getitem) == len(targets),
    }


def step_statistics(model: nn.Module, x: Tensor) -> dict[str, Any]:
    """Describe one compiled training step, and compare it with an eager one."""
    recorder = AotRecorder()
    backend = aot_autograd(
        fw_compiler=recorder.compile_forward, bw_compiler=recorder.compile_backward
    )

    def step(compiled: bool) -> tuple[Tensor, list[Tensor]]:
        twin = copy.deepcopy(model)
        run = torch.compile(twin, backend=backend) if compiled else twin
        # Both steps start from the caller's random state, and so drop the same units.
        with torch.random.fork_rng(devices=[]):
            out = run(x.clone())
        learnable = [p for p in twin.parameters() if p.requires_grad]
        return out, list(torch.autograd.grad(out.sum(), learnable, materialize_grads=True))

    def close(a: Tensor, b: Tensor) -> bool:
        return torch.allclose(a, b, rtol=1e-3, atol=1e-3)

    torch.compiler.reset()
    (out, gradients), (eager_out, eager_gradients) = step(compiled=True), step(compiled=False)
    return {
        "forward": [graph_statistics(gm) for gm in recorder.forwards],
        "backward": [graph_statistics(gm) for gm in recorder.backwards],
        "outputs_match": close(out, eager_out),
        "gradients_match": all(map(close, gradients, eager_gradients)),
    }


def list_saved(parts: Sequence[Partition]) -> list[tuple[str, int, str]]:
    """A (name, bytes, "activation" or "parameter") for each storage saved for backward."""
    saved = []
    for part in parts:
        inputs = part.forward.graph.find_nodes(op="placeholder")
        state = {storage_id(example_value(inputs[position])) for position in part.state}
        outputs: Any = part.forward.graph.output_node().args[0]
        seen = set()
        for node in outputs[part.results :]:
            value = example_value(node)
            if isinstance(value, Tensor) and storage_id(value) not in seen:
                seen.add(storage_id(value))
                kind = "parameter" if storage_id(value) in state else "activation"
                saved.append((node.name, int(value.untyped_storage().nbytes()), kind))
    return saved


def predict_saved(chain: Sequence[str]) -> set[int]:
    """Which values of the chain are saved: 0 is its input, and i the result of its i-th op."""
    needs_input = {"sin", "cos", "log", "abs", "square"}
    needs_output = {"exp", "sigmoid", "tanh", "sqrt", "relu"}
    inputs = {i for i, op in enumerate(chain) if op in needs_input}
    return inputs | {i + 1 for i, op in enumerate(chain) if op in needs_output}


what_recomputing_costs = """
Min-cut drops results of element-wise operations and works them out again in the backward graph,
from values that it keeps anyway. It keeps the results of matrix products, which are dear to
repeat. Checkpointing keeps only the block's input and repeats the matrix products too, so it pays
most of a second forward pass for the least memory. Dropout's mask cannot simply be drawn again: a
new draw would drop other units, and the gradient would belong to a different function. The mask,
or the generator's state, has to be saved.
"""

what_recomputing_costs_rubric = [
    "Says that min-cut repeats element-wise operations, and keeps the results of products.",
    "Says that checkpointing repeats the matrix products too.",
    "Supports either with the chart or with the block's source.",
    "Says that dropout run again would draw another mask, and so give a wrong gradient.",
]
