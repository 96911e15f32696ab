# %% [markdown] track="A compiler of your own" hours=3 after="01" builds="A small Dynamo: a bytecode interpreter, guards, a graph of fake tensors, inlining, a cache, and graph breaks"
# # Lab 20: A Dynamo of your own
#
# This lab uses the ideas of lab 01, and none of your answers. Allow about 3 hours.

# %%
import dis
import inspect
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from course_utils import check, needs, solution
from course_utils.graphs import Tracker, example_value
from course_utils.labs.tracer import show_segments, show_tracing
from course_utils.models import SmallCNN
from course_utils.tracing.bytecode import Unsupported, code_of
from course_utils.tracing.frames import EXHAUSTED, Call, Frame, default_of, first_frame, simple_step, unpack
from course_utils.tracing.rules import Way, plan_call
from course_utils.tracing.traces import Backend, GraphBreak, Guard, Segment, Trace, torch_modes
from course_utils.tracing.values import Kind, Method, OutsideList, Source, Values, kind_of, name_of
from course_utils.views import show_graph, show_source, show_table

_ = torch.manual_seed(0)

# %% [markdown]
# The easy way to get a graph is to run the function once, and write down what happens to its
# tensors. `make_fx` does that. Here it is beside Dynamo, on a function that reads a global.

# %%
gain = 2


def amplify(x):
    return x.sin() * gain + 1


x = torch.ones(3)
torch.compiler.reset()
recorded, compiled = make_fx(amplify)(x), torch.compile(amplify, backend="eager")
compiled(x)
gain = 0
print("eager:", amplify(x), "\nrecorded:", recorded(x), "\nDynamo:", compiled(x))
assert torch.equal(compiled(x), amplify(x)) and not torch.equal(recorded(x), amplify(x))

# %% [markdown]
# The recording is stale, and cannot know it. No tensor ever saw `gain` being read: all that reached
# one was the number 2. Dynamo knows, because it never lets Python run your function. It runs the
# function *itself*, one instruction at a time.
#
# In this lab you write such a tracer, in about 130 lines. It will unroll loops, inline calls and
# layers, guard all that it assumes, and carry on past a branch on data. Lab 21 gives it a code
# generator.
#
# ## Python is a stack machine
#
# Python compiles each function to **bytecode**. An instruction pops its operands from a **stack**,
# and pushes its result.

# %%
dis.dis(amplify)

# %% [markdown]
# Read it aloud: push `x`, replace it with its attribute `sin`, call that, push `gain`, multiply,
# push 1, add, return. The details change with every version of Python, and keeping up with them is
# a large part of Dynamo's upkeep. So `code_of` translates them into fifteen instructions that stay
# the same.


# %%
def power(x, n):
    for _ in range(n):
        x = x * x
    return x


show_table(["position", "instruction"], enumerate(code_of(power).instructions))

# %% [markdown]
# (The listing leaves out the empty tuple of keywords in `CALL`'s argument.)
#
# A running call is a **`Frame`**: its `variables`, its `stack`, the `position` of its next
# instruction, and the frame of its `caller`. That is *all* the state there is, which will matter
# when we want to stop in the middle of a function and go on later.
#
# Nine of the instructions are written for you. Notice that they never use a value. To get an
# attribute they ask `call`, which is an argument. With `operator.call`, which simply makes the
# call, this is an interpreter. Later you will pass a `call` that builds a graph, and the same code
# will be a tracer.

# %%
show_source(simple_step)

# %% [markdown] minutes=20
# ### Step
#
# Carry out `frame.instruction`, and return the frame that runs next, which is usually the same one.
# Unless it jumps, an instruction moves its frame's `position` on by one. `simple_step` does the
# nine above, and expects that move to have been made.
#
# | Instruction | Its argument | Does |
# |---|---|---|
# | `OPERATOR` | `(function, count)` | replaces `count` operands with the function's result |
# | `CALL` | `(count, keywords)` | replaces `count` arguments, and the function under them, with the result. The names in `keywords` belong to the last arguments |
# | `RETURN_VALUE` | `None` | moves the top value to the caller's stack. The caller runs next |
# | `UNPACK_SEQUENCE` | `count` | replaces a value with the items of `unpack(value, count)`, with the first on top |
# | `POP_JUMP_IF` | `(truth, target)` | pops a value, and jumps to `target` if its `bool` equals `truth` |
# | `FOR_ITER` | `target` | pushes the next item of the iterator on top. If there is none, the iterator leaves the stack, and it jumps |
#
# Your `step` must never use a value itself, since the value may be a symbol: all that it learns of
# one, it learns through `call`. That goes for `bool`, `unpack` and `next(iterator, EXHAUSTED)` too.
#
# If the call gives a `Frame` in a `CALL`, there is no result yet: that frame runs next, and its
# return must find the way back to this one. `frame.pop(count)` takes the top values off, as a list in
# the order in which they were pushed.
#
# Hint: the keywords are muddled
# For `f(a, b, dim=c)` the stack ends with `f, a, b, c`, and the argument is `(3, ("dim",))`. There
# may be no keywords at all.
#
# Hint: I need the steps
# Take the instruction, add 1 to the position, and `match` as `simple_step` does. A pattern can open
# the argument, as in `case "OPERATOR", (function, count):`. In a `CALL`, pop the named values
# first. If you get a frame, set its `caller`, push nothing, and return it.

# %%
from solutions.tracer import step

# %% [markdown]
# `first_frame` makes a frame with one instruction, which calls a function. This `call` enters
# `power`, and runs all else for real.

# %%
with needs("step"):

    def entering(function, *args):
        if function is power:
            return Frame(power, code_of(power), {"x": args[0], "n": args[1]})
        return function(*args)

    frame, steps = first_frame(power, (3, 2), {}), 0
    while not frame.is_done:
        frame, steps = step(frame, entering), steps + 1
    print(f"{frame.stack[0]}, after {steps} steps")
    assert frame.stack == [81]

# %% [markdown]
# ## What a trace assumes
#
# To trace `power`, we run the loop now, and leave the products for later. The graph that comes out
# is right only for this `n`. So with it we keep a **guard**: a test that a later call's value must
# pass. A guard that is too weak gives a stale graph. One that is too strict compiles for ever.
#
# What must stay the same depends on how the tracer uses the value. `kind_of` tells five kinds
# apart.
#
# | `Kind` | The tracer | So this must stay |
# |---|---|---|
# | `TENSOR` | makes it an input, and works with a fake copy | shape, strides, dtype, device and `requires_grad` |
# | `CONSTANT` | computes with it, and writes it into the graph | the value, down to the sign of a zero |
# | `FUNCTION` | records it, or steps through its code | the very object, and its `__code__` if it has one |
# | `SEQUENCE` | unrolls loops over it, and guards each item apart | the length |
# | `OBJECT` | reads its attributes, and guards each apart | nothing but the type |
#
# For constants, `==` is the wrong test, in both directions.

# %%
counts = torch.tensor([1, 2])
print(1 == 1.0, "but", counts * 1, "is not", counts * 1.0)
print(0.0 == -0.0, "but", 1 / (counts * 0.0), "is not", 1 / (counts * -0.0))
print(torch.nan == torch.nan, "though NaN is as good as NaN")

# %% [markdown] minutes=10
# ### Guard a value
#
# Return a function that says, with `True` or `False`, whether another value may take this one's
# place. It must have exactly the same type, and keep what the table says. Go by the value as it is
# now, since it may change later.
#
# Hint: my guard raises on `None`
# Any value at all may come in the next call. What must you know about it before you ask for a shape
# or a length?
#
# Hint: how do I compare two constants?
# Their `repr` says all about them, and tells the pairs above apart.

# %%
from solutions.tracer import guard_for

# %% [markdown]
# ## Values from outside
#
# A guard needs a way to find its value again in the next call. That way is a **`Source`**: a
# function and its arguments, such as "the attribute `weight` of that other source". A `Trace`
# holds all that we collect. It starts with a symbolic copy of the real frame, in which every value
# is a source.

# %%
trace = Trace(first_frame(layer := nn.Linear(3, 2), (x,), {}))
the_layer, the_input = trace.frame.stack
the_bias = trace.read(getattr, the_layer, "bias")
print(trace.frame.stack, the_bias, "is now", trace.values[the_bias].data)
assert trace.values[the_bias] is layer.bias and not trace.guards

# %% [markdown]
# So far nothing is assumed. A source can be stored, passed on and returned with no guard at all.
# Only when an operation needs to know what it is do we **look** at it, and pay with a guard. Dynamo
# calls that *realizing* a lazy variable.

# %% [markdown] minutes=15
# ### Look
#
# Return what the tracer may work with in the place of `value`. Only a `Source` hides anything. What
# it stands for in this call is `trace.values[source]`.
#
# The trace must stay right for every later call that passes `trace.guards`, a dictionary from
# sources to guards. So a look reveals all that the guard for its kind holds fixed, and nothing that
# may change under that guard:
#
# - A tensor's contents may change, so they must reach the graph as an input.
#   `trace.add_input(source)` makes a placeholder.
# - Of an object only the type is fixed, so it can be known only by its source.
# - A sequence's items come from outside too, by `operator.getitem`, and
#   `trace.read(function, *args)` gives the source for such a call. A look at it reveals them as
#   well, at any depth, each under its own guard. A tuple stays a tuple. A list is the caller's, and comes as an
#   `OutsideList(source, items)`, which the tracer will not change.
#
# Each source gets one guard, and each look at it gives the same object, or one tensor would become
# two inputs. The dictionary `trace.seen` is yours to use.
#
# Hint: what about a constant, or a function?
# Look at the table of kinds. Once its guard has passed, could it be anything but what it is now?
#
# Hint: a list has too few guards
# Its own guard holds only its length. What would notice if an item changed? `trace.read` makes a
# source from another.
#
# Hint: I need the steps
# Return anything but a source as it is. For a source that is not `in trace.seen`, add its guard,
# and then go by its kind: a placeholder, the real value, the source itself, or a look at
# `trace.read(operator.getitem, source, index)` for each index. Remember the result.

# %%
from solutions.tracer import look

# %% [markdown]
# ## Tensor operations go in the graph
#
# On the symbolic stack, a tensor is an FX node. The next instruction may ask for its shape, so each
# operation is also run on **fake tensors**, which have a shape and no data. That is where the
# example values of lab 01 come from. It is also how we learn that an operation needs data.

# %%
node = trace.add_input(the_input)
with trace.faking():
    print(torch.outer(example_value(node), torch.rand(5)))
    try:
        example_value(node).nonzero()
    except Exception as error:
        print("nonzero:", type(error).__name__)

# %% [markdown] minutes=20
# ### Record an operation
#
# Make the graph call `function` on `args` and `kwargs`, in which the tensors are nodes, at any
# depth. Nothing real may be computed or drawn. `trace.add_call(function, args, kwargs)` adds a
# node, and a method arrives as a function: `Method("sin")(x)` is `x.sin()`.
#
# The instructions that follow must not notice that they are being traced. So return a result that
# has the form of the real one, with a node for each tensor: a node alone, `None` as from
# `x[0] = 1`, or a tuple or list of nodes, of exactly the real one's type. Each such node has its fake tensor in
# `meta["example_value"]`.
#
# An operation that fails on fake tensors, or that gives anything else, cannot be recorded. Then
# raise `GraphBreak` with a reason, and leave the graph as it was, since the work so far will still
# be run. `name_of(function)` is good for messages.
#
# Hint: how do I know what it gives?
# As the cell above found out. `map_arg(nest, f)` copies a nest of arguments, with `f(node)` for
# each node.
#
# Hint: one call, and several tensors
# A node has one value, which may be a tuple. How did Dynamo's graphs get at the parts of one?
#
# Hint: I need the steps
# Call the function on the example values, inside `with trace.faking():`, and test the result. Only
# then add the node. For a tuple or list, add an `operator.getitem` node for each part.
# `type(result)` takes a list of those, even for a `torch.return_types.max`.

# %%
from solutions.tracer import record_op

# %% [markdown]
# ## Four ways to make a call
#
# Now the `call` that turns your interpreter into a tracer. `len(x)` can be **folded**, which is to
# say answered at once (*constant folding*). But `print(x)` and `random.random()` must not be, and
# no principle tells them apart: someone has to write a list. Ours is `plan_call`. It gets past
# layers and methods to the function that is really called, uses your `look` on the arguments, and
# chooses one of four ways.

# %%
with needs("guard_for", "look"):
    examples = [(len, x), (getattr, layer, "bias"), (torch.sin, x), (layer, x), (print, x), (bool, x)]
    rows = []
    for function, *args in examples:
        trace = Trace(first_frame(function, args, {}))
        try:
            way, callee, *_ = plan_call(trace, look, trace.frame.stack[0], tuple(trace.frame.stack[1:]), {})
            rows.append((name_of(function), way.name, name_of(callee)))
        except GraphBreak as reason:
            rows.append((name_of(function), "GraphBreak", reason))
    show_table(["a call of", "way", "function, or reason"], rows)

# %% [markdown] minutes=20
# ### Trace a call
#
# This is the `call` that your `step` gets while it traces.
# `plan_call(trace, look, function, args, kwargs)` gives a `way`, and the `function`, `args` and
# `kwargs` that are really meant. Return the symbolic result of that call, in the way that the plan
# says.
#
# | `Way` | The call |
# |---|---|
# | `FOLD` | depends only on what is guarded, so its result is the same every time |
# | `READ` | fetches something from outside, which may be another value next time |
# | `RECORD` | is a tensor operation |
# | `INLINE` | is Python, which your `step` should go through. It has no result yet, but a `Frame(function, code, variables)` |
#
# Such a frame starts as Python's own would, with a variable for each parameter of the code that
# runs, even if that is a decorator's wrapper. Nothing from outside may get into it where no guard
# could watch it. That includes a default, which `default_of(function, name)` fetches.
#
# A program's errors must come when it runs, after all that it does before them. So a call that
# would raise, in a fold or because its arguments do not fit, must become a `GraphBreak`. So must a
# function for which `code_of` raises `Unsupported`. The real call will then raise at the right
# moment, or simply work.
#
# Hint: how do I match arguments to parameters?
# `inspect.signature` can. Read what its `follow_wrapped` does, and what a signature's `bind` gives
# and raises.
#
# Hint: a default is not a source
# `apply_defaults` puts in the real values, which no guard would watch. How did we get a source for
# the layer's bias?
#
# Hint: I need the steps
# A fold makes the call now, a read is `trace.read(function, *args)`, and `record_op` records. To
# inline, take `bind(*args, **kwargs).arguments` of the signature, with `follow_wrapped=False`. Fill
# each gap with `trace.read(default_of, function, name)`. The frame's code is `code_of(function)`.

# %%
from solutions.tracer import trace_call

# %% [markdown]
# Here is your tracer at work. The caller's `x` is `argument 1`. Watch it and `gain` lie on the
# stack with no guard, until an operation needs them.

# %%
with needs("step", "guard_for", "look", "record_op", "trace_call"):
    show_tracing(step, trace_call, amplify, x)

# %% [markdown]
# ## Stopping in the middle
#
# At `if y.sum() > 0`, your `step` asks for `bool` of a node, and gets a `GraphBreak`. We cannot
# know which way to go, but we can stop here. The work so far becomes a **segment**, which in Dynamo
# is a *cache entry*. It has the guards, the graph, and the symbolic frame, which says where each of
# the graph's results belongs.
#
# `trace.finish(frame, backend, reason)` makes one. As in lab 01, the **backend** gets the graph,
# and returns a function that runs it. Running a segment runs the graph, and returns a *real* frame,
# just as if Python had come this far by itself.

# %% [markdown] minutes=10
# ### Trace a segment
#
# Return the segment that starts where the real `frame` stands, and reaches as far as your tracer
# can: until the frame that it is in `is_done`, or up to an instruction that raises `GraphBreak`.
# The real frame stays as it is. A `Trace` of it has a symbolic copy, `trace.frame`.
#
# After a break, that instruction has still to be run for real. So the segment must end with the
# frame as it was before that instruction, and has the break's text as its reason. A segment that
# reaches the end has no reason. `frame.copy()` copies a frame.
#
# One assumption is in no variable: grad mode and autocast change what the fake tensors say. The
# segment must refuse a call in which `torch_modes()` gives anything else.
#
# Hint: the condition is missing from the stack
# What has `step` done to the frame by the time that the break is raised? `frame.copy()` is cheap.
#
# Hint: how do I guard what is in no variable?
# A source is any function with its arguments, and it may have none.
#
# Hint: I need the steps
# Make the trace, and look at `trace.read(torch_modes)`. Step its frame with
# `partial(trace_call, trace)`, and copy the frame before each step. Finish with the last frame, or
# at a break with the copy.

# %%
from solutions.tracer import trace_segment


# %%
def fold_over(x):
    y = x - 2
    if y.sum() < 0:
        y = -y
    return y * gain


with needs("trace_segment"):
    start = first_frame(fold_over, (x,), {})
    segment = trace_segment(start, lambda gm, inputs: gm)
    show_graph(segment.graph)
    frame = segment.run(Values(start))
    print(f"It ends at {segment.reason}. Next is {frame.instruction}.")
    print("It guards:", *segment.guards)
    print("The stack:", frame.stack, "\nThe variables:", frame.variables)

# %% [markdown]
# The graph returns `y` as well as the condition, since the frame needs both. It is a real frame, so
# the instruction that stopped the tracer would be no trouble now. A segment can be used again, too,
# for any frame with the same work left to do. Such frames have the same `frame.place`, or *resume
# point*. `segment.accepts(Values(frame))` tests the guards for one of them.

# %% [markdown] minutes=20
# ### Compile
#
# Return a function that does what `function` does: it gives the same result, and each effect
# happens once, in its turn. A call of it is the frame `first_frame(function, args, kwargs)`. When
# that is done, the result is alone on its stack.
#
# All that can be traced runs in segments, and only an instruction that breaks runs outside one.
# Tracing is slow, so it happens only where no segment that was ever made for that place accepts the
# frame. `report` is called with each new segment.
#
# A value that keeps changing must not make it compile for ever. A place gets `limit` segments at
# most, and those go on serving. A call that would need one more runs eagerly from there to its end,
# with no more tracing and no more graphs.
#
# The result must come from what the backend's functions return. Calling PyTorch's `compile`, or
# Dynamo by any other name, earns nothing.
#
# Hint: it traces the same instruction for ever
# A segment stops *before* the instruction that broke. Which `call` makes your `step` a plain
# interpreter?
#
# Hint: an effect happens twice
# By the time that a call meets the limit, earlier segments may have run. What is left of the call,
# and what holds it?
#
# Hint: I need the steps
# Keep a list of segments for each place, outside the function that you return. Until the frame is
# done, take the first that accepts its values, or trace, keep and report a new one. Run it, and
# unless the new frame is done, `step(frame, operator.call)` once. If the list is full and none
# accepts, take such steps to the end.

# %%
from solutions.tracer import tiny_compile

# %% [markdown]
# That is a whole tracer. Here it is on both sides of the branch, twice over. It traces three
# segments, and then no more.

# %%
with needs("tiny_compile"):
    gain, segments = 2, []
    tiny = tiny_compile(fold_over, lambda gm, inputs: gm, report=segments.append)
    for value in (x, 5 * x, x, 5 * x):
        assert torch.equal(tiny(value), fold_over(value))
    show_segments(segments)

# %% [markdown]
# ## Beside Dynamo
#
# Give both the same calls, and count the graphs that reach the backend.


# %%
def halve_if_large(x):
    for _ in range(3):
        if x.max() > 1:
            x = x / 2
    return x + 1


def without_gradients(x):
    with torch.no_grad():
        return x.sin()


trials = {
    "a loop, unrolled": (power, [(x, 3), (2 * x, 3)]),
    "a branch on data": (fold_over, [(x,), (5 * x,)]),
    "a network": (SmallCNN().eval(), [(torch.randn(2, 3, 8, 8),)]),
    "five sizes": (amplify, [(torch.ones(size),) for size in range(2, 7)]),
    "a branch in a loop": (halve_if_large, [(100 * x,)]),
    "a with block": (without_gradients, [(x,)]),
}
with needs("tiny_compile"):
    rows = []
    for name, (function, calls) in trials.items():
        torch.compiler.reset()
        yours, dynamos, segments = Tracker(), Tracker(), []
        tiny = tiny_compile(function, yours, report=segments.append)
        for args in calls:
            torch.testing.assert_close(tiny(*args), torch.compile(function, backend=dynamos)(*args))
        rows.append((name, len(yours.graphs), len(dynamos.graphs), segments[0].reason))
    show_table(["program", "your graphs", "Dynamo's", "your first break"], rows)
    assert [row[1:3] for row in rows] == [(1, 1), (3, 3), (1, 1), (5, 2), (4, 0), (0, 1)]

# %% [markdown]
# The first three agree. Dynamo needs only two graphs for five sizes, since it makes the size a
# symbol, as lab 18 shows. It also knows `with`, where yours falls back to eager and says why.
#
# But yours gets past a break inside a `for` loop, and Dynamo gives that function up. You resume by
# handing a frame to your own interpreter. Dynamo hands back to Python's, by writing a new function
# for the rest of the old one, and it does not write one that starts inside such a loop. In return
# Dynamo is quicker to call: its guards are C++, and once it has compiled, it interprets nothing.

# %% [markdown] minutes=5
# ### Why not just run it once?
#
# `make_fx` is far simpler than what you have built. Say what it cannot see, and give a change other
# than a global's that would leave its graph silently stale. Why can it not resume after a branch on
# data, as yours does? And what does a bytecode tracer pay for these gains? Five sentences are
# enough.

# %%
from solutions.tracer import why_not_run_it_once

# %% [markdown]
# ## In PyTorch itself
#
# | Yours | In `torch._dynamo` |
# |---|---|
# | `step` | `symbolic_convert.InstructionTranslatorBase`, with a method for each instruction |
# | `Source`, `look` | `source.py`, and `variables.builder.VariableBuilder` behind a `LazyVariableTracker` |
# | `guard_for` | `guards.GuardBuilder` |
# | `plan_call` | `trace_rules.py`, and each variable's `call_function` |
# | `Trace` | `output_graph.OutputGraph` |
# | `tiny_compile` | `eval_frame` and `convert_frame`, with `resume_execution` for what follows a break |
#
# Once yours runs a call for real, it traces nothing inside it. Dynamo hooks into the interpreter, and so
# also sees each call that a function makes after a fall back. It keeps a log of changes to lists
# and attributes, to replay after the graph, where yours breaks. And it knows much more of Python.
# Yours runs a function eagerly if it has `try`, `with`, `yield`, `*args` or `**kwargs` among its
# parameters, a comprehension, a dictionary display or an inner function, as the outer layers of
# Hugging Face's models do.
