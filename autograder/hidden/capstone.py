"""Hidden cases of lab 16."""

import random
import statistics
from functools import partial

import torch

from course_utils.capstone.models import small_llama, small_resnet
from course_utils.checks import capstone as visible
from course_utils.checks.capstone import (
    BF16,
    PACKED,
    SUSPECTS,
    Bench,
    among,
    leaves,
    misses,
    rewrites,
    search,
    unit,
)
from course_utils.harness.expect import expect_equal, expect_error

LAB = visible.LAB.copy()
why_missed, norms, adds, choose_passes, find_culprit, time_fairly = LAB.exercises.values()

basic_resnet = partial(small_resnet, depths=(2, 1, 1), layer_type="basic")

why_missed.again(visible.whole_chains_and_chains_that_never_start)


@why_missed.like(
    visible.the_norms_of_a_llama,
    misses("batch_norm add relu", {("add", "relu"): 5, ("add", "add_"): 7}),
    resnet=basic_resnet,
)
def the_sums_of_a_resnet(resnet, images):
    return resnet(images)


@why_missed.like(
    visible.more_or_fewer_users_than_one,
    misses("sin sin mul", {("mul", "sin"): 1, ("sin", "mul"): 2, ("sin", "3 users"): 1}),
)
def chains_that_overlap(x, y):
    s, t = x.sin().sin().sin(), y.sin()
    return s * s, t.sin().mul(2), t.cos(), t


norms.again(visible.a_cast_that_loses_precision, visible.other_ops_where_the_casts_would_be)
norms.again(visible.weights_that_the_kernel_cannot_take, visible.a_result_that_is_not_contiguous)


@norms.like(
    visible.a_llama_in_float32,
    rewrites(5, rms_norm=5, rsqrt=0),
    llama=partial(small_llama, layers=2, dtype=BF16),
)
def a_llama_in_bfloat16(llama, tokens):
    return llama(tokens)


@norms.like(visible.other_spellings, rewrites(2, rms_norm=2, rsqrt=0))
def a_computed_weight_and_three_dimensions(x, w):
    x = x.view(2, 3, 8)
    y = torch.mul(unit(x.to(dtype=torch.float32), eps=0.25).to(x), 1 + w)
    return w * unit((x + y).float()).to(dtype=x.dtype)


@norms.like(visible.casts_to_other_dtypes)
def a_cast_of_integers_and_a_wider_result(x, w):
    whole = (3 * x).long()
    return (3 * w).long() * unit(whole.float()).to(torch.int64), w * unit(x.float()).float()


@norms.like(visible.a_write_after_the_first_cast)
def writes_late_in_the_norm(x, w):
    y = unit(x.float()).bfloat16()
    x[:, 0] = 5
    h = x.float()
    h[:, 1] = -5
    return w * y, w * unit(h).bfloat16()


@norms.like(visible.the_unit_or_its_cast_has_another_user)
def one_unit_for_two_weights(x, y, w):
    first, second = unit(x.float()), unit(y.float()).float()
    return w * first.float(), w.sin() * first.float(), w * second, second * w.cos()


adds.again(visible.the_old_node_is_read_later, visible.a_sum_that_would_be_promoted)


@adds.like(visible.the_blocks_of_a_resnet, rewrites(4, add_=0, add=4), resnet=basic_resnet)
def basic_blocks(resnet, images):
    return resnet(images)


@adds.like(visible.methods_and_earlier_readers, rewrites(3, add_=0, add=3))
def a_view_and_a_running_total(x, y):
    h = (x * y).view(8, 6)
    for term in (x, y):
        h += term.T
    return h.add_(h.cos(), alpha=-2)


@adds.like(visible.a_write_to_an_input)
def an_input_through_a_cast_that_does_nothing(x, y):
    same = x.float().contiguous()
    same += y
    return same.sum()


@adds.like(visible.a_view_from_before_the_write)
def two_views_of_one_tensor(x, y):
    h = x.cos()
    left, right = h.view(6, 8), h.flatten()
    left += y
    return left.sum() + right


@adds.like(visible.a_write_to_a_part)
def a_chunk_of_a_result(x, y):
    h = x.exp()
    return h.chunk(2)[1].add_(y[:3]).relu(), h


@choose_passes.like(
    visible.a_resnet_on_its_own, leaves(False, batch_norm=0, add_relu=4), resnet=basic_resnet
)
def basic_blocks_on_their_own(resnet, images):
    return resnet(images)


@choose_passes.like(
    visible.a_llama_for_inductor,
    leaves(True, rms_norm=0, swiglu=0, **PACKED),
    llama=partial(small_llama, layers=2),
)
def two_layers_for_inductor(llama, tokens):
    return llama(tokens)


find_culprit.again(visible.nothing_is_wrong, visible.wrong_from_the_start)


@find_culprit.like(visible.each_of_twenty_in_turn)
def any_number_of_passes(find):
    for count in (1, 2, 3, 16, 17, random.randint(500, 1000)):
        for culprit in {0, random.randrange(count), count - 1}:
            found = search(find, count, lambda ran, culprit=culprit: culprit not in ran)
            expect_equal(found, culprit, "the index")


@find_culprit.like(visible.a_pass_that_makes_the_model_raise)
def wrong_first_and_raising_later(find):
    def is_right(ran):
        if 20 in ran:
            raise ValueError("The shapes do not match.")
        return culprit not in ran

    culprit = random.randint(3, 20)
    expect_equal(search(find, 30, is_right), culprit, "the index")


@find_culprit.like(visible.the_planted_miscompile, among(lambda: random.sample(SUSPECTS, 8)))
def the_suspects_in_another_order(llama, tokens):
    return llama(tokens)


time_fairly.again(visible.the_candidates_take_turns, visible.no_gradients_are_recorded)


@time_fairly.like(visible.a_lucky_call_and_a_slow_one)
def times_from_the_seed(measure, x):
    seconds = {name: [2.0**k for k in random.sample(range(12), 8)] for name in ("c", "a", "b")}
    expected = {name: (s[0], statistics.median(s[1:])) for name, s in seconds.items()}
    expect_equal(Bench(**seconds).time(measure, x, rounds=7), expected, "the times")


@time_fairly.like(visible.a_lucky_call_and_a_slow_one)
def a_first_call_that_is_the_quickest(measure, x):
    found = Bench(a=[1, 9, 3, 40, 5], b=[2, 8, 8, 8, 64]).time(measure, x, rounds=4)
    expect_equal(found, {"a": (1, 7), "b": (2, 8)}, "the times")


@time_fairly.like(visible.a_fast_candidate_that_is_wrong)
def a_wrong_one_in_the_middle(measure, x):
    bench = Bench(first=[1] * 9)
    bench.candidates |= {"middle": lambda x: 2.1 * x, "last": lambda x: x + x}
    expect_error(ValueError, bench.time, measure, x, 2)


# Which sentence of the lesson each case tests

why_missed.rule("Start at every call", chains_that_overlap)
why_missed.rule("otherwise, its user's `op_name`", visible.the_norms_of_a_llama)
why_missed.rule("Whole chains are not counted", visible.whole_chains_and_chains_that_never_start)

norms.rule("in either order of the product", visible.a_llama_in_float32, visible.other_spellings)
norms.rule("is float32, bfloat16 or float16", visible.a_cast_that_loses_precision)
norms.rule(
    "`up` is a cast to float32",
    visible.other_ops_where_the_casts_would_be,
    visible.casts_to_other_dtypes,
)
norms.rule("The weight is a vector", visible.weights_that_the_kernel_cannot_take)
norms.rule("The product is contiguous", visible.a_result_that_is_not_contiguous)
norms.rule("The graph is undisturbed", visible.a_write_after_the_first_cast)

adds.rule(
    "Replace each `add_` with",
    visible.the_blocks_of_a_resnet,
    visible.methods_and_earlier_readers,
)
adds.rule("one shape and one dtype", visible.a_sum_that_would_be_promoted)
adds.rule("The `memory_of` the first term", visible.a_write_to_an_input)
adds.rule(
    "No node from before the `add_`",
    visible.the_old_node_is_read_later,
    visible.a_view_from_before_the_write,
    visible.a_write_to_a_part,
)

choose_passes.rule("Not for Inductor", visible.a_resnet_on_its_own)
choose_passes.rule("the linear layers are packed", visible.a_llama_for_inductor)

find_culprit.rule("If it raises an exception", visible.a_pass_that_makes_the_model_raise)
find_culprit.rule(
    "Return the index of the pass", visible.nothing_is_wrong, visible.the_planted_miscompile
)
find_culprit.rule("it is wrong with none", visible.wrong_from_the_start)
find_culprit.rule("Each trial is a compilation", any_number_of_passes)

time_fairly.rule("the median of its `rounds`", visible.a_lucky_call_and_a_slow_one)
time_fairly.rule("with grad mode off", visible.no_gradients_are_recorded)
time_fairly.rule("They take turns", visible.the_candidates_take_turns)
time_fairly.rule("Raise a `ValueError` if", visible.a_fast_candidate_that_is_wrong)
norms.rule("each have one user", visible.the_unit_or_its_cast_has_another_user)
