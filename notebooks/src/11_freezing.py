# %% [markdown] track="Serving" hours=3 after="10" builds="The boxed wrapper, constant folding, merged linear layers, and int8 quantisation lifted above views"
# # Lab 11: Freezing the weights
#
# This lab uses lab 10's lowered graphs and its tools, and none of your answers. Allow about 3
# hours: nearly two for the exercises, and one for reading. A break is marked near the middle.

# %%
import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import config
from torch._inductor.freezing import freeze
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from course_utils import check, needs, solution
from course_utils.graphs import (
    WHOLE_VIEWS, add_call, add_constant, arguments, aten, calls, compare, constant_of, dtype_of,
    elements, escapes, example_value, find_calls, has_effect, is_call, is_view, shape_of, source_of,
    storage_id, tidy,
)
from course_utils.labs.freezing import fuse_int8_products
from course_utils.serving.decoder import Decoder, Design, Int8Linear
from course_utils.serving.kernels import dequantize, quantize
from course_utils.serving.lowering import inference_backend, lower
from course_utils.timing import best_times
from course_utils.torch_private import make_boxed_func
from course_utils.views import chart, show_code, show_rewrite, show_source, show_table

_ = torch.manual_seed(0)

# %% [markdown]
# A server calls one model with one set of weights, millions of times. How much of each call comes
# out the same as in the call before? We run the decoder's graph on two different prompts, and
# compare every value in it.

# %%
decoder = Decoder(Design(flat=True, fused=True))  # as lab 10's passes leave it


def values_for(tokens, positions):
    gm, inputs = lower(decoder, tokens, positions)
    run = torch.fx.Interpreter(gm, garbage_collect_values=False)
    run.run(*copy.deepcopy(inputs))
    return [run.env[node] for node in calls(gm)]


pairs = list(zip(values_for(*decoder.prompt()), values_for(*decoder.prompt(start=3)), strict=True))
same = sum(isinstance(a, torch.Tensor) and torch.equal(a, b) for a, b in pairs)
print(f"{same} of {len(pairs)} calls give the same value both times.")
assert same > len(pairs) / 4

# %% [markdown]
# More than a quarter of the calls could be made once and for all: transposes of weights, tables of
# sines. The compiler cannot do that yet, because to the graph a weight is an input, and the next
# call may bring another.
#
# **Freezing** is the promise that it will not. In this lab you will wire freezing into a backend,
# and write the passes that it makes possible. You will also meet one that it makes *impossible*.
#
# ## What `freeze` does
#
# Inductor's `freeze` takes Dynamo's graph, the lowered graph and its example inputs. It replaces
# weights with `get_attr` nodes that hold the real tensors, and returns the graph and the positions
# of the inputs that are left. Here it is on a layer that also keeps a running total.


# %%
class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.total = nn.Linear(8, 4, bias=False), nn.Buffer(torch.zeros(4))

    def forward(self, x):
        y = self.linear(x)
        self.total.add_(y.sum(0))
        return y


def freezing_backend(captured, example_inputs):
    def compiler(gm, fakes):
        gm, kept = freeze(captured, gm, fakes)
        found.append((gm, kept))
        return make_boxed_func(lambda *inputs: gm(*(inputs[index] for index in kept)))  # see below

    wiring = aot_autograd(fw_compiler=compiler, inference_compiler=compiler, keep_inference_input_mutations=True)
    return wiring(captured, example_inputs)


found = []
for is_on, grad_mode in ((False, False), (True, True), (True, False)):
    torch._dynamo.reset()
    counting = Counting().requires_grad_(False)
    settings = {"freezing": is_on, "cpp.weight_prepack": False}
    with config.patch(settings), torch.set_grad_enabled(grad_mode):
        torch.compile(counting, backend=freezing_backend)(torch.randn(2, 8))
    print(f"freezing {is_on}, grad mode {grad_mode}: of inputs 0, 1 and 2 it keeps {found[-1][1]}")
show_code(found[-1][0])
assert [kept for _, kept in found] == [[0, 1, 2], [0, 1, 2], [1, 2]]

# %% [markdown]
# The first two lines of that output are a trap. It is Dynamo that marks which inputs are the model's own, and puts
# them first. It does so only if `config.freezing` is on when it starts, and grad mode is off.
# Otherwise `freeze` finds no weight to freeze, and does not say so.
#
# The third time, the weight has become a constant, and its transpose has been computed already. The
# buffer is the model's own too, but it has to stay an input, because the graph writes to it. A
# weight also stays an input if the graph *returns* its memory: the caller must get a view of the
# real one.

# %% [markdown] minutes=15
# ### Predict what is kept
#
# You get a lowered graph that is about to be frozen. Its first `weights` inputs are parameters and
# buffers. Return, in order, the positions of the inputs that `freeze` will keep:
#
# - every input that is not one of those;
# - every input that the graph writes to;
# - every input that the graph returns, or returns a view of.
#
# The check compares your list with the live compiler's. An answer that runs the compiler fails.
#
# Besides tensors, the graph may return numbers.
#
# Hint: where are the inputs, and the writes?
# `gm.graph.find_nodes(op="placeholder")`. A lowered graph writes only with
# `aten.copy_.default(destination, source)`.
#
# Hint: how do I follow the views?
# Views of one tensor have the same `storage_id(example_value(node))`.

# %%
from solutions.freezing import predict_kept

# %% [markdown]
# `aot_autograd` knows nothing of all this, and will go on passing every input. So something has to
# drop the frozen ones on each call, as the `lambda` above did.
#
# The proper form for that is a **boxed** function. It takes one list of inputs, and says so with an
# attribute `_boxed_call = True`. The point of the list is that the function can *empty* it. A caller
# holds on to ordinary arguments until the call returns, and that keeps their memory alive.

# %% [markdown] minutes=5
# ### Box the frozen graph
#
# Return a boxed function that takes the list of all the inputs, empties it, and then returns what
# `run` gives for the kept ones, passed as separate arguments.
#
# Hint: the caller's list is still full
# `inputs = []` only changes what your name refers to.
#
# Hint: it takes one argument, and was given several
# Without the attribute, `aot_autograd` takes it for an ordinary function.

# %%
from solutions.freezing import box_frozen

# %% [markdown]
# From here on, two helpers do the wiring. `inference_backend(compiler, freezing=True)` stands for
# `freezing_backend` above: it is `aot_autograd` and Inductor's `freeze`, and needs no setting. It
# calls `compiler(gm, freeze_weights)`, and `freeze_weights()` freezes `gm` and returns the kept
# positions. `lower(..., frozen=True)` gives a graph that is frozen already.
#
# Remember what you have promised:

# %%
with needs("box_frozen"):
    def compiler(gm, freeze_weights):
        kept = freeze_weights()
        return box_frozen(gm, kept)

    torch._dynamo.reset()
    layer, x = nn.Linear(8, 4), torch.randn(2, 8)
    with torch.no_grad():
        compiled = torch.compile(lambda x: x @ layer.weight.t().tanh(), backend=inference_backend(compiler, True))
        first = compiled(x)
        layer.weight.zero_()
        print("The weights are zero now, and the result is unchanged:", torch.equal(compiled(x), first))
        assert torch.equal(compiled(x), first)

# %% [markdown]
# ## Constant folding
#
# To compute a value while compiling, and store it in place of its calls, is **constant folding**.
# `freeze` folds what depends only on weights. It leaves out a second kind of constant, which comes
# from nothing but sizes:

# %%
gm, _ = lower(lambda x: x * (torch.arange(8) * 0.5).cos(), torch.randn(2, 8), frozen=True)
show_code(gm)
assert len(calls(gm)) == 4

# %% [markdown]
# Inductor does not mind, since it will compute such a table inside the kernel that uses it. We run
# our graphs op by op, so we want it folded. And our own passes will soon make new calls on weights,
# after `freeze` has finished.
#
# Not everything that *can* be folded should be. A random draw must be made anew. A returned tensor
# must be new on each call. And a mask of 100,000 by 100,000 is two lines of code, but ten gigabytes
# to keep.
#
# Lab 10's tools cover the first two. `has_effect(node)` holds for a write or a random draw, and
# `escapes(node)` if the node's memory leaves the graph, so that an output *aliases* it. As there,
# every pass ends with `tidy(gm)`. Three tools are new:
#
# | Tool | Gives | In PyTorch |
# |---|---|---|
# | `constant_of(node)` | the real tensor of a `get_attr` node, and `None` for any other | `getattr(gm, node.target)` |
# | `add_constant(before, tensor)` | a new node of that kind, inserted before a node | `gm.register_buffer`, then `Graph.get_attr` |
# | `elements(node)` | the number of elements in its result | `node.meta["val"].numel()` |

# %% [markdown] minutes=10
# ### Find the constants
#
# Return the set of the calls that are **constant**, and do not change the graph. A call is constant
# if:
#
# - each of its input nodes, if it has any, holds a real tensor or is a constant call;
# - it has no effect, and does not escape;
# - its result has at most `allowance` elements more than its input nodes have together.
#
# Calling Inductor's `ConstantFolder`, as its `constant_fold` does, or FX's `split_const_subgraphs`
# earns nothing.
#
# Hint: in which order?
# The graph's own. By the time you reach a call, you know about all its inputs.
#
# Hint: "Boolean value of Tensor is ambiguous"
# Test what `constant_of` gives with `is None`.

# %%
from solutions.freezing import find_constants

# %% [markdown] minutes=15
# ### Fold them
#
# Compute the calls that `find_constants(gm)` finds. Replace with a stored tensor each one that has
# a user which is not constant, and let `tidy` remove the rest. Return the number of tensors stored.
#
# Calling Inductor's `ConstantFolder`, as its `constant_fold` does, or FX's `split_const_subgraphs`
# earns nothing.
#
# Hint: how do I run one call?
# `map_arg((node.args, node.kwargs), f)` replaces every node in the arguments with `f(node)`, also
# inside lists. Then call `node.target`. Keep the results in a dictionary.
#
# Hint: a value is missing when I need it
# A set has no order, but `sorted` puts nodes into the graph's.
#
# Hint: too many tensors are stored, or too few
# One user that is not constant is enough, even if the node's other users are constant. Count the
# nodes that you replace, and not all those that you compute.

# %%
from solutions.freezing import fold_constants

# %% [markdown]
# **A good place to stop.** You can now freeze a graph, call it, and fold its constants. Left are a
# pass that merges linear layers, two on int8 values, and the question of their order. They take a
# little over half of the time.
#
# ## One product for three
#
# Attention multiplies the same tokens by three matrices, for its queries, keys and values. Set the
# matrices side by side, and that is one product:
#
# $$[\, X W_q \;\; X W_k \;\; X W_v \,] = X \, [\, W_q \;\; W_k \;\; W_v \,]$$
#
# The same goes for the gate and the up projection of the feed-forward network. Such merging is
# called *horizontal fusion*. With inputs for weights this would be a loss, since the `cat` copies
# all three matrices on every call. With constants, your `fold_constants` does it once.
#
# In a frozen graph a linear layer is `mm(x, weight)` or `addmm(bias, x, weight)`, and the weight has
# one *column* for each output.

# %% [markdown] minutes=30
# ### Merge the linear layers
#
# Call an `aten.mm.default` or `aten.addmm.default` a *layer* if it does not escape, has no keyword
# arguments, and its weight holds a real tensor. The bias of an `addmm` must be a real tensor too: a
# vector with an element for each column.
#
# Group the layers that have the same op and the same `x`. For each group of two or more, add one
# product, `whole`. Replace each layer of the group with its own columns of that product, which are
# `aten.slice.Tensor(whole, 1, start, stop)`. Return the number of groups merged.
#
# Hint: do I join the tensors myself?
# You may. It is shorter to add an `aten.cat.default(nodes, dim)` call, and leave it for
# `fold_constants`.
#
# Hint: one loop for both ops
# `*bias, x, weight = node.args` reads either. `bias` is then a list, with one node or none.
#
# Hint: where do the new nodes go, and what do they read?
# Before the group's first layer: if a weight stands further down, `tidy` moves it up. Read `x` from
# that layer only now, since an earlier merge may have replaced it.

# %%
from solutions.freezing import merge_linears

# %%
with needs("merge_linears", "fold_constants", "find_constants"):
    gate, up = (nn.Linear(512, 1024, bias=False).requires_grad_(False) for _ in range(2))
    gm, inputs = lower(lambda x: gate(x).relu() * up(x), torch.randn(4, 512), frozen=True)
    before = copy.deepcopy(gm)
    assert merge_linears(gm) == 1
    fold_constants(gm)
    assert compare(before, gm, inputs) is None and not find_calls(gm, aten.cat.default)
    show_rewrite(before, gm)
    old, new = best_times(lambda: before(*inputs), lambda: gm(*inputs))
    print(f"The merged graph takes {new / old:.2f} times as long.")

# %% [markdown]
# Expect a ratio near 1. The arithmetic is the same, and a CPU starts an op cheaply. The gain needs
# an accelerator, where each launch costs microseconds and one of these products is too small to
# keep all the cores busy.
#
# ## Eight bits
#
# Generating a token reads every weight of every layer once, so the time goes on memory. Weights of
# one byte leave a quarter as much to read as weights of four. To **quantise** a tensor is to store
# each value as an int8 $q$, on a grid with a given `scale` and `zero`:
#
# $$q = \mathrm{clamp}(\mathrm{round}(x / \mathrm{scale}) + \mathrm{zero}), \qquad
#   x \approx (q - \mathrm{zero}) \cdot \mathrm{scale}$$
#
# These are our ops `quantize(x, scale, zero)` and `dequantize(q, scale, zero, dtype)`. They stand
# for `quantize_per_tensor` and `dequantize_per_tensor` in `torch.ops.quantized_decomposed`. Tools
# that quantise a model work layer by layer, and wrap each product in conversions:

# %%
show_source(Int8Linear.forward)

# %% [markdown]
# So the queries, keys and values each quantise the same tokens, through views of their own. The
# keys even use a transpose, so lab 10's search for repeats, common subexpression elimination, would
# not see that one.
#
# But `quantize` is pointwise, and it can change places with a view. If every `quantize` is lifted,
# or *hoisted*, to the top of its views, the duplicates stand side by side. And since each element
# still goes through the same formula, the int8 values are *exactly* the same. That matters: an
# error in the last bit of a float can round to the next integer, which is an error of a whole step
# of the grid.

# %% [markdown] minutes=15
# ### Lift the quantisation
#
# Where a `quantize` that does not escape reads a chain of `WHOLE_VIEWS`, quantise the chain's source
# instead, and apply the same views to the result. Return the number of `quantize` calls moved.
#
# `WHOLE_VIEWS` is our tuple of the ops that keep every element, such as `aten.reshape.default`,
# `permute` and `expand`. A slice is not one of them.
#
# Hint: how do I repeat a view on another node?
# `add_call(before, view.target, other, *view.args[1:])`.
#
# Hint: the shapes do not fit
# You collect the views from the bottom up, and must apply them from the top down.

# %%
from solutions.freezing import lift_quantize

# %% [markdown] minutes=15
# ### Combine the duplicates
#
# Replace each `quantize` that does not escape, and whose values the graph already has:
#
# - with an earlier `quantize` of the same node, `scale` and `zero`, which may itself escape; or
# - with `q`, if it reads a `dequantize` of `q` with the same `scale` and `zero`, to float32 or
#   float64.
#
# Return the number replaced.
#
# Hint: how do I read the arguments?
# `arguments(node)` gives them by name, in order.
#
# Hint: why not in half precision?
# bfloat16 has eight binary digits, and `q - zero` can need all of them. The product with the scale
# is then rounded, and can come back as the next integer. float16 has enough digits, but a very
# small or very large scale is out of its range.

# %%
from solutions.freezing import combine_quantize

# %%
with needs("lift_quantize", "combine_quantize"):
    def two_readers(x):
        rows = x.view(6, 8)
        return quantize(rows, 0.05, 0).sum(0), quantize(rows.t(), 0.05, 0).sum(0)

    gm, inputs = lower(two_readers, torch.randn(2, 3, 8))
    before = copy.deepcopy(gm)
    assert (lift_quantize(gm), combine_quantize(gm)) == (2, 1)
    assert all(map(torch.equal, before(*inputs), gm(*inputs)))
    show_rewrite(before, gm)

# %% [markdown]
# ## Before or after?
#
# So far the products are still in floating point, and nothing has been gained. This pass, which we
# give you, finds the conversions around a product and multiplies the int8 values themselves.

# %%
show_source(fuse_int8_products)

# %% [markdown]
# A backend can run this pass before freezing or after, and the same goes for `merge_linears`. The
# quantised decoder gives both some work. Its six products for Q, K and V are in int8, and hold
# under a third of its weights. It also has two pairs of float layers to merge.
#
# **Predict** how many rewrites each pass makes in each place. Write your four numbers down, and then
# run the cell.

# %%
quantized = Decoder(Design(flat=True, fused=True, quantized=True))


def compile_with(before=(), after=()):
    report = {}

    def compiler(gm, freeze_weights):
        report.update({run.__name__: run(gm) for run in before})
        kept = freeze_weights()
        report.update({run.__name__: run(gm) for run in after})
        report["constants"] = sum(tensor.nbytes for tensor in (*gm.buffers(), *gm.parameters()))
        return box_frozen(gm, kept)

    torch._dynamo.reset()
    with torch.no_grad():
        torch.compile(quantized, backend=inference_backend(compiler, freezing=True))(*quantized.prompt())
    return report


with needs("merge_linears", "box_frozen"):
    right = compile_with(before=[fuse_int8_products], after=[merge_linears])
    wrong = compile_with(before=[merge_linears], after=[fuse_int8_products])
    show_table(
        ["pass", "rewrites before freezing", "rewrites after"],
        [
            ("fuse_int8_products", right["fuse_int8_products"], wrong["fuse_int8_products"]),
            ("merge_linears", wrong["merge_linears"], right["merge_linears"]),
        ],
    )
    with chart("What the frozen decoder stores", x="kB of constants", height=1.8) as axes:
        sizes = [wrong["constants"] / 1e3, right["constants"] / 1e3]
        axes.bar_label(axes.barh(["int8 pass after freezing", "int8 pass before freezing"], sizes), fmt="%.0f", padding=3)

# %% [markdown]
# Each pass works in only one of the two places, and in the other it says nothing.

# %%
with needs("merge_linears", "box_frozen"):
    assert (right["fuse_int8_products"], wrong["fuse_int8_products"]) == (6, 0)
    assert (right["merge_linears"], wrong["merge_linears"]) == (2, 0)

# %% [markdown] minutes=5
# ### Why this order?
#
# Explain both zeros in the table, and the difference between the bars. If `merge_linears`
# adds a `cat`, should `fold_constants` run before it or after it, and why? Four to six sentences are enough.

# %%
from solutions.freezing import why_this_order

# %% [markdown]
# ## In PyTorch itself
#
# `fw_compiler_freezing` in `torch._inductor.compile_fx` calls `freeze`, and returns a boxed wrapper
# like yours. The folding is in `torch._inductor.constant_folding`, whose `is_impure` names ops that
# it must *not* fold. PyTorch's own dequantise ops are among them: that is another answer to the
# problem of order. `fx_passes.freezing_patterns` merges linear layers, though on a CPU only if
# `config.cpp.enable_concat_linear` is set. `quant_lift_up`, in `fx_passes.quantization`, lifts a
# quantisation above views.
#
# The real `freeze` does more than the one behind `lower`. It also removes repeats, and folds batch
# norm into convolutions as in lab 03. And it packs weights for oneDNN, which is what we turned off
# with `weight_prepack`.
#
# We left out finer grids. Real quantisation usually has a scale for each row or each small block of
# a weight, and then it cannot be lifted above every view.
