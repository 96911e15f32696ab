"""Lab 09: an operator that carries a subgraph, and its placements, through the compiler."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import track_tensor_tree

from course_utils.graphs import storage_id
from course_utils.labs.higher_order_ops import (
    Halves,
    Operator,
    Placements,
    inlining_is_deferred,
    make_operator,
    stand_ins,
    trace_halves,
)
from course_utils.torch_private import (
    RecordingMode,
    ReplayingMode,
    below_autograd,
    save_values_for_backward,
    saved_values,
)

Tensors = tuple[Tensor, ...]


def run_eagerly(op: Operator, subgraph: GraphModule, *operands: Any) -> Tensors:
    """Run the subgraph. No result shares memory with an operand or with another result."""
    taken = {storage_id(value) for value in operands if isinstance(value, Tensor)}
    results = []
    for result in subgraph(*operands):
        # The layers above take each result for a new tensor, and would miss a write through it.
        results.append(result.clone() if storage_id(result) in taken else result)
        taken.add(storage_id(result))
    return tuple(results)


def run_fake(op: Operator, mode: Any, subgraph: GraphModule, *operands: Any) -> Tensors:
    """Fake tensors that describe what `run_eagerly` would return."""
    with mode:  # or an op with no tensor argument, such as `arange`, would make a real tensor
        return run_eagerly(op, subgraph, *operands)


def run_functional(op: Operator, ctx: Any, subgraph: GraphModule, *operands: Any) -> Tensors:
    """Call the operator on the operands' current values, and wrap its results."""
    plain = ctx.unwrap_tensors(operands)
    with ctx.redispatch_to_next():
        return ctx.wrap_tensors(op(subgraph, *plain))


def run_traced(op: Operator, mode: Any, subgraph: GraphModule, *operands: Any) -> Tensors:
    """Record one node that calls the operator, with the placements in its meta."""
    tracer = mode.tracer
    tracer.root.register_module(tracer.get_fresh_qualname("subgraph"), subgraph)
    args = (subgraph, *map(tracer.unwrap_proxy, operands))
    proxy = tracer.create_proxy("call_function", op, args, {})
    proxy.node.meta["placements"] = subgraph.meta["placements"]
    return track_tensor_tree(op(subgraph, *operands), proxy, constant=None, tracer=tracer)


class Deferred(torch.autograd.Function):
    """Runs each of the two halves as one call of the operator."""

    @staticmethod
    def forward(ctx: Any, op: Operator, halves: Halves, *operands: Any) -> Tensors:
        """Return the results, and save what the backward half will need."""
        with below_autograd():
            values = op(halves.forward, *operands)
        results, activations = values[: halves.results], values[halves.results :]
        save_values_for_backward(ctx, [*operands, *activations])
        ctx.op, ctx.halves, ctx.operand_count = op, halves, len(operands)
        untracked = [result for i, result in enumerate(results) if i not in halves.tracked]
        ctx.mark_non_differentiable(*untracked)  # in one call, since a second would undo the first
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Return a gradient, or None, for each argument of `forward` after `ctx`."""
        # The backward half was traced on contiguous tangents, and may take views that need that.
        tangents = [grads[index].contiguous() for index in ctx.halves.tracked]
        saved = saved_values(ctx)
        with below_autograd():
            gradients = ctx.op(ctx.halves.backward, *saved, *tangents)
        by_position = dict(zip(ctx.halves.learnable, gradients, strict=True))
        for_operands = [by_position.get(index) for index in range(ctx.operand_count)]
        return None, None, *for_operands


def run_autograd(op: Operator, subgraph: GraphModule, *operands: Any) -> Tensors:
    """Inline the subgraph, unless that is deferred. Then run it through `Deferred`."""
    if not inlining_is_deferred():
        return run_eagerly(op, subgraph, *operands)

    def needing_gradients(values: Any) -> list[int]:
        return [i for i, value in enumerate(values) if getattr(value, "requires_grad", False)]

    def joint(primals: list[Any], tangents: list[Tensor]) -> tuple[Tensors, Tensors]:
        results = subgraph(*primals)
        ends = [results[i] for i in tracked]
        starts = [primals[i] for i in learnable]
        return results, torch.autograd.grad(ends, starts, tangents, materialize_grads=True)

    with stand_ins(operands) as twins:
        examples = run_eagerly(op, subgraph, *twins)
        tracked, learnable = needing_gradients(examples), needing_gradients(twins)
        # Contiguous, whatever the results' strides, because `Deferred` will pass them so.
        tangents = [examples[i].new_empty(examples[i].shape) for i in tracked]
        graphs = trace_halves(joint, twins, tangents) if tracked else None
    if graphs is None:  # there is no backward half, but to inline would lose the placements
        with below_autograd():
            return op(subgraph, *operands)

    forward, backward = graphs
    given = subgraph.meta["placements"]
    forward.meta["placements"] = given
    backward.meta["placements"] = Placements(
        inputs=tuple(given.outputs[i] for i in tracked),
        outputs=tuple(given.inputs[i] for i in learnable),
    )
    halves = Halves(forward, backward, len(examples), tracked, learnable)
    return Deferred.apply(op, halves, *operands)


def build_local_map() -> Operator:
    """A new operator with all five rules, which selective checkpointing treats as one op."""
    op = make_operator(run_eagerly, run_fake, run_functional, run_traced, run_autograd)

    def ask_the_mode(mode: Any, *args: Any) -> Tensors:
        return mode.__torch_dispatch__(op, (), args, {})

    for mode_class in (RecordingMode, ReplayingMode):
        op.py_impl(mode_class)(ask_the_mode)
    return op


why_swapping_is_not_enough = """
Each rank multiplies its own rows of the batch by the whole weight, so the gradient that it
computes for the weight covers only those rows. The true gradient is the sum over the ranks, which
is what Partial says. Swapping copies Replicate from the input, and so claims that each rank
already has the whole gradient. Nothing raises, because a partial gradient has the right shape and
dtype, and a placement is only a label that nobody can test without communicating. The swap is
right for a sharded input, whose rank sees all that depends on its shard, and for a replicated one
if all the inputs are.
"""

why_swapping_is_not_enough_rubric = [
    "Says that each rank's gradient covers only its own rows of the batch.",
    "Says that the true gradient is the sum over the ranks.",
    "Explains the silence: shape and dtype are right, and a placement is only a label.",
    "Says that the swap is right for a sharded input.",
]
