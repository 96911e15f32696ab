"""Visible cases of lab 16, and the passes among which it hides a miscompile."""

import copy
import math
from collections import Counter
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from course_utils.capstone.backend import held_graph
from course_utils.capstone.models import disagreement, small_llama, small_resnet
from course_utils.capstone.passes import fuse_gates
from course_utils.graphs import (
    CASTS,
    arguments,
    calls,
    constant_of,
    dtype_of,
    example_value,
    has_effect,
    op_name,
    same_kind,
    shape_of,
    source_of,
    tidy,
)
from course_utils.harness.expect import expect, expect_equal, expect_error, is_equal, require
from course_utils.harness.inputs import normal
from course_utils.harness.labs import DIRECT, Judge, Lab, Program
from course_utils.judges import lowered
from course_utils.judges.lowered import expect_remaining
from course_utils.judges.passes import apply_pass, run_pass
from course_utils.requirements import Requirement

BF16 = torch.bfloat16
LAB = Lab(
    "16_capstone",
    uses=(Requirement.ONEDNN,),
    makers={
        "x": normal(6, 8),
        "y": normal(6, 8),
        "w": normal(8),
        "resnet": small_resnet,
        "images": normal(2, 3, 32, 32),
        "llama": partial(small_llama, layers=1),
        "tokens": lambda: torch.randint(64, (2, 6)),
    },
    requires=(Requirement.TRANSFORMERS,),
)
why_missed = LAB.exercise("why_missed", points=2)
norms = LAB.exercise("fuse_cast_norms", points=5)
adds = LAB.exercise("undo_inplace_adds", points=4)
choose_passes = LAB.exercise("choose_passes", points=2)
find_culprit = LAB.exercise("find_culprit", points=3)
time_fairly = LAB.exercise("time_fairly", points=4)
LAB.question("what_to_report", points=2)


def held(program: Program):
    return lowered.traced_once(lambda p: held_graph(p.function, *p.args), program, "held")


rewrites, behaves = partial(lowered.rewrites, trace=held), partial(lowered.behaves, held)


# why_missed


def misses(names: str, expected: dict[tuple[str, str], int]) -> Judge:
    def try_on(answer, program: Program) -> None:
        gm, _ = program.prepared
        before, found = str(gm.graph), answer(gm, names.split())
        require(isinstance(found, dict), f"Return a Counter, not {found!r}.")
        expect_equal(dict(+Counter(found)), expected, "the reasons")
        require(str(gm.graph) == before, "The graph was changed.")

    judge = Judge(try_on, caption=f"The names are {names.split()}.", prepare=held)
    return judge.gated("reasons", opens=bool(expected))


@why_missed.case(misses("exp sin cos", {("sin", "tanh"): 2, ("cos", "add"): 1}))
def other_ops_in_the_way(x, y):
    """A chain is counted once, at the first step that goes wrong."""
    return x.exp().tanh().cos() + y.exp().tanh() + (x + y).exp().sin()


@why_missed.case(misses("add add", {("add", "add_"): 1}))
def names_that_are_nearly_the_same(x, y):
    """A name must match exactly, at the start of a chain too."""
    return (x + y).add_(y).sin()


@why_missed.case(misses("exp sin", {}))
def whole_chains_and_chains_that_never_start(x):
    """Neither is a miss."""
    return x.exp().sin() + x.cos().sin()


@why_missed.case(misses("exp sin cos", {("cos", "2 users"): 1, ("sin", "0 users"): 1}), weight=2)
def more_or_fewer_users_than_one(x, y):
    """It makes no difference that one of the users is the op that was wanted."""
    y.exp()
    s = x.exp().sin()
    return s.cos() * s


@why_missed.case(misses("exp sin", {("sin", "output"): 1}))
def a_chain_that_runs_into_the_output(x):
    """The output node is a user, and has no op name."""
    return x.exp()


@why_missed.case(misses("pow mean add rsqrt mul mul", {("mul", "to"): 3}))
def the_norms_of_a_llama(llama, tokens):
    """A name may come twice in a chain."""
    return llama(tokens)


# fuse_cast_norms


def unit(h, eps=1e-6):
    return h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)


HALVES: dict[str, Any] = {"x": normal(6, 8, dtype=BF16), "w": normal(8, dtype=BF16)}


@norms.case(rewrites(1, rms_norm=1, calls=1), **HALVES)
def a_norm_in_bfloat16(x, w):
    """The kernel takes x from before the first cast. `unit` is the formula of the lesson."""
    return w * unit(x.to(torch.float32)).to(torch.bfloat16)


@norms.case(rewrites(3, rms_norm=3, rsqrt=0))
def a_llama_in_float32(llama, tokens):
    """A cast that changes nothing is in the graph all the same."""
    return llama(tokens)


@norms.case(
    rewrites(2, rms_norm=2, calls=3),
    x=normal(6, 8, dtype=torch.half),
    w=normal(8, dtype=torch.half),
)
def other_spellings(x, w):
    """There are several casts, two orders of the product, any eps, and any strides for x."""
    y = unit(x.float(), eps=0.5).type_as(x) * w
    return w.mul(unit(y[::2].type(torch.float32), eps=9.0).half())


@norms.case(behaves(), weight=2, **HALVES)
def casts_to_other_dtypes(x, w):
    """x must be of a floating dtype. The first cast goes to float32, and the second one back."""
    big = 1000 * x
    overflows = w * unit(big.half()).to(x.dtype)
    whole = (3 * w).long() * unit(big.long().float()).to(torch.int64)
    return overflows, whole, w * unit(x.float()).half(), w * unit(x.float()).to(torch.int64)


@norms.case(
    behaves(), weight=2, x=normal(6, 8, dtype=torch.double), w=normal(8, dtype=torch.double)
)
def a_cast_that_loses_precision(x, w):
    """For float64, the kernel would not round to float32 as this program does."""
    return w * unit(x.float()).double()


@norms.case(behaves(), weight=2, y=normal(8), **HALVES)
def weights_that_the_kernel_cannot_take(x, w, y):
    """The weight must be a tensor of the dtype of x, and as long as a row."""
    return [factor * unit(x.float()).bfloat16() for factor in (y, x, w[:1], 2)]


@norms.case(behaves(), weight=2, **HALVES)
def a_write_after_the_first_cast(x, w):
    """The cast made a copy. Which value of x would a kernel at the product read?"""
    h = x.float()
    x += 1
    early, late = w * unit(h).bfloat16(), unit(x.float()).bfloat16()
    x += 1
    return early, w * late


@norms.case(behaves(), weight=2)
def other_ops_where_the_casts_would_be(x, y, w):
    """An op that keeps the dtype need not be a cast, and a cast may take only a dtype from you."""
    return w * unit(x.sin()).float(), w * unit(x.float()).sin(), w * y.type_as(unit(x.float()))


@norms.case(behaves())
def the_unit_or_its_cast_has_another_user(x, y, w):
    """There is then no one node to go on to."""
    first, second = unit(x.float()), unit(y.float()).float()
    return w * first.float(), first, w * second, second


@norms.case(behaves(), weight=2)
def a_result_that_is_not_contiguous(x, w):
    """The kernel's result is contiguous, and a later view may depend on the old strides."""
    return (w * unit(x.view(8, 6).T.float()).float()).T.view(-1)


# undo_inplace_adds


@adds.case(rewrites(1, add_=0, add=1))
def a_residual_sum(x, y):
    """Nothing else can reach the memory that is written."""
    h = x.sin()
    h += y
    return h.relu()


@adds.case(rewrites(3, add_=0, add=3))
def the_blocks_of_a_resnet(resnet, images):
    """Each block ends with such a sum."""
    return resnet(images)


@adds.case(rewrites(2, add_=0, add=2))
def methods_and_earlier_readers(x, y):
    """Reads from before the write do no harm. Keep `alpha`."""
    h = x.sin()
    before = h.T.cos()
    return h.add_(y, alpha=3).add_(other=x).relu(), before


@adds.case(behaves(), weight=2)
def a_write_to_an_input(x, y):
    """The caller sees that write, also through a view."""
    rows = x.view(6, 8)
    rows += y
    return rows.relu()


@adds.case(behaves(), weight=2)
def the_old_node_is_read_later(x, y):
    """After a bare `add_`, Dynamo's graph goes on using the node that was written to."""
    h = x.sin()
    h.add_(y)
    return h.relu()


@adds.case(behaves(), weight=2)
def a_view_from_before_the_write(x, y):
    """The view has been made by then, but nothing has read it yet."""
    h = x.sin()
    row = h.T[0]
    h += y
    return h.relu(), row


@adds.case(behaves(), weight=2)
def a_write_to_a_part(x, y):
    """The node that is written has no other user. Whose memory is it?"""
    h = x.sin()
    top = h[:3]
    top += y[:3]
    return h.relu()


@adds.case(behaves(), weight=2)
def a_sum_that_would_be_promoted(x, y):
    """A sum in place keeps the dtype of its left side."""
    h = x.half()
    h += y
    return h.relu()


@adds.case(behaves())
def a_sum_that_would_get_other_strides(x, y):
    """`contiguous` copies this slice. It would not copy the result of a plain sum."""
    h = x.sin()[:, :4]
    h += y[:, :4]
    return h.contiguous().mul_(2) + h


# choose_passes


def leaves(for_inductor: bool, **remaining_ops: lowered.Remaining) -> Judge:
    def try_on(answer, program: Program) -> None:
        passes = answer(for_inductor)
        require(isinstance(passes, list | tuple), f"Return a list of passes, not {passes!r}.")
        gm, inputs = program.prepared
        with torch.no_grad():
            apply_pass(lambda gm: sum(run_pass(a_pass, gm) for a_pass in passes), gm, inputs)
        expect_remaining(gm, remaining_ops)
        for conv in (n for n in calls(gm) if for_inductor and op_name(n) == "conv2d"):
            weight = constant_of(arguments(conv)["weight"])
            is_ready = weight is not None and weight.is_contiguous(
                memory_format=torch.channels_last
            )
            expect(is_ready, "A convolution's weight does not have its channels last.")

    return Judge(try_on, caption=f"With for_inductor={for_inductor}:", prepare=held)


PACKED = {"linear": 0} if Requirement.ONEDNN.is_met else {}


@choose_passes.case(leaves(False, batch_norm=0, add_relu=3))
def a_resnet_on_its_own(resnet, images):
    """One pass has to clear the way for another."""
    return resnet(images)


@choose_passes.case(leaves(False, rms_norm=3, swiglu=1))
def a_llama_on_its_own(llama, tokens):
    """Without Inductor, the custom ops stay."""
    return llama(tokens)


@choose_passes.case(leaves(True, batch_norm=0, add_relu=0))
def a_resnet_for_inductor(resnet, images):
    """Weights are reordered only in a graph that writes to nothing."""
    return resnet(images)


@choose_passes.case(leaves(True, rms_norm=0, swiglu=0, **PACKED))
def a_llama_for_inductor(llama, tokens):
    """For all that a pass can tell, a function from outside torch may write to its arguments."""
    return llama(tokens)


# find_culprit


def _dropping(name: str, is_idle):
    def a_pass(gm) -> int:
        idle = [node for node in calls(gm) if is_idle(node) and same_kind(node, source_of(node))]
        for node in idle:
            node.replace_all_uses_with(source_of(node))
        tidy(gm)
        return len(idle)

    a_pass.__name__ = name
    return a_pass


def share_results(gm) -> int:
    """Where two calls apply one op to the same tensors, keep only the first."""
    seen: dict[tuple, Any] = {}
    count = 0
    for node in calls(gm):
        if node.all_input_nodes and dtype_of(node) and not has_effect(node):
            key = node.target, *node.all_input_nodes, shape_of(node), dtype_of(node)
            if seen.setdefault(key, node) is not node:
                node.replace_all_uses_with(seen[key])
                count += 1
    tidy(gm)
    return count


SUSPECTS = (
    _dropping("drop_idle_casts", lambda node: op_name(node) in CASTS),
    _dropping("drop_times_one", lambda node: op_name(node) == "mul" and node.args[1:] == (1,)),
    _dropping("drop_plus_zero", lambda node: op_name(node) == "add" and node.args[1:] == (0,)),
    fuse_gates,
    share_results,
    _dropping("drop_idle_reshapes", lambda node: op_name(node) == "reshape"),
    _dropping("drop_idle_expands", lambda node: op_name(node) == "expand"),
    _dropping(
        "drop_idle_copies",
        lambda node: (
            op_name(node) == "contiguous" and example_value(source_of(node)).is_contiguous()
        ),
    ),
)


def search(answer, count: int, is_right):
    """Search among `count` passes. `is_right` gets the set of the numbers of those that run."""
    passes, trials = [partial(int, number) for number in range(count)], []

    def trial(chosen) -> bool:
        trials.append(numbers := [a_pass() for a_pass in chosen])
        return is_right(set(numbers))

    found = answer(passes, trial)
    for numbers in trials:
        require(numbers == list(range(len(numbers))), f"The passes {numbers} are not a prefix.")
    most = math.ceil(math.log2(max(count, 1))) + 2
    require(len(trials) <= most, f"That took {len(trials)} trials of {count}. The limit is {most}.")
    return found


FINDS, AFTER_FINDING = DIRECT.gated("finds", opens=True), DIRECT.gated("finds", opens=False)


@find_culprit.case(FINDS, weight=2)
def each_of_twenty_in_turn(find):
    """The first and the last can be at fault too."""
    for culprit in range(20):
        found = search(find, 20, is_right=lambda ran, culprit=culprit: culprit not in ran)
        expect_equal(found, culprit, "the index")


@find_culprit.case(AFTER_FINDING)
def nothing_is_wrong(find):
    """One trial is enough to tell."""
    for count in (9, 1, 0):
        expect_equal(search(find, count, is_right=lambda ran: True), None, "the result")


@find_culprit.case(AFTER_FINDING, weight=2)
def wrong_from_the_start(find):
    """Then the first pass is not to blame, and neither is the last."""
    for count in (9, 0):
        expect_error(ValueError, search, find, count, lambda ran: False)
        expect_error(ValueError, search, find, count, lambda ran: 1 / 0)


@find_culprit.case(FINDS, weight=2)
def a_pass_that_makes_the_model_raise(find):
    """An error is one more way to be wrong."""
    expect_equal(search(find, 12, is_right=lambda ran: 7 not in ran or 1 / 0), 7, "the index")


@find_culprit.case(FINDS)
def a_pass_that_comes_twice(find):
    """It may do harm only the second time."""
    expect_equal(find([print] * 4, lambda passes: len(passes) < 3), 2, "the index")


def among(order) -> Judge:
    def try_on(find, program: Program) -> None:
        (original, inputs), passes = program.prepared, order()

        def is_right(chosen) -> bool:
            gm = copy.deepcopy(original)
            for a_pass in chosen:
                a_pass(gm)
            return disagreement(original(*inputs)[0], gm(*inputs)[0]) is None

        found = find(passes, is_right)
        culprit = passes.index(share_results)
        expect(is_equal(found, culprit), f"The pass {found!r} is not at fault.")

    return Judge(try_on, kind="finds", caption="The passes are SUSPECTS.", prepare=held)


@find_culprit.case(among(lambda: list(SUSPECTS)))
def the_planted_miscompile(llama, tokens):
    """Return an index into `passes`."""
    return llama(tokens)


# time_fairly


class Bench:
    """Candidates that double x. Their calls take these many seconds, on a clock of our own."""

    def __init__(self, **seconds: list[float]) -> None:
        self.now = 100.0
        self.order: list[str] = []
        self.grad_modes: set[bool] = set()
        self.candidates = {name: partial(self._call, name, iter(s)) for name, s in seconds.items()}

    def time(self, answer, x, rounds: int):
        found = answer(self.candidates, x, rounds, lambda: self.now)
        require(isinstance(found, dict), f"Return a dictionary, not {found!r}.")
        return {name: tuple(pair) for name, pair in found.items()}

    def _call(self, name: str, seconds, x):
        taken = next(seconds, 0)
        require(taken > 0, f"{name} is called more than 1 + rounds times.")
        self.now += taken
        self.order.append(name)
        self.grad_modes.add(torch.is_grad_enabled())
        return 2 * x


TIMES, AFTER_TIMING = DIRECT.gated("times", opens=True), DIRECT.gated("times", opens=False)


@time_fairly.case(TIMES)
def a_first_call_that_compiles(measure, x):
    """Take every time from `clock`."""
    found = Bench(eager=[3, 3, 3, 3], compiled=[40, 2, 2, 2]).time(measure, x, rounds=3)
    expect_equal(found, {"eager": (3, 3), "compiled": (40, 2)}, "the times")


@time_fairly.case(TIMES)
def a_lucky_call_and_a_slow_one(measure, x):
    """Neither is typical, and the first call is not one of the rounds."""
    found = Bench(only=[50, 4, 30, 1, 6, 5]).time(measure, x, rounds=5)
    expect_equal(found, {"only": (50, 5)}, "the times")
    expect_equal(Bench(only=[9, 4, 1]).time(measure, x, rounds=2), {"only": (9, 2.5)}, "the times")


@time_fairly.case(AFTER_TIMING, weight=2)
def the_candidates_take_turns(measure, x):
    """If the machine slows down halfway, that must cost them all alike."""
    bench = Bench(a=[1] * 4, b=[1] * 4, c=[1] * 4)
    bench.time(measure, x, rounds=3)
    turns = [sorted(bench.order[start : start + 3]) for start in range(0, 12, 3)]
    expect(turns == [["a", "b", "c"]] * 4, f"The calls came in the order {' '.join(bench.order)}.")


@time_fairly.case(AFTER_TIMING, weight=2)
def a_fast_candidate_that_is_wrong(measure, x):
    """Rounding is no disagreement. Another value, or a NaN, is."""
    bench = Bench(eager=[1] * 20)
    bench.candidates["rounded"] = lambda x: 2.0002 * x
    bench.time(measure, x, rounds=1)
    for wrong in (F.relu, lambda x: x * torch.nan, lambda x: 2 * x[None]):
        bench.candidates |= {"wrong": wrong, "last": lambda x: x + x}
        expect_error(ValueError, bench.time, measure, x, 1)


@time_fairly.case(AFTER_TIMING)
def the_first_candidate_is_the_baseline(measure, x):
    """Each of these is near its neighbours, and one is too far from the first."""
    bench = Bench(z=[1, 1])
    bench.candidates |= {"a": lambda x: 2.0016 * x, "b": lambda x: 2.0032 * x}
    expect_error(ValueError, bench.time, measure, 1000 * x, 1)


@time_fairly.case(AFTER_TIMING)
def no_gradients_are_recorded(measure, x):
    """A change of grad mode between two calls would compile the model again."""
    bench = Bench(a=[1, 1], b=[1, 1])
    bench.time(measure, x, rounds=1)
    expect(bench.grad_modes == {False}, "A call was made with grad mode on.")
    expect(torch.is_grad_enabled(), "Grad mode was left off.")
