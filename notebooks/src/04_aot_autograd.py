# %% [markdown] track="Using the compiler" hours=2 after="02" builds="Compilers for aot_autograd, the statistics of a training step, a list of saved bytes, and a predictor of what is saved"
# # Lab 04: What autograd saves
#
# This lab uses the ideas of labs 01 and 02, and none of your answers. Allow about 2 hours.

# %%
import copy
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._ops import OpOverload
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from course_utils import check, needs, solution
from course_utils.graphs import (
    Partition, calls, capture, count_ops, example_value, partitions, storage_id,
)
from course_utils.graphs.meters import measure
from course_utils.models import GatedBlock, SmallCNN
from course_utils.views import chart, show_code, show_cut, show_source, show_table

_ = torch.manual_seed(0)

# %% [markdown]
# These two functions do the same amount of work: each applies an element-wise operation twelve
# times to a tensor of 1 MB. `measure` reports the most memory that was in use at once.


# %%
def twelve_times(op, x):
    for _ in range(12):
        x = op(x)
    return x


megabyte = torch.randn(250_000, requires_grad=True)
peaks = {op: measure(twelve_times, op, megabyte)[1].peak_bytes for op in (torch.neg, torch.sin)}
for op, peak in peaks.items():
    print(f"{op.__name__}: {peak / 1e6:.0f} MB")
assert peaks[torch.sin] == 6 * peaks[torch.neg]

# %% [markdown]
# The derivative of $-x$ is $-1$, whatever $x$ was. The derivative of $\sin x$ is $\cos x$, so every
# sine keeps its input alive until the backward pass. In a large model these **saved tensors** are
# often most of the memory that training needs.
#
# A Dynamo graph shows none of this, because it has no backward pass. In this lab you will get hold
# of that pass as a graph, list byte by byte what is saved for it, and see a compiler save less.
#
# ## From one graph to two
#
# **aot_autograd** (ahead-of-time autograd) sits between Dynamo and the rest of a backend. It runs
# Dynamo's graph on fake tensors, asks autograd for the gradients, and records both as one **joint
# graph**. Then a **partitioner** cuts that into a forward graph and a backward graph. Our helper
# `partitions` returns all three, for each graph that Dynamo makes.


# %%
def layer(x, w):
    return (x @ w).sin()


x, w = torch.randn(8, 16), nn.Parameter(torch.randn(16, 4))
[part] = partitions(layer, x, w)
show_cut(part)

# %% [markdown]
# The inputs are called **primals**. A **tangent** is the gradient that arrives from whatever used
# the result. The backward nodes are the chain rule written out: multiply by the cosine, then by the
# transpose of `x`. They need two values from the forward side, and those are the ones saved.

# %%
show_code(part.forward)
show_code(part.backward)

# %% [markdown]
# So "saving" is nothing special. The forward graph returns some extra outputs after its real
# results, and the backward graph takes them as inputs. It returns one gradient for each primal,
# with `None` for `x`, which did not ask for one.
#
# The calls have changed too. Tracing happens below Python, where every spelling of an operation has
# become one operator of **ATen**, PyTorch's library of tensor operations. A target such as
# `aten.mul.Tensor` is an `OpOverload`: the operator `mul`, in its version for two tensors. It has a
# `namespace`, and a **schema** that declares its arguments and which of them it writes to.

# %%
for op in (torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor, torch.ops.aten.add.out):
    print(f"{op.namespace}  is_mutable={op._schema.is_mutable!s:5}  {op._schema}")

# %% [markdown]
# On the way, aot_autograd makes two more changes. **Functionalisation** replaces each write, or
# *mutation*, with an operation that returns a new tensor. Here is a write through a view, which
# gave so much trouble in lab 02, before and after.


# %%
def bump_first_row(x):
    y = x * 2
    y[0].add_(1)
    return y


small = torch.randn(2, 3, requires_grad=True)
[functional] = partitions(bump_first_row, small)
show_code(capture(bump_first_row, small)[0])
show_code(functional.forward)
assert "select_scatter" in functional.forward.code and "add_" not in functional.forward.code

# %% [markdown]
# `select_scatter` makes a copy of `y` with the row replaced, and later readers use the copy. Every
# dependency is now an edge.
#
# A write to an *input* cannot simply go, since the caller must see it. By default the new value
# becomes an extra result, which a wrapper copies back after the graph has run. Inductor sets an
# option that keeps the copy in the graph where autograd allows it, as a `copy_` at the end. It can
# then compute the value straight into the input.
#
# The second of the two changes is optional. A **decomposition** rewrites an operator in terms of
# simpler ones, so that a backend has fewer to implement. We will see one in a moment.
#
# ## Your own two compilers
#
# `aot_autograd(fw_compiler=..., bw_compiler=...)` builds a backend for `torch.compile` out of two
# compilers, each a function from a graph to a callable, as in lab 01.
#
# There is one difference. The callable is **boxed**: it takes its inputs as one list, and has the
# attribute `_boxed_call = True` to say so. With ordinary arguments, the caller would hold every
# saved tensor until the whole backward graph had finished. A list can be emptied by the callee, so
# a good compiler can free each tensor as soon as it has been used. `make_boxed_func` only adapts an
# ordinary function to that convention, and frees nothing early.


# %%
def show_ops(half, gm, fake_inputs):
    print(f"  compiling {half}:", *count_ops(gm))
    return make_boxed_func(gm)


compilers = {
    "fw_compiler": partial(show_ops, "forward"),
    "bw_compiler": partial(show_ops, "backward"),
}
for table in ({}, get_decompositions([torch.ops.aten.silu])):
    torch.compiler.reset()
    print("calling, with", len(table), "decompositions")
    y = torch.compile(lambda x: F.silu(x), backend=aot_autograd(**compilers, decompositions=table))(
        small
    )
print("asking for a gradient")
y.sum().backward()

# %% [markdown]
# The second time, SiLU was decomposed, which undoes the pass of lab 02. And the backward graph was
# not compiled until a gradient was first asked for.
#
# A compiler also shows us the two ways to treat a write to an input. Look at what each graph
# returns. The rest of this lab uses the first, which is the default.


# %%
def count_calls(counter, x):
    counter.add_(1)
    return x.sin()


def show_and_note(gm, fake_inputs):
    show_code(gm)
    has_copy.append("aten.copy_.default" in count_ops(gm))
    return make_boxed_func(gm)


has_copy = []
for keep in (False, True):
    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=show_and_note, keep_inference_input_mutations=keep)
    torch.compile(count_calls, backend=backend)(torch.zeros(1), small)
assert has_copy == [False, True]

# %% [markdown] minutes=10
# ### Record both graphs
#
# An `AotRecorder` has two lists, `forwards` and `backwards`, both empty at first. Its two methods
# are compilers for `aot_autograd`. Each appends the graph to its list, and returns a boxed function
# that runs the graph. Instances share nothing.
#
# Hint: where do I begin?
# With `show_ops`. Each method is a compiler like that one, which records instead of printing.
#
# Hint: it works, and one case still fails
# aot_autograd tolerates an ordinary function, with a warning. Did you box both of them?

# %%
from solutions.aot_autograd import AotRecorder

# %% [markdown] minutes=10
# ### Hold it to its promises
#
# We have claimed that these graphs have no writes and call only ATen. Such promises are called
# *invariants*. Write the function that would notice if they did not. For any FX graph, return a
# dictionary with exactly these keys:
#
# - `"calls"`: the number of nodes of the three `call_` kinds, which `calls(gm)` lists;
# - `"in_place"`: how many of them call an `OpOverload` that writes to an argument;
# - `"all_aten"`: whether each of them calls an `OpOverload` of the namespace `"aten"`, or
#   `operator.getitem`, which picks one of an operator's several results.
#
# Hint: `'str' object has no attribute '_schema'`
# In a graph from Dynamo a target may be a Python function or a method's name. Pick out the targets
# that are instances of `OpOverload` first.
#
# Hint: I miss one write
# Names are only a convention. Look again at the three schemas above.

# %%
from solutions.aot_autograd import graph_statistics

# %% [markdown]
# ## Is it the same step?
#
# To compare a compiled step with an eager one, both must start from the same place, and a training
# step changes that place in three ways. It moves the running statistics, it draws random numbers,
# and `backward()` adds to each `.grad`. Two tools help.

# %%
with torch.random.fork_rng():  # puts the random state back at the end
    first = torch.rand(2)
assert torch.equal(first, torch.rand(2))

used, unused = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
print(torch.autograd.grad((3 * used).sum(), [used, unused], materialize_grads=True))
assert used.grad is None

# %% [markdown]
# `torch.autograd.grad` returns the gradients and stores nothing. With `materialize_grads`, a
# parameter that the result does not depend on gets zeros instead of raising an error.

# %% [markdown] minutes=25
# ### Describe a training step
#
# A step is `model(x)`, which returns one tensor, followed by the gradients of that tensor's sum for
# the model's parameters. Run one step compiled through an `AotRecorder`, with the default
# partitioner and no decompositions, and one in eager mode. Return a dictionary:
#
# - `"forward"` and `"backward"`: lists with the `graph_statistics` of each recorded graph, in the
#   order of recording;
# - `"outputs_match"` and `"gradients_match"`: whether the two steps agree, by `torch.allclose` with
#   `rtol` and `atol` of `1e-3`.
#
# The model may have graph breaks, dropout, and unused or frozen parameters. Leave its mode, its
# buffers and its `.grad`s as you found them. Begin with `torch.compiler.reset()`: each call brings
# a new backend, and after eight Dynamo would stop compiling.
#
# The two steps must draw the same random numbers, or dropout alone would make them differ.
#
# Hint: the outputs never match when there is dropout
# Each step must see the same random state. Run each forward pass inside its own `fork_rng`.
#
# Hint: the gradients always match, or the model is changed
# Give each step its own `copy.deepcopy` of the model.
#
# Hint: the list of backward graphs is empty
# Read the recorder's lists after you have asked for the gradients.

# %%
from solutions.aot_autograd import step_statistics

# %%
model, images = SmallCNN(), torch.randn(4, 3, 8, 8)

with needs("step_statistics"):
    step = step_statistics(model, images)
    show_table(["SmallCNN, training", ""], step.items())
    assert step["forward"] == [{"calls": 26, "in_place": 0, "all_aten": True}]
    assert step["backward"] == [{"calls": 36, "in_place": 0, "all_aten": True}]
    assert step["outputs_match"] and step["gradients_match"]

# %% [markdown]
# No call is in place, although this model updates six buffers on every step. Their new values leave
# as results. With Inductor's option, the forward graph would have six calls of `copy_`.
#
# ## Counting the bytes
#
# A `Partition` has the graphs `joint`, `forward` and `backward`, and two more fields. `results` is
# how many of the forward graph's outputs are real results, new values of buffers included (for
# `SmallCNN` it is 7). The rest are saved. `state` lists the positions of the forward graph's inputs
# that are parameters or buffers.
#
# Adding up the sizes of the saved values would be easy, and wrong. Look at what this saves.
# `storage_id` gives a number that two tensors share exactly when they share memory.

# %%
rows, weight = torch.randn(8, 16, requires_grad=True), nn.Parameter(torch.randn(4, 16))
[part] = partitions(lambda x, w: F.linear(x, w).exp()[:2].sin(), rows, weight)
saved = part.forward.graph.output_node().args[0][part.results :]
values = [example_value(node) for node in saved]
ids = [storage_id(value) for value in values]
show_table(
    ["saved node", "shape", "its own bytes", "its storage", "the storage's bytes"],
    [
        (
            node,
            tuple(value.shape),
            value.nbytes,
            "ABCD"[ids.index(key)],
            value.untyped_storage().nbytes(),
        )
        for node, value, key in zip(saved, values, ids, strict=True)
    ],
)
print("inputs:", *part.forward.graph.find_nodes(op="placeholder"), "  state:", part.state)
assert len(set(ids)) == len(ids) - 1

# %% [markdown]
# What occupies memory is a **storage**, the block that a tensor and its views share. `detach` is a
# view of the exponential's result, cut off from autograd, and `slice_1` is another. That one has
# only two rows, and would keep all eight alive on its own. And `t` is a view of the weight, which
# stays in memory whether it is saved or not.
#
# What a step keeps alive is the saved storages that are not the model's own, the batch among them.
# Those are its **activations**.

# %% [markdown] minutes=20
# ### List what is saved
#
# Given the partitions of a program, return a list with a tuple `(name, bytes, kind)` for each
# storage that each forward graph saves, in any order.
#
# - `name` is that of a saved node which holds the storage, and `bytes` is the whole storage's size.
# - `kind` is `"parameter"` if it is the storage of one of the graph's `state` inputs, and otherwise
#   `"activation"`.
# - With dynamic shapes, sizes are saved too: they are not tensors, and are left out. A symbolic
#   number of bytes becomes the number for this call with `int(...)`.
#
# Treat each partition on its own: fake tensors cannot tell us what two graphs share.
#
# Hint: a transposed weight comes out as an activation
# Do not ask whether the saved node is a placeholder. Collect the `storage_id`s of the state inputs,
# and ask whether its storage is among them.
#
# Hint: `'SymInt' object has no attribute 'untyped_storage'`
# Test `isinstance(value, Tensor)` first. A fake tensor passes that test.

# %%
from solutions.aot_autograd import list_saved

# %%
with needs("list_saved"):
    [part] = partitions(model, images)
    listed = sorted(list_saved([part]), key=lambda entry: entry[1])
    count = len(part.forward.graph.output_node().args[0]) - part.results
    title = f"SmallCNN saves {count} values in {len(listed)} storages"
    with chart(title, x="bytes", height=5.2) as axes:
        for kind in ("activation", "parameter"):
            rows = [row for row, entry in enumerate(listed) if entry[2] == kind]
            bars = axes.barh(rows, [listed[row][1] for row in rows], label=kind)
            axes.bar_label(bars, padding=3, fontsize=9)
        axes.set_yticks(range(len(listed)), [name for name, _, _ in listed], fontsize=9)
        axes.margins(x=0.08, y=0.01)
    assert (part.results, count, len(listed)) == (7, 24, 22)

# %% [markdown]
# Seven tensors the size of a feature map account for most of it, and they grow with the batch, as
# the weights do not.
#
# ## Why these tensors?
#
# The default partitioner saves the forward values that the backward nodes read. Those nodes come
# from a formula that somebody wrote for each operator. For an element-wise $y = f(x)$, the formula
# multiplies by $f'(x)$, and calculus gives a rule of thumb. If $f'(x)$ is a constant, nothing is
# saved. If it can be written with $y$ alone, the formula usually saves $y$: the next operation
# often needs $y$ as well, and one storage then serves both. Otherwise it saves $x$.
#
# For example, $y = 1/x$ has the derivative $-1/x^2 = -y^2$, so it saves its result:

# %%
[part] = partitions(lambda x: (x + 1).reciprocal() + 1, small)
show_code(part.forward)
show_code(part.backward)

# %% [markdown]
# PyTorch does not enforce that rule. `x**-1` is the same function, but it uses the formula for any
# power, which reads $x$. `leaky_relu` saves $x$ too, although for a positive slope $y$ has the same
# sign. Eager autograd shows what it saved as attributes of `grad_fn`, where `self` is the input.

# %%
results = small.reciprocal(), small**-1, F.leaky_relu(small)
saves_input = [hasattr(y.grad_fn, "_saved_self") for y in results]
show_table(["", "saves x"], zip(["reciprocal", "x**-1", "leaky_relu"], saves_input, strict=True))
assert saves_input == [False, True, True]

# %% [markdown]
# Eager and compiled steps share these formulas, so they mostly save the same values. They differ
# where tracing picks another operator. On a CPU, eager dropout saves a mask of floats. The traced
# one, `native_dropout`, saves booleans, in a quarter of the bytes.

# %%
[part] = partitions(lambda x: F.dropout(x), small)
[mask] = part.forward.graph.output_node().args[0][part.results :]
dtypes = F.dropout(small).grad_fn._saved_other.dtype, example_value(mask).dtype
print(f"eager saves {dtypes[0]}, and the compiled graph {dtypes[1]}")
assert dtypes == (torch.float32, torch.bool)

# %% [markdown] minutes=15
# ### Predict what is saved
#
# A chain is a list of names of torch functions, applied one after another to a tensor that requires
# a gradient. Value 0 is that tensor, and value `i` is the result of the first `i` functions. Return
# the set of the values that are saved.
#
# The names are `neg`, `abs`, `relu`, `square`, `sqrt`, `exp`, `log`, `sin`, `cos`, `sigmoid` and
# `tanh`. All follow the rule of thumb, where "with $y$ alone" means by arithmetic and comparisons,
# without undoing $f$ through its inverse. Your function may not make a tensor.
#
# Hint: is it the input or the result?
# Write the derivative, and try to remove $x$ from it. For $\sigma$ there is a well-known form. For
# $\sin$, does $y$ tell you the sign of $\cos x$?
#
# Hint: my numbers are off by one
# The function at index `i` of the list takes value `i`, and gives value `i + 1`.

# %%
from solutions.aot_autograd import predict_saved

# %% [markdown]
# ## Saving less
#
# A saved value could be **recomputed** in the backward graph instead, from other values that are
# saved. That is also called *rematerialisation*. Eager autograd cannot weigh that choice, since it
# sees one operation at a time. A partitioner sees the whole joint graph. PyTorch's **min-cut**
# partitioner recomputes only operations that are cheap, and looks for the cut with the least
# traffic to and from memory.
#
# That is not always the cut with the fewest bytes. A value that is in memory anyway, such as an
# input, has only to be read back. One that a fused kernel would never have stored must be written
# first, so its bytes count twice. Parameters are free, and values nearer the backward pass get a
# small discount.


# %%
def three_sines(x):
    return x.sin().sin().sin()


[part] = partitions(three_sines, small, partitioner=min_cut_rematerialization_partition)
show_cut(part)
assert len(part.forward.graph.output_node().args[0]) - part.results == 1

# %% [markdown]
# One tensor is saved in place of three, and the first two sines now run in both graphs.
#
# The user can go further by hand. `checkpoint(f, x)` tells the partitioner to save the inputs of
# `f` and nothing from inside it, however expensive that is to recompute. (If `f` draws random
# numbers, the generator's state is saved too.) We compare the three on half a layer of a
# Llama-style model, and count the multiply-adds in the matrix products of each backward graph too.

# %%
show_source(GatedBlock)

block, tokens = GatedBlock(), torch.randn(4, 64, 64, requires_grad=True)
ways = {
    "default": partitions(block, tokens),
    "min-cut": partitions(block, tokens, partitioner=min_cut_rematerialization_partition),
    "checkpoint": partitions(lambda x: checkpoint(block, x, use_reentrant=False), tokens),
}


def multiply_adds(gm):
    products = gm.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    return sum(example_value(n).numel() * example_value(n.args[0]).shape[1] for n in products)


with needs("list_saved"):
    kept = {
        way: sum(size for _, size, kind in list_saved(parts) if kind == "activation") / 1000
        for way, parts in ways.items()
    }
    work = [multiply_adds(part.backward) / 1e6 for [part] in ways.values()]
    with chart("Activations saved by one block", x="kB saved for backward", height=2.4) as axes:
        labels = [
            f"{k:,.0f} kB; {m:.0f}M multiply-adds" for k, m in zip(kept.values(), work, strict=True)
        ]
        axes.bar_label(axes.barh(list(kept), list(kept.values())), labels, padding=4, fontsize=9)
        axes.invert_yaxis()
        axes.margins(x=0.6)
    assert kept["default"] > kept["min-cut"] > kept["checkpoint"]
    assert work[0] == work[1] < work[2]

# %% [markdown]
# None of this makes a step faster on a CPU with graphs that run one operator at a time. It buys
# memory. With a backend that fuses element-wise operations, min-cut's recomputation is nearly free,
# and can even be quicker than reading the saved tensor back.

# %% [markdown] minutes=5
# ### What does it cost?
#
# From the chart and the block's source, say which kinds of operation min-cut and checkpointing each
# repeat, and how you can tell. Then suppose that the block had dropout in it. What would go wrong
# if the backward graph simply ran that again, like the rest? Four or five sentences are enough.

# %%
from solutions.aot_autograd import what_recomputing_costs

# %% [markdown]
# ## In PyTorch itself
#
# The entry point is `aot_module_simplified` in `torch._functorch.aot_autograd`, and both
# partitioners are in `torch._functorch.partitioners`. Inductor's `compile_fx` calls it much as you
# did, with its own two compilers, a large table of decompositions and min-cut. It also sets
# `keep_inference_input_mutations`, in training too, so its graphs can have a `copy_` into an input.
# At run time the two graphs become the two halves of one `torch.autograd.Function`.
# `TORCH_LOGS=aot_graphs` prints them for any model.
#
# We left out how outputs that are views of inputs are rebuilt, tensor subclasses, and second
# derivatives, which a compiled backward graph does not support. In lab 05 you decide for yourself
# what an operator saves.
