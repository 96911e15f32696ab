# %% [markdown] track="A compiler of your own" hours=3 after="04" builds="A small Inductor: loop bodies, fusion, C on vectors and threads. Then all your stages as one `compile`"
# # Lab 21: An Inductor of your own
#
# This lab uses the ideas of labs 02 and 04. Its last section collects whatever you have finished in
# other labs. It needs a C compiler, on Linux or macOS. Allow about 3 hours.

# %%
import hashlib
import math
import subprocess
import tempfile
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from course_utils import check, find_miscompile, needs, solution
from course_utils.assembly.compiler import assemble_and_import
from course_utils.graphs import calls, example_value, op_name, replace_with, shape_of, source_of, tidy
from course_utils.labs.loop_codegen import add_rms_norm, show_roofline, show_traffic, softmax
from course_utils.loops.bodies import (
    Apply, Constant, Index, Kernel, Load, Lowering, Reduce, Value, fusion_cost, make_kernels, traffic,
)
from course_utils.loops.c_code import HEADER, STARTS, Loop, c_float, c_function, compiler_command
from course_utils.loops.launching import kernel_folder, launcher
from course_utils.loops.operators import FORMULAS, can_generate, decomposed, is_reduction, pointwise_form
from course_utils.models import TinyTransformer
from course_utils.timing import best_times
from course_utils.views import show_code, show_listing, show_table

_ = torch.manual_seed(0)

# %% [markdown]
# Which takes longer on four million numbers: a sigmoid, or four steps as cheap as a negation? The
# sigmoid has an exponential and a division, and is far more arithmetic.

# %%
large = torch.rand(2048, 2048)
jobs = {"-x": large.neg, "x.sigmoid()": large.sigmoid, "four cheap steps": lambda: (-large * 2 + 1).abs()}
times = best_times(*jobs.values(), rounds=20)
show_table(["work", "ms"], [(name, f"{1000 * t:.2f}") for name, t in zip(jobs, times, strict=True)])

# %% [markdown]
# The time follows the number of *passes over memory* much more than the arithmetic. Each PyTorch
# operation reads whole tensors and writes a whole tensor, and the processor mostly waits for them.
# None of your passes so far could change that, since they only chose among PyTorch's operations.
#
# To **fuse** four steps into one pass, someone has to write a new loop. In this lab that is you.
# You will lower operations to loop bodies, choose what to fuse, write C, and compile it. At the
# end, all that you have built in this course becomes one `compile` function.
#
# We start from a graph of small ATen operators with no writes, as in lab 04. `decomposed` makes
# one, with big operators such as softmax taken apart.

# %%
x = torch.randn(4, 6)
gm = decomposed(softmax, x)
show_code(gm)
print(f"Op by op it moves {traffic(gm)} bytes. Reading x and writing the result is {2 * x.nbytes}.")

# %% [markdown]
# ## Where is an element?
#
# To C, a tensor is a pointer to its first element. The others lie at distances that its **strides**
# give: a step along dimension $d$ is `stride(d)` elements. A view only changes those numbers.

# %%
views = {"x": x, "x.T": x.T, "x[1:, ::2]": x[1:, ::2], "x[0].expand(3, 6)": x[0].expand(3, 6)}
show_table(["view", "shape", "strides"], [(name, tuple(v.shape), v.stride()) for name, v in views.items()])

# %% [markdown]
# So our kernels can read any view where it lies, and we never need to generate code for one. An
# **index** names an element: for each dimension it has a loop's variable, such as `"i0"`, or 0.

# %% [markdown] minutes=5
# ### From an index to an offset
#
# Return an expression in C for where the element lies, in elements, counted from its first element.
# Use the index's variables, whole numbers, `+` and `*`. For `x` and `("i0", "i1")`, one answer is
# `"6 * i0 + i1"`.
#
# Hint: which numbers do I need?
# Only `tensor.stride()`. The pointer has already taken care of the storage offset.
#
# Hint: a tensor with no dimensions fails
# The sum of no terms is `"0"`.

# %%
from solutions.loop_codegen import offset_of

# %% [markdown]
# ## One element at a time
#
# Here is the idea that makes fusion easy. Do not ask how to compute a tensor. Ask what its element
# at an index is. The answer is a **loop body**, an expression with four kinds of part. Inductor
# calls this its *loop-level IR*.
#
# | `Value` | Is |
# |---|---|
# | `Constant(number)` | a number |
# | `Load(buffer, tensor, index)` | an element of a tensor in memory |
# | `Apply(op, operands)` | a pointwise operation such as `"div"`, on a tuple of values |
# | `Reduce(op, variable, size, body)` | `body` for each `variable` in `range(size)`, combined by `"add"` or `"maximum"` |
#
# The element of `a + b` is the sum of an element of `a` and one of `b`. For each of those, you ask
# `lowering.value_of(node, index)`. If that node has memory, you get a `Load`. If not, your own
# function is called again, and you get the node's body in its place. That is all there is to
# fusion: it is **inlining**.
#
# `can_generate` says which nodes we take on: pointwise operations, and reductions of the last
# dimension, in float32. Matrix products, convolutions, views and other dtypes stay calls of the
# library, or *extern kernels*.

# %%
rows = []
for node in calls(gm):
    form = f"a reduction of {source_of(node)}" if is_reduction(node) else pointwise_form(node)
    rows.append((op_name(node), shape_of(node), form))
show_table(["op_name", "shape_of", "is"], rows)

# %% [markdown] minutes=25
# ### Lower a node
#
# Return the node's element at `index`, which has an entry for each dimension of its result.
#
# If `is_reduction(node)`, its `op_name` is `"sum"`, `"mean"` or `"amax"`. It runs over the last
# dimension of `source_of(node)`, with or without `keepdim`. Give its loop the variable
# `lowering.new_variable()`.
#
# Otherwise `pointwise_form(node)` gives an op and its operands, each a node or a number. They are
# broadcast as in PyTorch. Ask for each node's element with an index of that node's own rank.
#
# Hint: I read outside a tensor
# Take `batch + column`, of shapes (2, 4, 6) and (4, 1). Which element of `column` goes into the
# result at (1, 2, 5)?
#
# Hint: there is no `Reduce` for a mean
# A body is an expression, and a `Reduce` can be a part of one.
#
# Hint: I need the steps
# A broadcast operand's index is the last entries of yours, as many as it has dimensions, with 0
# where its size is 1. Inside a reduction, the index is your entries for the operand's other
# dimensions, and then the new variable. A mean is `Apply("div", ...)` of a sum and a `Constant`.

# %%
from solutions.loop_codegen import lower_node

# %% [markdown]
# `make_kernels` gives a **kernel** to each node that you want stored: loops over its result, around
# a body. Inductor says that such a node is *realized*, and others say *materialised*. Here only the
# softmax's last node is stored, so all five operations are in one body.

# %%
with needs("lower_node"):
    (kernel,) = make_kernels(gm, {calls(gm)[-1]}, lower_node).values()
    print(kernel.loops, kernel, sep="\n")

# %% [markdown]
# ## What to store
#
# Nothing there needs memory but the input and the result. Look closely, though: `exp` appears
# twice, once inside the sum and once for the result. Inlining trades bytes for arithmetic. Within
# one row that is a good trade, since the row is still in the cache.
#
# It is not always good. In `x + bias.exp()`, an inlined `exp` would be computed for every row of
# `x`, where once would do. A value with one number for each row, such as our maximum, does no such
# harm: we will compute it outside the innermost loop. So what matters is the number of **rows**,
# the product of all sizes but the last.
#
# `fusion_cost(gm, stored)` puts a number on the trade. It adds up two things.
#
# - **Bytes moved.** Each kernel writes its result, and reads each of its inputs once.
# - **Work repeated.** An inlined node is computed in every kernel that needs it. Where a user has
#   $k$ times as many rows, it is computed $k$ times as often as that user, and never less often. Each time after the
#   first costs a byte for every instruction: twenty for each element of an `exp`, a `tanh` or the
#   like, and one for each element that any other operation makes or reduces.
#
# Such a **cost model** is no measurement. This one charges nothing for a repeat within a row, and
# as much for an instruction as for a byte. But it is the same on every machine, and needs no
# compiler. Here are some choices for a program with a cheap step and an expensive one.

# %%
small = decomposed(lambda x, bias: x * bias.abs() + bias.exp(), x, x[0].clone())
cheap, _, expensive, result = calls(small)
choices = [[result], [cheap, result], [expensive, result], [cheap, expensive, result], calls(small)]
costs = [fusion_cost(small, stored) for stored in choices]
names = [", ".join(map(op_name, stored)) for stored in choices]
show_table(["stored", "cost"], zip(names, costs, strict=True))
assert min(costs) == costs[2]

# %% [markdown]
# Neither extreme wins. The exponential is worth storing, and the `abs` is cheaper to repeat.

# %% [markdown] minutes=20
# ### Choose what to store
#
# Return the set of the nodes to store, and leave the graph as it is. Only a node for which
# `can_generate` holds can have a kernel. Whatever cannot be generated, the graph's output included,
# can read only from memory. A set that respects both facts is **valid**.
#
# Your set must be valid, and its `fusion_cost` must be no more than the reference's. The reference
# repeats no work, by the count above, and stores only what that takes. It can be beaten, since to
# repeat a cheap step may cost less than to store it. The
# check shows both costs, and a naive one: that of storing everything or as little as is valid,
# whichever is worse. A real graph has hundreds of nodes, too many to try every set.
#
# Hint: where do I begin?
# With the smallest valid set. For each case that then costs too much, find the node that is
# computed more than once, and ask why it is.
#
# Hint: a softmax becomes three kernels
# Two users need not mean two kernels. What must you know about a node's users before you can decide
# on the node?
#
# Hint: I need the steps
# Go backwards through `calls(gm)`, with a dictionary from each node to the stored node in whose
# kernel it is computed. Store a node if a user cannot be generated, if its users are in more than
# one kernel, or if a user has more rows.

# %%
from solutions.loop_codegen import choose_stored

# %% [markdown]
# ## Writing C
#
# Each value becomes one line, `float name = ...;`. The only question is *where*. Written in the
# innermost loop, softmax's two reductions would run again for every element. But each value knows
# the `variables` that it depends on, and the maximum depends only on the row. Moving a line out of
# the loops that do not change it is called **hoisting**, or *loop-invariant code motion*.
#
# A `Loop` collects lines. It also gives new names, and `loop.names` is a dictionary in which you
# can remember the values that it has computed. Here is a row's sum, written by hand.

# %%
row, inner = Loop("i0", 4), Loop("r0", 6)
total, item = row.new_name(), inner.new_name()
a_sum = Reduce("add", "r0", 6, Load("in0", x, ("i0", "r0")))
inner.lines += [f"float {item} = in0[6 * i0 + r0];", f"{total} = {FORMULAS['add'].format(total, item)};"]
row.lines += [f"float {total} = {c_float(STARTS['add'])};", *inner.as_c(total=(a_sum, total))]
print("It depends on", set(a_sum.variables))
show_listing("\n".join(row.as_c()), "c")

# %% [markdown]
# `as_c` gives a loop's lines, and for a reduction takes the `Reduce` and its total's name. It added
# the `#pragma`, which lets the C compiler work on **vectors** of up to 16 floats, with a
# total in each lane. The compiler may not do that unasked, since a sum in another order rounds
# differently.

# %% [markdown] minutes=25
# ### Emit a value
#
# `loops` are the loops around us, from the outside in. The first is a bare `Loop()`, with no
# variable, and is the function's own body. Add lines to them, and return the name of a C variable that holds the value
# in every turn of the innermost. The list itself is the caller's, and must not change.
#
# Inlining must not multiply the work. So no value is computed inside a loop that it does not need,
# or twice in one loop. It needs a loop if it depends on that loop's `variable`, or on that of a
# loop further in.
#
# `FORMULAS` has the C for each operation, and `STARTS` the total of a reduction before its first
# item. `c_float` spells any number, even those that C has no literal for.
#
# Hint: too many exponentials are computed
# In the sum that we wrote by hand, why does the total belong to `row`, and the item to `inner`?
# Look at their `variables`. And what should a second request for the same value add?
#
# Hint: a variable is undeclared in a reduction
# C reads from the top. A reduction's body may hoist lines out of the reduction's loop. Where do
# those have to stand?
#
# Hint: I need the steps
# Cut a copy of `loops` short, so that it ends with the value's own loop, and look in that loop's
# `names`. Then `match value:`, with a case for each kind. A load uses your `offset_of`, and an
# operation emits its operands first. A reduction emits its body inside your loops *and* a new one,
# and only then adds the new loop's text to its home.

# %%
from solutions.loop_codegen import emit_value

# %% [markdown] minutes=10
# ### Emit a kernel
#
# Return the kernel as a C function. `c_function(kernel, lines)` puts the signature around the lines
# of a function's body.
#
# The function must set each element of `out` to `kernel.body`, and write nowhere else. `out` is
# laid out like `kernel.result`, and the body describes its element at `kernel.index`.
# `kernel.loops` has each variable and its size, from the outside in, and may be empty. As before,
# no value is computed more often than it must be.
#
# Starting threads takes time. Only the outermost loop may have them, and it has them exactly if
# `kernel.is_worth_threads`. `as_c(threads=True)` shares a loop among threads.
#
# Hint: my loops are empty
# `as_c` copies the lines that a loop has at that moment. When can you be sure that no more will
# come?
#
# Hint: I need the steps
# Make a bare `Loop()` for the function's body, and a `Loop(variable, size)` for each of the
# kernel's. Emit the body in them, and add the store to the last. Then add each loop's text to the
# one around it, from the inside out.

# %%
from solutions.loop_codegen import emit_kernel

# %%
with needs("lower_node", "emit_kernel"):
    (kernel,) = make_kernels(gm, {calls(gm)[-1]}, lower_node).values()
    show_listing(emit_kernel(kernel), "c")

# %% [markdown]
# That is close to the softmax that you would write by hand, and nothing in your code knows what a
# softmax is.
#
# ## Compile once
#
# The C compiler turns such text into a **shared library**, which Python can load. That takes about
# a tenth of a second, so the libraries are kept on disk.

# %% [markdown] minutes=10
# ### Compile and cache
#
# Return the `Path` of the library that `command` makes of `source`, directly in `folder`. The
# command reads C from its standard input, and writes to the file that you name by adding
# `"-o", path` at its end.
#
# The folder is a cache that outlives the process. A later call with the same source and command
# must not compile again, and no call may get a library that was made from anything else.
#
# If the compiler fails, raise a `RuntimeError` with what it wrote to its standard error. Whatever
# it has written by then must not pass for a library in a later call, since Python would load it and
# run it.
#
# Hint: how does a later call find the library?
# It has only its arguments, and the names in the folder. Python's own `hash` changes with each
# process.
#
# Hint: a failure is found in the cache
# You could clean up after a failure, but not after a process that is killed. Can a file get its
# name only once it is whole?
#
# Hint: I need the steps
# Name the library after a `hashlib.sha256` of the source and the command. If it is not there,
# compile under another name with
# `subprocess.run(arguments, input=source, capture_output=True, text=True)`. Look at the
# `returncode`, and move the file into place with `Path.replace`.

# %%
from solutions.loop_codegen import compile_c

# %% [markdown] minutes=15
# ### Generate the kernels
#
# Now the whole pass. Afterwards the graph behaves as before, and has no dead code and no call that
# could be generated. One kernel runs for each node that you choose to store, and you return their
# number. There may be fewer kernels than with the reference's choice, but not more, and they may
# not move more bytes.
#
# Starting the C compiler costs far more than a kernel does. So a whole graph runs the compiler
# once, or not at all if it has no kernel. Kernels that do the same work have the same `name`, as
# those of a model's layers do.
#
# | Tool | Gives |
# |---|---|
# | `compiler_command()`, `kernel_folder()` | this machine's command, and the folder for its libraries |
# | `HEADER` | C that the kernels' functions need above them |
# | `launcher(library, kernel)` | a Python function that runs the kernel on a tensor for each node of `kernel.inputs` |
# | `make_kernels(gm, stored, lower_node)` | a dictionary from nodes to their kernels, in the graph's order |
# | `replace_with(node, function, *args)` | a new call in the node's place |
# | `tidy(gm)` | nothing. It removes dead code, and recompiles |
#
# Hint: the C compiler finds a redefinition
# How many functions do two kernels with one name need?
#
# Hint: a kernel reads a node that has been erased
# Replacing a node updates the users that are already in the graph, and `kernel.inputs` is not among
# those.
#
# Hint: I need the steps
# Make the kernels. Compile `HEADER` and one function for each name, as one source. Replace each
# stored node with its launcher, beginning with the last, and tidy.

# %%
from solutions.loop_codegen import generate_kernels

# %% [markdown]
# ## What it bought
#
# First the bytes, for five programs that every transformer has. `add_rms_norm` adds a residual, and
# returns that sum as well as its norm. Each of our kernels has one result, so that takes two.

# %%
with needs("generate_kernels"):
    show_traffic(generate_kernels, 2048, 2048)

# %% [markdown]
# Now the time. A **roofline** plots speed against **intensity**, the operations done for each byte
# moved. On the left, memory is the limit, and the roof slopes. On the right, arithmetic is, and the
# roof is flat. We measure the two with a plain copy and a large matrix product.

# %%
with needs("generate_kernels"):
    show_roofline(generate_kernels, 2048, 2048)

# %% [markdown]
# Fusion moves each program to the right, and so lets it rise. An `exp` counts as one operation
# here, though it takes about twenty instructions, which keeps some points under the roof. A point
# can also lie a little above it, if part of its data stays in the cache.
#
# The orange points run the *decomposed* graph. Eager mode has hand-fused kernels for softmax and
# LayerNorm, and yours will not beat those by much, if at all. Your gain is in the combinations for
# which nobody has written one.
#
# The tuning was given to you, and is worth reading in `course_utils/loops`.
#
# | Where | What | Why |
# |---|---|---|
# | `Loop.as_c` | `omp simd`, and `omp parallel for` | Vectors, and PyTorch's own threads |
# | `Kernel.loops` | Loops in the result's memory order | Neighbouring turns touch neighbouring bytes |
# | `HEADER` | `exp`, `tanh` and `erf` as short series with no branch | They are inlined, and stay in the vectors |
# | `compiler_command` | `-march=native`, and no `-ffast-math` | That flag would drop NaN, infinity and the sign of zero |
# | `launcher` | A check of each tensor's shape and strides | C would read past the end without a word |
#
# Does your generator keep those odd values? The fuzzer writes programs full of them, with
# broadcasts and strided views. Save your notebook first: wrong C can end the whole process.

# %%
with needs("generate_kernels"):
    print(find_miscompile(generate_kernels, seconds=8))

# %% [markdown] minutes=5
# ### When does fusion pay?
#
# Use the roofline to say why fusing pointwise operations saves time, and why we left matrix
# products to the library. Predict whether a whole transformer will gain more or less than the five
# programs, and say why. Then give a case in which inlining makes a program slower. Five sentences
# are enough.

# %%
from solutions.loop_codegen import when_fusion_pays

# %% [markdown]
# ## Your own torch.compile
#
# The course has a lab for every stage: the tracer (lab 20), passes (02, 03, 07 and 10), the
# partitioner that cuts a training step in two (08), and now the code generator. The command
# `compile-course assemble FOLDER` collects them from the notebooks in a folder, into one module.
# That is `my_compiler.py`, and is yours to keep and to publish. It checks each stage first. Where
# one is unfinished, it uses PyTorch's or goes without, and says so.
#
# **Save this notebook**, and run the next cell, which does the same for the current folder. With
# many labs finished, it takes about a minute.

# %%
my_compiler = None
with needs("generate_kernels"):
    generate_kernels(decomposed(add_rms_norm, x, x, x[0]))  # there is no point until this works
    my_compiler = assemble_and_import(Path.cwd())  # from now on: import my_compiler

# %% [markdown]
# Try it on a small GPT-2. First the results and the gradients, and then the time.

# %%
model, tokens = TinyTransformer(), torch.randint(256, (4, 256))


def training_step(function):
    return torch.autograd.grad(function(tokens).square().mean(), list(model.parameters()))


with needs("generate_kernels"):
    if my_compiler:
        fast, rows = my_compiler.compile(model), []
        for name, run in {"inference": torch.no_grad(lambda f: f(tokens)), "training": training_step}.items():
            torch.testing.assert_close(run(fast), run(model), rtol=1e-4, atol=1e-5)
            eager, yours = best_times(partial(run, model), partial(run, fast), rounds=20)
            rows.append((name, f"{1000 * eager:.1f}", f"{1000 * yours:.1f}", f"{eager / yours:.2f}"))
        show_table(["work", "eager, ms", "yours, ms", "speed-up"], rows)

# %% [markdown]
# Expect a modest gain, since the products take most of the time, and you left those alone. Lab 22
# generates them too. On a few tokens expect less: there the cost is that of your guards, which are
# Python.
#
# Unlike `torch.compile`, your `compile` returns a plain function, so keep `model` for its
# parameters. Where your tracer breaks, a warning says why. If that is at a function which it cannot
# follow, Dynamo captures that function for your backend.
#
# If the table of stages says "yours" for the tracer and the code generator, neither Dynamo nor
# Inductor took part in that. Your code read the bytecode, and your code wrote the C. What is left
# of PyTorch is its operators, its fake tensors, and aot_autograd for the gradients.
#
# ## In PyTorch itself
#
# | Yours | In `torch._inductor` |
# |---|---|
# | `lower_node` | `lowering.py`, which makes an `ir.Pointwise` or an `ir.Reduction`. Their bodies are functions of an index too |
# | `choose_stored` | The `realize` of `ir.StorageBox`, and then `scheduler.py`, which also merges stored nodes |
# | `emit_value`, `emit_kernel` | `codegen/cpp.py`, and `codegen/triton.py` for GPUs |
# | `compile_c` | `codecache.py` |
#
# Inductor's indices are SymPy expressions with division and remainder. So it can inline through a
# view, where we store, and it can leave sizes symbolic. Its kernels may have several results. It
# tiles loops for transposes, reduces over any dimensions, reuses buffers, and knows every dtype.
# Yours leaves bfloat16, integers and rows of over 16,384 elements to the library, so such a model
# is right and no faster.
#
# Lab 22 goes on from here, and generates the matrix products that this lab left alone. Once you
# have finished it, `assemble` gives your compiler the full generator in `course_utils/codegen`, in
# the place of `generate_kernels`. That one inlines through views, and takes half precision,
# integers and symbolic sizes. It still builds its libraries with your `compile_c`.
