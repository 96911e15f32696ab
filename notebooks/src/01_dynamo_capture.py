# %% [markdown] track="Using the compiler" hours=2 builds="A recording backend, shape annotation on fake tensors, a repair for graph breaks, and a predictor of recompilations"
# # Lab 01: Capturing a graph with Dynamo
#
# You need to have trained a model in PyTorch, and nothing else. Allow about 2 hours.
#
# Run the cells in order, beginning with this set-up. Each exercise has a cell for your answer and
# a `check` cell below it. You may add cells and helpers of your own anywhere.

# %%
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, symbolic_trace
from torch.fx.passes.shape_prop import ShapeProp

from course_utils import check, needs, solution
from course_utils.checks.dynamo_capture import clip_and_score, observed_compiles
from course_utils.graphs import capture
from course_utils.models import SmallCNN
from course_utils.torch_private import tensor_guards
from course_utils.views import chart, show_code, show_graph, show_histogram, show_source, show_table

_ = torch.manual_seed(0)

# %% [markdown]
# Here is a compiled function, called seven times with batches of different sizes. Before you run
# the cell, guess which calls will be slow.

# %%
torch.compiler.reset()  # forget earlier compilations, so that the cell can be run again
wave = torch.compile(lambda x: x.sin(), backend="eager")

for rows in (8, 8, 16, 32, 500, 1, 64):
    x = torch.zeros(rows, 4)
    start = time.perf_counter()
    wave(x)
    print(f"{rows:3} rows: {1000 * (time.perf_counter() - start):8.2f} ms")

# %% [markdown]
# The first call compiles, which is no surprise. But why is 16 rows slow, when 32 and 500, just as
# new, are fast? And why is the smallest batch of all slow again?
#
# By the end of the lab you will have written a function that predicts this. On the way you will
# put your own code in the place of the compiler, read what it is given, and repair a function
# that cannot be captured in one piece.
#
# ## From a frame to a graph
#
# `torch.compile` has two halves. **Dynamo** turns Python into a graph of tensor operations. A
# **backend** turns that graph into something that runs. The default backend, Inductor, writes C++
# or GPU kernels; the `"eager"` one above runs the graph as it is.
#
# Python runs a function from its **bytecode**, a list of small instructions such as "load x" and
# "multiply". For each call it makes a **frame**: that bytecode, with the arguments and local
# variables. Dynamo takes the frame before it starts, and steps through the bytecode in
# an interpreter of its own. Ordinary Python, such as loops, lists and arithmetic on constants, it
# works out on the spot. A tensor operation it does not run, but writes down. Then it passes what
# it wrote to the backend, and gives Python new bytecode that calls whatever the backend returned.
#
# So a backend is only a function from a graph to a callable. This one keeps the graph for us.


# %%
def polynomial(x):
    total = x
    for coefficient in [2 * k for k in (1, 2)]:
        total = total * x + coefficient
    return torch.relu(total).sum()


seen = []


def keep(gm, example_inputs):
    seen.append(gm)
    return gm.forward


torch.compile(polynomial, backend=keep)(torch.randn(3))
show_code(seen[0])

# %% [markdown]
# The loop and the list are gone, and the coefficients have become the constants 2 and 4. What
# remains is a straight line of tensor operations. (`l_x_` is Dynamo's name for the local `x`.)
#
# That text was generated from a data structure, the **FX graph**. The backend receives it in a
# `GraphModule`, conventionally `gm`: `gm.graph` is the graph, and `gm.forward` is the Python
# function made from it. The graph is a list of **nodes** in the order in which they run.

# %%
rows = [(node.name, node.op, node.target, node.args) for node in seen[0].graph.nodes]
show_table(["name", "op", "target", "args"], rows)

# %% [markdown]
# A node stands both for a step and for the value that the step produces, so `args` holds earlier
# nodes, along with constants. `op` is the kind of step, and `target` says which one. There are
# six kinds:
#
# | `op` | The step | `target` |
# |---|---|---|
# | `placeholder` | receives an input | the input's name |
# | `call_function` | calls a function; `a * b` calls `operator.mul` | the function itself |
# | `call_method` | calls a method of `args[0]` | the method's name |
# | `call_module` | calls a submodule of `gm` | its path, such as `"head"` |
# | `get_attr` | reads a tensor stored on `gm` | its path |
# | `output` | returns `args[0]` | `"output"` |
#
# ## Where did the layers go?
#
# This small network will be with us for several labs. `as_if_trained` fills a batch norm with
# random statistics, as training would.

# %%
show_source(SmallCNN)

# %% [markdown]
# The helper `capture(program, *args)` does what `keep` did, and returns the graph with the list
# of inputs that it takes.

# %%
model = SmallCNN().eval()
images = torch.randn(4, 3, 8, 8)
cnn_graph, cnn_inputs = capture(model, images)
show_graph(cnn_graph)

kinds = Counter(node.op for node in cnn_graph.graph.nodes)
assert kinds == {"placeholder": 15, "call_function": 10, "call_method": 1, "output": 1}
assert any(tensor is model.conv1.weight for tensor in cnn_inputs)

# %% [markdown]
# We passed one tensor, and the graph has fifteen inputs. It has no `call_module` node at all.
#
# To Dynamo, `self.conv1(x)` is one more Python call. It steps inside, which is called
# **inlining**, and goes on until it meets a tensor operation, `F.conv2d(x, self.weight, ...)`.
# There `self.weight` is a tensor that came from outside the frame, just as `x` did, so it becomes
# a placeholder too. The grey boxes are those placeholders. On every call, the new bytecode fetches
# the parameters from the model and passes them in.
#
# Turning a program into a graph is called **tracing**, and FX has an older tracer of its own.
# `symbolic_trace` stops at the layers of `torch.nn` and leaves their parameters inside them. It is
# where you will meet `call_module`.

# %%
traced = symbolic_trace(model)
show_code(traced)
assert Counter(node.op for node in traced.graph.nodes)["call_module"] == 5

# %% [markdown] minutes=10
# ### Count the calls
#
# The first thing to ask of a graph is what it calls, and how often. Return a `Counter` with one
# count for each call node, under this key:
#
# - for a function, its `__name__`, such as `"conv2d"` or `"mul"`;
# - for a method, its name, so that `x.relu()` and `torch.relu(x)` share the key `"relu"`;
# - for a module, the name of its class, such as `"Conv2d"`.
#
# The other three kinds of node are not counted.
#
# Read the nodes yourself: calling `op_name` or `count_ops`, which later labs get from the course,
# earns nothing.
#
# Hint: my keys look like `<built-in function mul>` or `sigmoid_1`
# The first is `str(node.target)` and the second is `node.name`. The table above says what
# `target` holds for each kind of node, and each needs its own treatment.
#
# Hint: I have a module's path, and not its class
# A `GraphModule` is an `nn.Module`, and `get_submodule` follows a dotted path.

# %%
from solutions.dynamo_capture import op_histogram

# %%
with needs("op_histogram"):
    show_histogram("Calls in SmallCNN", dynamo=op_histogram(cnn_graph), traced=op_histogram(traced))

# %% [markdown]
# One model, two vocabularies. An optimisation that looks for `Conv2d` modules finds nothing in a
# graph from Dynamo, and raises no error either.
#
# ## Compile time and run time
#
# A backend lives at two different times. Its body runs once for each graph, at **compile time**.
# The function that it returns runs on every call, at **run time**.


# %%
def chatty(gm, example_inputs):
    print("compile time")

    def run(*inputs):
        print("  run time")
        return gm.forward(*inputs)

    return run


torch.compiler.reset()
compiled = torch.compile(polynomial, backend=chatty)
for _ in range(3):
    compiled(torch.randn(3))

# %% [markdown]
# Be careful with `example_inputs`. Despite the name, they are the caller's real tensors, and the
# model's real parameters and buffers. Nor are they always tensors: when a size varies from call to
# call, as in our opening puzzle, it becomes an input of the graph too.

# %% [markdown] minutes=10
# ### A backend that records
#
# One compiled function can lead to many graphs, as we will soon see, so we need an instrument.
# An instance of `RecordingBackend` is a backend with two lists, both empty at first:
#
# - `graphs` holds each `GraphModule` that it was given, in order of arrival;
# - `runs[i]` is the number of times that `graphs[i]` has run.
#
# The compiled program must behave exactly as the original does, and instances share nothing.
#
# Hint: my counts are all 1, or all 0
# Which line of `chatty` would you replace to record a graph, and which to count a run?
#
# Hint: runs are added to the wrong graph
# By the time an old graph runs again, it may no longer be the last in the list. Work out its
# position at compile time, and let the inner function remember that.

# %%
from solutions.dynamo_capture import RecordingBackend

# %%
with needs("RecordingBackend"):
    torch.compiler.reset()
    recorder = RecordingBackend()
    compiled = torch.compile(model, backend=recorder)
    for _ in range(5):
        compiled(images)
    print(f"SmallCNN: {len(recorder.graphs)} graph, runs {recorder.runs}")
    assert recorder.runs == [5]

# %% [markdown]
# ## Shapes without running
#
# Most decisions in a compiler depend on shapes and dtypes. Each node has a dictionary,
# `node.meta`, for such notes. FX's `ShapeProp` fills in `meta["tensor_meta"]` by the obvious
# method: it runs the graph, one node at a time, and looks. See what that does to a model that is
# in training mode.

# %%
learner = SmallCNN()
training_graph, training_inputs = capture(learner, images)

ShapeProp(training_graph).propagate(*training_inputs)
print("last node:", training_graph.graph.output_node().all_input_nodes[0].meta["tensor_meta"].shape)
print("batches that bn1 has seen:", learner.bn1.num_batches_tracked.item())
assert learner.bn1.num_batches_tracked == 1

# %% [markdown]
# We only asked for shapes, and the batch norms have learned from a batch. An in-place operation
# would have changed our input, and dropout would have used up random numbers. A compiler must
# leave no such traces.
#
# The way out is the **fake tensor**, which has a shape, a memory layout, a dtype and a device, and
# no data. Operations on fake tensors work out only those properties of their results. Fake tensors
# belong to a `FakeTensorMode`, whose `from_tensor` makes the fake twin of a real one.

# %%
mode = FakeTensorMode()
twin = mode.from_tensor(images)
with mode:
    enormous = twin.flatten()[:, None, None] * torch.ones(10**6, 10**6)
print(enormous, f"would take {enormous.numel() * 4 / 1e15:.1f} petabytes")

# %% [markdown]
# This is how Dynamo wrote down operations without running them. It leaves the fake result of each
# node in `meta["example_value"]`, which is where the picture above found its shapes. But those
# describe only the inputs that Dynamo saw, and a symbolic trace has none.
#
# `ShapeProp` can work on fake tensors too, if it is given a mode. That makes tensor operations
# harmless, but not every node is one. This graph changes **grad mode**, the global switch that says
# whether autograd is recording.


# %%
def stop_learning(x):
    torch.set_grad_enabled(False)
    return x + 1


with torch.enable_grad():
    show_code(capture(stop_learning, images)[0])

# %% [markdown] minutes=15
# ### Annotate shapes, and leave no trace
#
# Give each node whose value is a tensor a `meta["tensor_meta"]` with the `shape` and `dtype` that
# it would have for `inputs`, the list of the graph's inputs. These may be tensors or numbers, and
# may differ in size or dtype from the ones it was captured with. `gm` may come from either tracer,
# so it may hold real weights of its own.
#
# Nothing else may change: not the inputs, the model's buffers, the random generator or grad mode.
# No real result may be computed, since it may be too large to exist.
#
# Hint: where do I begin?
# You do not have to walk the graph yourself. Read `help(ShapeProp)`, and look at the second
# argument of its constructor.
#
# Hint: it fails only on the graph that owns its layers
# If you made the inputs fake yourself, the weights inside the layers are still real. `ShapeProp`
# can make both fake for you.
#
# Hint: grad mode is left changed
# `torch.set_grad_enabled(...)` also works in a `with` statement, and then puts the earlier mode
# back at the end, whatever happened inside.

# %%
from solutions.dynamo_capture import annotate_shapes

# %%
with needs("annotate_shapes"):
    traced_learner = symbolic_trace(SmallCNN())
    annotate_shapes(traced_learner, [torch.zeros(1).expand(10**6, 3, 4096, 4096)])
    show_graph(traced_learner)

# %% [markdown]
# The output of `conv1` alone would take 537 terabytes.
#
# ## Graph breaks
#
# Dynamo knows the shape of each tensor and none of its values. So by default it stops when Python
# needs a value: to choose a branch, to make a number with `.item()`, or to find the length of
# `x[mask]`. It then ends the graph, lets Python run the awkward step, and begins a new graph after
# it. This is a **graph break**. Where do you expect them in this function?

# %%
show_source(clip_and_score)

# %% [markdown]
# `torch._dynamo.explain` counts the graphs, and gives the line and cause of each break.

# %%
logging.getLogger("torch._dynamo").setLevel(logging.ERROR)  # its warning would say the same
explanation = torch._dynamo.explain(clip_and_score)(torch.tensor([3.0, -4.0, 1.0]), 2.0)
print(explanation.graph_count, "graphs")
for reason in explanation.break_reasons:
    print(f"{reason.user_stack[-1].line:28} {reason.reason.splitlines()[0]}")
assert explanation.graph_count == 3

# %% [markdown]
# Two breaks make three graphs: one at `.item()`, and one at the mask, whose result has a shape that
# depends on the data. The two `if`s are not listed, because by then they test plain Python numbers.
# Take away the `.item()`, and the first of them becomes a break.
#
# The results are still right. But a backend sees one piece at a time and cannot optimise across a
# break, and on a GPU each `.item()` makes Python wait for the device to finish.
#
# The repair is to keep the decision inside tensors: compute a mask or a factor, and use it in
# arithmetic whose shapes do not depend on the data. With `fullgraph=True`, a break is an error.


# %%
def flip_broken(x):
    return -x if x.sum() < 0 else x + 1


def flip_repaired(x):
    return torch.where(x.sum() < 0, -x, x + 1)


for function in (flip_broken, flip_repaired):
    try:
        torch.compile(function, backend="eager", fullgraph=True)(torch.ones(3))
        print(f"{function.__name__}: one graph")
        assert function is flip_repaired
    except torch._dynamo.exc.Unsupported as error:
        print(f"{function.__name__}: {str(error).splitlines()[0]}")
        assert function is flip_broken

# %% [markdown]
# There is a price. `torch.where` computes both sides, forwards and backwards, even for the inputs
# that the `if` was there to keep away from one of them.

# %% [markdown] minutes=20
# ### Repair it
#
# Write `clip_and_score` again so that it compiles to exactly one graph, with no break, under
# Dynamo's default settings and without `fullgraph=True`. (That flag also makes Dynamo try harder
# with `.item()` and masks, so a function can pass with it and still break without.) The graph may
# call only PyTorch's own operations.
#
# For a finite `x` of float32 or float64 and any positive `limit`, both results must have the
# original's values, dtypes and **gradients**. Where the original returns `x` itself, you may
# return a copy.
#
# Hint: how do I take a mean without `x[x > 0]`?
# A mean is a sum over a count. You can get both from the mask without selecting anything. Then
# think about a count of zero.
#
# Hint: the values agree and the gradients do not
# `.item()` gives a Python number, which autograd takes for a constant. Your length is a tensor.
# How do you tell autograd to treat a tensor as a constant?
#
# Hint: I get NaN when x is all zeros
# Do not divide by zero and then discard the result. Choose the factor before you multiply, or
# `clamp` the divisor so that the same formula covers both branches.

# %%
from solutions.dynamo_capture import clip_in_one_graph

# %%
with needs("clip_in_one_graph"):
    show_graph(capture(clip_in_one_graph, torch.randn(6), 2.0)[0])

# %% [markdown]
# ## Guards
#
# A graph is right only for inputs like those that it was made from. Dynamo writes down what it
# assumed as **guards**: quick tests on each tensor's dtype and shape, and on any Python value that
# it read. A tensor's contents are never tested, which would mean reading all of it on every call.
# Each function has a cache of graphs with their guards. A call uses any graph whose guards all
# pass, and if there is none, Dynamo **recompiles** and adds one.
#
# Here are the calls from the opening puzzle again, and the guards that they leave behind.
# `L['x']` is the local variable `x`.


# %%
def sine(x):
    return x.sin()


torch.compiler.reset()
compiled = torch.compile(sine, backend="eager")
for rows in (8, 8, 16, 32, 500, 1, 64):
    compiled(torch.zeros(rows, 4))

for number, guards in enumerate(tensor_guards(sine), start=1):
    print(f"graph {number}:", "  and  ".join(guards))
assert len(tensor_guards(sine)) == 3

# %% [markdown]
# The first graph is **static**: it asks for exactly 8 by 4, because exact sizes allow the best
# code. When 16 rows failed that guard, Dynamo concluded that dimension 0 varies, and made it
# **dynamic**. In the second graph its size is a symbol, shown as `None`, which served 32, 500 and
# 64. The width never changed, so it stayed exact.
#
# But a symbol comes with a guard of its own: it is at least 2. A dimension of size 1 broadcasts and
# one of size 0 is empty, so code that is right for 2 and up can be wrong for those. They are always
# compiled as exact sizes. That was the slow call with one row.
#
# `observed_compiles` runs this experiment on any list of shapes. Decide what you expect from each
# line, then run them, and try some lists of your own.

# %%
experiments = [
    [(8, 4), (8, 5), (9, 5), (2, 2)],
    [(8, 4), (1, 4), (9, 4), (1, 4)],
    [(8, 4), (1, 4), (8, 5), (9, 6)],
]
for shapes in experiments:
    compiles = observed_compiles(shapes)
    for shape, compiled_now in zip(shapes, compiles, strict=True):
        print(shape, "COMPILES" if compiled_now else "is cached", end="    ")
    print()

# %% [markdown]
# The third line is the subtle one. The call with one row got a graph of exact sizes, yet Dynamo
# remembered that dimension 0 had varied. The next graph was dynamic in both dimensions, although
# its call was back at 8 rows.

# %% [markdown] minutes=20
# ### Predict the compiler
#
# A newly compiled `sine` is called once for each shape in `shapes`. Return a list that says, for
# each call, whether Dynamo compiles. Work it out from the shapes alone: an answer that runs the
# compiler fails.
#
# You have seen all the rules. The first graph is static. A call compiles only if no graph so far
# accepts it. When it does compile, each dimension whose size differs from the first call's becomes
# dynamic for good. And in the new graph, a dynamic dimension is a symbol unless its size in this
# call is 0 or 1.
#
# The shapes of one list all have the same number of dimensions. No list needs more than eight
# graphs, the limit past which Dynamo gives up and runs new cases as plain Python.
#
# Hint: what should I keep track of?
# Two things: the dimensions that have become dynamic, and the guards of every graph so far. A
# guard can be written as it was printed above, with `None` for "2 or more".
#
# Hint: I predict a compilation too many
# Old graphs stay in the cache, so test the shape against all of them. And bring the dynamic
# dimensions up to date before you write the new graph's guard, not after.

# %%
from solutions.dynamo_capture import predict_compiles

# %% [markdown]
# Here is your prediction for a stream of (batch, length) shapes such as a server might see, beside
# what Dynamo does with it.

# %%
with needs("predict_compiles"):
    stream = [(8, 64), (8, 64), (8, 90), (8, 33), (5, 70), (3, 12), (1, 40), (6, 51), (1, 77)]
    stream += [(4, 1), (2, 30), (7, 1)]
    predicted = torch.tensor(list(predict_compiles(stream))).cumsum(0)
    actual = torch.tensor(observed_compiles(stream)).cumsum(0)
    with chart("Graphs compiled so far", x="shape of each call, in order", y="graphs") as axes:
        axes.step(range(len(stream)), actual, where="post", label="Dynamo")
        axes.plot(range(len(stream)), predicted, "o", label="your prediction")
        axes.set_xticks(range(len(stream)), [f"{b}×{t}" for b, t in stream], fontsize=9)
        axes.set_yticks(range(7))
    assert torch.equal(predicted, actual)

# %% [markdown] minutes=5
# ### Why are parameters inputs?
#
# Dynamo could have stored the values of `SmallCNN`'s weights in the graph as constants. In three
# or four sentences, and in terms of guards, say what would go wrong in training. What does a
# backend lose by getting them as inputs? Think of a model that computes `x @ (2 * self.weight)`.

# %%
from solutions.dynamo_capture import why_parameters_are_inputs

# %% [markdown]
# ## In PyTorch itself
#
# The bytecode interpreter is `InstructionTranslator` in `torch._dynamo.symbolic_convert`.
# `OutputGraph`, in `torch._dynamo.output_graph`, collects the nodes and calls the backend.
# `torch._dynamo.guards` builds the guards, and `torch._dynamo.pgo` remembers which sizes have
# varied. For a model of your own, set `TORCH_LOGS=graph_breaks,recompiles` to have each break and
# each failed guard printed.
#
# We left out the guards on Python values, the new guards that an operation puts on a symbol (a
# `view` may need it to be even), `torch._dynamo.mark_dynamic`, which declares a dimension dynamic
# in advance, and `torch.cond`, which keeps a real branch inside a graph.
#
# So far your backend has only looked at its graph. In lab 02 it changes it.
