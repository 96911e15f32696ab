"""Lab 13: one model on several ranks, and the passes that rearrange what they send."""

import operator
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from course_utils.graphs import add_call, arguments, aten, find_calls, is_call, source_of, tidy
from course_utils.labs.collectives import (
    add_all_gather,
    add_reduce_scatter,
    can_share_rows,
    erase_collective,
    started_by,
)
from course_utils.serving.collectives import (
    ALL_GATHER,
    ALL_REDUCE,
    WAIT,
    WORLD,
    all_to_all,
    matmul_all_reduce,
    own_rows,
)
from course_utils.serving.kernels import add_rms_norm, rms_norm


def shard_feed_forward(
    gate_up: Tensor, down: Tensor, bias: Tensor, rank: int, ranks: int
) -> tuple[Tensor, Tensor, Tensor]:
    """This rank's `gate_up`, `down` and `bias`. The ranks' results add up to the whole layer's."""
    if len(down) % ranks:
        raise ValueError(f"{len(down)} hidden units cannot be shared among {ranks} ranks.")
    # A hidden unit has a column in each half, and both must go to the same rank.
    halves = [half.chunk(ranks, dim=1)[rank] for half in gate_up.chunk(2, dim=1)]
    own_down = down.chunk(ranks)[rank].clone()
    # The ranks' results are added up, and the bias must be in that sum only once.
    own_bias = bias.clone() if rank == 0 else torch.zeros_like(bias)
    return torch.cat(halves, dim=1), own_down, own_bias


def shard_norms(gm: GraphModule, ranks: int) -> int:
    """Normalise only this rank's rows of an all-reduced sum. Return the number of norms."""
    count = 0
    for norm in find_calls(gm, rms_norm):
        total, weight, eps = arguments(norm).values()
        given = started_by(total, ALL_REDUCE)
        # The reduce-scatter adds, so it can stand in for no other reduction.
        if not given or given["reduce_op"] != "sum":
            continue
        # Each rank must get the same number of whole rows, since a norm needs all of a row.
        if not can_share_rows(total, ranks):
            continue
        rows = add_reduce_scatter(total, given["input"], ranks)
        normed = add_call(norm, rms_norm, rows, weight, eps)
        norm.replace_all_uses_with(add_all_gather(norm, normed, ranks))
        gm.graph.erase_node(norm)  # or it would count as another user of the sum
        if total.users:
            total.replace_all_uses_with(add_all_gather(total, rows, ranks))
        erase_collective(total)
        count += 1
    tidy(gm)
    return count


def add_norm_on_rows(norm: Node, x_rows: Node, residual_rows: Node, ranks: int) -> Node:
    """Replace an `add_rms_norm` with one on this rank's rows, and gather the results in use."""
    both = add_call(norm, add_rms_norm, x_rows, residual_rows, *norm.args[2:])
    # Only the results in use: `tidy` would keep a spare gather, and it would send its bytes.
    for old in list(norm.users):
        rows = add_call(norm, operator.getitem, both, old.args[1])
        old.replace_all_uses_with(add_all_gather(norm, rows, ranks))
        norm.graph.erase_node(old)
    norm.graph.erase_node(norm)
    return both


def shard_add_norms(gm: GraphModule, ranks: int) -> int:
    """Shard each `add_rms_norm` of an all-reduced sum, and return how many there were."""
    count = 0
    for norm in find_calls(gm, add_rms_norm):
        x, residual, *_ = arguments(norm).values()
        rows = {}
        terms = dict.fromkeys((x, residual))  # they may be one node, to be scattered only once
        for term in terms:
            given = started_by(term, ALL_REDUCE)
            # The reduce-scatter adds, so it can stand in for no other reduction.
            if not given or given["reduce_op"] != "sum":
                continue
            # Another user would still need the whole sum.
            is_private = len(term.users) == 1
            # Each rank must get the same number of whole rows, since a norm needs all of a row.
            if is_private and can_share_rows(term, ranks):
                rows[term] = add_reduce_scatter(term, given["input"], ranks)
        scattered = list(rows)
        if not scattered:
            continue
        for term in (x, residual):
            if term not in scattered:
                rows[term] = add_call(norm, own_rows, term, ranks)
        add_norm_on_rows(norm, rows[x], rows[residual], ranks)
        for term in scattered:
            erase_collective(term)
        count += 1
    tidy(gm)
    return count


def keep_residual_sharded(gm: GraphModule, ranks: int) -> int:
    """Let each `add_rms_norm` read rows from before their gather. Return how many change."""

    def is_private_gather(node: Node) -> bool:
        # A gather with another user has to stay, so moving the norm would only add traffic.
        return started_by(node, ALL_GATHER) is not None and len(node.users) == 1

    def undoes_a_gather(node: Node) -> bool:
        return is_call(node, own_rows) and started_by(source_of(node), ALL_GATHER) is not None

    count = 0
    for norm in find_calls(gm, add_rms_norm):
        x, residual, *_ = arguments(norm).values()
        reads_a_gather = is_private_gather(x) or is_private_gather(residual)
        # A vector is a single row, and a norm of a part of it would be wrong.
        if reads_a_gather and can_share_rows(x, ranks):
            x = add_call(norm, own_rows, x, ranks)
            residual = add_call(norm, own_rows, residual, ranks)
            add_norm_on_rows(norm, x, residual, ranks)
        terms = dict.fromkeys((x, residual))  # they may be one node, to be erased only once
        round_trips = [term for term in terms if undoes_a_gather(term)]
        for term in round_trips:
            wait = source_of(term)
            gather = source_of(wait)
            term.replace_all_uses_with(source_of(gather))
            gm.graph.erase_node(term)
            if not wait.users:
                erase_collective(wait)
        if round_trips:
            count += 1
    tidy(gm)
    return count


def fuse_matmul_all_reduce(gm: GraphModule) -> int:
    """Fuse each product that is only all-reduced with that sum. Return how many there were."""
    count = 0
    for total in find_calls(gm, WAIT):
        given = started_by(total, ALL_REDUCE)
        # The fused op adds, so it can stand in for no other reduction.
        if not given or given["reduce_op"] != "sum":
            continue
        product = given["input"]
        # Another user would need this rank's own product, which the fused op does not return.
        if is_call(product, aten.mm.default) and len(product.users) == 1:
            total.replace_all_uses_with(add_call(total, matmul_all_reduce, *product.args, WORLD))
            erase_collective(total)
            count += 1
    tidy(gm)
    return count


def experts_in_parallel(
    rows: Tensor, counts: Tensor, run_own_experts: Callable[[Tensor, Tensor], Tensor], ranks: int
) -> Tensor:
    """Have each row worked on by the rank that holds its expert. Return the results in order."""
    outgoing = counts.view(ranks, -1)
    # The counts go first, since a rank must know how many rows it will receive.
    incoming = all_to_all(outgoing, [1] * ranks, [1] * ranks)
    send, receive = outgoing.sum(1).tolist(), incoming.sum(1).tolist()
    arrived = all_to_all(rows, send, receive)
    # They arrive sorted by sender first, and the experts want them sorted by expert.
    expert_of_run = torch.arange(incoming.shape[1]).repeat(ranks)
    expert_of_row = expert_of_run.repeat_interleave(incoming.flatten())
    order = expert_of_row.argsort(stable=True)
    results = run_own_experts(arrived[order], incoming.sum(0))
    as_arrived = results[order.argsort()]
    return all_to_all(as_arrived, receive, send)


what_the_pass_assumes = """
They assume that the norm's weight and the residual are the same on every rank. Before the rewrite,
a rank normalises all the rows with its own weight and its own residual. Afterwards most of its
rows were computed by other ranks, with theirs. A rank's graph cannot show this: both are inputs,
or come from inputs, and the compiler never sees another rank's values. A model that kept a
different residual on each rank would get wrong numbers and no error. So the user has to ask for
the pass, or tensors must carry their placement in their type, as a DTensor does.
"""

what_the_pass_assumes_rubric = [
    "Says that the norm's weight, or the residual, must be the same on every rank.",
    "Gives the reason: after the rewrite, other ranks compute most of a rank's rows.",
    "Says that a pass sees one rank's graph, and never another rank's values.",
    "Proposes a remedy, such as an option that the user sets, or placements in the tensors' types.",
]
