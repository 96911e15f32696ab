"""Hidden cases of lab 11."""

import torch
import torch.nn.functional as F

from course_utils.checks import freezing as visible
from course_utils.checks.freezing import finds
from course_utils.harness.expect import expect_equal
from course_utils.harness.inputs import normal, weight
from course_utils.judges.lowered import decoder, frozen, rewrites
from course_utils.serving.kernels import dequantize, quantize, write_cache

LAB = visible.LAB.copy()
predict_kept = LAB.exercises["predict_kept"]
box_frozen = LAB.exercises["box_frozen"]
find_constants = LAB.exercises["find_constants"]
fold_constants = LAB.exercises["fold_constants"]
merge_linears = LAB.exercises["merge_linears"]
lift_quantize = LAB.exercises["lift_quantize"]
combine_quantize = LAB.exercises["combine_quantize"]

box_frozen.again(visible.inside_a_real_backend)


@predict_kept.like(visible.a_buffer_that_is_written)
def part_of_a_buffer_and_an_input_are_written(state, x):
    x.mul_(state.weight)
    write_cache(state.cache, state.total[:1], torch.arange(1))
    return x.sum()


@predict_kept.like(visible.a_view_of_a_weight_is_returned)
def a_piece_of_a_buffer_is_returned(state, x):
    return state.weight.t() + 1, state.cache.split(2)[1].unsqueeze(0), x * state.total


@predict_kept.like(visible.a_number_is_returned)
def a_count_beside_a_tensor(state, x):
    return x + state.cache, (x > state.total).sum().item()


@box_frozen.like(visible.the_kept_inputs_are_passed_on)
def none_or_all_are_kept(box_frozen):
    expect_equal(box_frozen(lambda *kept: kept, [])([1, 2]), (), "the result")
    expect_equal(box_frozen(lambda *kept: kept, [0, 1, 2])([5, 5, 6]), (5, 5, 6), "the result")


@find_constants.like(visible.a_random_draw, finds("full"))
def a_constant_is_dropped_out(x):
    return x * F.dropout(torch.ones(8)).sum()


@find_constants.like(visible.a_table_that_is_too_large, finds("iota", "neg", "cat", allowance=16))
def a_table_right_at_the_limit(x):
    line = torch.arange(16)
    return x * torch.cat([line, -line]).repeat(2).sum()


@find_constants.like(visible.a_table_that_is_returned, finds("full"))
def a_table_is_written_into_an_input(x):
    table = torch.ones(6, 8)
    x.add_(table)
    return table.neg().split(3)[0]


@fold_constants.like(
    visible.the_tables_of_the_decoder,
    rewrites(5, frozen, cos=0, iota=0),
    **decoder(layers=1, experts=3, fused=True, batch=2),
)
def the_tables_beside_a_mixture(model, tokens, positions):
    return model(tokens, positions)


@fold_constants.like(visible.a_weight_that_is_padded, rewrites(2, frozen, calls=2), w=weight(8))
def keywords_and_a_weight_used_as_it_is(x, w):
    return torch.where(torch.arange(8) > 2, x, torch.add(w, torch.ones(8), alpha=3)) * w


@merge_linears.like(
    visible.layers_with_biases, rewrites(2, frozen, addmm=1, mm=1), w=weight(7, 8), b=weight(7)
)
def both_kinds_on_one_input(x, u, v, w, a, b):
    plain = F.linear(x, u) * F.linear(x, v)
    return plain, F.linear(x, w, b).sin(), F.linear(x, v, a).cos()


@merge_linears.like(visible.weights_that_are_not_frozen, rewrites(1, frozen, mm=2), y=normal(8, 4))
def one_of_three_is_not_a_weight(x, y, v, w):
    return F.linear(x, v) * (x @ y) + F.linear(x, w)


@merge_linears.like(visible.a_bias_that_is_not_frozen, y=normal(4))
def a_bias_that_is_an_input(x, y, v, w, a):
    return F.linear(x, w, y) - F.linear(x, v, a)


@merge_linears.like(visible.not_quite_linear_layers)
def a_factor_for_one_bias(x, v, w, a, b):
    return torch.addmm(a, x, v.t(), beta=0.5) * F.linear(x, w, b)


@lift_quantize.like(visible.above_a_chain, rewrites(2, quantize=(1, 6, 1)), x=normal(1, 6, 1))
def two_chains_from_one_tensor(x):
    wide = x.expand(4, 6, 3).transpose(0, 2)
    return quantize(wide, 0.03, 1).int(), quantize(x.squeeze(0).squeeze(), 0.1, -1).int()


@lift_quantize.like(visible.not_above_a_slice, rewrites(1, quantize=(8,)))
def not_above_the_choice_of_a_row(x):
    return quantize(x.t().t()[3].view(2, 4), 0.04, 2).int()


@combine_quantize.like(visible.there_and_back, rewrites(3, quantize=1))
def there_and_back_twice(x):
    q = quantize(x, 0.02, -3)
    for dtype in (torch.float64, torch.float32):
        q = quantize(dequantize(q, 0.02, -3, dtype), 0.02, -3)
    return q.int() + quantize(x, 0.02, -3)


@combine_quantize.like(visible.there_and_back_in_half_precision)
def there_and_back_in_float16(q):
    return quantize(dequantize(q, 1e-8, 0, torch.float16), 1e-8, 0).int()


# Which sentence of the lesson each case tests

predict_kept.rule("that the graph writes to", visible.a_buffer_that_is_written)
predict_kept.rule("returns a view of", visible.a_view_of_a_weight_is_returned)

box_frozen.rule("passed as separate arguments", visible.the_kept_inputs_are_passed_on)
box_frozen.rule("says so with an attribute", visible.inside_a_real_backend)

find_constants.rule(
    "no effect, and does not escape", visible.a_random_draw, visible.a_table_that_is_returned
)
find_constants.rule("at most `allowance` elements more", visible.a_table_that_is_too_large)

fold_constants.rule("Compute the calls that", visible.a_weight_that_is_padded)
fold_constants.rule("a user which is not constant", visible.the_tables_of_the_decoder)

merge_linears.rule("its weight holds a real tensor", visible.weights_that_are_not_frozen)
merge_linears.rule("The bias of an `addmm`", visible.a_bias_that_is_not_frozen)
merge_linears.rule("has no keyword arguments", a_factor_for_one_bias)
merge_linears.rule("that have the same op", both_kinds_on_one_input)

lift_quantize.rule("apply the same views", visible.above_a_chain)
lift_quantize.rule("the ops that keep every element", visible.not_above_a_slice)

combine_quantize.rule(
    "reads a `dequantize` of `q`", visible.there_and_back, visible.there_and_back_in_half_precision
)
predict_kept.rule("may return numbers", visible.a_number_is_returned)
