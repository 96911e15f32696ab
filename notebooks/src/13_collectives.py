# %% [markdown] track="Serving" hours=3 after="10" builds="Tensor, sequence and expert parallelism, run on two real ranks"
# # Lab 13: One model on two ranks
#
# This lab uses lab 10's lowered graphs and its tools, and none of your answers. Allow about 3
# hours: two for the exercises, and one to read and run the rest. A place to stop is marked near the
# middle.

# %%
import copy
import operator
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from course_utils import check, needs, solution
from course_utils.graphs import (
    add_call, arguments, aten, bytes_of, calls, find_calls, is_call, largest_difference, propagate,
    result_of, shape_of, source_of, tidy,
)
from course_utils.labs.collectives import (
    add_all_gather, add_reduce_scatter, can_share_rows, erase_collective, started_by,
)
from course_utils.ranks import can_run_ranks, run_on_ranks
from course_utils.requirements import Requirement, shortfall
from course_utils.serving.collectives import (
    ALL_GATHER, ALL_REDUCE, WAIT, WORLD, all_gather, all_reduce, all_to_all, matmul_all_reduce,
    own_rows, reduce_scatter,
)
from course_utils.serving.decoder import Decoder, Design, shard
from course_utils.serving.experts import combine, dispatch, grouped_mm
from course_utils.serving.kernels import add_rms_norm, kernel_of, rms_norm
from course_utils.serving.lowering import lower
from course_utils.serving.simulation import Traffic, simulate_ranks
from course_utils.views import chart, show_code, show_rewrite, show_source, show_table


def on_two_ranks(function):
    """What `function(rank)` gives in each of two processes. Where that needs WSL, in two threads."""
    return run_on_ranks(function) if can_run_ranks() else simulate_ranks(function)[0]


if not can_run_ranks():
    print(shortfall("This lab", [Requirement.FORK]), "Here, two threads will play the ranks.")
_ = torch.manual_seed(0)

# %% [markdown]
# A large model does not fit on one device, so each layer's matrices are cut up among several. Each
# device has a process of its own, called a **rank**, and all the ranks run the same program. Here
# is our decoder on two real ones.
#
# `on_two_ranks` starts two processes and joins them with `init_process_group("gloo")`, as a script
# under `torchrun` would. `shard` gives a rank its part of the weights, which in PyTorch is the job
# of `parallelize_module`.

# %%
decoder = Decoder(Design(flat=True, fused=True))  # as lab 10's passes leave it
prompt = decoder.prompt(length=12)
logits = decoder(*prompt)
parts = [shard(decoder, rank, ranks=2) for rank in range(2)]


def report(rank):
    x = parts[rank].embedding(prompt[0].flatten())
    first_norm = parts[rank].layers[0].attention_norm(x, None, x.shape)[0]
    return largest_difference(parts[rank](*prompt), logits), first_norm


(error, mine), (_, yours) = on_two_ranks(report)
layers = [sum(p.nbytes for p in model.layers.parameters()) for model in (parts[0], decoder)]
print(f"A rank holds {layers[0] / layers[1]:.0%} of the layers' weights. Its logits are off by {error:.0e}.")
print("Both ranks computed the very same norm:", torch.equal(mine, yours))
assert error < 1e-5 and torch.equal(mine, yours)

# %% [markdown]
# The weights are shared out, and the answer is right. But each rank computes every norm in full,
# and holds every residual in full. With eight ranks, that is done eight times. You will write the
# passes that share out this work too, without sending a byte more.
#
# ## Tensor parallelism
#
# How can half of the weights be enough? A feed-forward network is $f(XA)\,B$, where $f$ works on
# each hidden unit by itself. Give rank $r$ some of the units: their columns $A_r$ and their rows
# $B_r$. Then
#
# $$f(XA)\,B = \sum_r f(XA_r)\,B_r$$
#
# Each rank computes its term without a word to the others, and only the sum needs them all.
# Attention is cut up in the same way, by heads. This is **tensor parallelism**.

# %% [markdown] minutes=10
# ### Shard a feed-forward network
#
# This network keeps its gate in the left half of `gate_up`, and has a bias:
#
# ```python
# gate, up = (x @ gate_up).chunk(2, dim=1)
# result = (F.silu(gate) * up) @ down + bias
# ```
#
# Return the three tensors that one rank uses in that same code, such that the ranks' results add up
# to the whole network's. Each rank gets an equal share of the hidden units, and its two matrices
# are copies, not views. If the ranks do not divide the units, raise a `ValueError`.
#
# Hint: the shapes are right and the sum is not
# The left half of `gate_up` is all gates. Cut each half among the ranks, and join this rank's two
# pieces.
#
# Hint: it is right only without a bias
# All the ranks' biases end up in the sum.

# %%
from solutions.collectives import shard_feed_forward

# %% [markdown]
# ## Collectives
#
# An op in which all the ranks take part is a **collective**. The sum above is an **all-reduce**. A
# **reduce-scatter** gives each rank only its share of the sum's rows, and an **all-gather** joins
# the ranks' rows. Our functions of those names call the ops in `torch.ops._c10d_functional`.
# `own_rows` is no collective. It is a copy of `x.chunk(ranks)[rank]`, a rank's share, or *local
# shard*, of a tensor that it has whole.
#
# `simulate_ranks` stands in for a process group. It runs the ranks as threads of this process, and
# works out the bytes that each would send. The checks use it, because a mistake that would hang
# real ranks is a plain error there.

# %%
rows = []
for name, function in {
    "x": lambda x: x,
    "all_reduce(x)": all_reduce,
    "reduce_scatter(x, 2)": lambda x: reduce_scatter(x, 2),
    "all_gather(x, 2)": lambda x: all_gather(x, 2),
    "own_rows(x, 2)": lambda x: own_rows(x, 2),
    "all_gather(reduce_scatter(x, 2), 2)": lambda x: all_gather(reduce_scatter(x, 2), 2),
}.items():
    results, sent = simulate_ranks(lambda rank, f=function: f(torch.tensor([1, 2]) * 10**rank).tolist())
    rows.append((name, *results, sent[0]))
show_table(["", "on rank 0", "on rank 1", "bytes sent by each"], rows)
assert rows[1][1:] == rows[-1][1:]

# %% [markdown]
# Compare the second row with the last. A reduce-scatter followed by an all-gather gives the same
# result as an all-reduce. It sends the same bytes too, because the usual all-reduce for large
# tensors, the **ring**, works in just that way. Each rank sums one part, and then the parts are
# passed around.
#
# In between, each rank holds the finished sum for some of the rows. A norm works on each row by
# itself, so that is the moment to apply it:
#
# $$\mathrm{norm}(\text{all-reduce}(x)) = \text{all-gather}(\mathrm{norm}(\text{reduce-scatter}(x)))$$
#
# The rows are the tokens of a sequence, so this is called **sequence parallelism**.
#
# In a graph, a collective is two nodes. One starts it and returns at once, and `wait_tensor`, which
# we call `WAIT`, gives the result when it has arrived. Neither writes to anything, so these are
# called **functional** collectives. The `'0'` names the group of all the ranks, which we call
# `WORLD`. As in lab 10, `lower` gives the graph of ATen ops that `aot_autograd` hands to a backend.

# %%
x, w = torch.randn(6, 8), torch.randn(8)
gm, _ = lower(lambda x, w: rms_norm(all_reduce(x), w, 1e-5), x, w)
show_code(gm)
print(started_by(calls(gm)[1], ALL_REDUCE))

# %% [markdown]
# From here on, "an all-reduce" and "its users" mean the wait and the wait's users. `ALL_REDUCE` and
# `ALL_GATHER` are our names for the ops that start a collective. FX has no tools that treat the
# pair as one, so here are ours. They are a few lines each, around `node.args`,
# `graph.call_function` and `graph.erase_node`.
#
# | Tool | Does |
# |---|---|
# | `started_by(node, op)` | if the node waits for an `ALL_REDUCE` or `ALL_GATHER`, gives that call's arguments, with its tensor under `"input"` and an all-reduce's kind under `"reduce_op"`; otherwise `None` |
# | `add_reduce_scatter(before, x, ranks)` | inserts both nodes, for a sum, and returns the wait |
# | `add_all_gather(before, x, ranks)` | likewise |
# | `erase_collective(wait)` | erases both nodes, once the wait has no users |
# | `can_share_rows(node, ranks)` | whether the tensor has two dimensions or more, and the ranks divide the first |
#
# From lab 10, `find_calls(gm, op)` lists the calls of an op, and `add_call(before, op, *args)` inserts one.
# End each pass with `tidy`, lab 10's form of `eliminate_dead_code` and `recompile`. **`tidy` never
# erases a collective**, even an unused one, since another rank may be waiting for it. Your pass has
# to erase it. And a node that you have replaced still counts as a user of its inputs, until you
# erase it with `gm.graph.erase_node`.

# %% [markdown] minutes=20
# ### Shard the plain norms
#
# Rewrite each `rms_norm` of an all-reduce by the equation above, if the reduction is a `"sum"` and
# the rows can be shared. If the all-reduce has other users, give them an all-gather of the
# scattered sum. A second norm of that sum can be treated as one of those, or rewritten too. Leave
# neither the all-reduce behind, nor a gather that nothing uses. Return the number of norms rewritten.
#
# Hint: `erase_collective` says that the wait still has users
# The old norm is one. Erase it first, and then see whether there are others.
#
# Hint: where do the new nodes go?
# The reduce-scatter and the gather for other users go before the old wait. The new norm and its
# gather go before the old norm, since its weight may be computed late.

# %%
from solutions.collectives import shard_norms

# %%
with needs("shard_norms"):
    gm, _ = lower(lambda x, w: rms_norm(all_reduce(x), w, 1e-5), x, w)
    before = copy.deepcopy(gm)
    assert shard_norms(gm, ranks=2) == 1
    propagate(gm)
    show_rewrite(before, gm)

# %% [markdown]
# ## The residual
#
# Only the decoder's first norm is that plain. The others are `add_rms_norm`, which adds the
# residual first and has two results: the norm, and the sum, which is the next residual. Both norms
# are custom ops from lab 10, and `add_rms_norm` stands for an addition and then `F.rms_norm`.
# Addition works row by row too, so the same idea applies, with this rank's rows of both terms.
#
# Two passes will need to move such a norm onto the rows, so we write that step first.

# %% [markdown] minutes=10
# ### Move one norm onto the rows
#
# `norm` is a call of `add_rms_norm`. You get two nodes that hold this rank's rows of its two terms.
# Add an `add_rms_norm` of those, with the same weight and eps. For each result of the old call that
# has a `getitem`, gather the same result of the new call, and put that all-gather in the place of
# the `getitem`. Then erase the old call, and return the new one. This is no pass, and does not
# tidy.
#
# Hint: how do I find the results that are in use?
# They are the old call's users. Each is an `operator.getitem`, with its index in `args[1]`.
#
# Hint: the old call cannot be erased
# Erase its `getitem` nodes first, with `norm.graph.erase_node`. Loop over a copy of `norm.users`.

# %%
from solutions.collectives import add_norm_on_rows

# %% [markdown] minutes=15
# ### Shard the norms that add
#
# Call a term of an `add_rms_norm` *scatterable* if it is an all-reduced `"sum"` that has no other
# user, and its rows can be shared. Move each norm that has such a term onto the rows. A scatterable
# term becomes one reduce-scatter, even if it is both terms, and its all-reduce is erased. Of any
# other term, take `own_rows(term, ranks)`. Return the number of norms moved.
#
# Hint: how do I add `own_rows`?
# It is an op like any other: `add_call(norm, own_rows, term, ranks)`.
#
# Hint: in which order?
# Make the rows of both terms, then move the norm, and only then erase the all-reduces.

# %%
from solutions.collectives import shard_add_norms

# %% [markdown]
# **A good place to stop.** Both kinds of norm can now work on a rank's own rows. What is left is to
# remove the traffic that this has added, to fuse a product with its sum, and to send tokens to
# experts on other ranks.
#
# ## The second gather
#
# So far, sharding the norms is a bad bargain. Where the sum goes on as the residual, an all-reduce
# has become a reduce-scatter and *two* all-gathers, which send half as much again. But look at what
# happens to the second gather, between one norm and the next.


# %%
def two_blocks(x, residual, w):
    x, residual = add_rms_norm(all_reduce(x), residual, w, 1e-5)
    return add_rms_norm(all_reduce(x.sin()), residual, w, 1e-5)[0]


with needs("shard_add_norms", "add_norm_on_rows"):
    gm, _ = lower(two_blocks, x, x + 1, w)
    assert shard_add_norms(gm, ranks=2) == 2
    show_code(gm)

# %% [markdown]
# The residual is gathered, only for the next norm to take its own rows of it again. Those are the
# rows that this rank had to begin with. Nothing but norms ever reads the residual, so it can stay
# sharded from the first layer to the last.
#
# One kind of norm is still in the way. Some blocks need no all-reduce, such as a mixture whose
# experts are all on every rank. The norm after such a block has not been moved, so it reads the
# gathered residual itself.
#
# The next check's programs call `sharded_norm(x, residual, w)`. That is short for one norm as your
# last pass leaves it, as in the graph above: a reduce-scatter, `own_rows`, the norm, and a gather of each result.

# %% [markdown] minutes=25
# ### Keep the residual sharded
#
# Go through the `add_rms_norm` calls in order, and take two steps with each.
#
# 1. If either term is an all-gather that has no other user, and its rows can be shared, move the
#    norm onto `own_rows` of both its terms.
# 2. Then, whether you moved it or not, look at both terms. Replace one that is `own_rows` of an
#    all-gather with that gather's input. If the gather has no users left, erase it.
#
# Return the number of norms that you changed.
#
# Hint: step 2 does nothing after step 1
# The old norm has been erased. Go on with the one that `add_norm_on_rows` returns.
#
# Hint: a gather is never erased
# The `own_rows` node is still its user. Replace all uses of that node, and erase it first.
#
# Hint: only the first norm of a chain is changed
# Moving one norm makes the gather that the next one reads. Read each norm's arguments when you
# reach it, and not before.

# %%
from solutions.collectives import keep_residual_sharded

# %% [markdown]
# Now for the decoder. We compile each rank's graph here, run them on two real ranks, and compare
# the logits with those of the model that was never sharded. `propagate` renews the example values,
# as `FakeTensorProp` does, and `Traffic` is a `TorchDispatchMode` that counts the bytes of each
# collective.

# %%
SHARDING = "shard_norms", "add_norm_on_rows", "shard_add_norms", "keep_residual_sharded"
graphs = [lower(part, *prompt) for part in parts]


def try_passes(*passes):
    """For each rank: the error, the bytes that its norms write, and the bytes that it sends."""
    rewritten = [copy.deepcopy(gm) for gm, _ in graphs]
    for gm in rewritten:
        for a_pass in passes:
            a_pass(gm, ranks=2)
        propagate(gm)

    def run(rank):
        gm, inputs = rewritten[rank], graphs[rank][1]
        with Traffic(rank, ranks=2) as traffic:
            (result,) = gm(*inputs)
        written = sum(map(bytes_of, find_calls(gm, rms_norm, add_rms_norm)))
        return largest_difference(result, logits), written, traffic.sent

    return on_two_ranks(run)


with needs(*SHARDING):
    tried = {
        "all-reduce": try_passes(),
        "norms sharded": try_passes(shard_norms, shard_add_norms),
        "residual sharded too": try_passes(shard_norms, shard_add_norms, keep_residual_sharded),
    }
    print(f"The largest error is {max(rank[0] for ranks in tried.values() for rank in ranks):.0e}.")
    for column, title in ((1, "Activations that the norms write"), (2, "Bytes sent")):
        with chart(title, x="kB in one call", height=2.3) as axes:
            for rank in range(2):
                sizes = [ranks[rank][column] / 1e3 for ranks in tried.values()]
                bars = axes.barh([row + 0.4 * rank - 0.2 for row in range(3)], sizes, 0.4, label=f"rank {rank}")
                axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=9)
            axes.set(yticks=range(3), yticklabels=list(tried), ylim=(2.6, -0.6))
            axes.margins(x=0.3)
    plain, half_way, done = (ranks[0] for ranks in tried.values())
    assert all(rank[0] < 1e-5 for ranks in tried.values() for rank in ranks)
    assert done[1] == plain[1] / 2 and done[2] == plain[2] < half_way[2]

# %% [markdown]
# Each rank's norms do half the work, and the traffic is just what it was. On two CPU cores this
# buys no time, since there are now twice as many collectives to start. It pays on accelerators with
# a fast link, or *interconnect*, for prompts of thousands of tokens.
#
# ## When there are few rows
#
# While a model generates, each sequence has only one new token, so there are as many rows as
# sequences in the batch. Your passes still fire if the ranks divide that number. For any other
# batch, such as a single sequence, they decline.

# %%
with needs("shard_norms"):
    rewrites = {}
    for batch in (1, 2, 3, 4):
        gm, _ = lower(lambda x, w: rms_norm(all_reduce(x), w, 1e-5), torch.randn(batch, 8), w)
        rewrites[batch] = shard_norms(gm, ranks=2)
    show_table(["sequences", "norms sharded on two ranks"], list(rewrites.items()))
    assert rewrites == {1: 0, 2: 1, 3: 0, 4: 1}

# %% [markdown]
# Where they decline, the all-reduces stay. Nearly all of those come straight after a product. The
# link is idle during the product, and the processor is idle during the all-reduce. A fused op can
# overlap the two, by sending the first part of the result while it computes the next.

# %%
show_source(kernel_of(matmul_all_reduce))

# %% [markdown]
# Ours cuts the rows in two, so it needs two sequences to overlap anything, and on a CPU it is
# slower than what it replaces. A GPU kernel sends each tile of the result as soon as it is
# finished.

# %% [markdown] minutes=10
# ### Fuse the product with its sum
#
# Replace each all-reduced `"sum"` of an `aten.mm.default` with `matmul_all_reduce(a, b, WORLD)`, if
# the product has no other user. Erase the all-reduce, and return the number replaced.
#
# Hint: which nodes do I loop over?
# The calls of `WAIT`. It is the wait whose users the fused op takes over.
#
# Hint: the old product is still there
# `tidy` removes it, but only once you have erased the collective that reads it.

# %%
from solutions.collectives import fuse_matmul_all_reduce

# %%
with needs("fuse_matmul_all_reduce", "shard_add_norms"):
    step = decoder.prompt(length=1, start=12)
    decoding = [lower(copy.deepcopy(part), *step) for part in parts]
    counts = [(shard_add_norms(gm, ranks=2), fuse_matmul_all_reduce(gm)) for gm, _ in decoding]
    results = on_two_ranks(lambda rank: (decoding[rank][0](*decoding[rank][1])[0], parts[rank](*step)))
    print("norms sharded, products fused:", counts[0])
    assert counts[0] == (0, 4) and all(largest_difference(*pair) < 1e-5 for pair in results)

# %% [markdown]
# ## Experts on different ranks
#
# A mixture of experts can be shared out in another way: each rank holds some of the experts whole,
# and has tokens of its own. Then it is the *tokens* that travel, each to the rank of its expert and
# back. This is **expert parallelism**, and its collective is the **all-to-all**, in which every
# rank sends a different run of rows to each of the others.
#
# `all_to_all(x, send, receive)` stands for PyTorch's `all_to_all_single`. Its two lists say how
# many rows this rank sends to each rank and receives from each, itself included.


# %%
def swap_rows(rank):
    send, receive = ([1, 2], [1, 3]) if rank == 0 else ([3, 0], [2, 0])
    return all_to_all(torch.arange(3) + 10 * rank, send, receive).tolist()


received = on_two_ranks(swap_rows)
print("rank 0 had [0, 1, 2] and gets", received[0], "\nrank 1 had [10, 11, 12] and gets", received[1])
assert received == [[0, 10, 11, 12], [1, 2]]

# %% [markdown]
# There is a catch. A rank must say how many rows it will receive, and that depends on the *other*
# ranks' routers.

# %% [markdown] minutes=25
# ### Send the tokens to their experts
#
# This is a function that every rank runs, not a pass. `rows` are this rank's tokens sorted by
# expert, and the tensor `counts` says how many there are for each of *all* the experts, as
# `dispatch` gives them in lab 12. The experts are dealt out in equal runs: with 6 experts on 3
# ranks, rank 1 holds experts 2 and 3.
#
# `run_own_experts(rows, counts)` runs this rank's experts. It wants their rows sorted by expert,
# and a tensor with a count for each of them. Its results may have another number of columns.
#
# Return the result for each of your `rows`, in their order. Call `run_own_experts` exactly once,
# and send each row only to the rank that needs it.
#
# Hint: how does a rank learn what it will receive?
# By a first all-to-all, whose sizes everyone knows. `counts.view(ranks, -1)` has one row for each
# rank.
#
# Hint: right with one expert on a rank, and wrong with two
# The rows arrive as sender 0's for both experts, then sender 1's for both. Work out each row's
# expert with `repeat_interleave`, and `argsort` that.
#
# Hint: how do I undo the sorting?
# If `order` sorted the rows, then `order.argsort()` puts them back.

# %%
from solutions.collectives import experts_in_parallel

# %%
with needs("experts_in_parallel"):
    tokens, scores, weights = torch.randn(2, 10, 8), torch.randn(2, 10, 4), torch.randn(4, 8, 8)

    def mixture(rank):
        shares, chosen = scores[rank].softmax(1).topk(2)
        rows, order, counts = dispatch(tokens[rank], chosen, 4)
        own = list(weights.chunk(2)[rank])
        results = experts_in_parallel(rows, counts, lambda r, c: grouped_mm(r, own, c), 2)
        dense = torch.einsum("ti,tkio,tk->to", tokens[rank], weights[chosen], shares)
        return counts.tolist(), f"{largest_difference(combine(results, order, shares), dense):.0e}"

    outcome = on_two_ranks(mixture)
    show_table(["rank", "rows for each expert", "error"], [(rank, *row) for rank, row in enumerate(outcome)])
    assert all(float(error) < 1e-5 for _, error in outcome)

# %% [markdown] minutes=5
# ### What the passes assume
#
# Your sequence-parallel passes are right for the decoder, and wrong for some programs with the very
# same graph. What do they assume about the values on different ranks? Why can a pass not check it,
# and what would you do about that as the author of the backend? Four to six sentences are enough.

# %%
from solutions.collectives import what_the_pass_assumes

# %% [markdown]
# ## In PyTorch itself
#
# The graph's ops come from `torch.distributed._functional_collectives`. Few people call them by
# hand: `torch.distributed.tensor.parallel` shards a module by a plan, with `ColwiseParallel`,
# `RowwiseParallel` and `SequenceParallel`, and DTensor puts in the collectives. Inductor's
# `fx_passes.micro_pipeline_tp` fuses products with the all-gather before them and the
# reduce-scatter after them, which is a second reason to cut the all-reduce in two. That pass is off
# by default, and the option `_micro_pipeline_tp` turns it on.

# %%
import torch._inductor.config as inductor_config

assert not inductor_config._micro_pipeline_tp

# %% [markdown]
# We have used one group of all the ranks, where real systems have several. And we declined lengths
# that the ranks do not divide, where a server would pad them. Every wait in this lab stood right
# behind its collective, so nothing ran while the bytes travelled. Lab 14 changes that.
