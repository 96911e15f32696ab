"""Work on several ranks (lab 13), and on several lanes (lab 14)."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import torch.distributed as dist
from torch.fx import GraphModule

from course_utils.graphs import Pass, calls, communicates, propagate
from course_utils.serving.lanes import Execution, assign_lanes
from course_utils.serving.tasks import COMPUTE, Machine, tasks_of
from solutions import multistream


def for_all_ranks(shard: Callable[[GraphModule, int], int]) -> Pass:
    """The process group may be made after the backend, so its size is read for each graph."""
    return wraps(shard)(lambda gm: shard(gm, _ranks()) if _ranks() > 1 else 0)


def schedule_lanes(gm: GraphModule, machine: Machine) -> int:
    """Spread the calls over lanes if that promises a gain. Return how many leave lane 0."""
    if not _has_a_choice(gm, machine):
        return 0
    propagate(gm)  # which values share memory decides what must wait for what
    machine = replace(machine, ranks=_ranks())
    tasks = tasks_of(gm, partial(multistream.predict_seconds, machine=machine))
    slots = multistream.list_schedule(tasks, machine.lanes)
    slots = multistream.choose_schedule(tasks, slots, machine.handover)
    assign_lanes(gm, slots)
    multistream.insert_events(gm, {node: task.needs for node, task in tasks.items()})
    return sum(slot.lane != 0 for slot in slots)


def is_serial(gm: GraphModule, machine: Machine) -> bool:
    return _ranks() == 1 and not _has_a_choice(gm, machine)


def _has_a_choice(gm: GraphModule, machine: Machine) -> bool:
    return machine.lanes.count(COMPUTE) > 1 or has_collectives(gm)


def has_collectives(gm: GraphModule) -> bool:
    return any(map(communicates, calls(gm)))


def run_on_lanes(gm: GraphModule, *inputs: Any) -> Any:
    execution = Execution(gm, inputs)
    multistream.run_lanes(gm, execution.execute)
    return execution.outputs()


def _ranks() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
