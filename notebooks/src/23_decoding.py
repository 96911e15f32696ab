# %% [markdown] track="A compiler of your own" hours=3 after="22" builds="A KV cache, piecewise compilation, a memory plan and padded replay. Then your compiler writes text with SmolLM2"
# # Lab 23: A token at a time
#
# This lab uses the ideas of labs 02, 04 and 06, and needs none of your earlier answers. Its last
# section collects whatever you have finished in other labs. Allow about 3 hours.

# %%
import bisect
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from course_utils import check, needs, solution
from course_utils.assembly.compiler import assemble_and_import
from course_utils.capstone.models import greedy_tokens, load_llama, small_llama
from course_utils.compiler.piecewise import compile_in_pieces, is_attention, split
from course_utils.graphs import Tracker, calls, capture, example_value, storage_id, written_by
from course_utils.labs.buffers import arena_bytes, most_live_bytes, pooled_by_size, show_plan, unet
from course_utils.labs.decoding import (
    Cache, Llama, Recording, Sizes, generate, time_to_read, with_weights_of,
)
from course_utils.requirements import Requirement
from course_utils.timing import best_times
from course_utils.views import chart, show_source, show_table

_ = torch.manual_seed(0)

# %% [markdown]
# A language model writes one token, and must have it before it can begin the next. That loop is
# **decoding**. How much quicker is a step on one token than a step on sixteen? Here is SmolLM2, with
# 30 layers and 135 million weights (a download of 270 MB). Beside it are a loop that only reads
# those weights, and a model as deep that has next to none.

# %%
# NBVAL_SKIP
# (That line spares the course's own tests this cell. It does nothing for you.)
with needs(Requirement.TRANSFORMERS):
    smol, token = load_llama(), torch.tensor([[1]])
    jobs = {
        f"{smol.name}, 16 tokens": partial(smol.model, token.repeat(1, 16)),
        f"{smol.name}, 1 token": partial(smol.model, token),
        "30 layers of width 32, 1 token": partial(small_llama(layers=30), token),
    }
    times = dict(zip(jobs, best_times(*jobs.values(), rounds=5), strict=True))
    times[f"reading the weights of {smol.name}"] = time_to_read(smol.model)
    show_table(["work", "ms"], [(name, f"{1000 * t:.1f}") for name, t in times.items()])

# %% [markdown]
# A sixteenth of the arithmetic takes nowhere near a sixteenth of the time. The last two rows are
# the reasons, and neither shrinks with the number of tokens.
#
# **Memory.** A weight is four bytes, and one token uses it for one multiply-add. The weights are far
# larger than the processor's caches, so each step fetches them all again, and the arithmetic waits.
# If they take $W$ bytes and memory delivers $B$ a second, no compiler can get more than $B / W$
# tokens a second out of one sequence. The way round is to let several tokens share each read.
#
# **Python.** The narrow model computes almost nothing. Its time is that of a few thousand trips
# through the interpreter, the dispatcher and the allocator. This is **launch overhead**.
#
# A compiler can remove the second and come close to the first. To be of use in a server it must
# also not recompile as the text grows, not take minutes over 30 layers that are all alike, and cope
# with a batch that changes at every step. You will solve each of those, much as the server vLLM
# does, and then your own compiler will write text with SmolLM2.
#
# ## A cache that keeps its shape
#
# In causal attention, the key and value of a token never change once they are made. So a **KV
# cache** keeps them, and a step computes only the new token's. The obvious cache grows.


# %%
def with_a_growing_cache(q, k, v, keys, values):
    keys, values = torch.cat([keys, k], dim=2), torch.cat([values, v], dim=2)
    return F.scaled_dot_product_attention(q, keys, values), keys, values


torch.compiler.reset()
tracker, (keys, values) = Tracker(), torch.zeros(2, 1, 2, 0, 8)
growing = torch.compile(with_a_growing_cache, backend=tracker)
for _ in range(8):
    _, keys, values = growing(*torch.randn(3, 1, 2, 1, 8), keys, values)
print("The graph that served each token:", tracker.served)
assert len(tracker.graphs) > 1

# %% [markdown]
# Dynamo compiles again until it has made the length symbolic, as in lab 04. Even then each step
# copies the whole cache to a new address, and has shapes that no step had before. A **static cache**
# is allocated once, at its full capacity, and written in place.
#
# A server also does not think in sequences of equal length. Its batch is a list of **rows**, each
# one token, with the number of its sequence and its position there. Some rows may be a whole prompt
# (**prefill**) while others each continue a different text, and sequences come and go between steps
# (**continuous batching**). Our `Llama` takes such rows. Attention is the only place where they
# meet, and that is left to you.

# %%
show_source(Llama.forward)

# %% [markdown] minutes=15
# ### Attention on a static cache
#
# `q` is (rows, heads, d), and `sequences` and `positions` have an integer for each row. `k` and `v`
# are like `q`, but may have fewer heads: each then serves a run of neighbouring query heads, as with
# `enable_gqa`. `cache.keys` and `cache.values` are (sequences, capacity, key heads, d).
#
# Return the attention of each row, in the shape of `q`. A row sees its own position and the earlier
# ones, in its own sequence. Those tokens came in earlier calls, or come in this one, in any order.
# Afterwards the cache's two tensors hold the new keys and values too, and are otherwise as they
# were. A place that has not been written may hold the keys and values of an earlier text.
#
# For a given number of rows, Dynamo must make one graph of your function, with one call of
# `F.scaled_dot_product_attention`, in which no size or Python number depends on a tensor's values.
#
# Hint: each row needs a different number of keys
# They cannot get different numbers. What else can keep a key from counting?
#
# Hint: what do I give to attention?
# Treat each row as a batch of its own, with one query. Indexing the cache with a tensor of
# sequences gives every row its keys, and a mask can be made by comparing with `positions`.

# %%
from solutions.decoding import cached_attention

# %% [markdown]
# `generate` is the decoding loop, with one row in each step. This model has random weights, and
# eight narrow layers.

# %%
with needs("cached_attention"):
    torch.compiler.reset()
    llama, tracker = Llama(cached_attention, Sizes(layers=8)), Tracker()
    text = generate(llama, prompt=[1, 2, 3], length=12)
    assert generate(torch.compile(llama, backend=tracker), [1, 2, 3], 12) == text
    print("The graph that served each token:", tracker.served)
    print("It has", len(calls(tracker.graphs[0])), "calls.")
    assert len(tracker.graphs) == 1

# %% [markdown]
# The price is that attention covers the whole capacity at every step, however little is in use.
#
# ## Compile a layer once
#
# Dynamo unrolled the loop over the layers. Every later stage will now lower, rewrite and schedule
# the same layer eight times, or for a large model eighty. **Piecewise compilation** cuts the graph
# into **pieces**, compiles each distinct one once, and calls them in turn. Weights are inputs of
# Dynamo's graph, so one compiled piece can serve every layer.
#
# The graph has no loop to say where a layer begins. But each layer has one attention, so what lies
# from one attention to the next repeats as well.
#
# A value **crosses** a cut if it is an input of the graph or is made before the cut, and is used or
# returned after it. Each piece is compiled alone, and knows of such values only as its inputs. That
# can hide something. Here is a piece as lowering leaves it, with its write put off to the end:


# %%
def piece(cache, first):
    cache.add_(1)
    return first * 2


def lowered_piece(cache, first):
    changed, result = cache + 1, first * 2
    cache.copy_(changed)
    return result


for function in (piece, lowered_piece):
    memory = torch.zeros(3)
    print(f"{function.__name__:14}", function(memory, memory[:1]))

# %% [markdown]
# The two agree unless `first` is a view, or **alias**, of `cache`. In the whole graph the compiler
# would have seen that view being made. The course's driver notices such inputs when it is called,
# and saves the result by running the piece uncompiled. A good cut does not let it come to that.

# %% [markdown] minutes=25
# ### Where to cut
#
# Return the calls of Dynamo's graph after which a new piece begins, as a list in the graph's order,
# and leave the graph as it is. For each node that `is_attention`, there is a cut at the first safe
# place after it. Two attentions may come to share a cut, and there is none after the graph's last
# call. A place is safe if two things hold of the values that cross it:
#
# - Each of them is a tensor, since a compiled piece can take nothing else.
# - No two of them share memory that any call after the cut writes to.
#
# `example_value(node)` gives a node's value, as a fake tensor if it is a tensor. `storage_id(tensor)`
# identifies its memory, and `written_by(call)` lists the nodes that a call writes to. Nodes can be
# compared by their order, as in `a < b`.
#
# Hint: what could cross, if not a tensor?
# Print the graph of a case that fails: `print(capture(function, *inputs)[0].graph)`. A call with
# several results has a tuple for its value, and a tuple may not cross.
#
# Hint: the write is to a node that does not cross
# It may be a view that is made after the cut. Ask about storages, and not about nodes.
#
# Hint: how do I arrange it?
# Write a test of one place first: find what crosses, and count those by storage. Then walk along the
# calls, and remember whether an attention is still waiting for its cut.

# %%
from solutions.decoding import choose_cuts

# %% [markdown]
# `split` makes the pieces, with `torch.fx.passes.split_module`. Are the second and the third the
# same? Their code does not say so.

# %%
row = torch.tensor([1]), torch.tensor([0]), torch.tensor([0])
with needs("cached_attention", "choose_cuts"):
    graph, _ = capture(llama, *row)
    pieces = list(split(graph, choose_cuts(graph))[1].values())
    print("Calls in each piece:", [len(calls(each)) for each in pieces])
    for each in pieces[1:3]:
        print(calls(each)[2].name, "takes", *calls(each)[2].all_input_nodes)
    assert len(pieces) == 9 and pieces[1].code != pieces[2].code

# %% [markdown]
# We need a **cache key**: a value under which to file a compiled piece. It can err in two ways. If
# it tells equal pieces apart, we compile again, and lose some seconds. If it takes different pieces
# for equal, a layer runs another layer's code, and nothing reports it.

# %% [markdown] minutes=20
# ### When two pieces are the same
#
# `inputs` has a real tensor for each placeholder of the piece, whose nodes may have no example
# values. A piece has only placeholders, calls and an output. Return a hashable key, made of
# Python's and torch's own types, and change nothing.
#
# Two pieces must get equal keys if they differ only in the names of their nodes, and in the values
# and addresses of their inputs. They must get different keys if one graph could compute anything
# else than the other, down to a dtype or the sign of a zero.
#
# The keys must also differ if the code compiled for one could be wrong for the other's inputs. A
# backend may rely on each input's class, shape, strides, dtype, device and `requires_grad`, and on
# which inputs share a storage.
#
# Hint: without its name, how do I refer to a node?
# Think of what a node of one layer has in common with its counterpart in the next. `map_arg(nest,
# function)` replaces every node in a nest of arguments. A placeholder's `target` is a name too.
#
# Hint: different constants give one key
# Try `len({1, 1.0, True})` and `0.0 == -0.0`. Which built-in function shows the difference?
#
# Hint: with the storages in it, no two layers match
# It matters which inputs are on the same storage, and not which storage that is. It is the problem
# of the nodes' names again.

# %%
from solutions.decoding import piece_key

# %% [markdown]
# `compile_in_pieces` puts your two answers in front of any backend. This one only notes what it is
# given. In the picture each bar is a piece, and those that share compiled code share a colour.

# %%
with needs("cached_attention", "choose_cuts", "piece_key"):
    torch.compiler.reset()
    tracker = Tracker()
    in_pieces = partial(compile_in_pieces, tracker, choose_cuts=choose_cuts, piece_key=piece_key)
    assert generate(torch.compile(llama, backend=in_pieces), [1, 2, 3], 12) == text

    lengths = [len(calls(each)) for each in tracker.graphs]
    served = tracker.served[: len(pieces)]
    title = f"{sum(lengths)} of {len(calls(graph))} calls are compiled"
    with chart(title, x="place in Dynamo's graph (calls)", height=2.2) as axes:
        starts = [sum(lengths[n] for n in served[:index]) for index in range(len(served))]
        for number, length in enumerate(lengths):
            own = [start for start, n in zip(starts, served, strict=True) if n == number]
            axes.barh([number] * len(own), length, left=own, edgecolor="white")
        axes.set_yticks(range(len(lengths)), [f"compiled piece {n}" for n in range(len(lengths))])
        axes.invert_yaxis()
    assert len(lengths) == 3

# %% [markdown]
# Three pieces, for any depth: the way in, the layer, and the way out. Dynamo still traces every
# layer, and with freezing each layer's weights must still be packed, so the first call does not
# shrink as much as the picture suggests. Each later call pays a little Python for each piece, and
# nothing is fused across a cut.
#
# ## A plan for memory
#
# With every shape fixed, the compiler knows each **buffer** that its kernels will need: how large it
# is, and its **lifetime**, from the step that writes it to the last that reads it. So a step need
# not allocate at all. The compiler sets aside one block, the **arena**, and gives each buffer an
# offset in it. Buffers that are never live together can use the same bytes. A smaller arena leaves
# more memory for the KV cache, and more of it stays in the processor's caches.
#
# Draw a buffer as a rectangle, with its lifetime across and its bytes upwards. A plan slides each up
# or down until none overlap. Here is a U-Net, under a plan that reuses a dead buffer only for
# another of just the same size.

# %%
buffers = unet(side=256, channels=[32, 64, 128, 256]).for_inference()
show_plan("A U-Net, pooled by size", buffers, pooled_by_size(*buffers))

# %% [markdown]
# No plan can go below the dashed line, the most that is live in any one step. Not every set of
# buffers can reach it, and to find the best plan is NP-hard. So this is a matter of design.

# %% [markdown] minutes=30
# ### Plan the arena
#
# `sizes` has each buffer's bytes, a multiple of 64, and `lives` has the `range` of steps in which it
# is live. Return a dictionary with each buffer's offset, an `int` that is a multiple of 64 and not
# negative. Two buffers that are live in the same step must share no byte. The keys can be hashed,
# but they have no order.
#
# Any valid plan passes, and is marked by its cost, `arena_bytes(sizes, offsets)`. A case pays
# nothing at the cost of `pooled_by_size`, in full at the reference's or below, and in proportion
# between. The hidden cases have other models of the same families, which are in
# `course_utils.labs.buffers`. The reference can be beaten.
#
# Your compiler will call this on hundreds of buffers, so keep it well under a second for those.
#
# Hint: my plan is valid, and far from the reference
# Draw it with `show_plan`, and look at the holes. Could the highest buffer have gone in one, or in
# two that touch?
#
# Hint: I do what `malloc` would, and still lose on the U-Net
# `malloc` must answer each request without knowing the next. You know them all, and need not place
# them in order of time. How do you pack a suitcase?

# %%
from solutions.decoding import plan_memory

# %%
with needs("plan_memory"):
    offsets = plan_memory(*buffers)
    show_plan("The U-Net, by your plan", buffers, offsets)
    print(f"{arena_bytes(buffers[0], offsets) / most_live_bytes(*buffers):.3f} times the lower bound")

# %% [markdown]
# ## Record once, and replay
#
# Now nothing about a step changes but the contents of memory: the same kernels run in the same
# order on the same addresses. So the list of launches can be made once, and run again with no
# Python to work it out. On a GPU that list is a **CUDA graph**, and making it is called **capture**.
#
# A `Recording` obeys the same rules on a CPU. Making one runs the function once, writes included, and
# notes each operator with the very tensors that it read and wrote. Its `inputs` and `result` are
# those that every `replay()` uses, which takes no arguments and returns nothing.

# %%
x, scale = torch.ones(2), 10
recording = Recording(lambda x: x * scale + 1, x)
first = recording.result
print("recorded:           ", first)

x, scale = torch.zeros(2), 1000
recording.replay()
print("with new variables: ", recording.result)
assert recording.result.tolist() == [11, 11]

recording.inputs[0].fill_(5)
recording.replay()
print("with new contents:  ", recording.result)
print("the first result is:", first)
assert first.tolist() == [51, 51]

try:
    Recording(lambda x: x if x.sum() > 0 else -x, x)
except RuntimeError as error:
    print("with a branch:      ", error)

# %% [markdown]
# A recording has one shape, and a server's batch has any number of rows. To record every number
# would take too long and hold too much memory. So a server records a few sizes, and fills each batch
# up to the next with **padding**. Since the rows share one read of the weights, a few more cost
# little. Which sizes? Here are three choices, on traffic in which small batches are the commonest.

# %%
batches = range(1, 257)
choices = {
    "the largest alone": [256],
    "powers of two": [2**n for n in range(9)],
    "1, 2, 4 and multiples of 8": [1, 2, 4, *range(8, 257, 8)],
}
rows = []
for name, sizes in choices.items():
    padded = {n: min(size for size in sizes if size >= n) for n in batches}
    rows_run = sum(padded[n] / n for n in batches)  # a batch of n rows comes with frequency 1 / n
    rows.append((name, len(sizes), f"{1 - len(batches) / rows_run:.0%}"))
show_table(["sizes", "recordings", "rows that are padding"], rows)

# %% [markdown]
# Padding is not free of danger, though. The step cannot know which rows are real, and writes every
# one of them to the cache. So a server keeps one spare sequence that nobody reads, and a row of
# padding is a token for that.

# %% [markdown] minutes=20
# ### Replay at padded sizes
#
# `step` takes tensors that have the same number of rows, and returns one with a row for each. It may
# also write to something other than its inputs, such as a cache. `padding` has one row for each input, so it has one
# dimension fewer. The step may run on such rows any number of times, and do no harm.
#
# Return a function that takes the same inputs as `step`, with one row or more. Its caller cannot
# tell it from `step`, now or after later calls: not by its results, by what has been written, or by
# the tensors that were passed in.
#
# But each call runs on the smallest of the `sizes` that has room for it, and the Python of `step`
# runs at most once for each size, to make a `Recording`. A call with too many rows for any size goes
# to `step` itself.
#
# Hint: every call gives the first call's result
# Look again at the cell with `scale`. What is the only way to tell a replay anything?
#
# Hint: the results are right, and what the step writes is not
# List every row that the step ever runs on, while it is being recorded too. Each must be padding, or
# a row of the present call that has not run yet.

# %%
from solutions.decoding import padded_replay

# %% [markdown]
# Here is a small server at work. Three sequences arrive at different times, each with a prompt, and
# leave when they are done. Sequence 3 is the spare one.

# %%
traffic = [  # the rows of each step, as (sequence, position)
    [(0, 0), (0, 1), (0, 2)],
    [(0, 3), (1, 0), (1, 1), (1, 2), (1, 3), (1, 4)],
    [(0, 4), (1, 5), (2, 0), (2, 1)],
    [(0, 5), (1, 6), (2, 2)],
    [(1, 7), (2, 3)],
    [(2, 4)],
]
steps = [(torch.randint(64, (len(rows),)), *torch.tensor(rows).T) for rows in traffic]

with needs("cached_attention", "padded_replay"):
    server = Llama(cached_attention, Sizes(layers=8, sequences=4))
    replayed = padded_replay(server, [1, 4, 8], padding=torch.tensor([0, 3, 0]).unbind())
    found = [replayed(*step) for step in steps]
    torch.testing.assert_close(found, [server(*step) for step in steps])
    times = best_times(partial(server, *steps[-1]), partial(replayed, *steps[-1]), rounds=20)
    show_table(["one row", "eager", "replayed"], [("ms", *(f"{1000 * t:.2f}" for t in times))])

# %% [markdown]
# Expect a small gain, or none. A `Recording` skips the model's Python and its views, but it still
# calls each operator from Python, and then copies the result into place. It is for learning the
# rules. The full code generator of lab 22 does the real thing for a CPU: it writes a table of kernels
# and their addresses in your arena, and one call of C runs down that table.
#
# | | Here | On a GPU |
# |---|---|---|
# | The limits | Reading the weights, and launching | The same. Memory is tens of times faster and Python is not, so launching matters far more |
# | How they combine | They add up, since one processor does both | Python queues kernels while the GPU runs earlier ones, so a step takes about the longer of the two |
# | Making the list | Runs the function | Capture runs the Python and no kernel. A warm-up call comes first |
# | A replay | Fixed shapes and addresses, and no decision in Python | The same, in one launch |
# | Reading a tensor with `.item()` | An error while recording | An error during capture. At other times it makes Python wait for the GPU |
# | Memory between kernels | An arena, planned by lifetimes | A pool that the allocator reserves for the graph. Graphs that never run together can share one |

# %% [markdown] minutes=10
# ### What limits a token?
#
# A model has 16 GB of 16-bit weights, on a GPU that reads 2 TB a second. An eager step launches 1,200
# kernels, at 10 microseconds of Python each. How many tokens a second could one sequence get in
# eager mode, and with replay? What would 4-bit weights gain, without replay and with it? And why does a server gladly pad
# 5 rows to 8, but not record a size for a prompt of 2,000? Five or six sentences are enough.

# %%
from solutions.decoding import what_limits_a_token

# %% [markdown]
# ## Your compiler writes
#
# **Save this notebook**, and run the next cell. As at the end of lab 21, it checks the notebooks in
# this folder, and collects your finished stages in `my_compiler.py`. With many labs finished, it
# takes a minute or two.

# %%
# NBVAL_SKIP
my_compiler = None
with needs("cached_attention"):
    Llama(cached_attention, Sizes())(*row)  # there is no point until this works
    my_compiler = assemble_and_import(Path.cwd())

# %% [markdown]
# `with_weights_of` gives our `Llama` the weights of SmolLM2, in all 30 layers, with your attention.
# The text must be what transformers itself writes. The first call compiles, which can take a minute.

# %%
with needs("cached_attention", Requirement.TRANSFORMERS):
    if my_compiler:
        torch.compiler.reset()
        model = with_weights_of(smol.model.model, cached_attention)
        fast = my_compiler.compile(model, freezing=True, piecewise=True)
        prompt, start = smol.input[0, : smol.prompt_length].tolist(), time.perf_counter()
        generate(fast, prompt, 2)
        print(f"The first call took {time.perf_counter() - start:.0f} s.\n")

        written = generate(fast, prompt, 32)
        print(smol.describe(written))
        assert written[:13] == greedy_tokens(smol.model, smol, count=13 - len(prompt))

        eager, yours = best_times(*(partial(generate, f, prompt, 17) for f in (model, fast)), rounds=3)
        speeds = {"eager": 16 / eager, "your compiler": 16 / yours, "reading the weights": 1 / time_to_read(model)}
        with chart(f"{smol.name}, one sequence", x="tokens a second", height=2) as axes:
            bars = axes.barh(list(speeds), list(speeds.values()), color=["#E69F00", "#0072B2", "#999999"])
            axes.bar_label(bars, fmt="%.1f", padding=3)
            axes.margins(x=0.1)
            axes.invert_yaxis()

# %% [markdown]
# The grey bar is the memory's limit, as well as a plain loop can measure it. What to expect of the
# blue one depends on the table of stages:
#
# | If the table says "yours" for | Expect |
# |---|---|
# | Nothing | The right text, at about eager's speed or below it. Most of a step is in the library's products, which both use |
# | The pieces | A shorter first call, and much the same speed. Compare `piecewise=False` |
# | The code generator of lab 21 | Little change. It fuses what lies between the products, and on one row that is next to nothing |
# | The products of lab 22 | A clear gain, to half of the grey bar or more. The kernels of a piece run from a table, on an arena of your planning |
# | The tracer of lab 20 | No Dynamo, and a slightly slower step, since your guards check every weight in Python |
#
# If a warning says that your tracer cannot follow `cached_attention`, the graph breaks in every
# layer, and that is slow. Rewrite the line, or let Dynamo capture the model:
# `torch.compile(model, backend=partial(my_compiler.backend, freezing=True, piecewise=True))`.
#
# Near the grey bar, a better compiler has little left to give. The rest must come from reading fewer
# bytes, as quantisation does in lab 11, or from more tokens for each read: a larger batch, or
# **speculative decoding**, in which a small model guesses several tokens and the large one checks
# them all in one step.
#
# ## In vLLM, and in PyTorch itself
#
# | Yours | Theirs |
# |---|---|
# | `cached_attention` | `StaticCache` in transformers. vLLM's cache is **paged**: a sequence owns a list of small blocks, which its attention kernel follows, so no capacity is set aside for it |
# | `choose_cuts` | `VllmBackend`, in `vllm.compilation`, which splits Dynamo's graph at attention |
# | `piece_key` | The key of Inductor's `FxGraphCache`. `torch.compiler.nested_compile_region` lets a model mark its repeated block, so that it is compiled once |
# | `plan_memory` | `torch._inductor.codegen.memory_planning`, which is off by default. Without it Inductor reuses dead buffers of the same size |
# | `padded_replay` | vLLM's model runner fills the fixed inputs, and its `CUDAGraphWrapper` replays. In PyTorch, `mode="reduce-overhead"` records each size that it meets, and does not pad |
#
# vLLM's chief reason to cut is one that we did not have. Its attention kernels depend on how the rows
# divide into sequences, and not all of them can be captured. So it cuts on both sides of attention,
# runs that eagerly, and replays the pieces between, which treat every row alike. Where the kernel
# allows, it can also capture a step of pure decoding whole. Its default sizes are 1, 2, 4 and
# then multiples of 8, with wider gaps past 256. And it compiles the pieces with a symbolic number of rows, fixing that only in
# the recordings. `compile_in_pieces` needs fixed sizes, and hands any other graph on whole, as it
# does one that needs gradients.
#
# We left out sampling, the scheduler that chooses each step's rows, and a cache of compiled pieces
# on disk.

# %%
from torch._inductor import config

assert not config.memory_planning and config.allow_buffer_reuse
assert torch._inductor.list_mode_options("reduce-overhead") == {"triton.cudagraphs": True}
