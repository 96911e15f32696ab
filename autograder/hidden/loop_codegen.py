"""Hidden cases of lab 21."""

import math

import torch
import torch.nn.functional as F

from course_utils.checks import loop_codegen as visible
from course_utils.checks.loop_codegen import (
    apply,
    compiling,
    computes,
    costs_at_most,
    fills,
    generates,
    load,
)
from course_utils.harness.expect import expect_error
from course_utils.loops.bodies import Reduce

LAB = visible.LAB.copy()
offset_of = LAB.exercises["offset_of"]
lower_node = LAB.exercises["lower_node"]
choose_stored = LAB.exercises["choose_stored"]
emit_value = LAB.exercises["emit_value"]
emit_kernel = LAB.exercises["emit_kernel"]
compile_c = LAB.exercises["compile_c"]
generate_kernels = LAB.exercises["generate_kernels"]


@offset_of.like(visible.a_transposed_slice)
def three_dimensions_in_another_order(batch):
    return batch[:, 1:].permute(2, 0, 1), ("i2", "r1", "i0")


@offset_of.like(visible.an_expanded_column)
def an_expanded_row(bias):
    return bias.expand(3, 6), ("i0", "i1")


@offset_of.like(visible.no_dimensions)
def every_entry_is_zero(x):
    return x[2:3, 4:5], (0, 0)


@lower_node.like(visible.a_column_is_broadcast)
def both_operands_are_broadcast(column, bias, batch):
    return column * bias - batch


@lower_node.like(visible.an_operand_with_no_dimensions)
def a_scalar_from_a_reduction(bias):
    return bias / bias.abs().sum(0)


@lower_node.like(visible.a_mean_that_keeps_its_dimension)
def a_norm_of_a_batch(batch, bias):
    return F.layer_norm(batch, (6,), bias, bias)


@lower_node.like(visible.a_sum_of_each_row)
def the_mean_of_rows_of_one(column):
    return column.mean(1).exp()


@choose_stored.like(visible.a_product_and_a_view, costs_at_most(384))
def a_result_that_is_also_read(x):
    y = x.sin()
    return y, y.cos() + y


@choose_stored.like(visible.many_users_in_one_kernel, costs_at_most(408))
def a_norm_is_one_kernel(batch, bias):
    return F.layer_norm(batch.sin(), (6,), bias, bias)


@choose_stored.like(visible.users_in_two_kernels, costs_at_most(672))
def a_user_on_each_side_of_a_product(x, square):
    y = x.exp()
    return ((-y) @ square + 1) * y.sin()


@choose_stored.like(visible.a_value_that_every_row_reads, costs_at_most(672))
def a_matrix_that_each_of_a_batch_reads(batch, x):
    return batch.amax(-1, keepdim=True) + x.tanh()


@emit_value.like(visible.infinity_and_a_negative_zero)
def a_mask_of_nan(x):
    item = load(0, x, "i0", "i1")
    return apply("where", apply("gt", item, 0.1), math.nan, apply("neg", -1e-3))


@emit_value.like(visible.values_that_the_inner_loop_does_not_change, computes(exponentials=4))
def a_row_value_inside_a_reduction(x, column):
    scale = apply("exp", load(1, column, "i0", 0))
    total = Reduce("add", "r0", 6, apply("mul", load(0, x, "i0", "r0"), scale))
    return apply("add", total, scale)


@emit_value.like(visible.a_sum_for_each_row, computes(exponentials=6))
def a_sum_that_no_loop_changes(x, bias):
    total = Reduce("add", "r0", 6, apply("exp", load(1, bias, "r0")))
    return apply("sub", load(0, x, "i0", "i1"), total)


@emit_value.like(visible.a_reduction_that_uses_another)
def nested_reductions(batch):
    inner = Reduce("maximum", "r1", 6, load(0, batch, "r0", "i0", "r1"))
    return Reduce("add", "r0", 2, inner)


@emit_kernel.like(visible.a_transposed_result, fills(exponentials=48))
def channels_last(batch):
    return torch.zeros(2, 6, 4).mT, apply("exp", load(0, batch, "i0", "i1", "i2"))


@emit_kernel.like(visible.a_result_with_no_loop)
def a_column_of_maxima(x):
    return torch.zeros(4, 1), Reduce("maximum", "r0", 6, load(0, x, "i0", "r0"))


@emit_kernel.like(visible.enough_work_for_threads)
def one_long_loop():
    long = torch.zeros(200_000)
    return long, apply("neg", load(0, long, "i0"))


@compile_c.like(visible.other_options_give_other_code, compiling(runs=3))
def options_come_back(build):
    for options in (("-a",), ("-a", "-b"), ("-a",), (), ("-a", "-b")):
        build("same", *options)


@compile_c.like(visible.a_failure_is_not_cached, compiling(runs=3))
def a_failure_between_successes(build):
    build("fine")
    for _ in range(2):
        expect_error(RuntimeError, build, "error here")
    build("fine")


@generate_kernels.like(visible.bias_and_gelu, generates(1, floats=72))
def a_gate_on_strided_inputs(x, square):
    return F.silu(square.T[:4]) * x


@generate_kernels.like(visible.one_kernel_reads_another, generates(3))
def three_kernels_in_a_row(batch, bias):
    scaled = batch * bias.abs()
    return scaled, scaled.log_softmax(-1)


@generate_kernels.like(visible.two_kernels_with_one_name, generates(3))
def three_equal_layers(x, square):
    for _ in range(3):
        x = (x @ square).sigmoid()
    return x


@generate_kernels.like(visible.nan_infinity_and_zeros, generates(2))
def odd_values_under_a_mask(odd):
    return torch.where(odd > 0, 1 / odd, -odd), odd.amax(-1) * 0


@generate_kernels.like(visible.nothing_to_generate)
def integers_only(x):
    return x.argmax(1) * 2


offset_of.rule("counted from its first element")
lower_node.rule("broadcast as in PyTorch")
lower_node.rule(
    "runs over the last dimension",
    visible.a_sum_of_each_row,
    visible.a_mean_that_keeps_its_dimension,
)
choose_stored.rule("no more than the reference")
emit_value.rule("inside a loop that it does not need")
emit_kernel.rule("must set each element")
emit_kernel.rule("Only the outermost loop", visible.enough_work_for_threads)
compile_c.rule("same source and command")
compile_c.rule("must not pass for a library", visible.a_failure_is_not_cached)
generate_kernels.rule("no call that could be generated")
generate_kernels.rule(
    "runs the compiler once", visible.two_kernels_with_one_name, visible.nothing_to_generate
)
