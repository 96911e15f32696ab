"""Hidden cases of lab 02."""

import torch
import torch.nn.functional as F
from torch import nn

from course_utils.checks import silu_pass as visible
from course_utils.checks.silu_pass import fuses, matches, removes
from course_utils.harness.inputs import matrix
from course_utils.judges.passes import with_dynamic_shapes

LAB = visible.LAB.copy()
match_silu = LAB.exercises["match_silu"]
safe_to_fuse = LAB.exercises["safe_to_fuse"]
rewrite_silu = LAB.exercises["rewrite_silu"]
remove_dead_code = LAB.exercises["remove_dead_code"]

LAB.exercises["break_squares"].again()
rewrite_silu.again(visible.the_new_node_is_described)


@match_silu.like(visible.a_sigmoid_of_a_sigmoid)
@rewrite_silu.like(visible.either_order)
def both_operands_are_sigmoids(y):
    y = y.sigmoid()
    return F.sigmoid(y) * y, y.mul(y.sigmoid())


@match_silu.like(visible.functions_and_methods, matches(4), gate=nn.Sigmoid)
@rewrite_silu.like(visible.functions_and_methods, fuses(4), gate=nn.Sigmoid)
def spellings_mixed_the_other_way(y, gate):
    a = F.sigmoid(y).multiply(y)
    b = torch.mul(y.sigmoid(), y)
    return a, b, y * torch.special.expit(y), gate(y).mul(y)


@match_silu.like(visible.keyword_arguments)
@rewrite_silu.like(visible.keyword_arguments)
def keywords_in_another_order(y):
    a = torch.multiply(other=y, input=F.sigmoid(input=y))
    return a, torch.mul(y, other=torch.special.expit(input=y))


@match_silu.like(visible.numbers_as_operands)
def numbers_in_other_spellings(y):
    return torch.mul(y.sigmoid(), 0.5), y.mul(other=2), y.sigmoid() * y


@match_silu.like(visible.operands_that_only_look_alike)
@rewrite_silu.like(visible.operands_that_only_look_alike)
def another_tensor_of_the_same_shape(y):
    return y.T * torch.sigmoid(y), torch.sigmoid(y + 1) * (y + 2)


@match_silu.like(visible.forms_that_write_in_place)
@rewrite_silu.like(visible.forms_that_write_in_place)
def augmented_assignment_and_an_in_place_function(x, y):
    x *= x.sigmoid()
    return torch.sigmoid_(y) * y


@match_silu.like(visible.other_operations, matches(0))
def operations_with_similar_names(y):
    return y @ y.sigmoid(), y * F.logsigmoid(y), F.hardsigmoid(y) * y


@match_silu.like(visible.other_operations, mul=nn.MSELoss)
def a_layer_that_is_only_named_mul(y, mul):
    return mul(y, y.sigmoid())


@safe_to_fuse.like(visible.half_precision_and_a_random_draw, y=lambda: matrix().double())
def double_precision_and_dropout(y):
    s = torch.sigmoid(y)
    thinned = F.dropout(s)
    return y * s, thinned


@safe_to_fuse.like(visible.writes_before_and_after)
@rewrite_silu.like(visible.writes_before_and_after)
def both_halves_inside_no_grad(y):
    with torch.no_grad():
        y[0] = 1
        s = y.sigmoid()
        result = s * y
    y[1] = 2
    return result


@safe_to_fuse.like(visible.a_write_to_other_memory)
@rewrite_silu.like(visible.a_write_to_other_memory)
def a_write_to_the_input_that_y_was_made_from(x):
    y = x.clone()
    s = torch.sigmoid(y)
    x.add_(y)
    return s * y


@safe_to_fuse.like(visible.a_write_between_the_two_halves)
@rewrite_silu.like(visible.a_write_between_the_two_halves)
def a_write_with_no_underscore(y):
    s = torch.sigmoid(y)
    F.relu(y, True)
    return (y * s).sum(), y


@safe_to_fuse.like(visible.a_write_through_a_view)
@rewrite_silu.like(visible.a_write_through_a_view)
def a_write_to_the_base_of_y(x):
    base = x - 1
    y = base.T[1:]
    s = y.sigmoid()
    base[:, 1] = 3
    return y * s


@safe_to_fuse.like(visible.a_write_to_the_sigmoid)
@rewrite_silu.like(visible.a_write_to_the_sigmoid)
def a_write_to_a_view_of_the_sigmoid(y):
    s = torch.sigmoid(y)
    flat = s.view(-1)
    flat += 1
    return s * y


@safe_to_fuse.like(visible.a_sigmoid_with_out)
@rewrite_silu.like(visible.a_sigmoid_with_out)
def a_sigmoid_into_a_buffer(y):
    buffer = torch.zeros_like(y)
    top = buffer[:2]
    return y * torch.sigmoid(y, out=buffer), top + 1


@safe_to_fuse.like(visible.a_change_of_grad_mode)
@rewrite_silu.like(visible.a_change_of_grad_mode)
def grad_mode_turned_back_on(y):
    with torch.no_grad():
        s = y.sigmoid()
        with torch.enable_grad():
            return s * y


@safe_to_fuse.like(visible.integer_input, y=matrix)
@rewrite_silu.like(visible.integer_input, y=matrix)
def a_boolean_intermediate(y):
    y = y > 0
    return torch.sigmoid(y) * y


@rewrite_silu.like(visible.one_silu_after_another, fuses(3, trace=with_dynamic_shapes))
def a_chain_with_dynamic_shapes(y):
    y = y.view(y.shape[0] * 2, -1)
    for _ in range(3):
        y = y * torch.sigmoid(y)
    return y


@rewrite_silu.like(visible.a_sigmoid_with_another_user, fuses(2, sigmoids=1))
def two_products_share_a_sigmoid(y):
    s = torch.sigmoid(y)
    return y * s + 1, s * y


@rewrite_silu.like(visible.unrelated_effects_survive)
def other_effects_survive(x, y):
    torch.neg(y, out=x)
    y.bernoulli_(0.5)
    return torch.sigmoid(y) * y


@remove_dead_code.like(visible.a_chain_of_unused_values, removes(5))
def unused_views_and_tuple_results(x):
    top, bottom = x.chunk(2)
    (top @ bottom.T).shape
    return x.neg()


@remove_dead_code.like(visible.a_write_that_nobody_reads, removes(4))
def two_writes_that_nobody_reads(x):
    scratch = x + 1
    scratch.mul_(x.cos())
    F.relu(scratch, inplace=True)
    return x.sin()


@remove_dead_code.like(visible.writes_to_inputs)
def out_and_augmented_assignment(x, y):
    torch.neg(y, out=x)
    row = y[0]
    row += 1
    return y.new_zeros(1)


@remove_dead_code.like(visible.a_write_that_is_read_through_another_node)
def a_write_that_feeds_another_write(x):
    first, second = x.clone(), x.clone()
    view = second.T
    first[0].zero_()
    second.add_(first)
    return view.sum(0)


@remove_dead_code.like(visible.an_unused_random_draw)
def a_random_fill_of_scratch_memory(x):
    torch.empty_like(x).normal_()
    return x + 1


@remove_dead_code.like(visible.an_unused_batch_norm_in_training)
def an_unused_functional_batch_norm(batch, norm):
    F.batch_norm(batch.exp(), norm.running_mean, norm.running_var, training=True)
    return batch + 1


@remove_dead_code.like(visible.mode_switches_and_assertions)
def autocast_around_dead_code(x):
    with torch.autocast("cpu"):
        x.tanh()
        return x @ x


@remove_dead_code.like(visible.a_switch_that_is_not_impure)
def dead_code_after_inference_mode(x):
    with torch.inference_mode(False):
        y = x.exp()
    y.cos()
    return y


# Which sentence of the lesson each case tests

match_silu.rule(
    "in either order", visible.a_sigmoid_of_a_sigmoid, visible.operands_that_only_look_alike
)
match_silu.rule("A product is `*`", visible.functions_and_methods)
match_silu.rule("A sigmoid is `torch.sigmoid`", visible.other_operations)
match_silu.rule("by position or by keyword", visible.keyword_arguments, visible.numbers_as_operands)
match_silu.rule("are different operations", visible.forms_that_write_in_place)

safe_to_fuse.rule("differ from the product", visible.half_precision_and_a_random_draw)
for exercise in (safe_to_fuse, rewrite_silu):
    exercise.rule(
        "differ from the product",
        visible.integer_input,
        visible.a_write_between_the_two_halves,
        visible.a_write_through_a_view,
        visible.a_write_to_the_sigmoid,
    )
    exercise.rule(
        "must not stop the rewrite",
        visible.writes_before_and_after,
        visible.a_write_to_other_memory,
    )
    exercise.rule(
        "if a mode is switched", visible.a_change_of_grad_mode, visible.a_sigmoid_with_out
    )

rewrite_silu.rule("in either order", visible.either_order, visible.operands_that_only_look_alike)
rewrite_silu.rule("A product is `*`", visible.functions_and_methods)
rewrite_silu.rule("by position or by keyword", visible.keyword_arguments)
rewrite_silu.rule("are different operations", visible.forms_that_write_in_place)
rewrite_silu.rule("Replace each product that matches", visible.one_silu_after_another)
rewrite_silu.rule("if nothing else uses it", visible.a_sigmoid_with_another_user)
rewrite_silu.rule("keeps the product's `meta`", visible.the_new_node_is_described)
rewrite_silu.rule("nothing to do with the pattern", visible.unrelated_effects_survive)

remove_dead_code.rule("scratch tensor that nobody reads", visible.a_write_that_nobody_reads)
remove_dead_code.rule("every node that is not live", visible.a_chain_of_unused_values)
remove_dead_code.rule(
    "draws random numbers or switches",
    visible.an_unused_random_draw,
    visible.mode_switches_and_assertions,
)
remove_dead_code.rule(
    "the memory of a live node",
    visible.a_write_that_is_read_through_another_node,
    visible.an_unused_batch_norm_in_training,
)
remove_dead_code.rule("covers writes to inputs", visible.writes_to_inputs)

LAB.exercises["break_squares"].rule(
    "Write a program that", visible.the_pass_miscompiles_your_program
)
match_silu.rule("merely has the name", a_layer_that_is_only_named_mul)
remove_dead_code.rule("draws random numbers or switches", visible.a_switch_that_is_not_impure)
