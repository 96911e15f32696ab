# %% [markdown] track="Using the compiler" hours=2.5 after="02" builds="A shape environment that predicts Dynamo's guards, a pass and a fake kernel that add none, and one graph for every sequence length"
# # Lab 18: One graph for many shapes
#
# This lab uses the guards of lab 01 and the passes of lab 02, and none of your answers. Allow about
# 2.5 hours.

# %%
import re
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._dynamo import mark_dynamic
from torch._dynamo.decorators import mark_unbacked
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true

from course_utils import check, needs, solution
from course_utils.graphs import Tracker, example_value
from course_utils.labs.symbolic_shapes import (
    N, Size, chunked_attention, early_exit, graphs_serving, summarise_best, windows,
)
from course_utils.views import chart, show_code, show_source, show_table

_ = torch.manual_seed(0)

# %% [markdown]
# A server gets sequences of every length. So you compile its attention with `dynamic=True`, which
# asks for sizes to be symbols from the start.

# %%
show_source(chunked_attention)

# %% [markdown]
# `Tracker` is a backend that keeps its graphs, and notes which of them serves each call. How many
# do you expect for six lengths?

# %%
torch.compiler.reset()  # forget earlier compilations, so that the cell can be run again
tracker = Tracker()
compiled = torch.compile(lambda x: chunked_attention(x, 4), backend=tracker, dynamic=True)
for length in (5, 6, 7, 9, 10, 11):
    compiled(torch.randn(length, 3))
print("The graph that served each call:", tracker.served)
assert len(tracker.graphs) == 6

# %% [markdown]
# Six, and not a word of warning. After eight, Dynamo stops compiling this function. The flag did
# make the length a symbol, and then one innocent line turned it back into a number.
#
# In this lab you will build the machinery that does this, in twenty lines, and use it to predict
# the real one. Then you will fix a pass, a fake kernel and three programs, and end with one graph
# that serves every length. (In the names of the exercises, a fix is a `mend`.)
#
# ## A number that remembers
#
# While Dynamo traces, a dynamic size is a **`SymInt`**. It holds a formula over symbols, and it
# belongs to a **shape environment**. For each symbol the environment keeps a **hint**: the size in
# the call that is being traced. We can make all this by hand.

# %%
env = ShapeEnv()
n = FakeTensorMode(shape_env=env).from_tensor(torch.zeros(12)).shape[0]
print(type(n).__name__, n, "   ", 2 * n + 1, "   ", type(n > 8).__name__, n > 8)
print("guards:", [guard.expr for guard in env.guards])
assert not env.guards

# %% [markdown]
# Arithmetic makes a longer formula, and so does a comparison. Nothing has been assumed yet.
#
# But Python cannot run an `if` on a formula. It calls `bool`, and needs a yes or a no. The
# environment answers from the hint, tracing follows that one path, and the graph is right only for
# sizes that would have got the same answer. So the answer is kept, as a guard. The same goes for
# anything that needs a plain integer, such as `range` or an index into a list.
#
# `len` must return a plain integer too. Dynamo knows that one, and quietly puts the symbol in its
# place. Code that Dynamo does not trace, such as a pass or a fake kernel, gets no such favour.

# %%
env = ShapeEnv()
n = FakeTensorMode(shape_env=env).from_tensor(torch.zeros(12)).shape[0]
steps = {
    "if n > 8": lambda: bool(n > 8),
    "if n % 5 == 0": lambda: bool(n % 5 == 0),
    "range(n // 4)": lambda: range(n // 4),
    "range(n)": lambda: range(n),
}
rows = [(code, step(), env.guards[-1].expr) for code, step in steps.items()]
show_table(["Python asks", "and gets", "under the guard"], rows)
print("n is now", n)
assert len(env.guards) == 4 and str(n) == "12"

# %% [markdown]
# The last guard leaves one possible size, and from then on the symbol *is* 12. That is
# **specialisation**, and it is what `range` did to our server.
#
# One guard is there before any question is asked. A size of 1 broadcasts and a size of 0 is empty,
# so nearly every operation would have to ask about those two. To spare them, a symbol is assumed to
# be at least 2, and a hint of 0 or 1 never becomes a symbol.
#
# Here is a stand-in for `SymInt`. Its formulas are SymPy's, like the real ones, over the one symbol
# `N`, which prints as `n`. `Size(env)` stands for that symbol. It passes Python's two kinds of
# question to `env`, which you will write.

# %%
show_source(Size.__bool__)
show_source(Size.__index__)

formula = (Size(env=None) // 4 > 2).expression
print(formula, "  at 12:", formula.subs(N, 12), "  negated:", sympy.Not(formula))
print(sympy.Eq(N % 3, 1), "  at 12:", sympy.Eq(N % 3, 1).subs(N, 12))

# %% [markdown] minutes=20
# ### Build a shape environment
#
# `decide` gets a condition, and returns a Python `bool`. `specialise` gets an expression, and
# returns a Python `int`. Both answer for the hint.
#
# Afterwards, `accepts(size)` says whether that size would have given the same answers to all the
# questions so far. With a hint of 2 or more, it accepts no size below 2. With a hint of 0 or 1, it
# accepts only that very size. The check holds your answers against Dynamo's own guards.
#
# Hint: `decide` returns something that is no bool
# `subs` gives SymPy's own true, false and integers, which are not Python's.
#
# Hint: I accept too many sizes, or too few
# With a hint of 12, which sizes would also have said no to `n % 5 == 0`? And which would also have
# made `n // 4` a 3?
#
# Hint: I need the steps
# Keep a list of conditions that are true of the hint, beginning with the one about 0 and 1.
# `decide` adds the condition or its negation. `specialise` adds that the expression keeps its
# value: `sympy.Eq` builds an equation, where `==` would only compare two formulas.

# %%
from solutions.symbolic_shapes import TinyShapeEnv

# %% [markdown]
# ## A cache of graphs
#
# Call a function that makes a number from a size a **rule**. This one chooses a tile, as a kernel's
# launcher might. `graphs_serving` compiles `x + rule(len(x))` with `dynamic=True`, and calls it
# with vectors of the given lengths.


# %%
def tile_for(n):
    if n < 8:
        return n
    return 8 if n % 8 == 0 else 2 if n < 20 else 4


print(graphs_serving(tile_for, [16, 24, 3, 1, 10, 5]))

# %% [markdown] minutes=10
# ### Predict the cache
#
# Return what `graphs_serving(rule, sizes)` would: for each call, the number of the graph that
# serves it. Graphs are numbered from 0, in the order in which they are traced. Dynamo keeps them
# all, and compiles only when it must.
#
# No list needs more than eight graphs. Running the compiler, its `ShapeEnv`, or `graphs_serving`
# earns nothing.
#
# Hint: what is a graph here?
# You have no use for what it computes, only for the sizes that it may serve. What have you built
# that knows those, and how does it learn them?
#
# Hint: I need the steps
# Keep a list of environments, and ask each about a new size. If none accepts it, add one with that
# size as its hint, and call the rule on `Size(env)`.

# %%
from solutions.symbolic_shapes import predict_graphs

# %% [markdown]
# Now we can see which sizes each graph covers.

# %%
with needs("TinyShapeEnv", "predict_graphs"):
    sizes = list(range(40))
    predicted, actual = predict_graphs(tile_for, sizes), graphs_serving(tile_for, sizes)
    with chart("The sizes that each graph of tile_for serves", x="size", y="graph") as axes:
        axes.plot(sizes, actual, "s", markersize=9, label="Dynamo")
        axes.plot(sizes, predicted, ".", label="your prediction")
    assert predicted == actual

# %% [markdown]
# Sizes 0 and 1 have a graph each. Every other graph is one path through the rule, and need not
# cover a single stretch: the multiples of 8 share one.
#
# ## Who chooses what is dynamic?
#
# There are three ways to get a symbol. By default a dimension is static until a call changes it, as
# you saw in lab 01. `dynamic=True` starts every size of an input above 1 as a symbol, though a
# parameter's stay static. And `mark_dynamic(x, 0)`
# does it for one dimension of one input, before the call. Here are the graphs that each makes.

# %%
rows = []
for way in ("by default", "dynamic=True", "mark_dynamic"):
    torch.compiler.reset()
    tracker, dynamic = Tracker(), True if way == "dynamic=True" else None
    compiled = torch.compile(lambda x: x.sin(), backend=tracker, dynamic=dynamic)
    for length in (4, 9, 30):
        x = torch.zeros(length, 4)
        if way == "mark_dynamic":
            mark_dynamic(x, 0)
        compiled(x)
    results = (example_value(gm.graph.output_node().all_input_nodes[0]) for gm in tracker.graphs)
    rows.append((way, [tuple(result.shape) for result in results]))
show_table(["", "each graph's shape, for 4, 9 and 30 rows of 4"], rows)
assert [len(shapes) for _, shapes in rows] == [2, 2, 1]

# %% [markdown]
# The default pays for one static graph first. `dynamic=True` fell into a trap of its own: two sizes
# that are equal in the first call get the *same* symbol, so its first graph is for squares.
#
# Marking is the most exact, and it is also a test. If the code specialises a marked size, you get
# an error in place of a silent recompilation. (Sizes 0 and 1 still get graphs of their own.) To
# find the guilty line in any case, run your program with `TORCH_LOGS=dynamic`, and look for "guard
# added".
#
# ## Passes ask questions too
#
# A backend runs while the shape environment is still open. So a pass that tests a size adds a
# guard, just as the program would. This one only wants to know whether taking the first four rows
# changes anything. (`maybe_mark_dynamic` is `mark_dynamic` without the error.)


# %%
def nosy_backend(gm, example_inputs):
    (node,) = gm.graph.find_nodes(op="call_method", target="narrow")
    old, new = example_value(node.args[0]), example_value(node)
    print(f"compiling {tuple(old.shape)} -> {tuple(new.shape)}; the same?", end=" ")
    print(old.shape == new.shape, "   the last guard:", new.fake_mode.shape_env.guards[-1].expr)
    compilations.append(gm)
    return gm.forward


torch.compiler.reset()
compilations = []
compiled = torch.compile(lambda x: x.narrow(0, 0, 4), backend=nosy_backend)
for length in (4, 6):
    torch._dynamo.maybe_mark_dynamic(x := torch.zeros(length, 4), 0)
    compiled(x)
assert len(compilations) == 2

# %% [markdown]
# The pass changed nothing, and still cost a compilation. Its `==` was true of the hint, so the
# environment said yes, and made sure that it would stay true.
#
# An optimisation should not narrow a graph to gain so little. It has a third answer open to it,
# besides yes and no: "I cannot tell". `statically_known_true(condition)` returns `True` only if the
# condition follows from what is known already. It never consults a hint, and adds no guard.

# %%
env = ShapeEnv()
n = FakeTensorMode(shape_env=env).from_tensor(torch.zeros(12)).shape[0]
claims = {"n + n == 2 * n": n + n == 2 * n, "n > 1": n > 1, "n == 12": n == 12, "n != 12": n != 12}
show_table(["claim", "known?"], [(text, statically_known_true(c)) for text, c in claims.items()])
assert not env.guards

# %% [markdown] minutes=15
# ### A pass that assumes nothing
#
# Remove each call of the methods `reshape`, `expand` and `narrow` whose result has the shape of its
# input for every size that the graph accepts. Its users get that input instead. Leave all other
# nodes, and return how many you removed.
#
# `gm` is Dynamo's graph, and `example_value(node)` is a node's fake tensor. A size may be an
# integer, a symbol with a hint, or a symbol that depends on the data and has none. Your pass must
# add no guard, and raise no error, for any of them.
#
# Hint: my pass added a guard
# A shape is a tuple. What does Python do with the items when it compares two tuples?
#
# Hint: a reshape to more dimensions disappears
# `zip` stops at the shorter shape.
#
# Hint: I need the steps
# Compare the numbers of dimensions, which are plain integers. Then compare the sizes one pair at a
# time, and hand each comparison to `statically_known_true`.

# %%
from solutions.symbolic_shapes import drop_idle_reshapes

# %% [markdown]
# ## A fake kernel that counts
#
# The compiler cannot look inside an operator of your own. You give it a **fake kernel**: a function
# that takes fake tensors, and returns an empty tensor of the result's shape and dtype. (Lab 05 has
# the whole story.) It runs during tracing, on symbols, so it can specialise too. This one is right
# for every input, and was written by copying the real kernel's first line.


# %%
def careless_fake(x, width, step):
    return x.new_empty(len(range(0, len(x) - width + 1, step)), width)


show_source(windows)
env = ShapeEnv()
print(careless_fake(FakeTensorMode(shape_env=env).from_tensor(torch.zeros(20)), 9, 2).shape)
print("guards:", [guard.expr for guard in env.guards])
assert env.guards

# %% [markdown] minutes=10
# ### Count without asking
#
# Write a fake kernel for `windows` that adds no guard. Whatever length it is traced with, its shape
# must be right for every length, even one that is shorter than a window. The result has the dtype
# of `x`. `width` and `step` are plain, positive integers. Besides Python's operators,
# `torch.sym_min` and `torch.sym_max` work on sizes without asking anything.
#
# Hint: where does the guard come from?
# From anything that needs a plain integer, or a yes or a no. `len` and `range` are two. What must
# Python's `max` know?
#
# Hint: I need the steps
# Take the length from `x.shape`. The last window may start at `length - width`, so count the whole
# steps from the first to there. Keep the count from going below 0 with `torch.sym_max`.

# %%
from solutions.symbolic_shapes import windows_fake

# %%
vector = torch.zeros(20)
with needs("windows_fake"), FakeTensorMode(shape_env=ShapeEnv()) as mode:
    print(windows_fake(mode.from_tensor(vector), 9, 2).shape)

# %% [markdown]
# ## Sizes with no hint
#
# How long is `x[x > 0]`? A fake tensor has no data, so there is not even a hint. With
# `fullgraph=True`, Dynamo does not break the graph there. It makes up an **unbacked** symbol, whose
# name starts with `u`. Arithmetic on it works as before. But if Python asks a question, there is no
# answer to give, and no guard could test one before the graph has run.


# %%
def mean_of(values):
    if values.shape[0] == 0:
        raise ValueError("There are no values.")
    return values.sum() / values.shape[0]


def mean_of_upper_half(x):
    return mean_of(x[x >= x.median()])


try:
    torch.compile(mean_of_upper_half, backend="eager", fullgraph=True)(torch.randn(8))
except Exception as error:
    print(re.search(r"Could not guard on data-dependent expression \S+ \S+", str(error))[0])
else:
    raise AssertionError("It compiled.")

# %% [markdown]
# The compiler cannot know, but you may. `torch._check(condition)` makes a **promise**, which
# PyTorch calls a *runtime assertion*. Tracing takes it as a fact from there on, and the graph tests
# it each time it runs. It draws few conclusions, so state a bound: `!= 0` does not settle `> 0`.
# Here we promise that a mask picks out at most 100 entries, which settles the
# `if`.


# %%
def sum_of_few(x):
    chosen = x[x > 0]
    torch._check(chosen.shape[0] <= 100)
    return chosen.sum() if chosen.shape[0] < 500 else chosen.mean()


torch.compiler.reset()
compiled = torch.compile(sum_of_few, backend=(tracker := Tracker()), fullgraph=True)
print(compiled(torch.randn(150).sub(1)))
try:
    compiled(torch.ones(150))
except RuntimeError as error:
    print(error)
else:
    raise AssertionError("The promise was not tested.")
assert len(tracker.graphs) == 1

# %% [markdown]
# A guard that fails brings a new graph. A promise that fails is an error, so promise only what must
# hold. Now one for you.

# %%
show_source(summarise_best)

# %% [markdown] minutes=10
# ### Make a promise
#
# Write `summarise_best` again, so that it compiles with `fullgraph=True`. `summarise` is someone
# else's code, which you must call on the same rows. It may ask whether it has any rows, and asks
# nothing else about their number. `x` has at least one row, and the scores are finite.
#
# What you promise must be true of every input.
#
# Hint: it still cannot guard on the expression
# The promise has to come before the question, and be about the tensor that you pass on. A mask that
# is computed again gives a new symbol.
#
# Hint: a runtime assertion fails
# Can two rows have the same score?

# %%
from solutions.symbolic_shapes import mend_summarise_best

# %% [markdown]
# ## When both paths are real
#
# A promise rules one path out. In lab 01 you kept both, with `torch.where`, which computes both.
# That is no use if the point of the `if` was to save work. `torch.cond(condition, if_true,
# if_false, operands)` traces each branch into a graph of its own, and chooses one when it runs.


# %%
def sine_or_cosine(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))


torch.compiler.reset()
compiled = torch.compile(sine_or_cosine, backend=(tracker := Tracker()), fullgraph=True)
print(compiled(torch.ones(2)), compiled(-torch.ones(2)))
(gm,) = tracker.graphs
for graph in (gm, *gm.children()):
    show_code(graph)

# %% [markdown]
# What follows the `cond` is compiled once, for both branches. So they must agree on all that a
# compiler relies on: how many results there are, each one's dtype and number of dimensions, and
# whose memory it uses. A branch that returns its operand, beside one that makes a new tensor, breaks
# that rule. Who objects depends on the grad mode.


# %%
def same_or_cosine(x):
    return torch.cond(x.sum() > 0, lambda x: x, lambda x: x.cos(), (x,))


def refuses_it(backend, grad):
    torch.compiler.reset()
    try:
        with torch.set_grad_enabled(grad):
            torch.compile(same_or_cosine, backend=backend, fullgraph=True)(torch.ones(2))
    except RuntimeError as error:
        return "aliasing" in str(error)
    return False


rows = [(grad, refuses_it("eager", grad), refuses_it("aot_eager", grad)) for grad in (True, False)]
show_table(["grad mode", "Dynamo alone refuses", "with aot_autograd"], rows)
assert rows == [(True, True, True), (False, False, True)]

# %% [markdown]
# Under `no_grad` Dynamo lets it through, and the result is then the input itself on one path only.
# aot_autograd, and so Inductor, never does. So write no branch that returns an operand.

# %%
show_source(early_exit)

# %% [markdown] minutes=10
# ### Skip the block
#
# Write a function that gives the same values as `early_exit`, and compiles to one graph with
# `fullgraph=True`. The block must run only when the original would run it. It returns a new tensor
# with the shape and dtype of its argument.
#
# Hint: the block is in the main graph
# `torch.cond` takes functions. `block(x)` would be run before it is called.
#
# Hint: the error speaks of aliasing
# One branch returns its operand. What has the same values, and memory of its own?

# %%
from solutions.symbolic_shapes import mend_early_exit

# %% [markdown]
# ## Every length
#
# Back to the server. You know now why its loop must go. That leaves the sequence of one token,
# which no dynamic size accepts. But an unbacked symbol has no hint, and so no rule about 0 and 1.
# `mark_unbacked` gives an input such a size. The price is that any question about it must be
# settled already.

# %%
rows = []
for mark in (mark_dynamic, mark_unbacked):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: x.cumsum(0), backend=(tracker := Tracker()), fullgraph=True)
    for length in (5, 1, 9):
        mark(x := torch.ones(length), 0)
        compiled(x)
    rows.append((mark.__name__, tracker.served))
show_table(["", "the graphs that serve lengths 5, 1 and 9"], rows)
assert [served for _, served in rows] == [[0, 1, 0], [0, 0, 0]]

# %% [markdown] minutes=20
# ### Serve them all
#
# Return a function of `x` that gives what `chunked_attention(x, chunk)` does. It must compute the
# attention with `torch.compile(..., backend=backend)`, and run the graph once in each call. The
# result must come from that graph's matrix products, and none may run outside it.
#
# `x` is a contiguous matrix of float32 with a row for each token. It has one row or more, and
# always as many columns. However many calls come, in whatever order, `backend` is given exactly one
# graph. You may do more arithmetic than the loop does.
#
# Hint: how do I do without the loop?
# Chunks only say which tokens may see each other. Can you say that of a whole matrix of scores?
#
# Hint: I get a second graph
# Which length gets it? A mark belongs to a tensor, and is read when the compiled function is
# called.
#
# Hint: I need the steps
# Compute the scores of all pairs of tokens. Before the softmax, set to `-torch.inf` those whose two
# positions lie in different chunks: `torch.arange` takes a symbol. Wrap the compiled function in
# one that marks the length as unbacked.

# %%
from solutions.symbolic_shapes import serve_any_length

# %%
with needs("serve_any_length"):
    torch.compiler.reset()
    lengths, looped, yours = [1, 3, 5, 6, 9, 10, 12, 16], Tracker(), Tracker()
    before = torch.compile(lambda x: chunked_attention(x, 4), backend=looped, dynamic=True)
    after = serve_any_length(yours, 4)
    for length in lengths:
        x = torch.randn(length, 7)
        assert torch.allclose(before(x), after(x), atol=1e-5)
    with chart("The graph that served each request", x="tokens", y="graph") as axes:
        axes.plot(lengths, looped.served, "s-", markersize=9, label="the loop, with dynamic=True")
        axes.plot(lengths, yours.served, "o-", label="yours")
        axes.set_xticks(range(1, 17))
    assert (len(looped.graphs), len(yours.graphs)) == (8, 1)

# %% [markdown] minutes=5
# ### What does one graph cost?
#
# Another way to serve every length is to pad each request up to one of a few fixed lengths, called
# **buckets**, with a static graph for each. What does your one graph gain over the loop's many, and
# what does it give up? When would you choose buckets, and what do they cost? Five sentences are
# enough.

# %%
from solutions.symbolic_shapes import what_one_graph_costs

# %% [markdown]
# ## In PyTorch itself
#
# `ShapeEnv` is in `torch.fx.experimental.symbolic_shapes`. Your `decide` and `specialise` are both
# its `evaluate_expr`, and `produce_guards` turns what it has kept into the tests that run before
# each call. It has many symbols, and keeps a range for each, from which it answers most questions
# with no new guard. When a guard makes two symbols equal, it replaces one with the other.
#
# PyTorch's own operators often ask with `guard_or_false`, which guards if there is a hint and
# otherwise takes the general path. `torch.cond` is in `torch._higher_order_ops.cond`, and lab 09
# builds an operator of that kind.
#
# We left out symbolic strides and floats, and `torch.while_loop`.
