# %% [markdown] track="Using the compiler" hours=3 after="17" builds="A bit-exact model of a fused kernel, a batch-invariant sum, a test that tells rounding from a miscompile, and a plan for mixed precision"
# # Lab 24: Whose rounding is right?
#
# This lab uses the ideas of lab 17, and none of your answers. Allow about 3 hours.

# %%
import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from course_utils import check, needs, solution
from course_utils.graphs import aten, dtype_of, find_calls
from course_utils.labs.numerics import (
    ErrorOf, bytes_moved, exact_outputs_of, outputs_of, storage_error, values_of,
)
from course_utils.models import GatedBlock, TinyTransformer
from course_utils.requirements import Requirement
from course_utils.torch_private.inductor import generated_code, without_vectors
from course_utils.views import chart, show_code, show_listing, show_source, show_table

_ = torch.manual_seed(0)

# %% [markdown]
# Here is half a layer of a language model, in bfloat16 as it would be served. We compile it with
# Inductor, and compare the result with eager's. (`without_vectors` only makes it compile sooner.)

# %%
torch.compiler.reset()  # forget earlier compilations, so that the cell can be run again
block, tokens = GatedBlock().bfloat16().requires_grad_(False), torch.randn(128, 64).bfloat16()
eager = block(tokens)
with needs(Requirement.COMPILER), without_vectors():
    inductors = torch.compile(block)(tokens)
    differing = (inductors != eager).float().mean()
    print(f"{differing:.0%} of the elements differ, by up to {(inductors - eager).abs().max():.3f}.")
    assert differing > 0.1 and not torch.allclose(inductors, eager, rtol=1e-4, atol=1e-4)

# %% [markdown]
# The test of lab 17 would convict Inductor, and its minimiser would hand you a tidy bug report. But
# that test takes eager for the truth, and eager rounds too. So call a third witness: the same
# weights and inputs in float64, whose own rounding is too small to matter here.

# %%
truth = copy.deepcopy(block).double()(tokens.double())
with needs(Requirement.COMPILER), without_vectors():
    results = {"eager": eager, "Inductor": torch.compile(block)(tokens), "the best in bfloat16": truth.bfloat16()}
    errors = {name: (result - truth).abs().mean().item() for name, result in results.items()}
    show_table(["", "mean distance from float64"], [(name, f"{e:.5f}") for name, e in errors.items()])
    assert errors["Inductor"] < errors["eager"]

# %% [markdown]
# The accused is nearer to the truth than the accuser. Yet compilers do have bugs, and "it is only
# rounding" has excused many of them. In this lab you will learn where honest differences come from,
# well enough to predict Inductor's bits. Then you will write a test that tells them from a
# miscompile.
#
# ## What one rounding costs
#
# A float is a sign, an exponent $e$ and a **fraction** (or mantissa) $f$ of $p$ bits, stored in
# that order. It stands for $\pm 2^e (1 + f / 2^p)$. So between one power of two and the next there
# are $2^p$ even steps. A step is a **unit in the last place**, or **ulp**. The step above 1 is
# $\varepsilon = 2^{-p}$, and rounding $x$ moves it by at most $\varepsilon |x| / 2$. (Below the
# least exponent, among the **subnormal** numbers, the steps shrink no further.)

# %%
formats = {dtype: torch.finfo(dtype) for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16)}
show_table(
    ["dtype", "bits of fraction", "eps", "largest"],
    [(dtype, round(-math.log2(f.eps)), f"{f.eps:.1e}", f"{f.max:.1e}") for dtype, f in formats.items()],
)
for value in (1.0, 1.0078125, 1.9921875, 2.0, -2.0, math.inf):
    pattern = f"{torch.tensor(value).view(torch.int32).item() & 0xFFFFFFFF:032b}"
    print(f"{value:>10}  {pattern[0]} {pattern[1:9]} {pattern[9:16]} {pattern[16:]}")
assert torch.tensor(257.0).bfloat16() == 256

# %% [markdown]
# Those are the bits of float32, with a gap where bfloat16 ends. It keeps the whole exponent, and so
# the whole range, at the price of being unable to count to 257. float16 has three more bits of
# fraction, and overflows past 65,504.

# %% [markdown] minutes=15
# ### Round by hand
#
# `x` is float32, and `bits` is from 1 to 22. Return a new float32 tensor that has, for each element,
# the nearest number whose fraction uses only its first `bits` bits. A tie goes to the one whose last
# bit is 0, so that errors do not all lean one way. What rounds past the largest such number becomes
# infinity, and NaN stays NaN. Make no tensor of half precision.
#
# With 7 bits this is a cast to bfloat16 and back. `x.view(torch.int32)` gives the bits as integers.
#
# Hint: what if the fraction is all ones?
# Look at the patterns of 1.9921875 and 2.0 above, as integers. Is that a special case at all?
#
# Hint: the ties fail
# To round an integer to a multiple of 1,000, you add 500 and cut off three digits. If you added 499,
# every tie would go down. Which ties should get the missing 1?

# %%
from solutions.numerics import round_fraction

# %%
with needs("round_fraction"), chart("Your rounding, against its bound", x="x", y="rounded − x") as axes:
    line = torch.linspace(0.25, 8, 4000)
    axes.plot(line, round_fraction(line, 3) - line, linewidth=1, label="3 bits of fraction")
    axes.plot(line, line / 16, "--", label="ε x / 2")
    axes.plot(line, -line / 16, "--", color="#0072B2")

# %% [markdown]
# The error doubles at each power of two: it is *relative*. That is harmless until a subtraction
# removes most of a value and leaves all of its error, which is called **cancellation**. In
# bfloat16, `(x + 512) - 512` keeps nothing of an `x` between -1 and 1.
#
# ## The casts that fusion removes
#
# A pointwise op does no arithmetic in bfloat16. In eager it loads its operands, widens them to
# float32, computes, and rounds the result in order to store it. Here is what Inductor makes of two
# such ops.

# %%
a, b = torch.randn(2, 64, 64).bfloat16()
with needs(Requirement.COMPILER):
    body = [line.strip() for line in generated_code(lambda a, b: a * b + a, a, b).splitlines() if "tmp" in line]
    show_listing("\n".join(body), "cpp")
    assert sum("convert<at::BFloat16>" in line for line in body) == 1

# %% [markdown]
# The product never leaves its register, so nothing rounds it. Nobody set out to change the numbers:
# the rounding was a side effect of a store, and fusion is the removal of stores. Readers in the same
# kernel skip even a cast that you wrote yourself.


# %%
def scaled_product(a, b):
    scaled = ((a @ b * a).float() * 0.3).bfloat16()
    return [scaled, scaled * b - a]


graph = make_fx(scaled_product)(a, b)
show_code(graph)

# %% [markdown] minutes=20
# ### Predict the bits
#
# Return the list of results that Inductor's kernels would give for such a graph, bit for bit. The
# graph returns a list, and has only pointwise ops, casts (`aten._to_copy.default`) and
# `aten.mm.default`, on tensors in bfloat16, float16 or float32. Our model of Inductor is this:
#
# - A value in memory has its node's dtype, `dtype_of(node)`. The inputs and results are in memory.
# - An `mm` is a call of the library, which works from memory to memory, as it does in eager.
# - Pointwise ops compute in float32. They see one another's value unrounded, even if it is stored
#   too.
# - A cast rounds nothing by itself.
#
# `values_of(gm)` lists the inputs and the calls, in order. `map_arg(node.args, find)` gives a node's
# arguments with `find(n)` in the place of each node `n`.
#
# Hint: where do I begin?
# Walk the nodes, with a dictionary of their values. A value may have two readers, of which one sees
# it rounded and the other does not. Which form must the dictionary keep?
#
# Hint: the case with a product fails
# What dtype does `mm` get, and what does it give? And in which dtype does the op after it compute?

# %%
from solutions.numerics import run_as_fused

# %% [markdown]
# Now try your prediction on the real thing. The last row turns on `emulate_precision_casts`, with
# which Inductor puts a rounding back wherever eager would have stored a value.

# %%
with needs("run_as_fused", Requirement.COMPILER), without_vectors():
    predicted, eagers = run_as_fused(graph, [a, b])[1], scaled_product(a, b)[1]
    rows = []
    for options in ({}, {"emulate_precision_casts": True}):
        result = torch.compile(scaled_product, options=options)(a, b)[1]
        rows.append((options, (result != eagers).sum().item(), (result != predicted).sum().item()))
    show_table(["Inductor's options", f"of {a.numel():,} elements, unlike eager's", "unlike yours"], rows)
    assert rows[0][1] > 0 and rows[0][2] == 0 and rows[1][1] == 0

# %% [markdown]
# So the difference is no noise: you can compute it. (On a larger graph you would also need the
# schedule, since a later kernel may load a stored value, and so see it rounded.)
#
# The option makes a quick experiment. If a difference goes away with it, the casts were the cause.
# It gives the kernel more to do and usually less accuracy, in exchange for agreeing with eager. The
# course's own code generator always makes that choice: it rounds after each op, as eager does.
#
# float32 has its own version of this. A **fused multiply-add**, or FMA, is one instruction for
# $ab + c$, which rounds once and not twice. We can imitate it, since float64 holds the product of
# two float32 numbers exactly.

# %%
x = torch.rand(1000) + 1
two_roundings, one_rounding = x * x - x * x, (x.double() * x.double() - x * x).float()
print("x * x - x * x, with an FMA:", one_rounding[:4])
assert not two_roundings.any() and (one_rounding < 0).any()

# %% [markdown]
# Each operation got more accurate, and a zero became a negative number, whose square root is NaN.
# A C compiler may make this change by itself. Inductor forbids it on a CPU, with
# `-ffp-contract=off`. On a GPU it is allowed, and every fast matrix product is made of FMAs.
#
# ## The order of a sum
#
# Each addition rounds, so $(a + b) + c$ need not be $a + (b + c)$. A program says `sum`, and leaves
# two choices to the kernel: the order, and the dtype of the running total, or **accumulator**. Here
# are three ways to add up the same bfloat16 numbers.

# %%
terms = torch.rand(32, 4096).bfloat16()
lengths = [4**k for k in range(1, 7)]
ways = {
    "left to right, in bfloat16": lambda t: sum(t.unbind(-1)),
    "left to right, in float32, rounded at the end": lambda t: sum(t.float().unbind(-1)).bfloat16(),
    "eager's sum": lambda t: t.sum(-1),
}
with chart("The error of a sum", x="terms", y="mean relative error") as axes:
    for (name, way), style in zip(ways.items(), ("o-", "s-", "x--"), strict=True):
        ratios = [way(terms[:, :n]) / terms[:, :n].double().sum(-1) for n in lengths]
        axes.loglog(lengths, [(ratio - 1).abs().mean() for ratio in ratios], style, label=name)
assert (sum(terms.unbind(-1)) == 256).all() and (terms.sum(-1) > 1900).all()

# %% [markdown]
# The narrow total sticks at 256, where a step is 2 and every term rounds away. Each of its additions
# is correctly rounded, and we shall still call it a miscompile, since eager does so much better.
# Libraries sum in float32, and so do the products of the course's generator.
#
# With a wide accumulator, the order changes only the last bits. But consider who chooses it. Given
# many rows, a kernel hands each core whole rows. Given few, it cuts each row into pieces to keep the
# cores busy, which is called a **split reduction**, or split-K.


# %%
def library_sum(x, cores=8):
    pieces = x.chunk(max(cores // len(x), 1), -1)
    return sum(sum(piece.unbind(-1)) for piece in pieces)


def changed_by_company(function, batch):
    alone = torch.cat([function(row) for row in batch.split(1)])
    return (alone != function(batch)).float().mean().item()


batch, weight = torch.randn(32, 256), torch.randn(256, 256)
functions = {"library_sum": library_sum, "x @ weight, on this machine": lambda x: x @ weight}
show_table(
    ["", "elements that differ, alone and in a batch"],
    [(name, f"{changed_by_company(f, batch):.0%}") for name, f in functions.items()],
)
assert changed_by_company(library_sum, batch) > 0.25

# %% [markdown]
# The second row depends on your processor and its library. Each kernel here is **deterministic**:
# the same call gives the same bits. What the first lacks, and probably the second, is **batch invariance**. A server batches
# your request with whichever others arrive, so its load changes your logits' last bits. Sooner or
# later two tokens are nearly tied, and the same prompt, at temperature 0, gives another text. The
# same goes for padding your sequence to the length of the longest in its batch.

# %% [markdown] minutes=15
# ### A sum that ignores its company
#
# `x` is float32, of shape (rows, n), where n is at least 1. Return the sum of each row, and leave
# `x` as it is.
#
# - A row's sum has the same bits whatever other rows are in the batch, and however many zeros are
#   added at its end.
# - It is off by at most $10^{-6}$ of the sum of the terms' magnitudes.
# - The order must be yours. So add only elementwise and in float32, with no `sum`, `cumsum`, product
#   of matrices or the like. For a row of 100,000 terms you may call 500 of ATen's ops, views
#   included.
#
# Hint: too many calls, or too large an error
# One `+` can do many additions at once. How many terms can it get rid of? And how many roundings
# does any one term then go through?
#
# Hint: padding changes the bits
# Draw who is added to whom for 6 terms, and again with two zeros after them. Strike out the zeros.
# The two trees must be the same.

# %%
from solutions.numerics import invariant_sum

# %%
with needs("invariant_sum"):
    rows = []
    for name, way in {"library_sum": library_sum, "yours": invariant_sum}.items():
        error = (way(batch) - batch.double().sum(-1)).abs().mean()
        rows.append((name, f"{changed_by_company(way, batch):.0%}", f"{error:.1e}"))
    show_table(["", "differ, alone and in a batch", "mean error"], rows)

# %% [markdown]
# A real kernel pays for this in speed, since it must keep to one order at sizes where another would
# use the machine better.
#
# ## Rounding, or a miscompile?
#
# Here are four compilers, imitated by small programs. Two are honest, and two have a bug.


# %%
def variance(x):
    return x.square().mean(-1) - x.mean(-1).square()


x = torch.randn(256, 64)
suspects = {
    "honest: fused, in bfloat16": (variance, lambda x: variance(x.float()).bfloat16(), (x + 8).bfloat16()),
    "honest: another order": (variance, lambda x: variance(x.flip(-1)), x + 100),
    "faulty: another GELU": (F.gelu, lambda x: F.gelu(x, approximate="tanh"), x),
    "faulty: n - 1 for n": (variance, lambda x: x.var(-1), x / 10),
}
gaps = [(compiled(x) - function(x)).abs().max().item() for function, compiled, x in suspects.values()]
show_table(["", "largest difference from eager"], zip(suspects, (f"{gap:.1e}" for gap in gaps), strict=True))
assert min(gaps[:2]) > max(gaps[2:])

# %% [markdown]
# The honest ones differ more. No fixed tolerance can sort these, since how much a program magnifies
# its roundings, its **conditioning**, belongs to the program and its inputs. The tolerance has to be
# measured.
#
# That takes the truth, and `.double()` will not always give it. A real model has casts inside, such
# as the `x.float()` in a norm, which would now *lose* bits. It may also write to its inputs, update
# its statistics or draw random numbers, so that a second run starts from another state. Two helpers
# see to all that. Each returns a flat list of tensors, the **outputs**: a call's results, and then
# its inputs and the model's buffers as the call left them.
#
# | Call | Gives the outputs of |
# |---|---|
# | `outputs_of(function, inputs)` | eager |
# | `outputs_of(function, inputs, compiled)` | `compiled`, called in the function's place |
# | `exact_outputs_of(function, inputs)` | the function with each op in float64, and no cast that rounds |
#
# All three start from the same state and seed, and leave the model and the inputs as they were.


# %%
def doubled_in_place(x, ids):
    return {"third": (x.mul_(2).float() / 3).half()[ids]}


given = [torch.tensor([1.0, 2.0]).half(), torch.tensor([1])]
for run in (outputs_of, exact_outputs_of):
    print(f"{run.__name__:17}", *(output.tolist() for output in run(doubled_in_place, given)))
assert exact_outputs_of(doubled_in_place, given)[0] == 4 / 3 and given[0].tolist() == [1, 2]

# %% [markdown] minutes=35
# ### The verdict
#
# `function` is a function or a module, and `compiled` is what a compiler made of it. Return `True` if
# they differ on `inputs` by more than rounding explains, and otherwise `False`. Leave the model and
# the inputs unchanged.
#
# - An honest compiler may be far more accurate than eager, or up to about three times less so. Where
#   eager happens to be exact, an honest one may still be off by two or three ulps.
# - A faulty one is at least 30 times worse than both eager's error and one ulp of the element,
#   though perhaps in only one element.
# - An integer, a truth value, a NaN or an infinity has no neighbours: it is right if eager or the
#   truth has it there, and nothing else is near it. Eager may overflow where the truth is finite,
#   which excuses no other element and does not oblige the compiler to do the same.
# - Each output stands alone, and must be there, with eager's shape and dtype. What a call writes to
#   its inputs and buffers counts as much as what it returns.
#
# Your marks for the honest compilers are scaled by the share of faulty ones that you catch, and the
# other way round. So a test that always says the same earns nothing.
#
# Hint: what do I compare with what?
# You have three values for each element, and so three distances. Which says how good the compiler
# is, and which says how hard the program is?
#
# Hint: honest compilers are convicted
# In any one element, eager's roundings may cancel by luck. Take its error over the whole output,
# and think of what is allowed when even that is 0. `torch.finfo(dtype).eps` is $\varepsilon$.
#
# Hint: NaN and infinity get in the way
# Decide for each element whether it is acceptable, and convict unless all are. One that equals
# eager's or the truth's is, with NaN counted as equal to NaN. So is one within your tolerance of a
# finite truth. Work that tolerance out from finite errors only.

# %%
from solutions.numerics import is_miscompiled

# %% [markdown]
# First the real Inductor, on the block that we began with. Then a whole transformer, which we
# "compile" by making a copy with one thing changed, by more and more.

# %%
with needs("is_miscompiled", Requirement.COMPILER), without_vectors():
    torch.compiler.reset()
    print("Is the block miscompiled?", verdict := is_miscompiled(block, torch.compile(block), [tokens]))
    assert not verdict


# %%
def with_a_wrong_eps(model, factor):
    faulty = copy.deepcopy(model)
    for norm in (each for each in faulty.modules() if isinstance(each, nn.LayerNorm)):
        norm.eps *= factor
    return faulty


ids, factors = torch.randint(256, (1, 16)), [10**k for k in range(1, 7)]
title = "A wrong eps in a transformer: a cross is your conviction"
with needs("is_miscompiled"), chart(title, x="eps, over the right one", y="largest error") as axes:
    styles = (torch.bfloat16, "#E69F00", 0.8), (torch.float16, "#009E73", 1), (torch.float32, "#0072B2", 1.25)
    for dtype, colour, shift in styles:  # shifted apart, so that no marker hides another
        torch.manual_seed(0)
        model = TinyTransformer(layers=1).to(dtype).requires_grad_(False)
        exact = exact_outputs_of(model, [ids])[0]
        axes.axhline((model(ids) - exact).abs().max(), color=colour, ls=":", label=f"eager in {dtype}")
        for factor in factors:
            faulty = with_a_wrong_eps(model, factor)
            marker = "X" if is_miscompiled(model, faulty, [ids]) else "o"
            axes.loglog(shift * factor, (faulty(ids) - exact).abs().max(), marker, color=colour, markersize=8)

# %% [markdown]
# Every point is a miscompile, and the round ones went free. A fault shows only once it stands clear
# of eager's own error, the dotted line.

# %% [markdown] minutes=5
# ### What does an acquittal prove?
#
# Your test acquits a compiled model in bfloat16. What may still be wrong, and what would you run
# next to find out? Then give a program on which your test might convict an honest compiler, and say
# what you would do about that. Five sentences are enough.

# %%
from solutions.numerics import what_an_acquittal_proves

# %% [markdown]
# ## Spending a budget of error
#
# So far the program has fixed each value's dtype. In **mixed precision** somebody chooses. A value
# in bfloat16 takes half the bytes, and most ops spend their time on moving bytes. But values differ
# in how many bytes they save, and in how much of their rounding reaches the result.
#
# We take a simple machine, on which nothing is fused. Each value is written once, and read by each
# of its users. An `mm` with one narrow operand and one wide must first make a wide copy. Here is that
# cost, and the error that comes of narrowing each value of a small program by itself.


# %%
def attend(q, keys, v):
    scores = (q + 1) @ keys
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    mixed = (weights / weights.sum(-1, keepdim=True)) @ v
    return F.silu(mixed) * 2 + q


show_source(bytes_moved)
torch.manual_seed(0)
samples = [torch.randn(shape, dtype=torch.float64) for shape in ((64, 16), (16, 48), (48, 16))]
attention = make_fx(attend)(*samples)
error_of, all_wide = storage_error(attention, samples), bytes_moved(attention, set())
alone = [(n.name, all_wide - bytes_moved(attention, {n}), error_of({n})) for n in values_of(attention)]
show_table(["only this in bfloat16", "bytes saved", "relative error"], [(n, f"{b:,}", f"{e:.4f}") for n, b, e in alone])
print(f"All in bfloat16: an error of {error_of(values_of(attention)):.4f}.")
print(f"The errors above add up to {sum(error for _, _, error in alone):.4f}.")
assert error_of(values_of(attention)) < sum(error for _, _, error in alone) / 2

# %% [markdown]
# Notice that some savings are negative, that one value does no harm at all, and that errors do not
# simply add.

# %% [markdown] minutes=30
# ### Choose what to narrow
#
# Return the set of nodes, from `values_of(gm)`, to store in bfloat16. `error_of(nodes)` measures the
# error of any such set, and for yours it must be at most `budget`. Each measurement runs the model,
# so you may make only four for each value in the graph. `bytes_moved` is free. The graphs are like
# `attention`, with 25 to 45 values.
#
# Any set within the budget passes. It earns nothing at the bytes of the naive answer, which leaves
# all in float32, and full marks at the reference's bytes or fewer. The grader adds programs that you
# have not seen to those of the check. The reference is not the best possible.
#
# Hint: my set saves little, or even costs bytes
# Look at the negative rows of the table, and at `bytes_moved`. What would have to be narrow as well,
# for such a value to pay?
#
# Hint: the budget is gone after a few values
# This is a knapsack, and the order of packing matters. What does a candidate spend, and what does it
# buy? Roundings are nearly independent, so think of how variances add.
#
# Hint: I am stuck near 90%
# One value may be an operand of two products. Which values then stand or fall together?

# %%
from solutions.numerics import choose_narrow

# %%
with needs("choose_narrow"), chart("What a budget buys", x="relative error", y="kilobytes moved") as axes:
    everything = set(values_of(attention))
    plans = [choose_narrow(attention, error_of, share / 10 * error_of(everything)) for share in range(1, 10)]
    for label, sets, style in (("all float32, all bfloat16", [set(), everything], "s"), ("yours", plans, "o-")):
        axes.plot([error_of(s) for s in sets], [bytes_moved(attention, s) / 1000 for s in sets], style, label=label)
    print("At half of the error, you keep in float32:", *(n for n in values_of(attention) if n not in plans[4]))

# %% [markdown]
# ## In PyTorch itself
#
# | What | Where |
# |---|---|
# | A test like yours | `torch._dynamo.utils.same(ref, res, fp64_ref)`, which PyTorch's benchmarks and its accuracy minifier use |
# | Eager's roundings in a fused kernel | Inductor's `emulate_precision_casts` |
# | Eager's random numbers | Inductor's `fallback_random`. Without it, your test convicts any program with dropout |
# | Permission to reorder and to use FMAs | `cpp.enable_unsafe_math_opt_flag` and `cpp.enable_floating_point_contract_flag`, both off |
# | The same bits in each run | `torch.use_deterministic_algorithms`, which promises nothing about another batch size |
# | Mixed precision | `torch.autocast`, which chooses from fixed lists of ops and measures nothing |
#
# `same` compares root-mean-square errors, and has an absolute tolerance too. That makes it slow to
# convict an honest compiler, and lets a few wrong elements through.

# %%
from torch._dynamo.utils import same

exact = torch.randn(2**20, dtype=torch.float64).sigmoid()
one_wrong = exact.bfloat16().index_fill(0, exact.argmax(), 0)
assert same(exact.bfloat16(), one_wrong, exact)
print(f"same() accepts a result in which {exact.max():.2f} has become 0.")
settings = torch._inductor.config.cpp
assert not settings.enable_unsafe_math_opt_flag and settings.enable_floating_point_contract_flag == "off"

# %% [markdown]
# We left out gradients, which you can test by returning them as results. We also left out formats of
# 8 bits and fewer, which need a scale beside each block of values, and a GPU's TF32, which rounds the
# operands of a float32 product to 10 bits of fraction. Your `round_fraction` can imitate that.
