# %% [markdown] track="Writing passes" hours=2.5 after="02" builds="The fold in the graph and baked into modules, a way to make a cache stale, and a backend that runs passes"
# # Lab 03: Folding batch norm into a convolution
#
# This lab uses the ideas of labs 01 and 02, and none of your answers from them. Allow about 2.5
# hours.

# %%
import copy
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import GraphModule, Node, replace_pattern, symbolic_trace

from course_utils import check, needs, solution
from course_utils.checks.conv_bn import CachedFold, pair, stale_calls
from course_utils.graphs import (
    arguments, batch_norm_arguments, called_module, calls, capture, compare, count_ops,
    example_value, has_effect, has_hooks, largest_difference, nodes_between, propagate_shapes,
    replace_module, switches_mode, written_by,
)
from course_utils.models import SmallCNN
from course_utils.timing import best_times
from course_utils.views import (
    chart, show_code, show_histogram, show_rewrite, show_source, show_table,
)

torch.manual_seed(0)
model, images = SmallCNN().eval(), torch.randn(4, 3, 8, 8)

# %% [markdown]
# `SmallCNN`, from lab 01, begins with a convolution, `conv1`, and a batch norm, `bn1`. Take one
# channel, and plot each value that leaves the batch norm against the value that entered it. Do that
# for two different batches, in eval mode and in training mode.

# %%
batches = {"first": images, "second": 0.4 * torch.randn_like(images) + 1}
with torch.no_grad(), chart("One channel of bn1", x="value in", y="value out") as axes:
    for mode, marker in (("eval", "o"), ("training", "x")):
        norm = copy.deepcopy(model.bn1).train(mode == "training")
        for name, batch in batches.items():
            y = model.conv1(batch)
            points = y[:, 0].flatten()[::6], norm(y)[:, 0].flatten()[::6]
            axes.plot(*points, marker, markersize=4, label=f"{mode}, {name} batch")

# %% [markdown]
# In training, each batch gets a line of its own. In eval mode both batches lie on one line: the
# layer multiplies by a fixed number and adds another. A convolution already multiplies and adds, so
# it could do this as well, and the batch norm could go.
#
# ResNet-50 has 53 such pairs, and nearly every inference engine removes them. The algebra takes
# three lines. The interesting question is *when* to do it, since the weights can change after you
# have compiled. You will do it on every call, then once only, and then outwit a cache that tries to
# have it both ways. You will finish with a backend of your own.
#
# ## The algebra
#
# Output channel $c$ of a convolution applies a filter $W_c$ to the input and adds a bias:
#
# $$y_c = W_c * x + b_c$$
#
# In eval mode, batch norm takes its stored **running statistics**, the mean $\mu_c$ and the
# variance $v_c$, and its two learned **affine** terms, $\gamma_c$ and $\beta_c$:
#
# $$z_c = \gamma_c \, \frac{y_c - \mu_c}{\sqrt{v_c + \varepsilon}} + \beta_c$$
#
# Call the slope of that line $s_c = \gamma_c / \sqrt{v_c + \varepsilon}$, and substitute for $y_c$:
#
# $$z_c = s_c \, (W_c * x + b_c - \mu_c) + \beta_c
#       = \underbrace{(s_c W_c)}_{W'_c} * x + \underbrace{s_c \, (b_c - \mu_c) + \beta_c}_{b'_c}$$
#
# The second step holds because a convolution is linear in its filter. The result is a convolution
# again, with weight $W'$ and bias $b'$. Making them is called **folding**. Stride, padding,
# dilation and groups only decide which inputs a filter sees, so they play no part.
#
# How would you test a fold? Here is one that simply forgets the batch norm, tried on a new layer
# and on one with statistics.

# %%
y = model.conv1(images)
errors = [largest_difference(norm(y), y) for norm in (nn.BatchNorm2d(8).eval(), model.bn1)]
print(f"error with a new batch norm: {errors[0]:.0e}    with bn1: {errors[1]:.0e}")
assert errors[0] < 1e-4 and errors[1] > 0.1

# %% [markdown]
# A new batch norm has $\mu = 0$, $v = 1$, $\gamma = 1$ and $\beta = 0$, so a test with one would
# pass almost anything. The checks here use random statistics, and sometimes a large $\varepsilon$.

# %% [markdown] minutes=15
# ### Fold the tensors
#
# Return $(W', b')$. `weight` belongs to a convolution in one, two or three dimensions, and its
# first dimension is the output channel. The other tensors have one entry for each output channel.
#
# - `bias`, `gamma` and `beta` may each be `None`, for a layer without that term. You always return
#   a bias.
# - Both results have the dtype of `weight`, even if the statistics are more precise.
# - The arguments stay unchanged, and gradients flow back to `weight`, `bias`, `gamma` and `beta`.
#
# Each batch norm has its own `eps`, which may be large.
#
# Calling PyTorch's `fuse_conv_bn_weights` or `fuse_linear_bn_weights` earns nothing. Nor does
# Inductor's `efficient_conv_bn_eval`, in either form.
#
# Hint: a shape error, or right only for some layers
# Broadcasting lines up the *last* dimensions, and the channel is the *first* of `weight`. Give the
# scale trailing dimensions of size 1, as many as this weight needs.
#
# Hint: what stands in for `None`?
# Whatever leaves the formula unchanged: 0 for a term that is added, and 1 for a factor.

# %%
from solutions.conv_bn import fold_conv_bn

# %% [markdown]
# ## Folding inside the graph
#
# Here are the two layers as a backend receives them.

# %%
gm, inputs = capture(model, images)
for node in calls(gm)[:2]:
    print(node.target.__name__)
    for name, value in arguments(node).items():
        print(f"    {name:13} {value}")

assert calls(gm)[0].target is F.conv2d and calls(gm)[1].target is F.batch_norm

# %% [markdown]
# The batch norm's `weight` and `bias` are $\gamma$ and $\beta$. `training` is a plain constant,
# because Dynamo read `self.training` and put a guard on it. A layer that keeps no running
# statistics passes `True` there in either mode.
#
# As in lab 02, we decide before we cut. The folded convolution will stand where the batch norm
# stood, because only there are all its operands sure to exist. So it reads `x` and the weight later
# than the old one did, and a write or a change of grad mode in between would matter. The helpers
# are the same: `arguments`, `example_value`, `nodes_between`, `written_by` and `switches_mode`.
#
# There is also a new trap. A convolution accepts a single image with no batch dimension, while
# batch norm always scales dimension 1.

# %%
y = model.conv1(torch.randn(3, 5, 6))
z = nn.BatchNorm1d(5).eval()(y)
print(f"The convolution returns (channels, height, width) = {tuple(y.shape)}.")
print(f"BatchNorm1d takes that for (batch, channels, length), and returns {tuple(z.shape)}.")

# %% [markdown]
# That runs, and it scales each *row* of the image. No change to the filters can do the same.

# %% [markdown] minutes=15
# ### Find the pairs
#
# `foldable_conv` may be given any node of a Dynamo graph. Return the convolution's node if all of
# these hold, and otherwise `None`:
#
# - the node calls `F.batch_norm`, and not in training mode;
# - its input is a call of `F.conv1d`, `F.conv2d` or `F.conv3d`, which has no other user;
# - the convolution has a batch dimension;
# - no node between the two writes to anything, or switches a mode.
#
# Transposed convolutions are left alone: their weights are laid out differently.
#
# Arguments may be passed by position or by keyword, or be left at their defaults.
#
# Hint: how do I tell that there is a batch dimension?
# With one, a convolution's output has as many dimensions as its weight. `example_value` gives
# you the fake tensor of each.
#
# Hint: `IndexError`, or `KeyError: 'training'`
# `node.args` and `node.kwargs` hold only what the caller passed. `arguments(node)` fills in the
# defaults.

# %%
from solutions.conv_bn import foldable_conv

# %% [markdown]
# Now, where do $W'$ and $b'$ come from? The weights are placeholders. We could take their values
# from `example_inputs` and fold once, at compile time. But Dynamo guards a parameter's shape and
# dtype, and not its contents:

# %%
graphs = []
torch.compiler.reset()
learner = copy.deepcopy(model)
compiled = torch.compile(learner, backend=lambda gm, _: graphs.append(gm) or gm)
compiled(images).square().sum().backward()
torch.optim.SGD(learner.parameters(), lr=0.1).step()
compiled(images)
print("graphs compiled, with an optimiser step between two calls:", len(graphs))
assert len(graphs) == 1

# %% [markdown]
# A backend that had folded at compile time would go on using the old weights, with no error. So
# we put the fold itself in the graph, to run on every call.
#
# A `call_function` node can call any Python function, including one of yours. If it returns a
# tuple, `operator.getitem` nodes take the tuple apart. This cell builds such a graph by hand.


# %%
def sum_and_difference(a, b):
    return a + b, a - b


graph = torch.fx.Graph()
both = graph.call_function(sum_and_difference, (graph.placeholder("a"), graph.placeholder("b")))
graph.output(graph.call_function(operator.getitem, (both, 1)))
by_hand = GraphModule(nn.Module(), graph)
show_code(by_hand)
print("written_by says that it may write to", written_by(both))
assert by_hand(5, 3) == 2 and written_by(both)

# %% [markdown]
# Note the last line. `written_by` cannot see inside a function that is not torch's, so it assumes
# the worst. Once you have added such a node, `foldable_conv` will take it for a write.

# %% [markdown] minutes=25
# ### Fold in the graph
#
# Replace each pair that `foldable_conv` finds in the graph as you receive it with one convolution,
# whose weight and bias are computed in the graph from the original operands. Recompile, and return
# the number of pairs.
#
# The new convolution keeps the stride, padding, dilation and groups of the old one, and takes over
# the batch norm's `meta`. The graph behaves as before, gradients included.
#
# Hint: which nodes do I add?
# Four, all just before the batch norm: a call of `fold_conv_bn`, two `getitem`s, and a call of the
# same function as the old convolution.
#
# Hint: how do I keep the convolution's other settings?
# `arguments(conv)` is a dictionary of all its arguments, in order. Change two entries, and pass a
# tuple of its values as the `args` of the new node.
#
# Hint: only one of two interleaved pairs is folded
# Your first rewrite put a call of your own function between the halves of the second pair. Find
# all the pairs before you change anything.

# %%
from solutions.conv_bn import rewrite_conv_bn

# %%
with needs("rewrite_conv_bn"):
    gm, inputs = capture(model, images)
    before = copy.deepcopy(gm)
    rewrites = rewrite_conv_bn(gm)
    verdict = compare(before, gm, inputs) or "behaves as before"
    print(f"{rewrites} conv-BN rewrites, and the graph {verdict}")
    propagate_shapes(gm)  # gives the new nodes example values, for the picture
    show_rewrite(before, gm, limit=11)
    assert rewrites == 2

# %% [markdown]
# The graph has more nodes than before. But follow the path of the images through the two pairs: it
# is two steps shorter. The new nodes are off that path, and work on tensors the size of the
# weights.
#
# ## Folding once
#
# For deployment the weights really are final, and folding on every call is a waste. Then we can
# **bake** the result in: compute it once, and store it in a new layer. The usual words are
# *freezing* and *constant folding*. That is most natural on a symbolic trace, where layers are
# still modules and hold their own tensors.
#
# A batch norm has two spellings there, or ways to be written: a module and `F.batch_norm`. The
# helper `batch_norm_arguments` reads both into one dictionary. It gives `None` for any other node,
# and for a batch norm that cannot be trusted: one with hooks (see below), or whose tensors the
# graph changes.


# %%
class TwoSpellings(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2)

    def forward(self, x):
        y = self.norm(self.conv(x))
        return F.batch_norm(y, self.norm.running_mean, y.var((0, 2, 3)))


traced = symbolic_trace(original := TwoSpellings().eval())
found = [given for node in calls(traced) if (given := batch_norm_arguments(node))]
show_table(
    ["key", "the module", "the function"],
    [(key, *(type(given[key]).__name__ for given in found)) for key in found[0]],
)
assert called_module(calls(traced)[0]) is original.conv

# %% [markdown]
# Constants come back as tensors. The second call's variance is a `Node`: it is computed afresh on
# each call, and cannot be baked.
#
# The assertion shows the danger in this kind of graph. The trace holds the user's own layers, not
# copies, and one layer may be called from several nodes. A layer may also carry **hooks**,
# functions that run around its `forward` and that the trace does not show. Three more helpers:
#
# | Helper | Does |
# |---|---|
# | `called_module(node)` | gives the module that a `call_module` node calls, or `None` |
# | `has_hooks(module)` | says whether it has hooks |
# | `replace_module(node, module)` | adds a module to the graph, and makes this one node call it |

# %% [markdown] minutes=20
# ### Bake the fold
#
# Write a pass for symbolically traced graphs, whose inputs you may assume to be batched. Fold a
# batch norm, in either spelling, into the module before it when:
#
# - the batch norm is not in training mode, and none of its statistics or affine terms is a `Node`;
# - the module's type is exactly `nn.Conv1d`, `nn.Conv2d` or `nn.Conv3d` (a subclass may do
#   anything), and it has no hooks;
# - the batch norm is the only user of that call.
#
# What remains of a pair is one `call_module` node, where the convolution was, so writes in between
# no longer matter. You may assume that the graph never writes to the convolution's own tensors.
# The model that was traced must stay unchanged, and a convolution that is called
# twice is folded separately for each call. Recompile, and return the number of folds. This pass is
# for inference, so gradients are not checked.
#
# The folded module keeps every other setting of the old one, such as its dilation and padding mode.
#
# Calling the `fuse` of `torch.fx.experimental.optimization`, or Inductor's `fuse_conv_bn`, earns
# nothing.
#
# Hint: the original model changes, or a shared convolution goes wrong
# Never assign to the layer that you found. `copy.deepcopy` it, which also keeps all its settings,
# and give the copy the new tensors.
#
# Hint: "cannot assign 'torch.FloatTensor' as parameter"
# A module's `weight` and `bias` must be wrapped in `nn.Parameter`.
#
# Hint: which nodes change?
# You need no new one. The convolution's node calls the copy, and takes over the users of the batch
# norm's node, which can then be erased.

# %%
from solutions.conv_bn import fold_modules

# %% [markdown]
# You now have both kinds of fold. Let us train the model a little, with its batch norms in eval
# mode as is usual in fine-tuning, and see how far each is from it after each step.

# %%
with needs("rewrite_conv_bn", "fold_modules"):
    learner = copy.deepcopy(model)
    in_graph, inputs = capture(learner, images)
    baked = symbolic_trace(learner)
    assert rewrite_conv_bn(in_graph) == fold_modules(baked) == 2

    optimiser = torch.optim.SGD(learner.parameters(), lr=0.05)
    errors = {"baked": [], "folded in the graph": []}
    for _ in range(8):
        eager = learner(images)
        errors["baked"].append(largest_difference(baked(images), eager))
        errors["folded in the graph"].append(largest_difference(in_graph(*inputs)[0], eager))
        optimiser.zero_grad()
        F.cross_entropy(eager, torch.arange(4)).backward()
        optimiser.step()

    with chart("Error against eager", x="optimiser steps", y="largest error in a logit") as axes:
        for label, values in errors.items():
            axes.semilogy(torch.tensor(values).clamp(min=1e-9), "o-", label=label)
    assert max(errors["folded in the graph"]) < 1e-5 < errors["baked"][-1]

# %% [markdown]
# Both start at the level of float32 rounding. After one step the baked model is wrong, and it
# raises no error.
#
# Could we have the best of both, by baking and then watching for changes? Autograd keeps a
# **version counter** on each tensor, `tensor._version`, which in-place operations increase. This
# wrapper bakes with PyTorch's own fold, and bakes again when a counter moves or a tensor is
# replaced.

# %%
show_source(CachedFold)


def an_ordinary_update(model, run, x):
    run(x)
    with torch.no_grad():
        model.conv.weight.mul_(2)
    run(x)


assert stale_calls(an_ordinary_update, pair(), images) == 0

# %% [markdown]
# It noticed that update. `stale_calls` plays a scenario, and counts the calls of `run` that
# disagreed with the model at that moment.

# %% [markdown] minutes=10
# ### Make it stale
#
# Write a scenario like `an_ordinary_update` in which some call of `run(x)` is stale. `model` has
# the layers `model.conv` and `model.norm`, and starts in eval mode. `run` is a `CachedFold` of it.
#
# You may do what you like with the model between calls. At each call it must be in eval mode, and
# a newly made `CachedFold` must still agree with it, so that only the cache is to blame.
#
# Hint: everything that I try is noticed
# Print a tensor's `_version` before and after your change. You are looking for a change to
# something that the fold depends on, which moves none of the six counters.
#
# Hint: what else changes a batch norm?
# Go through the symbols in the formula for $s_c$ and $b'_c$. For each, ask what changes it in
# everyday use, and whether that is an in-place operation that autograd knows about.

# %%
from solutions.conv_bn import outwit_cache

# %% [markdown]
# There are at least three quite different answers, and one of them needs nothing but everyday use of
# the model. Try for a second before you go on.
#
# A cache is right only if it watches every way in which its inputs can change, and there is usually
# one more. PyTorch does not try: it bakes weights only when the user promises that they are frozen.
#
# ## A backend
#
# What remains is the loop that runs passes. A pass may leave unused nodes behind, add nodes that
# have no example value, or forget to recompile, so the loop has some duties of its own:
#
# | Duty | Tool |
# |---|---|
# | Count the calls, to report what changed | `count_ops(gm)` |
# | Give new nodes example values, using fake tensors | `propagate_shapes(gm)` |
# | Erase unused nodes, but none with an effect | `gm.graph.eliminate_dead_code(is_impure_node=has_effect)` |
# | Raise an error on a malformed graph, such as one that uses a value before making it | `gm.graph.lint()` |
#
# `has_effect` keeps every write and every draw: it is the safe and timid rule from lab 02.

# %% [markdown] minutes=10
# ### Assemble the backend
#
# `FusionBackend(passes)` is a backend for `torch.compile`. For each graph it applies each pass
# once, in order, and every pass finds example values on the nodes that earlier ones added. It then
# removes dead code, lints, recompiles, and returns a function that runs the new graph. It never
# runs the graph on real tensors itself.
#
# The list `reports` starts empty, and gains a dictionary with three entries for each graph:
#
# - `"before"`: `count_ops` of the graph as it arrived;
# - `"after"`: `count_ops` of the finished graph;
# - `"rewrites"`: a list of what each pass returned.
#
# Hint: the second pass does not see the first one's nodes
# Each pass needs example values for the nodes that the pass before it made. When must
# `propagate_shapes` run?
#
# Hint: the report is right, and the old operations still run
# A pass may forget to recompile, and the clean-up changes the graph again in any case. Fetch
# `gm.forward` only after your own `recompile`.

# %%
from solutions.conv_bn import FusionBackend

# %% [markdown]
# For a second pass, FX's `replace_pattern` gives us SiLU in two lines. It knows one spelling and
# makes none of lab 02's safety checks, so it will do for `SmallCNN` and not for strangers' models.
# Paste in your own `rewrite_silu` if you like.


# %%
def quick_silu(gm):
    return len(replace_pattern(gm, lambda y: y * torch.sigmoid(y), lambda y: F.silu(y)))


with needs("FusionBackend", "rewrite_conv_bn"):
    torch.compiler.reset()
    backend = FusionBackend([quick_silu, rewrite_conv_bn])
    error = largest_difference(torch.compile(model, backend=backend)(images), model(images))
    [report] = backend.reports
    silus, folds = report["rewrites"]
    print(f"{len(backend.reports)} graph, {silus} SiLU and {folds} conv-BN rewrites")
    print(f"largest difference from eager: {error:.0e}")
    show_histogram("Calls in SmallCNN", before=report["before"], after=report["after"])
    assert (silus, folds) == (2, 2) and error < 1e-6

# %% [markdown]
# And is it faster? We time one pair at a time, on the bare graphs, without the guards that
# `torch.compile` tests on each call. One is like an early layer of a network, and one like a late
# one.

# %%
with needs("rewrite_conv_bn", "fold_modules"), torch.no_grad():
    rows = []
    for channels, size, batch_size in ((8, 48, 8), (256, 4, 1)):
        conv, norm = nn.Conv2d(channels, channels, 3, padding=1), nn.BatchNorm2d(channels)
        block = nn.Sequential(conv, norm).eval()
        x = torch.randn(batch_size, channels, size, size)
        (in_graph, inputs), baked = capture(block, x), symbolic_trace(block)
        assert rewrite_conv_bn(in_graph) == fold_modules(baked) == 1
        eager, *folded = best_times(
            partial(block, x), partial(in_graph, *inputs), partial(baked, x)
        )
        rows.append((conv.weight.numel(), x.numel(), *(f"{eager / t:.2f}x" for t in folded)))
    show_table(["weights", "outputs", "speed in the graph", "speed baked"], rows)

# %% [markdown]
# Speeds are relative to eager, and vary with the machine. Expect little: batch norm is cheap beside
# a convolution, so on a CPU even the baked fold gains only a fraction. And in one of the two rows,
# the fold in the graph is likely to be slower than doing nothing.

# %% [markdown]
# Before you trust your two folds, let the fuzzer of lab 02 try them on programs that
# neither of us thought of.

# %%
from course_utils import find_miscompile

with needs("rewrite_conv_bn", "fold_modules"):
    for a_pass in (rewrite_conv_bn, fold_modules):
        print(find_miscompile(a_pass, most_programs=40))

# %% [markdown] minutes=5
# ### When does it pay?
#
# Explain the table. What work does the fold in the graph add to each call, and what work does it
# remove? What would a larger batch do to the second row? When would you accept the cost all the
# same? Four or five sentences are enough.

# %%
from solutions.conv_bn import when_folding_pays

# %% [markdown]
# ## In PyTorch itself
#
# Both folds are there, and `torch.compile` does neither by default.
# `torch._inductor.fx_passes.efficient_conv_bn_eval` puts the fold in the graph as a call of a
# Python function, much as you did. `fuse_conv_bn` in `torch._inductor.fx_passes.pre_grad` bakes
# modules, with the arithmetic of `torch.nn.utils.fusion`. But it looks for calls of modules, so it
# finds nothing in a graph from Dynamo, even when it is switched on.

# %%
from torch._inductor.fx_passes.pre_grad import fuse_conv_bn

graphs = {"symbolic trace": symbolic_trace(model), "Dynamo's graph": capture(model, images)[0]}
folds = {name: len(calls(gm)) - len(calls(fuse_conv_bn(gm))) for name, gm in graphs.items()}
show_table(["graph", "batch norms folded"], folds.items())
assert list(folds.values()) == [2, 0]

# %% [markdown]
# Inductor bakes by another route. With `torch._inductor.config.freezing` set, the user's promise,
# it turns parameters into constants and folds them at compile time. That is the subject of lab 11.
#
# We left out transposed convolutions, which fold along dimension 1 of the weight, group by group,
# and linear layers, which fold just as convolutions do.
#
# Throughout these labs, autograd has worked out the backward pass from whatever your graph ran. In
# lab 04 the compiler takes that over too.
