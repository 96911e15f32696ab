"""Hidden cases of lab 23."""

import random

import torch
from torch import nn

from course_utils.checks import decoding as visible
from course_utils.checks.decoding import CAPACITY, attend, cuts_after, decodes, plans
from course_utils.labs.buffers import densenet, mobilenet, transformer, unet

LAB = visible.LAB.copy()
cached_attention = LAB.exercises["cached_attention"]
choose_cuts = LAB.exercises["choose_cuts"]
piece_key = LAB.exercises["piece_key"]
plan_memory = LAB.exercises["plan_memory"]
padded_replay = LAB.exercises["padded_replay"]


@cached_attention.like(visible.sequences_of_different_lengths)
def sequences_that_start_in_turn():
    order = random.sample(range(3), 3)
    return [[(s, step - n) for n, s in enumerate(order) if step >= n] for step in range(6)]


@cached_attention.like(visible.a_prompt_in_one_step)
def a_shuffled_prompt_that_fills_the_cache():
    return [[(2, position) for position in random.sample(range(CAPACITY), CAPACITY)]]


@cached_attention.like(visible.heads_that_share_keys, decodes(key_heads=3))
def three_heads_of_keys():
    return [[(1, 0), (0, 0)], [(0, 1), (1, 1)], [(1, 2)]]


@cached_attention.like(visible.one_graph_for_every_position)
def one_graph_for_any_sequence():
    return [[(sequence, position)] for position in range(3) for sequence in (1, 2)]


@choose_cuts.like(visible.two_blocks, cuts_after(attention=[0, 1, 2]))
def three_in_a_row(x):
    return attend(attend(attend(x))) * x


@choose_cuts.like(visible.inside_autocast, cuts_after(_exit_autocast=[1], attention=[1]))
def nested_blocks_of_autocast(x):
    with torch.autocast("cpu", enabled=False):
        with torch.autocast("cpu", enabled=False):
            y = attend(x)
        y = y.cos()
    return attend(y) + x


@choose_cuts.like(visible.a_view_of_a_cache_that_is_written_later, cuts_after(sum=[0]))
def two_views_and_a_write_through_a_third(x):
    y = x.exp()
    flat, flipped = y.view(-1), y.transpose(2, 3)
    mixed = attend(x).tanh()
    total = flipped.sum()
    flat[2:].zero_()
    return flat + total, mixed


@choose_cuts.like(visible.a_view_of_a_cache_that_is_written_later, cuts_after(setitem=[0]))
def an_assignment_to_a_cache(x, cache):
    last = cache[2:]
    y = attend(attend(x))
    cache[2:] = y
    return last.cos()


@choose_cuts.like(visible.shared_memory_that_does_no_harm, cuts_after(attention=[0]))
def a_write_to_other_memory(x, cache):
    flipped = x.transpose(2, 3)
    cache.add_(attend(x))
    return flipped + x


@choose_cuts.like(visible.several_results, cuts_after(getitem=[1]))
def the_largest_and_its_place(x, cache):
    flat = cache.view(-1, 4)
    mixed = attend(x)
    largest, place = flat.max(0)
    return cache.mul_(mixed), largest, place


@piece_key.like(visible.other_wiring)
def operands_in_a_list(a, b):
    return [(lambda x, y: torch.cat([x, y, x]), a, b), (lambda x, y: torch.cat([x, y, y]), a, b)]


@piece_key.like(visible.other_arguments)
def keywords_of_other_names(a):
    return [(lambda x: x.clamp(min=0.5), a), (lambda x: x.clamp(max=0.5), a)]


@piece_key.like(visible.constants_that_python_calls_equal)
def ones_as_keywords(a):
    def times(number):
        return lambda x: torch.mul(x > 0, other=number)

    return [(times(number), a) for number in (1, 1.0, True)]


@piece_key.like(visible.other_kinds_of_input)
def kinds_of_a_second_input(a, b):
    kinds = b, b[:1], b.t(), b.half(), nn.Parameter(b.clone(), False), nn.Parameter(b.clone())
    return [(lambda x, y: x * y, a, kind) for kind in kinds]


@piece_key.like(visible.inputs_that_share_memory)
def which_two_of_three_share(a, b):
    return [(lambda x, y, z: x * y + z, a[0], b[0], third[1]) for third in (a, b, a.clone())]


@plan_memory.like(visible.thirty_layers_of_a_transformer, plans())
def a_wider_transformer():
    tokens = 16 * random.randint(3, 9)
    return transformer(8, tokens, width=2048, hidden=5632, key_width=256).for_inference()


@plan_memory.like(visible.a_unet, plans())
def a_deeper_unet():
    return unet(32 * random.randint(3, 6), [48, 96, 160, 320, 320]).for_inference()


@plan_memory.like(visible.a_unet, plans())
def the_unet_of_a_diffusion_model():
    return unet(8 * random.randint(6, 12), [320, 640, 1280]).for_inference()


@plan_memory.like(visible.a_mobilenet, plans())
def a_larger_mobilenet():
    return mobilenet(16 * random.randint(8, 12), [(32, 3), (48, 4), (96, 5)]).for_inference()


@plan_memory.like(visible.a_densenet, plans())
def a_narrow_densenet():
    return densenet(8 * random.randint(4, 6), 12, [16, 16, 16]).for_inference()


@plan_memory.like(visible.a_training_step, plans())
def training_a_densenet():
    return densenet(8 * random.randint(5, 8), 32, [4, 6]).for_training()


@padded_replay.like(visible.the_smallest_size_that_fits)
def every_count_of_rows():
    return random.sample([1, 3, 6, 10], 4), random.sample(range(1, 11), 10)


@padded_replay.like(visible.more_rows_than_any_size)
def one_row_too_many():
    return [5, 2], [6, 5, 5, 6]


@padded_replay.like(visible.results_that_the_caller_keeps)
def full_results_that_are_kept():
    return [2, 6], [6, 2, 6, 2]


@padded_replay.like(visible.each_row_acts_once)
def a_first_call_with_padding():
    return [8], [random.randint(2, 6), 7]


@padded_replay.like(visible.fewer_rows_than_last_time)
def a_batch_that_drains():
    return [3, 8], list(range(8, 0, -1))


cached_attention.rule("own position and the earlier ones", visible.sequences_of_different_lengths)
cached_attention.rule("in any order", visible.a_prompt_in_one_step)
cached_attention.rule("fewer heads", visible.heads_that_share_keys)
cached_attention.rule("one graph", visible.one_graph_for_every_position)

choose_cuts.rule("first safe place", visible.two_blocks)
choose_cuts.rule("Each of them is a tensor", visible.inside_autocast, visible.several_results)
choose_cuts.rule(
    "No two of them share memory",
    visible.a_view_of_a_cache_that_is_written_later,
    visible.shared_memory_that_does_no_harm,
)

piece_key.rule(
    "could compute anything else",
    visible.other_wiring,
    visible.other_arguments,
    visible.constants_that_python_calls_equal,
)
piece_key.rule("may rely on", visible.other_kinds_of_input, visible.inputs_that_share_memory)

plan_memory.rule("share no byte")

padded_replay.rule("smallest of the `sizes`", visible.the_smallest_size_that_fits)
padded_replay.rule("too many rows", visible.more_rows_than_any_size)
padded_replay.rule(
    "cannot tell",
    visible.results_that_the_caller_keeps,
    visible.each_row_acts_once,
    visible.fewer_rows_than_last_time,
)
