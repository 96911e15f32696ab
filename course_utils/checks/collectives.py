"""Visible cases of lab 13."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule

from course_utils.graphs import add_call, find_calls, storage_id, tidy
from course_utils.harness.expect import expect, expect_close, expect_equal, expect_error, require
from course_utils.harness.inputs import normal
from course_utils.harness.labs import Judge, Lab, Numbers, Program
from course_utils.judges.lowered import decoder, on_ranks
from course_utils.requirements import Requirement
from course_utils.serving.collectives import all_gather, all_reduce, own_rows, reduce_scatter
from course_utils.serving.decoder import Layer
from course_utils.serving.experts import grouped_mm
from course_utils.serving.kernels import add_rms_norm, rms_norm
from course_utils.serving.simulation import simulate_ranks

LAB = Lab(
    "13_collectives",
    makers={
        **dict.fromkeys(("x", "y", "residual"), normal(6, 8)),
        "w": normal(8),
        "matrix": normal(8, 8),
        "gate_up": normal(8, 24),
        "down": normal(12, 5),
        "bias": normal(5),
        **decoder(flat=True, fused=True),
    },
    requires=(Requirement.LOOPBACK,),  # for the lesson's cells, and the student's own
)
shard_feed_forward = LAB.exercise("shard_feed_forward", points=2)
shard_norms = LAB.exercise("shard_norms", points=3)
add_norm_on_rows = LAB.exercise("add_norm_on_rows", points=2)
shard_add_norms = LAB.exercise("shard_add_norms", points=3)
keep_residual_sharded = LAB.exercise("keep_residual_sharded", points=4)
fuse_matmul_all_reduce = LAB.exercise("fuse_matmul_all_reduce", points=2)
experts_in_parallel = LAB.exercise("experts_in_parallel", points=4)
LAB.question("what_the_pass_assumes", points=2)

STAYS_RIGHT = on_ranks(None)


# shard_feed_forward


def feed_forward(x: Tensor, gate_up: Tensor, down: Tensor, bias: Tensor) -> Tensor:
    gate, up = (x @ gate_up).chunk(2, dim=1)
    return (F.silu(gate) * up) @ down + bias


def expect_the_parts_add_up(shard, x, gate_up, down, bias, ranks: int) -> list:
    expected = feed_forward(x, gate_up, down, bias)
    parts = [shard(gate_up, down, bias, rank, ranks) for rank in range(ranks)]
    wanted = [
        (len(gate_up), gate_up.shape[1] // ranks),
        (len(down) // ranks, len(bias)),
        bias.shape,
    ]
    for part in parts:
        require(isinstance(part, tuple | list), f"Expected three tensors, got {part!r}.")
        expect_equal([tuple(t.shape) for t in part], list(map(tuple, wanted)), "the shapes")
    expect_close(sum(feed_forward(x, *part) for part in parts), expected, "The sum over the ranks")
    expect_close(feed_forward(x, gate_up, down, bias), expected, "Afterwards, the whole layer")
    return parts


@shard_feed_forward.case(weight=2)
def two_ranks_and_no_bias(shard, x, gate_up, down):
    """A hidden unit needs its gate column and its up column, which are in different halves."""
    expect_the_parts_add_up(shard, x, gate_up, down, torch.zeros(5), ranks=2)


@shard_feed_forward.case(weight=2)
def three_ranks_and_a_bias(shard, x, gate_up, down, bias):
    """The ranks' results are summed. How often is the bias then added?"""
    expect_the_parts_add_up(shard, x, gate_up, down, bias, ranks=3)


@shard_feed_forward.case()
def the_parts_are_copies(shard, x, gate_up, down):
    """A view keeps the whole matrix in memory, which is what sharding is meant to avoid."""
    for part in expect_the_parts_add_up(shard, x, gate_up, down, torch.zeros(5), ranks=2):
        kept = {storage_id(part[0]), storage_id(part[1])} & {storage_id(gate_up), storage_id(down)}
        expect(not kept, "A part shares its memory with the whole matrix.")


@shard_feed_forward.case()
def ranks_that_do_not_divide_the_units(shard, gate_up, down, bias):
    """There are 12 hidden units, though `gate_up` has 24 columns."""
    expect_error(ValueError, shard, gate_up, down, bias, 0, 8)


# shard_norms


@shard_norms.case(on_ranks(1, all_reduce=0, all_gather_into_tensor=1, rms_norm=(3, 8)))
def a_norm_of_a_sum(x, w):
    """Scatter, normalise, gather. `erase_collective` removes the old all-reduce."""
    return rms_norm(all_reduce(x), w, 0.1)


@shard_norms.case(on_ranks(2, ranks=3, all_reduce=0, rms_norm=(2, 8)))
def two_norms_on_three_ranks(x, y, w):
    """The first norm's result goes on to the second."""
    first = rms_norm(all_reduce(x), w, 0.1)
    return rms_norm(all_reduce(first * y), w + 1, 0.5)


@shard_norms.case(on_ranks(1, all_reduce=0, all_gather_into_tensor=2), weight=2)
def the_sum_has_other_users(x, w):
    """They get a gather of the scattered sum. One of them stands above the norm."""
    total = all_reduce(x)
    return total.sin(), rms_norm(total, w, 0.1), total


@shard_norms.case(on_ranks(1, all_reduce=4, rms_norm=(3, 32)))
def the_first_norm_of_the_decoder(model, tokens, positions):
    """It follows the embedding, whose sum is also the first residual."""
    return model(tokens, positions)


@shard_norms.case(STAYS_RIGHT, weight=2, x=normal(5, 8))
def five_rows_on_two_ranks(x, w):
    """A reduce-scatter gives every rank as many rows as the others."""
    return rms_norm(all_reduce(x), w, 0.1)


@shard_norms.case(STAYS_RIGHT, x=normal(8))
def a_single_vector(x, w):
    """Its first dimension is the one that the norm averages over. Ask `can_share_rows`."""
    return rms_norm(all_reduce(x), w, 0.1)


@shard_norms.case(STAYS_RIGHT, weight=2)
def a_maximum_instead_of_a_sum(x, residual, w):
    """Look at `reduce_op`. The second norm has no collective above it at all."""
    return rms_norm(all_reduce(x, "max"), w, 0.1), rms_norm(residual, w, 0.1)


# add_norm_on_rows


def on_every_norm(answer, gm: GraphModule, ranks: int) -> int:
    norms = find_calls(gm, add_rms_norm)
    for norm in norms:
        rows = [add_call(norm, own_rows, term, ranks) for term in norm.args[:2]]
        new = answer(norm, *rows, ranks)
        require(norm not in gm.graph.nodes, "The old add_rms_norm is still in the graph.")
        require(new in rows[0].users, f"Expected the new add_rms_norm as the result, got {new!r}.")
    tidy(gm)
    return len(norms)


def gathers(count: int, ranks: int = 2, norms: int = 1, rows: int = 3) -> Judge:
    return on_ranks(norms, ranks, on_every_norm, all_gather_into_tensor=count, getitem=(rows, 8))


@add_norm_on_rows.case(gathers(2))
def both_results_are_used(residual, w):
    """Each `getitem` of the old call gives way to a gather of the new call's."""
    normed, total = add_rms_norm(residual.sin(), residual, w, 0.1)
    return total, normed


@add_norm_on_rows.case(gathers(1))
def only_the_norm_is_used(residual, w):
    """A gather that nothing reads would still be sent."""
    return add_rms_norm(residual.sin(), residual, w, 0.5)[0]


@add_norm_on_rows.case(gathers(1, ranks=3, rows=2))
def only_the_sum_is_used(residual, w):
    """The old call has one user, and it picks result 1."""
    return add_rms_norm(residual.sin(), residual, w, 0.1)[1]


# shard_add_norms


@shard_add_norms.case(on_ranks(1, all_reduce=0, reduce_scatter_tensor=1, own_rows=1))
def a_sum_and_a_residual(x, residual, w):
    """Scatter the one, take `own_rows` of the other, and erase the all-reduce last."""
    return add_rms_norm(all_reduce(x), residual, w, 0.1)


@shard_add_norms.case(on_ranks(1, ranks=3, all_reduce=0, getitem=(2, 8)), weight=2)
def the_sum_comes_second(x, residual, w):
    """Either term may be the all-reduce."""
    return add_rms_norm(residual, all_reduce(x), w, 0.1)


@shard_add_norms.case(on_ranks(1, all_reduce=0, reduce_scatter_tensor=2, own_rows=0))
def both_terms_are_sums(x, y, w):
    """Both are scattered, and that is one norm."""
    return add_rms_norm(all_reduce(x), all_reduce(y), w, 0.1)


@shard_add_norms.case(on_ranks(1, all_reduce=0))
def one_sum_is_both_terms(x, w):
    """It has one user. Scatter it once, and erase it once."""
    total = all_reduce(x)
    return add_rms_norm(total, total, w, 0.1)


@shard_add_norms.case(on_ranks(4, all_reduce=1, reduce_scatter_tensor=4), weight=2)
def the_later_norms_of_the_decoder(model, tokens, positions):
    """The embedding's sum has two users. It is a residual like any other, and is not scattered."""
    return model(tokens, positions)


@shard_add_norms.case(on_ranks(0, all_reduce=1, reduce_scatter_tensor=0))
def the_sum_has_another_user(x, residual, w):
    """That user needs all the rows, so leave this norm alone."""
    total = all_reduce(x)
    return add_rms_norm(total, residual, w, 0.1), total.sin()


@shard_add_norms.case(STAYS_RIGHT, weight=2, x=normal(1, 8), residual=normal(1, 8))
def one_token(x, residual, w):
    """This is what decoding one sequence looks like. Two ranks cannot share one row."""
    return add_rms_norm(all_reduce(x), residual, w, 0.1)


@shard_add_norms.case(STAYS_RIGHT)
def a_maximum_is_added(x, residual, w):
    """Only a sum can be scattered with `add_reduce_scatter`."""
    return add_rms_norm(all_reduce(x, "max"), residual, w, 0.1)


# keep_residual_sharded


def sharded_norm(x, residual, w, eps=0.1, ranks=2):
    """What `shard_add_norms` makes of `add_rms_norm(all_reduce(x), residual, w, eps)`."""
    normed, total = add_rms_norm(reduce_scatter(x, ranks), own_rows(residual, ranks), w, eps)
    return all_gather(normed, ranks), all_gather(total, ranks)


class HalfWayLayer(Layer):
    """A layer in which only the norm after attention has been sharded."""

    def forward(self, x, residual, positions):
        x, residual = self.attention_norm(x, residual, x.shape)
        x = self.attention(x, positions)
        x, residual = sharded_norm(x, residual, self.ffn_norm.weight, self.ffn_norm.eps)
        return self.ffn(x) if self.design.experts else all_reduce(self.ffn(x)), residual


def half_way(**settings) -> dict[str, Any]:
    return decoder(variant=HalfWayLayer, flat=True, fused=True, **settings)


@keep_residual_sharded.case(on_ranks(1, all_gather_into_tensor=3, own_rows=1))
def two_sharded_norms_in_a_row(x, y, residual, w):
    """The first norm's sum is gathered, only for the second to take its own rows of it again."""
    normed, residual = sharded_norm(x, residual, w)
    return sharded_norm(normed * y, residual, w)


@keep_residual_sharded.case(on_ranks(1, all_gather_into_tensor=0, own_rows=0), weight=2)
def both_terms_are_rows_of_gathers(x, y, w):
    """That is one norm. One of the terms has another user, which can read the input too."""
    first, second = own_rows(all_gather(x, 2), 2), own_rows(all_gather(y, 2), 2)
    return add_rms_norm(first, second, w, 0.1), second.sin()


@keep_residual_sharded.case(on_ranks(1, all_gather_into_tensor=4, own_rows=1), weight=2)
def the_gathered_residual_is_returned_too(x, y, residual, w):
    """The second norm can still read the rows directly, but the gather has to stay."""
    normed, residual = sharded_norm(x, residual, w)
    return sharded_norm(normed * y, residual, w), residual


@keep_residual_sharded.case(on_ranks(1, all_gather_into_tensor=2, getitem=(3, 8)), weight=2)
def a_later_norm_with_no_all_reduce(x, residual, w):
    """It reads the gather itself. Move it onto the rows, with `own_rows` of its other term."""
    normed, residual = sharded_norm(x, residual, w)
    return add_rms_norm(normed.sin(), residual, w, 0.1)[0]


@keep_residual_sharded.case(on_ranks(2, 3, all_gather_into_tensor=3, getitem=(2, 8)), weight=2)
def one_rewrite_makes_the_next(x, residual, w):
    """Go in the graph's order. Here the residual is the first term."""
    normed, residual = sharded_norm(x, residual, w, ranks=3)
    normed, residual = add_rms_norm(residual, normed.sin(), w, 0.1)
    return add_rms_norm(residual, normed.cos(), w, 0.1)[0]


@keep_residual_sharded.case(on_ranks(3, all_gather_into_tensor=4), weight=2, **half_way(experts=3))
def the_residuals_of_a_mixture_of_experts(model, tokens, positions):
    """Every rank has all the experts, so no all-reduce follows them."""
    return model(tokens, positions)


@keep_residual_sharded.case(on_ranks(0, all_gather_into_tensor=2))
def a_whole_norm_of_a_gather_with_another_user(x, residual, w):
    """The gather would stay, and moving the norm would add another."""
    normed, residual = sharded_norm(x, residual, w)
    return add_rms_norm(normed.sin(), residual, w, 0.1)[0], residual.cos()


@keep_residual_sharded.case(STAYS_RIGHT, x=normal(4))
def a_gathered_vector(x, w):
    """Each rank's part of it is not a row."""
    return add_rms_norm(all_gather(x, 2), w.sin(), w, 0.1)


# fuse_matmul_all_reduce

fuses = partial(on_ranks, call=lambda answer, gm, ranks: answer(gm))


@fuse_matmul_all_reduce.case(fuses(1, matmul_all_reduce=1, mm=0, all_reduce=0))
def a_product_and_its_sum(x, matrix):
    """The fused op includes the wait. The sum may have any number of users."""
    total = all_reduce(x @ matrix)
    return total, total.sin()


@fuse_matmul_all_reduce.case(fuses(4, matmul_all_reduce=4, all_reduce=1), **decoder(1, flat=True))
def one_step_of_decoding(model, tokens, positions):
    """The embedding's all-reduce follows no product."""
    return model(tokens, positions)


@fuse_matmul_all_reduce.case(fuses(0, matmul_all_reduce=0), weight=2)
def the_product_has_another_user(x, matrix):
    """It would be computed twice."""
    product = x @ matrix
    return all_reduce(product), product.sin()


@fuse_matmul_all_reduce.case(fuses(None), weight=2)
def a_maximum_or_a_product_with_a_bias(x, matrix, w):
    """The kernel sums, and has no bias."""
    return all_reduce(x @ matrix, "max"), all_reduce(F.linear(x, matrix, w))


# experts_in_parallel


def _serves(answer, program: Program) -> Numbers:
    counts = torch.tensor(program.function(*program.args))
    ranks, experts = counts.shape
    rows = [torch.randn(int(own.sum()), 4) for own in counts]
    weights, batches = torch.randn(experts, 4, 3), []

    def one_rank(rank: int) -> Tensor:
        def run_own_experts(given: Tensor, sizes: Tensor) -> Tensor:
            batches.append(rank)
            return grouped_mm(given, list(weights.chunk(ranks)[rank]), sizes)

        return answer(rows[rank].clone(), counts[rank].clone(), run_own_experts, ranks)

    results, sent = simulate_ranks(one_rank, ranks)
    for rank in range(ranks):
        expected = grouped_mm(rows[rank], list(weights), counts[rank])
        expect_close(results[rank], expected, f"The result on rank {rank}")
    expect_equal(sorted(batches), list(range(ranks)), "the ranks that called run_own_experts")
    by_rank = counts.view(ranks, ranks, -1).sum(2).fill_diagonal_(0)
    most = (16 * by_rank.sum(1) + 12 * by_rank.sum(0) + 8 * experts * (ranks - 1)).tolist()
    is_thrifty = all(a <= b for a, b in zip(sent, most, strict=True))
    expect(is_thrifty, f"The ranks sent {sent} bytes, where {most} are enough.")
    return {}


SERVES = Judge(
    _serves, caption="This gives the `counts` of each rank. Rows have 4 columns, and results 3."
)


@experts_in_parallel.case(SERVES)
def one_expert_on_each_rank():
    """First tell each rank how many rows to expect. On the way back, the two lists swap."""
    return [[3, 1], [2, 4]]


@experts_in_parallel.case(SERVES, weight=3)
def two_experts_on_each_rank():
    """The rows arrive sorted by their sender. Sort them by expert, and undo that afterwards."""
    return [[2, 1, 3, 1], [1, 4, 2, 2]]


@experts_in_parallel.case(SERVES, weight=2)
def three_ranks_and_empty_experts():
    """The last expert of a rank may have no rows, and still has a count."""
    return [[1, 0, 2, 1, 0, 0], [0, 0, 1, 3, 2, 0], [2, 0, 0, 1, 1, 0]]


@experts_in_parallel.case(SERVES)
def a_rank_with_nothing_to_do():
    """It still has to take part in every collective, or the others would wait for ever."""
    return [[2, 3, 0, 0], [0, 0, 0, 0]]
