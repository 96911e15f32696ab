"""Hidden cases of lab 18."""

import torch

from course_utils.checks import symbolic_shapes as visible
from course_utils.checks.symbolic_shapes import best_of, called_with, drops, skips, traced_at

LAB = visible.LAB.copy()
tiny_shape_env = LAB.exercises["TinyShapeEnv"]
predict_graphs = LAB.exercises["predict_graphs"]
drop_idle_reshapes = LAB.exercises["drop_idle_reshapes"]
windows_fake = LAB.exercises["windows_fake"]
mend_summarise_best = LAB.exercises["mend_summarise_best"]
mend_early_exit = LAB.exercises["mend_early_exit"]
serve_any_length = LAB.exercises["serve_any_length"]


@tiny_shape_env.like(visible.a_branch_that_is_not_taken, traced_at(9, 12))
def a_remainder_as_a_condition(n):
    return 2 if n % 4 else 3


@tiny_shape_env.like(visible.a_loop_over_part_of_the_size, traced_at(11))
def an_index_into_a_list(n):
    return [3, 5, 7][(n + 1) % 3]


@tiny_shape_env.like(visible.several_guards, traced_at(10, 15))
def conditions_that_are_joined(n):
    return 1 if (n > 3 and n % 2 == 0) or n == 15 else 2


@tiny_shape_env.like(visible.a_hint_of_zero_or_one, traced_at(0, 3, 1))
def small_hints_and_a_loop(n):
    return [4, 6][n % 2]


@predict_graphs.like(visible.two_sides_of_a_branch, called_with(3, 17, 9, 16, 4, 30))
def three_ranges_of_sizes(n):
    return 1 if n < 5 else 2 if n <= 16 else 3


@predict_graphs.like(visible.back_to_an_earlier_graph, called_with(8, 13, 11, 21, 12, 9))
def a_graph_for_each_number_of_steps(n):
    total = 0
    for step in range(n // 4):
        total += step
    return total


@predict_graphs.like(visible.one_result_by_several_ways, called_with(0, 5, 1, 6, 0, 7))
def even_and_odd_give_the_same(n):
    return [2, 2][n % 2]


@drop_idle_reshapes.like(visible.a_reshape_to_the_same_shape)
def twice_as_many_rows(x):
    return torch.cat([x, x]).reshape(2 * x.shape[0], 4).cos()


@drop_idle_reshapes.like(visible.an_expand_and_a_narrow, drops(2))
def idle_calls_among_busy_ones(x):
    y = x.sum(0).expand(4).reshape(2, 2)
    return y.narrow(1, 0, 2) + x.narrow(1, 1, 2).sum()


@drop_idle_reshapes.like(visible.a_size_that_depends_on_the_data)
def chosen_rows_that_keep_their_shape(x):
    return x[x[:, 0] > 0].expand(-1, 4).sum(0)


@drop_idle_reshapes.like(visible.equal_only_for_this_call)
def a_formula_with_the_same_hint(x):
    return x.narrow(0, 0, x.shape[0] // 2 + 2).cos()


@drop_idle_reshapes.like(visible.a_question_that_no_hint_can_answer)
def chosen_columns_are_reshaped(x):
    return x[x[:, 1] >= x[:, 1].median()].repeat(1, 2).reshape(-1, 4).sum(0)


@drop_idle_reshapes.like(visible.one_more_dimension)
def one_dimension_fewer(x):
    return x.sum(1, keepdim=True).reshape(-1).cos()


@windows_fake.like(visible.windows_that_overlap)
def windows_side_by_side():
    return torch.zeros(10), 2, 2


@windows_fake.like(visible.a_remainder_at_the_end)
def gaps_between_the_windows():
    return torch.zeros(17, dtype=torch.int32), 2, 5


@windows_fake.like(visible.a_later_vector_may_be_too_short)
def a_wide_window_and_a_step_of_one():
    return torch.zeros(11), 11, 1


@mend_summarise_best.like(visible.a_summary_that_refuses_no_rows, best_of(2, 1))
def a_summary_that_asks_for_one_row_or_more(rows):
    if rows.shape[0] < 1:
        return rows.new_ones(3)
    return rows.square().sum(0)


@mend_summarise_best.like(visible.any_number_of_rows_may_tie, best_of(5, 2, 1))
def every_row_ties_at_first(rows):
    return rows.cos().sum(0) if rows.shape[0] >= 1 else rows.new_zeros(3)


@mend_early_exit.like(visible.the_block_and_then_the_exit, skips(0.2, 1.5, 0.9))
def the_exit_and_then_the_block(x):
    return x.cumsum(1).tanh()


@mend_early_exit.like(visible.a_negative_entry_and_exactly_one, skips(-1, -2, 1))
def entries_of_minus_one(x):
    return x.tanh() - x.amax(0)


@serve_any_length.like(visible.whole_chunks)
def one_whole_chunk_first():
    return 5, [5, 20, 10]


@serve_any_length.like(visible.a_short_last_chunk)
def a_long_sequence_after_short_ones():
    return 8, [3, 13, 300]


@serve_any_length.like(visible.a_single_token)
def a_single_token_first():
    return 2, [1, 6, 1, 3]


tiny_shape_env.rule("would have given the same answers")
tiny_shape_env.rule("accepts only that very size", visible.a_hint_of_zero_or_one)
predict_graphs.rule("in the order in which they are traced")
drop_idle_reshapes.rule("has the shape of its input for every size")
drop_idle_reshapes.rule(
    "must add no guard, and raise no error",
    visible.equal_only_for_this_call,
    visible.a_question_that_no_hint_can_answer,
)
windows_fake.rule("right for every length")
mend_summarise_best.rule("whether it has any rows", visible.a_summary_that_refuses_no_rows)
mend_summarise_best.rule("true of every input", visible.any_number_of_rows_may_tie)
mend_early_exit.rule("the same values as")
serve_any_length.rule("is given exactly one graph")
