"""Hidden cases of lab 17."""

import torch

from course_utils.checks import debugging as visible
from course_utils.checks.debugging import extracts, mends, shrinks, timed

LAB = visible.LAB.copy()
mend_checked_layers = LAB.exercises["mend_checked_layers"]
mend_warmup = LAB.exercises["mend_warmup"]
mend_stack = LAB.exercises["mend_stack"]
steady_seconds = LAB.exercises["steady_seconds"]
extract_nodes = LAB.exercises["extract_nodes"]
minimise = LAB.exercises["minimise"]
mend_roots = LAB.exercises["mend_roots"]


@mend_checked_layers.like(visible.a_nan_spreads)
def only_the_last_layer_is_spoilt():
    return 3, {2: torch.nan}


@mend_checked_layers.like(visible.an_infinity_that_the_next_layer_hides)
def an_infinity_and_then_a_nan():
    return 6, {1: -torch.inf, 4: torch.nan}


@mend_warmup.like(visible.past_the_end_of_the_warm_up)
def more_steps_than_the_recompile_limit():
    return 11, "a" * 14


@mend_warmup.like(visible.two_modules)
def three_modules_take_turns():
    return 2, "abcacbc"


@mend_stack.like(visible.more_blocks_than_the_recompile_limit)
def a_stack_of_sixteen():
    return list(range(16))


@mend_stack.like(visible.an_index_is_not_a_position)
def blocks_that_share_gates():
    return [3, 0, 3, 15, 0]


@steady_seconds.like(visible.a_new_shape_compiles_too, timed(2, 2, 7, 1))
def the_last_batch_has_one_row(x, state):
    return x.exp().sum()


@steady_seconds.like(visible.the_first_call_changes_the_state, timed(6))
def a_table_is_made_in_the_first_call(x, state):
    if "table" not in state:
        state["table"] = torch.arange(2.0)
    return x * state["table"]


@steady_seconds.like(visible.it_never_stops_compiling, timed(2, is_sick=True))
def a_list_that_keeps_growing(x, state):
    state["past"] = [*state.get("past", []), x.sin()]
    return torch.stack(state["past"]).sum(0)


@extract_nodes.like(visible.the_middle_of_a_chain, extracts(0, 1, 2, inputs=1))
def every_node_is_kept(x):
    return x.exp().sum(1).neg()


@extract_nodes.like(visible.a_value_that_is_read_twice, extracts(1, 3, inputs=2))
def a_square_and_a_difference(x):
    y = x.cos()
    return (y * y).sin() - y


@extract_nodes.like(visible.inputs_inside_a_list, extracts(2, inputs=2))
def only_a_stack_is_kept(x):
    y = x.exp()
    return torch.stack([y, x.neg(), y], dim=1)


@minimise.like(visible.one_culprit_among_many, shrinks(500, trials=60))
def the_last_item_is_the_culprit(kept):
    return 499 in kept


@minimise.like(visible.two_culprits_far_apart, shrinks(500, trials=120))
def two_culprits_around_the_middle(kept):
    return 249 in kept and 250 in kept


@minimise.like(visible.one_culprit_among_few, shrinks(9, trials=120))
def any_three_even_items(kept):
    return sum(item % 2 == 0 for item in kept) >= 3


@minimise.like(visible.one_removal_allows_another, shrinks(5, trials=120))
def a_late_removal_frees_an_early_item(kept):
    return kept in ([0, 1, 2, 3, 4], [0, 1, 2, 4], [0, 2, 4], [2, 4])


@mend_roots.like(visible.the_minimisers_graph, mends(2, squares=2))
def two_roots_in_double_precision(x):
    y = x.double()
    return (y.pow(2).sqrt() - 1).pow(2.0).sqrt()


@mend_roots.like(visible.the_square_is_read_again, mends(2, squares=1))
def two_roots_of_one_square(x):
    square = x.sin().pow(2)
    return square.sqrt() * square.sqrt()


@mend_roots.like(visible.other_roots)
def the_root_of_an_input_and_of_a_cube(x):
    return x.sqrt(), x.pow(3).sqrt()


@mend_roots.like(visible.integers)
def integers_with_a_float_exponent(x):
    return (3 * x).int().pow(2.0).sqrt()


@mend_roots.like(visible.complex_numbers)
def the_root_of_a_squared_spectrum(x):
    return torch.fft.fft(x).pow(2).sqrt()


mend_checked_layers.rule("raises the same error")
mend_warmup.rule("gives the same results as")
mend_stack.rule("runs once for each block")
steady_seconds.rule("within its first two passes")
steady_seconds.rule("still compiles while", visible.it_never_stops_compiling)
extract_nodes.rule("gets one placeholder")
minimise.rule("any one more item")
minimise.rule("among 500 items", visible.one_culprit_among_many, visible.two_culprits_far_apart)
mend_roots.rule("one cheaper call")
mend_roots.rule("of any dtype", visible.integers, visible.complex_numbers)
