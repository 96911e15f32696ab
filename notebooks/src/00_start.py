# %% [markdown]
# # Start here
#
# In ten minutes you will compile a model, look at what the compiler saw, and pass your first check.
#
# Click a cell and press **Shift+Enter** to run it and move on. Begin with the imports, which take a
# few seconds.

# %%
import torch
from torch import nn
from torch.fx import GraphModule

from course_utils import check, needs, solution
from course_utils.views import show_graph, show_table

_ = torch.manual_seed(0)

# %% [markdown]
# ## One line, and a compiler
#
# PyTorch normally runs a model **eagerly**: one operation at a time, as Python reaches it. It never
# sees what comes next, so it cannot merge two steps or skip a needless one.
#
# `torch.compile` first records the operations as a **graph**. Then it hands the graph to a
# **backend**, which may rewrite it, and which returns the function to run in the model's place.
# The usual backend writes C++ or GPU code. But any Python function will do, and here is one that
# keeps the graph for us and changes nothing.

# %%
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
graphs = []


def my_backend(gm, example_inputs):
    print("My backend was given a graph.")
    graphs.append(gm)
    return gm.forward


torch.compiler.reset()  # forget earlier compilations, so that the cell can be run again
compiled = torch.compile(model, backend=my_backend)
for call in range(3):
    x = torch.randn(5, 4)
    print(f"Call {call + 1} agrees with eager:", torch.equal(compiled(x), model(x)))

# %% [markdown]
# Three calls, and the backend ran once. Compiling is slow, so its result is kept and used again.
# This is what the backend was given.

# %%
show_graph(graphs[0])

# %% [markdown]
# The layers are gone. What is left is a list of **nodes**, each with the shape of its result, and
# you can loop over them. A node's `op` says what kind it is, and its `target` says which one.

# %%
show_table(["node.op", "node.target"], [(node.op, node.target) for node in graphs[0].graph.nodes])

# %% [markdown]
# A `placeholder` is an input, under a name that the compiler made up. The weights count as inputs
# too. The `output` returns the result, and the nodes between them do the work.
#
# ## Your first exercise
#
# Every exercise looks like this one: what to write, folded hints, a cell for your answer, and a
# `check`. Run the answer's cell after each edit, and then the check. Do try a wrong answer first,
# such as `return 0`, to see what a failed check tells you.

# %% [markdown] minutes=3
# ### Count the calls
#
# Return the number of nodes in `gm.graph.nodes` that call something. Put your code in place of
# `raise NotImplementedError()`.
#
# Hint: where do I begin?
# The cell with the table loops over the nodes in just the way that you need.
#
# Hint: one case still fails
# `call_function` is not the only kind of call. Print each `node.op` in your function, and run the
# check again.

# %%
from solutions.start import count_calls

# %% [markdown]
# A cell that begins `with needs(...)` puts your answer to use. This one counts what a layer of a
# transformer comes to.

# %%
with needs("count_calls"):
    layer = nn.TransformerEncoderLayer(16, nhead=2, dim_feedforward=32)
    torch.compiler.reset()
    torch.compile(layer, backend=my_backend)(torch.randn(6, 1, 16))
    print("It has", count_calls(graphs[-1]), "calls.")

# %% [markdown]
# Run eagerly, each of those is a trip through Python, and many read and write a whole tensor. That
# is the cost which a compiler sets out to cut. You have just written a first **analysis** of a
# graph. From lab 02 on you will change graphs as well.
#
# If you are stuck, and the hints do not help, run `solution("count_calls")` in a new cell. It shows
# a worked answer to any exercise, unless your instructor has kept those back.
#
# ## Where to go next
#
# Begin with labs 01 and 02. Then go on by number, or follow a track. A lab needs only the ideas of
# those in its "After" column, and never your answers from them.
#
# {{ syllabus }}
