# %% [markdown] track="Serving" hours=3 after="03, 15" builds="Passes for the spellings in ResNet-50 and SmolLM2, a bisection of a miscompile, and a fair benchmark"
# # Lab 16: Your backend, on real models
#
# This lab draws on the whole course, and needs none of your answers. Allow about 3 hours, in two
# sittings. It needs the `transformers` package, and a C++ compiler for the last part. It downloads
# 370 MB once. Offline, it says so and uses small models of the same architectures, as the checks
# always do.

# %%
import bisect
import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from course_utils import check, needs, solution
from course_utils.capstone.backend import Backend, held_graph
from course_utils.capstone.models import (
    disagreement, greedy_tokens, load_llama, load_resnet, small_llama, top_classes,
)
from course_utils.capstone.passes import (
    STARTER, fuse_gates, match_unit, open_kernels, pack_convolutions, pack_linears, put_channels_last,
)
from course_utils.checks.capstone import SUSPECTS
from course_utils.graphs import (
    CASTS, Pass, arguments, calls, chain_from, dtype_of, example_value, is_undisturbed, memory_of,
    op_name, other_factor, replace_with, same_kind, shape_of, source_of, tidy,
)
from course_utils.requirements import Requirement
from course_utils.saved_passes import passes_from
from course_utils.serving.kernels import rms_norm
from course_utils.views import chart, show_source, show_table

_ = torch.manual_seed(0)

# %% [markdown]
# Every model in this course so far was written by the people who wrote the passes. Here are two
# that were not: Microsoft's ResNet-50, which classifies images, and Hugging Face's SmolLM2, a
# language model of 135 million parameters in the style of Llama.

# %%
with needs(Requirement.TRANSFORMERS):
    resnet, llama = load_resnet(), load_llama()
    print(f"{resnet.name}, on an image of coloured blotches:", resnet.describe(top_classes(resnet.model, resnet)))
    expected_tokens = greedy_tokens(llama.model, llama)
    print(f"{llama.name}:", llama.describe(expected_tokens))

# %% [markdown]
# You start with a working backend for inference, and four passes that are right and well tested.
# ResNet-50 has 53 batch norms and 16 residual sums, each followed by a ReLU. SmolLM2 has 61
# RMSNorms and 30 SwiGLU gates. There is a pass for each of those. Capturing the two takes a few
# seconds.

# %%
with needs(Requirement.TRANSFORMERS):
    graphs = {example.name: held_graph(example.model, example.input)[0] for example in (resnet, llama)}
    counts = {p.__name__: [p(gm) for gm in graphs.values()] for p in STARTER}
    show_table(["pass", *graphs], [(name, *found) for name, found in counts.items()])
    assert counts["fuse_add_relu"] == counts["fuse_plain_norms"] == [0, 0]

# %% [markdown]
# Half of the passes found nothing. No test would have told you, since the results are still right.
# This is the daily work of a compiler engineer, and today it is yours: find out why a pass misses,
# extend it, track down a miscompile, and measure what you have gained.
#
# ## The starter backend
#
# `Backend(passes)` takes Dynamo's graph and makes the model's weights its constants, since at
# inference they no longer change. We call that the **held** graph, and the usual word is *frozen*.
# (Dynamo makes the same one when Inductor's `freezing` is on.) Otherwise it is the graph of lab 02,
# with every spelling and every write. The passes run on it in order. Here is one of them:

# %%
show_source(fuse_gates)
show_source(chain_from)

# %% [markdown]
# All four start from a **chain** like that: a node, its only user, and so on. It is the simplest
# kind of *pattern*. When a chain breaks off, `chain_from` says only `None`. With well over a
# thousand calls in the graph, we need a better answer.

# %% [markdown] minutes=10
# ### Ask why
#
# Start at every call whose `op_name` is `names[0]`, and follow its users as `chain_from` does.
# Where the chain breaks off, count the pair of the name that was wanted next and what was there
# instead:
#
# - `"2 users"`, `"0 users"` and so on, if the last node that matched does not have exactly one;
# - `"output"`, if its user is the graph's output;
# - otherwise, its user's `op_name`.
#
# Whole chains are not counted. Leave the graph as it is.
#
# Hint: how do I get at the only user?
# `node.users` is a dictionary whose keys are the users. `(user,) = node.users` unpacks it.
#
# Hint: some chains are counted twice
# Stop following a chain at its first miss.

# %%
from solutions.capstone import why_missed

# %% [markdown]
# Ask it about the two graphs, as the starter's passes left them. The batch norms have gone by now.

# %%
with needs("why_missed"):
    print(why_missed(graphs[llama.name], ["pow", "mean", "add", "rsqrt", "mul", "mul"]))
    print(why_missed(graphs[resnet.name], ["conv2d", "add", "relu"]))

# %% [markdown]
# Every norm gets as far as its last product, and meets a `to`. In the ResNet, most convolutions are
# followed by a ReLU, as they should be, and the rest by `add_` where we wanted `add`. (Four of the
# 16 sums have a convolution on both sides.) Now that we know what to look for, the models' own
# source explains both.

# %%
with needs(Requirement.TRANSFORMERS):
    show_source(llama.model.model.model.norm.forward)
    show_source(resnet.model.model.resnet.encoder.stages[0].layers[0].forward)

# %% [markdown]
# There are two ways to fix a miss. You can teach the pass the new spelling, or you can add a pass
# that turns the new spelling into the old one, which is called *canonicalisation*. We will do one
# of each.
#
# ## Casts inside the norm
#
# The norm converts to float32 because the squares of float16 values overflow easily. Our model is
# in float32 already, so these casts do nothing, but it is usually served in bfloat16. There they
# cannot be dropped. They can be *absorbed*, because our `rms_norm` kernel also computes in float32:

# %%
big, ones = torch.full((1, 4), 300.0).half(), torch.ones(4).half()
print("the formula in float16:", big * torch.rsqrt(big.pow(2).mean(-1, keepdim=True) + 1e-6))
print("the kernel:            ", rms_norm(big, ones, 1e-6))
assert torch.equal(rms_norm(big, ones, 1e-6)[0], ones)

# %% [markdown]
# The middle of the formula is the same as ever, and the starter can already read it. We write
# `unit(h)` for `h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)`.
#
# | Tool | Gives |
# |---|---|
# | `match_unit(node)` | if the node is the `pow` of a `unit(h)`: the node of `h`, `eps`, and the node of the result. Else `None` |
# | `op_name(node) in CASTS` | whether it is `to`, `float`, `type_as` or another cast. What it converts is `source_of(node)` |
# | `other_factor(product, factor)` | what a plain product multiplies `factor` by, which may be a number. `None` for any other node |
# | `is_undisturbed(first, last)` | whether nothing between two nodes writes to a tensor or switches a mode |
# | `replace_with(node, op, *args, **kwargs)` | a new call in the node's place, by `Graph.call_function` and `Node.replace_all_uses_with`. The node is erased |
# | `tidy(gm)` | nothing. As in lab 10, it erases the calls that have no user and no effect, and recompiles: a careful `Graph.eliminate_dead_code` |
#
# `shape_of`, `dtype_of` and `same_kind`, which compares those two, work as in lab 10, and
# `example_value`, `memory_of` and `arguments` as in lab 02. **A pass ends with `tidy(gm)`, and
# returns its number of rewrites.**

# %% [markdown] minutes=30
# ### Absorb the casts
#
# Replace each `weight * down(unit(up(x)))`, in either order of the product, with
# `rms_norm(x, weight, eps)`. Do so when all of this holds:
#
# - `x` is float32, bfloat16 or float16. `up` is a cast to float32, and `down` a cast to the dtype
#   of `x`.
# - The unit and `down` each have one user.
# - The weight is a vector as long as a row of `x`, and of its dtype.
# - The product is contiguous, as the kernel's result will be.
# - The graph is undisturbed from `up` to the product.
#
# In any other case you may rewrite or not, as long as the graph behaves as before.
#
# Hint: which way do I walk?
# Try `match_unit` on each call. Its `h` has to be `up`, and `x` is one step above that. From its
# result, `down` and the product are one and two steps below.
#
# Hint: there are so many spellings of a cast
# Never read a cast's arguments to find its dtype. `dtype_of(node)` tells you what came out.
#
# Hint: `y.type_as(unit(h))` is rewritten
# That cast is a user of the unit, but look at what it converts.

# %%
from solutions.capstone import fuse_cast_norms

# %% [markdown]
# ## Sums in place
#
# We could teach `fuse_add_relu` about `add_`, but then every later pass about sums would need the
# same lesson. It is better to turn `a += b` into `a + b` once, wherever that makes no difference.
#
# It makes a difference if anyone sees the write. The caller does, if `a` is an input or a constant,
# or a view of one. And so does any later node that reaches the same memory by an *older* name:


# %%
def seen_by_an_older_name(x):
    h = x.sin()
    row = h[0]
    h += x
    return h.relu(), row.cos()


gm, _ = held_graph(seen_by_an_older_name, torch.randn(3, 3))
show_table(["node", "op", "reads", "its memory"], [(n, op_name(n), n.all_input_nodes, memory_of(n)) for n in calls(gm)])
assert [memory_of(node) for node in calls(gm)[:3]] == ["h"] * 3

# %% [markdown]
# The ReLU reads the `add_` node, so it would follow a replacement. But the cosine reads `row`,
# which was made before the write, and it would get the old values.

# %% [markdown] minutes=20
# ### Undo the writes that nobody sees
#
# Replace each `add_` with a `torch.add` of the same arguments, when all of this holds:
#
# - Its two terms are tensors of one shape and one dtype, and the first is contiguous. The new sum is
#   then just like the old one.
# - The `memory_of` the first term is not `"inputs"`.
# - No node from before the `add_` that has this memory has a user after the `add_`.
#
# In any other case you may rewrite or not, as long as the graph behaves as before. Of two nodes,
# `a < b` tells you whether `a` comes first.
#
# Hint: how do I read the arguments?
# `arguments(node)` gives `input`, `other` and `alpha` for every spelling, `+=` included.
#
# Hint: a view that is returned gets the old values
# Go through `gm.graph.nodes`, not only the calls. The output node is a user like any other, and
# comes last.

# %%
from solutions.capstone import undo_inplace_adds

# %% [markdown]
# Two models are a thin test. The fuzzer knows these patterns too. Try more programs if in doubt.

# %%
from course_utils import find_miscompile

with needs("fuse_cast_norms", "undo_inplace_adds"):
    print(find_miscompile(fuse_cast_norms, most_programs=40))
    print(find_miscompile(undo_inplace_adds, most_programs=40))

# %% [markdown]
# ## Two backends
#
# `Backend(passes, inductor=True)` hands the rewritten graph to Inductor in place of running it.
# That changes what is worth doing. To Inductor a custom op is a library call, which ends a kernel,
# as you saw in lab 15. It would do better with the formula. What it cannot do by default is change
# the *weights*, since it must allow for their being updated between calls. We can. Four more
# passes:

# %%
extra = put_channels_last, pack_convolutions, pack_linears, open_kernels
show_table(["pass", "what it does"], [(p.__name__, p.__doc__) for p in extra])
if not Requirement.ONEDNN.is_met:
    print("This torch has no oneDNN, so here nothing is packed.")

# %% [markdown]
# oneDNN is the library of CPU kernels that PyTorch carries, and it reads weights fastest in blocks
# of its own. The passes are careful. `pack_linears`, like `bake_batch_norms` (which *folds* them
# into convolutions), does nothing in a graph that might write to its constants, and the two for
# convolutions do nothing in one that might write to anything. `open_kernels` leaves calls of plain
# Python functions, and no pass can see what those write to.

# %% [markdown] minutes=5
# ### Choose the passes
#
# Return a list of passes. Take them from `STARTER`, the four above, and your own two.
#
# - Not for Inductor: every batch norm is baked, and every residual sum with its ReLU, every norm and
#   every gate of our two models becomes its custom op.
# - For Inductor: every batch norm is baked, every convolution's weight has its channels last, and the
#   linear layers are packed. None of `add_relu`, `rms_norm` and `swiglu` is left.
#
# `pack_convolutions` is optional. With it, Inductor moves each sum and ReLU into the convolution before it.
#
# Hint: the sums are not fused
# A pass that normalises a spelling has to come before the pass that needs it.
#
# Hint: nothing is packed
# Read the paragraph above the exercise again. If you use `open_kernels`, where must it go?

# %%
from solutions.capstone import choose_passes

# %% [markdown]
# Now for the real thing. Rounding moves the logits a little, so we also ask what a user would ask:
# are the five likeliest classes the same, and does the language model write the same text?

# %%
MINE = "fuse_cast_norms", "undo_inplace_adds", "choose_passes"
with needs(*MINE):
    torch.compiler.reset()
    backend = Backend(choose_passes(for_inductor=False))
    classes = top_classes(torch.compile(resnet.model, backend=backend), resnet)
    tokens = greedy_tokens(torch.compile(llama.model, backend=backend), llama)
    print(resnet.describe(classes), llama.describe(tokens), sep="\n")
    assert classes == top_classes(resnet.model, resnet) and tokens == expected_tokens

    before = {name: sum(found) for name, found in counts.items()}
    with chart("Rewrites in the two models", "rewrites", height=3) as axes:
        for offset, label, made in ((-0.2, "the starter", before), (0.2, "your backend", backend.rewrites)):
            places = [row + offset for row in range(len(backend.rewrites))]
            axes.bar_label(axes.barh(places, [made.get(name, 0) for name in backend.rewrites], 0.4, label=label), padding=3)
        axes.set_yticks(range(len(backend.rewrites)), list(backend.rewrites))
        axes.set(xlim=(0, 1.5 * max(backend.rewrites.values())), ylim=(len(backend.rewrites) - 0.5, -0.5))

# %% [markdown]
# **A good place to stop.** Your backend now fuses all that it should in both models. What is left
# is to hunt a miscompile, and to time the backend.
#
# ## A miscompile
#
# A colleague sends you eight more passes, `SUSPECTS`. Each has tests, and the tests pass.

# %%
with needs(Requirement.TRANSFORMERS):
    print([a_pass.__name__ for a_pass in SUSPECTS])
    small, prompt = small_llama(), torch.arange(8)[None]

    def is_right(passes):
        torch.compiler.reset()
        with torch.no_grad():
            found = disagreement(small(prompt), torch.compile(small, backend=Backend(passes))(prompt))
        print(f"With the first {len(passes)}, it returns {found or 'the right values'}.")
        return found is None

    assert not is_right(SUSPECTS)

# %% [markdown]
# Notice the first step that we took: the fault shows in a small Llama too, which compiles in a
# second. Always shrink the model first.
#
# Next, do not read the passes. **Bisect** them. Run the first half: if the model is wrong, the
# culprit is among those, and otherwise among the rest. We always run a *prefix* of the list, and
# never a pass on its own, because a pass may fire only on what an earlier one has left.

# %% [markdown] minutes=15
# ### Find the culprit
#
# `is_right(passes[:n])` tells you whether the model is right after the first `n` passes. If it
# raises an exception, the model is wrong. Once wrong, it stays wrong with more passes.
#
# Return the index of the pass with which it first goes wrong, or `None` if it is right with all of
# them. Raise a `ValueError` if it is wrong with none of the passes at all. Each trial is a
# compilation, so make at most $\lceil \log_2 N \rceil + 2$ of them for $N$ passes, and at most 2
# for an empty list.
#
# Hint: how do I keep the ends straight?
# Try no passes and all the passes first. Then keep two counts, one known to be right and one known
# to be wrong, and halve the gap until it is 1.
#
# Hint: I am off by one
# If 4 passes are right and 5 are wrong, the culprit is the fifth, whose index is 4.

# %%
from solutions.capstone import find_culprit

# %%
with needs("find_culprit"):
    culprit = SUSPECTS[find_culprit(SUSPECTS, is_right)]
    show_source(culprit)

# %% [markdown]
# You met this mistake in lab 10. Can you see what the key leaves out? Here is what it does to a
# Llama, which takes the two halves of each query apart to rotate them:


# %%
def rotate_half(q):
    return torch.cat([-q[2:], q[:2]])


with needs("find_culprit"), torch.no_grad():
    q = torch.arange(1.0, 5)
    print("eager:   ", rotate_half(q))
    print("compiled:", torch.compile(rotate_half, backend=Backend([culprit]))(q))

# %% [markdown]
# ## An honest benchmark
#
# It is easy to measure a gain that is not there. These are the usual ways.
#
# - The first call compiles. Mixed in, it swamps the rest. Left out, it hides a real cost.
# - A machine's speed drifts, so whatever is timed last may win or lose for that alone.
# - One slow call ruins a mean. The best time, which we have used for tiny ops, is one that a user
#   seldom gets. The **median** is the time of a typical call.
# - The quickest way to a fast model is a wrong one.

# %% [markdown] minutes=20
# ### Time them fairly
#
# `candidates` maps names to functions of `x`. Return a dictionary from each name to two times: that
# of its first call, and the median of its `rounds` later calls, of which there is at least one.
# Read the time with `clock()`.
#
# - Call each candidate exactly `1 + rounds` times, with grad mode off.
# - They take turns: none is called again until all the others have been.
# - The first candidate is the baseline. Raise a `ValueError` if `disagreement(baseline's result,
#   result)` is not `None` for the first call of any other.
#
# Hint: which loop goes outside?
# The one over rounds. Treat the first calls as a round of their own, in which you keep the results.
#
# Hint: is there a median in Python?
# `statistics.median`. For an even count it takes the mean of the middle two, which `torch.median`
# does not.

# %%
from solutions.capstone import time_fairly

# %% [markdown]
# Your own passes from labs 02, 03, 07 and 10 can join in. To fetch them from the notebooks in this
# folder, change the first line below to `earlier = passes_from(".")`. They run after today's, and
# no mark depends on them.
#
# The benchmark takes a minute or so. Afterwards, try `example = llama`, which takes two or three.

# %%
earlier = []
with needs(Requirement.TRANSFORMERS):
    example = resnet

# %%
with needs(*MINE, "time_fairly", Requirement.COMPILER):
    torch.compiler.reset()
    alone = Backend([*choose_passes(for_inductor=False), *earlier])
    feeding = Backend([*choose_passes(for_inductor=True), *earlier], inductor=True)
    candidates = {
        "eager": example.model,
        "Inductor": torch.compile(example.model),
        "your passes": torch.compile(example.model, backend=alone),
        "your passes, then Inductor": torch.compile(example.model, backend=feeding),
    }
    times = time_fairly(candidates, example.input, rounds=11)
    with chart(f"{example.name}, {torch.get_num_threads()} thread(s)", "median time of a call (ms)", height=2.4) as axes:
        bars = axes.barh(list(times), [1e3 * typical for _, typical in times.values()])
        axes.bar_label(bars, [f"{1e3 * t:.3g} ms; first call {first:.1f} s" for first, t in times.values()], padding=4, size=9)
        axes.margins(x=0.65)
        axes.invert_yaxis()
    print("Your passes:", dict(+alone.rewrites), "\nFor Inductor:", dict(+feeding.rewrites))

# %% [markdown]
# Inductor does not know here that the weights are fixed, and your backend does. The peer that
# shares your assumption is `torch.compile(model, options={"freezing": True})`: add it, and see.
#
# Do not be surprised if your passes alone gain little. Nearly all of the time goes on convolutions
# and products, which they leave as they were. Run the cell again, and see how far the bars move by
# chance. The first calls will be much shorter, because Inductor's cache is now warm. Even the first
# time, the later candidates profit from what the earlier ones imported and compiled.

# %% [markdown] minutes=10
# ### What would you report?
#
# Your manager wants one sentence: "our backend is N times as fast". Say what N is in your run, and
# what you compared with. What else must a reader be told before they can trust it? Name one way in
# which the comparison favours your backend. Five or six sentences are enough.

# %%
from solutions.capstone import what_to_report

# %% [markdown]
# ## In PyTorch itself
#
# With `torch._inductor.config.freezing`, Inductor holds the weights too, and then folds batch norms
# and packs weights much as you did. `torch._inductor.compiler_bisector` bisects a miscompile, first
# to a backend and then to a single rewrite, and `TORCHDYNAMO_REPRO_AFTER=aot` writes a script that
# you can then run to shrink the graph. For a wrong result, it also needs
# `TORCHDYNAMO_REPRO_LEVEL=4`. To see why one of Inductor's patterns misses, set
# `TORCHINDUCTOR_PATTERN_MATCH_DEBUG` to the name of the node. Writes in place seldom trouble those
# patterns: `aot_autograd` has removed them, except for a `copy_` at the end for each input that
# changed.
#
# We left out the KV cache, so our language model reads its whole text again for each token. We also
# left out dynamic shapes, training, and the GPU. Each of them is a project that you now know how to
# start: capture the graph, look at it, write the smallest rewrite that helps, and try to break it.
