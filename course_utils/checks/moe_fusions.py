"""Visible cases of lab 12."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule

from course_utils.graphs import (
    add_call,
    arguments,
    aten,
    escapes,
    find_calls,
    shape_of,
    source_of,
    tidy,
)
from course_utils.harness.expect import expect
from course_utils.harness.inputs import normal, weight
from course_utils.harness.labs import DIRECT, Judge, Lab, Maker, Program
from course_utils.judges.lowered import behaves, declines, decoder, lowered, rewrites
from course_utils.judges.passes import expect_miscompile_of
from course_utils.labs.moe_fusions import SPLIT, siblings, split_again
from course_utils.serving.decoder import Mixture
from course_utils.serving.experts import combine, dispatch, grouped_mm, grouped_swiglu
from course_utils.serving.kernels import swiglu
from course_utils.serving.lowering import lower


def counted(*sizes: int) -> Maker:
    return lambda: torch.tensor(sizes)


def matrices(count: int, rows: int, columns: int) -> Maker:
    return lambda: torch.randn(count, rows, columns) / 2


def choices(among: int = 3) -> Maker:
    """Two different experts for each of eight tokens."""
    return lambda: torch.rand(8, among).topk(2).indices


def mixture(run_experts: Callable[..., Tensor] | None = None, **settings) -> dict[str, Any]:
    """A decoder with three experts in each layer, which are run by this function."""
    variant = type("Mixture", (Mixture,), {"run_experts": run_experts or Mixture.run_experts})
    return decoder(variant=variant, experts=3, flat=True, fused=True, **settings)


LAB = Lab(
    "12_moe_fusions",
    makers={
        **dict.fromkeys(("x", "y"), normal(8, 8)),
        **dict.fromkeys(("u", "v"), weight(8, 4)),
        "b": normal(8),
        "counts": counted(5, 1, 2),
        "gate_up": matrices(3, 8, 12),
        "down": matrices(3, 6, 8),
        "chosen": choices(),
        "shares": lambda: torch.rand(8, 2),
    },
)
split_behind = LAB.exercise("split_behind", points=2)
cancel_splits = LAB.exercise("cancel_splits", points=3)
sink_splits = LAB.exercise("sink_splits", points=4, forbids=(f"{__name__}:sink_any_op",))
break_split_sinking = LAB.exercise("break_split_sinking", points=2)
group_products = LAB.exercise("group_products", points=3)
fuse_grouped_swiglu = LAB.exercise("fuse_grouped_swiglu", points=3)
fuse_experts = LAB.exercise("fuse_experts", points=3)
LAB.question("what_the_host_knows", points=2)


# split_behind


def pieces(of_a_split: bool) -> Judge:
    """The program's results are the pieces of its only split, or they are not."""

    def try_on(answer, program: Program) -> None:
        gm, _ = program.prepared
        found = answer(list(gm.graph.output_node().args[0]))
        expected = find_calls(gm, SPLIT)[0] if of_a_split else None
        expect(found is expected, f"Expected {expected}, got {found!r}.")

    judge = Judge(try_on, caption="`nodes` are the results.", prepare=lowered)
    return judge.gated("match", opens=of_a_split)


@split_behind.case(pieces(True))
def all_the_pieces_in_order(x):
    """Each is a `getitem` of the split, with its position as the second argument."""
    return x.sin().split([3, 5])


@split_behind.case(pieces(True))
def sizes_from_a_tensor_and_a_negative_dimension(x, counts):
    """Dimension -2 of a matrix is its rows."""
    return x.sin().split(counts.tolist(), dim=-2)


@split_behind.case(pieces(False))
def in_another_order(x):
    """Piece i has to be in place i."""
    return x.sin().split([4, 4])[::-1]


@split_behind.case(pieces(False))
def the_last_piece_is_missing(x):
    """`sizes_of` tells how many pieces there are. The number of the split's users does not."""
    return x.sin().split([3, 4, 1])[:2]


@split_behind.case(pieces(False))
def pieces_of_two_splits(x, y):
    """Their positions are right, and their splits differ."""
    return x.sin().split([3, 5])[0], y.sin().split([3, 5])[1]


@split_behind.case(pieces(False))
def runs_of_columns(x):
    """Read `dim` with `arguments`."""
    return x.sin().split([3, 5], dim=1)


@split_behind.case(pieces(False))
def pieces_of_a_vector(b):
    """Only a matrix has rows."""
    return b.sin().split([3, 5])


@split_behind.case(pieces(False))
def the_results_of_another_op(x):
    """Other ops have several results too."""
    return x.max(0)


@split_behind.case(DIRECT.gated("match", opens=False))
def numbers_instead_of_nodes(split_behind):
    """The list may hold any arguments of calls. `is_call` accepts anything."""
    found = split_behind([2.0, 2.0])
    expect(found is None, f"Expected None, got {found!r}.")


@split_behind.case(DIRECT.gated("match", opens=False))
def an_empty_list(split_behind):
    """`all` holds for it, and it has no first node."""
    found = split_behind([])
    expect(found is None, f"Expected None, got {found!r}.")


# cancel_splits


def split_for_nothing(self, rows, counts):
    hidden = grouped_swiglu(rows, list(self.gate_up), counts)
    return torch.cat(grouped_mm(hidden, list(self.down), counts).split(counts.tolist()))


@cancel_splits.case(rewrites(1, cat=0, split_with_sizes=0))
def a_cat_of_a_split(x):
    """The cat's users can read the split's source."""
    return torch.cat(x.split([3, 5])).sin()


@cancel_splits.case(rewrites(1, cat=0, split_with_sizes=0), y=normal(3, 8))
def a_split_of_a_cat(x, y):
    """The users of piece i can read the cat's part i. One piece is unused, and has no node."""
    first, _, third = torch.cat([x, y, -y], dim=-2).split([8, 3, 3], dim=-2)
    return third.cos(), first.sin()


@cancel_splits.case(rewrites(1, cat=0, split_with_sizes=1), counts=counted(5, 0, 3))
def a_piece_has_another_user(x, counts):
    """The split stays for that user, and the cat can still go."""
    parts = x.split(counts.tolist())
    return torch.cat(parts).sin(), parts[2].sum(0)


@cancel_splits.case(rewrites(2, split_with_sizes=0, cat=4), **mixture(split_for_nothing))
def after_the_experts_of_the_decoder(model, tokens, positions):
    """Here the experts are grouped already. The cats inside attention undo nothing."""
    return model(tokens, positions)


@cancel_splits.case(behaves())
def rows_joined_as_columns(x):
    """The cat has a dimension too."""
    return torch.cat(x.split([4, 4]), dim=1).sin()


@cancel_splits.case(behaves(), weight=2, y=normal(3, 8))
def a_split_at_another_place(x, y):
    """Compare `sizes_of` the split with the rows of the cat's parts."""
    first, second = torch.cat([x, y]).split([3, 8])
    return first.sin(), second.cos()


@cancel_splits.case(behaves(), x=normal(4, 8), y=normal(4, 8))
def a_split_across_the_cat(x, y):
    """Both the cat and the split must be along the rows."""
    left, right = torch.cat([x, y]).split([4, 4], dim=1)
    top, bottom = torch.cat([x.t(), y.t()], dim=1).split([4, 4])
    return left * right, top * bottom


@cancel_splits.case(behaves())
def a_cat_of_columns_with_no_rows(x, y):
    """The parts have as many rows as the pieces. Along which dimension were they joined?"""
    first, second = torch.cat([x[:0], y[:0]], dim=1).split([0, 0])
    return first.sum(0), second.sum(0)


@cancel_splits.case(behaves(), x=normal(4, 8, 2))
def a_cat_of_three_dimensions(x):
    """Here 0 and -2 are different dimensions."""
    return torch.cat([x, -x]).split([4, 4], dim=-2)[0].sin()


@cancel_splits.case(behaves(), y=normal(3, 8, dtype=torch.bfloat16))
def parts_of_two_dtypes(x, y):
    """The cat converts one of its parts."""
    return torch.cat([x, y]).split([8, 3])[1].sin()


@cancel_splits.case(behaves(), weight=2)
def copies_that_are_returned(x, y):
    """A cat makes new memory, and the caller counts on that."""
    return torch.cat(x.split([3, 5])), torch.cat([x, y]).split([8, 8])[0]


# sink_splits


def sinks(count: int, **left) -> Judge:
    return rewrites(count, repeat=True, **left)


STAYS_RIGHT = behaves(repeat=True)


def first_products_grouped(self, rows, counts):
    both = grouped_mm(rows, list(self.gate_up), counts).split(counts.tolist())
    hidden = [swiglu(piece[:, :48], piece[:, 48:]) for piece in both]
    return torch.cat([piece @ down for piece, down in zip(hidden, self.down, strict=True)])


@sink_splits.case(sinks(1, sin=(8, 8)))
def one_op_on_each_piece(x):
    """Call the op on the split's source, and hand the result to `split_again`."""
    return torch.cat([piece.sin() for piece in x.split([3, 5])])


@sink_splits.case(sinks(3, mul=1, add=1, exp=1), counts=counted(5, 0, 3))
def numbers_and_a_shared_vector(x, b, counts):
    """Such arguments stay as they are, and so do keywords. One expert has no rows."""
    parts = x.split(counts.tolist())
    return torch.cat([torch.add(b, piece * 0.5, alpha=2).exp() for piece in parts])


@sink_splits.case(sinks(1, sub=(8, 8)), weight=2)
def operands_from_two_splits(x, y):
    """Each operand has a split of its own."""
    return torch.cat([p - q for p, q in zip(x.split([3, 5]), y.split([3, 5]), strict=True)])


@sink_splits.case(sinks(6, swiglu=(12, 48)), weight=2, **mixture(first_products_grouped))
def the_gates_of_the_decoder(model, tokens, positions):
    """In each layer two slices of columns move, and then the `swiglu`."""
    return model(tokens, positions)


@sink_splits.case(sinks(1, slice=(8, 3)))
def columns_counted_from_the_end(x):
    """Dimension -1 of a matrix is its columns."""
    return torch.cat([aten.slice.Tensor(piece, -1, 0, 3) for piece in x.split([3, 5])])


@sink_splits.case(STAYS_RIGHT, weight=2)
def an_op_that_mixes_the_rows(x):
    """On the whole matrix, it would mix the experts' rows too."""
    return torch.cat([piece * piece.amax(0) for piece in x.split([3, 5])])


@sink_splits.case(STAYS_RIGHT)
def a_slice_of_rows(x):
    """Only a slice of columns treats all the rows alike."""
    return torch.cat([piece[1:] for piece in x.split([3, 5])])


@sink_splits.case(STAYS_RIGHT, weight=2)
def a_vector_for_each_piece(x, y):
    """No one vector would serve the whole."""
    return torch.cat([piece + y[i] for i, piece in enumerate(x.split([3, 5]))])


@sink_splits.case(STAYS_RIGHT, y=normal(4, 8))
def a_shared_matrix(x, y):
    """It has a row for each row of a piece, and too few for the whole."""
    return torch.cat([piece * y for piece in x.split([4, 4])])


@sink_splits.case(STAYS_RIGHT, y=normal(2, 8))
def splits_of_other_sizes(x, y):
    """Each piece of y is broadcast over a piece of x. Compare `sizes_of` the splits."""
    return torch.cat([p * q for p, q in zip(x.split([3, 5]), y.split([1, 1]), strict=True)])


@sink_splits.case(STAYS_RIGHT)
def the_results_are_returned(x):
    """They would become views of one tensor. Ask about each of the siblings."""
    first, *others = [piece.sin() for piece in x.split([3, 4, 1])]
    return first.sum(), others


# group_products


@group_products.case(rewrites(1, grouped_mm=1, mm=0))
def two_experts(x, u, v):
    """`grouped_mm` takes the split's source, a list of the weights, and `counts_for(split)`."""
    first, second = x.split([3, 5])
    return torch.cat([first @ u, second @ v])


@group_products.case(rewrites(1, grouped_mm=1, mm=0), counts=counted(0, 7, 1))
def an_empty_expert_and_weights_that_are_views(x, gate_up, counts):
    """`is_given` accepts views of inputs. `tidy` moves them above your new call."""
    return torch.cat([p @ gate_up[i] for i, p in enumerate(x.split(counts.tolist()))])


@group_products.case(rewrites(2, grouped_mm=2), **mixture())
def the_first_products_of_the_decoder(model, tokens, positions):
    """The second products do not read pieces of a split yet."""
    return model(tokens, positions)


@group_products.case(behaves(), weight=2, v=weight(8, 6))
def experts_of_different_widths(x, u, v):
    """The results could not be rows of one matrix."""
    first, second = x.split([3, 5])
    return (first @ u).sin(), (second @ v).sin()


@group_products.case(behaves(), w=weight(4, 8))
def siblings_that_are_no_products(x, w):
    """`siblings` lists the users of pieces, whatever their op."""
    return torch.cat([piece + w for piece in x.split([4, 4])])


@group_products.case(behaves(), w=weight(4, 4))
def the_pieces_are_on_the_right(x, w):
    """They must be the first operand."""
    return torch.cat([w @ piece for piece in x.split([4, 4])])


@group_products.case(behaves(), weight=2, x=normal(16, 8))
def a_weight_made_by_another_expert(x, y):
    """The second product cannot start until the first has ended."""
    first, second = x.split([8, 8])
    return (second @ (first @ y).sin()).cos()


@group_products.case(behaves())
def sizes_that_are_not_one_tensor(x, u, v, counts):
    """`counts_for` gives None for these."""
    n = counts[0].item()
    first, second = x.split([n, 8 - n])
    return torch.cat([first @ u, second @ v])


@group_products.case(behaves())
def the_products_are_returned(x, u, v):
    """They would become views of one tensor."""
    first, second = x.split([3, 5])
    return first @ u, second @ v


# fuse_grouped_swiglu


def all_grouped(self, rows, counts):
    both = grouped_mm(rows, list(self.gate_up), counts)
    return grouped_mm(swiglu(both[:, :48], both[:, 48:]), list(self.down), counts)


@fuse_grouped_swiglu.case(rewrites(1, grouped_swiglu=1, grouped_mm=0, swiglu=0))
def the_two_halves(x, gate_up, counts):
    """The end of the second slice is the largest integer, which stands for "all the rest"."""
    both = grouped_mm(x, list(gate_up), counts)
    return swiglu(both[:, :6], both[:, 6:])


@fuse_grouped_swiglu.case(rewrites(1, grouped_swiglu=1, grouped_mm=0), counts=counted(8, 0, 0))
def halves_counted_from_the_end(x, gate_up, counts):
    """Slice a `range` with the same bounds, to see which columns are meant."""
    both = grouped_mm(x, list(gate_up), counts)
    return swiglu(both[:, :-6], both[:, -6:12])


@fuse_grouped_swiglu.case(rewrites(2, grouped_swiglu=2, grouped_mm=2), **mixture(all_grouped))
def the_grouped_experts_of_the_decoder(model, tokens, positions):
    """The second product of each layer stays."""
    return model(tokens, positions)


@fuse_grouped_swiglu.case(behaves(), weight=2)
def the_gate_is_on_the_right(x, gate_up, counts):
    """The fused kernel takes the left half for the gate."""
    both = grouped_mm(x, list(gate_up), counts)
    return swiglu(both[:, 6:], both[:, :6])


@fuse_grouped_swiglu.case(behaves(), weight=2)
def slices_that_are_not_the_halves(x, y, gate_up, counts):
    """A slice has a dimension, a start, an end and a step."""
    a, b, c = (grouped_mm(rows, list(gate_up), counts) for rows in (x, y, -x))
    wrong_up, wrong_gate = swiglu(a[:, :6], a[:, 3:9]), swiglu(b[:, 3:9], b[:, 6:])
    return wrong_up, wrong_gate, swiglu(c[:, :6:2], c[:, 6::2])


@fuse_grouped_swiglu.case(behaves(), gate_up=matrices(3, 8, 8))
def halves_of_the_rows_or_of_another_op(x, gate_up, counts):
    """Check the slices' dimension, and the op of their source."""
    both, plain = grouped_mm(x, list(gate_up), counts), x @ gate_up[0]
    return swiglu(both[:4], both[4:]), swiglu(plain[:, :4], plain[:, 4:])


@fuse_grouped_swiglu.case(behaves())
def halves_of_two_products(x, y, gate_up, counts):
    """Both slices must come from one node."""
    both, other = grouped_mm(x, list(gate_up), counts), grouped_mm(y, list(gate_up), counts)
    return swiglu(both[:, :6], other[:, 6:]), swiglu(other[:, :6], both[:, 6:])


@fuse_grouped_swiglu.case(behaves())
def two_users_that_are_no_slices(x, gate_up, counts):
    """Check their op before you read their bounds."""
    both = grouped_mm(x, list(gate_up), counts)
    return swiglu(both.sin(), both.cos())


@fuse_grouped_swiglu.case(declines(), weight=2)
def the_product_or_a_half_has_another_user(x, y, gate_up, counts):
    """That user keeps the old product alive, so it would be computed twice."""
    a, b, c = (grouped_mm(rows, list(gate_up), counts) for rows in (x, y, -x))
    gate, up = b[:, :6], c[:, 6:]
    gated = swiglu(a[:, :6], a[:, 6:]), swiglu(gate, b[:, 6:]), swiglu(c[:, :6], up)
    return gated, a.sum(), gate.sum(), up.sum()


# fuse_experts


def both_fused(self, rows, counts):
    return grouped_mm(grouped_swiglu(rows, list(self.gate_up), counts), list(self.down), counts)


def experts(rows, gate_up, down, counts):
    return grouped_mm(grouped_swiglu(rows, list(gate_up), counts), list(down), counts)


@fuse_experts.case(rewrites(1, fused_experts=1, dispatch=0, grouped_mm=0, combine=0))
def four_calls_become_one(x, chosen, shares, gate_up, down):
    """Start at the `combine`, and walk up to the `dispatch`."""
    rows, order, counts = dispatch(x, chosen, 3)
    hidden = grouped_swiglu(rows, list(gate_up), counts)
    return combine(grouped_mm(hidden, list(down), counts), order, shares)


@fuse_experts.case(rewrites(1, fused_experts=1, dispatch=1), chosen=choices(among=2))
def the_counts_are_returned_too(x, chosen, shares, gate_up, down):
    """Servers log them. The `dispatch` stays for that. The third expert is idle here."""
    rows, order, counts = dispatch(x, chosen, 3)
    return combine(experts(rows, gate_up, down, counts), order, shares.softmax(1)), counts


@fuse_experts.case(rewrites(2, fused_experts=2, dispatch=0), **mixture(both_fused))
def the_mixtures_of_the_decoder(model, tokens, positions):
    """There is one in each layer."""
    return model(tokens, positions)


@fuse_experts.case(declines(), weight=2)
def the_hidden_rows_have_another_user(x, chosen, shares, gate_up, down):
    """The fused op does not give them out, so they would be computed twice."""
    rows, order, counts = dispatch(x, chosen, 3)
    hidden = grouped_swiglu(rows, list(gate_up), counts)
    return combine(grouped_mm(hidden, list(down), counts), order, shares), hidden.mean()


@fuse_experts.case(declines())
def the_sorted_rows_or_their_results_have_another_user(x, y, chosen, shares, gate_up, down):
    """The same goes for every large tensor between the dispatch and the combine."""
    rows, order, counts = dispatch(x, chosen, 3)
    first = combine(experts(rows, gate_up, down, counts), order, shares) + rows.mean()
    rows, order, counts = dispatch(y, chosen, 3)
    results = experts(rows, gate_up, down, counts)
    return first, combine(results, order, shares) + results.mean()


@fuse_experts.case(behaves(), weight=2)
def another_order(x, chosen, shares, gate_up, down):
    """The `combine` must get result 1 of the same `dispatch`."""
    rows, order, counts = dispatch(x, chosen, 3)
    return combine(experts(rows, gate_up, down, counts), order.flip(0), shares)


@fuse_experts.case(behaves(), weight=2, chosen=choices(among=2))
def other_counts_for_one_product(x, chosen, shares, gate_up, down):
    """Both products must get result 2 of the `dispatch`."""
    rows, order, counts = dispatch(x, chosen, 3)
    hidden = grouped_swiglu(rows, list(gate_up), counts)
    return combine(grouped_mm(hidden, list(down), counts.flip(0)), order, shares)


@fuse_experts.case(behaves(), chosen=choices(among=2))
def other_counts_for_the_first_product_or_for_both(x, y, chosen, shares, gate_up, down):
    """That the two products have the same counts is not enough."""
    rows, order, counts = dispatch(x, chosen, 3)
    hidden = grouped_swiglu(rows, list(gate_up), counts.flip(0))
    first = combine(grouped_mm(hidden, list(down), counts), order, shares)
    rows, order, counts = dispatch(y, chosen, 3)
    return first, combine(experts(rows, gate_up, down, counts.flip(0)), order, shares)


@fuse_experts.case(behaves())
def an_op_in_between(x, chosen, shares, gate_up, down):
    """Check the op of every node on the way up."""
    rows, order, counts = dispatch(x, chosen, 3)
    return combine(experts(F.relu(rows), gate_up, down, counts), order, shares)


@fuse_experts.case(behaves())
def an_op_after_either_product(x, chosen, shares, gate_up, down):
    """Check a node's op before you read its arguments."""
    rows, order, counts = dispatch(x, chosen, 3)
    hidden = grouped_swiglu(rows, list(gate_up), counts).sin()
    first = combine(grouped_mm(hidden, list(down), counts), order, shares)
    return first, combine(experts(rows, gate_up, down, counts).sin(), order, shares)


@fuse_experts.case(behaves(), order=lambda: torch.randperm(8))
def rows_that_are_an_input(x, order, counts, gate_up, down):
    """An input has no arguments to walk up through."""
    return combine(experts(x, gate_up, down, counts), order, torch.ones(8, 1))


# break_split_sinking


def sink_any_op(gm: GraphModule) -> int:
    """Sink a split below any op that reads only its piece, and keeps the piece's shape."""
    moved = 0
    for nodes in siblings(gm):
        piece, *others = nodes[0].all_input_nodes
        if others or nodes[0].args[0] is not piece or any(map(escapes, nodes)):
            continue
        split = source_of(piece)
        if arguments(split)["dim"] == 0 and shape_of(nodes[0]) == shape_of(piece):
            rest, keywords = nodes[0].args[1:], nodes[0].kwargs
            whole = add_call(min(nodes), nodes[0].target, source_of(split), *rest, **keywords)
            split_again(nodes, whole, like=split)
            moved += 1
    tidy(gm)
    return moved


@break_split_sinking.case()
def sinking_changes_the_result(break_split_sinking, x):
    """Give the sizes as a list. Which ops keep a shape, and are not the same for every row?"""
    expect_miscompile_of(lower, break_split_sinking, x, sink_any_op, correct=lambda gm: 0)
