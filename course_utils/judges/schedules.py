"""Tell whether a schedule, or a graph with events, is sound."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import isclose
from typing import Any

from torch.fx import GraphModule, Node

from course_utils.graphs import calls, is_call
from course_utils.harness.expect import expect, require
from course_utils.serving.lanes import lane_of, record_event, wait_event
from course_utils.serving.tasks import Slot, Task

_SLACK = 1e-12


def expect_feasible(slots: Any, tasks: Mapping[Any, Task], lanes: Sequence[str]) -> None:
    """Each task has one slot, of its length, on a free lane of its kind, after its needs."""
    is_list = isinstance(slots, list) and all(isinstance(slot, Slot) for slot in slots)
    require(is_list, f"Expected a list of Slot records, got {slots!r}.")
    is_complete = len(slots) == len(tasks) and {slot.task for slot in slots} == set(tasks)
    require(is_complete, "Each task must have exactly one slot.")
    ended: dict[Any, float] = {}
    free_at = [0.0] * len(lanes)
    for slot in slots:
        name, task = slot.task, tasks[slot.task]
        fits = slot.lane in range(len(lanes)) and lanes[slot.lane] == task.kind
        expect(fits, f"{name} is on lane {slot.lane}, which cannot run it.")
        lasts = isclose(slot.end, slot.start + task.seconds)
        expect(lasts, f"{name} takes {task.seconds}, and its slot is {slot.start} to {slot.end}.")
        for need in task.needs:
            expect(need in ended, f"{name} is listed before {need}, which it needs.")
            expect(ended[need] <= slot.start + _SLACK, f"{name} starts before {need} has ended.")
        expect(free_at[slot.lane] <= slot.start + _SLACK, f"{name} starts on a lane that is busy.")
        ended[name] = free_at[slot.lane] = slot.end
    in_order = all(a.start <= b.start + _SLACK for a, b in pairwise(slots))
    expect(in_order, "A slot was made after one that starts later: choose the earliest start.")


def expect_no_idling(slots: list[Slot], tasks: Mapping[Any, Task], lanes: Sequence[str]) -> None:
    """No lane is idle while a task that it could run is ready."""
    ended = {slot.task: slot.end for slot in slots}
    for lane, kind in enumerate(lanes):
        own = [slot for slot in slots if slot.lane == lane]
        frees, starts = [0.0, *(s.end for s in own)], [*(s.start for s in own), float("inf")]
        gaps = [(free, busy) for free, busy in zip(frees, starts, strict=True) if free < busy]
        for slot in (slot for slot in slots if tasks[slot.task].kind == kind):
            ready = max((ended[need] for need in tasks[slot.task].needs), default=0)
            idles = any(max(free, ready) + _SLACK < min(busy, slot.start) for free, busy in gaps)
            expect(not idles, f"{slot.task} is kept waiting while lane {lane} is idle.")


def expect_no_race(gm: GraphModule, needs: Mapping[Node, Sequence[Node]]) -> None:
    """Let each lane in turn run ahead, while the others move only when it waits for them."""
    for fastest in set(map(lane_of, calls(gm))):
        _Rehearsal(gm, needs).run(fastest, until=None)


class _Rehearsal:
    def __init__(self, gm: GraphModule, needs: Mapping[Node, Sequence[Node]]) -> None:
        self.needs, self.done = needs, set[Node]()
        self.queues: dict[int, deque[Node]] = defaultdict(deque)
        self.records: dict[Any, Node] = {}
        for node in calls(gm):
            self.queues[lane_of(node)].append(node)
            if is_call(node, record_event):
                expect(node.args[0] not in self.records, f"{node.args[0]!r} is recorded twice.")
                self.records[node.args[0]] = node
            elif is_call(node, wait_event):
                event = node.args[0]
                expect(event in self.records, f"No record of {event!r} comes before its wait.")

    def run(self, lane: int, until: Node | None) -> None:
        while self.queues[lane] and until not in self.done:
            node = self.queues[lane].popleft()
            if is_call(node, wait_event):
                record = self.records[node.args[0]]
                self.run(lane_of(record), until=record)
            for need in self.needs.get(node, ()):
                expect(need in self.done, f"{node.name} may start before {need.name} has ended.")
            self.done.add(node)
