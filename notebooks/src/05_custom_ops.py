# %% [markdown] track="Kernels" hours=2 after="04" builds="A fused bias and GELU with its kernel, fake kernel and gradient, and a program that exposes a lying fake kernel"
# # Lab 05: An operator of your own
#
# This lab uses fake tensors from lab 01 and saved tensors from lab 04, and none of your answers.
# Allow about 2 hours.

# %%
import math
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from course_utils import check, needs, solution
from course_utils.checks.custom_ops import compiled_differently, lying_fake, scale_columns
from course_utils.graphs import compare, count_ops, partitions, storage_id
from course_utils.views import chart, show_code, show_source, show_table

NAMESPACE = "course"
_ = torch.manual_seed(0)

# %% [markdown]
# Many networks add a bias and then apply GELU. With $\Phi$ for the cumulative distribution function
# of the standard normal,
#
# $$\mathrm{gelu}(z) = z \, \Phi(z), \qquad \Phi(z) = \tfrac12 \left(1 + \mathrm{erf}(z / \sqrt 2)\right),
#   \qquad z = x + b.$$
#
# Write that out in PyTorch, and watch what autograd puts aside. A **saved-tensor hook** is called
# with each tensor as it is saved, and a second one with whatever the first returned, when it is
# needed.


# %%
def composite(x, bias):
    z = x + bias
    return 0.5 * z * (1 + torch.erf(z / math.sqrt(2)))


def announce(tensor):
    print("saving a tensor of shape", tuple(tensor.shape))
    return tensor.detach()  # a result that held on to itself would never be freed


x, bias = torch.randn(64, 256, requires_grad=True), torch.randn(256, requires_grad=True)
with torch.autograd.graph.saved_tensors_hooks(announce, lambda tensor: tensor):
    composite(x, bias)

# %% [markdown]
# One activation function, and three tensors the size of its input. Autograd differentiates each
# small step separately, and cannot know that the derivative of the whole needs only $z$.
#
# You know that, and in this lab you will tell it. You will build `fused_bias_gelu` as a **custom
# op**: an operator that autograd and the compiler treat as one indivisible step, just as they treat
# `aten.mm`. That is also how a hand-written CUDA or Triton kernel gets into a compiled model. First
# we need a way to keep score.

# %% [markdown] minutes=15
# ### Weigh what is saved
#
# Call `fn(*inputs)` once, and return the number of bytes that autograd saved during the call. Count
# storages, as in lab 04: each one once, at its whole size, inputs included. A storage counts even
# if it is freed again before the call ends. `storage_id(tensor)` identifies a storage for as long
# as it lives.
#
# Hint: the number is too large
# Two views of one storage may be saved separately. Keep a dictionary by `storage_id`, and take
# sizes from `tensor.untyped_storage().nbytes()`.
#
# Hint: the number is too small, and changes from run to run
# An id is an address, and a freed address is soon used again. What could your dictionary hold that
# would stop the storage from being freed?

# %%
from solutions.custom_ops import saved_bytes

# %% [markdown]
# ## The three parts of an operator
#
# Suppose that a kernel is written in something that PyTorch cannot trace. NumPy will stand in for
# it. `torch.library.custom_op` registers the function under a name, and works out a schema from its
# type annotations. `mutates_args=()` promises that it writes to no argument.


# %%
@torch.library.custom_op(f"{NAMESPACE}::cube", mutates_args=())
def cube(x: Tensor) -> Tensor:
    return torch.from_numpy(x.numpy(force=True) ** 3).contiguous()


print(cube(torch.arange(3.0)), torch.ops.course.cube.default._schema)

small = torch.randn(3, requires_grad=True)
attempts = {
    "compile": lambda: torch.compile(lambda x: cube(x), backend="eager", fullgraph=True)(small),
    "backward": lambda: cube(small).sum().backward(),
}
for name, attempt in attempts.items():
    try:
        attempt()
    except RuntimeError as error:
        print(f"{name}:", re.search(r"no (fake impl|autograd formula)[\w ]*", str(error))[0])
    else:
        raise AssertionError(f"{name} worked")

# %% [markdown]
# It runs, but it cannot be compiled or differentiated. Hiding the inside of a function means taking
# over what others used to learn by looking there.
#
# The compiler needs a **fake kernel**, or *meta function*, which gives the result's shape, dtype,
# device and **layout** (the order of its elements in memory, as its strides describe it) from those
# of the inputs. Autograd needs a formula in two halves: `setup_context` runs after the kernel and
# saves things on `ctx`, and `backward` turns the gradient of the result into one gradient for each
# input.


# %%
@cube.register_fake
def cube_fake(x):
    return x.new_empty(x.shape)


class CubeGradient:
    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * 3 * x**2


cube.register_autograd(CubeGradient.backward, setup_context=CubeGradient.setup_context)
small.grad = None
for attempt in attempts.values():
    attempt()
assert torch.allclose(small.grad, 3 * small**2)

# %% [markdown]
# Registering does not check that the three parts agree. Inductor checks a little, and late: the
# code that it generates compares the real result's sizes and strides with the fake one's, at run
# time. The rest is your job, and you will write and test the parts one at a time. Running a
# `custom_op` cell again makes a new op, so the other two parts have to be registered again after
# it.
#
# ## The kernel
#
# Numerics first. **Half precision** means float16 or bfloat16, which keep about three and two
# decimal digits. If each step of a formula is rounded to that, the errors add up, and in GELU's
# negative tail $1 + \mathrm{erf}$ loses nearly everything. Real kernels load half precision,
# compute in float32, and round once.

# %%
z = torch.tensor([-3.0, -2.0, 1.0])
half, zero = z.bfloat16(), torch.zeros(3, dtype=torch.bfloat16)
rows = {
    "exact": F.gelu(z),
    "each step in bfloat16": composite(half, zero),
    "rounded once": composite(half.float(), zero).bfloat16(),
}
show_table(
    ["z", *z.tolist()], [(name, *(f"{v:.5f}" for v in row.tolist())) for name, row in rows.items()]
)

# %% [markdown] minutes=15
# ### Write the kernel
#
# Return the exact GELU of `x + bias`, as a new, contiguous tensor. `x` has any shape that ends in
# $C$, and may be empty or not contiguous. `bias` has the shape $(C,)$. For any other shapes raise
# `ValueError`, even where `+` would broadcast, or neither tensor has a dimension.
#
# Both are floating point. The result has the dtype that `x + bias` would have, which is
# `torch.promote_types` of the two. Compute in float32 or that dtype, whichever is wider, and round
# once. You may call `F.gelu`.
#
# Hint: half precision is still a little off
# The addition is a step too. Widen both operands before it.
#
# Hint: float64 is off
# `.float()` narrows it. Promote the result's dtype with `torch.float32` to get the one to work in.

# %%
from solutions.custom_ops import fused_bias_gelu

# %% [markdown]
# ## The fake kernel
#
# While it traces, the compiler calls the fake kernel in place of yours. There is one exception. A
# fake tensor made from a constant of one element remembers its value. If all of an op's tensors are
# like that, the real kernel runs. This op notes which of its kernels is called.


# %%
@torch.library.custom_op(f"{NAMESPACE}::noted_copy", mutates_args=())
def noted_copy(x: Tensor) -> Tensor:
    kernels_run.append("real")
    return x.clone()


@noted_copy.register_fake
def noted_copy_fake(x):
    kernels_run.append("fake")
    return torch.empty_like(x)


kernels_run = []
with FakeTensorMode():
    for constant in ([1.0, 2.0], [1.0]):
        noted_copy(torch.tensor(constant))
        print(f"for {constant}, the {kernels_run[-1]} kernel ran")
assert kernels_run == ["fake", "real"]

# %% [markdown]
# Otherwise the compiler believes the fake kernel, and builds everything after the op on what that
# says: which conversions can be dropped, how large buffers are, how to index them. The usual
# one-line fake kernel is `torch.empty_like(x)`. Look at what that claims.

# %%
with FakeTensorMode():
    transposed = torch.empty(4, 6, dtype=torch.bfloat16).T
    for claim in (torch.empty_like(transposed), transposed.new_empty(transposed.shape)):
        print(claim.dtype, "contiguous:", claim.is_contiguous())

# %% [markdown]
# It copies the dtype of `x`, and its layout too. Neither need be true of your result.

# %% [markdown] minutes=10
# ### Describe the result
#
# `bias_gelu_fake` is called with fake tensors. Return a tensor on the device of `x`, with the
# shape, dtype and layout that your kernel's contract promises. Raise `ValueError` for the shapes
# that it refuses, so that a bad call is caught when it is compiled. Sizes may be symbols: compare
# them and pass them on, but do not turn them into Python integers.
#
# Hint: which tensor do I make?
# `new_empty` takes a `dtype`, and keeps the device.
#
# Hint: the case with symbolic sizes fails
# `len(x)` and `int(...)` fix a symbol at its present value. `x.shape` does not.

# %%
from solutions.custom_ops import bias_gelu_fake

# %% [markdown]
# ## The gradient
#
# The derivative of $\Phi$ is the normal density $\varphi(z) = e^{-z^2/2} / \sqrt{2\pi}$. By the
# product rule,
#
# $$\mathrm{gelu}'(z) = \Phi(z) + z \, \varphi(z).$$
#
# If $g$ is the gradient of the result, that of $z$ is $g \cdot \mathrm{gelu}'(z)$, element by
# element. Since $z = x + b$, this is the gradient of $x$ as it stands. But each $b_c$ was added to
# every row, so its gradient collects a term from every row. In general, the gradient of a broadcast
# is a sum.

# %% [markdown] minutes=20
# ### Differentiate it
#
# Write the two halves of the formula. Save the two inputs with `ctx.save_for_backward`, and keep no
# other tensor: `backward` recomputes what it needs. It returns the gradients of `x` and `bias`,
# each in the shape of its input.
#
# The kernel's rules apply: any number of leading dimensions or none, empty tensors, and at least
# float32 until the end. Use ordinary tensor operations and do not branch on values, because
# aot_autograd will trace this function into the backward graph.
#
# Hint: the bias gradient has the wrong shape or value
# `sum(0)` is right only for a matrix. `Tensor.sum_to_size` is the reverse of broadcasting.
#
# Hint: half precision fails for x, or for the bias
# Widen the saved inputs before you add them, and sum before you narrow.

# %%
from solutions.custom_ops import BiasGeluGradient

# %% [markdown]
# ## Putting it together
#
# Register your parts, and let PyTorch test them against each other. `opcheck` runs the op for real,
# on fake tensors and through aot_autograd, and compares. `gradcheck` compares your formula with
# finite differences, which needs float64.

# %%
PARTS = "fused_bias_gelu", "bias_gelu_fake", "BiasGeluGradient"


def register_parts():
    """Each cell below calls this, in case you have defined one of the parts anew."""
    fused_bias_gelu.register_fake(bias_gelu_fake)
    fused_bias_gelu.register_autograd(
        BiasGeluGradient.backward, setup_context=BiasGeluGradient.setup_context
    )


with needs(*PARTS):
    register_parts()
    sample = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 5), 5)]
    print("gradcheck:", torch.autograd.gradcheck(fused_bias_gelu, sample))
    show_table(["opcheck", ""], torch.library.opcheck(fused_bias_gelu, sample).items())

# %% [markdown]
# Now use it in a small network.


# %%
class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 4)

    def forward(self, x, activation):
        return self.down(activation(F.linear(x, self.up.weight), self.up.bias))


mlp, batch = MLP(), torch.randn(8, 16)
with needs(*PARTS):
    register_parts()

    def fused(mlp, batch):
        return mlp(batch, fused_bias_gelu)

    fused(mlp, batch).sum().backward()  # in eager mode first, where errors are easier to read
    [part] = partitions(fused, mlp, batch)
    show_code(part.forward)
    print("backward:", *(name.split(".")[1] for name in count_ops(part.backward)))

    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)
    assert compare(lambda mlp, batch: mlp(batch, composite), compiled, [mlp, batch]) is None
    assert count_ops(part.forward)["course.fused_bias_gelu.default"] == 1

# %% [markdown]
# One graph, with your op as a single node among ATen's, and outputs and gradients equal to the
# composite's. Your `backward` was traced through, so its operations are in the backward graph one
# by one.
#
# One gap remains, and it is silent. Your formula serves reverse mode only. Forward-mode
# differentiation, `torch.func.jvp`, does not use it, and on torch 2.13 gives zero with no error. Do
# not use an op of this kind there.

# %%
try:
    _, slope = torch.func.jvp(cube, (torch.ones(2),), (torch.ones(2),))
    print("jvp gives", slope, "and the derivative is 3")
    assert not slope.any()
except (RuntimeError, NotImplementedError) as error:
    print("This torch refuses:", error)

# %% [markdown]
# ## Was it worth it?
#
# Here is your op against the composite, and against a third candidate that took no effort at all.

# %%
with needs("saved_bytes", *PARTS):
    register_parts()
    candidates = {
        "erf composite": composite,
        "your custom op": fused_bias_gelu,
        "F.gelu(x + b)": lambda x, bias: F.gelu(x + bias),
    }
    widths = [64, 256, 512, 768, 1024]
    inputs = [[torch.randn(s, requires_grad=True) for s in ((64, w), w)] for w in widths]
    weighed = {name: [saved_bytes(f, *pair) for pair in inputs] for name, f in candidates.items()}
    with chart("Bytes saved for backward, 64 rows", x="width (columns)", y="kB") as axes:
        for (name, sizes), style in zip(weighed.items(), ("o-", "s-", "kx:"), strict=True):
            axes.plot(widths, [size / 1000 for size in sizes], style, label=name)
    show_table(
        ["at width 256", "bytes"], [(name, f"{sizes[1]:,}") for name, sizes in weighed.items()]
    )
    assert [sizes[1] for sizes in weighed.values()] == [196_608, 66_560, 65_536]

# %% [markdown]
# Your op saves a third of what the composite does, and loses narrowly to `F.gelu`. That is already
# one operator with a hand-written derivative, and the difference is exactly the size of the bias.
#
# Do not expect yours to be faster either: its kernel is the same PyTorch operations, now hidden
# where no compiler can fuse them. A custom op is a boundary. It pays when there is something behind
# it that the compiler could not have written, as there will be in lab 06.
#
# ## Ops that write
#
# An op that changes an argument must name it in `mutates_args`. The schema then marks it with `!`.
# Functionalisation wraps the call in an `auto_functionalized` node, which works on a copy and
# returns it, so the graph stays free of writes. This op needs no fake kernel, as it has no result
# to describe.


# %%
@torch.library.custom_op(f"{NAMESPACE}::accumulate", mutates_args=["total"])
def accumulate(total: Tensor, x: Tensor) -> None:
    total.numpy()[...] += x.numpy(force=True)


def count_twice(x, weight):
    total = torch.zeros(3)
    accumulate(total, x)
    accumulate(total, x)
    return total * weight


[part] = partitions(count_twice, torch.ones(3), small)
print(torch.ops.course.accumulate.default._schema)
show_code(part.forward)
compiled = torch.compile(count_twice, backend="aot_eager")
assert compare(count_twice, compiled, [torch.ones(3), small]) is None

# %% [markdown]
# Had it declared `mutates_args=()`, it would have been an op with no results and no effects, and
# dead-code elimination would have been right to remove it.
#
# ## A fake kernel that lies
#
# This op multiplies each column of `x` by a factor. Its fake kernel is not always right.

# %%
show_source(scale_columns)
show_source(lying_fake)


def innocent(scale, x):
    return scale(x, x[0]) + 1


assert compiled_differently(innocent, lying_fake, torch.randn(4, 4)) is None

# %% [markdown] minutes=15
# ### Expose it
#
# Write a program like `innocent` whose result, when it is compiled, differs from eager mode's in
# its values, shape or dtype. `scale` is the op, and `x` is a small square matrix of float32. The
# program is compiled as one graph with the `aot_eager` backend, which runs the real kernel and
# ATen's operators one by one.
#
# It must not raise an error, and with a truthful fake kernel it must agree with eager.
#
# Hint: when does the fake kernel lie?
# Compare its result with the real one for arguments of different dtypes, or of unexpected shapes.
#
# Hint: it lies, and the result is still right
# The real kernel's result flows on unchanged, so a decision made *while tracing* has to depend on
# the lie. Which operations do nothing, and so leave no node, when a tensor already has the dtype
# that they ask for?

# %%
from solutions.custom_ops import expose_fake

# %%
with needs("expose_fake"):
    expose_fake(scale_columns, torch.randn(4, 4))
    print(
        "Compiled, your program", compiled_differently(expose_fake, lying_fake, torch.randn(4, 4))
    )

# %% [markdown]
# With Inductor the same lie needs no help. On torch 2.13 its check of sizes and strides passes, its
# code reads the result's memory as the dtype that it was told, and the numbers are simply wrong.
# Torch 2.14 checks the dtype too, and raises an error. `opcheck` finds such a lie earlier, but only
# if you give it the inputs that bring it out.

# %% [markdown] minutes=5
# ### Why does the built-in win?
#
# Account for the bytes that `F.gelu(x + b)` and your op each save. Then describe a network in which
# your op would add *less* to the memory in use than `F.gelu(x + b)` does, and say what it pays for
# that. Four or five sentences are enough.

# %%
from solutions.custom_ops import why_the_builtin_wins

# %% [markdown]
# ## In PyTorch itself
#
# `custom_op` is in `torch._library.custom_ops`. ATen's operators have the same three parts: kernels
# for each device, fake kernels in `torch._meta_registrations`, and formulas in a table called
# `derivatives.yaml`. The wrapper for ops that write is in
# `torch._higher_order_ops.auto_functionalize`.
#
# We left out kernels for particular devices (`register_kernel`), rules for `vmap` and autocast, and
# results whose shape depends on the data.
