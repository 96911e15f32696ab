"""Lab 14: small graphs with lanes, written as text."""

import re
from typing import Any

from torch import nn
from torch.fx import Graph, GraphModule, Node

from course_utils.serving.lanes import record_event, set_lane, wait_event

_LINE = re.compile(r"lane (\d+): (?:(record|wait) (\w+)|(\w+)\(([\w, ]*)\)(?: after (\w+))?)")


def work(*inputs: Any) -> None:
    """The target of a sketch's calls."""


def sketch(text: str) -> tuple[GraphModule, dict[Node, list[Node]]]:
    """A graph, and what each of its calls needs. Each line is one of these:

    lane 0: c(a, b)          a call named c, which reads two earlier ones
    lane 0: c(a) after b     c needs b too, though it does not read it
    lane 0: record ready
    lane 1: wait ready
    """
    graph, named, needs = Graph(), dict[str, Node](), {}
    for line in filter(None, map(str.strip, text.splitlines())):
        if not (match := _LINE.fullmatch(line)):
            raise ValueError(f"A sketch cannot have the line {line!r}.")
        lane, action, event, name, reads, after = match.groups()
        if action:
            node = graph.call_function(record_event if action == "record" else wait_event, (event,))
        else:
            wanted = re.findall(r"\w+", reads), [after] if after else []
            if unknown := [other for group in wanted for other in group if other not in named]:
                raise ValueError(f"{name} needs {unknown[0]}, which no earlier line defines.")
            inputs, others = ([named[other] for other in group] for group in wanted)
            node = named[name] = graph.call_function(work, tuple(inputs), name=name)
            needs[node] = inputs + others
        set_lane(node, int(lane))
    graph.output(tuple(needs))
    return GraphModule(nn.Module(), graph), needs
