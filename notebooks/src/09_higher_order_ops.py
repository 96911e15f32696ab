# %% [markdown] track="Writing passes" hours=3 after="06, 08" builds="A higher-order operator like `local_map`, one dispatch key at a time, tried on two real ranks"
# # Lab 09: An operator that takes a graph
#
# This lab uses the ideas of labs 04 to 06 and 08, and none of your answers from them. Allow about 3
# hours: two for the exercises, and one for reading. A break is marked near the middle.

# %%
import re
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import aot_function, make_boxed_func
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.experimental import local_map
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx, track_tensor_tree
from torch.utils.checkpoint import CheckpointPolicy

from course_utils import check, needs, solution
from course_utils.checks.higher_order_ops import forward_runs
from course_utils.forking import a_fork_can_run_backward, start_autograd_without_threads
from course_utils.graphs import calls, compare, largest_difference, storage_id
from course_utils.labs.higher_order_ops import (
    Halves, Operator, Placements, defer_inlining, inlining_is_deferred, make_operator, stand_ins,
    subgraph_of, trace_halves,
)
from course_utils.ranks import can_run_ranks, run_on_ranks
from course_utils.torch_private import (
    FakeTensorMode, RecordingMode, ReplayingMode, below_autograd, dispatch_functionalize,
    save_values_for_backward, saved_values,
)
from course_utils.views import show_code, show_graph, show_source, show_table

start_autograd_without_threads()  # for the processes that we start at the end
Tensors = tuple[Tensor, ...]
_ = torch.manual_seed(0)

# %% [markdown]
# A large model is spread over several processes, called **ranks**. A **placement** says how a
# tensor is spread: `Shard(0)` gives each rank some of the rows, and `Replicate()` gives each a
# whole copy.
#
# PyTorch's `local_map` lets you write a function for one rank's pieces, and state the placements of
# its inputs and outputs. A compiler that plans communication needs those statements.
#
# Our `subgraph_of` traces a function into a small graph with `symbolic_trace`. It keeps the
# statements in the graph's `meta`, in a record of ours called `Placements`. Let us see what is left
# of them when a larger program is traced.


# %%
def layer(x, w):
    return ((x @ w).sin(),)


subgraph = subgraph_of(layer, Placements(inputs=(Shard(0), Replicate()), outputs=(Shard(0),)))
x, w = torch.randn(4, 3, requires_grad=True), torch.randn(3, 2, requires_grad=True)

traced = make_fx(lambda x, w: subgraph(x + 1, w)[0].sum())(x, w)
show_code(traced)
assert not any("placements" in node.meta for node in traced.graph.nodes)

# %% [markdown]
# Nothing is left. `make_fx`, the tracer inside `aot_autograd`, records the ATen ops that run, and
# so the subgraph has been **inlined**: we cannot even tell where it began. A custom op, as in lab
# 05, would stay in one piece, but it would hide the inside too, and we would have to write its
# gradient by hand.
#
# What we need is a **higher-order operator**, one that takes a graph as an argument:
# `op(subgraph, *operands)`. `torch.cond` and FlexAttention are built this way, and so is activation
# checkpointing under `torch.compile`. You will build one, and see it come out of `torch.compile` as
# one node in the forward graph and one in the backward, each with its placements.
#
# ## Layers of dispatch
#
# A call of a torch op falls through a stack of layers. Each does its own job and then calls the op
# again, with itself switched off, so that the call goes to the next layer down. A layer is named by
# a **dispatch key** or by a mode. Under `aot_autograd` the stack is:
#
# | Layer | Its job | Your rule |
# |---|---|---|
# | autograd | records how to compute gradients | `run_autograd` |
# | functionalisation | turns writes into new tensors | `run_functional` |
# | proxy tracing | adds a node to the graph | `run_traced` |
# | fake tensors | works out shapes, with no data | `run_fake` |
# | the kernel | computes, when the tensors are real | `run_eagerly` |
#
# Every layer knows the ATen ops. None knows ours, so we must give each a **rule**, which PyTorch
# calls an *implementation* for that key or mode. torch accepts a rule only once, which would stop
# you from running a cell twice. So our factory makes a new operator each time. Its `Operator` is a
# bare subclass of `torch._ops.HigherOrderOperator`, and the calls that register the rules are
# PyTorch's own.

# %%
show_source(make_operator)


def show_failure(attempt):
    try:
        attempt()
    except (NotImplementedError, KeyError, AssertionError) as error:
        if not str(error):  # from an answer that is not written yet
            raise
        message = re.sub(r"<[\w.]+\.(\w+) object .*", r"\1", str(error))
        print(f"{type(error).__name__}: {message}")
    else:
        raise AssertionError("It worked.")


show_failure(lambda: make_operator()(subgraph, x, w))

# %% [markdown]
# ## The kernel
#
# We start at the bottom. The kernel has only to run the subgraph, but its results must not *alias*
# its inputs, or each other. The layers above cannot see inside an operator, so they assume that its
# results are new tensors. A subgraph may well return one of its inputs, or a view. A later write to
# that result would then change the input too, and functionalisation would not know.
#
# As in lab 04, `storage_id(tensor)` is a number that identifies `tensor.untyped_storage()`.

# %% [markdown] minutes=10
# ### Run the subgraph
#
# Return the subgraph's results as a tuple. Clone any result that shares its storage with an operand
# or with an earlier result, in a way that gradients can pass through.
#
# Throughout this lab, an operand is a tensor or an integer. A subgraph returns a tuple of tensors,
# and writes to nothing.
#
# Hint: how do I tell that two tensors share a storage?
# `storage_id` is equal for them. `is` and `data_ptr()` both miss a view that starts further in.
#
# Hint: two results still share memory
# Keep a set of the storages that are taken, and add each result's as you go.

# %%
from solutions.higher_order_ops import run_eagerly

# %% [markdown]
# That is enough for real tensors. A compiler works on fake ones, which PyTorch's `FakeTensorMode`
# makes.

# %%
with needs("run_eagerly"):
    op = make_operator(run_eagerly)
    print(op(subgraph, x, w))
    mode = FakeTensorMode()
    show_failure(lambda: op(subgraph, mode.from_tensor(x), mode.from_tensor(w)))

# %% [markdown]
# That `KeyError` is how the operator says that it has no rule for this mode. (The real result has no
# `grad_fn` either, until we give autograd its rule.)
#
# In lab 05 you had to work out a fake kernel's shapes by hand. Here the subgraph can do it, because
# all its ops already run on fake tensors. One thing is new. A mode's rule is called with that mode
# switched *off*, so that calling the operator again goes down a layer. The rule gets the mode as an
# argument, in case it wants it back.

# %% [markdown] minutes=5
# ### Describe the results
#
# Return fake tensors of `mode` with the shapes, strides, dtypes and sharing of memory that
# `run_eagerly` gives on real ones. The subgraph may make tensors from nothing, as `torch.arange`
# does.
#
# Calling PyTorch's own operator, `local_map_hop`, earns nothing.
#
# Hint: "A result is not fake"
# `torch.arange` has no fake input to take after. Only inside `with mode:` does it make a fake
# tensor.
#
# Hint: the memory differs from the real results'
# The surest way for two rules to agree is for one to call the other.

# %%
from solutions.higher_order_ops import run_fake

# %% [markdown]
# ## Functionalisation
#
# This layer removes writes, as you saw in lab 04. It wraps each tensor in a box, a
# `FunctionalTensor`. `y.add_(1)` puts a new tensor in y's box, and a view of y catches up when it
# is next read. PyTorch's `dispatch_functionalize` runs a function under this layer alone.

# %%
with needs("run_eagerly", "run_fake"):
    op = make_operator(run_eagerly, run_fake)
    show_failure(lambda: dispatch_functionalize(lambda x, w: op(subgraph, x, w))(x, w))

# %% [markdown]
# Our subgraphs write to nothing, so the rule has only to get past the boxes. It is handed a `ctx`:
#
# | Method | Does |
# |---|---|
# | `ctx.unwrap_tensors(values)` | takes the up-to-date tensors out of their boxes, and leaves other values alone |
# | `ctx.redispatch_to_next()` | is a context in which a call goes to the next layer down |
# | `ctx.wrap_tensors(values)` | puts tensors into new boxes |

# %% [markdown] minutes=5
# ### Pass through the boxes
#
# Call the operator once, on the layer below, with unwrapped operands. Return its results wrapped.
#
# Hint: "the number of calls that reach the eager rule" is 0
# If you call the subgraph here, the layers below see its ops and not the operator. Call `op`.
#
# Hint: endless recursion
# While any operand is still wrapped, or this layer is still on, the call comes back to this rule.

# %%
from solutions.higher_order_ops import run_functional

# %% [markdown]
# ## Tracing
#
# Now for the layer that we came for.

# %%
with needs("run_eagerly", "run_fake", "run_functional"):
    op = make_operator(run_eagerly, run_fake, run_functional)
    show_failure(lambda: make_fx(lambda x, w: op(subgraph, x, w))(x, w))

# %% [markdown]
# `make_fx` runs the function, and keeps a table from each tensor to its **proxy**, a handle on the
# node that made it. For each op it looks up the proxies of the arguments, adds a node, runs the op,
# and enters the results in the table. Your rule does the same, with `tracer = mode.tracer`:
#
# | Call | Does |
# |---|---|
# | `tracer.unwrap_proxy(value)` | looks up the proxy of a tensor or a symbolic size, and leaves a plain number alone |
# | `tracer.create_proxy("call_function", target, args, {})` | adds a node, and returns its proxy. `proxy.node` is the node |
# | `track_tensor_tree(results, proxy, constant=None, tracer=tracer)` | enters a tuple of results in the table, and returns it |
# | `tracer.root.register_module(name, module)` | stores a module in the graph's owner. After that, it can be among a node's `args` |
# | `tracer.get_fresh_qualname("subgraph")` | gives a name that is not in use there |

# %% [markdown] minutes=20
# ### Leave one node
#
# Add one node, which calls `op` with the subgraph and the operands. Put
# `subgraph.meta["placements"]` in that node's `meta`, under the same key. Return the results, so
# that later ops are connected to the node. A trace may contain several calls, and an operand may be
# a symbolic size.
#
# Hint: where do the results come from?
# Call `op` on the operands themselves. Tracing is off inside this rule, so that adds nothing to the
# graph.
#
# Hint: "argument of type: GraphModule"
# A module can be a node's argument only after `register_module`.
#
# Hint: the graph gives the old results on new inputs
# A tensor that is not in the table is taken for a constant. Did you look up the operands, and enter
# the results?

# %%
from solutions.higher_order_ops import run_traced

# %%
with needs("run_eagerly", "run_fake", "run_functional", "run_traced"):
    op = make_operator(run_eagerly, run_fake, run_functional, run_traced)
    traced = make_fx(lambda x, w: op(subgraph, x + 1, w)[0].sum())(x, w)
    show_graph(traced)
    [node] = [node for node in calls(traced) if node.target is op]
    print(node.meta["placements"])
    print("The result requires a gradient:", op(subgraph, x, w)[0].requires_grad)
    assert not op(subgraph, x, w)[0].requires_grad

# %% [markdown]
# There is the node, with its placements. But look at the last line. Without a rule of yours, the
# factory skips autograd, and nothing that feeds the operator would ever learn.
#
# **A good place to stop.** Four of the five rules are done, and the operator comes through a trace
# as one node. Left are the autograd rule, in two steps, then checkpointing and a run on two ranks.
# That is the harder part, and takes nearly two of the three hours.
#
# ## Autograd
#
# The easy rule is to inline: run the subgraph right there at the top of the stack, so that autograd
# and every layer below see ordinary ops. That is the default, since Inductor can compile ordinary
# ops. But it loses the placements again.
#
# A planner that needs them works inside `with defer_inlining():`, our copy of a switch that PyTorch
# has under the same name. Then the operator has to stay whole in both passes, so it needs a second
# subgraph, for backward. This record of ours holds the two *halves*, the forward graph and the
# backward graph:

# %%
show_source(Halves)

# %% [markdown]
# An **activation** is a value from inside the forward pass that backward needs. A **tangent** is
# the gradient that arrives for a result. Take $\sin(XW)$, with the tangent $G$. The activation is
# $H = XW$, and the gradients are $(G \odot \cos H)\,W^\top$ and $X^\top (G \odot \cos H)$.
#
# A `torch.autograd.Function`, like the one in lab 07, joins the two halves. There are a few things
# to know:
#
# - Inside `with below_autograd():`, a call of `op` skips the autograd layer. Anywhere else it comes
#   back to it, even in `forward` and `backward`. This is our name for
#   `torch._C._AutoDispatchBelowAutograd`.
# - `save_values_for_backward(ctx, values)` saves a list of tensors and integers, and
#   `saved_values(ctx)` returns it. They are PyTorch's own, around `ctx.save_for_backward`, which
#   takes no integers. Anything else can be an attribute of `ctx`.
# - `backward` gets a gradient for every result, and returns one value for every argument of
#   `forward` after `ctx`, with `None` where there is no gradient.
# - Every floating-point result will require a gradient, except those passed to one call of
#   `ctx.mark_non_differentiable(*tensors)`.
#
# And one trap. A traced graph is specialised to the strides of its examples, but a tangent's
# strides depend on what the caller does next.

# %%
flat = torch.randn(6, requires_grad=True)
folded = flat.view(2, 3)
backward = make_fx(lambda g: torch.autograd.grad(folded, flat, g))(torch.ones(2, 3))
show_code(backward)
try:
    backward(torch.ones(3, 2).t())
except RuntimeError as error:
    print("On a transposed tangent:", str(error)[:68])
else:
    raise AssertionError("The view worked.")

# %% [markdown] minutes=30
# ### Join the halves
#
# `Deferred.apply(op, halves, *operands)` calls the operator once with the forward half, and returns
# the results without the activations. Only the `tracked` ones require a gradient. It saves tensors
# where autograd can see them.
#
# Its backward pass calls the operator once with the backward half, on the arguments that `Halves`
# describes, and gives each gradient to the right operand.
#
# Hint: the backward half gets too many arguments
# It takes tangents for the tracked results only, and the first result need not be one of them.
#
# Hint: "returned an incorrect number of gradients", or a gradient goes to the wrong operand
# `op` and `halves` are arguments too. After those two, position `halves.learnable[k]` gets the
# half's result number `k`, and every other position gets `None`.

# %%
from solutions.higher_order_ops import Deferred

# %% [markdown]
# Nobody wants to derive the halves by hand. We do as `aot_autograd` does, in small: trace a
# **joint** function that runs the forward pass and then asks for gradients, and partition the
# trace.
#
# Two helpers do the plumbing:
#
# - `stand_ins(operands)` opens a block that no outer trace can see, since we may be in the middle
#   of one. It switches PyTorch's dispatch modes off, and a `FakeTensorMode` on, so tensors made
#   inside the block are fake. It gives fake copies, or *twins*, of the operands to work on. A
#   tensor's twin has its shape, strides and `requires_grad`, and an integer is its own twin.
# - `trace_halves` stands for `make_fx` followed by a partitioner. Call it inside that block. Its
#   `joint` returns *all* the results, and the gradients of the learnable operands only. You get the
#   two graphs that `Halves` describes.


# %%
def joint(primals, tangents):
    results = subgraph(*primals)
    return results, torch.autograd.grad(results, primals, tangents)


with stand_ins([x, w]) as twins:
    forward, backward = trace_halves(joint, twins, [torch.empty(4, 2)])
show_code(forward)
show_code(backward)

# %% [markdown]
# The forward half returns the product as its activation, and the backward half is the formula
# above. That joint function had it easy, though: all its operands and results need gradients, and
# we knew the tangent's shape.
#
# What are the backward half's placements? A gradient is laid out like the tensor that it belongs
# to. The tangents belong to the results, and go *in*. The gradients belong to the operands, and
# come *out*. So it seems that the two lists change places, and your rule will take them so. We
# will put that to the test on real ranks. (We give no placements for the saved operands and
# activations, which never leave their rank.)

# %% [markdown] minutes=35
# ### The autograd rule
#
# If `inlining_is_deferred()` is false, inline the subgraph. Results are cloned as in exercise 1.
#
# If it is true, make the `Halves`, and return `Deferred.apply` of them. There is one exception. If no
# result requires a gradient, as under `no_grad`, call the operator below autograd, with the
# subgraph as it is.
#
# - The backward half returns a tensor for each operand that requires a gradient, zeros if need be.
# - The forward half's `meta["placements"]` is the subgraph's.
# - The backward half's is a `Placements` of two tuples. Its `inputs` are the placements of the
#   tracked results, and its `outputs` are those of the learnable operands.
#
# Hint: how do I know which results are tracked, and their shapes?
# Inside `stand_ins`, run the subgraph once on the twins, and look at what comes out. Leave that
# block before you touch the real operands again.
#
# Hint: "does not require grad", or "appears to not have been used"
# Give `torch.autograd.grad` only the tracked results and the learnable primals.
# `materialize_grads=True` gives zeros for one that is not used.
#
# Hint: "view size is not compatible"
# Trace on tangents with the strides that `Deferred` will give them, and not those of the results.

# %%
from solutions.higher_order_ops import run_autograd

# %% [markdown]
# ## Checkpointing
#
# One more layer may turn up. **Selective activation checkpointing** runs a region's forward pass
# again during backward, except for the ops whose results a *policy* says to save. It uses two
# dispatch modes. `RecordingMode` is on in the first run, and stores those results. `ReplayingMode`
# is on in the second, and hands them back without running the op. (Their names in torch, which you
# will see in errors, are `_CachingTorchDispatchMode` and `_CachedTorchDispatchMode`.)
#
# Our `forward_runs` takes one training step through an operator, under
# `torch.utils.checkpoint.checkpoint` with such a policy. It counts the runs of the forward half.

# %%
RULES = "run_eagerly", "run_fake", "run_functional", "run_traced", "Deferred", "run_autograd"

with needs(*RULES):
    op = make_operator(run_eagerly, run_fake, run_functional, run_traced, run_autograd)
    show_failure(lambda: forward_runs(op, CheckpointPolicy.MUST_SAVE, x))

# %% [markdown]
# These modes need to know nothing about subgraphs. They can treat our operator like any op, if only
# the call is brought to them. As in lab 06, a mode takes a call through its method
# `__torch_dispatch__(func, types, args, kwargs)`, and `types` may be empty.
#
# `op.py_impl(SomeMode)(rule)` registers a rule for a class of mode. It is called as
# `rule(mode, subgraph, *operands)`.

# %% [markdown] minutes=10
# ### Put it together
#
# Return a new operator with your five rules, and with rules for both checkpointing modes. Under
# `defer_inlining()`, a step must run the forward half once if the policy for the operator is
# `MUST_SAVE`, and twice if it is `MUST_RECOMPUTE`.
#
# The operator must also work when compiled with dynamic shapes.
#
# Returning PyTorch's own operator, `local_map_hop`, earns nothing.
#
# Hint: it runs twice under `MUST_SAVE`
# If your rule calls the operator, the mode never hears of the call. Let the mode do the calling.
#
# Hint: the checkpoint works, and another case fails
# The other cases try all your rules together, under the real compiler. Start with any earlier check
# that fails.

# %%
from solutions.higher_order_ops import build_local_map

# %% [markdown]
# Here it is under `torch.compile`. Dynamo knows each of PyTorch's own higher-order operators by
# name, and not ours, so `allow_in_graph` tells it to pass the call on unread.

# %%
with needs(*RULES, "build_local_map"):
    op, graphs = build_local_map(), []
    region = torch.compiler.allow_in_graph(lambda x, w: op(subgraph, x, w))
    backend = aot_autograd(fw_compiler=lambda gm, _: graphs.append(gm) or make_boxed_func(gm))
    torch.compiler.reset()
    compiled = torch.compile(lambda x, w: region(x + 1, w), backend=backend)
    with defer_inlining():
        assert compare(lambda x, w: layer(x + 1, w), compiled, [x, w]) is None

    rows = []
    for name, gm in zip(("forward", "backward"), graphs, strict=True):
        print(f"The {name} graph:")
        show_graph(gm)
        [placements] = [node.meta["placements"] for node in calls(gm) if node.target is op]
        rows.append((name, placements.inputs, placements.outputs))
    show_table(["node", "inputs", "outputs"], rows)

# %% [markdown]
# ## On two ranks
#
# The backward node also takes the saved operands and the activation, `getitem_1`, which have no
# placements. Is the table true? Let us ask the real thing. `run_on_ranks` stands for `torchrun` and
# `init_process_group`. It starts two processes that talk through gloo, PyTorch's communication
# library for CPUs. In each, `distribute_tensor` makes a **DTensor**, a local piece with its
# placement, and PyTorch's `local_map` runs our layer on the pieces. Beside it we run your operator
# on the same pieces.
#
# There is a third placement. `Partial()` says that each rank holds one term of a sum, which has yet
# to be added up. For the weight's gradient we try `Replicate()`, as in the table, then `Partial()`,
# and then saying nothing.


# %%
def one_rank(rank):
    mesh, found = init_device_mesh("cpu", (2,)), {}
    claims = {
        "Replicate()": ([Shard(0)], [Replicate()]),
        "Partial()": ([Shard(0)], [Partial()]),
        "its default": None,
    }
    for name, claim in claims.items():
        rows = distribute_tensor(x.detach(), mesh, [Shard(0)]).requires_grad_()
        weight = distribute_tensor(w.detach(), mesh, [Replicate()]).requires_grad_()
        mapped = local_map(
            layer,
            out_placements=([Shard(0)],),
            in_placements=([Shard(0)], [Replicate()]),
            in_grad_placements=claim,
            device_mesh=mesh,
        )
        (gradient,) = torch.autograd.grad(mapped(rows, weight)[0].sum(), weight)
        found[name] = gradient.full_tensor()

    with defer_inlining():
        (result,) = op(subgraph, x.chunk(2)[rank], w)
    return found, *torch.autograd.grad(result.sum(), w)


with needs(*RULES, "build_local_map"):
    op = build_local_map()
    if can_run_ranks() and a_fork_can_run_backward():
        (dtensor, first), (_, second) = run_on_ranks(one_rank)
        (exact,) = torch.autograd.grad(layer(x, w)[0].sum(), w)
        gradients = {f"local_map, with {name}": gradient for name, gradient in dtensor.items()}
        gradients |= {"yours, on rank 0": first, "yours, summed over the ranks": first + second}
        errors = {name: largest_difference(gradient, exact) for name, gradient in gradients.items()}
        show_table(["the weight's gradient from", "error"], [(k, f"{v:.2g}") for k, v in errors.items()])
        assert [error < 1e-5 for error in errors.values()] == [False, True, False, False, True]
        assert torch.allclose(first, dtensor["Replicate()"])
        assert torch.equal(dtensor["its default"], dtensor["Replicate()"])
    else:
        print("This cell needs gloo, and autograd in a forked process. Try it on Linux, or in WSL.")

# %% [markdown]
# Your operator computes just what `local_map` does on each rank. And with the placements simply
# swapped, both give a wrong gradient for the weight, with no error and no warning. `Replicate()` is
# also what `local_map` assumes if you leave `in_grad_placements` out.

# %% [markdown] minutes=5
# ### Why is the swap not enough?
#
# Explain why the weight's gradient is `Partial()` although the weight is `Replicate()`. Why does
# nothing raise an error? For which inputs is the swapped placement right? Four or five sentences
# are enough.

# %%
from solutions.higher_order_ops import why_swapping_is_not_enough

# %% [markdown]
# ## In PyTorch itself
#
# The real operator is in `torch._higher_order_ops.local_map`, with the same rules and its own
# `defer_inlining`. Its fake rule also converts between the shapes of whole tensors and of one
# rank's pieces, and it partitions with the min-cut of lab 08. It does not yet take
# `in_grad_placements`.
#
# Dynamo can trace the function into a subgraph for it, where we used `subgraph_of`. But that is off
# by default, so a plain `torch.compile` of `local_map` never reaches the operator. A planner has to
# switch it on:

# %%
from torch._dynamo.variables.higher_order_ops import LocalMapWrappedHigherOrderVariable as Wrapping

entry = local_map(layer, out_placements=([Shard(0)],)).func  # the function that Dynamo meets
by_default = Wrapping.should_wrap_in_hop(entry)
with Wrapping.enable():
    when_enabled = Wrapping.should_wrap_in_hop(entry)
print(f"Dynamo makes a subgraph by default: {by_default}. When enabled: {when_enabled}.")
assert when_enabled and not by_default

# %% [markdown]
# We left out subgraphs that write to tensors, which the functionalisation rule would have to
# rewrite, and autocast and `vmap`, which are two more layers. Inductor cannot compile a deferred
# node: the planner has to inline it when it is done.
#
# That ends our tour of the compiler's stages. From lab 10 on, you will use them to build a backend
# for a language model.
