"""Lab 17: the sick models, a faulty pass, and a way to read the compiler's logs in a notebook."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Interpreter, Node

from course_utils.graphs import aten, find_calls, is_call, tidy


def checked_layers(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """Run the layers, and name the first whose result is not finite."""
    for index, weight in enumerate(weights):
        x = x.tanh() @ weight
        if not x.isfinite().all():
            raise FloatingPointError(f"layer {index}")
    return x


class Warmup(nn.Module):
    """Fades its input in, over so many calls."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps, self.step = steps, 0

    def forward(self, x: Tensor) -> Tensor:
        self.step += 1
        return x * min(self.step / self.steps, 1)


class GatedBlock(nn.Module):
    """One block of a stack. It finds its own gate among those of all the blocks."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index, self.linear = index, nn.Linear(4, 4)

    def forward(self, x: Tensor, gates: Tensor) -> Tensor:
        return x + gates[self.index] * self.linear(x).tanh()


def simplify_roots(gm: GraphModule) -> int:
    """A faulty pass on graphs of ATen's operators."""
    roots = find_calls(gm, aten.sqrt.default)
    of_powers = [root for root in roots if is_call(root.args[0], aten.pow.Tensor_Scalar)]
    of_squares = [root for root in of_powers if root.all_input_nodes[0].args[1] == 2]
    for root in of_squares:
        root.replace_all_uses_with(root.all_input_nodes[0].all_input_nodes[0])
    tidy(gm)
    return len(of_squares)


def long_model(x: Tensor) -> Tensor:
    """Something too long to read as a graph."""
    for layer in range(24):
        y = x - x.mean(-1, keepdim=True)
        y = y / (y.pow(2).mean(-1, keepdim=True) + 0.1).sqrt()
        x = x + 0.3 * (y.pow(2).sqrt() if layer == 17 else y.roll(1, -1).tanh())
    return x


def record(gm: GraphModule, inputs: Sequence[Any]) -> dict[Node, Any]:
    """Run the graph, and return the value of every node."""
    interpreter = Interpreter(gm, garbage_collect_values=False)
    interpreter.run(*inputs)
    return interpreter.env


@contextmanager
def logged(**topics: bool) -> Iterator[list[str]]:
    """`torch._logging.set_logs` for one block. Dynamo's messages go to a list, and not the page."""
    messages: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return False

    torch._logging.set_logs(**topics)  # type: ignore[arg-type]
    handlers = list(logging.getLogger("torch._dynamo").handlers)
    for handler in handlers:
        handler.addFilter(keep)
    try:
        yield messages
    finally:
        for handler in handlers:
            handler.removeFilter(keep)
        torch._logging.set_logs()
