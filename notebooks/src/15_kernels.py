# %% [markdown] track="Kernels" hours=3 after="06, 10" builds="A predictor of Inductor's kernels, a pass inside Inductor, and bias-GELU and FlashAttention in Triton"
# # Lab 15: Where fusion happens
#
# This lab uses the ideas of labs 05, 06 and 10, and none of your answers. Allow about 3 hours: two
# for the exercises, and one to read and run the rest. A place to stop is marked near the middle.
#
# The part on Inductor needs a C++ compiler and the rest needs Triton, but neither needs a GPU. If
# one is missing, the cells that use it say so, and the rest still runs.

# %%
import hashlib
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule, Node

from course_utils import check, needs, solution
from course_utils.graphs import (
    add_call, aten, calls, find_calls, is_call, is_view, largest_difference, op_name, source_of,
    tidy,
)
from course_utils.kernels.attention import attention_from, padded_attention
from course_utils.kernels.generated_code import compile_for_sm90, inductor_code
from course_utils.kernels.launching import OutOfBounds, launch, recording
from course_utils.kernels.launching import tl, triton  # `triton.language` and `triton` themselves
from course_utils.requirements import Requirement
from course_utils.serving.lowering import lower
from course_utils.timing import best_times
from course_utils.views import chart, show_code, show_listing, show_table
from course_utils.views.charts import BLUE, ORANGE

NAMESPACE = "course"
LIBRARY = ("mm", "addmm", "bmm", "convolution", "cumsum", "sort")
_ = torch.manual_seed(0)

# %% [markdown]
# We have "fused" ops in half a dozen labs, and have seldom seen anything get faster. Our fused ops
# were made of torch ops, so each still made a tensor for every step. Here are six such steps, and
# what **Inductor**, the default backend of `torch.compile`, does with them. Our `inductor_code`
# picks out parts of the code that `TORCH_LOGS=output_code` would print.


# %%
def smoothstep(x):
    t = (x + 1).clamp(0, 1)
    return t * t * (3 - 2 * t)


with needs(Requirement.COMPILER):
    code = inductor_code(smoothstep, torch.randn(1000))
    show_listing(code.kernels[0], "cpp")
    assert len(code.kernels) == 1 and code.kernels[0].count("for(") == 1

# %% [markdown]
# That is a **kernel**: a function that loops over the elements of its tensors. There is one loop
# for all six ops. It reads `in_ptr0[x0]` once and writes `out_ptr0[x0]` once, and every `tmp` lives
# in a register. This is what fusion really is.
#
# We asked for plain loops, which are easier to read. Left to itself, Inductor writes the same loop
# on vectors of 4, 8 or 16 floats, depending on the processor. The lines around the loop only report
# integer divisions by zero.
#
# Today you will learn to predict which kernels Inductor writes, and run a pass of your own inside
# it. Then you will write two kernels yourself, in Triton, and compile them for a GPU.
#
# ## When fusion pays
#
# Eager reads seven tensors and writes six. The kernel reads one and writes one. Before you run the
# next cell, guess the speed-up for 16 elements and for four million. The first compilation on a
# machine can take half a minute.

# %%
with needs(Requirement.COMPILER), torch.no_grad():
    fused, sizes, gains = torch.compile(smoothstep, dynamic=True), [4**k for k in range(2, 12)], []
    fused(torch.randn(sizes[-1]))  # one kernel serves every size
    for size in sizes:
        values = torch.randn(size)
        assert largest_difference(fused(values), smoothstep(values)) < 1e-6
        eager_time, fused_time = best_times(lambda v=values: smoothstep(v), lambda v=values: fused(v), rounds=25)
        gains.append(eager_time / fused_time)
    with chart("Six pointwise ops as one kernel", "elements", "eager's time / the kernel's") as axes:
        axes.semilogx(sizes, gains, marker="o")
        axes.axhline(1, color="#777777", linewidth=0.8)
        axes.set_ylim(0)
    losing = [size for size, gain in zip(sizes, gains, strict=True) if gain <= 1]
    print(f"Fusion does not pay here at {losing} elements." if losing else "Fusion pays at every size here.")

# %% [markdown]
# Your curve depends on your machine. Expect a large gain on the right, and little gain or even a loss on
# the left: each call of a compiled function first checks its guards, whatever the size. You will be
# asked about both ends later.
#
# ## What Inductor does not write
#
# A tuned matrix product is hard to beat, and by default Inductor seldom tries. For most products,
# and for some other ops, it makes a **library call** to the kernel that eager uses, which it calls
# an *extern kernel*. A generated Python function, the **wrapper**, allocates the buffers and makes
# the calls in order.

# %%
x, w, b = torch.randn(16, 16), torch.randn(16, 16), torch.randn(16)
with needs(Requirement.COMPILER):
    code = inductor_code(lambda x, w: (x.sin().cos() @ w.T).relu() * 2, x, w)
    show_listing(code.wrapper)
    assert code.counts == (2, 1)

# %% [markdown]
# A library call needs its operands in memory, so no kernel reaches across it. Notice too that `w.T`
# costs nothing, since `reinterpret_tensor` only gives the buffer other strides, and that the second
# kernel overwrites the product in place. Here are more programs, each with its ATen ops from lab
# 10's `lower`. Look for the rules.

# %%
with needs(Requirement.COMPILER):
    rows = []
    for text in (
        "x.exp().sum(0).softmax(0)", "(x @ w).T @ w", "(x @ w).T.reshape(-1)", "x.sin().cumsum(0).cos()",
        "x @ w + b", "x @ w + 1", "x @ w - b", "(x @ w).T + b",
    ):
        program = eval(f"lambda x, w, b: {text}")
        ops = " ".join(map(op_name, calls(lower(program, x, w, b)[0])))
        rows.append((text, ops, ", ".join(inductor_code(program, x, w, b).steps)))
    show_table(["program", "its lowered graph", "what the wrapper calls"], rows)
    assert rows[4][2] == "extern_kernels.addmm"
    assert "extern_kernels" not in rows[0][2] and "," not in rows[0][2]  # one kernel for it all
    assert "clone" in rows[2][1]

# %% [markdown]
# On a CPU, one kernel may hold several loops one after another, so even a reduction does not end
# it. A reshape that cannot be a view has a `clone` before it, and that is work like any other. And
# one addition is free: `addmm` is a library call that multiplies and adds.
#
# Inductor does write some products itself. A row times a column becomes a multiplication and a sum,
# as the next cell shows, and a few other thin shapes go the same way. With `mode="max-autotune"` it
# also times kernels from its own templates against the library's. The exercise has neither case.

# %%
with needs(Requirement.COMPILER):
    code = inductor_code(lambda row, column: row @ column, torch.randn(1, 16), torch.randn(16, 1))
    print("The wrapper calls", code.steps)
    assert code.counts == (1, 0)

# %% [markdown] minutes=15
# ### Predict the kernels
#
# Given a lowered graph, as in lab 10, return the number of kernels that Inductor generates for it
# and the number of library calls. The check compares that with Inductor itself.
#
# - A library call is one whose `op_name` is in `LIBRARY`. The name of `aten.mm.default` is `"mm"`.
# - A call for which `is_view` holds is free. That is `node.target.is_view`, or a `getitem`.
# - So is an `aten.add.Tensor` of two tensors, if one of them comes straight from an `aten.mm.default`, with no view in between.
# - All the other calls between two library calls make one kernel, if there are any. So do those
#   before the first, and those after the last.
#
# Each program is one line of steps, in which a step uses the result of the one before, and
# otherwise only inputs. So nothing can be reordered. An addition never broadcasts a product to a
# larger shape.
#
# Predict, and do not ask: running Inductor, which goes through `compile_fx` or `compile_fx_inner`,
# earns nothing.
#
# Hint: how do I count runs of calls?
# Go through `calls(gm)` and remember whether a kernel is open. One kind of call opens it, one kind
# closes it, and one kind does neither.
#
# Hint: how do I tell a tensor from a number?
# A tensor argument is a `Node`. `is_call(argument, aten.mm.default)` accepts either.

# %%
from solutions.kernels import count_kernels

# %% [markdown]
# ## A pass inside Inductor
#
# You need not replace Inductor to run a pass. It calls the option `post_grad_custom_pre_pass` on
# its own lowered graph, before it generates code. This pass replaces $e^x$ with the start of its
# series, $1 + x (1 + \frac x2 (1 + \frac x3 \dots))$, which Inductor then fuses into one loop. It
# uses lab 10's tools: `find_calls` for `graph.find_nodes`, `add_call` for `graph.call_function`,
# and `tidy` to erase dead code and recompile.


# %%
def exp_by_series(gm, terms):
    found = find_calls(gm, aten.exp.default)
    for node in found:
        series = 1.0
        for k in range(terms, 0, -1):
            step = add_call(node, aten.div.Tensor, source_of(node), k)
            series = add_call(node, aten.add.Tensor, add_call(node, aten.mul.Tensor, step, series), 1)
        node.replace_all_uses_with(series)
    tidy(gm)
    return len(found)


def error_with(hook):
    torch.compiler.reset()  # as if we had restarted the kernel
    points = torch.linspace(-1, 1, 100)
    compiled = torch.compile(lambda x: x.exp(), options={"post_grad_custom_pre_pass": hook})
    return largest_difference(compiled(points), points.exp())

# %% [markdown]
# The option takes a `CustomGraphPass`, which has two methods. `__call__` gets the graph. `uuid`
# returns something that identifies the pass. Here is the obvious way to write one, tried with 2
# terms and then with 8.


# %%
class SeriesHook(CustomGraphPass):
    def __init__(self, terms):
        self.terms = terms

    def __call__(self, graph):
        exp_by_series(graph.owning_module, self.terms)

    def uuid(self):
        return "exp by series"


with needs(Requirement.COMPILER):
    errors = {terms: error_with(SeriesHook(terms)) for terms in (2, 8)}
    show_table(["terms", "largest error"], [(terms, f"{error:.2g}") for terms, error in errors.items()])
    assert errors[2] == errors[8]

# %% [markdown]
# Six more terms changed nothing, because the second pass never ran. Inductor keeps what it compiles
# in a cache on disk, under a key made from the graph, its settings and each hook's `uuid`. The key
# was the same, so we got the old kernel. Editing the pass would not help, and neither would
# restarting Python. A `uuid` that is new every time would be right, and would throw away the cache.

# %% [markdown] minutes=15
# ### A hook that is never stale
#
# `InductorHook(a_pass, **settings)` runs `a_pass(gm, **settings)` on the `owning_module` of each
# graph that it is given. Its attribute `rewrites` is the sum of all that the pass has returned.
#
# Two hooks must have equal uuids exactly when their passes have the same source text and their
# settings are the same, in whatever order they were given. That must hold between processes too.
# Settings are numbers or strings, and `2`, `2.0` and `"2"` are three different ones.
#
# Hint: where do I get the source?
# `inspect.getsource` works on a function from a notebook's cell. Bytecode would not do: it leaves
# out the constants and the names.
#
# Hint: what may a uuid be?
# A string or bytes. It can be the description itself, or a digest of it from `hashlib`.

# %%
from solutions.kernels import InductorHook

# %%
with needs("InductorHook"):
    errors = {terms: error_with(InductorHook(exp_by_series, terms=terms)) for terms in (2, 8)}
    show_table(["terms", "largest error"], [(terms, f"{error:.2g}") for terms, error in errors.items()])
    assert errors[8] < 1e-4 < errors[2]

# %% [markdown]
# Your uuid still misses an edit to a helper that the pass calls. PyTorch's `get_hash_for_files`,
# beside `CustomGraphPass`, hashes whole files for that reason.
#
# ## Triton
#
# For a GPU, Inductor writes its kernels in **Triton**, and so do most people who need a kernel that
# it cannot write. A Triton kernel is a Python function that works on **blocks**: small tensors
# whose sizes are powers of two, known at compile time. A **launch** runs it once for each point of
# a **grid**. Each such run is a **program**, and on a GPU they run at the same time. A grid has up
# to three axes, and `tl.program_id(axis)` tells a program where on each it is.
#
# A tensor arrives as a pointer to its first element, with no shape and no strides. A pointer plus a
# block of offsets is a block of pointers, which you can load from and store to.


# %%
@triton.jit
def scale_kernel(x_ptr, out_ptr, count, factor, BLOCK: tl.constexpr):  # a constexpr is fixed at compile time
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    block = tl.load(x_ptr + offsets, mask=inside)
    tl.store(out_ptr + offsets, block * factor, mask=inside)


with needs(Requirement.TRITON):
    values, out = torch.arange(10.0), torch.empty(10)
    launch(scale_kernel, (3,), values, out, 10, 0.5, BLOCK=4)
    print(out)
    assert torch.equal(out, values / 2)

# %% [markdown]
# On a GPU you would write `scale_kernel[grid](...)`. Our `launch` does that for tensors on a GPU.
# For others it uses Triton's **interpreter**, as `TRITON_INTERPRET=1` would. The interpreter runs
# the programs one after another with NumPy, so you can even `print` a block.
#
# Three programs of four elements cover twelve, and we have ten. The **mask** switches off the last
# two. A GPU would let you forget it, and overwrite whatever lies next in memory. `launch` watches
# every address. Here we tell the kernel that all twelve exist:

# %%
with needs(Requirement.TRITON):
    try:
        launch(scale_kernel, (3,), values, out, 12, 0.5, BLOCK=4)
    except OutOfBounds as error:
        print(error)
    else:
        raise AssertionError("This launch should have been stopped.")

# %% [markdown]
# Where its mask is false, a load gives the value of its `other=` argument. Without one the value is
# undefined, and `launch` makes it NaN so that you will notice if you use it.
#
# Blocks broadcast as tensors do. A column of row numbers times a stride, plus a row of column
# numbers, is a two-dimensional tile of offsets:

# %%
print(torch.arange(2, 4)[:, None] * 10 + torch.arange(4, 8)[None, :])  # rows 2 and 3 of a matrix 10 wide

# %% [markdown]
# You will need few of Triton's functions.
#
# | For | Use |
# |---|---|
# | Making blocks | `tl.arange(0, N)`, `tl.zeros([M, N], tl.float32)`, `tl.full([M], value, tl.float32)` |
# | Element by element | arithmetic, comparisons, `&`, `tl.where`, `tl.maximum`, `tl.minimum`, `tl.exp`, `tl.erf`, `block.to(tl.float32)` |
# | Across a block | `tl.max(block, axis=1)`, `tl.sum(block, axis=1)`, `tl.trans(block)`, `tl.dot(a, b)` |
#
# A store converts to the tensor's dtype by itself. The interpreter takes any Python, but the
# compiler does not: keep to `tl`, your arguments, other `@triton.jit` functions, and arithmetic on
# literal numbers, such as `2**0.5`.

# %% [markdown] minutes=20
# ### Bias and GELU in one kernel
#
# This is lab 05's op, fused for real: $\mathrm{gelu}(z) = \frac z2 (1 + \mathrm{erf}(z / \sqrt 2))$
# with $z = x + b$. `x` is a matrix of `height` by `width` with any strides. The bias has `width`
# elements. It and `out` are contiguous.
#
# The program at $(i, j)$ writes the tile of `ROWS` by `COLUMNS` that starts at row $i \cdot$ `ROWS`
# and column $j \cdot$ `COLUMNS`, as far as it lies inside the matrix.
#
# - Tensors are float32 or float16. Do all the arithmetic in float32.
# - A program loads each element of `x` and of the bias at most once.
# - The kernel must compile for a GPU.
#
# Hint: how do I start?
# Make `rows` a block of shape (`ROWS`, 1) and `columns` one of shape (1, `COLUMNS`). The offsets of
# all three tensors, and the masks, follow from those two.
#
# Hint: my mask is wrong at the edges
# Compare the rows with the height and the columns with the width, and join the two with `&`. Each
# comparison needs its own parentheses. The bias needs only the columns' mask: pointers are broadcast to
# the shape of their mask, so with the whole mask it would be loaded once for each row.

# %%
from solutions.kernels import bias_gelu_kernel

# %% [markdown]
# A kernel needs a **launcher**, which checks the arguments, allocates the result and chooses the
# grid. Made a custom op, it can stand in any graph. Here is one for `scale_kernel`. `triton.cdiv`
# divides and rounds up. Our `recording` notes each launch and what it loads, which on a GPU would
# take a profiler.


# %%
@torch.library.custom_op(f"{NAMESPACE}::scale", mutates_args=())
def scale(x: Tensor, factor: float) -> Tensor:
    result = x.new_empty(x.shape)
    launch(scale_kernel, (triton.cdiv(x.numel(), 128),), x.contiguous(), result, x.numel(), factor, BLOCK=128)
    return result


with needs(Requirement.TRITON), recording() as launches:
    assert torch.equal(scale(x.T, 2.0), 2 * x.T)
    print("grid:", launches[0].grid, " elements loaded:", launches[0].loads["x_ptr"].sum().item())

# %% [markdown] minutes=10
# ### Launch it
#
# Return `gelu(x + bias)` as a contiguous tensor on the device of `x`. Use one launch of your
# kernel, with tiles of 16 by 64, on the smallest grid that covers the matrix. The result is what
# that launch stores.
#
# - `x` has one dimension or more, and all but the last count as rows. If it is empty, you may skip
#   the launch.
# - Either tensor may be a view. Do not copy `x` if it can be viewed as a matrix.
# - Raise a `ValueError` unless the bias is a vector as long as a row of `x`, and of the same dtype.
#
# Hint: when does `reshape` copy?
# Only when it has to. Take the sizes and the strides from its result.
#
# Hint: the result has the strides of x
# `torch.empty_like` keeps strides where it can, and `new_empty` does not.

# %%
from solutions.kernels import triton_bias_gelu

# %%
with needs("bias_gelu_kernel", "triton_bias_gelu"), recording() as launches:
    triton_bias_gelu.register_fake(lambda x, bias: x.new_empty(x.shape))
    gm, inputs = lower(lambda x, w, b: triton_bias_gelu(x @ w, b), x, w, b)
    show_code(gm)
    assert largest_difference(gm(*inputs)[0], F.gelu(x @ w + b)) < 1e-5

# %% [markdown]
# **A good place to stop.** You have predicted Inductor's kernels, run a pass inside it, and written
# and launched a Triton kernel. What is left is attention as one kernel, and a look at what the
# compiler makes of it for a GPU.
#
# ## FlashAttention
#
# Lab 06 computed attention in tiles, so that the matrix of scores never existed. There every tile
# was still a tensor in memory. In a kernel, a program keeps its queries and its running sums on the
# chip, and streams the keys and values past them. The only thing that it writes is the result.
#
# Recall the summary that a query keeps of the keys so far, with scores $s_j$ and values $v_j$:
#
# $$\mathrm{top} = \max_j s_j, \qquad \mathrm{total} = \sum_j e^{s_j - \mathrm{top}}, \qquad
#   \mathrm{weighted} = \sum_j e^{s_j - \mathrm{top}} \, v_j.$$
#
# Other kernels name these `m`, `l` and `acc`. At the end, the result is weighted / total. When a
# new tile raises the top, the old sums shrink by $e^{\text{old top} - \text{new top}}$. We write
# that step as a function of its own. A `@triton.jit` function that a kernel calls takes blocks and
# returns blocks, and the compiler inlines it.

# %% [markdown] minutes=15
# ### Absorb a tile
#
# Return the new `top`, `total` and `weighted` for a block of Q queries, after a tile of K keys.
#
# | Block | Shape | Dtype |
# |---|---|---|
# | `scores` | Q by K, and $-\infty$ where a query may not attend | float32 |
# | `values` | K by D | float32 or float16 |
# | `top`, `total` | Q | float32 |
# | `weighted` | Q by D | float32 |
#
# A query that has met no key yet has a top of $-\infty$ and sums of 0, and may still be so
# afterwards. The function must compile for a GPU.
#
# Hint: `tl.dot` complains about dtypes
# Convert the weights with `.to(values.dtype)`. A GPU multiplies float16 blocks faster, and still
# adds up in float32.
#
# Hint: I get NaN
# Where the new top is `float("-inf")`, subtract 0 in its place. Return the true top all the same.

# %%
from solutions.kernels import absorb_tile

# %% [markdown]
# A server's batch is **ragged**: its sequences have different lengths, and are padded to the
# longest. A dense mask would load the padding and then ignore it. A kernel can read each length and
# stop its loop there. A loop may have bounds that are known only at run time, as in
# `for start in range(0, end, KEYS)`. An `if` on a constexpr is decided by the compiler.

# %% [markdown] minutes=40
# ### The forward kernel
#
# `q`, `k`, `v` and `out` are contiguous, of shape B by `T` by `D`, in float32 or float16. (Heads
# count as sequences.) Sequence $s$ has `lengths[s]` real positions, from 0 to `T`, and then
# padding.
#
# The program at $(s, i)$ writes the `QUERIES` rows of `out[s]` that start at $i \cdot$ `QUERIES`,
# as far as they exist. A real query attends to the real keys of its sequence, with scores
# `scale * q @ k.T`. If `CAUSAL`, it attends only to those up to its own position. The padding of
# `out` gets zeros. Go through the keys in tiles of `KEYS`, which may differ from `QUERIES`, and
# hand each to your `absorb_tile`. Scale the scores and not `q`, which has to keep the dtype of `k`.
#
# Loads are counted:
#
# - Padding is never loaded, and a program loads nothing twice.
# - A program loads only its own queries, and only those tiles of keys and values that it needs. It
#   needs a tile if one of its real queries attends to a key in it.
#
# The kernel must compile for a GPU.
#
# Hint: how do I address a tile?
# Element $(s, t, d)$ is at offset $(s T + t) D + d$. Load `k` as `KEYS` by `D`, like `v`, and use
# `tl.trans`. `tl.load(lengths_ptr + s)` gives one number.
#
# Hint: the last tile gives NaN, or is slightly wrong
# A tile needs two masks. That of the load, with `other=0.0`, keeps you out of the padding. That of
# the scores sets them to $-\infty$ for the keys that are not there. A query that is padding may end as
# 0/0, so choose its zeros with `tl.where` before the store.
#
# Hint: too many loads
# Work out one `end` before the loop. It is the length at most. It is less if `CAUSAL`, and 0 if the
# program has no real query. `tl.where` and `tl.minimum` work on single numbers too.

# %%
from solutions.kernels import flash_attention_kernel

# %% [markdown]
# `attention_from` wraps your kernel in a launcher and registers it with `torch.library.custom_op`.
# Here it runs on a ragged batch, and we draw how often it loaded each key. The result is checked
# against `padded_attention`, which calls `F.scaled_dot_product_attention` on each sequence's real
# positions.

# %%
with needs("absorb_tile", "flash_attention_kernel"):
    attend = attention_from(f"{NAMESPACE}::attend", flash_attention_kernel, queries=16, keys=16)
    q, k, v = torch.randn(3, 2, 97, 16)
    lengths = torch.tensor([97, 40])
    with chart("Loads of each key, in blocks of 16", "key position", "programs that load it") as axes:
        for causal, style in ((False, "--"), (True, "-")):
            with recording() as launches:
                out = attend(q, k, v, lengths, causal)
            assert largest_difference(out, padded_attention(q, k, v, lengths, causal)) < 1e-5
            for length, colour, loads in zip(lengths, (ORANGE, BLUE), launches[0].loads["k_ptr"][:, :, 0], strict=True):
                up_to_the_last = loads[: loads.nonzero().max() + 1]
                label = f"length {length}" + ", causal" * causal
                axes.stairs(up_to_the_last, baseline=None, color=colour, linestyle=style, linewidth=2, label=label)
        axes.set(xlim=(0, 145), ylim=(0, None))
    loaded = sum(launches[0].loads[name].sum().item() for name in ("q_ptr", "k_ptr", "v_ptr"))
    real = 3 * lengths.sum().item() * q.shape[-1]
    print(f"The causal launch loaded {loaded:,} elements. Without their padding, its inputs have {real:,}.")

# %% [markdown]
# FlashAttention loads its inputs *more* often than dense attention does: each key once for every
# block of queries. It wins because it never stores the $T \times T$ scores and loads them again.
# Larger blocks of queries mean fewer loads, until they no longer fit on the chip.
#
# ## Down to the GPU
#
# Compiling needs no GPU, only a target. Ours is `sm_90`, NVIDIA's H100, and `compile_for_sm90`
# calls `triton.compile` with it. The first stage is **Triton IR**, a graph of ops on blocks, much
# like an FX graph with types. Here is all of `scale_kernel`:


# %%
def without_locations(ir):
    lines = (re.sub(r" loc\(([^()]|\([^()]*\))*\)", "", line) for line in ir.splitlines())
    return "\n".join(line for line in lines if not line.startswith("#loc"))


with needs(Requirement.TRITON), recording() as launches:
    scale(x, 2.0)
    show_listing(without_locations(compile_for_sm90(launches[0])["ttir"]), "mlir")

# %% [markdown]
# `tt.splat` makes a block from one number, and `tt.addptr` adds offsets to pointers. Nothing says
# yet which of the GPU's threads holds which element. The next stage, **TritonGPU IR**, decides
# that, and which blocks go through the chip's shared memory. After LLVM comes **PTX**, NVIDIA's
# assembly language, and then the binary. Let us follow the two products of your attention kernel,
# in float16.

# %%
with needs("absorb_tile", "flash_attention_kernel"), recording() as launches:
    attend = attention_from(f"{NAMESPACE}::attend", flash_attention_kernel, queries=64, keys=64)
    attend(*torch.randn(3, 1, 64, 64).half(), torch.tensor([64]), True)
    stages = compile_for_sm90(launches[0])
    rows = []
    for stage, op in (("ttir", "tt.dot "), ("ttgir", "ttng.warp_group_dot "), ("ptx", "wgmma.mma_async")):
        rows.append((stage, len(stages[stage].splitlines()), op, stages[stage].count(op)))
    show_table(["stage", "lines", "a product is", "how many"], rows)
    print(re.search(r"wgmma\.mma_async\S*", stages["ptx"])[0], f"\nThe binary has {len(stages['cubin']):,} bytes.")

# %% [markdown]
# Each `tl.dot` became a few `wgmma` instructions, which run on the H100's matrix units, the *tensor
# cores*. Read the name: a *warp group* (`wg`), which is 128 threads, multiplies a 64 by 16 block
# with a 16 by 64 one, from `f16` operands into an `f32` sum. You wrote nothing about threads, and
# that is Triton's bargain.
#
# If this machine has an NVIDIA GPU, the next cell runs your two kernels on it, and times them
# beside PyTorch's own. The interpreter's speed would tell us nothing.


# %%
def race(device, T):
    attend = attention_from(f"{NAMESPACE}::attend", flash_attention_kernel, queries=64, keys=64)
    q, k, v = torch.randn(3, 16, T, 64, device=device).half()
    lengths, bias = torch.full((16,), T, device=device), q[0, 0]
    pairs = {
        "causal attention": (
            lambda: attend(q, k, v, lengths, True),
            lambda: F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0],
        ),
        "bias and GELU": (lambda: triton_bias_gelu(q, bias), lambda: F.gelu(q + bias)),
    }
    wait = torch.get_device_module(device).synchronize  # a launch returns before the GPU has finished
    for name, (ours, theirs) in pairs.items():
        assert largest_difference(ours(), theirs()) < 0.02
        times = best_times(lambda f=ours: (f(), wait()), lambda f=theirs: (f(), wait()), rounds=20)
        print(f"{name}: {1e3 * times[0]:.2f} ms, and PyTorch takes {1e3 * times[1]:.2f} ms")


with needs("bias_gelu_kernel", "triton_bias_gelu", "absorb_tile", "flash_attention_kernel"):
    if torch.cuda.is_available():
        race("cuda", T=4096)
    else:
        print("There is no GPU here, so nothing is timed.")

# %% [markdown] minutes=5
# ### Where does fusion pay?
#
# Go back to the curve for `smoothstep`. What takes the time at its left end, and what at its right
# end, in eager and in the fused kernel? Name a chain of pointwise ops that would gain much less on
# the right, and say why. Four or five sentences are enough.

# %%
from solutions.kernels import where_fusion_pays

# %% [markdown]
# ## In PyTorch itself
#
# Inductor turns each op into a description of a loop in `torch._inductor.lowering`. `Scheduler`, in
# `torch._inductor.scheduler`, decides which loops to fuse, by the memory traffic that it saves. The
# code comes from `torch._inductor.codegen.cpp` and `.triton`. Set `TORCH_LOGS=output_code` to see
# it for any model.
#
# Your rules for counting are those of a CPU. A GPU kernel can hold several loops too, such as one
# that sums a row and one that divides it by the sum. But all its work shares one grid, and its
# programs cannot as a rule wait for each other. So a step that needs the results of other programs
# starts a new kernel.
#
# To Inductor your custom op is a library call. `torch.library.triton_op` registers a launcher that
# it can see into. Under `torch.compile`, `torch.nn.attention.flex_attention` becomes a kernel much
# like yours, made from a template for the mask that you give it. In eager it builds the whole
# matrix of scores.
#
# We left out the backward kernel, offsets beyond 32 bits, and tuning: `triton.autotune` tries block
# sizes on the real device.
#
# The interpreter also hides a loss of precision. On an NVIDIA GPU such as the H100, `tl.dot` takes
# float32 operands as **TF32**, which keeps 10 of their 23 bits of mantissa. It may cut off the
# other bits without rounding, which biases the result. Pass `input_precision="ieee"` to keep them
# all.

# %%
@triton.jit
def square_kernel(x_ptr, out_ptr, PRECISION: tl.constexpr):
    offsets = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    block = tl.load(x_ptr + offsets)
    tl.store(out_ptr + offsets, tl.dot(block, block, input_precision=PRECISION))


with needs(Requirement.TRITON), recording() as launches:
    for precision in (None, "ieee"):
        launch(square_kernel, (1,), torch.randn(16, 16), torch.empty(16, 16), PRECISION=precision)
        uses_tf32 = ".tf32" in compile_for_sm90(launches[-1])["ptx"]
        print(f"With input_precision={precision!r}, the PTX has TF32 instructions: {uses_tf32}")
        assert uses_tf32 == (precision is None)
