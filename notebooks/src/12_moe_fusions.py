# %% [markdown] track="Serving" hours=3 after="10" builds="Sinking and cancelling splits, a grouped product, and the fusion of a whole mixture of experts"
# # Lab 12: A loop over experts becomes one op
#
# This lab uses lab 10's lowered graphs and its tools, and none of your answers. Allow about 3
# hours: two for the exercises, and one to read and run the rest. A place to stop is marked near the
# middle.

# %%
import copy
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from course_utils import check, needs, solution
from course_utils.checks.moe_fusions import sink_any_op
from course_utils.graphs import (
    add_call, arguments, aten, calls, compare, dtype_of, escapes, find_calls, is_call, is_given,
    is_pointwise, result_of, shape_of, source_of, tidy, until_quiet,
)
from course_utils.labs.moe_fusions import CAT, SPLIT, counts_for, siblings, sizes_of, split_again
from course_utils.serving.decoder import Decoder, Design, Mixture
from course_utils.serving.experts import combine, dispatch, fused_experts, grouped_mm, grouped_swiglu
from course_utils.serving.kernels import kernel_of, swiglu
from course_utils.serving.lowering import lower
from course_utils.timing import best_times
from course_utils.views import chart, show_code, show_graph, show_rewrite, show_source, show_table

_ = torch.manual_seed(0)

# %% [markdown]
# A **mixture of experts** replaces a layer's feed-forward network with many, and sends each token
# through only a few of them, here two. With more experts the model knows more, and the arithmetic
# for a token stays the same. The graph grows, though. We count the calls in what lab 10's `lower`
# gives, which is the graph of ATen ops that `aot_autograd` hands to a backend.


# %%
def mixture_of(experts):
    design = Design(experts=experts, fused=True)  # with swiglu as one op, as lab 10 leaves it
    return Mixture(design).requires_grad_(False)


tokens = torch.randn(6, 32)
loops = {experts: lower(mixture_of(experts), tokens) for experts in (2, 4, 8, 16)}
show_table(["experts", "calls in one layer"], [(n, len(calls(gm))) for n, (gm, _) in loops.items()])
assert len(calls(loops[16][0])) > 4 * len(calls(loops[2][0]))

# %% [markdown]
# Large models have hundreds of experts in each of dozens of layers. In this lab you will turn all
# of a layer's experts into a single op, by five small rewrites, each of which makes room for the
# next.
#
# ## Routing
#
# A linear layer, the **router**, scores the experts for each token, and the best two are chosen.

# %%
show_source(Mixture.forward)
show_source(Mixture.run_experts)

# %% [markdown]
# `dispatch` and `combine` are custom ops of this course, made with `torch.library` as in lab 05. A
# model would usually spell them out, with `argsort`, `bincount` and `index_add_`.
#
# `dispatch` copies each token once for each of its experts, and sorts the copies by expert.
# `counts` says how many rows each expert got, so a `split` cuts them into one piece for each. Each
# expert has two matrices: `gate_up`, with the gate in its left half, and `down`. At the end,
# `combine` uses `order` to bring the rows home, and adds up each token's two, weighted by their
# **shares**, or *routing weights*: the softmax of the router's scores.

# %%
chosen = torch.tensor([[0, 3], [3, 1], [0, 3]])
rows, order, counts = dispatch(torch.tensor([[10.0], [20.0], [30.0]]), chosen, 4)
print("rows:  ", rows.flatten().tolist(), "\ncounts:", counts.tolist())
print("back:  ", combine(rows, order, torch.full((3, 2), 0.5)).flatten().tolist())
assert counts.tolist() == [2, 1, 0, 3]

# %% [markdown]
# The groups are uneven, one is empty, and all that changes with every call. So the sizes of the
# pieces are not known when we compile. Here is the first expert's part of a graph for two.

# %%
gm, _ = loops[2]
show_graph(gm, around="swiglu", limit=19)

# %% [markdown]
# Each `_local_scalar_dense` reads one count out of the tensor, as `.item()` does. PyTorch gives
# such a number a name, like `u0`, and calls it an *unbacked* `SymInt`. Our `shape_of(node)` is
# `node.meta["val"].shape`, with each such size as a string, so that shapes can always be compared.
#
# Our plan is to push the `split` down the graph. Whatever is done to every piece will be done once
# to the whole, above the split, until the split reaches the `cat` and the two cancel.
#
# ## Splits and their pieces
#
# A split is one node that gives a list, and each piece is an `operator.getitem` of that node. Here
# are this lab's short names, and the tools of lab 10 that you will need again.
#
# | Ours | In PyTorch's terms |
# |---|---|
# | `CAT` | `aten.cat.default` |
# | `SPLIT` | `aten.split_with_sizes.default`, the split by a *list* of sizes |
# | `sizes_of(split)` | its argument `split_sizes`, written as `shape_of` writes sizes |
# | `result_of(call, i)` | the `getitem` of result `i` among `call.users`, or `None` if nothing uses it |
# | `is_call(node, *ops)`, `find_calls(gm, *ops)` | `node.target in ops`, and `graph.find_nodes` |
# | `source_of(node)`, `dtype_of(node)` | `node.args[0]`, and `node.meta["val"].dtype` |
# | `arguments(node)` | the arguments by name, much as `node.normalized_arguments` gives them |
# | `add_call(before, op, *args)` | `graph.call_function`, with a `meta["val"]` for the new node |
# | `tidy(gm)` | a sort of the nodes, then `eliminate_dead_code` and `recompile`. End each pass with it |
# | `escapes(node)` | whether the node, or a view of it, is returned or is copied into an input |

# %%
(split,) = find_calls(gm, SPLIT)
print("arguments:", arguments(split))
print("sizes:    ", sizes_of(split))
print("piece 1:  ", result_of(split, 1).args, "of shape", shape_of(result_of(split, 1)))

# %% [markdown] minutes=10
# ### Recognise the pieces
#
# `nodes` is a list of arguments, which may be nodes or anything else. If they are all the pieces of
# one `SPLIT`, in order, return that split's node. Otherwise, as for an empty list, return `None`.
#
# The split must cut a matrix into runs of rows: its source has two dimensions, and `dim` is 0 or
# -2.
#
# Hint: what is a piece, exactly?
# A call of `operator.getitem` whose `args` are `(split, i)`.
#
# Hint: it accepts a list that lacks the last piece
# A piece that nothing uses has no node. Count with `sizes_of`.

# %%
from solutions.moe_fusions import split_behind

# %% [markdown]
# We begin with the last step of the plan, since it is the simplest. A `cat` of a split's pieces is
# the split's source. The other way round works too, if the split cuts just where the `cat` joined.

# %% [markdown] minutes=20
# ### Cancel splits and cats
#
# Apply two rules, and return how often you did. Leave a node alone if it escapes. A split escapes
# if any of its pieces does.
#
# 1. A `CAT` along the rows of what `split_behind` accepts is replaced by the split's source.
# 2. A `SPLIT` along the rows of a `CAT` of matrices along the rows has each piece replaced by the
#    cat's part in the same place. The parts must have the pieces' sizes, and the cat's dtype.
#
# Along the rows always means a `dim` of 0 or -2.
#
# Hint: `args` has no dimension in it
# Defaults are left out. `arguments(cat)` has `"tensors"` and `"dim"`.
#
# Hint: under rule 2, what do I replace?
# Each user of the split is a `getitem`, and its `args[1]` says which part it stands for. The split
# escapes if any piece does.

# %%
from solutions.moe_fusions import cancel_splits

# %% [markdown]
# ## Sinking a split
#
# If $f$ treats each row on its own, and all rows alike, then
#
# $$[\, f(p) \text{ for } p \text{ in } \mathrm{split}(x) \,] = \mathrm{split}(f(x))$$
#
# Two helpers of this lab do the bookkeeping. `siblings(gm)` goes through the `users` of a split's
# pieces, and finds calls that look alike, one for each piece. To make one call of such siblings is
# *horizontal fusion*, or *batch fusion*. `split_again(nodes, whole, like)` splits the node `whole`
# just as the split `like` does, and puts the new pieces in the place of `nodes`, with
# `replace_all_uses_with`.


# %%
def two_steps(x, shift):
    return torch.cat([(piece - shift).amax(0) for piece in x.split([3, 5])])


x, shift = torch.randn(8, 8), torch.randn(8)
gm, inputs = lower(two_steps, x, shift)
for nodes in siblings(gm):
    print(nodes, "with the arguments", list(zip(*(node.args for node in nodes), strict=True)))

# %% [markdown]
# With `zip`, each tuple holds one argument of all the siblings. Call that tuple a **column**. Here
# the first column is the pieces of a split, and the second is one vector twice, so the subtraction
# can be done on the whole. The `amax` is not listed, because it does not read pieces yet. It will,
# once the split has sunk.
#
# So a pass needs to make only one round. `until_quiet(gm, *passes)` calls it again until it returns
# 0, which is called running it to a *fixed point*. The checks do the same. FX's `PassManager`
# repeats its passes like that, when given a number of `steps`.
#
# Most ops that work row by row are element-wise. `is_pointwise` knows those, mostly by
# `torch.Tag.pointwise`.

# %% [markdown] minutes=25
# ### Sink the splits
#
# Replace a list of siblings with one call on the whole and a new split, if none of them escapes
# and:
#
# - their op works row by row: it `is_pointwise`, or is `swiglu`, or is an `aten.slice.Tensor` with
#   a `dim` of 1 or -1;
# - each column is one of these three:
#     - pieces that `split_behind` accepts. The new call takes their split's source;
#     - plain values, such as numbers. `siblings` has seen to it that they are equal;
#     - one and the same node, of fewer than two dimensions;
# - all the splits in those columns have the same sizes.
#
# The new call takes their keyword arguments too. Return the number of lists replaced.
#
# Calling this lab's `sink_any_op` earns nothing.
#
# Hint: how do I organise it?
# Build the new call's arguments column by column, and note each split that you meet. Give up on the
# list at a column that is none of the three.
#
# Hint: where does the new call go?
# Before any of the siblings. If another one stands higher up, `tidy` puts that right.

# %%
from solutions.moe_fusions import sink_splits

# %%
with needs("sink_splits", "split_behind"):
    gm, inputs = lower(two_steps, x, shift)
    before = copy.deepcopy(gm)
    assert until_quiet(gm, sink_splits) == [1] and compare(before, gm, inputs) is None
    show_rewrite(before, gm)

# %% [markdown]
# The split has passed the subtraction, and stopped there. Your pass goes by a short list of ops
# that it trusts. The pass below trusts any op that keeps the shape of its piece:

# %%
show_source(sink_any_op)

# %% [markdown] minutes=10
# ### Break it
#
# Write a function of one 8 by 8 matrix that gives another result after `sink_any_op`. Split the
# matrix with a list of sizes, as in `x.split([3, 5])`. The pass sees the *lowered* graph, so what
# you do to each piece has to be a single op there. `show_code(lower(f, x)[0])` shows it.
#
# Hint: where do I start?
# You need one ATen op whose result has the shape of its input, and in which a row of the result
# depends on other rows.
#
# Hint: the pass finds nothing to rewrite
# Join the results with `torch.cat`, so that they do not escape. And look at the lowered graph:
# `softmax`, for one, is no single op there.

# %%
from solutions.moe_fusions import break_split_sinking

# %% [markdown]
# **A good place to stop.** A split can now sink through element-wise ops, and cancel against a cat.
# What is left is to take it past the experts' products, and to fuse the calls that remain.
#
# ## The grouped product
#
# A product with a weight works row by row as well, but each expert has a different weight, so no
# `mm` on the whole can do it. It takes a new op, the **grouped** matrix product, or *grouped GEMM*.
# Ours is a custom op, and `kernel_of` gives the Python function behind it.

# %%
show_source(kernel_of(grouped_mm))

# %% [markdown]
# On a CPU that is our loop again, only hidden. On a GPU it can be one kernel, in which each block
# of threads looks up for itself which expert its rows belong to.
#
# Note that it takes the counts as a *tensor*. `counts_for(split)` gives a node for that tensor: the
# one that the sizes were read from, or a new constant if they are fixed. If they come from anywhere
# else, it gives `None`.

# %% [markdown] minutes=15
# ### Group the products
#
# Replace a list of siblings that are `aten.mm.default` with a `grouped_mm` and a new split, if none
# of them escapes and:
#
# - `split_behind` accepts their first operands, and there are counts for that split;
# - their second operands have one shape, and each `is_given`: an input or a constant, or a view of
#   one.
#
# Return the number of lists replaced.
#
# Hint: how do I pass the weights?
# As one Python list of nodes, which is a single argument.
#
# Hint: why must the weights be given?
# The one call needs all of them at once. A computed weight might depend on another expert's result.

# %%
from solutions.moe_fusions import group_products

# %% [markdown]
# Now let the three passes take turns on a real layer.

# %%
GROUPING = "split_behind", "cancel_splits", "sink_splits", "group_products"
with needs(*GROUPING):
    loop, inputs = loops[4]
    grouped = copy.deepcopy(loop)
    totals = until_quiet(grouped, group_products, sink_splits, cancel_splits)
    print("products grouped, ops passed, pairs cancelled:", totals)
    assert totals == [2, 3, 1] and compare(loop, grouped, inputs) is None
    assert "_local_scalar_dense" not in grouped.code
    show_code(grouped)

# %% [markdown]
# The split is gone, and with it every `_local_scalar_dense`. No shape in this graph depends on the
# data any more.
#
# ## Fusing what is left
#
# The first product writes a matrix that is twice as wide as what `swiglu` makes of it. The op
# `grouped_swiglu(rows, weights, counts)` does both steps, and never stores the whole of that
# matrix.

# %% [markdown] minutes=15
# ### Fuse the product with its gate
#
# Replace each `swiglu(gate, up)` with a `grouped_swiglu`, where `gate` is an `aten.slice.Tensor`
# with exactly the left half of the columns of a `grouped_mm`, and `up` is one with the right half.
# The product must have no users but these slices, and they none but the `swiglu`. Return the number
# replaced.
#
# A slice's `dim`, `start` and `end` may count from either end, and its `end` may be too large. You
# may take them to be plain integers.
#
# Hint: there are so many ways to write a half
# Let Python work them out. `range(width)[start:end:step]` is the columns that a slice takes, and
# ranges can be compared.
#
# Hint: what are the new call's arguments?
# Just those of the `grouped_mm`.

# %%
from solutions.moe_fusions import fuse_grouped_swiglu

# %% [markdown]
# Apart from the router and the `getitem`s, the layer is now four calls. Between them stand three
# tensors with a row for each *copy* of a token. One last op, `fused_experts`, does without those.
# It reads each expert's tokens where they are, and adds the results straight into place.

# %%
show_source(kernel_of(fused_experts))

# %% [markdown] minutes=20
# ### Fuse the whole layer
#
# Replace each `combine` in this arrangement with `fused_experts(x, chosen, shares, gate_up, down)`,
# and return the number replaced.
#
# ```python
# rows, order, counts = dispatch(x, chosen, experts)
# hidden = grouped_swiglu(rows, gate_up, counts)
# results = grouped_mm(hidden, down, counts)
# combine(results, order, shares)
# ```
#
# Leave it alone if `rows`, `hidden` or `results` has any other user. `order` and `counts` may have
# others. You may take `shares` to have the shape of `chosen`.
#
# `rows`, `order` and both uses of `counts` must come from one and the same `dispatch`.
#
# Hint: how do I get from `rows` to the dispatch?
# It is a `getitem`, so its source is the call. Check each node's op before you read its arguments.
#
# Hint: wrong values, though all the ops are right
# `rows`, `order` and both uses of `counts` must be results 0, 1 and 2 of the *same* dispatch.
# Compare them with what `result_of` gives.

# %%
from solutions.moe_fusions import fuse_experts

# %% [markdown]
# This pass looks for an op that no model contains, and that only the pass before it can make. Run
# the two in the wrong order, and it finds nothing. Here is all of it on the two-layer decoder.

# %%
with needs(*GROUPING, "fuse_grouped_swiglu", "fuse_experts"):
    decoder = Decoder(Design(experts=4, flat=True, fused=True))
    original, inputs = lower(decoder, *decoder.prompt())
    gm = copy.deepcopy(original)
    until_quiet(gm, group_products, sink_splits, cancel_splits)
    steps = [(run.__name__, run(gm), len(calls(gm))) for run in (fuse_experts, fuse_grouped_swiglu, fuse_experts)]
    show_table(["pass", "rewrites", f"calls left, of {len(calls(original))}"], steps)
    assert [step[1] for step in steps] == [0, 2, 2] and compare(original, gm, inputs) is None

# %% [markdown]
# And here is the table from the start of the lab again, with what your passes make of it.

# %%
with needs(*GROUPING, "fuse_grouped_swiglu", "fuse_experts"):
    fused = {experts: copy.deepcopy(gm) for experts, (gm, _) in loops.items()}
    for gm in fused.values():
        until_quiet(gm, group_products, sink_splits, cancel_splits, fuse_grouped_swiglu, fuse_experts)
    with chart("One mixture-of-experts layer", x="experts", y="calls in the graph") as axes:
        axes.plot(list(loops), [len(calls(gm)) for gm, _ in loops.values()], "o-", label="as written")
        axes.plot(list(fused), [len(calls(gm)) for gm in fused.values()], "s--", label="after your passes")
        axes.set(xticks=list(loops), ylim=(0, None))
    assert len({len(calls(gm)) for gm in fused.values()}) == 1
    loop, inputs = loops[16]
    old, new = best_times(lambda: loop(*inputs), lambda: fused[16](*inputs))
    print(f"With 16 experts, the fused graph takes {new / old:.2f} times as long.")

# %% [markdown]
# The graph no longer grows with the experts. Do not expect the time to have fallen by as much: our
# kernel is still a loop in Python. A large gain needs an accelerator and a kernel written for it.
# What the compiler has done is to find the place where that kernel fits, in a model that never
# heard of it.

# %% [markdown] minutes=5
# ### What the host has to know
#
# On a GPU, Python only puts ops into a queue, and runs far ahead of the device. Suppose that
# launching an op cost nothing at all. Why would the loop over experts *still* be slow there, and
# why is the grouped graph not? Four or five sentences are enough.

# %%
from solutions.moe_fusions import what_the_host_knows

# %% [markdown]
# ## In PyTorch itself
#
# Inductor has patterns like the two rules of `cancel_splits` in
# `torch._inductor.fx_passes.post_grad`. Beside it, `split_cat` has many more rules for splits and
# cats, and `group_batch_fusion` turns look-alike calls into one. The rules of those two modules are
# off by default. You name the ones that you want in the option `pre_grad_fusion_options` or
# `post_grad_fusion_options`.
#
# PyTorch's grouped product is `torch.nn.functional.grouped_mm`. It takes the weights as one stacked
# tensor, and the running totals of the counts.

# %%
import torch._inductor.config as inductor_config

assert not inductor_config.pre_grad_fusion_options and not inductor_config.post_grad_fusion_options

rows, stacked, counts = torch.randn(6, 8), torch.randn(4, 8, 8), torch.tensor([2, 1, 0, 3])
ends = counts.cumsum(0, dtype=torch.int32)
theirs = torch.nn.functional.grouped_mm(rows, stacked, offs=ends)
print("With the offsets", ends.tolist(), "it gives what our grouped_mm gives.")
assert torch.allclose(theirs, grouped_mm(rows, list(stacked), counts), atol=1e-5)

# %% [markdown]
# Inductor does not turn a loop into that op. A model has to call it, and serving systems mostly
# swap the whole layer for one that calls a kernel like `fused_experts`.
#
# We have left out experts with biases or int8 weights, and layers that drop tokens when an expert
# is full. In lab 13 the experts move to different devices.
