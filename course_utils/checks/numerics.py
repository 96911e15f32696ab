"""Visible cases of lab 24."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

from course_utils.harness.expect import expect, require
from course_utils.harness.inputs import normal
from course_utils.harness.labs import Judge, Lab, Program
from course_utils.harness.outcomes import Fault
from course_utils.judges.costs import by_cost
from course_utils.labs.numerics import bytes_moved, storage_error, values_of
from course_utils.torch_private import TorchDispatchMode, tree_leaves

bfloat16 = partial(normal, dtype=torch.bfloat16)
float16 = partial(normal, dtype=torch.float16)

LAB = Lab("24_numerics", makers={"x": normal(64, 64)})
round_fraction = LAB.exercise("round_fraction", points=2)
run_as_fused = LAB.exercise("run_as_fused", points=3)
invariant_sum = LAB.exercise("invariant_sum", points=3)
is_miscompiled = LAB.exercise("is_miscompiled", points=8)
choose_narrow = LAB.exercise("choose_narrow", points=4)
LAB.question("what_an_acquittal_proves", points=2)


class _Calls(TorchDispatchMode):
    """Notes each op that runs, and the dtypes of what it gives."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: list = []
        self.dtypes: set[torch.dtype] = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        self.ops.append(op)
        self.dtypes |= {t.dtype for t in tree_leaves(results) if isinstance(t, Tensor)}
        return results


def _differ(a: Tensor, b: Tensor) -> Tensor:
    return ~torch.isclose(a, b, rtol=0, atol=0, equal_nan=True)


def _require_like(actual, shape, dtype, what: str) -> None:
    require(type(actual) is Tensor, f"{what} is a {type(actual).__name__}, and not a tensor.")
    require(actual.shape == shape, f"{what} has the shape {(*actual.shape,)}, not {(*shape,)}.")
    require(actual.dtype == dtype, f"{what} has the dtype {actual.dtype}, not {dtype}.")


def _expect_same_bits(actual, expected: Tensor, what: str) -> None:
    _require_like(actual, expected.shape, expected.dtype, what)
    wrong = _differ(actual, expected)
    if wrong.any():
        first = f"{actual[wrong][0].item()!r}, where {expected[wrong][0].item()!r} was expected"
        message = f"{what} differs in {wrong.sum()} of {wrong.numel()} elements. One is {first}."
        expect(False, message, Fault.OTHER_VALUES)


# round_fraction


def _rounds(answer, program: Program) -> None:
    x, bits, expected = program.function(*program.args)
    given = x.clone()
    with _Calls() as calls:
        result = answer(given, bits)
    require(not calls.dtypes & {torch.bfloat16, torch.float16}, "It casts to half precision.")
    _expect_same_bits(result, expected.float(), "The result")
    require(not _differ(given, x).any(), "It changes its argument.")


rounds = Judge(_rounds, caption="It returns x, bits, and what is expected:")


@round_fraction.case(rounds)
def as_bfloat16_does(x):
    """Take the nearer of the two neighbours, for negative numbers too."""
    return x, 7, x.bfloat16()


@round_fraction.case(rounds, weight=3)
def ties():
    """With two bits, the numbers from 4 to 8 are 4, 5, 6 and 7. Which have an even last bit?"""
    x = torch.tensor([4.5, 5.5, 6.5, 7.5, -4.5, -5.5, 4.5001])
    return x, 2, torch.tensor([4, 6, 6, 8, -4, -6, 5])


@round_fraction.case(rounds)
def the_ends_of_the_range():
    """The largest float32 has no finite neighbour above it. Near zero, the steps stop shrinking."""
    x = torch.tensor([3.4e38, -3.4e38, 3.3e38, torch.inf, -torch.inf, 0.0, 1e-39, 1e-45])
    return x, 7, x.bfloat16()


@round_fraction.case(rounds)
def every_nan_stays_one():
    """A NaN has an exponent of all ones, and any fraction but 0. What does rounding do to that?"""
    x = torch.tensor([0x7FC00000, 0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float)
    return x, 7, torch.full([4], torch.nan)


# run_as_fused


def fuses_to(kernels) -> Judge:
    """`kernels` is the program as Inductor runs it. It gets the inputs in float32."""

    def prepare(program: Program):
        results = program.function(*program.args)
        expected = kernels(*(x.float() for x in program.args))
        rounded = [value.to(like.dtype) for value, like in zip(expected, results, strict=True)]
        return make_fx(program.function)(*program.args), rounded

    def try_on(answer, program: Program) -> None:
        gm, expected = program.prepared
        results = answer(copy.deepcopy(gm), [x.clone() for x in program.args])
        is_list = isinstance(results, list | tuple) and len(results) == len(expected)
        require(is_list, f"Expected a list of {len(expected)} tensor(s).")
        for index, pair in enumerate(zip(results, expected, strict=True)):
            _expect_same_bits(*pair, f"Result {index}")

    return Judge(try_on, prepare=prepare)


def library_mm(a: Tensor, b: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return (a.to(dtype) @ b.to(dtype)).float()


fused_case = partial(run_as_fused.case, a=bfloat16(16, 16), b=bfloat16(16, 16))


@fused_case(fuses_to(lambda a, b: [torch.sub((a * b + a) * 0.3, b, alpha=2)]))
def a_chain(a, b):
    """Nothing between the loads and the store is in bfloat16. A call may have keywords."""
    return [torch.sub((a * b + a) * 0.3, b, alpha=2)]


@fused_case(fuses_to(lambda a, b: [a * b, a * b - a]))
def a_result_that_is_used_again(a, b):
    """Storing a value does not change the register that holds it."""
    product = a * b
    return [product, product - a]


@fused_case(fuses_to(lambda a, b: [library_mm(a * b + a, b) * 3 + a * b]), weight=3)
def a_product_in_the_middle(a, b):
    """The library reads its operands from memory, and writes its result there."""
    product = a * b
    return [(product + a) @ b * 3 + product]


@fused_case(fuses_to(lambda a, b: [a * 0.3 * b, a * 0.3 + b]), weight=2)
def casts_in_the_program(a, b):
    """A cast decides the dtype in which a value would be stored. Is this one stored?"""
    scaled = (a.float() * 0.3).bfloat16()
    return [scaled * b, scaled.float() + b]


@fused_case(
    fuses_to(lambda a, b: [library_mm(a * a + b, b, torch.float16) * a + b]),
    a=float16(16, 16),
    b=float16(16, 16),
)
def float16_too(a, b):
    """Each node knows its own dtype."""
    return [(a * a + b) @ b * a + b]


# invariant_sum

MAX_CALLS = 500
_ADDS_UP = ("sum", "mean", "mm", "mv", "dot", "conv", "pool", "norm", "index_add", "scatter_")


def summed(answer, x: Tensor) -> Tensor:
    """The answer's sums, which must be right, and made by the rules."""
    given = x.clone()
    with _Calls() as calls:
        sums = answer(given)
    _require_like(sums, x.shape[:-1], torch.float32, "The result")
    require(torch.equal(given, x), "It changes its argument.")
    theirs = [op for op in calls.ops if any(word in op.name() for word in _ADDS_UP)]
    require(not theirs, f"It leaves the order to the library, in {theirs[:1]}.")
    require(torch.float64 not in calls.dtypes, "It computes in float64.")
    require(len(calls.ops) <= MAX_CALLS, f"It calls {len(calls.ops):,} ops, of {MAX_CALLS}.")
    error = ((sums - x.double().sum(-1)).abs() / x.abs().sum(-1)).max()
    message = f"A sum is off by {error:.1g} of the sum of its terms' magnitudes."
    expect(error <= 1e-6, message, Fault.OTHER_VALUES)
    return sums


def _sums_alike(answer, program: Program) -> None:
    first, *others = (summed(answer, x) for x in program.function(*program.args))
    for other in others:
        _expect_same_bits(other[: len(first)], first, "Beside the first tensor's, a later sum")


sums_alike = Judge(_sums_alike, caption="Rows that these tensors share must have the same sums:")


@invariant_sum.case(sums_alike, x=normal(64, 256))
def alone_and_in_a_batch(x):
    """The order of the additions must not depend on the number of rows."""
    return x[:4], x[:17], x


@invariant_sum.case(sums_alike, x=normal(16, 100), weight=4)
def padded_with_zeros(x):
    """Adding zero is exact. But does the length decide which of the other terms meet?"""
    return x, F.pad(x, (0, 1)), F.pad(x, (0, 28)), F.pad(x, (0, 900))


@invariant_sum.case(sums_alike)
def rows_of_one_element(x):
    """There is nothing to add, and the last dimension still goes."""
    return x[:, :1], F.pad(x[:, :1], (0, 2))


@invariant_sum.case(sums_alike)
def a_long_row_of_equal_terms():
    """A term that is added to a much larger total loses bits, and here always the same way."""
    return [torch.full((1, 100_003), 0.1)]


# is_miscompiled


def _gives_verdict(guilty: bool, answer, program: Program) -> None:
    function, compiled = program.function(*program.args)
    state = function.state_dict if isinstance(function, nn.Module) else dict
    inputs = copy.deepcopy(program.args)
    before = copy.deepcopy(tree_leaves([inputs, state()]))
    verdict = answer(function, compiled, inputs)
    require(type(verdict) is bool, f"It returns a {type(verdict).__name__}, and not a bool.")
    for old, new in zip(before, tree_leaves([inputs, state()]), strict=True):
        is_kept = old.dtype == new.dtype and not _differ(old, new).any()
        require(is_kept, "It changes the caller's model or inputs.")
    mistake = "acquits a miscompile" if guilty else "convicts an honest compiler"
    expect(verdict == guilty, f"It {mistake}.", Fault.WRONG_RESULT)


# Each side pays after the other, so neither verdict earns anything by itself.
_PAIR = "It returns the function, and what a compiler made of it:"
acquits = Judge(partial(_gives_verdict, False), "acquits", "convicts", _PAIR)
convicts = Judge(partial(_gives_verdict, True), "convicts", "acquits", _PAIR)


def fused(function):
    """As one kernel runs it: in float32, with one rounding at the end."""
    return lambda x: function(x.float()).to(x.dtype)


def rms_norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def running_sum(x: Tensor) -> Tensor:
    """From left to right, with an accumulator of x's own dtype."""
    return sum(x.unbind(-1)[1:], x[..., 0])


def classifier() -> nn.Module:
    layers = nn.Embedding(50, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Linear(32, 32)
    return nn.Sequential(*layers)


def token_ids() -> Tensor:
    return torch.randint(50, (64,))


@is_miscompiled.case(acquits, x=bfloat16(64, 64))
def fewer_roundings(x):
    """Most elements differ from eager's. Which side is nearer to the truth?"""

    def function(x):
        return (x * x + x).sin() * x - x

    return function, fused(function)


@is_miscompiled.case(convicts)
def the_tanh_form_of_gelu(x):
    """This error would be lost in the rounding of bfloat16. But the program is in float32."""
    return F.gelu, partial(F.gelu, approximate="tanh")


@is_miscompiled.case(acquits, x=bfloat16(64, 64))
def eager_loses_every_digit(x):
    """A large difference from eager proves nothing, if it is eager that is far off."""

    def function(x):
        return (x + 512) - 512

    return function, fused(function)


@is_miscompiled.case(acquits, x=bfloat16(64, 64))
def one_more_rounding(x):
    """An honest compiler may be a little less accurate than eager."""
    return F.silu, lambda x: x * x.sigmoid()


@is_miscompiled.case(acquits, x=normal(256, 16))
def an_ill_conditioned_variance(x):
    """Both are far from the truth, and from each other. How hard is this program to get right?"""

    def variance(x):
        return (x + 300).square().mean(-1) - (x + 300).mean(-1).square()

    return variance, lambda x: variance(x.flip(-1))


@is_miscompiled.case(acquits, x=lambda: torch.randint(1, 1000, (64, 64)).float())
def eager_is_exactly_right(x):
    """Any multiple of no error is no error. How much may one rounding cost?"""
    return lambda x: (x * 41) / 41, lambda x: (x * 41) * (1 / 41)


@is_miscompiled.case(acquits, x=float16(64, 64))
def only_eager_overflows(x):
    """The fused kernel keeps the square in float32, and is right where eager gives infinity."""

    def function(x):
        return (200 * x).square() / 1000

    return function, fused(function)


@is_miscompiled.case(acquits, x=bfloat16(64, 64))
def nan_and_infinity_on_both_sides(x):
    """NaN equals nothing, and infinity minus infinity is NaN."""

    def function(x):
        return (x * 0.3).log() + 1 / (x - 0.5).relu()

    return function, fused(function)


@is_miscompiled.case(acquits, tokens=token_ids)
def a_model_in_training_mode(tokens):
    """Each call moves the running statistics. All must start alike, and leave no trace."""
    model = classifier().bfloat16()
    return model, lambda tokens: model[3](fused(F.gelu)(model[:2](tokens)))


@is_miscompiled.case(acquits, x=bfloat16(64, 64))
def a_choice_that_eager_gets_wrong(x):
    """Integers are not rounded, but may come from numbers that were. These are float64's."""
    return lambda x: (x + 64).argmax(-1), lambda x: x.argmax(-1)


@is_miscompiled.case(convicts, x=lambda: torch.randn(64, 64) / 10)
def a_wrong_eps(x):
    """Only a truth that is free of the program's own casts shows how accurate eager is."""
    return rms_norm, partial(rms_norm, eps=1e-5)


@is_miscompiled.case(convicts, x=lambda: torch.rand(8, 1025))
def the_last_term_is_dropped(x):
    """One part in a thousand is far more than float32 loses in this sum."""
    return lambda x: x.sum(-1), lambda x: x[:, :1024].sum(-1)


@is_miscompiled.case(convicts, x=lambda: torch.rand(4, 2048).bfloat16())
def an_accumulator_in_bfloat16(x):
    """Every step is a correct rounding, and the total is still far worse than eager's."""
    return lambda x: x.sum(-1), running_sum


@is_miscompiled.case(convicts, x=bfloat16(32768, 4))
def one_wrong_row_among_many(x):
    """An average over all the elements hides a few that are badly wrong."""
    return torch.sigmoid, lambda x: torch.cat([x[:-1].sigmoid(), torch.zeros_like(x[-1:])])


@is_miscompiled.case(convicts)
def a_sigmoid_that_overflows(x):
    """Every comparison with NaN is false. Which verdict does that give you?"""
    return lambda x: (64 * x).sigmoid(), lambda x: (64 * x).exp() / (1 + (64 * x).exp())


@is_miscompiled.case(convicts)
def a_fault_beside_an_infinity(x):
    """An element that is not finite must not excuse the others."""
    return lambda x: (x.abs() + 1) / (x > 0), lambda x: (x.abs() + 1.001) / (x > 0)


@is_miscompiled.case(convicts, x=float16(64, 64))
def a_fault_where_eager_overflows(x):
    """In some elements, eager's error is infinite. What does that do to your tolerance?"""
    return lambda x: (200 * x).square() / 1000, fused(lambda x: (200 * x).square() / 800)


@is_miscompiled.case(convicts)
def a_nan_that_is_hidden(x):
    """The program gives NaN in any precision, so a number there is wrong."""
    return lambda x: x.sqrt() * 0, torch.zeros_like


@is_miscompiled.case(convicts)
def a_small_result_beside_a_rough_one(x):
    """One result's rounding says nothing about another's."""
    return (
        lambda x: {"rough": (x + 1e5) - 1e5, "fine": [x / 1000]},
        lambda x: {"rough": (x + 1e5) - 1e5, "fine": [x / 1001]},
    )


@is_miscompiled.case(convicts)
def a_write_that_is_lost(x):
    """The results agree. What else can the caller see?"""
    return lambda x: x.mul_(2).sum(-1), lambda x: (x * 2).sum(-1)


@is_miscompiled.case(convicts, tokens=token_ids)
def an_integer_that_is_off_by_one(tokens):
    """No tolerance applies to an integer, however large it is."""
    return lambda tokens: tokens + 10**9, lambda tokens: tokens + 10**9 + 1


@is_miscompiled.case(convicts, x=bfloat16(64, 64))
def the_last_cast_is_missing(x):
    """The values are better than eager's, and the caller was promised another dtype."""
    return torch.exp, lambda x: x.float().exp()


@is_miscompiled.case(convicts)
def a_result_of_another_shape(x):
    """Broadcasting would let these two be compared."""
    return lambda x: x.sum(0), lambda x: x.sum(0, keepdim=True)


@is_miscompiled.case(convicts)
def a_result_is_missing(x):
    """`zip` stops at the end of the shorter list."""
    return lambda x: (x, x), lambda x: (x,)


# choose_narrow

TRIALS_PER_VALUE = 4


def within(budget: float, reference: int = 0) -> Judge:
    def cost_of(answer, program: Program) -> int:
        gm = program.prepared
        error_of, values = storage_error(gm, program.args), values_of(gm)
        theirs = copy.deepcopy(gm)  # so that no edit of it can change the cost
        ours = dict(zip(values_of(theirs), values, strict=True))
        limit = TRIALS_PER_VALUE * len(values)
        trials = iter(range(limit))

        def translated(nodes) -> set:
            is_valid = isinstance(nodes, set | frozenset | list | tuple) and {*nodes} <= {*ours}
            require(is_valid, "Expected a set of nodes, each one of values_of(gm).")
            return {ours[node] for node in nodes}

        def counted(nodes) -> float:
            require(next(trials, None) is not None, f"It calls error_of more than {limit} times.")
            return error_of(translated(nodes))

        narrow = translated(answer(theirs, counted, budget))
        error = error_of(narrow)
        expect(error <= budget, f"The error is {error:.4g}, and the budget is {budget}.")
        return bytes_moved(gm, narrow)

    def prepare(program: Program):
        return make_fx(program.function)(*program.args)

    return by_cost(cost_of, lambda gm, error_of, budget: set(), "bytes", reference, prepare)


def draws(*shape: int):
    """Drawn in float64, since processors differ in the last bits of a draw."""
    return lambda: torch.randn(shape, dtype=torch.float64)


def normalised(x: Tensor) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return centred * torch.rsqrt((centred * centred).mean(-1, keepdim=True) + 1e-5)


@choose_narrow.case(within(0.002, 168_704), x=draws(32, 16), up=draws(16, 64), down=draws(64, 16))
def a_residual_stream(x, up, down):
    """Values that each fit in the budget may not fit in it together."""
    for _ in range(3):
        x = x + F.silu(normalised(x) @ up / 4) @ down / 16
    return x


@choose_narrow.case(within(0.002, 164_160), q=draws(48, 8), keys=draws(8, 48), v=draws(48, 8))
def attention_written_out(q, keys, v):
    """A score's absolute error becomes its weight's relative error."""
    for _ in range(2):
        scores = normalised(q) @ keys
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        q = q + (weights / weights.sum(-1, keepdim=True)) @ v
    return q


@choose_narrow.case(within(0.003, 119_424), x=draws(32, 16), w=draws(16, 48), out=draws(48, 4))
def a_norm_of_values_far_from_zero(x, w, out):
    """Rounding is relative to a value's size, and a subtraction can remove most of that size."""
    h = normalised(x * 0.5 + 1) @ w
    h = normalised(h.tanh() + 2)
    return (h * h.sigmoid()) @ out
