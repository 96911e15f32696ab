# %% [markdown] track="A compiler of your own" hours=3 after="21" builds="A matrix product near the processor's peak: register tiles, packing, blocking, epilogues and convolutions"
# # Lab 22: A product at the machine's peak
#
# This lab uses the ideas of lab 21, and needs none of your earlier answers. It needs a C compiler,
# on Linux or macOS. Allow about 3 hours.

# %%
import math
from dataclasses import replace
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F

from course_utils import check, needs, solution
from course_utils.codegen import terms
from course_utils.codegen.indexing import Index, Size, count, parts
from course_utils.codegen.parts import Products
from course_utils.codegen.terms import Term
from course_utils.codegen.tiles import (
    CHUNK, MAX_ROWS, MAX_SUMS, MAX_VECTORS, Blocking, Processor, Sizes, this_processor,
)
from course_utils.labs.products.pictures import show_shares, show_threads, show_tile_speeds
from course_utils.labs.products.running import from_c, generated, peak_flops
from course_utils.labs.products.simulator import (
    LAPTOP, ONE_SIZE, PHONE, SERVER, cycles, cycles_of_a_step,
)
from course_utils.labs.products.values import term_of, values_of
from course_utils.loops.c_code import REQUIRES, has_threads
from course_utils.timing import best_times
from course_utils.views import chart, show_listing, show_source, show_table

_ = torch.manual_seed(0)

# %% [markdown]
# Lab 21 left matrix products to the library, and they took most of the model's time. Why not write
# them too? A product is three loops. Here they are in C, with the optimiser on and all your
# threads, beside the library and the processor's **peak**: the speed of a loop that does nothing
# but multiply and add. A GFLOPS is $10^9$ operations a second, and a product takes $2MKN$.

# %%
THREE_LOOPS = """
for (long m = 0; m < M; m++)
    for (long n = 0; n < N; n++)
        for (long k = 0; k < K; k++)
            out[m][n] += left[m][k] * right[k][n];
"""
SWAPPED = """
for (long m = 0; m < M; m++)
    for (long k = 0; k < K; k++)
        #pragma omp simd
        for (long n = 0; n < N; n++)
            out[m][n] += left[m][k] * right[k][n];
"""
left, right = torch.randn(192, 768), torch.randn(768, 768)
with needs(*REQUIRES):
    if not has_threads():  # Clang's kernels have one thread, so the library gets one too
        torch.set_num_threads(1)
    peak, operations = peak_flops(torch.get_num_threads()), 2 * 192 * 768 * 768
    ways = {
        "three loops": from_c(THREE_LOOPS, left, right),
        "the inner two swapped": from_c(SWAPPED, left, right),
        "the library": partial(torch.mm, left, right),
    }
    rows = []
    for name, run in ways.items():
        torch.testing.assert_close(run(), left @ right, rtol=1e-3, atol=1e-3)
        speed = operations / best_times(run, rounds=5)[0]
        rows.append((name, f"{speed / 1e9:.1f}", f"{speed / peak:.0%}"))
    show_table(["", "GFLOPS", "of the peak"], [*rows, ("the peak", f"{peak / 1e9:.1f}", "")])

# %% [markdown]
# All three do the same arithmetic, and the three loops reach a few percent of the peak at best. By the end
# of this lab your compiler will write products that can stand beside the library's, with no line of
# assembly. Your five answers are the very stages that the course's reference compiler uses.
#
# ## Where the time goes
#
# A core computes on **vector registers**, each with several **lanes** of one float. Its
# **fused multiply-add** (FMA) does `total += a * b` in all lanes at once. Here is yours.

# %%
print(this_processor())

# %% [markdown]
# A typical core can *begin* two multiply-adds and two loads in each cycle. But the result of a
# multiply-add is ready only four cycles later, which is its **latency**. Now look at the inner loops.
#
# In `THREE_LOOPS`, each turn adds to the total of the turn before, and must wait for it. That is
# one lane every four cycles, where a core with 8 lanes could have done 64. And `right[k][n]` jumps a
# whole row each time, so it uses 4 bytes of each 64-byte **cache line** that it fetches.
#
# `SWAPPED` fills the lanes, and no turn waits for another. But each multiply-add now comes with two
# loads and a store. And each row of `left` reads all of `right`, which is too large for the core's
# own cache. The arithmetic waits for memory, as it did in lab 21.
#
# Unlike a pointwise op, a product need not. Each element of `right` is used $M$ times, and each of
# `left` $N$ times. The whole craft is to **use a number many times while it is near**: first in the
# registers, and then in the caches.
#
# ## A tile in registers
#
# Take a small **tile** of the result, some rows high and some vectors wide, and keep all its totals
# in registers while $k$ runs. For one $k$, which we call a **step**, the tile needs a float from
# each of its rows of `left`, and a few vectors from one row of `right`. Each of those floats meets
# each of those vectors. So the loads grow with the tile's edge, and the multiply-adds with its
# area. Libraries call this loop the **microkernel**.
#
# You write it as text, in these words. The code around it finds the operands, and prefetches.
#
# | In C | Is |
# |---|---|
# | `Vector` | A type. It has `+` and `*`, also with a `float`. `Vector zeros = {0};` declares one |
# | `FOR_EACH_STEP { ... }` | The loop over $k$ |
# | `LEFT(r)` | In a step, a load of the `float` of the tile's row `r` |
# | `RIGHT(v)` | In a step, a load of the `Vector` number `v` |
# | `SUMS(r, v)` | A `Vector` of the result, in memory. You can read it and assign to it |
# | `ADDS` | Whether `SUMS` already holds a part of the product. If not, it holds junk |
#
# `ADDS` is there because a long $k$ is cut into **chunks** of about 256 steps, each a call of your
# tile. You will see why when we come to the caches.

# %% [markdown] minutes=20
# ### Write the tile
#
# Return C statements for a tile of this shape. After them, `SUMS` must hold the tile's product over
# all the steps, plus what it held before if `ADDS` is true.
#
# A step touches memory as little as it can: no operand is loaded twice, and `SUMS` is not used. The
# check counts your uses of the macros. A chunk's terms are summed by themselves before they meet
# the earlier sum, since small terms that go one by one into a large sum are rounded away.
#
# A register has no address, so nothing that is indexed at run time can live in one. Your C therefore
# has no array, no `return`, and no loop but one `FOR_EACH_STEP`. Names that begin with `_` are taken.
#
# Hint: how do I keep many totals with no array?
# The loops over rows and vectors can run in Python, while you write the text. That is called
# unrolling. Write the C for two rows and two vectors by hand first.
#
# Hint: I get NaN
# Junk may be NaN, and `0 * NaN` is NaN. A C variable that you gave no value is junk too.
#
# Hint: what goes where?
# Before the loop, a zeroed variable for each total. In it, a variable for each load, and a line for
# each multiply-add. After it, a store for each total, which looks at `ADDS`.

# %%
from solutions.products import write_tile

# %% [markdown]
# Which shape is best? Before you run the next cell, work out how many totals a core needs so that
# it never waits, and how many it has room for. The cell times 40 of your tiles, on operands that
# are already in the nearest cache. Let the check pass first: wrong C can end the whole process.

# %%
with needs("write_tile"):
    show_listing(write_tile(2, 2), "c")
    show_tile_speeds(write_tile)

# %% [markdown]
# With fewer than about eight totals, the core waits for its own results. With too many, the totals
# and a step's operands no longer fit in the registers, and the C compiler **spills** some to memory.
# Between the two lies a ridge near the peak. The rest of the lab is about keeping that tile fed.
#
# ## Tensors that are only described
#
# In lab 21, a node was lowered by saying what its element at an index is. The full code generator
# makes an object of that idea. A `Term` has a `shape`, a `dtype`, the `sources` that it reads, and a
# rule for one element. It has no memory, unless the scheduler later decides to store it.
#
# The rule of a **view** is only a change of index. `terms.view(source, shape, index_of)` makes one:
# `index_of` gets the entries of an index into the view, and returns the index into the source. For
# experiments, `term_of` wraps a tensor, and `values_of` works a term out.

# %%
matrix = term_of(torch.arange(1.0, 16).view(3, 5))
examples = {
    "the matrix": matrix,
    "odd columns, as rows": terms.view(matrix, [2, 3], lambda i, j: [j, 2 * i + 1]),
    "zeros around dimension 1": terms.pad(matrix, {1: (1, 2)}),
}
for name, term in examples.items():
    print(name, values_of(term), sep="\n")

# %% [markdown]
# `index_of` runs while the kernel is being written, on the *variables* of its loops. So it can add
# entries and multiply them by sizes, and cannot branch on them or divide them. Nothing checks that
# the index which it returns is inside the source. `terms.reshape(source, shape)` and
# `terms.permute(source, dims)` are views too. `terms.pad(source, {dim: (before, after)})` adds zeros.
#
# A size may be a symbol, as in lab 18. `count(shape)` is the number of elements, and `parts(size, n)`
# is `size / n` rounded up. Both take symbols.
#
# ## Packing
#
# A tile reads a narrow strip of `right`, a few vectors from each row. Those pieces lie a whole row
# apart. The processor's prefetcher follows such jumps badly, and when a row's length is a power of
# two, the pieces all compete for the same few places in the cache. So we copy each strip, called a
# **panel**, into memory of its own, where a tile reads straight on. That is **packing**.
#
# The copy is a pass over the matrix. But `right` is usually a layer's weight, and a kernel that
# reads only constants is run once, at compile time. A library that is handed a plain tensor has to
# pack it again in every call. So here a compiler has an advantage.

# %% [markdown] minutes=12
# ### Pack the panels
#
# Return a term for the packed matrix, which the compiler will then store. Panel 0 holds the matrix's columns
# up to `width`, panel 1 the next as many, and so on, with as few panels as will do. A tile always
# loads whole vectors, so where the last panel has no columns left it holds zeros.
#
# There may be any number of batch dimensions. Any size may be a symbol, but `width` is a number.
#
# Hint: where do I begin?
# Try it on `matrix` with a width of 2, and look at `values_of` your term. Which element of the
# matrix should be at `[panel, k, j]`?
#
# Hint: my last panel has other numbers in place of zeros
# A view cannot make up an element. Take the view of something that has them.

# %%
from solutions.products import pack_panels

# %%
with needs("pack_panels"):
    print(values_of(pack_panels(matrix, 2)))

# %% [markdown]
# ## Blocking
#
# The result is cut into **tasks**, each some rows high and some panels wide. The tasks are numbered
# across, then down, then through the batch, and each thread takes an equal run of them. One task does this:
#
# ```
# for each chunk of the depth:          CHUNK steps
#     for each of its panels:           this chunk of the panel is small, and stays in the nearest cache
#         for each tile of its rows:    this chunk of the rows is read again for each panel
#             your tile
# store the task's sums
# ```
#
# At the edges a task is smaller, and its rows are shared evenly among as few tiles as will do.
# Choosing these sizes is called **blocking**, or cache tiling. A `Blocking` has four numbers, and
# each is pulled two ways.
#
# | Larger | Gains | Loses |
# |---|---|---|
# | `tile_rows`, `vectors` | Fewer loads for each multiply-add, and no waiting | Spills. With wider panels, more padding |
# | `task_rows` | A fetched panel serves more rows | The rows may leave the cache before the next panel |
# | `panels` | Fetched rows serve more panels | With fewer tasks, some threads finish early or get none |
#
# Timings are too noisy to mark, and you have only one machine. So we count. `cycles` walks through
# those loops on a simulated `Processor`, with one cache for each thread, which forgets what was used
# least recently. A float that is not in it costs a quarter of a cycle. A task costs 100 cycles and 25
# for each row, and a call of a tile 20 and one for each total. The source is short:
# `course_utils/labs/products/simulator.py`. This is its price for a step:

# %%
show_source(cycles_of_a_step)
print(LAPTOP, SERVER, PHONE, sep="\n")

# %% [markdown]
# Here are two ways to waste a laptop. `ONE_SIZE` is a blocking that suits large products fairly
# well. The other has a small tile, and makes a task of each.

# %%
sizes, tiny_tasks = Sizes(rows=70, depth=768, columns=144), Blocking(2, 2, 2, 1)
show_threads(sizes, LAPTOP, one_size=ONE_SIZE, tiny_tasks=tiny_tasks)
print(ONE_SIZE, f"takes {cycles(sizes, ONE_SIZE, LAPTOP):,} cycles")

# %% [markdown] minutes=40
# ### Choose the blocking
#
# This is an exercise of design, with no one right answer. `sizes` has the product's `rows`, `depth`
# and `columns`, and the number of `batches` of it. A processor's `cache` is in bytes, for each
# thread. Return any `Blocking` of whole numbers within these rules:
#
# - A tile has at most `MAX_ROWS` (8) rows and `MAX_VECTORS` (6) vectors.
# - A task's sums live on the stack, so `task_rows * panels * vectors * processor.lanes` is at most
#   `MAX_SUMS` (12,288).
# - `vectors` does not depend on `sizes.rows`. A weight is packed once, and must then serve a single
#   token as well as a long prompt. So choose it as if there were many rows.
#
# A valid blocking earns by its `cycles`: nothing at those of `ONE_SIZE` or more, full marks at the
# reference's or fewer, and in proportion between. The grader tries other sizes and processors, each
# with 16 registers or more. The reference can be beaten on most of them.
#
# Study `cycles` as much as you like, but your answer may not call it or `simulate`. It runs for each
# product of each model, and cannot afford to walk through every candidate's loops. It may call
# `cycles_of_a_step`.
#
# Hint: where do I begin?
# Return `ONE_SIZE`, and change one thing at a time. `show_threads` on a case's sizes shows what the
# longest bar is made of.
#
# Hint: no rule of thumb suits all the cases
# Then search, with a formula of your own in the simulator's place. How many tasks does the busiest
# thread get? What does one task compute, and how many floats does it fetch?
#
# Hint: the search has too many dimensions
# Settle the tile first, from the registers and the padding alone. Then try the heights and widths
# of a task, leaving out those whose chunk of rows would take much more than half of the cache.

# %%
from solutions.products import choose_blocking

# %%
with needs("choose_blocking"):
    print(chosen := choose_blocking(sizes, LAPTOP))
    show_threads(sizes, LAPTOP, one_size=ONE_SIZE, yours=chosen)

# %% [markdown]
# ## The epilogue
#
# A product is seldom the end. A bias, an activation and a residual follow, and as a kernel of their
# own they would read the whole result again. But when a task finishes, its sums are still in the
# cache. It can put each through those operations on its way out, and store only the final value.
# That code is the product's **epilogue**, and is a compiler's second advantage: a
# library has only the few epilogues that its authors thought of.
#
# The price is that the product itself, and every value on the way, is never in memory. And a task
# holds only its own sums, and stores one element for each. Two flags of a term tell you what it does
# with its sources. It `is_one_to_one` if each element of a source *with as many elements as itself*
# gives exactly one of its own. It `is_view` if it only changes the index.

# %%
examples = {
    "tanh": terms.pointwise("tanh", matrix),
    "broadcast": terms.pointwise("add", matrix, term_of(torch.ones(2, 3, 5))),
    "transpose": terms.permute(matrix, [1, 0]),
    "slice": terms.view(matrix, [3, 2], lambda i, j: [i, j]),
    "sum": terms.reduced("add", matrix, [1]),
}
rows = [(name, t.number, t.shape, t.is_one_to_one, t.is_view) for name, t in examples.items()]
show_table(["of the 3×5 matrix", "number", "shape", "is_one_to_one", "is_view"], rows)

# %% [markdown] minutes=25
# ### Find the end of the epilogue
#
# `start` is a product, and `users[term]` lists the terms that read a term. Leave `users` unchanged.
# A term's `number` is higher than those of its sources. Each result of the graph has a user that is
# not one to one, which stands for the caller.
#
# Return the last term that the product's kernel can store in place of the product, or `start` if
# there is none:
#
# - Nothing outside the epilogue may need the product, or a value on the way from it to that term.
# - Each term on the way, and that term too, has exactly one element for each sum. Its other
#   operands may be anything, since they can be loaded.
# - It is not a view. A view costs its reader nothing, so it may be on the way but is not worth storing.
#
# Hint: I stop at the first term with two users
# SiLU uses its operand twice, and is a fine epilogue. Draw the cases. What do all paths from the
# product have in common at a term where you may stop? Compiler writers call it a post-dominator.
#
# Hint: how do I know that the paths have met?
# Visit the terms that depend on the product by rising `number`, and keep the set of users that you
# have heard of and not yet visited. What does it mean when that set has just one member?

# %%
from solutions.products import end_of_epilogue

# %% [markdown]
# You may have noticed that `y + y.T` meets these rules, though it needs two different sums for one
# element. The scheduler compares the indices afterwards, and gives such a term a kernel of its own.
#
# ## A convolution is a product
#
# One pixel of a convolution's result, for one filter, is the dot product of that filter with a
# **window** of the image. The positions in a window are its **taps**. Make a row of each window and
# a column of each filter, and the convolution is a product. PyTorch's `unfold` builds those rows,
# which is known as **im2col**.

# %%
image, filters = torch.randn(1, 32, 30, 30), torch.randn(64, 32, 3, 3)
unfolded = F.unfold(image, 3)[0].T
as_a_product = (unfolded @ filters.flatten(1).T).T.reshape(1, 64, 28, 28)
torch.testing.assert_close(as_a_product, F.conv2d(image, filters), rtol=1e-3, atol=1e-3)
print(f"{tuple(unfolded.shape)}: {unfolded.numel() / image.numel():.1f} times the image's size")

# %% [markdown]
# The windows overlap, so the copy is far larger than the image. We need no copy: your tile only asks
# for `LEFT(r)`, and does not care where that lies. If the rows are a *view* of the image, the
# compiler can read from its index where each one starts and how it goes on. This is called an
# **implicit GEMM**, after the libraries' name for a general matrix product. We keep images with their
# **channels last**, so that a window is a few long runs of consecutive floats.

# %% [markdown] minutes=15
# ### Windows as rows
#
# Return a view of `image`, which is already padded, and has any number of dimensions of space.
# `pixels` has the result's size in each of them. `window` has the number of taps in each, and then
# the number of channels in one group. `stride`, `dilation` and `groups` mean what they do in
# `F.conv2d`.
#
# Under `[group, item, *pixel]` are the elements that the group's filters are multiplied by, for that
# pixel of that item of the batch. Use views alone, so that nothing is copied.
#
# Hint: what do the three settings mean?
# Neighbouring pixels have windows that begin `stride` apart. Neighbouring taps lie `dilation` apart.
# The channels are cut into `groups` equal runs, and a filter sees only one of them.
#
# Hint: my index has a varying number of entries
# Take them as `*rest`, and slice by `len(pixels)`. Each dimension of space follows the same formula.

# %%
from solutions.products import window_rows

# %%
with needs("window_rows"):
    signal = term_of(torch.arange(9.0).view(1, 9, 1))
    print(values_of(window_rows(signal, (3,), (3, 1), (2,), (2,), 1)).squeeze())

# %% [markdown]
# ## Beside the library
#
# Your five answers are all that the full code generator lacks. `generated` runs it on a function,
# and counts the kernels. First, is the result right, and is the epilogue in the product's kernel?

# %%
ALL = "write_tile", "pack_panels", "choose_blocking", "end_of_epilogue", "window_rows"
weight, bias = torch.randn(1536, 576) / 24, torch.randn(1536)


def yours():
    return Products(write_tile, pack_panels, choose_blocking, end_of_epilogue, window_rows)


def layer(x):
    return F.silu(F.linear(x, weight, bias))


with needs(*ALL):
    x, without = torch.randn(64, 576), replace(yours(), end_of_epilogue=lambda start, users: start)
    for name, answers in {"with your epilogue": yours(), "with none": without}.items():
        fast, kernels = generated(layer, x, answers)
        torch.testing.assert_close(fast(x), layer(x), rtol=1e-4, atol=1e-4)
        print(f"Kernels {name}: {kernels}")

# %% [markdown]
# Now the time. The layer has the sizes of one in SmolLM2, and the convolution those of one in a
# ResNet. The library runs the same functions in eager mode.

# %%
filters = (torch.randn(64, 64, 3, 3) / 24).to(memory_format=torch.channels_last)
image = torch.randn(1, 64, 56, 56).to(memory_format=torch.channels_last)


def convolution(x):
    return F.conv2d(x, filters, padding=1).relu()


jobs = {
    "the first product": (lambda x: x @ right, left, 2 * 192 * right.numel()),
    "convolution, ReLU": (convolution, image, 2 * 56 * 56 * filters.numel()),
    "layer, 256 rows": (layer, torch.randn(256, 576), 2 * 256 * weight.numel()),
    "layer, 1 row": (layer, torch.randn(1, 576), 2 * weight.numel()),
}
with needs(*ALL):
    seconds = {}
    for name, (function, x, _) in jobs.items():
        fast, _ = generated(function, x, yours())
        torch.testing.assert_close(fast(x), function(x), rtol=1e-3, atol=1e-3)
        seconds[name] = best_times(partial(function, x), partial(fast, x), rounds=30)
    show_shares(seconds, [work for *_, work in jobs.values()])

# %% [markdown]
# Compare the top bar with the three loops at the start. Who wins here depends on the processor: the
# library has kernels that were tuned by hand for some, and you have packed weights and epilogues on
# all. If the bars change from run to run, another program is using your cores.

# %% [markdown] minutes=5
# ### Why is one row so slow?
#
# The last two programs run the same layer, and on a quiet machine one reaches a far smaller share of
# the peak. Explain why, by following one weight through each. Would another blocking close the gap? Name a change, to
# the model or to how it is served, that would narrow it. Five sentences are enough.

# %%
from solutions.products import why_one_row_is_slow

# %% [markdown]
# ## Autotuning
#
# The simulator is not your processor. It has one cache where you have three, it knows nothing of
# prefetching, and its threads never compete for memory. An **autotuner** trusts no model to pick the
# winner: it compiles some candidates, times them, and remembers the best. A model still helps, by
# saying which are worth the trial. Here are four: your own choice, your tile in the smallest
# tasks, and two tiles that the model dislikes.

# %%
with needs(*ALL):
    sizes, processor = Sizes(192, 768, 768), this_processor()
    own = choose_blocking(sizes, processor)
    smallest = own._replace(task_rows=own.tile_rows, panels=1)
    candidates = [own, smallest, Blocking(2, 2, 48, 4), Blocking(8, 1, 16, 2)]
    variants = [replace(yours(), choose_blocking=lambda *_, b=b: b) for b in candidates]
    runs = [partial(generated(lambda x: x @ right, left, each)[0], left) for each in variants]
    measured = [1000 * t for t in best_times(*runs, rounds=30)]
    simulated = [cycles(sizes, each, processor) / 1e6 for each in candidates]
    with chart("The model and the machine", "simulated, millions of cycles", "measured, ms") as axes:
        for each, marker, *point in zip(candidates, "Dos^", simulated, measured, strict=True):
            axes.scatter(*point, marker=marker, label="tile {}×{}, task {}×{}".format(*each))
        axes.set(xlim=(0, 1.1 * max(simulated)), ylim=(0, 1.2 * max(measured)))
    print("An autotuner would keep", candidates[measured.index(min(measured))])

# %% [markdown]
# Expect the model to be right about the 2×2 tile, and too hard on small tasks: a real core fetches
# while it computes, which hides many misses. Among good candidates the differences are often no larger
# than the noise, and each trial cost a run of the C compiler, for one shape of one layer. That is why
# our compiler does not tune, and why `torch.compile` does so only when asked.
#
# ## In your own compiler
#
# Save this notebook, and run `compile-course assemble FOLDER` again, as at the end of lab 21. Once
# all five answers pass, your `my_compiler.py` gets the full code generator, with them as its parts.
# It writes products, convolutions and attention as well as loops, so that most models become a
# single call of C. Use `my_compiler.compile(model, freezing=True)`, so that weights are packed once.
# To see each kernel of a model of your own, with its code and its time, import `explain` from
# `course_utils`, and call `explain(model, x, backend=my_compiler.backend)`.
#
# ## In PyTorch itself
#
# Eager products go to a library: MKL, OpenBLAS or Accelerate, and oneDNN for convolutions. Most are
# built like yours, in a design that GotoBLAS and BLIS made known. Inductor calls them too, unless
# you ask for `mode="max-autotune"`. Then it times them against products of its own.
#
# | Yours | In `torch._inductor` |
# |---|---|
# | `write_tile` | `codegen/cpp_micro_gemm.py` |
# | `pack_panels`, `choose_blocking` | `CppGemmTemplate`, in `codegen/cpp_gemm_template.py`, with its `thread_blocking` and `cache_blocking` |
# | `end_of_epilogue` | `scheduler.py`, which fuses pointwise nodes into a template |
# | Autotuning | `select_algorithm.py` |
#
# A GPU has the same ladder under other names. A tile's totals are in the registers of a warp, a
# task is a thread block, and its chunks are staged in shared memory. The multiply-add is a tensor
# core's, which takes small matrices where ours takes vectors.
#
# We left out such matrix units, which some CPUs have too (AMX, SME), and products of int8. We never
# pack the left operand. We never split the depth among threads (split-K), which a small result with
# a long depth needs. And Winograd's convolution, which saves multiplications, is another algorithm.
