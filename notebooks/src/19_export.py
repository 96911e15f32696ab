# %% [markdown] track="Using the compiler" hours=2.5 after="04" builds="A runtime for an exported graph, an export for every size, a lowering for a device, a pass that survives saving, and a cache key"
# # Lab 19: A model without its Python
#
# This lab uses the ideas of labs 01, 02 and 04, and none of your answers. Lab 18 helps, and is not
# needed. Allow about 2.5 hours.

# %%
import math
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch.export import Dim, ExportedProgram, export
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule

from course_utils import check, needs, solution
from course_utils.graphs import aten, count_ops
from course_utils.labs.export import (
    CachingBackend, PairedTokens, Scorer, after_a_restart, code_as_key, quiet_export,
)
from course_utils.requirements import Requirement
from course_utils.torch_private.inductor import empty_cache, without_vectors
from course_utils.views import chart, show_code, show_graph, show_histogram, show_source, show_table

warnings.filterwarnings("ignore", ".*LeafSpec")  # one part of torch warns about another
_ = torch.manual_seed(0)

# %% [markdown]
# `torch.compile` makes a model faster in the process that holds its source. But the model is to run
# on a server that has none of your code, or on a phone that has no Python. `torch.export` traces it
# once, into an **exported program** that stands alone. Here is a running mean, and its export. Call
# both three times.


# %%
class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.total, self.count = nn.Buffer(torch.zeros(())), 0

    def forward(self, x):
        self.count += 1
        self.total.add_(x)
        return self.total / self.count


five = torch.tensor(5.0)
candidates = {"eager": RunningMean(), "exported": export(RunningMean(), (five,)).module()}
means = {name: [model(five).item() for _ in range(3)] for name, model in candidates.items()}
show_table(["", "the mean of 5, of 5 and 5, and of three 5s"], means.items())
assert means == {"eager": [5, 5, 5], "exported": [5, 10, 15]}

# %% [markdown]
# The export is wrong, and nothing warned us. `count` is a Python integer, so tracing read it once
# and wrote a 1 into the graph. Dynamo would have guarded on it and compiled again. An exported
# program has no Python to go back to.
#
# That one fact explains the whole design. In this lab you will run an exported graph by hand,
# declare the sizes that it must accept, fit it to a device, and ship it to a process that has never
# seen its source. Then you will look at the other way to avoid compiling twice, a cache, and make
# one lie.
#
# ## What is in the box

# %%
show_source(Scorer)
x = torch.randn(3, 4)
scorer = export(Scorer().eval(), (x,)).run_decompositions({})
show_code(scorer.graph_module)

# %% [markdown]
# It is one graph of ATen's operators. `run_decompositions({})` has made it **functional**, as
# aot_autograd did in lab 04: `add_` has become `add`, and the buffer's new value is an extra
# result. The graph owns nothing. Every tensor of the model is an input.
#
# So something must say which input is which. That is the **signature**. It has a **spec** for each
# input and for each output, in order.

# %%
signature = scorer.graph_signature
specs = [*signature.input_specs, *signature.output_specs]
show_table(["spec.kind", "spec.arg.name", "spec.target"], [(s.kind, s.arg.name, s.target) for s in specs])
print("state_dict:", *scorer.state_dict, "   constants:", *scorer.constants)

# %% [markdown]
# `arg.name` is the node's name in the graph. `target` is the tensor's name in the model, under
# which the program keeps it. If the model writes to one of its own arguments, there is also an
# output of the kind `USER_INPUT_MUTATION`, whose `target` is the name of that argument's
# placeholder.
#
# `program.module()` wraps all this up as a module again. A runtime in C++ has to do the same job,
# and so can you.

# %% [markdown] minutes=20
# ### Be the runtime
#
# `program` is functional, and `args` are the model's own arguments, all tensors. Call
# `program.graph_module` with the right inputs. Carry out its writes, to the program's buffers and
# to the caller's tensors. Return the model's own results, as a flat list.
#
# Grad mode is off. Calling `ExportedProgram.module` earns nothing. Nor does `unflatten`, or the
# private code behind either.
#
# Hint: `KeyError` for a buffer
# Look at the last line that was printed above. Which of the two dictionaries has `scale`?
#
# Hint: the second call is wrong, or there are too many results
# Pair each output with its spec. Only a `USER_OUTPUT` is a result. `copy_` the others to where
# their `target` says.

# %%
from solutions.export import run_exported

# %%
with needs("run_exported"), torch.no_grad():
    for _ in range(3):
        run_exported(scorer, x)
    print("seen:", scorer.state_dict["seen"])

# %% [markdown]
# ## What export refuses
#
# Where Dynamo would break the graph or compile again, export can only stop. Here are three models
# that it turns down.


# %%
class Branches(nn.Module):
    def forward(self, x):
        return x.sin() if x.sum() > 0 else x.cos()


class UsesNumpy(nn.Module):
    def forward(self, x):
        return torch.from_numpy(x.numpy() ** 2)


class Loops(nn.Module):
    def forward(self, x):
        return sum(x[row] for row in range(x.shape[0]))


def refusal(model, *args, **options):
    try:
        with quiet_export():
            export(model, args, **options)
    except Exception as error:
        return str(error)
    raise AssertionError("It was exported.")


any_rows = {"dynamic_shapes": ({0: Dim("rows")},)}
for model, options in ((Branches(), {}), (UsesNumpy(), {}), (Loops(), any_rows)):
    gist = re.search(r"(Could not guard|\.numpy|You marked).*?(?= \(un|\. |\.?$)", refusal(model, x, **options), re.M)
    print(f"{type(model).__name__:10}", gist[0])

# %% [markdown]
# | It cannot | Since | The cure |
# |---|---|---|
# | Branch on a value | Only one path would be in the graph | `torch.where`, or `torch.cond` from lab 18 |
# | Leave PyTorch | Tracing uses fake tensors, which have no data | A custom op, from lab 05, which the server must then have too |
# | Fix a size that you declared free | The graph would be wrong for the other sizes | Operations on whole tensors |
#
# The third is the useful one. By default every size is fixed at the example's, and the program
# refuses any other. A **`Dim`** declares a size to be free, or *dynamic*, within bounds. Export
# then *proves* that the one graph is right for the whole range, or says why not. Sizes that must be
# equal share a `Dim`, and `2 * dim + 1` declares one size in terms of another. `dynamic_shapes` has
# a dictionary for each input, from a dimension's number to its `Dim`.
#
# Try it on this model, with a length that may be anything.

# %%
show_source(PairedTokens)
paired, tokens, mask = PairedTokens(32), torch.randn(3, 8, 4), torch.ones(3, 8)
anything = {1: Dim("length")}
message = refusal(paired, tokens, mask, dynamic_shapes=(anything, anything))
assumed = re.findall(r"generated guard (.*)", message.replace("L['tokens'].size()[1]", "length"))
print(message.partition("!")[0], f"with {len(assumed)} guards, such as:")
print(*(guard for guard in assumed if re.search(r"% 24|<= 32|// 2\) != 1", guard)), sep="\n")
assert any("length <= 32" in guard for guard in assumed)

# %% [markdown]
# Each is an assumption that tracing made, and that some length would break. The length is at most
# 32, the size of the table of positions. Twelve times the length (a batch of 3, a width of 4) is a
# multiple of 24, so the length is even. Those are true facts about the model, which nobody had
# written down.
#
# The guard against a single pair is PyTorch's own: `reshape` treats a size of 1 apart. And as in
# lab 01, a size of 1 in the example never becomes a symbol. Unlike `torch.compile`, though, export
# adds no guard against 1 unless some operation needs it. So a batch size that was traced as a
# symbol does accept 1 afterwards.

# %% [markdown] minutes=15
# ### Declare the sizes
#
# Export a `PairedTokens`. The program must take every batch size from 1, and every even length from
# 4 up to the number of the model's positions, which is 8 or more. `tokens` and `mask` are an
# example of such inputs.
#
# Hint: how do I say "even"?
# Declare the number of pairs, with `Dim(name, min=..., max=...)`. The length is twice that.
#
# Hint: it says that my batch size was specialised to 1
# As in lab 01, a size of 1 never becomes a symbol. A program that was traced with a larger one does
# accept 1. Make an example with more rows.

# %%
from solutions.export import export_any_size

# %% [markdown]
# Here are the inputs that your program accepts.

# %%
with needs("export_any_size"):
    module, accepted = export_any_size(paired, tokens, mask).module(), {True: [], False: []}
    for batch in range(1, 5):
        for length in range(3, 38):
            try:
                module(torch.randn(batch, length, 4), torch.ones(batch, length))
                accepted[True].append((length, batch))
            except (AssertionError, RuntimeError):
                accepted[False].append((length, batch))
    with chart("The sizes that your program takes", x="length (tokens)", y="batch (sequences)", height=2.6) as axes:
        axes.plot(*zip(*accepted[False], strict=True), "x", label="refused")
        axes.plot(*zip(*accepted[True], strict=True), "o", label="accepted")
        axes.set(yticks=range(1, 5), ylim=(0.5, 6))
    assert len(accepted[True]) == 4 * 15

# %% [markdown]
# ## Fitting a device
#
# ATen has some two thousand operators, and no device implements them all. A **decomposition**
# writes one in terms of others. `run_decompositions` takes a table of them, from operator to
# function, and traces through each call that has an entry. The default table aims at the **core**
# operators, known as *Core ATen*, of which there are under two hundred.

# %%
block = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4), nn.SiLU()).eval()
as_written = export(block, (x,))
table = torch.export.default_decompositions()
core = as_written.run_decompositions(table)
show_histogram(exported=count_ops(as_written.graph_module), core=count_ops(core.graph_module))
print("The table has linear:", aten.linear.default in table, "  gelu:", aten.gelu.default in table)

# %% [markdown]
# That is an aim, and no promise. An operator for which the table has no entry stays, core or not.
# So look at what is left before you hand a program to a device.


# %%
class Unusual(nn.Module):
    def forward(self, x):
        return torch.linalg.qr(x.cumprod(0).erfinv().relu()).Q


left = export(Unusual(), (torch.rand(3, 3),)).run_decompositions(table).graph.nodes
is_core = {str(node.target): torch.Tag.core in node.target.tags for node in left if hasattr(node.target, "tags")}
show_table(["operator", "core"], is_core.items())
assert list(is_core.values()) == [False, False, True, False]

# %% [markdown]
# Fewer kinds of operator is not always better. Suppose that your device has a fast linear layer,
# and would have to piece one together again from `permute` and `addmm`. And it lacks GELU, though
# it has all the other core operators. GELU has two forms, which its argument `approximate` chooses:
#
# $$\texttt{"none"}: \; \tfrac12 x \left(1 + \mathrm{erf}(x / \sqrt 2)\right) \qquad
#   \texttt{"tanh"}: \; \tfrac12 x \left(1 + \tanh\left(\sqrt{2 / \pi} \, (x + 0.044715 x^3)\right)\right)$$

# %% [markdown] minutes=15
# ### Lower it for the device
#
# Return a program that gives the same results, with only the device's operators:
# `aten.linear.default`, and the core ones except `aten.gelu.default`. Every linear layer must stay
# whole. Tensors are float32, and the table can lower whatever else the program has.
#
# A function in the table is called with the arguments of the node that it replaces. Those leave out
# any default.
#
# Hint: how do I keep an operator whole?
# The table works like a dictionary. Delete the entry.
#
# Hint: my function gets an argument that it does not expect
# `approximate` is passed only if it is not `"none"`, so give your parameter that default.

# %%
from solutions.export import lower_for_device

# %%
with needs("lower_for_device"):
    show_graph(lower_for_device(export(block[1:3], (x,))).graph_module)

# %% [markdown]
# ## A pass on a program
#
# `program.graph` is an FX graph, so all of lab 02 applies. There is one new duty: the signature
# must go on telling the truth. It knows nodes by name, and
# `program.graph_signature.replace_all_uses(old_name, new_name)` renames one in it.
#
# Here is something to remove. In eval mode dropout does nothing, and export records it all the
# same. (Further up, making the graph functional had turned it into a `clone`.)

# %%
with_dropout = export(Scorer().eval(), (x,))
(node,) = with_dropout.graph.find_nodes(op="call_function", target=aten.dropout.default)
print(node.target._schema)
print(node.args, "   The results:", with_dropout.graph_signature.user_outputs)

# %% [markdown] minutes=15
# ### Drop the dropouts
#
# Remove each call of `aten.dropout.default` that is not training, in place, and return how many you
# removed. Its three arguments are given by position. Afterwards the program must give the same
# results, even when it is saved and loaded again.
#
# Hint: the code was not generated again
# The module to `recompile` is `program.graph_module`.
#
# Hint: it runs, and cannot be saved
# Was the node one of the graph's results? Then the signature still names it.

# %%
from solutions.export import drop_dropouts

# %% [markdown]
# ## Shipping it
#
# `torch.export.save` writes the graph, the signature and the weights to one file. Load it in a new
# Python, which imports nothing but torch and has never heard of `Scorer`.

# %%
folder = Path(tempfile.mkdtemp())
server = """import sys, torch
model = torch.export.load(sys.argv[1]).module()
print(model(torch.ones(3, 4)).sum().item(), "course_utils" in sys.modules)"""

with needs("drop_dropouts"):
    shipped = export(original := Scorer().eval(), (x,))
    print(drop_dropouts(shipped), "removed")
    torch.export.save(shipped, folder / "scorer.pt2")
    said = subprocess.check_output([sys.executable, "-c", server, folder / "scorer.pt2"], text=True)
    there, knows_the_source = said.split()
    here = original(torch.ones(3, 4)).sum().item()
    print(f"There: {float(there):.4f}. Here: {here:.4f}. Was our code imported there? {knows_the_source}.")
    assert math.isclose(float(there), here, rel_tol=1e-5) and knows_the_source == "False"

# %% [markdown]
# That server still runs the graph op by op, from Python. **AOTInductor** goes the last step. It has
# Inductor compile the program ahead of time, into a shared library that a C++ program can load.
# This cell needs a C++ compiler, and may take a minute. (`without_vectors` only makes it compile
# sooner.)

# %%
with needs(Requirement.COMPILER), without_vectors(), torch.no_grad():
    package = torch._inductor.aoti_compile_and_package(as_written, package_path=str(folder / "block.pt2"))
    library = torch._inductor.aoti_load_package(package)
    print("It agrees with eager:", agrees := torch.allclose(library(x), block(x), atol=1e-5))
    assert agrees

# %% [markdown]
# ## The other way: a cache
#
# If you can keep your Python, you may only want to stop paying for the compiler at each start.
# Inductor keeps what it compiles on disk, under a **key**: a digest of everything that could change
# the result. Dynamo's own cache dies with the process, so a new one traces again, and then finds
# the rest done. Which of these changes do you expect to miss?

# %%
starts = {
    "the first start": (torch.ones(8), {}),
    "the same again": (torch.ones(8), {}),
    "other values": (torch.randn(8), {}),
    "another dtype": (torch.ones(8).double(), {}),
    "another setting": (torch.ones(8), {"epilogue_fusion": False}),
}
with needs(Requirement.COMPILER), empty_cache(), without_vectors():
    rows = []
    for name, (given, options) in starts.items():
        torch.compiler.reset()  # as in a new process
        misses, start = counters["inductor"]["fxgraph_cache_miss"], time.perf_counter()
        torch.compile(lambda x: x.sin() * 2, options=options)(given)
        is_cold = counters["inductor"]["fxgraph_cache_miss"] > misses
        rows.append((name, "miss" if is_cold else "hit", f"{time.perf_counter() - start:.2f}"))
    show_table(["", "the cache", "seconds"], rows)
    assert [row[1] for row in rows] == ["miss", "hit", "hit", "miss", "miss"]

# %% [markdown]
# That setting changes nothing in this graph. Inductor cannot know so, and puts nearly all its
# settings in the key, with the graph, the inputs' shapes, strides and dtypes, and torch's own
# version. A needless miss costs only time. A **stale hit**, which returns code compiled for
# something else, costs a wrong answer that survives a restart.
#
# See how easily one comes about. This backend has a cache, and the obvious key.

# %%
show_source(CachingBackend)
show_source(code_as_key)
backend = CachingBackend(code_as_key)
for rows in (3, 3, 5):
    after_a_restart(backend, lambda x: x.sin(), torch.randn(rows))
print(backend.hits, "hits, and all three results were right.")
assert backend.hits == 2

# %% [markdown] minutes=15
# ### Make it lie
#
# Return `(program, first, second)`: a function of one tensor, and two inputs. The program is run
# through one `CachingBackend(code_as_key)` on the first input, and after a restart on the second.
# That second run must hit the cache, raise no error, and give a result that differs from eager
# mode's in its values, shape or dtype. With an empty cache, both must be right.
#
# Hint: what can differ while the code stays the same?
# Dynamo's code does not mention an input's dtype or shape, unless the program reads them.
#
# Hint: the cached graph is right for both
# `make_fx` records only the operators that really ran. Print `make_fx(program)(first).code`, from
# `torch.fx.experimental.proxy_tensor`, for a program with a cast or a `flatten` in it.

# %%
from solutions.export import break_cache

# %% [markdown]
# Now fix it. Tracing reads more than the inputs. Under **autocast**, a product runs in a narrower
# dtype, so the casts become part of the traced graph. `torch.is_autocast_enabled("cpu")` and
# `torch.get_autocast_dtype("cpu")` tell its state.

# %% [markdown] minutes=10
# ### A key that holds
#
# Return a string. Two keys must be equal exactly when the graphs have the same code, their inputs
# have the same shapes, strides and dtypes, and autocast is off for both, or on with the same dtype.
# The inputs are tensors on the CPU.
#
# Hint: equal graphs get different keys
# Something in yours belongs to one object or one call: an `id`, an address, or a tensor's values.
#
# Hint: how do I make it a string?
# Gather the facts in a tuple, and take its `repr`.

# %%
from solutions.export import cache_key

# %%
with needs("break_cache", "cache_key"):
    program, first, second = break_cache()
    hits = []
    for key in (code_as_key, cache_key):
        backend = CachingBackend(key)
        after_a_restart(backend, program, first.clone())
        print(f"{key.__name__:12}", after_a_restart(backend, program, second.clone()))
        hits.append(backend.hits)
    print(f"{'eager':12}", program(second.clone()))
    assert hits == [1, 0]

# %% [markdown] minutes=5
# ### Why is export so strict?
#
# `torch.compile` runs all three models that export refused. Why can it, when export cannot? Then
# name one kind of mistake that export does *not* refuse, and say how you would test for it before
# you ship. Five sentences are enough.

# %%
from solutions.export import why_export_refuses

# %% [markdown]
# ## In PyTorch itself
#
# By default export does not use Dynamo. It runs your Python on fake tensors and records the
# operators, much as `make_fx` does. `program.module()` is built in `torch.export._unlift`, which
# puts your runtime's work into the graph as nodes. `Dim.AUTO` lets export choose the ranges, at the
# price of fixing a size silently. ExecuTorch and the ONNX exporter both begin with an exported
# program, and lower it as you did.
#
# Inductor's key is made by `FxGraphHashDetails`, in `torch._inductor.codecache`, and aot_autograd
# has a cache above that one. `torch.compiler.save_cache_artifacts` packs them up for another
# machine. Lab 15 shows a stale hit in the real cache, from a pass that the key cannot see.
#
# We left out quantisation, and inputs that are not tensors.
