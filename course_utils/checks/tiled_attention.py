"""Visible cases of lab 06."""

import math
import random
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from course_utils.graphs.behaviour import mismatch
from course_utils.graphs.meters import Usage, measure, with_products_spoilt
from course_utils.harness.expect import (
    expect,
    expect_close,
    expect_equal,
    expect_rounded_once,
    expect_same_behaviour,
    require,
)
from course_utils.harness.labs import DIRECT, Judge, Lab, Numbers, Program
from course_utils.labs.tiled_attention import attention_op, everything, whole_mask
from course_utils.torch_private import TorchDispatchMode

LAB = Lab(
    "06_tiled_attention",
    makers={
        "scores": lambda: 3 * torch.randn(2, 5, 8),
        "values": lambda: torch.randn(2, 8, 3),
        "x": lambda: torch.randn(random.randint(3, 9), 10),
    },
)
merge_softmax = LAB.exercise("merge_softmax", points=2)
numel_recorder = LAB.exercise("NumelRecorder", points=2)
tiled_attention = LAB.exercise("tiled_attention", points=6)
decoding_mask = LAB.exercise("decoding_mask", points=2)
masked_attention = LAB.exercise("masked_attention", points=4)
attention_backward = LAB.exercise("attention_backward", points=4)
LAB.question("what_tiling_buys", points=2)


# merge_softmax


def _summary(scores: Tensor, values: Tensor):
    top = scores.amax(-1, keepdim=True)
    total = (scores.logsumexp(-1, keepdim=True) - top).exp().nan_to_num(0)
    return top, total, total * (scores.softmax(-1).nan_to_num(0) @ values)


def _merges(answer, program: Program) -> None:
    scores, values = (t.double() for t in program.function(*program.args))
    halves = [
        _summary(*half) for half in zip(scores.chunk(2, -1), values.chunk(2, -2), strict=True)
    ]
    originals = [[t.clone() for t in half] for half in halves]
    expect_close(answer(*halves), _summary(scores, values), "The merged summary")
    expect_close(halves, originals, "Afterwards, an argument")


merges = Judge(_merges, caption="The first four keys are merged with the last four:")


@merge_softmax.case(merges)
def two_ordinary_halves(scores, values):
    """Both sums of each half were taken relative to that half's own maximum."""
    return scores, values


@merge_softmax.case(merges)
def scores_far_from_zero(scores, values):
    """Take the exponential only of differences, and only of those that are at most 0."""
    return 1000 * scores, values


@merge_softmax.case(merges)
def every_score_very_negative(scores, values):
    """Only -inf needs a stand-in. No finite maximum may be clamped."""
    return scores - 1e5, values


@merge_softmax.case(merges, weight=3)
def rows_with_no_keys(scores, values):
    """An empty set has the summary (-inf, 0, 0). What is -inf minus -inf?"""
    scores[:, 0, :4] = scores[:, 1, 4:] = scores[:, 2] = -torch.inf
    return scores, values


# NumelRecorder


def records(multiple: float) -> Judge:
    """The largest new tensor has this many times the elements of x."""

    def try_on(recorder_class, program: Program) -> None:
        recorder = recorder_class()
        require(isinstance(recorder, TorchDispatchMode), "It is not a TorchDispatchMode.")
        expected = program.function(*(t.clone() for t in program.args))
        with recorder:
            result = program.function(*program.args)
        expect_close(result, expected, "Under your mode, the result")
        expect_equal(recorder.max_numel, round(multiple * program.args[0].numel()), "max_numel")

    return Judge(try_on)


@numel_recorder.case(records(3))
def the_largest_is_not_the_last(x):
    """Count elements, whatever their dtype, and keep the maximum over all the ops."""
    return torch.cat([x > 0] * 3).sum(dim=0)


@numel_recorder.case(records(0.1), weight=2)
def a_view_is_not_a_new_tensor(x):
    """A view allocates nothing, even if it is larger than its base or starts further in."""
    return x[:, 1:].expand(100, -1, -1).sum(dim=(0, 2))


@numel_recorder.case(records(0.1))
def a_write_is_not_a_new_tensor(x):
    """An in-place op returns one of its arguments, which may be a keyword argument."""
    torch.ones(x.shape, out=x)
    return x.mul_(2).sum(dim=1)


@numel_recorder.case(records(0.9))
def several_results_and_a_number(x):
    """An op may return several tensors, the largest of them last, or no tensor at all."""
    return torch.split_with_sizes_copy(x, [1, 9], dim=1)[0][0, 0].item()


@numel_recorder.case()
def a_call_without_kwargs(NumelRecorder, x):
    """The default of `kwargs` is None, which `**` cannot unpack."""
    recorder = NumelRecorder()
    result = recorder.__torch_dispatch__(torch.ops.aten.neg.default, (), (x,))
    expect_close(result, -x, "The result")
    expect_equal(recorder.max_numel, x.numel(), "max_numel")


# Attention: each case's function returns q, k and v, the block, and `causal` or a mask.


def qkv(queries: int, keys: int, d: int = 8, dv: int = 8, heads=(2, 2), dtype=torch.float32):
    sizes = (queries, d), (keys, d), (keys, dv)
    return [torch.randn(*heads, *size).to(dtype) for size in sizes]


def lower_triangle(rows: Tensor, columns: Tensor) -> Tensor:
    return columns <= rows


def _mask_of(q: Tensor, k: Tensor, rule) -> Tensor:
    allowed = {True: lower_triangle, False: everything}.get(rule, rule)
    return whole_mask(allowed, q.shape[-2], k.shape[-2]).expand(*q.shape[:-1], k.shape[-2])


def _exact(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v = q.double(), k.double(), v.double()
    scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~mask, -torch.inf)
    return F.scaled_dot_product_attention(q, k, v, mask), scores.logsumexp(-1)


def _tiles_in(mask: Tensor, block: int) -> int:
    return sum(bool(t.any()) for rows in mask.split(block, -2) for t in rows.split(block, -1))


def _expect_near(actual: Tensor, exact: Tensor, dtype: torch.dtype, what: str) -> None:
    require(isinstance(actual, Tensor), f"{what} is a {type(actual).__name__}, not a tensor.")
    expect_equal(actual.dtype, dtype, f"the dtype of {what.lower()}")
    # Huge scores cost even float64 some digits, so it is held to float32's tolerance.
    narrow = torch.float32 if dtype == torch.float64 else dtype
    expect_close(actual.to(narrow), exact.to(narrow), what)


def _expect_tiled(usage: Usage, tensors: list[Tensor], block: int, mask: Tensor, work: int) -> None:
    """`work` is the multiply-adds that one query and one key need."""
    tile, sizes = math.prod(mask.shape[:-2]) * block**2, [t.numel() for t in tensors]
    largest = max(tile, *sizes)
    expect(
        usage.largest <= largest, f"It made {usage.largest} elements at once; {largest} is allowed."
    )
    least, most = int(mask.sum()) * work, _tiles_in(mask, block) * tile * work
    done = f"Its matrix products did {usage.multiply_adds} multiply-adds"
    needed = f"the tiles need between {least} and {most}"
    expect(0.9 * least <= usage.multiply_adds <= 1.1 * most, f"{done}; {needed}.")


def _expect_products_matter(answer, tensors: list[Tensor], block: int, rule) -> None:
    """The first two blocks are enough to tell."""
    call = *(t[:, :, : 2 * block].contiguous() for t in tensors), block, rule
    try:
        sabotaged = with_products_spoilt(answer, *call)
    except Exception:  # an answer may check its own numbers
        return
    unused = "With other values from its matrix products, the result is the same."
    expect(mismatch(answer(*call), sabotaged), f"{unused} It has to come from them.")


def _expect_lean(usage: Usage, tensors: list[Tensor], block: int) -> None:
    tile = math.prod(tensors[0].shape[:-2]) * block**2
    limit = 4 * (16 * tile + 4 * sum(t.numel() for t in tensors))
    expect(usage.peak_bytes <= limit, f"It held {usage.peak_bytes} bytes; {limit} is allowed.")


def _forward_problem(program: Program):
    (q, k, v), block, rule = program.function()
    mask = _mask_of(q, k, rule)
    return q, k, v, block, rule, mask, _exact(q, k, v, mask), _tiles_in(mask, block)


def _forward(answer, program: Program, metered: str) -> Numbers:
    q, k, v, block, rule, mask, (exact, exact_lse), needed = program.prepared
    originals = [q.clone(), k.clone(), v.clone()]
    call = (answer, q, k, v, block, rule)
    found, usage = measure(*call) if metered else (answer(*call[1:]), Usage())
    wanted = "(out, tiles)" if isinstance(rule, bool) else "(out, lse, tiles)"
    require(isinstance(found, tuple) and len(found) == wanted.count(",") + 1, f"Return {wanted}.")
    out, *lse, tiles = found
    expect_close([q, k, v], originals, "Afterwards, an input")
    _expect_near(out, exact, q.dtype, "The output")
    if q.dtype.itemsize == 2:
        expect_rounded_once(out, exact, "The output")
    if lse:
        _expect_near(lse[0], exact_lse, torch.promote_types(q.dtype, torch.float32), "The lse")
    expect_equal(tiles, needed, "the number of tiles")
    if metered == "tiles":
        _expect_tiled(usage, [q, k, v, out], block, mask, q.shape[-1] + v.shape[-1])
        _expect_products_matter(answer, [q, k, v], block, rule)
    elif metered == "memory":
        _expect_lean(usage, [q, k, v, out], block)
    return {"tiles": int(tiles)}


def _backward_problem(program: Program):
    (q, k, v), block, rule = program.function()
    mask, wide = _mask_of(q, k, rule), [t.double().requires_grad_() for t in (q, k, v)]
    out, lse = _exact(wide[0], wide[1], wide[2], mask)
    grad = torch.randn(out.shape).to(q.dtype)
    exact = torch.autograd.grad(out, wide, grad.double())
    lse = lse.detach().to(torch.promote_types(q.dtype, torch.float32))
    given = [grad, q.detach(), k.detach(), v.detach(), out.detach().to(q.dtype), lse]
    return given, block, rule, mask, exact


def _backward(answer, program: Program, metered: str) -> None:
    given, block, rule, mask, exact = program.prepared
    _, q, _, v, _, _ = given
    originals, call = [t.clone() for t in given], (*given, block, rule)
    found, usage = measure(answer, *call) if metered else (answer(*call), Usage())
    require(isinstance(found, tuple | list) and len(found) == 3, "Return (dq, dk, dv).")
    expect_close(given, originals, "Afterwards, an input")
    for name, actual, expected in zip("qkv", found, exact, strict=True):
        _expect_near(actual, expected, q.dtype, f"The gradient of {name}")
    if q.dtype.itemsize == 2:
        expect_rounded_once(found[2], exact[2], "The gradient of v")
    if metered == "tiles":
        _expect_tiled(usage, given, block, mask, 3 * q.shape[-1] + 2 * v.shape[-1])
        _expect_products_matter(answer, given, block, rule)
    elif metered == "memory":
        _expect_lean(usage, given[:5], block)


def _judges(check, problem) -> list[Judge]:
    """For values, for tiles and for memory. Nothing pays until the answer is seen to tile."""
    caption = "The arguments: q, k and v; the block; the mask."
    return [
        Judge(partial(check, metered=""), "", "tiles", caption, problem),
        Judge(partial(check, metered="tiles"), "tiles", "", caption, problem),
        Judge(partial(check, metered="memory"), "", "tiles", caption, problem),
    ]


attends, really_tiles, keeps_no_tiles = _judges(_forward, _forward_problem)
differentiates, tiles_backward, keeps_no_tiles_backward = _judges(_backward, _backward_problem)


@tiled_attention.case(attends)
def whole_tiles():
    """The plainest call: two blocks each way, and no mask."""
    return qkv(16, 16), 8, False


@tiled_attention.case(attends, weight=2)
def ragged_and_unequal_sizes():
    """Queries and keys differ in number, v has its own width, and the last tiles are short."""
    return qkv(13, 22, d=6, dv=3), 8, False


@tiled_attention.case(attends)
def causal():
    """Query i sees keys 0 to i. Only the tiles on the diagonal need a mask."""
    return qkv(21, 21), 8, True


@tiled_attention.case(attends, weight=2)
def causal_with_more_queries_than_keys():
    """The diagonal starts in the top left corner, whatever the two lengths."""
    return qkv(27, 11), 8, True


@tiled_attention.case(attends, weight=3)
def half_precision():
    """Widen q, k and v before the first product, and round once, at the end."""
    return qkv(24, 80, dtype=torch.bfloat16), 8, False


@tiled_attention.case(attends, weight=3)
def very_negative_scores_in_float64():
    """Float64 must not be narrowed, and no finite number can stand in for -inf."""
    q, k, v = qkv(12, 12, dtype=torch.float64)
    q[..., 0], k[..., 0] = 2e5, -2e5
    return (q, k, v), 4, True


@tiled_attention.case(attends, weight=2)
def very_large_scores_in_float64():
    """`exp` overflows unless the maximum is taken off first."""
    q, k, v = qkv(12, 12, dtype=torch.float64)
    return (2000 * q, k, v), 4, False


@tiled_attention.case(really_tiles, weight=2)
def no_tensor_outgrows_a_tile():
    """The head size is tiny here, so a whole row of tiles is far larger than any input."""
    return qkv(128, 128, d=2, dv=2, heads=(1, 2)), 32, False


@tiled_attention.case(really_tiles, weight=2)
def tiles_above_the_diagonal_cost_nothing():
    """Skip a tile before you multiply, and make the mask one tile at a time too."""
    return qkv(128, 128, d=2, dv=2, heads=(1, 1)), 32, True


@tiled_attention.case(keeps_no_tiles, weight=2)
def tiles_are_not_kept():
    """Merge each tile as soon as it is made, and let it go."""
    return qkv(64, 1600, d=2, dv=2, heads=(1, 1)), 64, False


def band(rows: Tensor, columns: Tensor) -> Tensor:
    return (rows - columns).abs() <= 5


@masked_attention.case(attends)
@attention_backward.case(differentiates)
def nothing_is_masked():
    """The lse is that of the scaled scores, and the scale comes into dq and dk too."""
    return qkv(13, 22, d=6, dv=3), 8, everything


@masked_attention.case(attends, weight=2)
@attention_backward.case(differentiates)
def a_band():
    """In a tile at the edge of the band, some rows have no key at all."""
    return qkv(29, 29), 8, band


@masked_attention.case(attends, weight=2)
@attention_backward.case(differentiates, weight=2)
def rows_with_no_key_anywhere():
    """Such a row gives zeros, has an lse of -inf, and passes no gradient on."""
    return qkv(20, 12), 8, lambda rows, columns: columns <= rows - 10


@masked_attention.case(attends)
@attention_backward.case(differentiates)
def extreme_scores_in_float64_under_a_band():
    """A row's maximum in a tile where it has no key is -inf, not 0. Masked scores can be huge."""
    q, k, v = qkv(29, 29, dtype=torch.float64)
    q[..., 0], k[..., 0] = 100, -60 - 3 * torch.arange(29)
    return (q, k, v), 16, band


@masked_attention.case(attends)
@attention_backward.case(differentiates)
def a_mask_for_each_sequence():
    """The mask has four dimensions here. A tile is skipped only if no sequence needs it."""
    lengths = torch.tensor([3, 14]).view(2, 1, 1, 1)
    return qkv(9, 26), 8, lambda rows, columns: (columns < lengths) & (rows >= 0)


@masked_attention.case(attends, weight=2)
@attention_backward.case(differentiates, weight=2)
def half_precision_under_a_mask():
    """Work in float32. The lse is float32 too, and the other results are rounded once."""
    return qkv(64, 64, dtype=torch.bfloat16), 8, lower_triangle


@masked_attention.case(really_tiles)
@attention_backward.case(tiles_backward)
def small_tiles_and_none_wasted():
    """Ask `allowed` about one tile at a time, and before you multiply."""
    return qkv(160, 160, d=2, dv=2, heads=(1, 1)), 32, band


@masked_attention.case(keeps_no_tiles)
@attention_backward.case(keeps_no_tiles_backward)
def masked_tiles_are_not_kept():
    """Use each tile as soon as it is made, and let it go."""
    return qkv(64, 2560, d=2, dv=2, heads=(1, 1)), 64, everything


@attention_backward.case(replace(DIRECT, pays_after="tiles"))
def as_the_backward_of_a_compiled_op(attention_backward):
    """An op's results must be new tensors, with the shapes and dtypes of q, k and v."""

    def forward(q, k, v, block, allowed):
        return (*(t.float() for t in _exact(q, k, v, _mask_of(q, k, allowed))), 0)

    op = attention_op("course_cases::attention", forward, attention_backward, 8, everything)
    inputs = [t.requires_grad_() for t in qkv(10, 19)]
    sdpa, compiled = F.scaled_dot_product_attention, torch.compile(op, backend="aot_eager")
    expect_same_behaviour(sdpa, compiled, inputs, "The compiled op")


# decoding_mask


def expect_mask(
    answer, queries: int, keys: int, lengths: list[int], window, rows: list[str]
) -> None:
    """`rows` has a line for each query of each sequence, with # for a key that is allowed."""
    allowed = answer(queries, torch.tensor(lengths), window)
    require(callable(allowed), f"Expected a function, got {allowed!r}.")
    shape = len(lengths), 1, queries, keys
    mask = whole_mask(allowed, queries, keys)
    expect_equal((tuple(mask.shape), mask.dtype), (shape, torch.bool), "the shape and dtype")
    drawn = ["".join(".#"[key] for key in row) for row in mask.flatten(0, 2).tolist()]
    expect_equal(drawn, rows, "the rows")
    corner = allowed(torch.arange(queries)[-1:, None], torch.arange(keys)[None, 2:])
    expect(
        torch.equal(corner, mask[..., -1:, 2:]),
        "Given only the last row and the columns from 2 on, it answers differently.",
    )


@decoding_mask.case()
def as_many_queries_as_keys(decoding_mask):
    """With no cache and no window, this is the usual causal mask."""
    expect_mask(decoding_mask, 3, 3, [3], None, ["#..", "##.", "###"])


@decoding_mask.case(weight=2)
def two_new_tokens(decoding_mask):
    """The queries are the last tokens of the sequence, not the first."""
    expect_mask(decoding_mask, 2, 5, [5], None, ["####.", "#####"])


@decoding_mask.case(weight=2)
def padding(decoding_mask):
    """Each sequence ends at its own length. One that is shorter than the queries has empty rows."""
    expect_mask(decoding_mask, 2, 5, [4, 1], None, ["###..", "####.", ".....", "#...."])


@decoding_mask.case(weight=2)
def a_sliding_window(decoding_mask):
    """A window of 2 is the token itself and the one before."""
    expect_mask(decoding_mask, 2, 5, [5], 2, ["..##.", "...##"])
