"""Lab 14: run independent work side by side."""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from course_utils.graphs import bytes_of, calls, is_call, is_view, tidy
from course_utils.serving.collectives import COLLECTIVES
from course_utils.serving.lanes import add_record, add_wait, lane_of, record_event, wait_event
from course_utils.serving.tasks import Machine, Slot, Task, bytes_sent, flops_of

Tasks = Mapping[Any, Task]
Needs = Mapping[Node, Sequence[Node]]


def predict_seconds(node: Node, machine: Machine) -> float:
    """How long a call takes, by the roofline model."""
    if is_view(node) or is_call(node, *COLLECTIVES):
        return 0.0
    moved = bytes_of(node) + sum(map(bytes_of, node.all_input_nodes))
    sent = bytes_sent(node, machine.ranks)
    busiest = max(flops_of(node) / machine.flops, moved / machine.memory, sent / machine.link)
    return machine.launch + busiest + (machine.latency if sent else 0)


def critical_ranks(tasks: Tasks) -> dict[Any, float]:
    """For each task, the least time from its start to the end of all that depends on it."""
    after = dict.fromkeys(tasks, 0.0)  # the highest rank among the tasks that need each one
    ranks = {}
    for name, task in reversed(list(tasks.items())):
        ranks[name] = task.seconds + after[name]
        for need in task.needs:
            after[need] = max(after[need], ranks[name])
    return ranks


def list_schedule(tasks: Tasks, lanes: Sequence[str]) -> list[Slot]:
    """Give each task a lane and a time. The slots come in the order in which they start."""
    missing = {task.kind for task in tasks.values()} - set(lanes)
    if missing:
        raise ValueError(f"No lane can run a task of the kind {missing.pop()!r}.")
    ranks = critical_ranks(tasks)
    waiting = dict(tasks)
    free_at = [0.0] * len(lanes)
    slots: dict[Any, Slot] = {}
    while waiting:
        options = []
        for name, task in waiting.items():
            if not all(need in slots for need in task.needs):
                continue
            need_ends = [slots[need].end for need in task.needs]
            for lane, kind in enumerate(lanes):
                if kind == task.kind:
                    start = max([free_at[lane], *need_ends])
                    options.append(Slot(name, lane, start, start + task.seconds))
        # The rank only breaks ties, so that no lane idles while it could work.
        best = min(options, key=lambda slot: (slot.start, -ranks[slot.task]))
        slots[best.task] = best
        free_at[best.lane] = best.end
        del waiting[best.task]
    return list(slots.values())


def choose_schedule(tasks: Tasks, slots: Sequence[Slot], handover: float) -> list[Slot]:
    """These slots, if they promise a real gain. Otherwise the tasks in order, on lane 0."""
    lane = {slot.task: slot.lane for slot in slots}
    handovers = 0
    for name, task in tasks.items():
        if any(lane[need] != lane[name] for need in task.needs):
            handovers += 1
    predicted = max((slot.end for slot in slots), default=0) + handovers * handover
    serial, now = [], 0.0
    for name, task in tasks.items():
        serial.append(Slot(name, 0, now, now + task.seconds))
        now += task.seconds
    return list(slots) if predicted < 0.95 * now else serial


def insert_events(gm: GraphModule, needs: Needs) -> int:
    """Make each call wait for what it needs from other lanes. Return the number of waits."""
    position = {node: index for index, node in enumerate(calls(gm))}
    seen: dict[tuple[int, int], int] = {}  # how far one lane knows that another has come
    recorded, waits = set(), 0
    for node in position:
        # Latest first, so that one wait covers all the needs on a lane.
        for need in sorted(needs[node], key=position.__getitem__, reverse=True):
            # A lane does its own calls in order.
            if lane_of(need) == lane_of(node):
                continue
            pair = lane_of(node), lane_of(need)
            # A wait for this call, or for a later one on its lane, has covered it already.
            if position[need] <= seen.get(pair, -1):
                continue
            if need not in recorded:
                add_record(need, need.name)
                recorded.add(need)
            add_wait(node, need.name)
            seen[pair] = position[need]
            waits += 1
    tidy(gm)
    return waits


def missing_waits(gm: GraphModule, needs: Needs) -> set[tuple[Node, Node]]:
    """The pairs `(need, call)` for which nothing makes sure that the need has ended first."""
    ended: dict[int, frozenset[Node]] = defaultdict(frozenset)  # as far as each lane can know
    # Frozen sets, or an event would also vouch for the calls that come after its record.
    told: dict[Any, frozenset[Node]] = {}
    missing = set()
    for node in calls(gm):
        lane = lane_of(node)
        if is_call(node, record_event):
            told[node.args[0]] = ended[lane]
        elif is_call(node, wait_event):
            ended[lane] |= told[node.args[0]]
        else:
            missing |= {(need, node) for need in needs[node] if need not in ended[lane]}
            ended[lane] |= {node}
    return missing


def run_lanes(gm: GraphModule, execute: Callable[[Node], object]) -> None:
    """Execute the calls of each lane on a thread of its own, and return when all have ended."""
    # Made before any thread starts, since a lane may reach a wait ahead of its record.
    events = {node.args[0]: threading.Event() for node in calls(gm) if is_call(node, record_event)}
    errors: list[BaseException] = []

    def run(lane: int) -> None:
        try:
            for node in calls(gm):
                if lane_of(node) != lane:
                    continue
                # After an error every event is set, so a wait no longer proves anything.
                if errors:
                    return
                if is_call(node, record_event):
                    events[node.args[0]].set()
                elif is_call(node, wait_event):
                    events[node.args[0]].wait()
                else:
                    execute(node)
        except BaseException as error:
            errors.append(error)  # first, so that a lane that wakes will find it
            for event in events.values():  # or the other lanes would wait for ever
                event.set()

    lanes = {lane_of(node) for node in calls(gm)}
    threads = [threading.Thread(target=run, args=[lane]) for lane in lanes]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


why_not_by_testing = """
A missing wait does harm only when the consumer happens to start before the producer has ended. In
a test the producer may win every time, because it is short, or because a lock or a single core
runs the lanes in turn, and then lose on a larger input or a busier machine. Equal results show only
that the orders which occurred were safe. missing_waits reasons about every order that the events
allow. It is only as good as the needs that it is given, though: if dependencies overlooks one, such
as a write to memory that another lane reads, the analysis reports nothing.
"""

why_not_by_testing_rubric = [
    "Says that a missing wait does harm only under some timings.",
    "Gives a reason why tests may never meet one, such as a short producer or a single core.",
    "Says that `missing_waits` covers every order that the events allow.",
    "Names a race that it misses, such as a dependency that is not among its needs.",
]
