# %% [markdown] track="Writing passes" hours=2.5 after="04" builds="A min-cut partitioner for aot_autograd, and one that meets a memory budget"
# # Lab 08: Save it or compute it again
#
# This lab uses the ideas of lab 04, and none of your answers from it. Allow about 2.5 hours.

# %%
import math
from collections.abc import Callable, Collection, Sequence
from itertools import combinations
from typing import Any

import networkx as nx
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node

from course_utils import check, needs, solution
from course_utils.checks.partitioner import difference_under, save_inputs_and_draws
from course_utils.graphs import calls, compare, example_value, partitions, storage_id
from course_utils.labs.partitioner import (
    bytes_kept, costs, gradient_nodes, is_size, is_tangent, multiply_adds, split_joint, storage_bytes,
)
from course_utils.models import GatedBlock
from course_utils.views import chart, show_code, show_cut, show_source, show_table

Halves = tuple[GraphModule, GraphModule]
_ = torch.manual_seed(0)

# %% [markdown]
# In lab 04, `aot_autograd` traced the forward and backward passes as one **joint graph**, and a
# **partitioner** split it in two halves, the *forward graph* and the *backward graph*. Whatever the
# backward half needs from the forward half is saved, and waits in memory until then. In a deep
# model that is most of the memory that training uses.
#
# Here is a small function, and three lists of tensors to save for it. All three give the right
# gradients, because the backward half computes again whatever it was not given. `split_joint` makes
# the halves from such a list, with PyTorch's `_extract_fwd_bwd_modules`. `partitions` compiles a
# function with a partitioner, and hands us the graphs. `costs` gives the bytes kept and the
# multiply-adds repeated.


# %%
def wave(x, y):
    return (x + y).sin().sin()


def saving(*names):
    def partition(joint, inputs, *, num_fwd_outputs, **options):
        return split_joint(joint, [n for n in joint.graph.nodes if n.name in names], num_fwd_outputs)

    return partition


x, y = torch.randn(2, 500, 500).unbind()
x, y = x.clone().requires_grad_(), y.clone().requires_grad_()
choices = {
    "what autograd saves": ("add", "sin"),
    "the inputs, as a checkpoint does": ("primals_1", "primals_2"),
    "something in between": ("add",),
}
rows = []
for label, names in choices.items():
    [part] = partitions(wave, x, y, partitioner=saving(*names))
    rows.append((label, ", ".join(names), costs(part)[0] / 1e6, len(calls(part.backward))))
show_table(["", "saved", "MB", "calls in backward"], rows)
assert [row[2] for row in rows] == [2, 2, 1]

# %% [markdown]
# Recomputing everything saves no memory at all here, and the best choice is at neither end. With
# hundreds of nodes we cannot try every list. But the best one can be found exactly, and quickly, by
# an algorithm from the 1950s. You will build that partitioner, plug it into `aot_autograd`, and
# then teach it to meet a memory budget.
#
# ## What has to wait
#
# This is the joint graph of `wave`. The **primals** are the function's inputs, and the **tangents**
# are the gradients of its results, which arrive only when the backward pass starts. Its outputs are
# the results and then the gradients.

# %%
[part] = partitions(wave, x, y)
show_code(part.joint)

# %% [markdown]
# Look at the two cosines. They come from the derivative, but they use no tangent, so either half
# could compute them. The only nodes with no choice are those that depend on a tangent. We will call
# them the **backward nodes**, and all the others **forward nodes**.

# %% [markdown] minutes=10
# ### Find the backward nodes
#
# Return the set of the tangents and of all the calls that depend on one, directly or through other
# nodes. The output node is not in it. `is_tangent(node)` recognises a tangent, by its name.
#
# Calling PyTorch's `classify_nodes` earns nothing.
#
# Hint: do I need a graph search?
# A graph lists each node after its inputs. Go through it once, and ask of each call whether you
# have already marked one of its inputs.
#
# Hint: a node whose inputs are in a list is missed
# `node.args` may nest. `node.all_input_nodes` is flat.

# %%
from solutions.partitioner import backward_nodes

# %% [markdown]
# ## What may run twice
#
# Running a forward node again is right only if it gives the same result. Let us save just the input
# of a dropout, and see.

# %%
ones = torch.ones(10_000, requires_grad=True)
torch.compiler.reset()
backend = aot_autograd(fw_compiler=lambda gm, _: make_boxed_func(gm), partition_fn=saving("primals_1"))
dropped = torch.compile(lambda x: F.dropout(x * 1), backend=backend)(ones)
(gradient,) = torch.autograd.grad(dropped.sum(), ones)
wrong = (gradient != dropped).float().mean()
print(f"The gradient should equal the result. It differs in {wrong:.0%} of the elements.")
assert wrong > 0.4

# %% [markdown]
# There is no error, and the gradient even looks like a dropout mask. It is just another one. Random
# ops must never run twice, and each ATen op carries **tags** that say whether it is one.

# %%
aten = torch.ops.aten
ops = [aten.native_dropout.default, aten.poisson.default, aten.sin.default]
show_table(["op", "tags"], [(op, ", ".join(tag.name for tag in op.tags)) for op in ops])
assert [torch.Tag.nondeterministic_seeded in op.tags for op in ops] == [True, True, False]

# %% [markdown]
# The other question is cost. A pointwise op, a view or a sum does a few operations for each
# element. A matrix product, or *matmul*, does as many as its inner dimension is long, often
# thousands. So to begin with we call the first kind free, and forbid the second.
# `multiply_adds(node)` gives the work of a matrix product or a convolution, and 0 for any other
# node. Later we will allow chosen products.

# %% [markdown] minutes=10
# ### Decide what may be recomputed
#
# Given a forward node, return `False` for an input (a placeholder), for a random op, and for a node
# that does multiply-adds and is not in `products`. Return `True` for any other.
#
# Hint: `'builtin_function_or_method' object has no attribute 'tags'`
# Not every target is an ATen op. `getitem` takes apart the tuple that some of them return.
#
# Hint: should a `getitem` of a random op be refused?
# It need not be. Running it again would need the tuple, and the op that makes the tuple is refused.

# %%
from solutions.partitioner import may_recompute

# %% [markdown]
# ## What saving costs
#
# As you saw in lab 04, saving a tensor keeps its whole **storage** alive: one row of a matrix costs
# as much as the matrix, and an expanded vector no more than the vector. A parameter is in memory in
# any case, so saving it costs nothing. And only tensors can be saved, not the tuples that hold
# them.
#
# The cases all have static shapes. But once your model meets a second batch size, the graph also
# has nodes whose values are symbolic sizes, as in lab 18. Such a node must cost 0, or no cut
# exists. For no marks, you can allow for that: `is_size(node)` finds them, and
# `storage_bytes(value)` gives the bytes at the sizes that were traced.

# %% [markdown] minutes=10
# ### Price a node
#
# Return the bytes of the storage of `example_value(node)`. If that is the storage of one of the
# nodes in `parameters`, return 0. If the value is not a tensor, return `math.inf`, or 0 for a size.
# `storage_id(tensor)` is equal for tensors that share a storage.
#
# Hint: how do I get at the storage?
# `value.untyped_storage().nbytes()` is its size.
#
# Hint: a transposed weight is not free
# It is another node than the parameter. Compare storages, not nodes.

# %%
from solutions.partitioner import saving_cost

# %% [markdown]
# ## The minimum cut
#
# Which sets of nodes are enough to save? Take a value that a backward node reads. If it is not
# saved it must be computed again, so its own inputs must be at hand, and so on upwards. That fails
# only if the trail reaches a node that may not be recomputed, without meeting a saved one. So:
#
# > A set is enough exactly when every path from a node that may not be recomputed to a backward node
# > contains a member of the set.
#
# We want the cheapest set that blocks all those paths. That is nearly a textbook problem. In a
# **flow network**, edges have **capacities**, and there are two special vertices, the **source**
# and the **sink**. A **cut** is a set of edges that blocks every path from one to the other, and a
# **minimum cut** has the least total capacity. networkx finds one, and never cuts an edge that has
# no capacity.

# %%
pipes = nx.DiGraph([("source", "a"), ("d", "sink")])
for start, end, capacity in (("a", "b", 5), ("a", "c", 1), ("b", "d", 2), ("c", "d", 4)):
    pipes.add_edge(start, end, capacity=capacity)
total, (before, after) = nx.minimum_cut(pipes, "source", "sink")
print(total, sorted(before), sorted(after))
assert total == 3

# %% [markdown]
# It returns the vertices on each side. Here the edges from `a` to `c` and from `b` to `d` cross.
#
# One thing does not fit: a cut removes edges, and we pay for nodes. If each edge of the graph
# carried its tensor's cost, a tensor with three readers would be paid for three times. The remedy
# is to make each node into *two* vertices, with one edge between them:
#
# ```
# its inputs ──▶ (node, "in") ──── cost ────▶ (node, "out") ──▶ its readers
# ```
#
# Every path through the node uses that edge, and no other edge has a capacity. To cut it is to save
# the node.

# %% [markdown] minutes=25
# ### Build the network
#
# Return an `nx.DiGraph` with the vertices `"source"` and `"sink"`, and for each forward node an
# edge from `(node, "in")` to `(node, "out")` whose capacity is `cost(node)`. Add the other edges so
# that a cut is a set that is enough to save, where `recomputable(node)` says what may run again.
# Use the `recomputable` and `cost` that you are given, and not your `may_recompute` and
# `saving_cost`.
#
# The backward half needs the values that backward nodes read. It also needs whatever it returns,
# which is `gradient_nodes(joint, results)`, where `results` is the number of the function's
# results. Now and then a gradient is a forward node. Being a result is no reason to save a value.
#
# The output node is not a forward node: leave it out of the network.
#
# Hint: which edges do I add?
# Three kinds: along the graph's own edges between forward nodes; from the source to whatever may
# not run again; and to the sink from whatever the backward half needs.
#
# Hint: "no edge that can be cut"
# An input may not be recomputed, but it may be saved. So does the source lead to its `"in"` or to
# its `"out"`? Ask the same about the sink.
#
# Hint: the cut costs too much
# The output node is not a forward node. If the results lead to the sink, they count as needed.

# %%
from solutions.partitioner import flow_network

# %% [markdown]
# `aot_autograd` takes a partitioner as `partition_fn`. It calls it with the joint graph, example
# inputs, and some keywords. `num_fwd_outputs` is the number of results, and
# `static_lifetime_input_indices` has the positions of the placeholders that are parameters or
# buffers. It wants the two halves back, and `split_joint(joint, saved, num_fwd_outputs)`, which you
# saw at the start, makes them.

# %% [markdown] minutes=15
# ### The partitioner
#
# Put your functions together: build the network with `may_recompute` and `saving_cost`, cut it, and
# return the two halves. `products` is for `may_recompute`, and the placeholders at
# `static_lifetime_input_indices` are the `parameters` of `saving_cost`. Ignore `inputs` and
# `options`.
#
# Calling PyTorch's `min_cut_rematerialization_partition` or `default_partition` earns nothing. Nor
# does its `solve_min_cut`.
#
# Hint: which nodes are saved?
# Those whose own edge crosses the cut: one end is on the source's side, and the other is not.
#
# Hint: my functions take two arguments, and the network passes one
# Wrap them in lambdas. `joint.graph.find_nodes(op="placeholder")` lists the inputs in order.

# %%
from solutions.partitioner import min_cut_partition


# %% [markdown]
# Here is your cut of `wave` with a dropout at its end, and a check of its gradients against eager.


# %%
def noisy_wave(x, y):
    return F.dropout(wave(x, y))


with needs("min_cut_partition"):
    [part] = partitions(noisy_wave, x, y, partitioner=min_cut_partition)
    show_cut(part)

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=lambda gm, _: make_boxed_func(gm), partition_fn=min_cut_partition)
    assert compare(noisy_wave, torch.compile(noisy_wave, backend=backend), [x, y]) is None
    assert costs(part) == (1_250_000, 0)

# %% [markdown]
# It saves the sum, and the mask at one byte an element. The first sine now runs in both halves.
#
# **A good place to stop.** You have a working partitioner. What is left is to meet a budget, and to
# break a careless partitioner.
#
# ## A budget
#
# When a model still does not fit, products have to be repeated too. Each one that we allow frees
# some bytes for some work, and we want enough bytes for the least work. That is a **knapsack
# problem**, and the obvious greedy rules get it wrong. Suppose that three products hold 2, 3 and 4
# MB, with work in proportion. To free 5 MB, taking the largest first repeats 7 units of work where
# 5 would do. To free 4 MB, taking the smallest first repeats 5 where 4 would do.
#
# The bytes do not even add up simply, since allowing one product can move the whole cut. But a
# block has only a few products, so we can afford to ask the cut about each set of them.
# `bytes_kept(forward, results, state)` weighs the answer: give it the forward half,
# `num_fwd_outputs` and `static_lifetime_input_indices`.

# %% [markdown] minutes=20
# ### Meet the budget
#
# `within_budget(budget)` returns a partitioner. Its partition keeps at most `budget` bytes, and of
# all that do, it repeats the fewest multiply-adds, exactly. If there is none, the partitioner
# raises a `ValueError`, which `torch.compile` will wrap in an error of its own. You may assume that
# the forward pass has at most eight products.
#
# Calling PyTorch's `min_cut_rematerialization_partition` or `default_partition` earns nothing. Nor
# does its `solve_min_cut`.
#
# Hint: which products can I choose from?
# The nodes that do multiply-adds and are not backward nodes. `itertools.combinations` gives their
# subsets, one size at a time. Do not forget the empty one.
#
# Hint: do I have to try them all?
# Sort them by their total work. The first that fits is then the best.

# %%
from solutions.partitioner import within_budget

# %% [markdown]
# Now for the block from lab 04: RMSNorm, then a SwiGLU network with three products. We sweep your
# budget, and beside it PyTorch's own setting, `activation_memory_budget`, which runs from 0 to 1.

# %%
block, tokens = GatedBlock(), torch.randn(4, 64, 64, requires_grad=True)


def point(**how):
    [part] = partitions(block, tokens, **how)
    return costs(part)[0] / 1000, 2 * sum(map(multiply_adds, calls(part.backward))) / 1e6


with needs("within_budget"):
    default, swept = point(), []
    for fraction in (1.0, 0.7, 0.4, 0.0):
        with torch._functorch.config.patch(activation_memory_budget=fraction):
            swept.append(point(partitioner=min_cut_rematerialization_partition))
    yours = [point(partitioner=within_budget(kB * 1000)) for kB in (100, 400, 1000)]

    title = "Memory against work, for one block"
    with chart(title, x="kB saved for backward", y="MFLOPs in backward's products") as axes:
        axes.step(*zip(*yours, strict=True), "o-", where="post", label="within_budget")
        axes.plot(*zip(*swept[1:], strict=True), "x", markersize=10, label="torch, budget below 1")
        axes.plot(*swept[0], "D", label="torch's min-cut")
        axes.plot(*default, "s", label="default partitioner")
        axes.set_xlim(left=0)
    for name, (kB, _) in (("torch's min-cut", swept[0]), ("your min-cut", yours[-1])):
        print(f"{name} keeps {1 - kB / default[0]:.0%} less than the default")
    assert yours[-1][0] < swept[0][0] < default[0] and yours[-1][1] == default[1]

# %% [markdown]
# Your line is the **Pareto frontier**: no partition lies below it or to its left. (A multiply-add
# counts as two floating-point operations, or FLOPs.) Along the bottom, memory is freed with no
# product repeated. Each step up repeats one of the two wide products. The third is never needed
# again.
#
# Your min-cut keeps fewer bytes than PyTorch's, which is no oversight. PyTorch recomputes an
# op only where it expects Inductor to fuse it, so that the step gets no slower. Given a budget, it
# drops that caution, and its choices fall on your line or close to it.
#
# ## A careless partitioner
#
# This one skips the cut, and recomputes all that it can. Its author did know about randomness.

# %%
show_source(save_inputs_and_draws)
for program in (lambda x: F.dropout(x.sin()), lambda x: x * torch.randn_like(x)):
    assert difference_under(save_inputs_and_draws, program, torch.randn(8, 8).requires_grad_()) is None

# %% [markdown] minutes=10
# ### Spoil its gradients
#
# Write a function of one 8 by 8 matrix, which Dynamo captures as one graph. Compiled with the
# default partitioner it must agree with eager. With `save_inputs_and_draws` it must not.
#
# Hint: where do I start?
# Compare its test for randomness with yours. The table of tags above has a lead.
#
# Hint: I have an op that it misses, and the gradients are still right
# The backward pass repeats only what it needs. Does the derivative of your function contain the
# draw?

# %%
from solutions.partitioner import break_recomputation

# %%
with needs("break_recomputation"):
    square = torch.randn(8, 8, requires_grad=True)
    show_cut(partitions(break_recomputation, square, partitioner=save_inputs_and_draws)[0])
    print("Compiled, it", difference_under(save_inputs_and_draws, break_recomputation, square))

# %% [markdown] minutes=5
# ### What does the cut ignore?
#
# By the chart, your min-cut frees memory for no extra work. Give one reason why a training step
# could still be slower with it, and one why the step's peak memory could fall by less than the
# chart suggests. When does each stop mattering? Four or five sentences are enough.

# %%
from solutions.partitioner import what_the_cut_ignores

# %% [markdown]
# ## In PyTorch itself
#
# `min_cut_rematerialization_partition`, in `torch._functorch.partitioners`, is what Inductor uses.
# Its `solve_min_cut` builds the same network of in and out vertices, and calls the same networkx
# function. Its capacities estimate memory traffic and not only size, and it has many more rules
# about what may be recomputed. Under a budget, `choose_saved_values_set` solves the knapsack
# problem approximately, since a whole model has too many products to try every set.
#
# A step may also overwrite an input, as batch norm does its statistics. To recompute from such an
# input would be wrong, so `split_joint` saves a copy of it, which your cut does not count.
#
# The partitioner sees only single ops. In lab 09 you will make an operator that carries a whole
# subgraph through it in one piece.
