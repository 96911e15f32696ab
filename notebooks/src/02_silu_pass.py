# %% [markdown] track="Writing passes" hours=2 after="01" builds="A rewrite that survives views, writes and grad mode; dead-code elimination; a program that breaks a naive pass"
# # Lab 02: A pass that fuses SiLU
#
# This lab builds on the graphs of lab 01, and needs none of your answers from it. Allow about 2
# hours.

# %%
import copy
import operator
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from course_utils import check, needs, solution
from course_utils.checks.silu_pass import looks_alike, square_lookalikes
from course_utils.graphs import (
    arguments, calls, capture, compare, draws_random, example_value, largest_difference,
    memory_of, nodes_between, spelling, switches_mode, written_by,
)
from course_utils.models import SmallCNN
from course_utils.views import show_code, show_rewrite, show_source, show_table

_ = torch.manual_seed(0)

# %% [markdown]
# The SiLU activation is defined as $\mathrm{silu}(y) = y \cdot \sigma(y)$, where $\sigma$ is the
# sigmoid. Written that way it takes two trips through memory and a temporary tensor, where
# `F.silu` takes one trip. A compiler should make the swap.
#
# Each function below computes `s`, the sigmoid of `y`. We run each with `y * s` as its last line,
# and again with `F.silu(y)`. For which of them does that make no difference?

# %%
def first(y, last_line):
    s = torch.sigmoid(y)
    y.view(-1).sum()
    return last_line(y, s)


def second(y, last_line):
    row = y[0]
    s = torch.sigmoid(y)
    row += 1
    return last_line(y, s)


def third(y, last_line):
    with torch.no_grad():
        s = torch.sigmoid(y)
    return last_line(y, s)


def effect_of_swap(function):
    return compare(
        lambda x: function(x.clone(), lambda y, s: y * s),
        lambda x: function(x.clone(), lambda y, s: F.silu(y)),
        [torch.randn(3, 3, requires_grad=True)],
    )


for function in (first, second, third):
    effect = effect_of_swap(function)
    print(f"With the swap, {function.__name__} {effect or 'is unchanged'}.")
    assert (effect is None) == (function is first)

# %% [markdown]
# Only for the first. The identity holds for numbers, but a program is not a formula: its tensors
# change under it, and its results carry gradients.
#
# `compare` is this course's definition of **behaves as before**, which compiler writers call
# *preserving semantics*. It runs two functions on copies of the same inputs, and compares their
# outputs, dtypes, gradients, writes and random draws.
#
# A function that rewrites a graph is called a **pass**. You will write this one in three steps:
# recognise the pattern, decide whether it is safe, and rewrite. Then you will write the pass that
# cleans up after others, and break a pass of ours.
#
# ## The anatomy of a pass
#
# Here is a complete pass for a similar identity, $1 / \sqrt{x} = \mathrm{rsqrt}(x)$. Every pass in
# the course has its form: it changes a `GraphModule` in place, recompiles it, and returns the
# number of rewrites. `calls(gm)` lists the nodes that call something, and `capture`, as in lab 01,
# returns a function's Dynamo graph with its inputs.


# %%
def rewrite_rsqrt(gm):
    count = 0
    for node in calls(gm):  # a list made now, so that editing the graph does not upset the loop
        if node.target is not operator.truediv or node.args[0] != 1:
            continue
        root = node.args[1]
        if not isinstance(root, Node) or root.target is not torch.sqrt:
            continue
        with gm.graph.inserting_before(node):
            rsqrt = gm.graph.call_function(torch.rsqrt, root.args)
        node.replace_all_uses_with(rsqrt, propagate_meta=True)
        gm.graph.erase_node(node)
        if not root.users:
            gm.graph.erase_node(root)
        count += 1
    gm.recompile()
    return count


gm, inputs = capture(lambda x: x * (1 / torch.sqrt(x + 1)), torch.rand(4))
before = copy.deepcopy(gm)
assert rewrite_rsqrt(gm) == 1
assert compare(before, gm, inputs) is None
show_rewrite(before, gm)

# %% [markdown]
# The match starts at the last node of the pattern and looks back through `args`. Edges run the
# other way too: `node.users` holds the nodes that read this one, and a node can be erased only
# when it has none.
#
# The surgery has four moves. Insert the new node where its arguments already exist. Point the
# old node's users at it, handing over `meta` so that the next pass still finds shapes there. Erase
# what is now unused. Then `recompile`, because `gm.forward` is Python source that was generated
# from the graph, and until it is generated again the old program is the one that runs.
#
# This pass is also naive in two ways. It misses `1 / x.sqrt()`, and it would still fire if `x` were
# changed between the root and the division. We take those in turn.
#
# ## One operation, many spellings
#
# Dynamo records each call the way the user wrote it, so one operation has many **spellings**. To
# reduce them to one is called *canonicalisation*.


# %%
def spellings(a, b):
    return a * b, torch.mul(a, b), a.mul(b), torch.multiply(other=b, input=a), a.sigmoid()


gm, _ = capture(spellings, torch.randn(2), torch.randn(2))
rows = [(n.op, spelling(n), n.args, n.kwargs, arguments(n)) for n in calls(gm)]
show_table(["op", "calls", "args", "kwargs", "arguments(node)"], rows)
targets = [node.target for node in calls(gm)]
assert targets == [operator.mul, torch.mul, "mul", torch.multiply, "sigmoid"]

# %% [markdown]
# Four products have four different targets, which the assertion lists. That of a function call is
# the function, and that of a method call is the method's name, a string.
#
# The operands may be in `args` or in `kwargs`. The last column is a helper for that:
# `arguments(node)` gives a call's arguments by name, however they were passed. It raises an error
# for a call whose signature it does not know, so look at the target first.

# %% [markdown] minutes=15
# ### Recognise the pattern
#
# `match_silu` may be given any node of a graph. If the node is a product of some node `y` and the
# sigmoid of that same node, in either order, return `(y, sigmoid)`. Otherwise return `None`.
#
# - A product is `*`, `torch.mul`, `torch.multiply`, or the method `mul` or `multiply`.
# - A sigmoid is `torch.sigmoid`, `F.sigmoid`, `torch.special.expit`, or the method `sigmoid`.
# - Operands may be passed by position or by keyword, and those of a product may be plain numbers.
# - In-place forms (`*=`, `mul_`, `sigmoid_`) are different operations, and do not match.
# - Nor does a layer or an input that merely has the name `mul` or `sigmoid`.
#
# Do not ask yet whether the rewrite would be safe.
#
# Hint: my code is turning into a long chain of conditions
# The target of a method call is a string, and that of a function call is the function. One tuple
# can hold both kinds, and `in` tests them all.
#
# Hint: `'int' object has no attribute 'target'`
# In `2 * s`, one operand is the number 2. Ask `isinstance(operand, Node)` first.
#
# Hint: it fails when both operands are sigmoids
# `y` may be a sigmoid itself. Do not settle on the first operand that is one: try both ways of
# assigning the roles, and accept the one in which the sigmoid's input `is` the other operand.

# %%
from solutions.silu_pass import match_silu

# %% [markdown]
# ## What the edges do not show
#
# The graph of the second function from the opening has a perfect match in it.

# %%
gm, _ = capture(lambda y: second(y, operator.mul), torch.randn(3, 3))
show_code(gm)

# %% [markdown]
# The sigmoid and the product read the same node. Between them is a write whose result nobody
# uses, to a node that is not `y`. No edge joins that write to the pattern, yet it changes what the
# product reads, because `row` is a **view**: a second tensor on the same memory.
#
# So a Dynamo graph is not **functional**. A node names a tensor, and the tensor's contents depend
# on when you look. Our `F.silu(y)` will stand where the product stood, so it will compute the
# sigmoid later than the program did. That is safe only if nothing relevant happens in between.
#
# What a node does besides returning a value is called an **effect**, or *side effect*. PyTorch
# calls a write a *mutation*, and tensors that share memory *aliases*. These helpers report them:
#
# | Helper | Tells you |
# |---|---|
# | `written_by(node)` | the nodes that it writes to: by `add_`, `+=`, `x[i] = v`, `out=`, `inplace=True` and so on |
# | `memory_of(node)` | a name for the memory that holds its tensor; a view has the name of its base |
# | `switches_mode(node)` | whether it turns grad mode or autocast on or off |
# | `draws_random(node)` | whether it advances the random generator |
# | `nodes_between(a, b)` | the nodes that run after `a` and before `b` |
# | `example_value(node)` | its fake tensor, from `meta`, with the shape and dtype |


# %%
def eventful(x, other):
    y = x + 1
    row = y[0]
    row.mul_(2)
    with torch.no_grad():
        torch.exp(y, out=other)
    return F.dropout(y)


gm, _ = capture(eventful, torch.randn(3, 3), torch.randn(3, 3))
helpers = [memory_of, written_by, switches_mode, draws_random]
rows = [(node.name, *(helper(node) or "" for helper in helpers)) for node in gm.graph.nodes]
show_table(["node", *(helper.__name__ for helper in helpers)], rows[:-1])

# %% [markdown]
# `mul_` writes to `row`, and the memory of `row` is called `y`. Fake tensors hold no data, but they
# do keep track of which of them would share it, and that is where `memory_of` looks.
#
# A node with no example value, such as a mode switch, is counted with the inputs, to be safe. And
# notice that the two inputs share that one name. They were separate tensors when Dynamo captured
# the graph. A guard says that they must stay two objects, but none says that they may not overlap:

# %%
graphs = []
torch.compiler.reset()
compiled = torch.compile(lambda a, b: a.add_(1) * b, backend=lambda gm, _: graphs.append(gm) or gm)
base = torch.zeros(3)
print("separate:   ", compiled(torch.zeros(3), torch.zeros(3)))
print("overlapping:", compiled(base, base[:]))
assert len(graphs) == 1

# %% [markdown]
# The same graph ran both times, and the second time the write to `a` changed `b`. Where a compiler
# cannot prove two things apart, it has to assume that they may be the same.
#
# One more trap has nothing to do with time. The two forms do not accept the same dtypes.

# %%
whole = torch.arange(3)
print(whole * torch.sigmoid(whole))
try:
    F.silu(whole)
except RuntimeError as error:
    print(error)
else:
    raise AssertionError("F.silu now takes integers")

# %% [markdown] minutes=15
# ### Decide whether it is safe
#
# You are given the three nodes of a match. Return `False` if the dtype of `y` rules out `F.silu`,
# or if some write could make `F.silu(y)`, in the product's place, differ from the product. Work out
# which writes those are, going by `memory_of`: caution is not free, and any other write must not
# stop the rewrite.
#
# For simplicity, also return `False` if a mode is switched between the two halves, or if either of
# them has an `out=`. Otherwise return `True`.
#
# Hint: a write through a view gets past me
# `y in written_by(node)` compares nodes. Compare their memory instead, and remember that the
# product reads two tensors.
#
# Hint: how do I see `out=`?
# It is a write like any other, made by the sigmoid or the product itself. They are not among the
# nodes between, so ask about them separately.

# %%
from solutions.silu_pass import safe_to_fuse

# %% [markdown] minutes=15
# ### Rewrite
#
# Put the steps together. Replace each product that matches and is safe with a call of `F.silu`,
# recompile, and return the number of products replaced.
#
# - Erase the sigmoid if nothing else uses it. If something does, it stays, and the product is
#   still replaced.
# - The new node keeps the product's `meta`.
# - The graph behaves as before, and effects that have nothing to do with the pattern survive.
#
# Hint: where do I begin?
# With `rewrite_rsqrt`. Your two functions take the place of its two conditions.
#
# Hint: an unrelated write or random draw disappears
# Did you call `eliminate_dead_code()`? The next section shows what it does. Erase just the nodes
# that you made unnecessary.

# %%
from solutions.silu_pass import rewrite_silu

# %% [markdown]
# A backend can now run your pass on a real model, inside `torch.compile`.

# %%
with needs("rewrite_silu"):
    history = []

    def silu_backend(gm, example_inputs):
        history.append((copy.deepcopy(gm), rewrite_silu(gm), gm))
        return gm.forward

    torch.manual_seed(0)
    model, images = SmallCNN().eval(), torch.randn(4, 3, 8, 8)
    result = torch.compile(model, backend=silu_backend)(images)
    [(before, rewrites, after)] = history
    error = largest_difference(result, model(images))
    print(f"{len(history)} graph, {rewrites} SiLU rewrites, largest difference {error:.1g}")
    show_rewrite(before, after)
    assert rewrites == 2 and error < 1e-6

# %% [markdown]
# The results agree to within rounding, which is all that a rewrite can promise. Do not expect
# this model to run visibly faster, since its time goes into the convolutions. What you have saved
# is one tensor the size of an activation for each rewrite, and a trip through memory to fill it.
#
# ## Dead code
#
# Passes leave unused nodes behind, so compilers run a clean-up called **dead-code elimination**.
# FX has one. It erases each node that has no users, unless `node.is_impure()` says that the node
# has an effect. Here it is on a function whose first three lines all matter.


# %%
def three_effects(x, y):
    x.add_(1)
    F.relu(y, inplace=True)
    F.dropout(x)
    return x + y + torch.rand(4)


gm, inputs = capture(three_effects, torch.randn(4), torch.randn(4))
before = copy.deepcopy(gm)
gm.graph.eliminate_dead_code()
gm.recompile()
show_code(gm)
print("It now", compare(before, gm, inputs))
assert len(calls(gm)) == len(calls(before)) - 3

# %% [markdown]
# All three are gone. `is_impure()` is right when it says yes: it knows placeholders, the output,
# grad mode, and the nodes that Dynamo makes of `assert` statements on tensors. But it misses
# most writes and some random draws, as Dynamo spells them.
#
# We could keep every node that writes. That is safe, and too timid: a write to a scratch tensor
# that nobody reads is dead too, and so is all that went into it.
#
# It is easier to find what is **live**, as a garbage collector does. Start from the nodes that
# must stay whatever happens. A live node needs its arguments, and it needs the writes to its
# memory. Follow both kinds of need until nothing new turns up, and what you never reached is dead.
# We keep even the writes that come after the last read, since the backward pass may read again.

# %% [markdown] minutes=25
# ### Eliminate dead code, and only that
#
# Erase every node that is not live, recompile, and return the number erased. A node is live if:
#
# - `node.is_impure()` is true, or it draws random numbers or switches a mode; or
# - a live node has it as an argument; or
# - it writes to the memory of a live node. Placeholders are live, so this covers writes to inputs.
#
# Leaving it to FX's `Graph.eliminate_dead_code()`, with no test of your own, or to `tidy`, earns
# nothing.
#
# Hint: how do I find the writes that a node needs?
# Go through the graph once beforehand, and build a dictionary from each name of memory to the
# nodes that write to it.
#
# Hint: one walk through the graph is not enough
# A write can make another write live. Keep a list of nodes still to visit and a set of those
# marked live. Visiting a node adds its `all_input_nodes` and its memory's writers to the list.
#
# Hint: "Tried to erase Node but it still had users"
# A dead node can have dead users. In which order can you always erase?

# %%
from solutions.silu_pass import remove_dead_code

# %%
with needs("remove_dead_code"):

    def untidy(x):
        total = torch.zeros_like(x)
        scratch = x.exp()
        scratch.mul_(2)
        total[0].add_(1)
        return total

    gm, inputs = capture(untidy, torch.randn(2, 3))
    before = copy.deepcopy(gm)
    remove_dead_code(gm)
    show_rewrite(before, gm)

# %% [markdown]
# Neither `mul_` nor `add_` has an arrow leaving it. One was dead and the other was not, and no count
# of users could have told them apart.
#
# ## Think like the bug
#
# A pass that changes what a program does has **miscompiled** it. The surest way to review a pass
# is to try to write such a program.
#
# The pass below turns `a * a` into `torch.square(a)`. Its author noticed that people also write
# `(x + 1) * (x + 1)`, where the operands are two different nodes, and was pleased to catch that
# too.

# %%
show_source(looks_alike)
show_source(square_lookalikes)

gm, inputs = capture(lambda x: (x + 1) * (x + 1), torch.randn(3))
before = copy.deepcopy(gm)
assert square_lookalikes(gm) == 1
assert compare(before, gm, inputs) is None

# %% [markdown] minutes=10
# ### Break it
#
# Write a program that `square_lookalikes` miscompiles. It is called with a small square matrix of
# floats, once without `requires_grad` and once with, and one miscompile is enough. It must compile
# to one graph, use its argument, and use no tensor from outside.
#
# Its graph must behave like the function itself when left alone, and also after a pass that
# rewrites only a node times itself. After `square_lookalikes`, it must behave differently.
#
# Hint: the pass finds nothing to rewrite
# It needs a `*` whose two operands are the same call, on the same arguments, made twice.
#
# Hint: it rewrites, and does no harm
# The pass assumes that a call's result depends only on which nodes it is given. This lab has shown
# three kinds of effect, and each of them makes this false.

# %%
from solutions.silu_pass import break_squares

# %%
with needs("break_squares"):
    gm, inputs = capture(break_squares, torch.randn(4, 4))
    before = copy.deepcopy(gm)
    square_lookalikes(gm)
    show_rewrite(before, gm)
    print("After the pass, the graph", compare(before, gm, inputs) or "behaves as before")

# %% [markdown]
# A machine can do such hunting too. `find_miscompile` is a **fuzzer**: it writes small programs
# around the pattern of a pass, with writes, views and odd dtypes thrown in, and compares each with
# eager. If one differs, it shrinks that program and prints it, ready to paste into a cell. It works
# on your own passes, and no mark depends on it. Without `most_programs` it goes on for 20 seconds.
# To find nothing is no proof.

# %%
from course_utils import find_miscompile

with needs("rewrite_silu", "remove_dead_code"):
    for a_pass in (rewrite_silu, remove_dead_code):
        print(find_miscompile(a_pass, most_programs=40))

# %% [markdown] minutes=5
# ### When in doubt
#
# `safe_to_fuse` refuses some rewrites that would have been harmless. Why is that the right way for
# a pass to be wrong? Now suppose that an earlier stage had turned every write into an operation
# that returns a new tensor. Name a part of `safe_to_fuse` that you could delete, and one that you
# could not. Four or five sentences are enough.

# %%
from solutions.silu_pass import why_passes_decline

# %% [markdown]
# ## In PyTorch itself
#
# That earlier stage exists. It is called functionalisation, it is part of `aot_autograd` (lab 04),
# and it also reduces all the spellings to one. Most of Inductor's rewrites run after it, declared
# as patterns with `torch._inductor.pattern_matcher`. The few that run on Dynamo's graph, as yours
# does, are in `torch._inductor.fx_passes.pre_grad`, and they face all that you met here.
#
# Inductor has no need of this particular pass. It goes the other way, breaks `silu` into simpler
# operations, and fuses any chain of element-wise operations into one loop. A rewrite like yours
# pays in a backend that calls a library of ready-made kernels.
#
# We left out tensor hooks and tensor subclasses, which can observe an intermediate value that a
# pass removes. In lab 03 you will rewrite with algebra, and assemble passes into a backend.
