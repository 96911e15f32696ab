"""Visible cases of lab 14."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from math import isclose
from typing import Any

from torch.fx import GraphModule, Node

from course_utils.graphs import calls, find_calls, is_call, op_name
from course_utils.graphs.behaviour import observe
from course_utils.harness.expect import (
    expect,
    expect_close,
    expect_equal,
    expect_error,
    is_equal,
    require,
)
from course_utils.harness.inputs import normal
from course_utils.harness.labs import Judge, Lab, Numbers, Program
from course_utils.judges.lowered import decoder, lowered
from course_utils.judges.passes import run_pass
from course_utils.judges.schedules import expect_feasible, expect_no_idling, expect_no_race
from course_utils.labs.multistream import sketch
from course_utils.serving.collectives import all_gather, all_reduce
from course_utils.serving.decoder import shard
from course_utils.serving.kernels import add_rms_norm
from course_utils.serving.lanes import (
    Execution,
    add_record,
    add_wait,
    lane_of,
    record_event,
    set_lane,
    wait_event,
)
from course_utils.serving.tasks import COMPUTE, LINK, Machine, Slot, Task, dependencies, tasks_of

PATIENCE_SECONDS = 10  # after this, lanes that have almost nothing to do are taken to be stuck
TOY = Machine(flops=16, memory=8, link=1, launch=1, latency=100, ranks=4)
DECODER = decoder(flat=True, fused=True)

LAB = Lab("14_multistream", makers={"x": normal(2, 4), "w": normal(4, 4), **DECODER})
predict_seconds = LAB.exercise("predict_seconds", points=2)
critical_ranks = LAB.exercise("critical_ranks", points=2)
list_schedule = LAB.exercise("list_schedule", points=4)
choose_schedule = LAB.exercise("choose_schedule", points=2)
insert_events = LAB.exercise("insert_events", points=4)
missing_waits = LAB.exercise("missing_waits", points=3)
run_lanes = LAB.exercise("run_lanes", points=3)
LAB.question("why_not_by_testing", points=2)


def on_one_of_two_ranks(program: Program) -> GraphModule:
    model = shard(program.inputs["model"], rank=0, ranks=2)
    return lowered(replace(program, inputs={**program.inputs, "model": model}))[0]


# predict_seconds


def takes(machine: Machine = TOY, **seconds: float) -> Judge:
    """Every call of each of these ops takes that long."""

    def try_on(answer, program: Program) -> None:
        found = {node: answer(node, machine) for node in calls(program.prepared[0])}
        for node, value in found.items():
            require(isinstance(value, int | float), f"For {node.name} you returned {value!r}.")
            wanted = seconds.get(op_name(node), value)
            expect(isclose(value, wanted), f"Expected {node.name} to take {wanted}, got {value}.")

    return Judge(try_on, caption=str(machine), prepare=lowered)


@predict_seconds.case(takes(sin=1 + 64 / 8))
def a_pointwise_op(x):
    """It reads 32 bytes and writes 32, and has to be launched."""
    return x.sin()


@predict_seconds.case(takes(mm=1 + 8192 / 16, permute=0), weight=2, x=normal(16, 16))
def a_product_is_bound_by_its_arithmetic(x):
    """Take the larger of the times, not their sum. A view is free, and is not even launched."""
    return x @ x.t()


@predict_seconds.case(takes(mm=1 + 128 / 8, mul=1 + 64 / 8), weight=2)
def a_thin_product_is_bound_by_memory(x, w):
    """A node that is both operands is read once."""
    y = x @ w
    return y * y


@predict_seconds.case(takes(all_reduce=0, wait_tensor=1 + 100 + 48 / 1), weight=2)
def a_collective_is_paid_at_its_wait(x):
    """Four ranks send 48 bytes each. Only a call that sends something pays the latency."""
    return all_reduce(x)


@predict_seconds.case(
    takes(replace(TOY, link=96), all_gather_into_tensor=0, wait_tensor=1 + 100 + 256 / 8)
)
def a_gather_on_a_fast_link(x):
    """Memory sets the pace here, and the latency is still paid in full."""
    return all_gather(x, 4)


@predict_seconds.case(takes(add_rms_norm=1 + 144 / 8, getitem=0), w=normal(4))
def two_results(x, w):
    """`bytes_of` covers both, and `is_view` covers a `getitem`."""
    return add_rms_norm(x, x.sin(), w, 0.1)


# critical_ranks


def ranked(**ranks: float) -> Judge:
    def try_on(answer, program: Program) -> Numbers:
        tasks = program.function(*program.args)
        found = answer(dict(tasks))
        require(isinstance(found, dict), f"Expected a dictionary, got {found!r}.")
        require(set(found) == set(tasks), "Each task must have a rank.")
        for name, rank in ranks.items():
            expect(
                isclose(found[name], rank), f"Expected {name} to have {rank}, got {found[name]}."
            )
        return {"sum of the ranks": sum(found.values())}

    return Judge(try_on)


@critical_ranks.case(ranked(a=7, b=6, c=4), margin=1e-9)
def a_chain():
    """A task's rank includes its own time, and all that comes after it."""
    return {"a": Task(1), "b": Task(2, ["a"]), "c": Task(4, ["b"])}


@critical_ranks.case(ranked(a=7, slow=6, quick=3, end=1, alone=2), weight=2, margin=1e-9)
def two_branches_and_a_task_on_its_own():
    """The branches can run side by side, so only the longer counts."""
    return {
        "a": Task(1),
        "quick": Task(2, ["a"]),
        "slow": Task(5, ["a"], LINK),
        "end": Task(1, ["slow", "quick"]),
        "alone": Task(2),
    }


@critical_ranks.case(ranked(t0=3000))
def three_thousand_steps():
    """Recursion goes too deep. In which order is every task met after all that depend on it?"""
    return {f"t{i}": Task(1, [f"t{i - 1}"] if i else []) for i in range(3000)}


# list_schedule


def ends_at(time: float | None, lanes=(COMPUTE, LINK), tasks=None) -> Judge:
    def try_on(answer, program: Program) -> Numbers:
        slots = answer(dict(program.prepared), lanes)
        expect_feasible(slots, program.prepared, lanes)
        expect_no_idling(slots, program.prepared, lanes)
        end = max(slot.end for slot in slots)
        expect(time is None or isclose(end, time), f"Expected it to end at {time}, got {end}.")
        return {} if tasks else {"end": end}

    prepare = tasks or (lambda program: program.function(*program.args))
    return Judge(try_on, caption=f"The lanes are {lanes}.", prepare=prepare)


def decoder_tasks(program: Program) -> dict[Node, Task]:
    times = {"wait_tensor": 9.0, "mm": 2.0}
    return tasks_of(on_one_of_two_ranks(program), lambda node: times.get(op_name(node), 0.5))


@list_schedule.case(ends_at(6), margin=1e-9)
def a_transfer_beside_other_work():
    """The compute lane has something to do while the link is busy."""
    return {
        "a": Task(1),
        "send": Task(4, ["a"], LINK),
        "b": Task(1, ["send"]),
        "other": Task(3),
    }


@list_schedule.case(ends_at(7), weight=3)
def the_urgent_task_is_listed_last():
    """Both can start at 0. The one with the higher rank is neither the first nor the longer."""
    return {"other": Task(5), "a": Task(1), "send": Task(6, ["a"], LINK)}


@list_schedule.case(ends_at(9), weight=2)
def a_low_rank_fills_a_gap():
    """The earliest start decides first. Rank only breaks a tie."""
    return {"send": Task(4, [], LINK), "big": Task(5, ["send"]), "small": Task(3)}


@list_schedule.case(ends_at(5, lanes=(LINK, COMPUTE, COMPUTE)), weight=2, margin=1e-9)
def two_compute_lanes_and_a_task_of_no_length():
    """A lane's number is its place in the list. The view must still be listed before its user."""
    return {
        "a": Task(2),
        "b": Task(3),
        "view": Task(0, ["b"]),
        "c": Task(2, ["view"]),
        "d": Task(3, ["a"]),
    }


@list_schedule.case(ends_at(None, tasks=decoder_tasks))
def the_decoder_on_one_of_two_ranks(model, tokens, positions):
    """Here the tasks are nodes, which can be keys like any other."""
    return model(tokens, positions)


@list_schedule.case()
def no_lane_of_the_right_kind(list_schedule):
    """Say so, rather than loop for ever or leave the task out."""
    expect_error(ValueError, list_schedule, {"a": Task(1), "b": Task(1, [], LINK)}, [COMPUTE])


# choose_schedule


def chooses(overlapped: bool, handover: float) -> Judge:
    def try_on(answer, program: Program) -> None:
        tasks, slots = program.function(*program.args)
        found = answer(dict(tasks), list(slots), handover)
        if overlapped:
            expect(is_equal(found, slots), f"Expected the slots that were given, got {found!r}.")
            return
        expect(list(found) != slots, "Expected the serial order, got the slots that were given.")
        expect_feasible(found, {k: replace(t, kind=COMPUTE) for k, t in tasks.items()}, [COMPUTE])
        expect_equal([slot.task for slot in found], list(tasks), "the order")
        total = sum(task.seconds for task in tasks.values())
        expect(isclose(found[-1].end, total), f"Expected it to end at {total}: it has a gap.")

    return Judge(try_on, caption=f"A handover takes {handover}.").gated("serial", not overlapped)


def hidden_transfer(other: float):
    """It takes 10 on two lanes, and `10 + other` on one. Two tasks need the other lane."""
    tasks = {"other": Task(other), "a": Task(1), "send": Task(8, ["a"], LINK)}
    tasks["b"] = Task(1, ["send", "other"])
    slots = [Slot("a", 0, 0, 1), Slot("send", 1, 1, 9), Slot("other", 0, 1, 1 + other)]
    return tasks, [*slots, Slot("b", 0, 9, 10)]


@choose_schedule.case(chooses(False, handover=0))
def a_gain_of_two_percent():
    """On lane 0 the tasks run in the order of the dictionary, each straight after the last."""
    return hidden_transfer(other=0.2)


@choose_schedule.case(chooses(True, handover=0.5), weight=2)
def a_gain_that_pays_for_its_handovers():
    """11 is less than 95% of 12. Count only tasks that need something from another lane."""
    return hidden_transfer(other=2)


@choose_schedule.case(chooses(False, handover=0.8))
def a_gain_that_the_handovers_eat_up():
    """11.6 is not less than 95% of 12."""
    return hidden_transfer(other=2)


@choose_schedule.case(chooses(True, handover=1))
def two_needs_are_one_handover():
    """Count tasks, not pairs. The task that ends last need not be listed last."""
    tasks = {"a": Task(1), "b": Task(1), "send": Task(9, ["a", "b"], LINK), "c": Task(2)}
    return tasks, [
        Slot("a", 0, 0, 1),
        Slot("b", 0, 1, 2),
        Slot("send", 1, 2, 11),
        Slot("c", 0, 2, 4),
    ]


@choose_schedule.case(chooses(False, handover=2))
def a_handover_between_two_compute_lanes():
    """Compare the lanes of the slots, and not the kinds of the tasks."""
    tasks = {"a": Task(2), "b": Task(2), "c": Task(1, ["a", "b"])}
    return tasks, [Slot("a", 0, 0, 2), Slot("b", 1, 0, 2), Slot("c", 0, 2, 3)]


@choose_schedule.case(chooses(False, handover=0))
def the_longest_task_is_not_the_last():
    """The schedule ends when all its lanes have."""
    tasks = {"c": Task(0.1), "send": Task(9, [], LINK)}
    return tasks, [Slot("send", 1, 0, 9), Slot("c", 0, 0, 0.1)]


# insert_events


def sketched(program: Program):
    return sketch(program.function(*program.args))


def products_on_lane_one(program: Program):
    gm, _ = lowered(program)
    for node in calls(gm):
        set_lane(node, int(op_name(node) == "mm"))
    return gm, dependencies(gm)


def waits(most: int, graph=sketched) -> Judge:
    def try_on(answer, program: Program) -> None:
        gm, needs = program.prepared
        before = [(node, lane_of(node)) for node in calls(gm)]
        count = run_pass(lambda gm: answer(gm, needs), gm)
        gm.graph.eliminate_dead_code()
        now = [(node, lane_of(node)) for node in calls(gm) if node in needs]
        require(now == before, "The calls have changed their order or their lanes.")
        expect_no_race(gm, needs)
        found = find_calls(gm, wait_event)
        expect_equal(count, len(found), "the number that the pass returns")
        expect(count <= most, f"There are {count} waits, and the contract allows {most}.")
        records = {node.args[0]: node for node in find_calls(gm, record_event)}
        for wait in found:
            first, second = _beside(records[wait.args[0]], "prev"), _beside(wait, "next")
            expect(first in needs.get(second, ()), f"{second} waits for {first}, and need not.")

    return Judge(try_on, prepare=graph)


def _beside(event: Node, direction: str) -> Node | None:
    """The nearest call on the event's lane that is no event."""
    node = getattr(event, direction)
    while node.op != "root":
        is_work = node.op == "call_function" and not is_call(node, record_event, wait_event)
        if is_work and lane_of(node) == lane_of(event):
            return node
        node = getattr(node, direction)
    return None


@insert_events.case(waits(2))
def there_and_back():
    """Record straight after the call that is needed, and wait straight before its user."""
    return """
        lane 0: a()
        lane 1: b(a)
        lane 0: other()
        lane 0: c(a, b)
    """


@insert_events.case(waits(1), weight=2)
def a_need_that_is_no_input():
    """Go by `needs`. It also has the order of writes and of random draws."""
    return """
        lane 0: read()
        lane 1: write() after read
    """


@insert_events.case(waits(1), weight=2)
def an_earlier_wait_covers_it():
    """A lane runs in order. Once b has ended, so has a."""
    return """
        lane 0: a()
        lane 0: b()
        lane 1: c(b)
        lane 1: d(a, b)
    """


@insert_events.case(waits(1), weight=2)
def two_needs_on_one_lane():
    """Wait for the later one, in whichever order they are listed."""
    return """
        lane 0: a()
        lane 0: b()
        lane 0: c()
        lane 1: d(a, c, b)
    """


@insert_events.case(waits(3), weight=2)
def three_lanes():
    """Keep a note for each pair of lanes. Two lanes wait for a, which is recorded once."""
    return """
        lane 0: a()
        lane 1: b()
        lane 1: c(a)
        lane 2: d(a, b)
    """


@insert_events.case(waits(27, products_on_lane_one))
def the_decoder_with_its_products_on_a_lane(model, tokens, positions):
    """Inputs and constants are on no lane, and are in nobody's `needs`."""
    return model(tokens, positions)


# missing_waits


def reports(*pairs: str) -> Judge:
    def try_on(answer, program: Program) -> None:
        found = answer(*program.prepared)
        require(isinstance(found, set | frozenset), f"Expected a set, got {found!r}.")
        named = sorted(f"{first} {second}" for first, second in found)
        expect_equal(named, sorted(pairs), "the pairs")

    return Judge(try_on, prepare=sketched).gated("race", opens=bool(pairs))


@missing_waits.case(reports("a b", "b c"))
def no_events_at_all():
    """A need on the call's own lane is always met."""
    return """
        lane 0: a()
        lane 1: b(a)
        lane 0: c(a) after b
    """


@missing_waits.case(reports())
def one_wait_covers_all_that_came_before():
    """It covers every earlier call of the one lane, for every later call of the other."""
    return """
        lane 0: a()
        lane 0: b()
        lane 0: record ready
        lane 1: wait ready
        lane 1: c(b)
        lane 1: d(a)
    """


@missing_waits.case(reports("b c"))
def the_record_comes_too_early():
    """An event tells what had ended when it was recorded. Did you store a copy?"""
    return """
        lane 0: a()
        lane 0: record ready
        lane 0: b()
        lane 1: wait ready
        lane 1: c(a, b)
    """


@missing_waits.case(reports("a b", "a d"))
def the_wait_comes_too_late_or_on_another_lane():
    """A wait holds only its own lane, and only from there on."""
    return """
        lane 0: a()
        lane 0: record ready
        lane 1: b(a)
        lane 1: wait ready
        lane 1: c(a)
        lane 2: d(a)
    """


@missing_waits.case(reports(), weight=2)
def news_is_passed_on_by_a_third_lane():
    """A record carries all that its lane has learnt from its own waits."""
    return """
        lane 0: a()
        lane 0: record first
        lane 1: wait first
        lane 1: record second
        lane 2: own()
        lane 2: wait second
        lane 2: b(a, own)
    """


@missing_waits.case(reports(), weight=2)
def two_waits_in_a_row_and_one_event_for_two_lanes():
    """A lane forgets nothing when it waits again, and an event is not used up."""
    return """
        lane 0: a()
        lane 0: record first
        lane 1: b()
        lane 1: record second
        lane 2: wait first
        lane 2: wait second
        lane 2: c(a, b)
        lane 1: wait first
        lane 1: d(a)
    """


# run_lanes


def patiently(function: Callable[..., Any], *args: Any) -> None:
    """Call the function, and give up on it if it hangs."""
    errors: list[BaseException] = []

    def call() -> None:
        try:
            function(*args)
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(PATIENCE_SECONDS)
    expect(not thread.is_alive(), "It does not return. A lane waits for an event that never comes.")
    if errors:
        raise errors[0]


def _runs(answer, program: Program) -> None:
    gm, needs = program.prepared
    meeting = threading.Barrier(sum(node.name.startswith("meet") for node in needs) or 1)
    ended: list[Node] = []
    faults: list[str] = []

    def execute(node: Node) -> None:
        late = [need for need in needs.get(node, ()) if need not in ended]
        faults.extend(f"{node} was started before {need} had ended." for need in late)
        time.sleep(0.1 * node.name.startswith("slow"))
        if node.name.startswith("meet"):
            try:
                meeting.wait(PATIENCE_SECONDS / 2)
            except threading.BrokenBarrierError:
                faults.append("The lanes do not run at the same time.")
        if node.name.endswith("fail"):
            raise ZeroDivisionError
        ended.append(node)

    if any(node.name.endswith("fail") for node in needs):
        expect_error(ZeroDivisionError, patiently, answer, gm, execute)
    else:
        patiently(answer, gm, execute)
        for lane in set(map(lane_of, needs)):
            ran = [node for node in ended if node in needs and lane_of(node) == lane]
            expect_equal(ran, [n for n in needs if lane_of(n) == lane], f"what ran on lane {lane}")
    expect(not faults, faults[0] if faults else "")


RUNS = Judge(
    _runs,
    caption="Slow calls take a while. Calls named meet wait for each other. Fail raises an error.",
    prepare=sketched,
)


def _gives_the_same(answer, program: Program) -> None:
    gm, inputs = program.prepared

    def on_lanes(*given):
        execution = Execution(gm, given)
        patiently(answer, gm, execution.execute)
        return execution.outputs()

    expect_close(
        observe(on_lanes, inputs).outputs, observe(gm.forward, inputs).outputs, "The result"
    )


def _with_an_event_for_each_edge(program: Program):
    gm, needs = products_on_lane_one(program)
    for index, (node, need) in enumerate((n, m) for n in needs for m in needs[n]):
        if lane_of(node) != lane_of(need):
            add_record(need, f"edge {index}")
            add_wait(node, f"edge {index}")
    gm.recompile()
    return gm, lowered(program)[1]


@run_lanes.case(RUNS)
def both_lanes_run_to_their_ends():
    """Return only when every thread has ended."""
    return """
        lane 0: a()
        lane 1: slow()
        lane 0: b(a)
        lane 1: c(slow)
    """


@run_lanes.case(RUNS)
def the_first_lane_ends_last():
    """Join every thread."""
    return """
        lane 0: slow()
        lane 1: a()
    """


@run_lanes.case(RUNS, weight=3)
def the_lanes_run_at_the_same_time():
    """Start all the threads before you join any. The lanes need not be numbered without gaps."""
    return """
        lane 0: meet_a()
        lane 1: meet_b()
        lane 3: meet_c()
    """


@run_lanes.case(RUNS, weight=2)
def two_lanes_wait_for_a_slow_call():
    """A wait may begin before its record or after it, and several may share one event."""
    return """
        lane 1: slow()
        lane 1: record ready
        lane 0: wait ready
        lane 0: a(slow)
        lane 2: wait ready
        lane 2: b(slow)
    """


@run_lanes.case(RUNS, weight=3)
def a_call_raises_an_error():
    """Raise that same error in the caller. The waiting lane must be woken, and must not go on."""
    return """
        lane 1: slow_fail()
        lane 1: record ready
        lane 0: wait ready
        lane 0: a(slow_fail)
    """


@run_lanes.case(Judge(_gives_the_same, prepare=_with_an_event_for_each_edge))
def the_decoder_on_two_threads(model, tokens, positions):
    """Its products are on lane 1. Only calls are executed: inputs and the output are not."""
    return model(tokens, positions)
