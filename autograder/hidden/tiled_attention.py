"""Hidden cases of lab 06."""

import random

import torch

from course_utils.checks import tiled_attention as visible
from course_utils.checks.tiled_attention import expect_mask, qkv, records

LAB = visible.LAB.copy()
merge_softmax = LAB.exercises["merge_softmax"]
numel_recorder = LAB.exercises["NumelRecorder"]
tiled_attention = LAB.exercises["tiled_attention"]
decoding_mask = LAB.exercises["decoding_mask"]
masked_attention = LAB.exercises["masked_attention"]
attention_backward = LAB.exercises["attention_backward"]

merge_softmax.again()
numel_recorder.again(visible.a_call_without_kwargs)
tiled_attention.again(visible.very_negative_scores_in_float64, visible.tiles_are_not_kept)
masked_attention.again(visible.masked_tiles_are_not_kept)
attention_backward.again(visible.masked_tiles_are_not_kept)


@numel_recorder.like(visible.a_view_is_not_a_new_tensor, records(0.5))
def views_that_come_as_a_list(x):
    left, right = x.expand(9, -1, -1).chunk(2, dim=2)
    return left[0] + right[0]


@numel_recorder.like(visible.a_write_is_not_a_new_tensor, records(0.2))
def a_result_written_to_out(x):
    return torch.neg(x, out=x)[:, :2].clone()


@numel_recorder.like(visible.several_results_and_a_number, records(0.3))
def the_top_three(x):
    return x.topk(3).indices


@tiled_attention.like(visible.ragged_and_unequal_sizes)
def random_sizes():
    sizes = random.randint(9, 30), random.randint(31, 40), random.randint(2, 5), 7
    return qkv(*sizes, heads=(1, 3)), random.randint(5, 8), False


@tiled_attention.like(visible.whole_tiles)
def a_block_larger_than_the_sequence():
    return qkv(1, random.randint(2, 9)), 64, False


@tiled_attention.like(visible.causal_with_more_queries_than_keys)
def causal_with_more_keys_than_queries():
    return qkv(random.randint(9, 14), 30, dv=5), 4, True


@tiled_attention.like(visible.half_precision)
def float16_and_causal():
    return qkv(60, 60, dtype=torch.float16), 7, True


@tiled_attention.like(visible.very_large_scores_in_float64)
def scores_that_fall_steeply():
    q, k, v = qkv(6, 20, dtype=torch.float64)
    q[..., 0], k[..., 0] = 100, -50 * torch.arange(20) + 500
    return (q, k, v), 4, False


@tiled_attention.like(visible.no_tensor_outgrows_a_tile)
def many_queries_and_few_keys():
    return qkv(random.randint(200, 240), 48, d=2, dv=2, heads=(2, 1)), 24, False


@tiled_attention.like(visible.tiles_above_the_diagonal_cost_nothing)
def keys_that_no_query_reaches():
    return qkv(72, 200, d=2, dv=2, heads=(1, 1)), 24, True


@masked_attention.like(visible.a_band)
@attention_backward.like(visible.a_band)
def separate_documents():
    size = random.randint(5, 11)
    return qkv(30, 30, dv=5), 4, lambda rows, columns: rows // size == columns // size


@masked_attention.like(visible.rows_with_no_key_anywhere)
@attention_backward.like(visible.rows_with_no_key_anywhere)
def every_third_row_is_empty():
    return qkv(14, 17, d=4), 5, lambda rows, columns: (rows % 3 > 0) & (columns > 5)


@masked_attention.like(visible.a_mask_for_each_sequence)
@attention_backward.like(visible.a_mask_for_each_sequence)
def one_sequence_is_all_padding():
    lengths = torch.tensor([0, random.randint(5, 15), 2]).view(3, 1, 1, 1)
    return qkv(7, 20, heads=(3, 2)), 6, lambda rows, columns: (columns < lengths) & (rows >= 0)


@masked_attention.like(visible.half_precision_under_a_mask)
@attention_backward.like(visible.half_precision_under_a_mask)
def float16_under_a_mask():
    return qkv(70, 50, dtype=torch.float16), 9, lambda rows, columns: (rows + columns) % 4 > 0


@masked_attention.like(visible.small_tiles_and_none_wasted)
@attention_backward.like(visible.small_tiles_and_none_wasted)
def only_the_upper_triangle():
    return qkv(96, 120, d=2, dv=2, heads=(1, 2)), 24, lambda rows, columns: columns >= rows


@masked_attention.like(visible.small_tiles_and_none_wasted)
@attention_backward.like(visible.small_tiles_and_none_wasted)
def only_the_first_keys():
    return qkv(64, 128, d=2, dv=2, heads=(1, 1)), 32, lambda i, j: (j < 40) & (i >= 0)


@masked_attention.like(visible.small_tiles_and_none_wasted)
@attention_backward.like(visible.small_tiles_and_none_wasted)
def documents_that_straddle_tiles():
    return qkv(96, 96, d=2, dv=2, heads=(2, 1)), 24, lambda i, j: i // 36 == j // 36


def _random_mask(answer, window) -> None:
    queries, keys = random.randint(2, 5), 12
    lengths = [keys, random.randint(6, 11), queries - 1]
    ends = [length - queries + row for length in lengths for row in range(queries)]
    seen = [range(end + 1 - (window or keys), end + 1) for end in ends]
    rows = ["".join(".#"[key in span] for key in range(keys)) for span in seen]
    expect_mask(answer, queries, keys, lengths, window, rows)


@decoding_mask.like(visible.padding)
def three_sequences(decoding_mask):
    _random_mask(decoding_mask, None)


@decoding_mask.like(visible.a_sliding_window)
def a_window_over_padded_sequences(decoding_mask):
    _random_mask(decoding_mask, random.randint(1, 4))


@decoding_mask.like(visible.a_sliding_window)
def a_window_wider_than_some_sequences(decoding_mask):
    _random_mask(decoding_mask, random.randint(6, 9))


# Which sentence of the lesson each case tests

merge_softmax.rule("two sets of keys together", visible.two_ordinary_halves)
merge_softmax.rule("or both, may be empty", visible.rows_with_no_keys)
merge_softmax.rule(
    "far from zero in either direction",
    visible.scores_far_from_zero,
    visible.every_score_very_negative,
)

numel_recorder.rule("may return several things", visible.several_results_and_a_number)
numel_recorder.rule(
    "shares its storage with an argument",
    visible.a_view_is_not_a_new_tensor,
    visible.a_write_is_not_a_new_tensor,
)

tiled_attention.rule("query $i$ sees only keys", visible.causal_with_more_queries_than_keys)
tiled_attention.rule(
    "any lengths of 1 or more", visible.whole_tiles, visible.ragged_and_unequal_sizes
)
tiled_attention.rule("Compute in at least float32", visible.half_precision)
tiled_attention.rule(
    "Scores of any size",
    visible.very_negative_scores_in_float64,
    visible.very_large_scores_in_float64,
)
tiled_attention.rule("wholly above the diagonal", visible.tiles_above_the_diagonal_cost_nothing)
tiled_attention.rule("No tensor is larger than", visible.no_tensor_outgrows_a_tile)
tiled_attention.rule("Tiles are not kept", visible.tiles_are_not_kept)

decoding_mask.rule("real tokens, at the start", visible.padding)
decoding_mask.rule("only the latest `window`", visible.a_sliding_window)

for exercise in (masked_attention, attention_backward):
    exercise.rule("Compute in at least float32", visible.half_precision_under_a_mask)
    exercise.rule("Tiles are not kept", visible.masked_tiles_are_not_kept)
    exercise.rule("A row with no allowed key", visible.rows_with_no_key_anywhere)
    exercise.rule("the mask is false throughout", visible.a_mask_for_each_sequence)

masked_attention.rule("empty within a tile", visible.a_band)
masked_attention.rule("the mask is false throughout", visible.small_tiles_and_none_wasted)

attention_backward.rule("in the shapes and dtypes", visible.a_band)
attention_backward.rule("Visit each tile once", visible.small_tiles_and_none_wasted)
numel_recorder.rule("`kwargs` may be `None`", visible.a_call_without_kwargs)
