"""For questions about a function whose lines are the calls of a graph."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from course_utils.harness.questions import run

AS_A_LIST = "Give the names in alphabetical order."


def assignments(values: Mapping[str, str]) -> list[str]:
    return [f"{name} = {value}" for name, value in values.items()]


def function_of(parameters: str, lines: Iterable[str]) -> str:
    """The text of a function named f."""
    return "\n    ".join([f"def f({parameters}):", *lines])


def graph_of(program: str, *inputs: Any) -> GraphModule:
    """The ATen ops that the program's f calls. Nothing is decomposed, so a line can be a node."""
    return make_fx(run(program)["f"], tracing_mode="fake")(*inputs)


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))
