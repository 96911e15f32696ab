# %% [markdown] track="Serving" hours=3 after="05" builds="A pass manager, peephole rewrites, elimination of repeats, and RMSNorm and SwiGLU patterns"
# # Lab 10: A backend for a language model
#
# This lab uses the ideas of labs 02, 04 and 05, and none of your answers from them. Allow about 3
# hours: two for the exercises, and one for reading. A break is marked near the middle.

# %%
import copy
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.pattern_matcher import Match, PatternMatcherPass, fwd_only, register_replacement
from torch.fx import GraphModule, Node
from torch.fx.passes.graph_transform_observer import GraphTransformObserver

from course_utils import check, needs, solution
from course_utils.checks.backend_pipeline import merge_repeats
from course_utils.graphs import (
    CAST, RESHAPE, NamedPass, Stage, add_call, arguments, aten, calls, compare, dtype_of, escapes,
    example_value, find_calls, has_effect, is_call, is_pointwise, op_name, propagate, same_kind,
    shape_of, source_of, tidy,
)
from course_utils.serving.decoder import Decoder, Norm
from course_utils.serving.kernels import add_rms_norm, kernel_of, rms_norm, swiglu, write_cache
from course_utils.serving.lowering import lower
from course_utils.torch_private import make_boxed_func
from course_utils.torch_private.inductor import observing, write_in_place
from course_utils.views import (
    show_code, show_histogram, show_rewrite, show_source, show_steps, show_table,
)

_ = torch.manual_seed(0)

# %% [markdown]
# `Decoder` is a language model in the style of Llama, shrunk to two layers. Each layer has
# attention and a gated feed-forward network, with a normalisation before each. Nearly all of its
# arithmetic is in 15 matrix products, or *matmuls*. Here is a backend that only looks at what else
# there is.

# %%
decoder, graphs = Decoder(), []
prompt = decoder.prompt(length=6)


def look(gm, example_inputs):
    graphs.append(gm)
    return make_boxed_func(gm)


backend = aot_autograd(
    fw_compiler=look, decompositions=select_decomp_table(), keep_inference_input_mutations=True
)
with torch.no_grad():
    torch.compile(decoder, backend=backend)(*prompt)

ops = Counter(map(op_name, calls(graphs[0])))
show_histogram(f"The commonest of the decoder's {ops.total()} calls", calls=dict(ops.most_common(9)))
assert ops["mm"] == 15 and ops.total() > 200

# %% [markdown]
# Fewer than one call in ten is a product. When a server generates text one token at a time, the
# tensors are tiny, and starting all those other ops can take longer than the products do. So
# serving systems such as vLLM bring a backend of their own, which rewrites the graph to call a few
# hand-written kernels. In this lab and the next four you will build such a backend. Today: the pass
# manager, three passes that clean up, and two that fuse.
#
# ## The lowered graph
#
# That backend was given two options. `decompositions` is a table that spells larger ops in terms of
# smaller ones, and we borrow Inductor's, so `linear` and `silu` never reach us. The other option
# lets the graph update its own inputs, which we will need for the cache.
#
# We call the result the **lowered** graph. In PyTorch it is the *ATen graph*, or the *post-grad
# graph*. `lower(program, *args)` hands you one with its inputs. It is `torch.compile` with a
# backend like the one above, stopped before the graph runs.

# %%
x, w = torch.randn(2, 3, 8), torch.randn(8, 8)
gm, inputs = lower(lambda x, w: F.silu(F.linear(x, w)), x, w)
show_code(gm)

# %% [markdown]
# This is a far easier graph than those of labs 02 and 07. Each op has one spelling. Shapes are
# fixed. And nothing is written to, except by `copy_` calls at the very end, so a node stands for a
# *value* and you need not ask what lies between two nodes. `lower` also turns each `view` into a
# `reshape`, which works whatever the strides are.
#
# All five labs use these tools. They are ours, and the last column says what you would reach for
# without them. Those in the first three rows accept any argument of a call, even a number.
#
# | Tool | Gives | In PyTorch |
# |---|---|---|
# | `is_call(node, *ops)` | whether it calls one of these ops, such as `aten.mm.default` | `node.target in ops` |
# | `shape_of(node)`, `dtype_of(node)` | those of its example value; `()` and `None` for a number | `node.meta["val"].shape` and `.dtype` |
# | `same_kind(a, b)` | whether both are tensors, of one shape and one dtype | the same, compared |
# | `find_calls(gm, *ops)` | the calls of these ops, in order | `Graph.find_nodes` |
# | `source_of(node)` | its first argument | `node.args[0]` |
# | `is_pointwise(node)` | whether it works element by element, as `add`, `exp` and casts do | `torch.Tag.pointwise in node.target.tags` |
# | `has_effect(node)` | whether it writes, draws random numbers or talks to other processes | `Node.is_impure` |
# | `add_call(before, op, *args, **kwargs)` | a new call, inserted before a node, with an example value | `Graph.call_function`, which gives no example value |
# | `escapes(node)` | whether its memory leaves the graph: it, or a view of it, is returned or copied to an input | comparing its storage with those of the outputs |
# | `tidy(gm)` | nothing. It puts each node after those that it reads, erases what is unused, and recompiles | `Graph.eliminate_dead_code`, then `gm.recompile()` |
#
# **Every pass changes `gm` in place, ends with `tidy(gm)`, and returns a count.** Here is one.


# %%
def square_by_product(gm):
    powers = [node for node in find_calls(gm, aten.pow.Tensor_Scalar) if node.args[1] == 2]
    powers = [node for node in powers if same_kind(node, source_of(node))]
    for node in powers:
        node.replace_all_uses_with(add_call(node, aten.mul.Tensor, source_of(node), source_of(node)))
    tidy(gm)
    return len(powers)


gm, inputs = lower(lambda x: x.pow(2).sum(), x)
with observing(), GraphTransformObserver(gm, "square by product") as seen:
    square_by_product(gm)
print("created:", seen.created_nodes, " erased:", seen.erased_nodes)
assert seen.erased_nodes == {"pow_1"}

# %% [markdown]
# ## The pass manager
#
# That cell also watched the pass. PyTorch's `GraphTransformObserver` notes every node that is
# created or erased inside its block. It does so only if Inductor's setting
# `trace.provenance_tracking_level` was on when the observer was made. `observing()` turns it on.
#
# A backend has a dozen passes. When a model gives wrong answers, the quickest way to the culprit is
# to switch them off one by one, and to read what each one did. That is the job of a **pass
# manager**. FX has a `PassManager`, but we write our own, which takes and gives these records:

# %%
show_source(NamedPass)
show_source(Stage)

# %% [markdown]
# You can ignore `phase`, since every pass here takes a lowered graph. It is for the course's own
# compilers, which also have passes for the graph before lowering, and after freezing.
#
# One more duty falls to the manager. Passes decide by example values, and a pass that changes the shape or
# the strides of one node leaves those of the nodes below it out of date. `propagate(gm)` runs the
# graph on fake tensors, as FX's `FakeTensorProp` does, and stores fresh ones.

# %% [markdown] minutes=10
# ### Run a pipeline
#
# Run the passes on `gm` in order, and return a list with a `Stage` for each one that ran.
#
# - `switches` maps names of passes to `True` or `False`. A pass that it does not name is on.
# - If it has a name that no pass has, raise a `ValueError` before any pass runs.
# - Watch each pass with an observer of its own.
# - After a pass that `changes_shapes`, propagate.
#
# Hint: the observer has no attribute `created_nodes`
# It looks at the setting when it is made. In a `with` statement, `observing()` has to come first.
#
# Hint: what goes into `code`?
# `gm.code`, read straight after the pass. It is a string, so later passes cannot change it.

# %%
from solutions.backend_pipeline import run_pipeline

# %% [markdown]
# ## Peephole rewrites
#
# A **peephole** rewrite looks at two or three neighbouring nodes at a time. None gains much. They
# matter because later passes look for exact arrangements of nodes, and one idle node, or *no-op*,
# in the middle hides the arrangement.
#
# Lowering makes many such nodes. On a batch of sequences, a `linear` comes with a reshape on both
# sides, as it did above. So two layers in a row have a reshape of a reshape. Casts pile up in the
# same way, when code converts to float32 for safety and the next function converts back.
#
# We call the two ops `RESHAPE` and `CAST`, for `aten.reshape.default` and
# `prims.convert_element_type.default`. A cast there and back is harmless in one direction only:

# %%
values = torch.randn(1000)
narrow = values.bfloat16()
print("bfloat16 -> float32 -> bfloat16 changes nothing:", torch.equal(narrow.float().bfloat16(), narrow))
print("float32 -> bfloat16 -> float32 changes nothing: ", torch.equal(values.bfloat16().float(), values))
assert torch.equal(narrow.float().bfloat16(), narrow) and not torch.equal(narrow.float(), values)

# %% [markdown]
# There is one more danger, and every pass from here on has to mind it. Inside the graph, a copy of
# a value is as good as the value. But if the copy is *returned*, the caller may write to it. Had
# we returned the original instead, that write could change an input or another result. `escapes`
# tells you which nodes are at risk.

# %% [markdown] minutes=20
# ### Remove what does nothing
#
# Apply these rules throughout the graph, and return how many fewer calls it has afterwards.
#
# 1. A `RESHAPE` of a `RESHAPE` reads the first one's source instead.
# 2. A `RESHAPE` to the shape that its source has is replaced by the source.
# 3. An `aten.clone.default` or a `CAST` is replaced by its source, if both have the same dtype and
#    the same strides.
# 4. A `CAST` of a `CAST` is replaced by the first one's source, if the first cast widens and the
#    second gives back that source's dtype and strides. To *widen* is to go from a floating dtype to
#    a floating dtype with more bytes.
#
# Rules 3 and 4 do not apply to a node that escapes. Leave alone whatever no rule covers.
#
# Calling Inductor's `remove_noop_ops` earns nothing.
#
# Hint: where are the strides, and the facts about a dtype?
# `example_value(node).stride()`, `dtype.is_floating_point` and `dtype.itemsize`.
#
# Hint: a reshape there and back leaves one reshape
# Go through the nodes in order, and try rule 2 on a node straight after rule 1.
# `node.update_arg(0, new)` changes its source.
#
# Hint: my count is too low
# A node that loses its last user is gone too. Count the calls before you start and after `tidy`.

# %%
from solutions.backend_pipeline import remove_noops

# %% [markdown]
# Some views do something, and are still in the way. Look at the last lines of the decoder's norm.
# It scales each token's row to a root mean square of 1, views the rows as sequences, and only then
# multiplies by its weight.

# %%
show_source(Norm.forward)

# %% [markdown]
# We want to replace that formula with one kernel, and the view is in the middle of it. But a
# pointwise op does not care how its elements are arranged, so the view can **sink** below it:
#
# $$\mathrm{reshape}(u) \cdot w = \mathrm{reshape}(u \cdot w)$$
#
# This holds as long as the vector $w$ meets the same elements on both sides, which it does if the
# reshape keeps the last dimension.

# %% [markdown] minutes=20
# ### Sink the views
#
# Take a call for which `is_pointwise` holds. Its *large* operands are its operands of two
# dimensions or more. Apply the op to the sources of the large operands instead, and reshape its
# result, if:
#
# - it has a large operand, and each is a `RESHAPE` that has the op's shape and no other user;
# - the sources of those reshapes all have one shape, whose last size is the op's.
#
# Its other arguments stay as they are. Let each view sink as far as it can, and return the number
# of ops that were passed.
#
# Hint: how do I find the operands?
# `node.all_input_nodes` lists each once. For the new call, go through `node.args` and swap each
# large operand for its source.
#
# Hint: a view stops after one op
# If you go through the calls in order, the next op sees the reshape that you have just added. It
# needs an example value, which `add_call` gives it.

# %%
from solutions.backend_pipeline import sink_views

# %%
with needs("sink_views", "remove_noops"):
    gm, inputs = lower(lambda x, w: F.linear(F.linear(x, w).relu() * w[0], w).sum(), x, w)
    before = copy.deepcopy(gm)
    assert sink_views(gm) == 2 and remove_noops(gm) == 2 and compare(before, gm, inputs) is None
    show_rewrite(before, gm)

# %% [markdown]
# The view sank until it met the next one, and the two cancelled.
#
# ## Computing things once
#
# Each layer of the decoder works out the same table of angles for its positions. In a graph of
# values, two calls of one op on the same arguments give the same result, so the second can go. This
# is **common subexpression elimination**, or CSE. It takes only a dictionary, and all the
# difficulty is in the word "same":

# %%
print("1 == 1.0:   ", 1 == 1.0, "   but the sums are", (torch.arange(2) + 1).dtype, "and", (torch.arange(2) + 1.0).dtype)
print("0.0 == -0.0:", 0.0 == -0.0, "   but the inverses are", 1 / torch.tensor([0.0, -0.0]))
assert (hash(1), hash(0.0)) == (hash(1.0), hash(-0.0))

# %% [markdown] minutes=10
# ### Remove the repeats
#
# Replace each call that repeats an earlier one with that earlier one, and return how many you
# replaced. A call repeats another if it has the same target and the same arguments, where numbers
# are the same only if they have the same type, value and sign.
#
# Never replace a call for which `has_effect` holds: it knows of random draws. Nor replace one that
# escapes. An escaping call stays, and its later repeats may still be replaced with it.
#
# Calling PyTorch's `fx_graph_cse` or `CSEPass`, or this lab's `merge_repeats`, earns nothing.
#
# Hint: what can the dictionary's key be?
# Arguments may be nested in lists, and Python's `==` is too generous. Their `repr` has neither
# problem, since the `repr` of a node is its name, which is unique.
#
# Hint: only the first call of a repeated chain goes
# Make each call's key when you reach it, after the calls above it have been replaced.

# %%
from solutions.backend_pipeline import remove_redundant

# %% [markdown]
# **A good place to stop.** The pass manager and the three passes that clean up are done. Left are
# the two fusions, a run of the whole pipeline, and the one step that has to come last. They take
# about half of the time.
#
# ## Patterns
#
# Now the way is clear for fusion. We have three custom ops, made as in lab 05. **SwiGLU** is the
# gate of the feed-forward network, and **RMSNorm** is the norm that you saw above. Nearly every
# norm comes straight after a residual addition, and `add_rms_norm` does both. These names are the
# ops themselves: you can call them, and give them to `is_call` and `add_call`. `kernel_of` gives
# the Python function that we registered with `torch.library.custom_op`.

# %%
for op in (swiglu, rms_norm, add_rms_norm):
    show_source(kernel_of(op))

# %% [markdown]
# These CPU kernels are themselves made of torch ops, so expect no speed from them. A serving
# system gives each such op one hand-written GPU kernel, which keeps its intermediate values out of
# memory.
#
# A lowered RMSNorm is six nodes, and matching those by hand would be dull. Inductor's **pattern
# matcher** lets you write what to find and what to put in its place as two Python functions. It
# traces both on example tensors, whose sizes do not matter, though their dtypes may. The tracer is
# `fwd_only`, since we need no gradients. Here it fuses a product with a number into an addition:


# %%
def fuse_scaled_add(gm):
    def search(a, b, factor):
        return a + b * factor

    def replace(a, b, factor):
        return torch.add(a, b, alpha=factor)

    def fits(match):
        a, b, factor = (match.kwargs[name] for name in ("a", "b", "factor"))
        has_keywords = any(node.kwargs for node in match.nodes)
        return same_kind(a, b) and isinstance(factor, float) and not has_keywords

    patterns = PatternMatcherPass()
    examples = [torch.empty(2, 4), torch.empty(2, 4)]
    register_replacement(
        search, replace, examples, fwd_only, patterns, extra_check=fits, scalar_workaround={"factor": 0.123}
    )
    count = patterns.apply(gm)
    tidy(gm)
    return count


programs = {
    "x + y * 2.5": lambda x, y: x + y * 2.5,
    "y * 2.5 + x": lambda x, y: y * 2.5 + x,
    "x + y * x": lambda x, y: x + y * x,
    "torch.add(x, y * 2.5, alpha=3)": lambda x, y: torch.add(x, y * 2.5, alpha=3),
    "s = y * 2.5; (x + s) / s": lambda x, y: (x + (s := y * 2.5)) / s,
}
matches = {text: fuse_scaled_add(lower(program, w, w + 1)[0]) for text, program in programs.items()}
show_table(["program", "matches"], matches.items())
assert list(matches.values()) == [1, 0, 0, 0, 0]

# %% [markdown]
# Only the first program was rewritten, and each of the others shows something about the matcher.
#
# - It compares graphs, and knows no algebra, so it missed the second program in silence. You can
#   register several patterns in one `PatternMatcherPass`, as long as their graphs differ.
# - A parameter matches *anything*: a number, or a node of any shape. `extra_check` gets the match,
#   with `match.kwargs` and `match.nodes`, and is where you say what the kernel can take. It turned
#   down the third program.
# - The matcher overlooks keyword arguments that the pattern does not have. Without our test for
#   them, it would have dropped the fourth program's `alpha`.
# - It makes one test for you. If a value inside a match has other users, as in the last program, it
#   leaves the match alone.
#
# That leaves `scalar_workaround`. A trace does not record where a number came from. So the matcher
# traces with an unlikely value for `factor`, and takes that value for the parameter wherever it
# turns up.

# %% [markdown] minutes=15
# ### Fuse SwiGLU
#
# Replace each `F.silu(gate) * up` with `swiglu(gate, up)`, where the two are tensors of one shape
# and one dtype, and no node of the match has keyword arguments. Cover both orders of the product,
# in float32, bfloat16 and float16. Return the number replaced.
#
# Hint: it works in float32 only
# Show the code of a lowered bfloat16 SiLU. The dtype of the examples decides what is traced.
#
# Hint: `'OpOverload' object` in an error, or a complaint about arguments
# `replace` has to be a Python function with the same parameter names as `search`. Wrap the op in
# one. Give each parameter an example tensor of its own.

# %%
from solutions.backend_pipeline import fuse_swiglu

# %% [markdown] minutes=30
# ### Fuse the norms
#
# This pass has two steps, and returns the number of norms that the first one replaced.
#
# With `unit = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)`, replace each `unit * weight`
# and `weight * unit` with `rms_norm(x, weight, eps)`. `eps` may be any float. The weight must be a
# vector as long as a row of `x`, of the same dtype, and no node of the match may have keyword
# arguments. This formula is lowered without casts, so float32 examples serve for every dtype.
#
# Then, where such a norm's `x` is an `aten.add.Tensor`, replace both the norm and the sum with the
# two results of one `add_rms_norm`. Do that only if:
#
# - the sum has no keyword arguments, and both its terms are tensors of its own shape and dtype;
# - the weight's node comes before the sum in the graph. `a < b` tells you that of two nodes.
#
# Hint: should the second step be a pattern too?
# It can be, but it is only two nodes, and shorter by hand. Run it over the `rms_norm` calls that
# the first step made.
#
# Hint: how do I use a call with two results?
# `add_call(before, operator.getitem, call, 0)` picks the first. The sum's place is a good one for
# all three new nodes.

# %%
from solutions.backend_pipeline import fuse_norms

# %% [markdown]
# ## All together
#
# Here is your pipeline at work on the decoder. Click on a stage to see the lines that it changed.


# %%
def pipeline():
    passes = remove_noops, sink_views, remove_noops, remove_redundant, fuse_norms, fuse_swiglu
    return [NamedPass(run.__name__, run, changes_shapes=run is not remove_redundant) for run in passes]


PASSES = "run_pipeline", "remove_noops", "sink_views", "remove_redundant", "fuse_swiglu", "fuse_norms"
original, inputs = lower(decoder, *prompt)
with needs(*PASSES):
    gm = copy.deepcopy(original)
    show_steps(original.code, run_pipeline(gm, pipeline(), {}))
    assert compare(original, gm, inputs) is None
    after = Counter(map(op_name, calls(gm)))
    print(f"{len(calls(original))} calls have become {after.total()}, with the same results.")

# %% [markdown]
# And here is what the switches are for. Before you run the next cell, predict how many of the five
# norms are still fused when `sink_views` is off.

# %%
with needs(*PASSES):
    rows = []
    for switches in ({}, {"sink_views": False}, {"remove_redundant": False}):
        gm = copy.deepcopy(original)
        counts = {stage.name: stage.rewrites for stage in run_pipeline(gm, pipeline(), switches)}
        rows.append((switches, counts["fuse_norms"], counts["fuse_swiglu"], len(calls(gm))))
    show_table(["switches", "norms fused", "gates fused", "calls left"], rows)

# %% [markdown]
# In the layers' four norms the view stays in the middle of the formula, so the pattern misses them.
# The model's last norm views its rows in the shape that they have already, and `remove_noops` drops
# that view. One pass can starve another, with no error and no change in the results.

# %%
with needs(*PASSES):
    assert [norms for _, norms, _, _ in rows] == [5, 1, 5]

# %% [markdown]
# One model is a thin test of five passes. Lab 02's fuzzer knows their patterns too. Lowering a
# program takes a while, so this cell tries only 40 on each. Try more on a pass that you doubt.

# %%
from course_utils import find_miscompile

with needs(*PASSES):
    for a_pass in (remove_noops, sink_views, remove_redundant, fuse_swiglu, fuse_norms):
        print(find_miscompile(a_pass, most_programs=40))

# %% [markdown]
# ## The write that has to wait
#
# A decoder keeps the keys and values of earlier tokens in a **KV cache**, and each call adds to it
# with `write_cache`, a custom op that writes to its first argument. How can that be, in a graph of
# values? `aot_autograd` wraps the op in the higher-order operator `auto_functionalized_v2`, which
# means "copy the cache, write to the copy, and return it".


# %%
def remember(cache, rows, positions):
    write_cache(cache, rows, positions)
    return cache.sum(0)


gm, inputs = lower(remember, torch.zeros(16, 8), torch.ones(2, 8), torch.arange(2))
show_code(gm)

# %% [markdown]
# That is just what our passes want, and a disaster to run. The cache is often the largest tensor
# there is, and this graph copies all of it twice to store two rows. Our `write_in_place` undoes the
# wrapping, which is called *reinplacing*. It takes two steps, both Inductor's. The first, from
# `fx_passes.reinplace`, proves that nothing needs the old contents. The second,
# `decompose_auto_functionalized`, puts the op itself back.

# %%
before = copy.deepcopy(gm)
write_in_place(gm)
show_code(gm)
assert [op_name(node) for node in calls(gm)] == ["write_cache", "sum"]
assert compare(before, gm, inputs) is None

# %% [markdown]
# No copy is left. But see what has become of the graph: no edge leads from the write to the `sum`.
# The node `arg0_1` now means one thing above the write and another below it, and every pass that
# takes a node for a value has become unsafe. So this step must come **last**. Show that with a
# plain elimination of repeats:

# %%
show_source(merge_repeats)

# %% [markdown] minutes=10
# ### Break the order
#
# Write a function of one 6 by 8 tensor, `cache`, that calls `write_cache` on it. It must come out
# right if `merge_repeats` runs before `write_in_place`, and wrong if it runs after.
#
# `write_cache(cache, rows, positions)` takes a matrix with 8 columns, and a tensor of as many row
# numbers. Make both inside your function.
#
# Hint: where do I start?
# In the first graph above, the cache before the write and the cache after it are two nodes. In the
# second they are one.
#
# Hint: the pass merges my calls, and nothing changes
# Does your write change the value that you read? Write rows that the cache does not hold yet.

# %%
from solutions.backend_pipeline import break_the_order

# %% [markdown] minutes=5
# ### What patterns miss
#
# A colleague tidies the model's code, and afterwards it runs 10% slower. All the tests that compare
# it with eager still pass. Name two harmless edits to the norm that would have this effect on your
# backend, and describe a test that would have caught them. Four or five sentences are enough.

# %%
from solutions.backend_pipeline import what_patterns_miss

# %% [markdown]
# ## In PyTorch itself
#
# Inductor's pipeline for lowered graphs is `post_grad_passes` in
# `torch._inductor.fx_passes.post_grad`. It runs its passes under a `GraphTransformObserver`, and
# has its own `remove_noop_ops`. `reinplace_inplaceable_ops` and `decompose_auto_functionalized`
# come among the very last, for the reason that you have just shown.
#
# `fx_graph_cse`, in `torch._functorch.compile_utils`, removes repeats. But only the min-cut
# partitioner and freezing call it, so by default it never runs at inference. Here is a repeat under
# that partitioner, which is Inductor's, without gradients and with them:

# %%
from torch._functorch.partitioners import min_cut_rematerialization_partition

backend = aot_autograd(fw_compiler=look, partition_fn=min_cut_rematerialization_partition)
sines = {}
for task in ("inference", "training"):
    torch.compiler.reset()
    angles = torch.randn(4, requires_grad=task == "training")
    torch.compile(lambda x: x.sin() + x.sin(), backend=backend)(angles)
    sines[task] = len(find_calls(graphs[-1], aten.sin.default))
show_table(["graph for", "calls of sin"], sines.items())
assert sines == {"inference": 2, "training": 1}

# %% [markdown]
# Inductor can often afford that, since it merges repeats within each kernel as it writes the code.
#
# Inductor needs no pattern for RMSNorm, since it generates fused kernels for such formulas itself.
# A serving backend uses patterns to reach kernels that no compiler would write, and to give later
# passes one node to reason about in place of six. Labs 12 and 13 depend on that.
#
# We have left out dynamic shapes: our backend compiles once for each shape. Our fused ops also give
# contiguous results, whatever the strides were before, which would upset the few ops that depend on
# strides, such as `as_strided`. And the weights are still inputs like any other, which is where lab
# 11 begins.
