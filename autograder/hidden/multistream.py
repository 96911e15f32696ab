"""Hidden cases of lab 14."""

import random
import zlib

from course_utils.checks import multistream as visible
from course_utils.checks.multistream import (
    chooses,
    ends_at,
    hidden_transfer,
    ranked,
    reports,
    sketched,
    takes,
    waits,
)
from course_utils.harness.expect import require
from course_utils.harness.inputs import normal
from course_utils.harness.labs import Judge, Numbers, Program
from course_utils.serving.collectives import WORLD, all_gather, matmul_all_reduce
from course_utils.serving.tasks import COMPUTE, LINK, Machine, Task, transfer

LAB = visible.LAB.copy()
predict_seconds = LAB.exercises["predict_seconds"]
critical_ranks = LAB.exercises["critical_ranks"]
list_schedule = LAB.exercises["list_schedule"]
choose_schedule = LAB.exercises["choose_schedule"]
insert_events = LAB.exercises["insert_events"]
missing_waits = LAB.exercises["missing_waits"]
run_lanes = LAB.exercises["run_lanes"]


FAST_LINK = Machine(flops=2, memory=4, link=64, launch=3, latency=7, ranks=2)


def random_tasks(count: int) -> dict[int, Task]:
    def task(index: int) -> Task:
        needs = random.sample(range(index), min(index, random.randint(0, 2)))
        return Task(random.uniform(1, 9), needs, random.choice((COMPUTE, COMPUTE, LINK)))

    return {index: task(index) for index in range(count)}


def random_lines(count: int, events: bool) -> str:
    lines = []
    for index in range(count):
        reads = random.sample(range(index), min(index, 2))
        lane = random.randrange(3)
        if events and index and random.random() < 0.4:
            lines.append(f"lane {lane}: wait e{random.randrange(max(index - 4, 0), index)}")
        lines.append(f"lane {lane}: t{index}({', '.join(f't{other}' for other in reads)})")
        lines += [f"lane {random.randrange(3)}: record e{index}"] * events
    return "\n".join(lines)


@predict_seconds.like(
    visible.a_collective_is_paid_at_its_wait,
    takes(FAST_LINK, transfer=26, matmul_all_reduce=42, all_gather_into_tensor=0, wait_tensor=42),
)
def a_link_that_is_faster_than_memory(x, w):
    return transfer(x), matmul_all_reduce(x, w, WORLD), all_gather(x, 2)


@predict_seconds.like(
    visible.two_results, takes(FAST_LINK, addmm=39, sum=12, reshape=0, select=0), w=normal(4, 4)
)
def a_bias_and_a_sum(x, w):
    return w[0].addmm(x, w), x.view(-1).sum()


@critical_ranks.like(visible.two_branches_and_a_task_on_its_own, ranked())
def forty_tasks_at_random():
    return random_tasks(40)


@list_schedule.like(visible.a_transfer_beside_other_work, ends_at(None))
def thirty_tasks_on_two_lanes():
    return random_tasks(30)


@list_schedule.like(
    visible.two_compute_lanes_and_a_task_of_no_length, ends_at(None, (COMPUTE, LINK, COMPUTE, LINK))
)
def fifty_tasks_on_four_lanes():
    return random_tasks(50)


@list_schedule.like(visible.the_urgent_task_is_listed_last, ends_at(11))
def the_urgent_task_is_the_longer_and_in_the_middle():
    return {"a": Task(1), "b": Task(3), "c": Task(2), "send": Task(8, ["b"], LINK)}


@choose_schedule.like(visible.a_gain_that_the_handovers_eat_up, chooses(False, handover=1.7))
def just_short_of_a_gain():
    return hidden_transfer(other=4)


@choose_schedule.like(visible.a_gain_that_pays_for_its_handovers, chooses(True, handover=1.6))
def just_enough_of_a_gain():
    return hidden_transfer(other=4)


@insert_events.like(visible.three_lanes, waits(40))
def twenty_calls_at_random():
    return random_lines(20, events=False)


@insert_events.like(visible.an_earlier_wait_covers_it, waits(3))
def needs_that_move_back_and_on():
    return """
        lane 1: a()
        lane 1: b()
        lane 1: c()
        lane 1: d()
        lane 0: e(c)
        lane 0: f(a)
        lane 0: g(b) after c
        lane 0: h(d)
        lane 1: i(e, h) after f
    """


def _summed_up(answer, program: Program) -> Numbers:
    found = answer(*program.prepared)
    require(isinstance(found, set | frozenset), f"Expected a set, got {found!r}.")
    return {"pairs": sum(zlib.crc32(f"{a} {b}".encode()) for a, b in found)}


@missing_waits.like(
    visible.news_is_passed_on_by_a_third_lane,
    Judge(_summed_up, pays_after="race", prepare=sketched),
)
def forty_calls_with_events_at_random():
    return random_lines(40, events=True)


@missing_waits.like(visible.the_record_comes_too_early, reports("a b"))
def news_is_passed_on_before_it_arrives():
    return """
        lane 0: a()
        lane 0: record first
        lane 1: record second
        lane 1: wait first
        lane 2: wait second
        lane 2: b(a)
    """


@run_lanes.like(visible.two_lanes_wait_for_a_slow_call)
def there_and_back_with_a_meeting():
    return """
        lane 0: slow_a()
        lane 0: record out
        lane 0: meet_here()
        lane 2: wait out
        lane 2: meet_there(slow_a)
        lane 2: slow_b()
        lane 2: record back
        lane 0: wait back
        lane 0: end(slow_b)
    """


@run_lanes.like(visible.a_call_raises_an_error)
def an_error_holds_up_two_lanes_in_turn():
    return """
        lane 0: slow_fail()
        lane 0: record first
        lane 1: wait first
        lane 1: a(slow_fail)
        lane 1: record second
        lane 2: wait second
        lane 2: b(a)
    """


# Which sentence of the lesson each case tests

predict_seconds.rule("The latency counts only if", visible.a_collective_is_paid_at_its_wait)
predict_seconds.rule("The bytes moved are those", visible.two_results)

critical_ranks.rule(r"\mathrm{seconds}(t) + \max", visible.two_branches_and_a_task_on_its_own)

list_schedule.rule("on each lane of its kind", visible.two_compute_lanes_and_a_task_of_no_length)
list_schedule.rule("the task with the highest rank", visible.the_urgent_task_is_listed_last)
list_schedule.rule("never let a lane idle", visible.a_transfer_beside_other_work)

choose_schedule.rule("plus `handover` for each task", visible.a_gain_that_pays_for_its_handovers)
choose_schedule.rule("less than 95% of the sum", visible.a_gain_that_the_handovers_eat_up)

insert_events.rule("a need is on another lane", visible.three_lanes)
insert_events.rule("Leave out the wait", visible.an_earlier_wait_covers_it)

missing_waits.rule("through any number of lanes", visible.news_is_passed_on_by_a_third_lane)
missing_waits.rule("does not happen before the call", visible.the_record_comes_too_early)

run_lanes.rule("records and waits for the events", visible.two_lanes_wait_for_a_slow_call)
run_lanes.rule("No lane may then wait", visible.a_call_raises_an_error)
