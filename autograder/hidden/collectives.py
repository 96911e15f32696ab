"""Hidden cases of lab 13."""

import random

from course_utils.checks import collectives as visible
from course_utils.checks.collectives import expect_the_parts_add_up, fuses, gathers, half_way
from course_utils.harness.inputs import normal
from course_utils.judges.lowered import decoder, on_ranks
from course_utils.serving.collectives import all_gather, all_reduce
from course_utils.serving.kernels import add_rms_norm, rms_norm

LAB = visible.LAB.copy()
shard_feed_forward = LAB.exercises["shard_feed_forward"]
shard_norms = LAB.exercises["shard_norms"]
add_norm_on_rows = LAB.exercises["add_norm_on_rows"]
shard_add_norms = LAB.exercises["shard_add_norms"]
keep_residual_sharded = LAB.exercises["keep_residual_sharded"]
fuse_matmul_all_reduce = LAB.exercises["fuse_matmul_all_reduce"]
experts_in_parallel = LAB.exercises["experts_in_parallel"]


@shard_feed_forward.like(visible.three_ranks_and_a_bias, gate_up=normal(8, 8), down=normal(4, 5))
def one_unit_for_each_rank_or_one_rank_for_all(shard, x, gate_up, down, bias):
    expect_the_parts_add_up(shard, x, gate_up, down, bias, ranks=4)
    expect_the_parts_add_up(shard, x, gate_up, down, bias, ranks=1)


@shard_norms.like(visible.a_norm_of_a_sum, on_ranks(1, rms_norm=(2, 3, 8)), x=normal(4, 3, 8))
def a_batch_and_a_weight_that_comes_late(x, w):
    total = all_reduce(x.sin())
    return rms_norm(total, w.exp(), 2.0)


@shard_norms.like(visible.five_rows_on_two_ranks, on_ranks(None, ranks=3), x=normal(4, 8))
def four_rows_on_three_ranks(x, w):
    return rms_norm(all_reduce(x), w, 0.1)


@shard_norms.like(visible.the_sum_has_other_users, on_ranks(1, all_reduce=0))
def the_weight_is_made_from_the_sum(x):
    total = all_reduce(x)
    return rms_norm(total, total.mean(0), 0.1)


@add_norm_on_rows.like(visible.both_results_are_used, gathers(3, norms=2))
def one_feeds_the_other(residual, w):
    normed, total = add_rms_norm(residual.cos(), residual, w, 0.3)
    return add_rms_norm(normed, total, w.sin(), 3.0)[0]


@shard_add_norms.like(
    visible.the_later_norms_of_the_decoder,
    on_ranks(2, all_reduce=1, reduce_scatter_tensor=2),
    **decoder(3, batch=2, experts=3, flat=True, fused=True),
)
def the_norms_after_attention_in_a_mixture(model, tokens, positions):
    return model(tokens, positions)


@shard_add_norms.like(visible.both_terms_are_sums, on_ranks(1, all_reduce=1, own_rows=1))
def a_maximum_and_a_sum(x, y, w):
    return add_rms_norm(all_reduce(x, "max"), all_reduce(y), w, 0.1)


@shard_add_norms.like(visible.one_token, on_ranks(None, 4), x=normal(6, 8), residual=normal(6, 8))
def six_rows_on_four_ranks(x, residual, w):
    return add_rms_norm(residual, all_reduce(x), w, 0.1)


@keep_residual_sharded.like(
    visible.the_residuals_of_a_mixture_of_experts,
    on_ranks(3, all_gather_into_tensor=4),
    **half_way(length=4),
)
def the_residuals_of_a_dense_decoder(model, tokens, positions):
    return model(tokens, positions)


@keep_residual_sharded.like(
    visible.a_later_norm_with_no_all_reduce,
    on_ranks(1, all_gather_into_tensor=1, own_rows=0),
    x=normal(3, 8),
    y=normal(3, 8),
)
def both_terms_are_gathered(x, y, w):
    return add_rms_norm(all_gather(x, 2), all_gather(y, 2), w, 0.1)[0]


@fuse_matmul_all_reduce.like(visible.a_product_and_its_sum, fuses(2, 3, mm=0), x=normal(5, 8))
def two_in_a_row_with_odd_rows(x, matrix):
    return all_reduce(all_reduce(x @ matrix).sin() @ matrix.t())


@fuse_matmul_all_reduce.like(visible.a_product_and_its_sum, fuses(2, mm=0, all_reduce=0))
def two_side_by_side(x, y, matrix):
    first, second = x @ matrix, y @ matrix
    return all_reduce(second) * all_reduce(first)


@fuse_matmul_all_reduce.like(visible.a_maximum_or_a_product_with_a_bias)
def a_product_is_gathered_or_transposed(x, matrix):
    return all_gather(x @ matrix, 2), all_reduce((x @ matrix.t()).t().contiguous())


@experts_in_parallel.like(visible.two_experts_on_each_rank)
def three_experts_on_each_of_two_ranks():
    return [[random.randint(1, 5) for _ in range(6)] for _ in range(2)]


@experts_in_parallel.like(visible.three_ranks_and_empty_experts)
def four_ranks_with_many_empty_experts():
    return [[random.choice((0, 0, 1, 20)) for _ in range(8)] for _ in range(4)]


# Which sentence of the lesson each case tests

shard_feed_forward.rule("the ranks' results add up", visible.three_ranks_and_a_bias)

shard_norms.rule(
    "each `rms_norm` of an all-reduce", visible.a_norm_of_a_sum, visible.five_rows_on_two_ranks
)
shard_norms.rule("the all-reduce has other users", visible.the_sum_has_other_users)

add_norm_on_rows.rule("each result of the old call", visible.both_results_are_used)

shard_add_norms.rule(
    "*scatterable* if it is",
    visible.the_later_norms_of_the_decoder,
    visible.one_token,
    a_maximum_and_a_sum,
)

keep_residual_sharded.rule(
    "If either term is an all-gather", visible.a_later_norm_with_no_all_reduce
)
keep_residual_sharded.rule("with that gather's input", the_residuals_of_a_dense_decoder)

fuse_matmul_all_reduce.rule(
    "Replace each all-reduced",
    visible.a_product_and_its_sum,
    visible.a_maximum_or_a_product_with_a_bias,
)

experts_in_parallel.rule(
    "wants their rows sorted by expert",
    visible.two_experts_on_each_rank,
    visible.three_ranks_and_empty_experts,
)
