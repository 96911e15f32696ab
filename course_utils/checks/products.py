"""Visible cases of lab 22."""

import ctypes
import math
import re
import subprocess
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from course_utils.codegen.fusion import in_order
from course_utils.codegen.terms import Term, along, cast, kept, permute, pointwise, reduced, reshape
from course_utils.codegen.tiles import Blocking, Processor, Sizes, fault_in
from course_utils.harness.expect import Failure, expect, expect_close, require
from course_utils.harness.inputs import normal
from course_utils.harness.labs import Judge, Lab, Maker, Program
from course_utils.harness.outcomes import Fault
from course_utils.harness.shortcuts import disarmed, forbidden_functions
from course_utils.judges.costs import by_cost
from course_utils.labs.products.simulator import LAPTOP, ONE_SIZE, PHONE, SERVER, cycles
from course_utils.labs.products.values import Meaningless, term_of, values_of
from course_utils.loops.c_code import REQUIRES, compiler_command
from course_utils.loops.libraries import empty_kernel_folder

LANES = 4  # in the cases of write_tile, on any machine


def whole(*shape: int) -> Maker:
    """Small whole numbers, whose products and sums are exact in any order."""
    return lambda: (torch.randint(1, 9, shape) * torch.randn(shape).sign()).float()


LAB = Lab(
    "22_products",
    makers={"left": whole(8, 7), "right": whole(7, 6 * LANES), "sums": whole(8, 6 * LANES)},
    requires=REQUIRES,
)
write_tile = LAB.exercise("write_tile", points=5)
pack_panels = LAB.exercise("pack_panels", points=3, requires=())
choose_blocking = LAB.exercise("choose_blocking", points=5, requires=())
end_of_epilogue = LAB.exercise("end_of_epilogue", points=4, requires=())
window_rows = LAB.exercise("window_rows", points=3, requires=())
LAB.question("why_one_row_is_slow", points=2)


# write_tile: here the macros count their uses, and none can reach outside its operand.

_COUNTING = """
typedef float Vector __attribute__((vector_size(16), aligned(4)));
enum { _STRAY, _LEFTS, _RIGHTS, _SUMS_IN_A_STEP };
static struct { float *left; Vector *right, *sums; long *counts, rows, vectors, depth, adds; } _t;
static long _k = -1;
static Vector _nowhere;

static int _within(long n, long size) { return (n >= 0 && n < size) || !++_t.counts[_STRAY]; }
static float _left(long r) {
    _t.counts[_LEFTS]++;
    return _within(r, _t.rows) && _within(_k, _t.depth) ? _t.left[r * _t.depth + _k] : 0;
}
static Vector _right(long v) {
    _t.counts[_RIGHTS]++;
    int is_there = _within(v, _t.vectors) && _within(_k, _t.depth);
    return is_there ? _t.right[_k * _t.vectors + v] : _nowhere;
}
static Vector *_sum(long r, long v) {
    _t.counts[_SUMS_IN_A_STEP] += _k >= 0;
    return _within(r, _t.rows) && _within(v, _t.vectors) ? _t.sums + r * _t.vectors + v : &_nowhere;
}

// A variable that is given no value then holds NaN, and not 0 by luck.
static void _litter(void) { volatile int junk[4096]; for (int n = 0; n < 4096; n++) junk[n] = -1; }
void run(void tile(void), const typeof(_t) *trial) { _t = *trial, _k = -1, _litter(), tile(); }

#define FOR_EACH_STEP for (_k = 0; _k < _t.depth || (_k = -1, 0); _k++)
#define LEFT(r) _left(r)
#define RIGHT(v) _right(v)
#define SUMS(r, v) (*_sum(r, v))
#define ADDS (_t.adds + 0)
"""


def _tile_text(answer, rows: int, vectors: int) -> str:
    text = answer(rows, vectors)
    require(type(text) is str, f"Expected C as a string, got {text!r}.")
    code = re.sub(r"//[^\n]*|/\*.*?\*/", "", text, flags=re.DOTALL)
    if found := re.search(r"\[|\b(for|while|goto|return|_\w+)\b", code):
        rule = "no array, loop or return of its own, and no name that begins with _"
        require(False, f"The C has `{found[0]}`. It may have {rule}.")
    walks = len(re.findall(r"\bFOR_EACH_STEP\b", code))
    require(walks == 1, f"The C must have FOR_EACH_STEP once, and has it {walks} times.")
    return text


def _compile_tiles(answer, shapes: list[tuple[int, int]]) -> ctypes.CDLL:
    tiles = [f"void tile_{r}_{v}(void) {{\n{_tile_text(answer, r, v)}\n}}" for r, v in shapes]
    with empty_kernel_folder() as folder:
        strict = "-Werror=implicit-function-declaration"
        command = [*compiler_command(), "-O0", strict, "-o", str(folder / "case.so")]
        source = "\n".join([_COUNTING, *tiles])
        done = subprocess.run(command, input=source, capture_output=True, text=True)
        complaints = re.findall(r"error: .*", done.stderr) or [done.stderr]
        require(done.returncode == 0, f"The C compiler says {complaints[0]}\n{tiles[0]}")
        return ctypes.CDLL(str(folder / "case.so"))


def _run_tile(
    library: ctypes.CDLL, shape: tuple[int, int], left: Tensor, right: Tensor, sums: Tensor | None
) -> list[int]:
    """Return the loads of the left and of the right, and the uses of the sums within a step."""
    (rows, vectors), name = shape, f"write_tile{shape}"
    left, right = left[:rows].contiguous(), right[:, : vectors * LANES].contiguous()
    expected, counts = left @ right, torch.zeros(4, dtype=torch.int64)
    result = torch.full_like(expected, math.nan)
    if sums is not None:
        expected += result.copy_(sums[:rows, : vectors * LANES])
    pointers = [each.data_ptr() for each in (left, right, result, counts)]
    trial = (ctypes.c_long * 8)(*pointers, rows, vectors, len(right), sums is not None)
    library.run(library[f"tile_{rows}_{vectors}"], trial)
    strays, *uses = counts.tolist()
    require(not strays, f"{name} reaches outside its tile, or loads an operand outside a step.")
    if wrong := (result != expected).nonzero().tolist():
        at = tuple(wrong[0])
        found = f"the sum at {at} is {result[at].item()}, and should be {expected[at].item()}"
        raise Failure(f"For {name}, {found}.", Fault.OTHER_VALUES)
    return uses


def multiplies(*shapes: tuple[int, int], counted: bool = False) -> Judge:
    def try_on(answer, program: Program) -> None:
        left, right, sums = program.function(*program.args)
        library, steps = _compile_tiles(answer, list(shapes)), len(right)
        for rows, vectors in shapes:
            lefts, rights, in_a_step = _run_tile(library, (rows, vectors), left, right, sums)
            if counted:
                tile = f"A step of write_tile({rows}, {vectors})"
                expect(not in_a_step, f"{tile} uses SUMS, which is memory.")
                loads = f"loads {lefts / steps:g} floats and {rights / steps:g} vectors"
                is_least = lefts <= rows * steps and rights <= vectors * steps
                expect(is_least, f"{tile} {loads}, for {rows * vectors} multiply-adds.")

    return Judge(try_on, caption="the left, the right, and the sums so far if ADDS is true")


@write_tile.case(multiplies((1, 1), (2, 3)))
def the_first_chunk(left, right):
    """ADDS is false, and the sums hold NaN. Do your totals start from zero?"""
    return left, right, None


@write_tile.case(multiplies((1, 1), (3, 2)))
def a_later_chunk(left, right, sums):
    """ADDS is true, so what the sums hold must be kept."""
    return left, right, sums


@write_tile.case(multiplies((2, 2)))
def small_terms_and_a_large_sum():
    """In float32, 2**24 + 0.5 is 2**24. Eight halves together are not lost."""
    return torch.ones(2, 8), torch.full((8, 8), 0.5), torch.full((2, 8), 2.0**24)


@write_tile.case(multiplies((6, 2), (3, 4), counted=True), weight=3)
def each_operand_is_loaded_once(left, right, sums):
    """Each use of a macro is an access to memory. A variable can be a register."""
    return left, right, sums


# pack_panels and window_rows


def _describes(term: Any, expected: Tensor) -> None:
    require(isinstance(term, Term), f"Expected a Term, got {term!r}.")
    try:
        values = values_of(term)
    except Meaningless as error:
        raise Failure(str(error)) from None
    expect_close(values, expected, "The term")


def packs(symbolic: tuple[int, ...] = ()) -> Judge:
    def try_on(answer, program: Program) -> None:
        matrix, width = program.function(*program.args)
        panels = [F.pad(each, (0, width - each.shape[-1])) for each in matrix.split(width, -1)]
        _describes(answer(term_of(matrix, symbolic), width), torch.stack(panels, -3))

    return Judge(try_on, caption="the matrix, and the width of a panel")


@pack_panels.case(packs(), matrix=normal(3, 12))
def three_whole_panels(matrix):
    """Which column of the matrix is column j of panel p?"""
    return matrix, 4


@pack_panels.case(packs(), matrix=normal(3, 10))
def a_last_panel_that_is_not_full(matrix):
    """Past the end of a row lies the next row, and no zero."""
    return matrix, 4


@pack_panels.case(packs(), matrices=normal(2, 3, 5, 7))
def a_batch_of_matrices(matrices):
    """There may be any number of dimensions before the last two."""
    return matrices, 4


@pack_panels.case(packs(symbolic=(0, 1)), matrix=normal(5, 11))
def sizes_that_are_symbols(matrix):
    """`math.ceil` and `<` need a number. `parts` and arithmetic also take a symbol."""
    return matrix, 8


# choose_blocking

_SIMULATOR = forbidden_functions(("course_utils.labs.products.simulator:simulate",))


def _chosen(answer, sizes: Sizes, processor: Processor) -> Blocking:
    called: list[str] = []
    try:
        with disarmed(_SIMULATOR, called):
            blocking = answer(sizes, processor)
    finally:
        require(not called, "Your answer runs the simulator. It needs an estimate of its own.")
    fault = fault_in(blocking, processor)
    require(not fault, fault)
    return Blocking(*blocking)


def _cost_of_blocking(answer, program: Program) -> int:
    sizes, processor = program.function()
    blocking = _chosen(answer, sizes, processor)
    for rows in (1, 30, 5000):
        other = _chosen(answer, sizes._replace(rows=rows), processor)
        widths = f"{blocking.vectors} vectors wide, but {other.vectors} if the rows are {rows}"
        require(other.vectors == blocking.vectors, f"For {sizes} a panel is {widths}.")
    return cycles(sizes, blocking, processor)


def takes(reference: int = 0) -> Judge:
    return by_cost(_cost_of_blocking, lambda *_: ONE_SIZE, "cycles", reference)


@choose_blocking.case(takes(7_752_012))
def a_large_product():
    """How often is each operand fetched from beyond the cache?"""
    return Sizes(rows=384, depth=3072, columns=384), LAPTOP


@choose_blocking.case(takes(159_310))
def little_work_for_each_thread():
    """The product takes as long as its busiest thread."""
    return Sizes(rows=70, depth=768, columns=144), LAPTOP


@choose_blocking.case(takes(66_148))
def few_columns_on_wide_vectors():
    """Padding costs as much as real columns do."""
    return Sizes(rows=784, depth=576, columns=40), SERVER


@choose_blocking.case(takes(35_488))
def a_batch_of_small_products():
    """Each member of the batch has tasks of its own."""
    return Sizes(rows=130, depth=96, columns=130, batches=6), SERVER


@choose_blocking.case(takes(8_423_968))
def a_small_cache():
    """A chunk of the task's rows is read again for each panel. Is it still in the cache?"""
    return Sizes(rows=300, depth=2304, columns=256), replace(PHONE, threads=3)


# end_of_epilogue


def a_tensor(*shape: int) -> Term:
    return Term(shape, torch.float32)


def ends_at(expected: str) -> Judge:
    """The case returns its variables. `y` is the product, and what nothing uses is a result."""

    def try_on(answer, program: Program) -> None:
        named = program.function()
        users: dict[Term, list[Term]] = {term: [] for term in in_order(list(named.values()))}
        for term in users:
            for source in term.sources:
                users[source].append(term)
        for term in [term for term in users if not users[term]]:
            users[term].append(result := kept(term))
            users[result] = []
        given = {term: list(own) for term, own in users.items()}
        end = answer(named["y"], given)
        require(isinstance(end, Term), f"Expected a Term, got {end!r}.")
        require(given == users, "The caller's `users` was changed.")
        found = next((f"`{name}`" for name, term in named.items() if term is end), "another term")
        expect(end is named[expected], f"Expected `{expected}`, got {found}.", Fault.WRONG_RESULT)

    judge = Judge(try_on, caption="y is the product, and a term that nothing uses is a result")
    return judge.gated("fuse", opens=expected != "y")


@end_of_epilogue.case(ends_at("active"))
def a_bias_and_an_activation():
    """The bias is smaller than the product, and is simply loaded."""
    y = a_tensor(4, 6)
    biased = pointwise("add", y, a_tensor(6))
    active = pointwise("tanh", biased)
    return locals()


@end_of_epilogue.case(ends_at("silu"))
def paths_that_meet_again():
    """Two users are no obstacle, if both are computed in the same kernel."""
    y = a_tensor(4, 6)
    gate = pointwise("sigmoid", y)
    silu = pointwise("mul", y, gate)
    return locals()


@end_of_epilogue.case(ends_at("biased"))
def a_value_that_two_results_need():
    """A kernel stores one tensor. Where would the other result get its operand?"""
    y = a_tensor(4, 6)
    biased = pointwise("add", y, a_tensor(6))
    first, second = pointwise("sin", biased), pointwise("cos", biased)
    return locals()


@end_of_epilogue.case(ends_at("scores"))
def a_reduction_on_one_path():
    """The paths meet again, but a task holds only a part of each row."""
    y = a_tensor(4, 6)
    scores = pointwise("exp", y)
    total = reduced("add", scores, [1])
    weights = pointwise("div", scores, total)
    return locals()


@end_of_epilogue.case(ends_at("half"))
def views_in_the_middle_and_at_the_end():
    """A view only changes the index. Storing one saves nothing."""
    y = a_tensor(4, 6)
    heads = reshape(y, [4, 2, 3])
    half = cast(heads, torch.bfloat16)
    by_head = permute(half, [1, 0, 2])
    return locals()


@end_of_epilogue.case(ends_at("y"))
def a_product_that_is_broadcast():
    """A task stores one element for each of its sums. How many would this be?"""
    y = a_tensor(4, 6)
    larger = pointwise("add", y, a_tensor(3, 4, 6))
    return locals()


@end_of_epilogue.case(ends_at("y"))
def one_row_in_every_row():
    """The number of elements is the same. But most of the sums give none, and some give four."""
    y = a_tensor(4, 6)
    repeated = along(y, 0, 4, lambda row: 0)
    active = pointwise("tanh", repeated)
    return locals()


# window_rows

_CONVOLUTIONS: dict[int, Callable[..., Tensor]] = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


def _has_the_windows(answer, program: Program) -> None:
    """A convolution whose filters each pick one element of the window says what the rows hold."""
    image, settings = program.function(*program.args)
    taps, groups, ones = settings["taps"], settings.get("groups", 1), (1,) * (image.dim() - 2)
    stride, dilation = settings.get("stride", ones), settings.get("dilation", ones)
    window = (*taps, image.shape[-1] // groups)
    picks = torch.eye(math.prod(window)).repeat(groups, 1).unflatten(1, window).movedim(-1, 1)
    picked = _CONVOLUTIONS[len(taps)](
        image.movedim(-1, 1), picks, None, stride, 0, dilation, groups
    )
    expected = picked.movedim(1, -1).unflatten(-1, (groups, -1)).movedim(-2, 0)
    term = answer(term_of(image), tuple(picked.shape[2:]), window, stride, dilation, groups)
    _describes(term, expected.unflatten(-1, window))
    is_a_view = all(each.is_view for each in in_order([term]) if each.sources)
    require(is_a_view, "The term must be made of views alone, so that nothing is copied.")


WINDOWS = Judge(_has_the_windows, caption="the image with its channels last, and the convolution")


@window_rows.case(WINDOWS, image=normal(2, 5, 6, 3))
def a_plain_convolution(image):
    """Where in the image does the window of a pixel begin?"""
    return image, {"taps": (2, 3)}


@window_rows.case(WINDOWS, image=normal(1, 9, 11, 2))
def stride_and_dilation(image):
    """One spreads the windows, and the other the taps within a window."""
    return image, {"taps": (3, 2), "stride": (2, 3), "dilation": (1, 2)}


@window_rows.case(WINDOWS, image=normal(2, 4, 4, 6))
def three_groups(image):
    """A group has consecutive channels."""
    return image, {"taps": (2, 2), "groups": 3}


@window_rows.case(WINDOWS, signal=normal(2, 9, 4))
def one_dimension_of_space(signal):
    """`len(pixels)` says how many there are."""
    return signal, {"taps": (3,), "stride": (2,)}
