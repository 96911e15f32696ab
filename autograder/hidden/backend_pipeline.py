"""Hidden cases of lab 10."""

import torch
import torch.nn.functional as F

from course_utils.checks import backend_pipeline as visible
from course_utils.checks.backend_pipeline import replacing, report, unit
from course_utils.harness.expect import expect_equal
from course_utils.harness.inputs import normal
from course_utils.judges.lowered import decoder, rewrites

LAB = visible.LAB.copy()
run_pipeline = LAB.exercises["run_pipeline"]
remove_noops = LAB.exercises["remove_noops"]
sink_views = LAB.exercises["sink_views"]
remove_redundant = LAB.exercises["remove_redundant"]
fuse_swiglu = LAB.exercises["fuse_swiglu"]
fuse_norms = LAB.exercises["fuse_norms"]

LAB.exercises["break_the_order"].again()
run_pipeline.again(visible.the_next_pass_sees_the_new_shapes)


@run_pipeline.like(visible.one_is_switched_off)
def a_switch_for_a_pass_that_is_listed_twice(run_pipeline, gm):
    there, back = replacing("sin", "cos"), replacing("cos", "sin")
    stages = run_pipeline(gm, [back, there, back, there], {"cos to sin": False})
    expected = [("sin to cos", 1, {"sin"}), ("sin to cos", 0, set())]
    expect_equal(report(stages, "name", "rewrites", "erased"), expected, "the stages")


@remove_noops.like(visible.to_a_wider_float_and_back, rewrites(1, convert_element_type=1))
def the_wide_value_is_used_too(x):
    wide = x.double()
    return wide.sum(), wide.float().cos()


@remove_noops.like(visible.the_middle_of_a_chain_is_in_use, rewrites(4, reshape=1, clone=0))
def a_copy_inside_a_chain(x):
    return x.view(-1).clone().view(4, 12).view(6, 8).exp().view(2, -1).sum(1)


@remove_noops.like(visible.to_a_narrower_float_and_back, x=normal(6, 8, dtype=torch.float64))
def a_double_by_way_of_single_precision(x):
    return x.float().double() - x


@remove_noops.like(visible.a_copy_that_is_returned)
def a_piece_of_a_copy_is_returned(x):
    return x.clone().split(2)[1]


@remove_noops.like(visible.a_copy_of_a_wider_float, rewrites(1, convert_element_type=1))
def an_idle_cast_of_a_wider_float(x):
    return x.double().to(torch.float64, copy=True).cos()


@remove_noops.like(visible.from_an_integer_to_a_wider_float, n=lambda: torch.arange(8).int())
def integers_by_way_of_double_precision(n):
    return n.double().int() * 2


@sink_views.like(visible.a_vector_beside_the_view, rewrites(2, mul=(2, 3, 8)), x=normal(2, 3, 8))
def rows_times_a_vector_and_a_scalar(x, w):
    return x.view(6, 8) * w * w.sum()


@sink_views.like(visible.two_views_become_one, rewrites(1, div=(6, 8), reshape=2))
def one_source_viewed_twice(x):
    return x.view(3, 2, 8) / x.view(3, -1, 8), x.view(48).sum()


@sink_views.like(visible.views_that_are_broadcast, y=normal(2, 8))
def a_smaller_view_is_broadcast(x, y):
    return x.view(2, 3, 8) - y.view(2, 1, 8)


@remove_redundant.like(visible.an_integer_and_a_float, b=lambda: torch.rand(6, 8) > 0.5)
def a_truth_value_and_an_integer(b):
    return (b + True).flip(0), (b + 1).flip(0)


@remove_redundant.like(visible.the_two_zeros)
def filled_with_each_zero(x):
    return x.abs() / torch.full((8,), -0.0), x.abs() / torch.full((8,), 0.0)


@remove_redundant.like(visible.two_random_draws)
def two_masks(x):
    return F.dropout(x) * 2 - F.dropout(x)


@remove_redundant.like(visible.a_repeated_chain, rewrites(4, exp=1, neg=1))
def three_copies_of_a_chain(x):
    return x.neg().exp() + x.neg().exp() * x.neg().exp()


@fuse_swiglu.like(
    visible.the_gates_of_the_decoder, rewrites(6, swiglu=6), **decoder(experts=3, length=4)
)
def the_gates_of_the_experts(model, tokens, positions):
    return model(tokens, positions)


@fuse_swiglu.like(visible.in_half_precision)
def the_other_orders_in_half_precision(h, k, f):
    return k * F.silu(h), F.silu(f) * f


@fuse_swiglu.like(visible.a_value_that_is_broadcast, w=normal(6, 1))
def a_gate_that_is_broadcast(x, w):
    return x * F.silu(w)


@fuse_norms.like(visible.the_sum_is_used_again, rewrites(2, add_rms_norm=2, rms_norm=0, add=0))
def one_sum_feeds_the_next(x, y, w):
    first = x + y
    second = w * unit(first, 0.25) + first
    return unit(second, 0.7) * w


@fuse_norms.like(visible.a_weight_that_the_kernel_cannot_take, v=normal(6, 1), u=normal(1))
def a_weight_for_each_row_or_for_all(x, y, v, u):
    return unit(x) * v, u * unit(y)


@fuse_norms.like(visible.tensors_with_no_dimensions)
def one_element_of_each(x, w):
    return w[0] * unit(x[0, 0])


@fuse_norms.like(visible.terms_that_the_kernel_cannot_take, v=normal(1, 8))
def the_first_term_is_broadcast(x, v, w):
    return unit(v + x) * w


# Which sentence of the lesson each case tests

run_pipeline.rule("`switches` maps names of passes", visible.one_is_switched_off)
run_pipeline.rule("After a pass that `changes_shapes`", visible.the_next_pass_sees_the_new_shapes)

remove_noops.rule("A `RESHAPE` of a `RESHAPE`", visible.the_middle_of_a_chain_is_in_use)
remove_noops.rule(
    "A `CAST` of a `CAST`", visible.to_a_wider_float_and_back, visible.to_a_narrower_float_and_back
)
remove_noops.rule("a node that escapes", visible.a_copy_that_is_returned)

sink_views.rule("operands of two dimensions or more", visible.a_vector_beside_the_view)
sink_views.rule("that has the op's shape", visible.views_that_are_broadcast)
sink_views.rule("the sources of those reshapes", visible.two_views_become_one)

remove_redundant.rule("Replace each call that repeats", visible.a_repeated_chain)
remove_redundant.rule(
    "same type, value and sign", visible.an_integer_and_a_float, visible.the_two_zeros
)
remove_redundant.rule("for which `has_effect` holds", visible.two_random_draws)

fuse_swiglu.rule(
    "tensors of one shape", visible.the_gates_of_the_decoder, visible.a_value_that_is_broadcast
)
fuse_swiglu.rule("both orders of the product", visible.in_half_precision)

fuse_norms.rule("as long as a row", visible.a_weight_that_the_kernel_cannot_take)
fuse_norms.rule("both the norm and the sum", visible.the_sum_is_used_again)
fuse_norms.rule("both its terms are tensors", visible.terms_that_the_kernel_cannot_take)

LAB.exercises["break_the_order"].rule(
    "It must come out right", visible.the_wrong_order_changes_the_result
)
remove_noops.rule("An `aten.clone.default` or a `CAST`", visible.a_copy_of_a_wider_float)
remove_noops.rule("whatever no rule covers", visible.from_an_integer_to_a_wider_float)
fuse_norms.rule("as long as a row", visible.tensors_with_no_dimensions)
