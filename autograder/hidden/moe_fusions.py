"""Hidden cases of lab 12."""

import torch
import torch.nn.functional as F

from course_utils.checks import moe_fusions as visible
from course_utils.checks.moe_fusions import choices, counted, experts, matrices, sinks
from course_utils.harness.inputs import normal, weight
from course_utils.judges.lowered import frozen, rewrites
from course_utils.serving.experts import combine, dispatch, grouped_mm, grouped_swiglu
from course_utils.serving.kernels import swiglu

LAB = visible.LAB.copy()
split_behind = LAB.exercises["split_behind"]
cancel_splits = LAB.exercises["cancel_splits"]
sink_splits = LAB.exercises["sink_splits"]
group_products = LAB.exercises["group_products"]
fuse_grouped_swiglu = LAB.exercises["fuse_grouped_swiglu"]
fuse_experts = LAB.exercises["fuse_experts"]

LAB.exercises["break_split_sinking"].again()
split_behind.again(visible.an_empty_list)
fuse_experts.again(visible.rows_that_are_an_input)


@split_behind.like(visible.all_the_pieces_in_order)
def four_pieces_of_which_one_is_empty(x):
    return x.cos().split([2, 0, 5, 1])


@split_behind.like(visible.all_the_pieces_in_order)
def a_piece_for_each_row(x):
    return (x[:3] + 1).split([1, 1, 1])


@split_behind.like(visible.pieces_of_a_vector, x=normal(2, 8, 3))
def the_rows_of_a_batch(x):
    return x.cos().split([6, 2], dim=-2)


@split_behind.like(visible.in_another_order)
def the_middle_two_are_exchanged(x):
    a, b, c, d = x.cos().split([2, 2, 2, 2])
    return a, c, b, d


@cancel_splits.like(
    visible.a_split_of_a_cat, rewrites(2, cat=1, split_with_sizes=0), y=normal(8, 8)
)
def a_cat_with_another_user_and_sizes_from_a_tensor(x, y, counts):
    whole = torch.cat([x, y[:2], y[2:]], dim=-2)
    return whole.split([8, 2, 6])[2].sin(), whole.sum(), torch.cat(x.split(counts.tolist())).exp()


@cancel_splits.like(visible.a_split_at_another_place, y=normal(8, 8))
def more_pieces_than_parts(x, y):
    first, second, third = torch.cat([x, y]).split([8, 4, 4])
    return first.sin(), second * third


@cancel_splits.like(visible.rows_joined_as_columns)
def a_cat_with_one_part_more(x, y):
    return torch.cat([*x.split([3, 5]), y]).sin()


@cancel_splits.like(visible.a_cat_of_columns_with_no_rows)
def three_empty_parts_side_by_side(x, y):
    return torch.cat([x[:0], y[:0, :3], x[:0]], dim=-1).split([0, 0, 0])[1].sum(0)


@sink_splits.like(visible.the_gates_of_the_decoder, sinks(4, swiglu=1, mul=1))
def a_gate_and_a_value_from_opposite_ends(x, counts):
    return torch.cat([swiglu(p[:, -3:], p[:, :3]) * 2 for p in x.split(counts.tolist())])


@sink_splits.like(visible.operands_from_two_splits, sinks(3, sin=1, mul=1, div=1))
def a_piece_is_used_again_further_down(x):
    parts, total = x.split([1, 4, 3]), x.abs().sum()
    return torch.cat([(p.sin() * p) / total for p in parts]), parts[1].sum()


@sink_splits.like(visible.an_op_that_mixes_the_rows)
def each_piece_less_its_mean(x):
    return torch.cat([piece - piece.mean(0) for piece in x.split([3, 5])])


@sink_splits.like(visible.an_op_that_mixes_the_rows)
def running_totals_of_each_piece(x):
    return torch.cat([piece.cumsum(0) for piece in x.split([6, 2])])


@sink_splits.like(visible.a_vector_for_each_piece)
def the_second_operands_are_exchanged(x, y):
    return torch.cat([p * q for p, q in zip(x.split([4, 4]), y.split([4, 4])[::-1], strict=True)])


@group_products.like(
    visible.two_experts, rewrites(2, frozen, grouped_mm=2, mm=0), u=weight(4, 8), v=weight(4, 8)
)
def two_frozen_layers_for_each_piece(x, u, v):
    first, second = x.split([6, 2])
    late = F.linear(second, v), F.linear(second, u)
    return torch.cat([F.linear(first, u) * F.linear(first, v).sin(), late[0] * late[1].sin()])


@group_products.like(
    visible.an_empty_expert_and_weights_that_are_views,
    counts=counted(2, 0, 0, 6),
    gate_up=matrices(4, 5, 8),
)
def two_of_four_experts_are_empty(x, gate_up, counts):
    return torch.cat([p @ w.t() for p, w in zip(x.split(counts.tolist()), gate_up, strict=True)])


@group_products.like(visible.the_pieces_are_on_the_right, u=weight(4, 3), v=weight(4, 3))
def the_split_is_along_the_columns(x, u, v):
    left, right = x.split([4, 4], dim=1)
    return left @ u + right @ v


@fuse_grouped_swiglu.like(
    visible.halves_counted_from_the_end, gate_up=matrices(3, 8, 4), counts=counted(1, 0, 7)
)
def narrow_halves(x, gate_up, counts):
    both = grouped_mm(x, list(gate_up), counts)
    return swiglu(both[..., -4:2], both[..., 2:99]).sin()


@fuse_grouped_swiglu.like(visible.slices_that_are_not_the_halves)
def the_first_two_quarters(x, gate_up, counts):
    both = grouped_mm(x, list(gate_up), counts)
    return swiglu(both[:, :3], both[:, 3:6])


@fuse_grouped_swiglu.like(visible.halves_of_two_products)
def halves_of_something_else(x, y):
    both = x @ y
    return swiglu(both[:, :4], both[:, 4:]), swiglu(x, y)


@fuse_grouped_swiglu.like(visible.two_users_that_are_no_slices)
def a_gate_that_is_a_slice_and_a_value_that_is_not(x, gate_up, counts):
    both = grouped_mm(x, list(gate_up), counts)
    return swiglu(both[:, :1], both.sum(1, keepdim=True))


@fuse_experts.like(
    visible.the_counts_are_returned_too,
    chosen=lambda: torch.rand(8, 3).topk(1).indices,
    shares=lambda: torch.rand(8, 1),
)
def one_expert_for_each_token_and_the_order_is_used(x, chosen, shares, gate_up, down):
    rows, order, counts = dispatch(x, chosen, 3)
    return combine(experts(rows, gate_up, down, counts), order, shares), order + 1


@fuse_experts.like(visible.another_order, other=choices())
def the_order_of_another_dispatch(x, chosen, other, shares, gate_up, down):
    rows, _, counts = dispatch(x, chosen, 3)
    return combine(experts(rows, gate_up, down, counts), dispatch(x, other, 3)[1], shares)


@fuse_experts.like(visible.other_counts_for_one_product)
def other_counts_for_the_first_product(x, chosen, shares, gate_up, down):
    rows, order, counts = dispatch(x, chosen, 3)
    hidden = grouped_swiglu(rows, list(gate_up), counts.roll(1))
    return combine(grouped_mm(hidden, list(down), counts), order, shares)


@fuse_experts.like(visible.an_op_after_either_product)
def experts_with_no_gate_or_no_products(x, chosen, shares, gate_up):
    rows, order, counts = dispatch(x, chosen, 3)
    ungated = grouped_mm(rows.relu(), list(gate_up), counts)
    return combine(ungated, order, shares), combine(rows * 2, order, shares)


# Which sentence of the lesson each case tests

split_behind.rule(
    "all the pieces of one `SPLIT`", visible.all_the_pieces_in_order, visible.in_another_order
)
split_behind.rule("its source has two dimensions", visible.pieces_of_a_vector)

cancel_splits.rule("of what `split_behind` accepts", visible.rows_joined_as_columns)
cancel_splits.rule("has each piece replaced", visible.a_split_of_a_cat)
cancel_splits.rule("must have the pieces' sizes", visible.a_split_at_another_place)

sink_splits.rule(
    "their op works row by row", visible.the_gates_of_the_decoder, visible.an_op_that_mixes_the_rows
)
sink_splits.rule(
    "pieces that `split_behind` accepts",
    visible.operands_from_two_splits,
    the_second_operands_are_exchanged,
)

LAB.exercises["break_split_sinking"].rule(
    "gives another result after", visible.sinking_changes_the_result
)

group_products.rule("accepts their first operands", visible.the_pieces_are_on_the_right)
group_products.rule(
    "an input or a constant",
    visible.an_empty_expert_and_weights_that_are_views,
    two_frozen_layers_for_each_piece,
)

fuse_grouped_swiglu.rule(
    "exactly the left half", visible.slices_that_are_not_the_halves, visible.halves_of_two_products
)
fuse_grouped_swiglu.rule("may count from either end", visible.halves_counted_from_the_end)

fuse_experts.rule(
    "one and the same `dispatch`",
    visible.another_order,
    visible.other_counts_for_one_product,
)
fuse_experts.rule("`order` and `counts` may have others", visible.the_counts_are_returned_too)
split_behind.rule("as for an empty list", visible.an_empty_list)
cancel_splits.rule("has each piece replaced", visible.a_cat_of_columns_with_no_rows)
fuse_grouped_swiglu.rule("exactly the left half", visible.two_users_that_are_no_slices)
fuse_experts.rule(
    "in this arrangement", visible.an_op_after_either_product, visible.rows_that_are_an_input
)
