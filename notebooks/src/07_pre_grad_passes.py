# %% [markdown] track="Writing passes" hours=3 after="03, 04" builds="Seeded dropout from a table, sinking a `cat`, permute fusions, a driver, and a program that PyTorch miscompiles"
# # Lab 07: Inductor's first passes
#
# This lab uses the ideas of labs 02 to 04, and none of your answers from them. Allow about 3 hours:
# two for the exercises, and one for reading. A break is marked near the middle.

# %%
import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._inductor.fx_passes import pre_grad
from torch.fx import GraphModule, Node, Transformer, symbolic_trace

from course_utils import check, needs, solution
from course_utils.checks.pre_grad_passes import Replacing, sink_carelessly
from course_utils.graphs import (
    arguments, calls, capture, compare, count_ops, draws_random, example_value, has_hooks,
    nodes_between, op_name, propagate_shapes, switches_mode, written_by,
)
from course_utils.graphs.meters import measure, ops_run_on
from course_utils.labs.pre_grad_passes import (
    SEEDED, SeededDropout, Step, WithRelu, fuse_relu_into_onednn, linear_then_swap, philox_rand,
    seeded_dropout, swap_then_linear, swap_then_matmul,
)
from course_utils.models import as_if_trained
from course_utils.requirements import Requirement, shortfall
from course_utils.views import chart, show_code, show_rewrite, show_source, show_table

Table = Mapping[Any, Callable[..., Any]]
_ = torch.manual_seed(0)

# %% [markdown]
# Dropout has to remember which elements it dropped, so that the backward pass can drop the same
# ones. Here are PyTorch's version and one of ours, and what each keeps in memory besides its
# result. `measure` uses a `TorchDispatchMode` to count the bytes that a call allocates and frees.

# %%
activations = torch.randn(250_000, requires_grad=True)
kept = {}
for dropout in (F.dropout, seeded_dropout):
    result, usage = measure(dropout, activations)
    kept[dropout] = usage.held_bytes - result.nbytes
    (gradient,) = torch.autograd.grad(result.sum(), activations)
    assert torch.equal(gradient == 0, result == 0)
    print(f"{dropout.__name__:15} keeps {kept[dropout]:9,} bytes")
assert kept[seeded_dropout] == 8

# %% [markdown]
# Both gradients are right, and the second gets there with eight bytes. Nobody will go through their
# models to call it, so a compiler should make the swap for them. It has to do so early, before
# autograd has decided what to save.
#
# Inductor, the default backend of `torch.compile`, has a stage for such rewrites: the **pre-grad
# passes**, which run on Dynamo's graph just before `aot_autograd`. You will write four such passes
# and the driver, or *pass manager*, that runs them. Then you will find a program that PyTorch's own
# version of one gets wrong.
#
# ## Random numbers that can be drawn again
#
# An ordinary generator has a state, and each draw changes it, so its numbers come one after
# another. A **counter-based** generator needs no state: number $i$ is a scrambling function of $i$
# and a **seed**. PyTorch uses one called Philox on GPUs, because every thread can compute its own
# numbers without asking the others. `philox_rand` is a small version of it, written in tensor ops.
# Its **offset** says at which $i$ to start.

# %%
stream = philox_rand(seed=7, offset=0, shape=[6])
later = philox_rand(seed=7, offset=4, shape=[2])
print(stream, later, sep="\n")
assert torch.equal(stream[4:], later)

# %% [markdown]
# So a mask need not be stored. Its seed is enough, and the backward pass is the forward pass again,
# applied to the gradient.

# %%
show_source(SeededDropout)

# %% [markdown]
# `SEEDED` is a table from two of torch's functions to their seeded versions. One way to apply a
# table needs no graph at all. A **torch function mode**, PyTorch's `TorchFunctionMode`, is handed
# each call of a torch function that your code makes while it is on.

# %%
show_source(Replacing)


def noisy(x):
    return F.dropout(x.sin()) + torch.rand_like(x)


def with_seeds(x):
    with Replacing(SEEDED):
        return noisy(x)


print("Under the mode, it", compare(noisy, with_seeds, [torch.ones(8)]))
assert compare(noisy, with_seeds, [torch.ones(8)]) is not None

# %% [markdown]
# The new numbers are as random as the old ones, but they are not the same numbers. That matters to
# anyone who compares a compiled model with eager to find a bug, so this rewrite needs a switch that
# turns it off for random functions. Inductor's is called `fallback_random`.
#
# A mode pays for its look-up on every call. A pass pays once.

# %% [markdown] minutes=10
# ### Replace functions from a table
#
# Make each call of one of the table's keys call its value, with the same arguments. The values are
# Python functions. Recompile, and return the number of calls that you changed.
#
# - A call is changed at most once, even if its replacement is a key too.
# - If the replacement does not accept a call's arguments, leave that call alone.
# - With `fallback_random`, also leave alone every call that draws random numbers. Lab 02's
#   `draws_random(node)` tells you which do.
#
# Hint: how do I know whether a function accepts some arguments, without calling it?
# `inspect.signature(f).bind(*args, **kwargs)` raises a `TypeError` if it does not. It does not
# mind that the arguments are nodes.
#
# Hint: which nodes do I add?
# None: a node's `target` can be assigned. Ask `draws_random` before you change it.

# %%
from solutions.pre_grad_passes import replace_functions

# %% [markdown]
# Here is what that saves in a stack of layers with dropout after each.


# %%
def stack(x, depth):
    for _ in range(depth):
        x = F.dropout(x.tanh(), 0.1)
    return x


with needs("replace_functions"):
    depths, held = [1, 2, 4, 8], {"as written": [], "after your pass": []}
    for depth in depths:
        gm, inputs = capture(stack, activations, depth)
        held["as written"].append(measure(gm, *inputs)[1].held_bytes / 1e6)
        assert replace_functions(gm, SEEDED) == depth
        held["after your pass"].append(measure(gm, *inputs)[1].held_bytes / 1e6)
    with chart("Memory held after the forward pass", x="layers", y="MB") as axes:
        for (label, sizes), style in zip(held.items(), ("o-", "s--"), strict=True):
            axes.plot(depths, sizes, style, label=label)
        axes.set_ylim(bottom=0)
    assert held["after your pass"][-1] < 0.6 * held["as written"][-1]

# %% [markdown]
# The price is time. Our Philox is dozens of separate tensor operations, and far slower than
# torch's dropout. The trade pays only once a compiler has fused them into one loop.
#
# ## Rewriting by running
#
# So far you have cut and spliced nodes. FX has a second way. A `Transformer` *runs* the graph on
# **proxies**, stand-ins that record what is done to them, and the record is a new graph. Override
# the method for one kind of node, and write what should happen in its place as ordinary Python.
# `fetch_attr` gives the layer that a target names.


# %%
class ExpandSilu(Transformer):
    def call_module(self, target, args, kwargs):
        if type(self.fetch_attr(target)) is nn.SiLU:
            return args[0] * torch.sigmoid(args[0])
        return super().call_module(target, args, kwargs)


traced = symbolic_trace(nn.Sequential(nn.Linear(2, 2), nn.SiLU()))
show_code(ExpandSilu(traced).transform())
assert count_ops(traced).total() == 2

# %% [markdown]
# There is nothing to insert, reconnect or erase. But note the assertion: `traced` is as it was, and
# `transform` returned a new module. (`count_ops` counts a graph's calls by their targets.)
#
# Models are full of `nn.Identity`, which stands wherever an optional layer was left out. It costs
# almost nothing to run. Its harm is that it stands *between* things: lab 03's fold does not see a
# convolution and a batch norm as a pair if there is an identity in the middle.
#
# An identity may still have a job, since people hang hooks on one to watch the values go by.
# `has_hooks(layer)` looks in the private dictionaries where a module keeps them, such as
# `_forward_hooks`.

# %% [markdown] minutes=10
# ### Remove the identities
#
# Use a `Transformer` to remove from a symbolic trace every call of a layer whose type is exactly
# `nn.Identity` and for which `has_hooks` is false. Like every pass, this one changes `gm` itself.
# Return the number of calls removed.
#
# Calling Inductor's own `remove_identity` earns nothing.
#
# Hint: the count is right, and the calls are still there
# Assigning a graph to `gm.graph` replaces the module's graph, and recompiles it.
#
# Hint: what does `call_module` return for an identity?
# What the layer would return: its one argument, which may have been passed as `input=`.

# %%
from solutions.pre_grad_passes import remove_identity

# %% [markdown]
# ## Moving an op above a `cat`
#
# A **pointwise** op computes each element of its result from the same element of its input. It does
# not care where the elements are, so for such an $f$
#
# $$f(\mathrm{cat}(a, b)) = \mathrm{cat}(f(a), f(b))$$
#
# and the same goes for any reshaping in between. The right side has more ops, and is no faster as
# it stands. It is better because of what comes next: if $a$ and $b$ come from convolutions, each
# $f$ is now beside a convolution that can absorb it. Since the `cat` ends up lower in the graph,
# the rewrite is called **sinking** it.
#
# The equation is about real numbers, though, and tensors have dtypes. Two things can change one
# without any cast in sight:

# %%
pieces = [torch.ones(1, dtype=torch.bfloat16), torch.ones(1)]
print("cat of bfloat16 and float32:", torch.cat(pieces).dtype)
print("a view of 1.0 as int32:     ", torch.ones(1).view(torch.int32))
assert torch.cat(pieces).dtype == torch.float32

# %% [markdown]
# These helpers will shorten your matching. The first is new, and the others are from lab 02. From
# now on, a *mode* is again grad mode or autocast.
#
# | Helper | Gives | In PyTorch |
# |---|---|---|
# | `op_name(node)` | `"relu"` for `x.relu()`, `torch.relu(x)` and `F.relu(x)` alike, and `""` for a node that is no call | `node.target`, tested against each spelling |
# | `arguments(node)` | its arguments by name | `node.args` and `node.kwargs`, or `node.normalized_arguments` |
# | `example_value(node)` | its fake tensor, or `None` | `node.meta["example_value"]` |
# | `nodes_between(a, b)` | the nodes that run after `a` and before `b` | following `node.next` |
# | `written_by(node)`, `switches_mode(node)` | the nodes that it writes to; whether it switches a mode | `node.is_impure()`, which misses most writes |

# %%
gm, _ = capture(lambda a: F.relu(torch.concatenate((a, -a), axis=1).view(2, 4)), torch.ones(2, 2))
show_table(["op_name", "arguments"], [(op_name(node), arguments(node)) for node in calls(gm)[1:]])

# %% [markdown] minutes=25
# ### Sink the cat
#
# Look for a `cat`, `concat` or `concatenate`; then any number of `view`, `reshape`, `flatten`,
# `squeeze` and `unsqueeze`; then a `relu`, `tanh` or `sigmoid`. Apply that op to each piece
# instead, if all of these hold:
#
# - the cat and each of the views have one user;
# - the pieces, the cat, the views and the op all have example values, of one dtype;
# - neither the cat nor the op writes to anything, and no mode is switched between them.
#
# Move one op for each cat at most. Recompile, and return the number moved. The new nodes need no
# example values. In a symbolic trace the list of pieces can itself be a node: leave such a cat
# alone.
#
# A piece may be written to after the cat: the op must still see the values that the cat read.
#
# Calling Inductor's own `sink_cat_after_pointwise`, or this lab's `sink_carelessly`, earns nothing.
#
# Hint: how do I find the chain?
# Start a list with the cat. While its last node has exactly one user, add that user, and stop
# when you have added something that is not a view.
#
# Hint: wrong only when a piece is written to later
# The cat copies its pieces at its own place in the graph. Put the new ops just before it, and
# they read the same values, so writes further down do not matter.
#
# Hint: which nodes change?
# Give the cat new `args`, and clear its `kwargs`. The node just above the old op takes over the
# op's users.

# %%
from solutions.pre_grad_passes import sink_cat_after_pointwise

# %%
with needs("sink_cat_after_pointwise"):
    gm, inputs = capture(lambda a: torch.cat([a.sin(), a.cos()]).view(-1).relu(), torch.randn(2, 3))
    before = copy.deepcopy(gm)
    assert sink_cat_after_pointwise(gm) == 1 and compare(before, gm, inputs) is None
    propagate_shapes(gm)  # as FX's FakeTensorProp: example values for the new nodes
    show_rewrite(before, gm)

# %% [markdown]
# **A good place to stop.** You have written three passes, each in its own way: by changing a
# target, by running the graph, and by moving nodes. Left are the fusions of transposes with matrix
# products, the driver, and the hunt for a miscompile. They take more than half of the time.
#
# ## Swaps beside matrix products
#
# Call it a **swap** when an op exchanges the last two dimensions of a tensor: a *transpose* of each
# matrix in it. A swap is free, since it only changes the strides. The cost comes later, when
# something needs the elements in their new order and has to copy them. After a linear layer that
# copy can be avoided, because
#
# $$(X W^\top + b)^\top = W X^\top + b^\top$$
#
# A matrix product reads a transposed operand as easily as a plain one. So the right side writes its
# result in the wanted order to begin with. `linear_then_swap` computes it, as Inductor's
# `linear_transpose` does. To see the copy go, `ops_run_on` counts the ATen ops that really run, as
# a profiler would.

# %%
show_source(linear_then_swap)
tokens, weight = torch.randn(2, 5, 3), torch.randn(4, 3)
for name, function in (
    ("as written", lambda x: F.linear(x, weight).mT),
    ("fused", lambda x: linear_then_swap(x, weight, None)),
):
    ran = ops_run_on(tokens, lambda x, f=function: f(x).contiguous(), [tokens])
    print(f"{name:11} strides {function(tokens).stride()}, copies by contiguous(): {ran['clone']}")
    assert ran["clone"] == (name == "as written")

# %% [markdown]
# The values are equal and the strides are not. That is the whole point, and also a danger. Strides
# pass through pointwise ops and out of the graph. A `.view` anywhere further on may work with the
# old ones, and raise an error with the new. After `.contiguous()`, though, the strides are the same
# either way. So we fuse only where that call follows, which is also where there is a copy to save.
#
# There are two more fusions, for a swap *before* a product: `swap_then_linear(x, weight, bias)` and
# `swap_then_matmul(a, b, swap_a, swap_b)`. They run the same ops as before, so here they gain
# nothing. They are for a backend whose product kernel takes "transposed" as a flag, which then has
# one node to translate.
#
# First you have to recognise a swap, and there are many ways to write one.

# %%
gm, _ = capture(lambda x: (x.permute(0, -1, 1), torch.transpose(x, 2, 1), x.mT), tokens)
rows = [(op_name(n), "" if op_name(n) == "mT" else arguments(n)) for n in calls(gm)]
show_table(["op_name", "arguments"], rows)

# %% [markdown] minutes=10
# ### Recognise a swap
#
# `swapped_source` may be given any node of a Dynamo graph. If the node exchanges the last two
# dimensions of a tensor and leaves the others where they are, return the node of that tensor.
# Otherwise return `None`.
#
# Cover `permute`, `transpose`, `t`, and the attributes `mT` and `T`, with dimensions counted from
# either end. `T` reverses *all* the dimensions. You may take the dimensions to be plain integers,
# and need not know other ops, such as `swapaxes`.
#
# Hint: is `transpose(1, 2)` a swap?
# That depends on the number of dimensions, which `example_value` knows. `dim % rank` turns a
# negative dimension into the positive one.
#
# Hint: `arguments` raises an error for `mT`
# It cannot always read an attribute. `op_name` can, and the tensor is the node's only input.

# %%
from solutions.pre_grad_passes import swapped_source

# %% [markdown] minutes=35
# ### Fuse the swaps
#
# Rewrite each `linear`, `matmul` and `bmm` of a Dynamo graph by the first rule that fits.
#
# | Product | If | Becomes |
# |---|---|---|
# | `linear` | its only user is a swap, whose only user is `contiguous`, and its weight has two dimensions | `linear_then_swap(x, weight, bias)` |
# | `linear` | its input is a swap | `swap_then_linear(source, weight, bias)` |
# | `matmul`, `bmm` | one operand or both are swaps | `swap_then_matmul(a, b, swap_a, swap_b)`, with the source in place of each swap |
#
# A swap counts only if no node between it and the product writes to anything or switches a mode.
# Under the first rule, that goes for every node from the product down to the `contiguous`. Judge
# this in the graph as you receive it, before any rewrite.
#
# Leave alone a product that has `out=`. Erase a fused swap once it has no users. Recompile, and
# return the number of products rewritten.
#
# Hint: a second product is not fused
# As in lab 03, `written_by` takes a call of a function that is not torch's for a write. Make a
# list of all the rewrites first, and then carry them out.
#
# Hint: my list refers to nodes that I have erased
# Turn the product's own node into the fused call, by assigning its `op`, `target`, `args` and
# `kwargs`. Then every reference to it stays good. Under the first rule, it also takes over the
# swap's user.
#
# Hint: the operands have different names in each product
# `arguments` keeps them in order, so `a, b, *bias = arguments(node).values()` reads any of the
# three products. `bias` is then a list, which is empty except for `linear`.

# %%
from solutions.pre_grad_passes import fuse_permutes

# %%
with needs("fuse_permutes"):
    def scores(x, weight):
        keys = F.linear(x, weight).transpose(1, 2).contiguous()
        return keys.permute(0, 2, 1) @ keys

    gm, inputs = capture(scores, tokens, weight)
    before = copy.deepcopy(gm)
    assert fuse_permutes(gm) == 2 and compare(before, gm, inputs) is None
    show_rewrite(before, gm)

# %% [markdown]
# ## The driver
#
# Not every pass is right for every graph. Baking a batch norm is wrong in training. A pass that
# calls a CPU library is wrong on a GPU. One that picks a kernel for a size needs that size to be
# fixed. And order matters: identities must go before the fold can see its pairs. Rather than have
# each pass test all that, we describe it in a record, and let one function decide. The record is
# ours: Inductor writes such conditions as `if` statements around its calls.

# %%
show_source(Step)

# %% [markdown]
# How do you tell that shapes are dynamic? Dynamo passes each size that may vary as an input of its
# own, and that placeholder's example value is a `torch.SymInt`, a symbolic integer.

# %%
gm, inputs = capture(lambda x: x + 1, torch.ones(5), dynamic=True)
examples = [example_value(node) for node in gm.graph.find_nodes(op="placeholder")]
show_table(["input", "its example value"], zip(inputs, examples, strict=True))
assert isinstance(examples[0], torch.SymInt) and inputs[0] == 5

# %% [markdown] minutes=15
# ### Order and gate the steps
#
# First put *all* the steps in order. A step is *ready* once every step that its `after` names has
# been taken. Again and again, take the earliest ready step in the list. A name in `after` that
# belongs to no step is ignored. If steps are left and none is ready, raise a `ValueError`, before
# any has run.
#
# Then run each step on `gm`, if all its conditions hold:
#
# | Field | Holds when |
# |---|---|
# | `setting` | that key is in `settings`, and true |
# | `device` | every tensor in `inputs` is on a device of that type |
# | `inference_only` | grad mode is off, and no node of the graph switches a mode |
# | `static_only` | no placeholder's example value is a `SymInt` |
#
# A field that is `None` or `False` asks for nothing. Return a dictionary with what each step that
# ran returned, by its name.
#
# Hint: the order is wrong when a step is switched off
# If `a` is after `b`, and `b` after `c`, then `a` is after `c` whether `b` runs or not. Leave
# steps out only once the order is fixed.
#
# Hint: `'int' object has no attribute 'device'`
# With dynamic shapes, some of the inputs are sizes.

# %%
from solutions.pre_grad_passes import run_steps

# %% [markdown]
# Now the passes can work together. The last step below is a worked example. oneDNN, the library
# behind most of torch's CPU convolutions, can apply a ReLU to each block of results while it is
# still in the cache. Our `fuse_relu_into_onednn` replaces a layer and its ReLU with this module:

# %%
show_source(WithRelu)


# %% [markdown]
# For the fold we borrow PyTorch's own. Put your `fold_modules` from lab 03 in its place if you
# like.


# %%
def fold(gm):
    before = len(calls(gm))
    pre_grad.fuse_conv_bn(gm)
    return before - len(calls(gm))


def pipeline():
    frozen = {"setting": "freezing", "device": "cpu", "inference_only": True}
    return [
        Step("oneDNN", fuse_relu_into_onednn, after=("conv-BN",), static_only=True, **frozen),
        Step("conv-BN", fold, after=("identity",), **frozen),
        Step("identity", remove_identity),
    ]


block = nn.Sequential(
    nn.Conv2d(3, 8, 3), nn.Identity(), as_if_trained(nn.BatchNorm2d(8)), nn.ReLU(),
    nn.Flatten(), nn.Linear(288, 16), nn.ReLU(),
).eval()
images = torch.randn(4, 3, 8, 8)

with needs("run_steps", "remove_identity"):
    rows = []
    for situation, grad_mode, steps in (
        ("grad mode on", True, pipeline()),
        ("inference", False, pipeline()),
        ("inference, identities kept", False, pipeline()[:2]),
    ):
        with torch.set_grad_enabled(grad_mode):
            traced = symbolic_trace(copy.deepcopy(block))
            report = run_steps(traced, [images], steps, {"freezing": True})
            assert compare(block, traced, [images]) is None
        rows.append((situation, report, len(calls(traced))))
    show_table(["", "report", "calls left, of 7"], rows)
    assert (rows[1][1]["conv-BN"], rows[2][1]["conv-BN"]) == (1, 0)
    if not Requirement.ONEDNN.is_met:
        print(shortfall("The oneDNN step", [Requirement.ONEDNN]), "Here it rewrites nothing.")

# %% [markdown]
# In the last row, one idle layer has cost two fusions: without the fold, the convolution is not
# beside its ReLU either. Much of a compiler is passes like that, which gain nothing themselves and
# clear the way for others.
#
# ## Breaking the real one
#
# PyTorch has a pass called `sink_cat_after_pointwise` too. `torch.compile` runs it by default, as
# part of `pre_grad_passes`:

# %%
gm, inputs = capture(lambda a: torch.cat([a.sin(), a.cos()]).relu(), torch.randn(2, 3))
gm = pre_grad.pre_grad_passes(gm, inputs)
show_code(gm)
assert [op_name(node) for node in calls(gm)[2:]] == ["relu", "relu", "cat"]

# %% [markdown]
# It tests less than yours does. This is our imitation of it:

# %%
show_source(sink_carelessly)

# %% [markdown] minutes=10
# ### Miscompile it
#
# Write a function of one 32 by 32 float32 matrix that Dynamo captures as one graph, and that behaves
# differently after `sink_carelessly`. A difference in gradients counts. Without the pass, the graph
# must agree with eager.
#
# Hint: where do I start?
# List the conditions in the contract of exercise 3, and cross off those that this pass tests.
#
# Hint: it rewrites my program, and nothing changes
# ReLU only looks at signs, and is exact in every dtype. `tanh` is more easily upset.

# %%
from solutions.pre_grad_passes import break_sinking

# %% [markdown]
# Now try your program on the real thing, and on your own pass.

# %%
with needs("break_sinking", "sink_cat_after_pointwise"):
    verdicts = {}
    for name, a_pass in (
        ("sink_carelessly", sink_carelessly),
        (f"torch {torch.__version__}", pre_grad.sink_cat_after_pointwise),
        ("yours", sink_cat_after_pointwise),
    ):
        gm, inputs = capture(break_sinking, torch.randn(32, 32, requires_grad=True))
        before = copy.deepcopy(gm)
        a_pass(gm)
        verdicts[name] = compare(before, gm, inputs)
    show_table(["after the pass of", "the graph"], [(k, v or "behaves as before") for k, v in verdicts.items()])
    assert verdicts["yours"] is None

# %% [markdown]
# If the middle row shows a difference, you have found a miscompile in the PyTorch that you have
# installed. If not, that fault has been fixed: try another kind. Such faults last because the
# programs that meet them are rare, and because the result is a wrong number and not an error.
#
# Lab 02's fuzzer can look for programs that break your own passes.

# %%
from course_utils import find_miscompile

with needs("remove_identity", "sink_cat_after_pointwise", "fuse_permutes"):
    for a_pass in (remove_identity, sink_cat_after_pointwise, fuse_permutes):
        print(find_miscompile(a_pass, most_programs=40))

# %% [markdown] minutes=5
# ### Why before autograd?
#
# In lab 04 you saw the graph after `aot_autograd`, with one spelling for each op and no writes.
# Passes are much easier to get right there. What does a pass gain by running earlier? Name one pass
# of this lab that has to, and one that could just as well run later. Four or five sentences are
# enough.

# %%
from solutions.pre_grad_passes import why_before_autograd

# %% [markdown]
# ## In PyTorch itself
#
# The driver is `pre_grad_passes` in `torch._inductor.fx_passes.pre_grad`, with the gates written as
# `if` statements in `fuse_fx`. The permute fusions are there too, behind `config.permute_fusion`
# and not for the CPU. They do not wait for a `contiguous`, so they can change strides.
# `remove_identity` and `fuse_conv_bn` run only with `config.freezing`. Even then they find nothing
# under `torch.compile`: they look for calls of modules, and Dynamo's graph has none. That is why we
# ran them on a symbolic trace.
#
# Two of our passes live in later stages there. `fx_passes.replace_random` puts in seeded draws
# after autograd has been traced. A kernel can then make its own random numbers, but dropout still
# saves its mask, at one byte for each element. And `fx_passes.mkldnn_fusion` joins layers with
# their activations once the weights are constants.
#
# Seeded dropout saved memory by computing something twice, and we chose that by hand for one op. In
# lab 08 an algorithm makes the choice for a whole graph.
