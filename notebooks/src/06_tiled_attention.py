# %% [markdown] track="Kernels" hours=3 after="05" builds="Online softmax, and FlashAttention-style tiling forwards and backwards under any mask"
# # Lab 06: Attention in tiles
#
# This lab ends with a custom op, as in lab 05, and needs none of your earlier answers. Allow about
# 3 hours, in two sittings.

# %%
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from course_utils import check, needs, solution
from course_utils.graphs import compare, largest_difference, storage_id
from course_utils.graphs.meters import measure
from course_utils.labs.tiled_attention import (
    Allowed, attention_op, dense_attention, everything, whole_mask,
)
from course_utils.timing import best_times
from course_utils.views import chart, show_source, show_table, show_tiles

Summary = tuple[Tensor, Tensor, Tensor]
sdpa = F.scaled_dot_product_attention
_ = torch.manual_seed(0)

# %% [markdown]
# In **attention**, each of $T$ **queries** $q_i$ is compared with each of $T$ **keys** $k_j$, which
# gives a **score** $s_{ij} = q_i \cdot k_j / \sqrt d$. A softmax turns each row of scores into
# weights, and the result for that query is the weighted average of the **values** $v_j$. Tensors
# have the shape (batch, heads, $T$, $d$), where $d$ is the **head size**, and every head of every
# sequence is independent.
#
# Here is that definition beside PyTorch's own version, `sdpa`, on one head.

# %%
show_source(dense_attention)

q, k, v = torch.randn(3, 1, 1, 2048, 16)
(dense, dense_usage), (fused, fused_usage) = (
    measure(dense_attention, q, k, v),
    measure(sdpa, q, k, v),
)
print(
    f"result: {dense.nbytes / 1e6:.2f} MB, largest difference {largest_difference(dense, fused):.0e}"
)
print(
    f"memory in use: dense {dense_usage.peak_bytes / 1e6:.2f} MB, sdpa {fused_usage.peak_bytes / 1e6:.2f} MB"
)
assert dense_usage.peak_bytes > 100 * fused_usage.peak_bytes

# %% [markdown]
# The same numbers, in less than a hundredth of the memory. The definition builds a $T \times T$
# matrix, and it seems that it must, since no weight is known until its whole row has been summed.
# No rewrite from the earlier labs removes that matrix. It takes a different algorithm, the one
# behind FlashAttention. You will derive it, write it forwards and backwards, and prove by
# measurement that the matrix is gone.
#
# ## Softmax in pieces
#
# Take one query, with scores $s_j$. Its result is a quotient of two sums:
#
# $$o = \frac{\sum_j e^{s_j} v_j}{\sum_j e^{s_j}}$$
#
# Sums can be taken a piece at a time, so the division can simply wait until the end. The obstacle
# is that $e^{s}$ overflows float32 at $s = 89$. Softmax avoids that by subtracting the row's
# largest score first, which cancels in the quotient, and we do not know the largest score until we
# have seen them all.
#
# So let each set of keys $A$ use its own largest score, and describe it by a **summary** of three
# parts, which kernels call their *running statistics* and *accumulator*:
#
# $$m_A = \max_{j \in A} s_j \qquad \ell_A = \sum_{j \in A} e^{s_j - m_A} \qquad
#   u_A = \sum_{j \in A} e^{s_j - m_A} \, v_j$$
#
# To change a sum from the reference $m_A$ to another, $m$, takes only one factor, because
# $e^{s_j - m} = e^{m_A - m} \, e^{s_j - m_A}$. Two summaries can therefore be brought to a common
# reference and added, without going back to the scores. When all the keys are in, $o = u / \ell$.
# This is called **online softmax**.

# %%
scores, values = torch.tensor([100.0, 101.0, 103.0]), torch.tensor([1.0, 2.0, 3.0])
weights = torch.exp(scores - scores.max())
print("by the definition:", (scores.exp() @ values / scores.exp().sum()).item())
print("from the summary: ", (weights @ values / weights.sum()).item())
assert torch.isclose(weights @ values / weights.sum(), scores.softmax(0) @ values)

# %% [markdown] minutes=10
# ### Merge two summaries
#
# Each argument is a tuple $(m, \ell, u)$ for many queries at once: $m$ and $\ell$ have the shape
# (..., queries, 1), and $u$ has (..., queries, $d_v$). Return the summary of the two sets of keys
# together, and leave the arguments unchanged.
#
# For some queries either set, or both, may be empty. The summary of an empty set is
# $(-\infty, 0, 0)$.
#
# The maxima may be far from zero in either direction, and the result must stay finite.
#
# Hint: which reference do I use?
# The larger of the two maxima. Then both factors are at most 1, and nothing can overflow.
#
# Hint: I get NaN when both sets are empty
# That is $-\infty - (-\infty)$. Where the new maximum is $-\infty$, subtract 0 in its place, but
# still return $-\infty$ as the maximum.

# %%
from solutions.tiled_attention import merge_softmax

# %% [markdown]
# ## An instrument
#
# We want evidence that no large matrix is made. A **dispatch mode** is an object that, inside a
# `with` block, is handed every ATen operator before it runs. Fake tensors and aot_autograd's
# tracing are both built this way.


# %%
class Narrator(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        tensors = [t for t in tree_leaves(results) if isinstance(t, Tensor)]
        print(f"{func!s:28}", *(tuple(t.shape) for t in tensors))
        return results


x = torch.randn(2, 3)
with Narrator():
    x.expand(1000, 2, 3).max(dim=0).values.add_(1)

# %% [markdown]
# An operator may return several things, and `tree_leaves` flattens any nest of tuples, lists and
# dictionaries. Notice that the largest shape here belongs to a view, which allocated nothing.

# %% [markdown] minutes=10
# ### Record the largest tensor
#
# Write a dispatch mode whose `max_numel`, 0 at first, is the number of elements in the largest
# tensor that any operator has made under it. A result that shares its storage with an argument, as
# a view or the result of a write does, is not new and does not count. `storage_id(tensor)`
# identifies a storage. For an op without keyword arguments, `kwargs` may be `None`.
#
# Hint: where do I begin?
# With `Narrator`. Before you count a result, compare its storage with those of the arguments.
#
# Hint: `out=` is counted
# It is among the keyword arguments. `tree_leaves((args, kwargs))` finds every tensor that was
# passed.

# %%
from solutions.tiled_attention import NumelRecorder

# %% [markdown]
# Before you trust it, try it on dense attention and on three functions that will all look alike to
# it.


# %%
def keeps_every_piece(q, k, v):
    pieces = [[a @ b.mT for b in k.split(16, -2)] for a in q.split(16, -2)]
    return torch.cat([torch.cat(row, -1).softmax(-1) @ v for row in pieces], dim=-2)


def whole_rows(q, k, v):
    return torch.cat([dense_attention(some, k, v) for some in q.split(16, -2)], dim=-2)


q, k, v = torch.randn(3, 2, 2, 97, 16)
with needs("NumelRecorder"):
    rows = []
    for function in (dense_attention, keeps_every_piece, whole_rows, sdpa):
        recorder = NumelRecorder()
        with recorder:
            function(q, k, v)
        usage = measure(function, q, k, v)[1]
        rows.append((function.__name__, recorder.max_numel, usage.peak_bytes, usage.multiply_adds))
    show_table(["", "max_numel", "peak bytes", "multiply-adds seen"], rows)
    assert [row[1] for row in rows] == [37_636, 6_208, 6_208, 6_208]

# %% [markdown]
# Dense attention makes 37,636 scores. The other three all report 6,208, which is just the size of
# the result. Yet one holds every score, in pieces. One takes whole rows, which only happen to be no
# larger than the result at this head size. And one hides its work inside a single operator.
#
# So the largest tensor proves little alone. `measure` also follows the bytes alive at once and the
# multiply-adds in matrix products, and the checks use all three. They use a tiny head size, so that
# nothing can hide behind the result.
#
# ## Tiles
#
# Cut the queries and the keys into **blocks**. One block of queries against one block of keys is a
# **tile** of the score matrix. For each block of queries, go along its tiles, summarise each, and
# merge.
#
# In **causal** attention, query $i$ sees only keys $0$ to $i$, so the other scores are set to
# $-\infty$. A tile whose scores would all be $-\infty$ need not be computed at all.

# %%
show_tiles(torch.ones(97, 97).tril().bool(), 16, "Causal attention, T = 97, block 16")

# %% [markdown] minutes=30
# ### Attention, tile by tile
#
# `q` is (B, H, Tq, d), `k` is (B, H, Tk, d) and `v` is (B, H, Tk, dv), at any lengths of 1 or more.
# Return `(out, tiles)`, where `out` is what `sdpa(q, k, v, is_causal=causal)` gives, in the same
# dtype, and the inputs are unchanged. The causal rule is the one above, even when Tq and Tk differ.
#
# - Compute in at least float32 (float64 stays float64), and go back to the inputs' dtype only at
#   the end. Scores of any size must be safe.
# - Work on tiles of `block` by `block`, for all batches and heads at once, with matrix products.
#   Skip those wholly above the diagonal. `tiles` is the number computed, counting all batches and
#   heads as one.
#
# Right numbers, such as those of `sdpa`, earn nothing until the check has seen real tiling.
# It measures three things on float32 inputs, where a tile is B × H × block × block elements:
#
# - No tensor is larger than a tile, or than the largest of `q`, `k`, `v` and `out` if that is more.
# - The multiply-adds are those of the tiles counted, give or take a tenth, and the result comes
#   from them.
# - Tiles are not kept. There is room for 16 at once, and for four copies of the inputs and result.
#
# Hint: how do I arrange the loops?
# The outer one is over blocks of queries, and holds one running summary. The inner one makes a tile
# of scores, summarises it with `amax`, `exp`, `sum` and a product with the values, and merges.
# Slices stop at the end of a tensor by themselves.
#
# Hint: the causal cases fail
# Blocks start at the same positions on both axes. A tile whose keys start after its queries do is
# skipped, and only one where they start together needs a mask. Apply it before you take the
# maximum.
#
# Hint: half precision is a little off
# Widen `q`, `k` and `v` first, even before you scale them.

# %%
from solutions.tiled_attention import tiled_attention

# %%
with needs("NumelRecorder", "tiled_attention"):
    for causal, expected in ((False, 49), (True, 28)):
        recorder = NumelRecorder()
        with recorder:
            out, tiles = tiled_attention(q, k, v, 16, causal)
        error = largest_difference(out, sdpa(q, k, v, is_causal=causal))
        print(
            f"causal={causal!s:5}  {tiles} tiles, largest tensor {recorder.max_numel:,}, error {error:.0e}"
        )
        assert tiles == expected and error < 1e-5

# %% [markdown]
# Now the picture that this lab is for. Both axes are logarithmic, so a slope of 1 is growth in
# proportion to $T$, and a slope of 2 is growth with its square.


# %%
def plot_memory(axes, positions, usages, name, colour):
    axes.loglog(
        positions, [u.peak_bytes for u in usages], "o-", color=colour, label=f"{name}, peak"
    )
    axes.loglog(
        positions,
        [4 * u.largest for u in usages],
        "x--",
        color=colour,
        label=f"{name}, largest tensor",
    )
    axes.set_xticks(positions, positions)
    axes.minorticks_off()


lengths = [128, 256, 512, 1024, 2048]
heads = [torch.randn(3, 1, 1, length, 16) for length in lengths]
with needs("tiled_attention"):
    dense = [measure(dense_attention, *head)[1] for head in heads]
    tiled = [measure(tiled_attention, *head, 64)[1] for head in heads]
    with chart("Memory of attention, one head, block 64", x="T (tokens)", y="bytes") as axes:
        plot_memory(axes, lengths, dense, "dense", "#E69F00")
        plot_memory(axes, lengths, tiled, "tiled", "#0072B2")
    assert tiled[-1].peak_bytes < dense[-1].peak_bytes / 20

# %% [markdown]
# The tiled peak begins almost flat, because the few tiles in use do not grow with $T$. What does
# grow is the result, in proportion.
#
# The block is a dial between memory and time. Here are both, for $T = 1024$. No marks depend on
# speed.

# %%
with needs("tiled_attention"):
    head, blocks = heads[3], [32, 64, 128, 256, 512, 1024]
    with chart("Memory against block, T = 1024", x="block (tokens)", y="bytes") as axes:
        plot_memory(
            axes,
            blocks,
            [measure(tiled_attention, *head, b)[1] for b in blocks],
            "tiled",
            "#0072B2",
        )
    runs = [partial(tiled_attention, *head, block) for block in blocks]
    fastest, *times = best_times(partial(sdpa, *head), *runs, rounds=5)
    show_table(["block", *blocks], [("time over sdpa's", *(f"{t / fastest:.1f}x" for t in times))])

# %% [markdown]
# Below some block, the largest tensor is the result, and smaller tiles save little more. They cost
# a great deal, because each takes a dozen calls from Python. `sdpa` runs the same loops inside one
# kernel.
#
# ## Other masks
#
# Causality is one mask among many, and a $T \times T$ tensor of booleans would bring back what we
# have just removed. So a mask will be a function, `allowed(rows, columns)`. It is given a column of
# query positions, of shape (r, 1), and a row of key positions, (1, c). It returns booleans that
# broadcast to (B, H, r, c). The helper `whole_mask` asks such a function about every position, for
# a picture, and `everything` is the mask that allows all.


# %%
def same_document(rows, columns):
    return rows // 24 == columns // 24


show_tiles(whole_mask(same_document, 96, 96), 16, "Four documents packed into one sequence")

# %% [markdown]
# A server needs a different one. While **decoding**, a model has cached the keys of all the earlier
# tokens, and has queries only for the newest few. Query 0 is then not token 0: the diagonal must be
# aligned at the *bottom right*, so that the last query meets the last token, and `is_causal=True`
# would be silently wrong. Sequences in a batch also differ in length, so the cache ends in
# **padding**. And some models look back only over a **sliding window**.

# %% [markdown] minutes=10
# ### A mask for decoding
#
# Sequence `b` has `lengths[b]` real tokens, at the start of the keys. The queries, numbered from 0
# to `queries - 1`, are the last of those tokens. Return an `allowed` function whose result has the
# shape (B, 1, r, c).
#
# A query may see its own token and earlier ones. If `window` is given, it sees only the latest
# `window` of them, its own included. If a sequence has fewer tokens than there are queries, its
# first queries see nothing.
#
# Hint: which token is query `i`?
# The last query is token `lengths[b] - 1`. Count back from there, and then compare with the key's
# position.
#
# Hint: the shape is wrong
# View `lengths` as (B, 1, 1, 1), and broadcasting does the rest.

# %%
from solutions.tiled_attention import decoding_mask

# %%
with needs("decoding_mask"):
    serving = decoding_mask(32, torch.tensor([80]), 24)
    show_tiles(whole_mask(serving, 32, 96)[0, 0], 16, "The last 32 of 80 tokens, window 24")

# %% [markdown]
# General masks bring a new hazard: a row can be empty within a tile, or altogether. We define the
# result of an empty row to be zeros.
#
# We will also return one more number for each query, its **log-sum-exp**,
# $L = \log \sum_j e^{s_j} = m + \log \ell$. It is all that the backward pass needs to know about
# the row.

# %% [markdown] minutes=20
# ### Any mask
#
# Generalise your function. Return `(out, lse, tiles)`, where `lse` has the shape (B, H, Tq) and is
# float32, or float64 if the inputs are. A row with no allowed key has an `out` of zeros and an
# `lse` of $-\infty$.
#
# Call `allowed` for one tile at a time, and skip the tile only if the mask is false throughout, in
# every batch and head. The rules on precision, memory and work are as before.
#
# Hint: NaN appears at the edge of the mask
# A row that is empty within this tile has the maximum $-\infty$. You met this in `merge_softmax`.
#
# Hint: a block of queries has no tile at all
# Start each block from the empty summary, and guard the final division. If a row has any key, how
# small can $\ell$ be?

# %%
from solutions.tiled_attention import masked_attention

# %% [markdown]
# ## The same idea, in PyTorch
#
# `flex_attention` takes a mask as a function too. Its **`mask_mod`** is asked about one batch, head,
# query and key at a time, so yours needs a small adapter. `create_block_mask` asks it about every
# position once, and keeps a list of the tiles to compute for each block of queries. Here is that
# **block mask**, below your own tiles.

# %%
import warnings

from torch.nn.attention.flex_attention import create_block_mask, flex_attention

with needs("decoding_mask", "masked_attention"):
    recent = decoding_mask(32, torch.tensor([80]), 24)

    def mask_mod(batch, head, query, key):
        return recent(query, key).reshape(())

    block_mask = create_block_mask(mask_mod, 1, 1, 32, 96, device="cpu", BLOCK_SIZE=16)
    computed = block_mask.to_dense()[0, 0].bool()
    show_tiles(whole_mask(recent, 32, 96)[0, 0], 16, "Your mask, and your tiles")
    by_position = computed.repeat_interleave(16, 0).repeat_interleave(16, 1)
    show_tiles(by_position, 16, "The tiles that flex_attention's block mask keeps")

    few, many = torch.randn(1, 1, 32, 16), torch.randn(1, 1, 96, 16)
    yours, _, your_tiles = masked_attention(few, many, many, 16, recent)
    with warnings.catch_warnings(action="ignore"):  # it warns that it is not being compiled
        theirs = flex_attention(few, many, many, block_mask=block_mask)
    print(f"You compute {your_tiles} tiles, and the block mask keeps {computed.sum()}.")
    assert your_tiles == computed.sum() and torch.allclose(yours, theirs, atol=1e-5)

# %% [markdown]
# The same tiles, and the same result. There are two differences. The block mask is made once and
# then serves every layer, where you ask about each tile in each call. And it also knows which tiles
# are allowed throughout, so that the kernel need not mask those.
#
# Called as here, `flex_attention` builds the whole matrix of scores. Only when Inductor compiles it
# does it become a tiled kernel, with your `mask_mod` compiled into the loop.
#
# ## Backwards
#
# Left to itself, autograd would save every tile as it went by, and we would be back at $T^2$. So we
# do as in lab 05: save little, and recompute. With $L$ known, any one probability can be made again
# without the rest of its row:
#
# $$p_{ij} = e^{s_{ij} - L_i} \qquad o_i = \sum_j p_{ij} v_j$$
#
# Let $g_i$ be the gradient of $o_i$. From the second formula, $v_j$ gets $\sum_i p_{ij} \, g_i$,
# and $p_{ij}$ gets $g_i \cdot v_j$. Raising one score raises its own probability and lowers all of
# its row, as $\partial p_{ij'} / \partial s_{ij} = p_{ij'} ([j = j'] - p_{ij})$, where the bracket
# is 1 if $j = j'$ and otherwise 0. So the score gets
#
# $$\delta_{ij} = p_{ij} \Big(g_i \cdot v_j - \sum_{j'} p_{ij'} \, g_i \cdot v_{j'}\Big)
#   = p_{ij} \, (g_i \cdot v_j - g_i \cdot o_i).$$
#
# That last step is what makes tiling possible. The sum over a whole row has collapsed into
# $g_i \cdot o_i$, one number for each query, known before we start. Finally, since
# $s_{ij} = q_i \cdot k_j / \sqrt d$,
#
# $$dq_i = \sum_j \delta_{ij} \, k_j / \sqrt d \qquad dk_j = \sum_i \delta_{ij} \, q_i / \sqrt d \qquad
#   dv_j = \sum_i p_{ij} \, g_i.$$
#
# Each tile adds its share to three sums, and is then forgotten.

# %% [markdown] minutes=25
# ### The backward pass
#
# `out` and `lse` are what `masked_attention` returned for these inputs, and `grad` is the gradient
# of `out`. Return `(dq, dk, dv)`, in the shapes and dtypes of `q`, `k` and `v`, and leave the
# arguments unchanged.
#
# Visit each tile once, with five matrix products, and skip the same tiles as before. A row with no
# allowed key passes no gradient on. The rules on precision and memory still hold.
#
# Hint: which five products?
# The scores again, the gradients of the probabilities, and one for each of the three sums. Work out
# $g_i \cdot o_i$ once, before the loops.
#
# Hint: empty rows give NaN
# There $s - L$ is infinite. Set the masked probabilities to 0 *after* the exponential, with
# `masked_fill`. Multiplying by the mask would not do it.

# %%
from solutions.tiled_attention import attention_backward

# %% [markdown]
# The wiring is that of lab 05. It saves the three inputs, the result and the log-sum-exp.

# %%
show_source(attention_op)

with needs("masked_attention", "attention_backward"):
    flash = attention_op("course::flash", masked_attention, attention_backward, 64, everything)
    learnable = [t.clone().requires_grad_() for t in (q, k, v)]
    assert compare(sdpa, flash, learnable) is None
    assert (
        compare(sdpa, torch.compile(flash, backend="aot_eager", fullgraph=True), learnable) is None
    )
    print("Outputs and gradients agree with sdpa, in eager mode and compiled as one graph.")

# %% [markdown]
# To see what is saved, we measure the memory that is still held when the forward pass has ended.

# %%
with needs("tiled_attention", "masked_attention", "attention_backward"):
    ways = {
        "dense": dense_attention,
        "your custom op": attention_op(
            "course::flash", masked_attention, attention_backward, 64, everything
        ),
        "autograd through the tiles": lambda q, k, v: tiled_attention(q, k, v, 64)[0],
    }
    trainable = [[t.clone().requires_grad_() for t in head] for head in heads[:4]]
    held = {
        name: [measure(f, *head)[1].held_bytes for head in trainable] for name, f in ways.items()
    }
    with chart("Held for the backward pass, besides the inputs", x="T (tokens)", y="bytes") as axes:
        for (name, sizes), style in zip(held.items(), ("o-", "s-", "x--"), strict=True):
            axes.loglog(lengths[:4], sizes, style, label=name)
        axes.set_xticks(lengths[:4], lengths[:4])
        axes.minorticks_off()
    assert held["your custom op"][3] == 8 * held["your custom op"][0]
    assert held["autograd through the tiles"][3] > held["dense"][3]

# %% [markdown]
# Tiling with no backward pass of its own is worse than not tiling. With yours, eight times the
# tokens take eight times the memory. The price is the fifth product: dense attention has kept its
# probabilities, and needs four.
#
# On a GPU there is a second gain. Its main memory is slow beside its arithmetic, and each processor
# has a small, fast memory on the chip. Dense attention writes its matrix to the slow memory and
# reads it back several times. A kernel that works in tiles can make, use and drop each one in the
# fast memory.

# %% [markdown] minutes=5
# ### What did tiling buy?
#
# Compare tiled and dense attention, without a mask, on arithmetic and on memory, forwards and
# backwards. Why can the tiled form be faster on a GPU all the same, and why is yours slow at small
# blocks? Four or five sentences are enough.

# %%
from solutions.tiled_attention import what_tiling_buys

# %% [markdown]
# ## In PyTorch itself
#
# `sdpa` chooses among several kernels. On a CPU the tiled one is
# `aten._scaled_dot_product_flash_attention_for_cpu`, which returns the result and the log-sum-exp,
# as yours does. It takes only some calls. With dropout, or with values of another width than the
# keys, `sdpa` builds the whole matrix and gives no warning. Before torch 2.14, it also does so for
# inputs of three dimensions.

# %%
one_head = torch.randn(1, 1, 512, 16)
variants = {
    "four dimensions": partial(sdpa, one_head, one_head, one_head),
    "three dimensions": partial(sdpa, one_head[0], one_head[0], one_head[0]),
    "dropout": partial(sdpa, one_head, one_head, one_head, dropout_p=0.1),
    "narrower values": partial(sdpa, one_head, one_head, torch.randn(1, 1, 512, 8)),
}
largest = {name: measure(call)[1].largest for name, call in variants.items()}
show_table(["sdpa, T = 512", "elements in the largest tensor"], largest.items())
assert largest["four dimensions"] == one_head.numel()
assert largest["dropout"] == largest["narrower values"] == 512 * 512
assert (largest["three dimensions"] == 512 * 512) == (torch.__version__ < "2.14")

# %% [markdown]
# Inductor does not derive the tiled algorithm. The patterns in
# `torch._inductor.fx_passes.fuse_attention` recognise some spellings of dense attention, and put
# `sdpa` in their place.
#
# We left out dropout, heads that share keys, and how such a kernel is written for a GPU.
