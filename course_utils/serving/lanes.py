"""Lanes in a graph: the mark that each call carries, and the events that keep lanes in step."""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import has_side_effect, map_arg

from course_utils.compiler.ops import custom_op
from course_utils.graphs import attribute_of, calls, tidy
from course_utils.serving.tasks import Slot


@has_side_effect
@custom_op()
def record_event(event: str) -> None:
    """Say that the lane has come this far. A graph that runs in order has nothing to do here."""


@has_side_effect
@custom_op()
def wait_event(event: str) -> None:
    """Hold the lane until the event has been recorded."""


def lane_of(node: Node) -> int:
    """The lane that runs a call."""
    return node.meta.get("custom", {}).get("lane", 0)


def is_on_one_lane(gm: GraphModule) -> bool:
    return not any(map(lane_of, calls(gm)))


def set_lane(node: Node, lane: int) -> None:
    # When torch replaces a node, it hands this part of the metadata on to the new ones.
    node.meta["custom"] = {**node.meta.get("custom", {}), "lane": lane}


def assign_lanes(gm: GraphModule, slots: Sequence[Slot]) -> None:
    """Put the calls in the order of their slots, and mark each with its lane."""
    output = gm.graph.output_node()
    for slot in slots:
        assert isinstance(slot.task, Node)
        set_lane(slot.task, slot.lane)
        output.prepend(slot.task)
    tidy(gm)


def add_record(after: Node, event: str) -> None:
    """Record the event just after a call, on that call's lane."""
    with after.graph.inserting_after(after):
        set_lane(after.graph.call_function(record_event, (event,)), lane_of(after))


def add_wait(before: Node, event: str) -> None:
    """Wait for the event just before a call, on that call's lane."""
    with before.graph.inserting_before(before):
        set_lane(before.graph.call_function(wait_event, (event,)), lane_of(before))


class Execution:
    """One run of a graph, call by call. Any thread may `execute` a call whose inputs are there."""

    def __init__(self, gm: GraphModule, inputs: Sequence[Any]) -> None:
        self.slots: list[Slot] = []  # as measured, in seconds
        self._gm, self._lock, self._began = gm, threading.Lock(), time.perf_counter()
        self._values = dict(zip(gm.graph.find_nodes(op="placeholder"), inputs, strict=True))
        self._reads: Counter[Node] = Counter()
        self._in_inference_mode = torch.is_inference_mode_enabled()

    def execute(self, node: Node) -> None:
        args, kwargs = map_arg((node.args, node.kwargs), self._value)
        start = time.perf_counter() - self._began
        # Each thread has modes of its own.
        with torch.inference_mode(self._in_inference_mode), torch.no_grad():
            self._values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        with self._lock:
            self.slots.append(Slot(node, lane_of(node), start, time.perf_counter() - self._began))
            self._reads.update(node.all_input_nodes)
            for source in node.all_input_nodes:
                if self._reads[source] == len(source.users):
                    self._values.pop(source, None)

    def outputs(self) -> Any:
        return map_arg(self._gm.graph.output_node().args[0], self._value)

    def _value(self, node: Node) -> Any:
        if node.op == "get_attr":
            return attribute_of(node)
        if node not in self._values:
            raise RuntimeError(f"The value of {node.name} is needed, and has not been computed.")
        return self._values[node]
