"""Hidden cases of lab 07."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from course_utils.checks import pre_grad_passes as visible
from course_utils.checks.pre_grad_passes import (
    doubled,
    drops,
    expect_run,
    leaves,
    replaces,
    sinks,
    swaps,
    tensor,
)
from course_utils.judges.passes import with_dynamic_shapes
from course_utils.labs.pre_grad_passes import SEEDED

LAB = visible.LAB.copy()
replace_functions = LAB.exercises["replace_functions"]
remove_identity = LAB.exercises["remove_identity"]
sink_cat = LAB.exercises["sink_cat_after_pointwise"]
swapped_source = LAB.exercises["swapped_source"]
fuse_permutes = LAB.exercises["fuse_permutes"]
run_steps = LAB.exercises["run_steps"]

LAB.exercises["break_sinking"].again()
remove_identity.again(visible.a_subclass_of_identity, visible.a_hook_that_runs_first)
sink_cat.again(visible.a_cat_with_out, visible.a_piece_is_written_after_the_cat)
fuse_permutes.again(visible.a_weight_that_is_a_vector, visible.a_write_that_swaps_back)
run_steps.again(visible.steps_for_inference, visible.steps_for_static_shapes)


@replace_functions.like(visible.the_seeded_table, replaces(3, SEEDED))
def dropout_in_eval_mode_and_in_place(x):
    y = F.dropout(x * 2, p=0.2, inplace=True)
    return F.dropout(y, training=False) * torch.rand_like(input=x)


DRAWS = {torch.poisson: doubled, torch.randn_like: doubled}


@replace_functions.like(
    visible.the_fallback_spares_every_draw_and_nothing_else,
    replaces(1, {**DRAWS, torch.exp: doubled}, spared=DRAWS, fallback_random=True),
)
def other_draws_under_the_fallback(x):
    return torch.poisson(x.detach().abs()) + torch.randn_like(x) * torch.exp(x)


@replace_functions.like(
    visible.an_argument_that_the_replacement_lacks,
    replaces(1, {torch.sum: doubled, torch.neg: doubled}, spared=[torch.sum]),
)
def one_positional_argument_too_many(x):
    return torch.sum(x, 1) + torch.neg(x)


def nested() -> nn.Module:
    return nn.Sequential(nn.Identity(), nn.Sequential(nn.Tanh(), nn.Identity()), nn.Identity())


@remove_identity.like(visible.one_layer_called_three_times, drops(3), model=nested)
def layers_inside_layers_and_an_unused_write(x, model):
    y = x + 1
    y[0].mul_(2)
    return model(y)


@sink_cat.like(visible.through_views, sinks(2, with_dynamic_shapes, sigmoid=2, relu=1))
def two_cats_with_dynamic_shapes(x):
    y = torch.flatten(torch.cat([x, x.sin(), x.cos()], dim=1)).sigmoid()
    return torch.relu(torch.reshape(torch.cat([y, y - 0.5]), (2, -1)))


@sink_cat.like(visible.a_view_that_changes_the_dtype)
def half_precision_read_as_bfloat16(x):
    return torch.cat([x.half(), x.half()]).view(-1).view(dtype=torch.bfloat16).tanh()


@sink_cat.like(visible.a_view_that_changes_the_dtype)
def a_dtype_view_and_back(x):
    pairs = torch.cat([x, -x]).view(torch.complex64).view(torch.float32)
    return pairs.tanh(), torch.cat([x, -x], 1).view(torch.float64).tanh()


@sink_cat.like(visible.pieces_of_different_dtypes)
def single_beside_double_precision(x):
    return torch.cat([x.double(), x], 1).sigmoid()


@sink_cat.like(visible.dtypes_that_are_not_known)
def a_dtype_view_in_a_symbolic_trace(x):
    return torch.cat([x.half(), x.half()]).view(torch.bfloat16).tanh()


@sink_cat.like(visible.grad_mode_changes_before_the_op)
def the_cat_alone_is_without_gradients(x):
    with torch.no_grad():
        joined = torch.cat([x, -x])
    with torch.no_grad():
        other = torch.cat([x, x])
    tracked = torch.cat([x, x * 2]).flatten()
    with torch.no_grad():
        return joined.tanh(), other.sum(), tracked.relu()


@sink_cat.like(visible.a_view_has_another_user, x=visible.matrix)
def a_write_through_a_second_view(x):
    joined = torch.cat([x, -x]).unsqueeze(0)
    joined[0, 1] = -1
    return joined.relu()


@sink_cat.like(visible.the_cat_has_another_user)
def ops_that_are_not_pointwise_or_not_unary(x):
    return torch.cat([x, -x]).softmax(0), torch.cat([x, x]).view(2, -1).sum(0).relu()


@swapped_source.like(visible.negative_dimensions, swaps(4), y=tensor(2, 3, 4, 5))
def four_dimensions(y):
    a, b = y.permute(-4, 1, -1, 2), torch.transpose(input=y, dim1=2, dim0=-1)
    return a, b, y.permute([0, 1, 3, 2]).mT


@swapped_source.like(visible.other_orders)
def orders_that_change_nothing_or_more(cube, y):
    return cube.permute(0, 1, 2), cube.transpose(0, -1), y.permute(0, 3, 2, 1), y.transpose(1, 2)


@fuse_permutes.like(
    visible.a_linear_a_swap_and_a_copy,
    leaves(2, "linear_then_swap", "swap_then_matmul", trace=with_dynamic_shapes),
    y=tensor(2, 6, 4, 3),
)
def a_chain_with_dynamic_shapes(y, linear):
    z = linear(y).transpose(-1, -2).contiguous()
    return torch.matmul(z, other=z.permute(0, 1, 3, 2))


@fuse_permutes.like(
    visible.swaps_on_either_side_of_a_product, leaves(2, *["swap_then_matmul"] * 2), x=tensor(3)
)
def a_vector_and_a_method(cube, other, x):
    return x @ cube.mT, cube.transpose(1, 2).bmm(other.mT)


@fuse_permutes.like(visible.a_view_needs_the_old_strides)
def one_user_copies_and_one_does_not(cube, linear):
    swapped = linear(cube).transpose(1, 2)
    return swapped.contiguous(), swapped.transpose(1, 2).view(9, 5)


@fuse_permutes.like(visible.the_linear_has_another_user)
def the_linear_feeds_a_sum_too(cube, linear):
    y = linear(cube)
    return y.transpose(1, 2).contiguous().relu(), y.cumsum(1)


@fuse_permutes.like(visible.a_swap_made_without_gradients)
def a_swap_without_gradients_after_a_linear(cube, linear):
    y = linear(cube)
    with torch.no_grad():
        swapped = y.mT
    return swapped.contiguous() * cube.sum(), cube.exp()


@run_steps.like(visible.the_order_holds_through_a_step_that_is_off)
def a_shuffled_chain(run_steps, x):
    chain = random.sample("abcdefg", 7)
    off = random.sample(chain[1:-1], 2)
    steps = {
        name: {
            "after": tuple(chain[max(at - 1, 0) : at]),
            "device": "cuda" if name in off else None,
        }
        for at, name in reversed(list(enumerate(chain)))
    }
    expect_run(run_steps, "".join(name for name in chain if name not in off), steps, x)


# Which sentence of the lesson each case tests

replace_functions.rule("with the same arguments", visible.the_seeded_table)
replace_functions.rule(
    "does not accept a call's arguments", visible.an_argument_that_the_replacement_lacks
)
replace_functions.rule(
    "that draws random numbers", visible.the_fallback_spares_every_draw_and_nothing_else
)

remove_identity.rule(
    "every call of a layer",
    visible.one_layer_called_three_times,
    visible.a_subclass_of_identity,
    visible.a_hook_that_runs_first,
)

sink_cat.rule("Look for a `cat`", visible.through_views, ops_that_are_not_pointwise_or_not_unary)
sink_cat.rule("the views have one user", visible.a_view_has_another_user)
sink_cat.rule(
    "example values, of one dtype",
    visible.a_view_that_changes_the_dtype,
    visible.pieces_of_different_dtypes,
    visible.dtypes_that_are_not_known,
)
sink_cat.rule(
    "neither the cat nor the op",
    visible.a_cat_with_out,
    visible.grad_mode_changes_before_the_op,
)
sink_cat.rule("written to after the cat", visible.a_piece_is_written_after_the_cat)

swapped_source.rule("leaves the others where they are", visible.other_orders)
swapped_source.rule("counted from either end", visible.negative_dimensions)

fuse_permutes.rule(
    "its only user is a swap",
    visible.a_linear_a_swap_and_a_copy,
    visible.a_view_needs_the_old_strides,
    visible.the_linear_has_another_user,
    visible.a_weight_that_is_a_vector,
)
fuse_permutes.rule("one operand or both are swaps", visible.swaps_on_either_side_of_a_product)
fuse_permutes.rule(
    "A swap counts only if", visible.a_write_that_swaps_back, visible.a_swap_made_without_gradients
)

run_steps.rule("put *all* the steps in order", visible.the_order_holds_through_a_step_that_is_off)
run_steps.rule("grad mode is off", visible.steps_for_inference)
run_steps.rule("example value is a `SymInt`", visible.steps_for_static_shapes)

LAB.exercises["break_sinking"].rule(
    "behaves differently after `sink_carelessly`", visible.the_careless_pass_miscompiles_it
)
