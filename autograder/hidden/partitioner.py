"""Hidden cases of lab 08."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from course_utils.checks import partitioner as visible
from course_utils.checks.partitioner import (
    bans,
    batch,
    cuts_at,
    early,
    keeps,
    meets,
    weighs,
    weight,
)

LAB = visible.LAB.copy()
backward_nodes = LAB.exercises["backward_nodes"]
may_recompute = LAB.exercises["may_recompute"]
saving_cost = LAB.exercises["saving_cost"]
flow_network = LAB.exercises["flow_network"]
min_cut_partition = LAB.exercises["min_cut_partition"]
within_budget = LAB.exercises["within_budget"]

LAB.exercises["break_recomputation"].again()
flow_network.again(visible.a_gradient_that_needs_no_tangent, visible.the_output_is_no_forward_node)
min_cut_partition.again(visible.parameters_cost_nothing)
within_budget.again(visible.a_budget_that_only_drawing_again_could_meet)


@backward_nodes.like(visible.two_results_and_a_list, early("unbind", *["getitem"] * 4, "mul"))
def a_gradient_that_is_stacked_from_a_list(x):
    a, b, c, d = x.unbind()
    return a * b, c, d


@may_recompute.like(visible.other_draws, bans("poisson", "randint_like", "multinomial"))
def counts_and_choices(x):
    rates = x.detach().abs()
    chosen = x.gather(1, torch.multinomial(rates, 1))
    return chosen * torch.poisson(rates) * torch.randint_like(x, 5)


@may_recompute.like(
    visible.products_and_convolutions,
    bans("addmm", "bmm"),
    x=batch(4, 8),
    layer=lambda: nn.Linear(8, 8),
)
def a_linear_layer_and_a_batched_product(x, layer):
    h = layer(x).view(2, 2, 8)
    return torch.bmm(h, h.mT).softmax(-1)


@saving_cost.like(
    visible.views, weighs(select=1, gt=1 / 4, native_layer_norm=math.inf, sum_1=1 / 32)
)
def a_row_a_comparison_and_three_results(x):
    return F.layer_norm(x, [8])[0] * (x > 0), x.sum()


@saving_cost.like(visible.a_parameter_and_its_transpose, weighs(slice_1=0, select=1, exp=1 / 2))
def rows_of_a_parameter_and_of_an_input(x, w):
    return x[0] * w[:2].exp()


@flow_network.like(visible.a_sum_in_place_of_its_terms, cuts_at(1 / 8))
def a_reduction_is_the_narrowest_place(x, y):
    return (x + y).sum(1, keepdim=True).expand(4, 50).sin().sin()


@flow_network.like(visible.what_cannot_be_run_again, cuts_at(4))
def a_product_and_both_its_operands(x, w):
    return (x @ w).sin().cos()


@flow_network.like(visible.one_value_with_several_users, cuts_at(2))
def two_inputs_with_many_users(x, y):
    return (x * y).sin() * x.exp() * y.tanh()


@min_cut_partition.like(visible.dropout_between_two_sines, keeps(2))
def noise_that_scales_the_input(x):
    return (x * torch.normal(torch.zeros_like(x), 1.0)).sin().sin()


@min_cut_partition.like(visible.a_gated_block, keeps(18), x=batch(2, 3, 8))
def the_block_twice(x, block):
    return block(block(x))


@within_budget.like(
    visible.two_small_products_beat_a_large_one_and_another,
    meets(8, 8 * 256),
    a=weight(24),
    b=weight(56),
    c=weight(40),
)
def three_other_widths(x, a, b, c):
    return (x @ a).tanh().sum() + (x @ b).cos().sum() + (x @ c).exp().sum()


@within_budget.like(visible.the_larger_product_is_the_cheaper, meets(5, 4 * 8 * 32))
def half_of_a_gated_block(x, block):
    return block(x)


# Which sentence of the lesson each case tests

backward_nodes.rule("the calls that depend on one", visible.two_results_and_a_list)

may_recompute.rule("Random ops must never run twice", visible.other_draws)
may_recompute.rule("a node that does multiply-adds", visible.products_and_convolutions)

saving_cost.rule("the bytes of the storage", visible.views)
saving_cost.rule("the nodes in `parameters`", visible.a_parameter_and_its_transpose)

flow_network.rule("whose capacity is `cost(node)`", visible.one_value_with_several_users)
flow_network.rule(
    "that is enough to save", visible.a_sum_in_place_of_its_terms, visible.what_cannot_be_run_again
)
flow_network.rule("needs whatever it returns", visible.a_gradient_that_needs_no_tangent)

min_cut_partition.rule("Put your functions together", visible.a_gated_block)
min_cut_partition.rule("Random ops must never run twice", visible.dropout_between_two_sines)
min_cut_partition.rule("saving it costs nothing", visible.parameters_cost_nothing)

within_budget.rule(
    "repeats the fewest multiply-adds",
    visible.two_small_products_beat_a_large_one_and_another,
    visible.the_larger_product_is_the_cheaper,
)
within_budget.rule(
    "the partitioner raises a `ValueError`", visible.a_budget_that_only_drawing_again_could_meet
)

LAB.exercises["break_recomputation"].rule(
    "With `save_inputs_and_draws` it must not", visible.its_gradients_go_wrong
)
flow_network.rule("leave it out of the network", visible.the_output_is_no_forward_node)
