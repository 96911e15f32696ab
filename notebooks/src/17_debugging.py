# %% [markdown] track="Using the compiler" hours=2.5 after="04" builds="Cures for three slow models, an honest timer, a graph minimiser, and a mended pass"
# # Lab 17: Why is it slow? Why is it wrong?
#
# This lab uses the ideas of labs 01, 02 and 04, and none of your answers. Allow about 2.5 hours.

# %%
import copy
import io
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from functorch.compile import nop
from torch import Tensor, nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.fx_minifier import minifier
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from course_utils import check, needs, solution
from course_utils.graphs import Tracker, aten, calls, dtype_of, find_calls, is_call, replace_with, source_of, tidy
from course_utils.labs.debugging import (
    GatedBlock, Warmup, checked_layers, logged, long_model, record, simplify_roots,
)
from course_utils.requirements import Requirement
from course_utils.torch_private.inductor import without_vectors
from course_utils.views import chart, show_code, show_graph, show_source, show_table

_ = torch.manual_seed(0)

# %% [markdown]
# "I added `torch.compile`, and nothing got faster." Here is such a model. It checks each layer for
# NaN, as people do when training has once blown up.

# %%
show_source(checked_layers)

# %% [markdown]
# From lab 01 you expect a graph break at the `if`, and so one small graph for each layer. `Tracker`
# is a backend that keeps its graphs, and notes which of them serves each run. Let it count.

# %%
torch.compiler.reset()  # forget earlier compilations, so that the cell can be run again
x, weights = torch.randn(3, 4), [torch.randn(4, 4) for _ in range(6)]
torch.compile(checked_layers, backend=(tracker := Tracker()))(x, weights)
print(len(tracker.graphs), "graphs")
assert not tracker.graphs

# %% [markdown]
# None at all, and no warning. `torch.compile` prefers a slow answer to an error, so most of its
# failures are silent. This lab is about making them speak. You will cure three models, write a
# timer that leaves the compiler out, hunt a wrong result from 264 nodes down to two, and fix it.
# (In the names of the exercises, a fix is a `mend`.)
#
# ## Ask the logs
#
# The compiler can log some fifty topics. Two of them explain most slow models: `graph_breaks` and
# `recompiles`. In a shell you choose them with `TORCH_LOGS=graph_breaks python train.py`, and in
# Python with `torch._logging.set_logs(graph_breaks=True)`. Our `logged` makes that call for one
# block, and keeps the messages in a list.
#
# They are long, so learn where to look. The first lines say where and why. The rest is advice, and
# then the stack of calls, where the last line of your own code is the culprit.

# %%
torch.compiler.reset()
with logged(graph_breaks=True) as messages:
    torch.compile(checked_layers, backend="eager")(x, weights)
lines = [line for line in messages[0].splitlines() if line.strip()]
print(f"{len(lines)} lines, of which these matter:\n")
where = lines[0].rpartition(os.sep)[2]
print(where, lines[1], lines[2], next(line for line in lines if "isfinite" in line), sep="\n")
assert "falling back to eager" in messages[0]

# %% [markdown]
# After a break, Dynamo goes on in a new function that holds the rest of the old one. It cannot make
# such a function start in the middle of a loop. So a break inside a loop costs the *whole*
# function.
#
# Once a function is cured, compile it with `fullgraph=True`. The next break that someone adds is
# then an error, with the same message.
#
# Lab 01 cured a break with `torch.where`. No graph can raise this error, though, so here we need
# the other cure: let the graph compute the *facts*, and have plain Python act on them afterwards.

# %% [markdown] minutes=15
# ### Move the decision out
#
# Return a function of `x` and `weights` that gives what `checked_layers` gives, or raises the same
# error with the same message. All its layers must be in one graph, compiled with
# `torch.compile(..., backend=backend)`, which runs once in each call. There is at least one layer.
# The result must come from that graph's matrix products, and none may run outside it.
#
# Hint: where does the `if` go?
# Write two functions. The compiled one also returns, for each layer, whether its result was finite.
# The one that you return calls it, and raises.
#
# Hint: a bad layer goes unnoticed
# A later layer can make an infinity finite again. So keep a verdict for every layer, in a list or
# with `torch.stack`.

# %%
from solutions.debugging import mend_checked_layers

# %% [markdown]
# ## A recompilation at every step
#
# The second patient has no break. It is as slow as compiling, for a while.

# %%
show_source(Warmup)
torch.compiler.reset()
compiled = torch.compile(Warmup(steps=100), backend=(tracker := Tracker()))
with logged(recompiles=True) as messages:
    for _ in range(12):
        compiled(x)
print("The graphs that served 12 calls:", tracker.served)
assert tracker.served == list(range(8))

# %% [markdown]
# Each message of `recompiles` lists the guard that failed, for every graph in the cache. Read the
# guards, and look for the value that keeps changing.

# %%
print(*(line.partition("#")[0].rstrip() for line in messages[2].splitlines() if "==" in line), sep="\n")
print(messages[-1].splitlines()[0])
assert "self.step == 2" in messages[2] and "recompile_limit" in messages[-1]

# %% [markdown]
# Dynamo takes an integer in a module for a constant, since most are: a width, a number of heads.
# This one is not. And only eight of the twelve calls ran a graph. After eight graphs, the
# **recompile limit**, Dynamo warns once and stops compiling this function. Raising the limit would
# only make the disease last longer.

# %% [markdown] minutes=10
# ### Stop the recompiling
#
# Return a new module that gives the same results as `Warmup(steps)`, call after call, for an `x` of
# float32. Do not compile it yourself. When the check does, with default settings, it must make one
# graph, which serves every call. That graph does all the work, with no break and with PyTorch's own
# operations.
#
# Hint: what does Dynamo never guard on?
# The contents of a tensor. `nn.Buffer(...)` or `register_buffer` gives a module a tensor that is no
# parameter.
#
# Hint: now there is a graph break
# `min` compares, and needs a Python truth value. Which method of a tensor does the same job? And
# count with `add_` or with `self.step = self.step + 1`: Dynamo breaks on `+=` of an `nn.Buffer`.

# %%
from solutions.debugging import mend_warmup

# %% [markdown]
# Here is the time of each call, before and after.

# %%
with needs("mend_warmup"), chart("The time of each call", x="call", y="milliseconds") as axes:
    for label, module in {"Warmup": Warmup(100), "yours": mend_warmup(100)}.items():
        torch.compiler.reset()
        compiled, times = torch.compile(module, backend="eager"), []
        with logged():
            for _ in range(14):
                start = time.perf_counter()
                compiled(x)
                times.append(1000 * (time.perf_counter() - start))
        axes.semilogy(range(1, 15), times, "o-", label=label)

# %% [markdown]
# ## The silent fall back
#
# Look at the end of the orange line. Once Dynamo has given up, the calls are quick again, and a
# benchmark that warms up for long enough sees nothing wrong. It is timing eager mode. (So is the
# blue line, in a way: the `"eager"` backend speeds nothing up. But with Inductor behind it, only
# yours would gain.)
#
# The third patient gets there with no value changing at all. It is a stack of twelve blocks, each
# compiled by itself so that compiling is quick. The cache and its limit belong to a function's
# *code*, and all twelve share one `forward`.

# %%
show_source(GatedBlock)
torch.compiler.reset()
blocks, gates = [GatedBlock(index) for index in range(12)], torch.randn(12)
compiled_blocks = [torch.compile(block, backend="eager") for block in blocks]


@torch.no_grad()
def run_blocks(x, gates):
    for block in compiled_blocks:
        x = block(x, gates)
    return x


with logged() as messages:
    run_blocks(x, gates)
warning, _, reason = messages[-1].splitlines()[:3]
print(warning, reason.partition("#")[0], sep="\n")

# %% [markdown]
# That warning scrolled past an hour ago, in the log of a real job. How would you find out now? The
# **profiler** shows each run of a graph as a "Torch-Compiled Region". The two numbers in its name
# are the function's, and that of the graph in its cache. (The profiler may print a line as it
# starts and stops.)


# %%
def compiled_regions(function):
    with torch.profiler.profile() as profile:
        function(x, gates)
    return {event.key: event.count for event in profile.key_averages() if "Compiled Region" in event.key}


regions = compiled_regions(run_blocks)
show_table(["event", "count"], regions.items())
assert sum(regions.values()) == 8

# %% [markdown]
# Eight regions, for twelve blocks. A third of the model runs eagerly, and we paid for eight
# compilations of what is really one graph.

# %% [markdown] minutes=10
# ### One graph for all the blocks
#
# Return a function of `x` and `gates` that gives the result of running the `GatedBlock`s in turn.
# `backend` must be given one graph, with the work of a single block, which runs once for each
# block. A block's `index` need not be its place in the list, and its weights may change between
# calls. Grad mode is off. You need not call a block's `forward`. The result must come from that
# graph's matrix product, and none may run outside it.
#
# Hint: which guard fails?
# The warning above names it. The weights are no trouble, since they are inputs of the graph.
#
# Hint: what should I compile?
# A function of your own, which gets `block.linear`, `x` and one gate. Look the gate up outside it.

# %%
from solutions.debugging import mend_stack

# %%
with needs("mend_stack"), torch.no_grad():
    torch.compiler.reset()
    stack = mend_stack(blocks, "eager")
    stack(x, gates)
    show_table(["event", "count"], compiled_regions(stack).items())

# %% [markdown]
# ## A benchmark that times the compiler
#
# The fourth patient is a measurement. Its author knew that the first call compiles, and left that
# one out.

# %%
torch.compiler.reset()
smooth = torch.compile(lambda x: x.sin().cos(), backend="aot_eager")
batches = [torch.randn(rows, 64) for rows in (32, 32, 32, 17)]  # the last of an epoch is short
smooth(batches[0])
start = time.perf_counter()
for batch in batches:
    smooth(batch)
print(f"{1000 * (time.perf_counter() - start) / len(batches):.2f} ms for a call")

# %% [markdown]
# That is far too long, since the short batch compiled again. More warming up would cure this case,
# but how would you know that it was enough? `torch.compiler.set_stance` changes what compiled
# functions do, without touching them. `"force_eager"` turns them off, which is the quickest way to
# learn whether the compiler is to blame for anything. `"fail_on_recompile"` makes it an error to
# compile. By now `smooth` has a graph for any batch of two rows or more, so of these two calls only
# the second fails.

# %%
with torch.compiler.set_stance("fail_on_recompile"):
    smooth(torch.randn(20, 64))
    try:
        smooth(torch.randn(1, 64))
    except RuntimeError as error:
        print(str(error).partition(". ")[0])
    else:
        raise AssertionError("It compiled.")

# %% [markdown] minutes=10
# ### Time only the running
#
# Return the mean seconds for a call of `compiled(batch)`, over one pass through `batches`. Read the
# time from `clock()`. A healthy function does all its compiling within its first two passes. If it
# still compiles while you are timing, raise a `RuntimeError`.
#
# Make no more than four passes in all, since warming up for long enough hides a sick function
# behind the recompile limit. Leave the stance as you found it.
#
# Hint: the time is far too long
# Which calls compile? Think of every shape, and of a function whose first call changes its own
# state.
#
# Hint: how do I notice a compilation?
# You need not. Under the right stance, the call itself raises.

# %%
from solutions.debugging import steady_seconds

# %%
with needs("steady_seconds"):
    print(f"{1000 * steady_seconds(smooth, batches, time.perf_counter):.2f} ms for a call")

# %% [markdown]
# Your timer proves that nothing was compiled meanwhile. It cannot prove that anything compiled was
# *run*. A function that Dynamo has skipped, or given up on, raises nothing under this stance. So
# count the regions too.

# %% [markdown]
# ## A wrong result
#
# Now something worse. Your team's backend has a pass of its own, and a model's output has changed.


# %%
def our_compiler(gm, example_inputs):
    simplify_roots(gm)
    return nop(gm, example_inputs)  # which runs the graph as it is


our_backend = aot_autograd(fw_compiler=our_compiler)
torch.compiler.reset()
error = (torch.compile(long_model, backend=our_backend)(x) - long_model(x)).abs().max()
print(f"The largest error is {error:.2f}.")
assert error > 0.1

# %% [markdown]
# First find out *which stage* is at fault. PyTorch's backends make a **ladder**, on which each rung
# adds one stage to the rung below. The first rung that fails names the stage. This search is
# usually called *bisection*, or an *ablation*.
#
# | Backend | Adds |
# |---|---|
# | `"eager"` | Dynamo's capture |
# | `"aot_eager"` | aot_autograd: ATen's operators, functionalisation, a backward graph |
# | `"aot_eager_decomp_partition"` | Inductor's decompositions, and its partitioner |
# | `"inductor"` | Inductor's passes, and its generated code |
#
# A comparison is fair only if both sides start alike. So each run gets its own copies of the
# inputs, which it may write to, and the same seed. The caches are emptied too: past the recompile
# limit, every rung would run eagerly and seem to be right.


# %%
def first_bad_rung(function, inputs, rungs):
    def run(candidate):
        torch.compiler.reset()
        torch.manual_seed(0)
        return candidate(*(x.clone() for x in inputs))

    expected = run(function)
    for name, backend in rungs.items():
        try:
            result = run(torch.compile(function, backend=backend))
            torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
        except Exception:  # a crash condemns a rung as a wrong result does
            return name
    return None


ladder = {"eager": "eager", "aot_eager": "aot_eager", "ours": our_backend}
print("The first bad rung:", culprit := first_bad_rung(long_model, [x], ladder))
assert culprit == "ours"

# %% [markdown]
# Take care with the top rung. Inductor has a random generator of its own, so with dropout it
# differs from eager and is not wrong. (`without_vectors` only makes it compile sooner.) And in half
# precision, a difference from eager convicts nobody: a fused kernel rounds less often, and may well
# be the more accurate of the two. Lab 24 takes this up.

# %%
with needs(Requirement.COMPILER), without_vectors():
    for options in ({}, {"fallback_random": True}):
        with torch._inductor.config.patch(options):
            rungs = {"aot_eager": "aot_eager", "inductor": "inductor"}
            torch.compile(lambda x: x + 1)(x)  # without a compiler, this stops the cell
            bad = first_bad_rung(lambda x: torch.dropout(x, 0.5, True), [torch.ones(64)], rungs)
        print(f"With the settings {options}, the first bad rung is {bad}.")
        assert bad == (None if options else "inductor")

# %% [markdown]
# ## From 264 nodes to two
#
# So the fault is in our pass. But where in the model does it strike? Nobody wants to read this
# graph, and nobody will fix a bug whose report needs your whole model. A **minimiser**, or
# *test-case reducer*, throws nodes away for as long as the failure stays.
#
# To throw a node away, we need something for its users to read. So run the graph once, and `record`
# the value of every node. Then any set of nodes can run by itself.

# %%
whole = make_fx(long_model)(x)  # a graph of ATen's operators, like the one that our pass gets
values = record(whole, [x])
third = calls(whole)[2]
print(f"{len(calls(whole))} calls. The third is {third.target}{third.args}, and gave")
print(values[third])
assert len(calls(whole)) == 264

# %% [markdown]
# A new graph is built with these calls.
#
# | Call | Does |
# |---|---|
# | `graph = Graph()` | makes an empty graph |
# | `graph.placeholder(name)` | adds an input |
# | `graph.node_copy(node, find)` | adds a copy of another graph's node, which reads `find(n)` wherever the original reads `n` |
# | `graph.output(nodes)` | adds the result |
# | `GraphModule(nn.Module(), graph)` | makes it callable |

# %% [markdown] minutes=15
# ### Cut a piece out
#
# `nodes` are some of a graph's calls, in order, or none. Return a new `GraphModule` with copies of
# just those, and the list of inputs to run it on. Each other node that they read gets one
# placeholder, whose input is its value in `values`. The placeholders may stand anywhere before
# their use. The new graph returns a list of the values of all its calls, in order.
#
# Leave the original as it is. It writes to nothing, and its calls are all `call_function`.
#
# Hint: where do I begin?
# Keep a dictionary from old nodes to new ones. Add all the placeholders first, and then the copies.
#
# Hint: `KeyError` in `node_copy`
# `node.all_input_nodes` has every node that it reads, even inside a list.

# %%
from solutions.debugging import extract_nodes

# %% [markdown]
# Now we can ask of any set of nodes whether our pass gets it wrong. What remains is a search, and
# it need know nothing about graphs. Leaving out one node at a time would take a trial for each, and
# a real trial may be a minute of compiling. **Delta debugging** tries to leave out large pieces
# first, and makes them smaller when that stops working.

# %% [markdown] minutes=20
# ### Minimise
#
# `fails(items)` is true, and `fails([])` is false. Return a list of some of the items, in their
# order, that still fails, and would not if any one more item were left out. Keep the order in each
# trial too.
#
# Do not assume that a longer list fails whenever a shorter one does. To find one culprit among 500
# items you may make 60 trials, and for two culprits 120.
#
# Hint: too many trials
# Walk along the list, and try leaving out a piece of `size` items. If the rest still fails, carry
# on with the rest. Begin with half the list, and halve `size` after each walk.
#
# Hint: my result can still be made shorter
# Repeat the walk with single items, until one whole walk has removed nothing.

# %%
from solutions.debugging import minimise

# %%
with needs("extract_nodes", "minimise"):
    trials = []

    def is_miscompiled(nodes):
        piece, inputs = extract_nodes(nodes, values)
        expected = piece(*inputs)
        simplify_roots(piece)
        trials.append((len(nodes), not all(map(torch.allclose, piece(*inputs), expected))))
        return trials[-1][1]

    smallest = minimise(calls(whole), is_miscompiled)
    with chart("The minimiser's trials", x="trial", y="nodes tried") as axes:
        for label, verdict, marker in (("right", False, "."), ("still wrong", True, "X")):
            chosen = [(at, size) for at, (size, failed) in enumerate(trials, 1) if failed == verdict]
            axes.plot(*zip(*chosen, strict=True), marker, label=label)
        axes.locator_params(axis="x", integer=True)
        axes.set_yscale("symlog", linthresh=4)
        axes.set_yticks([0, 2, 4, 16, 64, 256], ["0", "2", "4", "16", "64", "256"])
    piece, inputs = extract_nodes(smallest, values)
    show_graph(piece)
    print("Its input begins", inputs[0][0])
    assert len(smallest) == 2

# %% [markdown]
# There is your bug report: two nodes and one input. Now read the pass. It replaces $\sqrt{x^2}$
# with $x$, and the input has negative entries.

# %%
show_source(simplify_roots)

# %% [markdown] minutes=10
# ### Fix the pass
#
# Write the pass as it should have been. Replace each `sqrt` of a `pow(x, 2)` of floats with one
# cheaper call, leave no dead code, and return the number of replacements. The graph is like
# `whole`: it has ATen's operators and no writes. A report is one example of a kind, so your pass
# must be right for tensors of any dtype, if only by leaving them alone. Ignore squares that
# overflow or underflow.
#
# `dtype_of(node)` reads a node's example value. `replace_with(node, op, *args)` puts a new call in
# a node's place, and `tidy(gm)` removes dead code and recompiles.
#
# Hint: what is the root of a square?
# Try it with -3. ATen's operators are named like `aten.sqrt.default`.
#
# Hint: the result has another dtype
# Try `torch.tensor([-3]).pow(2).sqrt()`, and then the same with `-3j`.

# %%
from solutions.debugging import mend_roots

# %% [markdown]
# A fix is proved on the model that showed the fault, and not on the small graph.

# %%
with needs("mend_roots"):

    def mended_compiler(gm, example_inputs):
        print("Roots replaced:", mend_roots(gm))
        return nop(gm, example_inputs)

    ladder["ours"] = aot_autograd(fw_compiler=mended_compiler)
    print("The first bad rung:", culprit := first_bad_rung(long_model, [x], ladder))
    assert culprit is None

# %% [markdown]
# PyTorch's own minimiser is called the **minifier**. Here it is, at work on the faulty pass. (It
# talks a lot, so we hide that.)


# %%
def has_the_fault(gm, inputs):
    rewritten = copy.deepcopy(gm)
    simplify_roots(rewritten)
    try:
        torch.testing.assert_close(rewritten(*inputs), gm(*inputs))
    except AssertionError:
        return True
    return False


with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
    small, _ = minifier(make_fx(long_model)(x), [x], has_the_fault, dump_state=lambda *_: None)
show_code(small)
assert len(calls(small)) < 10

# %% [markdown]
# ## When the job is not on your machine
#
# You cannot add logs to a job that ran last night. With `TORCH_TRACE=folder` in its environment, a
# process writes a **structured trace**: every graph, guard, break and recompilation, cheaply enough
# to leave on. The tool `tlparse` (`pip install tlparse`) turns that into web pages, with one entry
# for each compilation.

# %%
job = """import torch
compiled = torch.compile(lambda x: x.sin(), backend="eager")
for rows in (4, 8, 1):
    compiled(torch.ones(rows))"""
folder = Path(tempfile.mkdtemp())
subprocess.run([sys.executable, "-c", job], env=os.environ | {"TORCH_TRACE": str(folder)}, check=True)
(trace,) = folder.glob("*.log")
counts = {kind: trace.read_text().count(f'"{kind}"') for kind in ("dynamo_output_graph", "recompile_reasons")}
print(counts)
assert list(counts.values()) == [3, 2]
if shutil.which("tlparse"):
    subprocess.run(["tlparse", trace, "--no-browser", "-o", folder / "pages"], check=True, capture_output=True)
    print("Open", folder / "pages" / "index.html")
else:
    print("Install tlparse, and run this cell again, to see the trace as pages.")

# %% [markdown]
# Three graphs and two recompilations, as lab 01 predicts for those sizes, read from a process that
# has already ended.

# %% [markdown] minutes=5
# ### What does the minimiser assume?
#
# Give one kind of program on which cutting pieces out, with recorded values, would mislead you, and
# say why. Then suppose that the minimiser ends with a small graph that fails. Why might that not be
# the fault that you set out to find, and how would you guard against it? Five sentences are enough.

# %%
from solutions.debugging import what_the_minimiser_assumes

# %% [markdown]
# ## In PyTorch itself
#
# | The symptom | Begin with |
# |---|---|
# | No faster than eager | `TORCH_LOGS=graph_breaks`, and then `fullgraph=True` |
# | Slow for many steps, or now and then | `TORCH_LOGS=recompiles`. If the guard is on a size, lab 18 |
# | Slower than it was, with no message | The profiler: count the compiled regions |
# | A wrong result, or a crash | `set_stance("force_eager")`, the ladder, and then a minimiser |
#
# `TORCH_LOGS=help` lists the topics. `TORCHDYNAMO_REPRO_AFTER=aot` has a failing compilation write
# a script that runs the minifier. For a wrong result, add `TORCHDYNAMO_REPRO_LEVEL=4`.
# `torch._inductor.compiler_bisector` climbs the ladder for you, and then searches among Inductor's
# passes.
#
# We left out faults in gradients, which the same tools find, and GPUs, where a timer must wait for
# the device.
