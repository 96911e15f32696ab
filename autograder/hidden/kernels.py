"""Hidden cases of lab 15."""

import random

import torch
import torch.nn.functional as F

from course_utils.checks import kernels as visible
from course_utils.checks.kernels import (
    SCALING,
    absorb_in_turn,
    any_lengths,
    attend,
    compiled_with,
    expect_few_loads,
    gelu_call,
    gelu_launch,
    run_cell,
    sequences,
)
from course_utils.harness.expect import expect, expect_close, expect_equal
from course_utils.harness.inputs import wide

LAB = visible.LAB.copy()
count_kernels, hook, gelu_kernel, gelu_op, absorb_tile, attention = LAB.exercises.values()


@count_kernels.like(visible.a_product_between_pointwise_ops)
def three_layers(x, w, b):
    return F.linear(F.gelu(F.linear(F.silu(F.linear(x * 2, w, b)), w)), w, b).tanh()


@count_kernels.like(visible.reductions_and_pointwise_ops)
def a_norm_before_a_product(x, w, b):
    return (F.layer_norm(x, (16,), b).exp() @ w).amax(0).cos().sum()


@count_kernels.like(visible.only_views_between_products)
def batched_products_of_views(x, w):
    return torch.bmm((x @ w).view(2, 8, 16), w.view(2, 16, 8))[0] @ w[:8] @ w


@count_kernels.like(visible.other_library_calls)
def a_convolution_and_a_sort(x, w):
    return F.conv1d(x[None].cos(), w[..., None]).relu().sort().values[0].cumsum(1).sin()


@count_kernels.like(visible.additions_that_join_a_product)
def a_sum_that_joins_before_an_activation(x, w, b):
    return x + ((x + x @ w).relu() @ w + b) @ w


@count_kernels.like(visible.additions_that_do_not_join)
def sums_that_stay_apart(x, w, b):
    y = (x @ w - b) @ w + 0.5
    return torch.bmm((y.view(2, 8, 16) @ w + b), w.view(2, 16, 8)) + b[:8]


hook.again(visible.settings_count_but_not_their_order)


@hook.like(visible.the_pass_runs_inside_inductor)
def two_settings_reach_the_pass(Hook, x, w, b):
    a_hook = Hook(run_cell(SCALING), shift=1, factor=4)
    expect_close(compiled_with(a_hook, F.linear, x, w, b), 4 * x @ w.T + 2 * b, "The result")
    expect_equal(a_hook.rewrites, 1, "rewrites")


@hook.like(visible.an_edit_is_seen_and_a_rerun_is_cached)
def another_setting_misses_the_cache(Hook, x, w, b):
    a_pass = run_cell(SCALING)
    for factor in (2, 5):
        result = compiled_with(Hook(a_pass, factor=factor), F.linear, x, w, b)
        expect_close(result, factor * x @ w.T + b, "The result")


@hook.like(visible.an_edit_is_seen_and_a_rerun_is_cached, visible.ON_ITS_OWN)
def edits_of_other_kinds(Hook):
    edits = ("addmm", "baddbmm"), ("1 + shift", "1 - shift"), ("shift=0", "shift=1"), ("", "")
    uuids = [Hook(run_cell(SCALING.replace(*edit))).uuid() for edit in edits]
    expect(all(uuids.count(uuid) == 1 for uuid in uuids), "Two of the passes share a uuid.")
    expect(Hook(run_cell(SCALING)).uuid() == uuids[-1], "The same source has another uuid.")


gelu_kernel.again(visible.whole_tiles, visible.float16_is_rounded_once)


@gelu_kernel.like(visible.tiles_over_both_edges, x=wide(19, 45), bias=wide(45))
def any_corner(kernel, x, bias):
    height, width = random.randint(9, 15), random.randint(33, 45)
    gelu_launch(kernel, x[:height, :width].clone(), bias[:width].clone(), rows=8, columns=32)
    gelu_launch(kernel, x[:1, :3].clone(), bias[:3].clone(), rows=2, columns=8)


@gelu_kernel.like(visible.a_strided_input, x=wide(16, 48), bias=wide(16))
def slices_and_a_broadcast_row(kernel, x, bias):
    gelu_launch(kernel, x[4:12, 1::3], bias)
    gelu_launch(kernel, x[:1, :16].expand(8, 16), bias)


@gelu_kernel.like(visible.each_element_is_loaded_once, x=wide(16, 16), bias=wide(16))
def tall_tiles(kernel, x, bias):
    run = gelu_launch(kernel, x, bias, rows=8, columns=8)
    expect(run.loads["x_ptr"].max() == 1 and run.loads["bias_ptr"].max() <= 2, "Too many loads.")


gelu_op.again(visible.no_elements, visible.a_bias_that_does_not_fit)


@gelu_op.like(visible.operands_that_are_views, x=wide(12, 6), bias=wide(4, 3))
def slices_and_a_column_for_a_bias(op, x, bias):
    for view in (x[::3, :4], x[:4].T, x.view(3, 4, 6)[..., :4]):
        run = gelu_call(op, view, bias[:, 1])
        expect(run.arguments["x_ptr"].data_ptr() == x.data_ptr(), "x was copied.")


@gelu_op.like(visible.other_ranks, x=wide(2, 3, 2, 5), bias=wide(5))
def four_dimensions_and_one(op, x, bias):
    gelu_call(op, x.transpose(0, 2), bias)
    gelu_call(op, x[1, 2, 0], bias)


@gelu_op.like(visible.a_batch_of_sequences, x=wide(2, 2, 8, 129), bias=wide(129))
def a_grid_that_just_fits_the_rows(op, x, bias):
    expect(gelu_call(op, x, bias).grid[:2] == (2, 3), "The grid is not the smallest.")


absorb_tile.again(visible.three_tiles, visible.scores_far_from_zero)
absorb_tile.again(visible.values_in_float16_on_a_gpu)


@absorb_tile.like(visible.rows_that_have_met_no_key)
def keys_that_come_late_with_low_scores(absorb, scores, values):
    scores[::2, :64] = -torch.inf
    absorb_in_turn(absorb, scores - 200, values)


attention.again(visible.whole_blocks, visible.causal_blocks)
attention.again(visible.float16_attention_compiles_for_a_gpu)


@attention.like(visible.a_last_block_that_is_not_full, qkv=sequences(1, 47, width=32))
def one_position_short_with_large_scores(kernel, qkv):
    qkv[0] *= 10
    attend(kernel, qkv, lengths=[47], causal=False, keys=32)


@attention.like(visible.ragged_lengths, qkv=sequences(3, 41), lengths=any_lengths(2, 40))
def lengths_from_the_seed(kernel, qkv, lengths):
    for causal in (False, True):
        attend(kernel, qkv, [0, *lengths], causal)


@attention.like(visible.blocks_of_unequal_sizes, qkv=sequences(1, 90))
def blocks_four_times_as_large(kernel, qkv):
    attend(kernel, qkv, lengths=[83], causal=True, queries=64, keys=16)
    attend(kernel, qkv, lengths=[90], causal=True, queries=16, keys=64)


@attention.like(visible.no_loads_for_padding, qkv=sequences(2, 70), lengths=any_lengths(2, 45))
def mostly_padding(kernel, qkv, lengths):
    expect_few_loads(attend(kernel, qkv, lengths, causal=True, keys=32))


@attention.like(visible.no_loads_above_the_diagonal, qkv=sequences(1, 80))
def the_diagonal_of_unequal_blocks(kernel, qkv):
    expect_few_loads(attend(kernel, qkv, lengths=[80], causal=True, queries=16, keys=32))
    expect_few_loads(attend(kernel, qkv, lengths=[80], causal=True, queries=32, keys=16))


# Which sentence of the lesson each case tests

count_kernels.rule("`op_name` is in `LIBRARY`", visible.other_library_calls)
count_kernels.rule("`is_view` holds is free", visible.only_views_between_products)
count_kernels.rule(
    "an `aten.add.Tensor` of two tensors",
    visible.additions_that_join_a_product,
    visible.additions_that_do_not_join,
)
count_kernels.rule("between two library calls", visible.a_product_between_pointwise_ops)
count_kernels.rule("a reduction does not end it", visible.reductions_and_pointwise_ops)

hook.rule("the `owning_module` of each graph", visible.the_pass_runs_inside_inductor)
hook.rule(
    "equal uuids exactly when",
    visible.settings_count_but_not_their_order,
    visible.an_edit_is_seen_and_a_rerun_is_cached,
)

gelu_kernel.rule("with any strides", visible.a_strided_input)
gelu_kernel.rule("writes the tile of", visible.whole_tiles, visible.tiles_over_both_edges)
gelu_kernel.rule("all the arithmetic in float32", visible.float16_is_rounded_once)
gelu_kernel.rule("A program loads each element", visible.each_element_is_loaded_once)

gelu_op.rule("the smallest grid that covers", visible.a_batch_of_sequences)
gelu_op.rule("has one dimension or more", visible.other_ranks)
gelu_op.rule("If it is empty", visible.no_elements)
gelu_op.rule("Do not copy `x`", visible.operands_that_are_views)
gelu_op.rule("Raise a `ValueError` unless", visible.a_bias_that_does_not_fit)

absorb_tile.rule("has met no key yet", visible.rows_that_have_met_no_key)
absorb_tile.rule("must compile for a GPU", visible.values_in_float16_on_a_gpu)
absorb_tile.rule(r"\mathrm{top} = \max_j s_j", visible.scores_far_from_zero)
absorb_tile.rule("the old sums shrink", visible.three_tiles)

attention.rule("writes the `QUERIES` rows", visible.whole_blocks)
attention.rule("attends to the real keys", visible.a_last_block_that_is_not_full)
attention.rule("up to its own position", visible.causal_blocks)
attention.rule("The padding of `out` gets zeros", visible.ragged_lengths)
attention.rule("may differ from `QUERIES`", visible.blocks_of_unequal_sizes)
attention.rule("Padding is never loaded", visible.no_loads_for_padding)
attention.rule("only those tiles of keys", visible.no_loads_above_the_diagonal)
attention.rule("must compile for a GPU", visible.float16_attention_compiles_for_a_gpu)
