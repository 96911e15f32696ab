# %% [markdown] track="Serving" hours=3 after="13" builds="A cost model, a list scheduler, events, a proof that they suffice, and lanes on real threads"
# # Lab 14: Two things at once
#
# This lab uses lab 10's lowered graphs and lab 13's collectives, and none of your answers. Allow
# about 3 hours: two for the exercises, and one to read and run the rest. A place to stop is marked
# near the middle.

# %%
import copy
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from course_utils import check, needs, solution
from course_utils.graphs import (
    bytes_of, calls, compare, find_calls, is_call, is_view, largest_difference, tidy,
)
from course_utils.labs.multistream import sketch
from course_utils.ranks import can_run_ranks, run_on_ranks
from course_utils.requirements import Requirement, shortfall
from course_utils.serving.collectives import COLLECTIVES
from course_utils.serving.decoder import Decoder, Design, shard
from course_utils.serving.kernels import kernel_of
from course_utils.serving.lanes import (
    Execution, add_record, add_wait, assign_lanes, lane_of, record_event, wait_event,
)
from course_utils.serving.lowering import lower
from course_utils.serving.tasks import (
    COMPUTE, LINK, SLOW_LINK, Machine, Slot, Task, bytes_sent, dependencies, flops_of, tasks_of,
    transfer,
)
from course_utils.timing import best_times
from course_utils.views import chart, show_code, show_source, show_table, show_timeline

Tasks = Mapping[Any, Task]
Needs = Mapping[Node, Sequence[Node]]
torch.set_num_threads(1)  # one core for each lane
_ = torch.manual_seed(0)

# %% [markdown]
# Here are three requests that have nothing to do with each other. Each needs a product, a trip over
# a link (an *interconnect*), and another product. `transfer` stands in for a collective: it sleeps
# for as long as its bytes would take at `SLOW_LINK` bytes a second.
#
# Lab 10's `lower` gives the requests' graph of ATen ops. An `Execution` is a small
# `torch.fx.Interpreter`: it runs the calls that we hand it, keeps their values, and notes when each
# ran.


# %%
def three_requests(a, b, c, w):
    return [transfer(x @ w) @ w for x in (a, b, c)]


original, inputs = lower(three_requests, *(torch.randn(448, 448) / 20 for _ in range(4)))
original(*inputs)  # the first call of an op is slow
in_order = Execution(original, inputs)
for node in calls(original):
    in_order.execute(node)
by_kind = [replace(slot, lane=int(is_call(slot.task, transfer))) for slot in in_order.slots]
show_timeline("The graph, run in order", [COMPUTE, LINK], measured=by_kind)

# %% [markdown]
# At every moment either the processor or the link is idle. The processor could have begun the
# second request while the first was on the link, but a graph is a list, and the list said
# otherwise.
#
# A GPU takes work from several queues at once, which it calls **streams**. Ours run on threads, and
# the code calls them **lanes**: wherever you read lane, PyTorch says stream. A lane does its calls
# in order, and different lanes run side by side. You will write the compiler's part: predict what
# each call costs, give it a lane, and make the lanes wait for each other where they must. Then you
# will prove that they do.
#
# ## What a call costs
#
# A call has to do its arithmetic, move its bytes through memory, and perhaps send some. Hardware
# does these at the same time, so the slowest of them sets the pace. This is the **roofline** model:
#
# $$t = \text{launch} + \text{latency} + \max\left(\frac{\text{flops}}{\text{flops per second}},\;
#   \frac{\text{bytes moved}}{\text{memory bandwidth}},\; \frac{\text{bytes sent}}{\text{link bandwidth}}\right)$$
#
# Our helpers read the amounts from the shapes in `node.meta["val"]`. `flops_of` counts two for each
# multiply-add of a matrix product, as `torch.utils.flop_counter` does, and `bytes_of` is a tensor's
# `nbytes`. A `Machine` holds the rates.

# %%
show_source(Machine)

# %% [markdown] minutes=10
# ### Predict a call's time
#
# Return the seconds that a call takes on the machine, by that formula. The latency counts only if
# it sends anything.
#
# - `flops_of(node)` and `bytes_sent(node, machine.ranks)` give two of the amounts.
# - The bytes moved are those of the call's result and of each distinct input node. `bytes_of(node)`
#   is the size of one node's result.
# - A call that `is_view` takes no time at all. Nor does a call of one of the `COLLECTIVES`, which
#   only starts one: the time is spent in its wait.
#
# Hint: which are the input nodes?
# `node.all_input_nodes`. It looks inside lists, and has each node once.
#
# Hint: how do I test for several ops?
# `is_call(node, *COLLECTIVES)`.

# %%
from solutions.multistream import predict_seconds

# %% [markdown]
# Two measurements are enough to describe this computer. Then we can try the model on products of a
# few tokens, and of many, with one large weight.

# %%
square, weight, block = torch.randn(448, 448), torch.randn(2048, 2048), torch.randn(2048, 2048)
product_time, sum_time = best_times(lambda: square @ square, block.sum, rounds=10)
here = Machine(flops=2 * 448**3 / product_time, memory=block.nbytes / sum_time, link=SLOW_LINK)
print(f"{here.flops / 1e9:.0f} GFLOP/s, and {here.memory / 1e9:.0f} GB/s")

with needs("predict_seconds"):
    lengths, predicted, measured = [1, 2, 4, 8, 16, 32, 64, 128], [], []
    for length in lengths:
        gm, given = lower(torch.mm, torch.randn(length, 2048), weight)
        predicted.append(1e3 * predict_seconds(calls(gm)[0], here))
        measured.append(1e3 * best_times(lambda gm=gm, given=given: gm(*given), rounds=5)[0])
    with chart("A product with a 2048 by 2048 weight", x="tokens", y="time (ms)") as axes:
        axes.loglog(lengths, measured, "o-", label="measured")
        axes.loglog(lengths, predicted, "s--", label="your prediction")
        axes.set_xticks(lengths, lengths)
        axes.tick_params(axis="x", which="minor", bottom=False)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(axis="y", which="both", color="#EEEEEE")

# %% [markdown]
# The prediction has a flat part, where the time goes on reading the weight, and a slope, where it
# goes on arithmetic. The flat part is why servers batch their requests: in principle, a few more
# tokens are free. The roofline is a best case, though. A CPU library may take twice as long on the
# slope, and several times as long where the two parts meet. A scheduler can live with that, since a
# wrong cost only makes a slower schedule, and never a wrong result.
#
# ## What is urgent
#
# A scheduler needs to know little about a graph. `tasks_of` boils it down to a dictionary, in which
# every task comes after those that it needs, its *dependencies*. The keys are nodes, but any name
# will do. A `Task` is our small form of a node of Inductor's scheduler, and a `Slot` says where and
# when one runs.

# %%
show_source(Task)
show_source(Slot)

# %% [markdown]
# When several tasks are ready, which should go first? The one with the most still hanging on it. A
# task's **rank** (its *upward rank* or *bottom level*, and no relation to the ranks of lab 13) is
# the length of the longest chain that starts with it:
#
# $$\mathrm{rank}(t) = \mathrm{seconds}(t) + \max_{u \text{ needs } t} \mathrm{rank}(u)$$
#
# The largest rank is the length of the **critical path**. No schedule can be shorter than that,
# however many lanes it has.

# %% [markdown] minutes=10
# ### Rank the tasks
#
# Return a dictionary with the rank of each task. If nothing needs a task, its rank is its own time.
# There may be thousands of tasks in a chain.
#
# Hint: a task lists what it needs, and I want what needs it
# Go through the dictionary backwards. When you reach a task, all that need it have been seen, and
# each can have left a note for it.
#
# Hint: `RecursionError`
# The backward loop needs no recursion.

# %%
from solutions.multistream import critical_ranks

# %% [markdown]
# To find the best schedule is NP-hard. **List scheduling** is the greedy answer that nearly
# everyone uses: never let a lane idle while it could work, and when there is a choice, take the
# highest rank.

# %% [markdown] minutes=25
# ### Schedule the tasks
#
# `lanes` lists the kind of each lane, such as `(COMPUTE, LINK)`, and a lane's number is its place
# there. Time starts at 0. Repeat this until every task has a slot:
#
# 1. Consider each task without a slot whose needs all have one, on each lane of its kind. It could
#    start there when the lane's last slot and all its needs have ended.
# 2. Choose the earliest of these starts. Among equals, choose the task with the highest rank, and
#    among those, any.
#
# Return the slots in the order in which you made them. If a task has no lane of its kind, raise a
# `ValueError`.
#
# Hint: what do I have to remember?
# When each lane becomes free, and the slot of each task that has one.
#
# Hint: how do I choose by two things at once?
# Make a list of all the slots that could come next, and take its `min` with a `key` that gives a
# pair. Negate the rank.

# %%
from solutions.multistream import list_schedule

# %% [markdown]
# A second lane is not free. Each time one lane has to wake another, some microseconds go by. Our
# slots leave out this handover, the cost of *synchronisation*. For a graph of small ops that can
# cost more than the overlap gains. And the costs are only estimates. So a compiler should keep the
# plain order unless it expects a clear gain.

# %% [markdown] minutes=10
# ### Is it worth it?
#
# Predict the schedule's time as the latest end of any slot, plus `handover` for each task that
# needs at least one task on another lane. If that is less than 95% of the sum of all the tasks'
# times, return a list of the slots as they are.
#
# Otherwise return the serial schedule: every task on lane 0, in the dictionary's order, from time 0
# and with no gaps.
#
# Hint: a slot does not know the lanes of its needs
# Make a dictionary from each task to its lane first.
#
# Hint: the latest end is not the last slot's
# The slots are in the order of their starts.

# %%
from solutions.multistream import choose_schedule

# %%
PLANNING = "predict_seconds", "critical_ranks", "list_schedule", "choose_schedule"


def plan(gm, machine):
    tasks = tasks_of(gm, lambda node: predict_seconds(node, machine))
    return choose_schedule(tasks, list_schedule(tasks, machine.lanes), machine.handover)


with needs(*PLANNING):
    slots = plan(original, here)
    serial = plan(original, replace(here, handover=1.0))  # a whole second: no overlap can pay
    show_timeline("Your schedules, as predicted", here.lanes, serial=serial, overlapped=slots)
    assert {slot.lane for slot in serial} == {0}

# %% [markdown]
# The serial schedule runs its transfers on lane 0 too, since one thread then does everything.
#
# **A good place to stop.** You can now cost a graph and plan its lanes. What is left is to make the
# lanes wait for each other, to prove that they do, and to run them on threads.
#
# ## Events
#
# The times in a schedule are only a forecast. What the graph keeps of it is an order and a lane for
# each call: `assign_lanes(gm, slots)` reorders the nodes and notes each lane in `node.meta`, and
# `lane_of(node)` reads it back. If the forecast is wrong, a lane may reach a call before its input
# is there.
#
# So lanes signal to each other with **events**. One lane *records* an event when it has come to a
# certain point, and another *waits* until that has happened. Our ops `record_event` and
# `wait_event` stand for the methods of `torch.Stream` with those names. `add_record` and `add_wait`
# put them into a graph, with `graph.call_function`.
#
# The two ops take no tensor and give none. Dead-code elimination would erase them, so they are
# marked with `torch.fx.node.has_side_effect`.

# %%
show_source(kernel_of(record_event))

gm, needed = sketch("""
    lane 0: a()
    lane 1: b(a)
""")
a, b = calls(gm)
add_record(a, "a is ready")
add_wait(b, "a is ready")
with gm.graph.inserting_after(a):
    gm.graph.call_function(print, ("a call without the mark",))
gm.graph.eliminate_dead_code()
show_table(["lane", "call", "arguments"], [(lane_of(node), node.name, node.args) for node in calls(gm)])
assert len(calls(gm)) == 4

# %% [markdown]
# The two events have survived, and the unmarked call has not. `sketch` makes a graph from lines of
# text, and the next checks are written with it. It also gives each call's **needs**, the earlier
# calls that must have ended before it starts.
#
# For a real graph, `dependencies(gm)` gives the needs. They are more than `node.all_input_nodes`:
# two random draws must keep their order, and a write to the cache must not overtake a read of it.
# In a sketch, such a need is written `b() after a`.

# %% [markdown] minutes=20
# ### Insert the events
#
# The calls of `gm` have their lanes, and `needs` gives for each call the earlier calls that must
# have ended. Where a need is on another lane, put a record after it with `add_record(need, event)`,
# and a wait before the call with `add_wait(call, event)`. An event is named by any string, and no
# name may be recorded twice.
#
# Waits cost time. Leave out the wait for a need if, by the time the call starts, its lane will have
# waited for that need or for a later call on the need's lane. What it could learn by way of a third
# lane does not count. End with `tidy`, and return the number of waits.
#
# Hint: what do I have to remember?
# For each pair of lanes, the latest call of the one that the other has waited for. Number the calls
# before you insert anything.
#
# Hint: one wait too many when a call has two needs
# Deal with its latest need first.

# %%
from solutions.multistream import insert_events

# %% [markdown]
# ## Proof, not luck
#
# If a wait is missing, the program has a **race**, and will very likely pass all your tests. So we
# check the graph itself. A call is *sure* to have ended before another begins only if a chain of
# these two steps leads from the one to the other:
#
# - from a node to the next node on its lane;
# - from the record of an event to a wait for it.
#
# This relation is called **happens-before**. A chain may pass through any number of lanes.

# %% [markdown] minutes=20
# ### Find the missing waits
#
# Return the set of the pairs `(need, call)` in which the need does not happen before the call.
#
# The events are the calls of `record_event` and `wait_event`, each with the event's name as its one
# argument. They are not keys of `needs`. An event is recorded once, and that record stands above
# its waits in the graph.
#
# Hint: do I have to search for chains?
# No. Go through the calls once, and keep for each lane the set of calls that it knows to have
# ended. What does a record do with that set, and what does a wait do?
#
# Hint: it overlooks a call that comes after the record
# The event holds the lane's own set, which has grown since. Store a copy.

# %%
from solutions.multistream import missing_waits

# %% [markdown]
# Now `missing_waits` can audit `insert_events`. We also take away each wait in turn, to see that
# none is there for nothing.

# %%
with needs(*PLANNING, "insert_events", "missing_waits"):
    gm = copy.deepcopy(original)
    needed = dependencies(gm)
    assign_lanes(gm, plan(gm, Machine(link=SLOW_LINK)))
    print("races without events:", len(missing_waits(gm, needed)))
    print("waits inserted:      ", insert_events(gm, needed))
    print("races with them:     ", len(missing_waits(gm, needed)))
    assert not missing_waits(gm, needed)
    for wait in find_calls(gm, wait_event):
        event, user = wait.args[0], wait.next
        gm.graph.erase_node(wait)
        print(f"without the wait for {event}:", missing_waits(gm, needed))
        assert missing_waits(gm, needed)
        add_wait(user, event)

# %% [markdown]
# ## Real threads
#
# Python's global interpreter lock lets only one thread run Python at a time. But torch lets go of
# the lock while an op is at work, so ops on two threads do overlap. This is all of `threading` that
# you need:

# %%
ready, heard = threading.Event(), []


def listen(name):
    ready.wait()  # returns at once if the event is set already
    heard.append(name)


thread = threading.Thread(target=listen, args=["the thread"])
thread.start()
heard.append("the caller")
ready.set()
thread.join()  # waits for the thread to end
print(heard)
assert heard == ["the caller", "the thread"]

# %% [markdown] minutes=20
# ### Run the lanes
#
# Start a thread for each lane that has calls. It goes through that lane's calls in the graph's
# order. It records and waits for the events itself, and calls `execute(node)` for every other call.
# Return when all the threads have ended.
#
# If `execute` raises an error, raise that same error in the caller. No lane may then wait for ever,
# and no call that needed the failed one may be executed. Other calls may be.
#
# Hint: a `KeyError` for an event, now and then
# Make all the `threading.Event` objects before you start any thread.
#
# Hint: the error is printed, and not raised
# An error ends only its own thread. Catch it there, put it in a list, and look at the list after
# joining.
#
# Hint: it hangs after an error
# The failed lane will never reach its records. Note the error, *then* set every event, and let each
# lane look at the list of errors before each call.

# %%
from solutions.multistream import run_lanes

# %%
EVERYTHING = *PLANNING, "insert_events", "missing_waits", "run_lanes"


def schedule(gm, machine):
    """Give a graph its lanes and events, and return the predicted slots."""
    needed, slots = dependencies(gm), plan(gm, machine)
    assign_lanes(gm, slots)
    insert_events(gm, needed)
    assert not missing_waits(gm, needed)
    return slots


def run(gm, inputs):
    execution = Execution(gm, inputs)
    run_lanes(gm, execution.execute)
    return execution


with needs(*EVERYTHING):
    gm = copy.deepcopy(original)
    slots = schedule(gm, here)
    best = min((run(gm, inputs) for _ in range(5)), key=lambda execution: execution.slots[-1].end)
    show_timeline("The three requests on two threads", here.lanes, predicted=slots, measured=best.slots)
    assert all(map(torch.equal, best.outputs(), original(*inputs)))
    old, new = best_times(lambda: original(*inputs), lambda: run(gm, inputs), rounds=10)
    print(f"The results are equal, and it takes {new / old:.2f} times as long as in order.")

# %% [markdown]
# On an idle computer, expect about 0.7. On a busy one the threads wait for a core, and the gain is
# lost. Our link is also a `sleep`, which needs no processor.
#
# Between two ranks on one computer, the "link" is the same cores copying memory, and there is
# little to overlap. The gain needs hardware that moves bytes by itself, as the links between GPUs
# do.
#
# ## The decoder
#
# In a sharded decoder, nearly everything needs the all-reduce just before it, so there is nothing
# to overlap. Servers therefore cut a batch in two, and let one half compute while the other
# communicates. Here is what your scheduler makes of one request, and of two, on one of two ranks.
# As in lab 13, `shard` gives a rank its part of the weights, and `run_on_ranks` starts the
# processes of a gloo group.

# %%
decoder = Decoder(Design(layers=1, flat=True, fused=True))
tokens, positions = decoder.prompt()


def two_requests(first, second):
    return first(tokens, positions), second(tokens.flip(1), positions)


with needs(*EVERYTHING):
    alone, _ = lower(shard(decoder, 0, 2), tokens, positions)
    pairs = [lower(two_requests, shard(decoder, rank, 2), shard(decoder, rank, 2)) for rank in range(2)]
    plans = {
        "one_request": schedule(alone, Machine()),
        "two_in_turn": plan(pairs[0][0], Machine(handover=1.0)),
        "two_at_once": schedule(pairs[0][0], Machine()),
    }
    schedule(pairs[1][0], Machine())
    show_timeline("A decoder of one layer, as predicted", Machine().lanes, **plans)
    assert [len({slot.lane for slot in slots}) for slots in plans.values()] == [1, 1, 2]
    if can_run_ranks():
        results = run_on_ranks(lambda rank: run(*pairs[rank]).outputs())
        errors = [*map(largest_difference, results[0] + results[1], 2 * two_requests(decoder, decoder))]
        print(f"On two real ranks, with two threads each, the largest error is {max(errors):.0e}.")
        assert max(errors) < 1e-5
    else:
        print(shortfall("Running this schedule", [Requirement.FORK]))

# %% [markdown]
# A request has three all-reduces: the embedding's, attention's and the feed-forward network's. Their
# time is spent in `wait_tensor`. For one request your `choose_schedule` kept the serial order. For
# two it interleaved them, which ends sooner than taking them in turn.
#
# The two ranks scheduled their graphs separately, and must still start their collectives in the
# same order, or they would add up the wrong tensors. They do, because they used the same `Machine`.
# Had each measured its own, they might not.

# %% [markdown] minutes=5
# ### Why not just test it?
#
# A colleague has run a scheduled graph a thousand times, always with the right result, and sees no
# need for `missing_waits`. What do you answer? Then name one kind of race that `missing_waits`
# would not find either. Four to six sentences are enough.

# %%
from solutions.multistream import why_not_by_testing

# %% [markdown]
# ## In PyTorch itself
#
# On a GPU the lanes are `torch.Stream` objects, and the events are `torch.Event`. Inductor's
# `fx_passes.overlap_scheduling` moves collectives earlier and their waits later, by estimated run
# times, and `torch._inductor.comms` does the like for its finished kernels. Both are off by
# default, and the cell below names their options. They only reorder the calls, since on a GPU a
# collective already runs on a stream of its own.

# %%
import torch._inductor.config as inductor_config

assert not inductor_config.aten_distributed_optimizations.enable_overlap_scheduling
assert not inductor_config.reorder_for_compute_comm_overlap

# %% [markdown]
# We have left out memory: work that starts early holds its tensors for longer, and a real scheduler
# must keep that within a budget.
#
# You now have every part of a serving backend. Its order is this:
#
# | When | Passes | Lab |
# |---|---|---|
# | before freezing | peephole, repeats, quantisation, patterns, sequence parallelism | 10, 11, 13 |
# | after freezing | merged linear layers, constant folding, repeats again | 11, 10 |
# | | sinking splits, product with all-reduce, the two fusions of experts | 12, 13 |
# | | lanes and events | 14 |
# | last | writes in place | 10 |
#
# Lanes come after every pass that adds or removes calls, since the schedule is for these calls and
# no others. Only the step that puts writes in place comes later. Until then, a custom op that
# writes is wrapped in an `auto_functionalized_v2` node, and `dependencies` treats that node as the
# write that it will become.
