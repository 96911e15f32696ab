"""Hidden cases of lab 24."""

import random
from functools import partial

import torch
import torch.nn.functional as F

from course_utils.checks import numerics as visible
from course_utils.checks.numerics import (
    bfloat16,
    classifier,
    draws,
    float16,
    fused,
    fuses_to,
    library_mm,
    normalised,
    rms_norm,
    running_sum,
    token_ids,
    within,
)
from course_utils.harness.inputs import normal

LAB = visible.LAB.copy()
round_fraction = LAB.exercises["round_fraction"]
run_as_fused = LAB.exercises["run_as_fused"]
invariant_sum = LAB.exercises["invariant_sum"]
is_miscompiled = LAB.exercises["is_miscompiled"]
choose_narrow = LAB.exercises["choose_narrow"]


# round_fraction

round_fraction.again(visible.as_bfloat16_does, visible.every_nan_stays_one)


@round_fraction.like(visible.as_bfloat16_does)
def as_float16_does_within_its_range(x):
    x = x + x.sign()
    return x, 10, x.half()


@round_fraction.like(visible.ties)
def whole_numbers_past_256():
    x = torch.randint(256, 1024, (200,)) * 2.0 ** random.randint(-20, 20)
    return x, 7, x.bfloat16()


round_fraction.rule("the nearest number", visible.as_bfloat16_does)
round_fraction.rule("A tie goes", visible.ties)
round_fraction.rule("NaN stays NaN", visible.every_nan_stays_one)


# run_as_fused

run_as_fused.again(visible.a_result_that_is_used_again, visible.float16_too)


@run_as_fused.like(visible.a_chain, fuses_to(lambda a, b: [torch.add((a * b).relu(), -b, alpha=2)]))
def other_pointwise_ops(a, b):
    return [torch.add((a * b).relu(), -b, alpha=2)]


@run_as_fused.like(
    visible.a_product_in_the_middle,
    fuses_to(lambda a, b: [library_mm(library_mm(a, b), a * b - b) * a + b]),
)
def two_products_in_a_row(a, b):
    return [a @ b @ (a * b - b) * a + b]


@run_as_fused.like(
    visible.casts_in_the_program, fuses_to(lambda a, b: [library_mm(a * 0.7, b) * 0.7 * a])
)
def a_cast_before_a_product(a, b):
    scaled = (a.float() * 0.7).bfloat16()
    return [(scaled @ b * 0.7).float() * a]


run_as_fused.rule("Pointwise ops compute in float32", visible.a_chain)
run_as_fused.rule("even if it is stored too", visible.a_result_that_is_used_again)
run_as_fused.rule("is a call of the library", visible.a_product_in_the_middle)
run_as_fused.rule("A cast rounds nothing", visible.casts_in_the_program)
run_as_fused.rule("in bfloat16, float16 or float32", visible.float16_too)


# invariant_sum

invariant_sum.again(visible.a_long_row_of_equal_terms)


@invariant_sum.like(visible.alone_and_in_a_batch, x=normal(200, 777))
def a_large_batch_of_odd_rows(x):
    return x[:3], x[: random.randint(4, 99)], x


@invariant_sum.like(visible.padded_with_zeros, x=normal(16, 3000))
def padding_of_any_length(x):
    x = x[:, : random.randint(1100, 3000)]
    return x, F.pad(x, (0, random.randint(1, 99))), F.pad(x, (0, random.randint(5000, 9000)))


invariant_sum.rule("whatever other rows", visible.alone_and_in_a_batch)
invariant_sum.rule("however many zeros", visible.padded_with_zeros)
invariant_sum.rule("off by at most", visible.a_long_row_of_equal_terms)


# is_miscompiled


@is_miscompiled.like(visible.fewer_roundings, x=float16(64, 64))
def a_gate_fused_in_float16(x):
    def function(x):
        return F.silu(3 * x + 1) * (x - 0.1) + x

    return function, fused(function)


@is_miscompiled.like(visible.eager_loses_every_digit, x=lambda: torch.rand(64, 64).bfloat16() / 32)
def one_minus_a_cosine(x):
    def function(x):
        return 4096 * (1 - x.cos())

    return function, fused(function)


@is_miscompiled.like(visible.eager_loses_every_digit, x=normal(64, 64))
def a_multiply_add_with_one_rounding(x):
    return (
        lambda x: (x + 3000) * (x + 3000) - 9e6,
        lambda x: ((x + 3000).double().square() - 9e6).float(),
    )


@is_miscompiled.like(visible.one_more_rounding, x=bfloat16(64, 64))
def a_division_by_way_of_the_reciprocal(x):
    return lambda x: x / (x.abs() + 1), lambda x: x * (x.abs() + 1).reciprocal()


@is_miscompiled.like(visible.an_ill_conditioned_variance, x=lambda: 1 + torch.rand(2048, 16))
def large_terms_that_cancel_in_another_order(x):
    def terms(x):
        return torch.cat([1e5 * x, x, -1e5 * x.flip(-1)], -1)

    return lambda x: running_sum(terms(x)), lambda x: running_sum(terms(x).flip(-1))


@is_miscompiled.like(visible.eager_is_exactly_right, x=lambda: torch.randint(1, 40, (999,)).half())
def the_root_of_a_perfect_square(x):
    return lambda x: (x * x).sqrt(), lambda x: x * x * (x * x).float().rsqrt().half()


@is_miscompiled.like(visible.only_eager_overflows, x=float16(64, 64))
def infinity_over_infinity_in_eager(x):
    def function(x):
        return (8 * x).exp() / (1 + (8 * x).exp())

    return function, fused(function)


@is_miscompiled.like(visible.nan_and_infinity_on_both_sides)
def masked_scores_and_an_empty_result(x):
    def function(x):
        return (x * 0.3 + x).masked_fill(x < 0, -torch.inf)

    return lambda x: (function(x), x[:0], x > 0), lambda x: (fused(function)(x), x[:0], x > 0)


@is_miscompiled.like(visible.a_model_in_training_mode, x=bfloat16(64, 64), tokens=token_ids)
def a_cache_that_both_write_to(x, tokens):
    return (
        lambda x, tokens: x.mul_(0.3).add_(1)[tokens],
        lambda x, tokens: x.copy_(x.float() * 0.3 + 1)[tokens],
    )


@is_miscompiled.like(visible.a_choice_that_eager_gets_wrong, x=bfloat16(64, 64))
def a_comparison_after_a_rounding(x):
    return lambda x: x + 64 > 64, lambda x: x > 0


@is_miscompiled.like(visible.the_tanh_form_of_gelu, tokens=token_ids)
def another_gelu_inside_a_model(tokens):
    model = classifier().eval()
    return model, lambda tokens: model[3](F.gelu(model[:2](tokens), approximate="tanh"))


@is_miscompiled.like(visible.a_wrong_eps, x=lambda: torch.randn(64, 64).bfloat16() / 1000)
def no_eps_for_small_inputs(x):
    return rms_norm, partial(rms_norm, eps=0)


@is_miscompiled.like(visible.the_last_term_is_dropped, x=normal(16, 2000))
def a_variance_over_n_minus_one(x):
    return lambda x: 1e-6 * x.var(-1, correction=0), lambda x: 1e-6 * x.var(-1)


@is_miscompiled.like(visible.an_accumulator_in_bfloat16, x=normal(64, 64))
def a_product_in_half_precision(x):
    return lambda x: x @ x, lambda x: x.half().float() @ x.half().float()


@is_miscompiled.like(visible.one_wrong_row_among_many, x=float16(512, 256))
def a_single_wrong_element(x):
    place = torch.tensor(random.randrange(x.numel()))
    return torch.tanh, lambda x: x.tanh().put(place, x.take(place).tanh() + 0.06)


@is_miscompiled.like(visible.a_sigmoid_that_overflows, x=float16(64, 64))
def a_square_that_overflows_in_float16(x):
    return lambda x: (100 * x.float()).square().sqrt().half(), lambda x: (100 * x).square().sqrt()


@is_miscompiled.like(visible.a_nan_that_is_hidden)
def a_mask_that_is_only_very_negative(x):
    return lambda x: x.masked_fill(x < 0, -torch.inf), lambda x: x.masked_fill(x < 0, -1e30)


@is_miscompiled.like(visible.a_write_that_is_lost, tokens=token_ids)
def statistics_that_move_twice(tokens):
    model = classifier()
    return model, lambda tokens: [model(tokens), model(tokens)][0]


is_miscompiled.again(
    visible.a_fault_where_eager_overflows,
    visible.a_small_result_beside_a_rough_one,
    visible.an_integer_that_is_off_by_one,
    visible.the_last_cast_is_missing,
)
is_miscompiled.rule(
    "may be far more accurate",
    visible.fewer_roundings,
    visible.eager_loses_every_digit,
    visible.one_more_rounding,
    visible.an_ill_conditioned_variance,
)
is_miscompiled.rule("Where eager happens to be exact", visible.eager_is_exactly_right)
is_miscompiled.rule(
    "A faulty one is",
    visible.the_tanh_form_of_gelu,
    visible.a_wrong_eps,
    visible.the_last_term_is_dropped,
    visible.an_accumulator_in_bfloat16,
    visible.one_wrong_row_among_many,
)
is_miscompiled.rule(
    "has no neighbours",
    visible.nan_and_infinity_on_both_sides,
    visible.a_choice_that_eager_gets_wrong,
    visible.a_sigmoid_that_overflows,
    visible.a_nan_that_is_hidden,
    visible.an_integer_that_is_off_by_one,
)
is_miscompiled.rule(
    "Eager may overflow", visible.only_eager_overflows, visible.a_fault_where_eager_overflows
)
is_miscompiled.rule(
    "Each output stands alone",
    visible.a_small_result_beside_a_rough_one,
    visible.the_last_cast_is_missing,
)
is_miscompiled.rule(
    "What a call writes", visible.a_write_that_is_lost, visible.a_model_in_training_mode
)


# choose_narrow


@choose_narrow.like(
    visible.a_residual_stream,
    within(0.003),
    x=draws(24, 16),
    gate=draws(16, 48),
    up=draws(16, 48),
    down=draws(48, 16),
)
def gated_blocks(x, gate, up, down):
    for _ in range(2):
        h = normalised(x + 1) / 4
        x = x + (F.silu(h @ gate) * (h @ up)) @ down / 8
    return x


@choose_narrow.like(
    visible.attention_written_out,
    within(0.0015),
    t=draws(48, 1),
    rates=draws(1, 32),
    w=draws(32, 8),
)
def waves_of_rising_frequency(t, rates, w):
    total = t * rates
    for octave in (1, 3, 9):
        angle = (t * octave) * rates
        total = total + (angle.sin() + angle.cos() * total.tanh()) / 2
    return normalised(total) @ w


@choose_narrow.like(
    visible.a_norm_of_values_far_from_zero, within(0.0015), x=draws(40, 8), centres=draws(8, 32)
)
def distances_by_expanding_the_square(x, centres):
    total = (x @ centres).sigmoid()
    for shift in (0.5, 1):
        a, b = x + shift, centres + shift
        squared = (a * a).sum(1, keepdim=True) - 2 * (a @ b) + (b * b).sum(0, keepdim=True)
        total = total * 0.5 + (squared / -8).exp() * 4
    return total


choose_narrow.rule("must be at most `budget`")
