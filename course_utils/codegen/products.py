"""Matrix products, convolutions and attention, each as rows that meet packed panels.

A *panel* is as many columns of the right operand as a tile is wide, stored row after row. Packing
is a view that is copied, so for a constant it runs once, as any kernel on constants does.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from course_utils.codegen import terms
from course_utils.codegen.indexing import Index, Size, count, divided, estimate
from course_utils.codegen.parts import PARTS
from course_utils.codegen.terms import AtenIsFaster, Lowering, Term
from course_utils.codegen.tiles import Sizes, Tile, blocking_by, this_processor
from course_utils.loops.bodies import Apply, Value
from course_utils.loops.c_code import has_threads

FEW = 2  # rows or columns, with which most of a tile would be wasted
MANY_ROWS = 1024  # for which a matrix is packed whole, since each task would do it again
SMALL_MATRIX = 2**16  # elements. On one like that, no library is worth ending a stretch for
MAX_HEAD = 256  # attention's sums for a head of values live on the stack


@dataclass(eq=False, kw_only=True)
class Product(Term):
    """Of rows `[*batch, M, *depth]` and a matrix. It is `[*batch, M, N]`, in float32."""

    tile: Tile
    task: tuple[int, int]  # its rows and its columns
    is_packed: bool  # if not, each task packs what it needs of the matrix
    order: Sequence[int]  # of its dimensions in memory


class Dots(Term):
    """A product as plain loops."""


@dataclass(eq=False, kw_only=True)
class Attention(Term):
    """Of queries, transposed keys, values, and perhaps a mask."""

    tile: Tile
    scale: float
    is_causal: bool


def matmul(left: Term, right: Term) -> Term:
    """`[*batch, M, K]` times `[*batch, K, N]`, in float32."""
    rows, columns = left.shape[-2], right.shape[-1]
    if estimate(columns) <= FEW or (rows == 1 and not right.is_constant):
        return _dots(left, right)
    is_packed = right.is_constant or estimate(rows) >= MANY_ROWS
    return _tiled(_as_rows(left, strided=1), right, range(len(left.shape)), is_packed)


def convolution(
    x: Term, weight: Term, stride: Index, padding: Index, dilation: Index, groups: int, sizes: Index
) -> Term:
    """With the channels innermost, a window is a few runs of consecutive elements.

    `sizes` are the result's, after its batch and its channels.
    """
    (batch, _, *_), (outputs, inputs, *window) = x.shape, weight.shape
    space = range(2, len(x.shape))
    x = terms.permute(terms.pad(x, {d: (padding[d - 2],) * 2 for d in space}), [0, *space, 1])
    x = _as_rows(x, strided=len(x.shape))
    weight = terms.permute(weight, [*space, 1, 0])
    window_rows = PARTS.get().products.window_rows
    windows = window_rows(x, sizes, (*window, inputs), stride, dilation, groups)
    windows = terms.reshape(windows, [groups, count([batch, *sizes]), *window, inputs])
    if inputs == 1 and groups > 1:
        weight = terms.kept(terms.cast(weight, torch.float32))
    weight = terms.reshape(weight, [count([*window, inputs]), groups, outputs // groups])
    weight = terms.permute(weight, [1, 0, 2])
    if inputs == 1 and groups > 1:  # each lane is a channel, and there is nothing to pack
        result = _dots(windows, weight)
    else:
        result = _tiled(windows, weight, order=(1, 0, 2), is_packed=True)
    result = terms.reshape(terms.permute(result, [1, 0, 2]), [batch, *sizes, outputs])
    return terms.permute(result, [0, len(sizes) + 1, *range(1, len(sizes) + 1)])


def attention(q: Term, k: Term, v: Term, mask: Term | None, is_causal: bool, scale: float) -> Term:
    """Each is `[batch, heads, length, size]`. A row that may see no key gives zeros."""
    batch, heads, queries, _ = q.shape
    sharing = divided(heads, k.shape[1])[0]
    is_few = estimate(queries) <= FEW and not is_causal
    k, v = (k, v) if is_few else (_as_rows(each, strided=2) for each in (k, v))
    k, v = (terms.along(each, 1, heads, lambda h: divided(h, sharing)[0]) for each in (k, v))
    k = terms.permute(k, [0, 1, 3, 2])
    if is_few:
        return _attend_by_dots(q, k, v, mask, scale)
    if not isinstance(v.shape[-1], int) or v.shape[-1] > MAX_HEAD:
        raise terms.LeftToAten(f"its heads may have more than {MAX_HEAD} channels")
    _expect_tiles_to_win(q)
    tile, _ = _cut_up([queries, *v.shape[-2:], batch * heads], torch.float32)
    sources = [_as_rows(q, strided=1), k, v]
    if mask is not None:
        wide = _as_rows(terms.expand(mask, [*mask.shape[:-1], k.shape[-1]]), strided=1)
        sources.append(terms.expand(wide, [batch, heads, queries, k.shape[-1]]))
    shape = batch, heads, queries, v.shape[-1]
    return Attention(shape, torch.float32, sources, tile=tile, scale=scale, is_causal=is_causal)


def _attend_by_dots(q: Term, k: Term, v: Term, mask: Term | None, scale: float) -> Term:
    """For a token or two, each key and value is read once, from where it lies."""

    def number(value: float) -> Term:
        return terms.full((), value, torch.float32)

    scores = terms.pointwise("mul", _dots(q, k), number(scale))
    scores = scores if mask is None else terms.pointwise("add", scores, mask)
    lowest = number(torch.finfo(torch.float32).min)
    top = terms.pointwise("maximum", terms.reduced("maximum", scores, [3]), lowest)
    weights = terms.kept(terms.pointwise("exp", terms.pointwise("sub", scores, top)))
    total = terms.cast(terms.reduced("add", weights, [3]), torch.float32)
    # Only a row that sees nothing has a total below 1.
    return terms.pointwise("div", _dots(weights, v), terms.pointwise("maximum", total, number(1)))


def _dots(left: Term, right: Term) -> Term:
    """The left operand's depth may have several dimensions."""
    rank = len(right.shape)
    depth = left.shape[rank - 1 :]
    right = terms.reshape(right, [*right.shape[:-2], *depth, right.shape[-1]])

    def element(lowering: Lowering, index: Index) -> Value:
        *batch, row, column = index

        def item(k: Index) -> Value:
            a, b = lowering.at(left, [*batch, row, *k]), lowering.at(right, [*batch, *k, column])
            return Apply("mul", (a, b))

        return lowering.reduce("add", depth, item, torch.float32)

    return Dots((*left.shape[: rank - 1], right.shape[-1]), torch.float32, [left, right], element)


def _tiled(rows: Term, right: Term, order: Sequence[int], is_packed: bool) -> Term:
    shape = (*rows.shape[: len(right.shape) - 1], right.shape[-1])
    if estimate(shape[-2]) > FEW:
        _expect_tiles_to_win(right)
    tile, task = _cut_up([shape[-2], *right.shape[-2:], count(shape[:-2])], right.dtype)
    if is_packed:
        right = terms.kept(PARTS.get().products.pack_panels(right, tile.width), strided=None)
    else:
        right = terms.kept(right, strided=2, in_any_order=True)
    return Product(
        shape, torch.float32, [rows, right], tile=tile, task=task, is_packed=is_packed, order=order
    )


def _cut_up(sizes: Sequence[Size], weights: torch.dtype) -> tuple[Tile, tuple[int, int]]:
    """The tile for a product of these `Sizes`, and the rows and the columns of a task."""
    choose, processor = PARTS.get().products.choose_blocking, this_processor()
    blocking = blocking_by(choose, Sizes(*map(estimate, sizes)), processor)
    tile = Tile(blocking.tile_rows, blocking.vectors, processor.lanes, weights)
    return tile, (blocking.task_rows, blocking.panels * tile.width)


def _expect_tiles_to_win(operand: Term) -> None:
    if estimate(count(operand.shape)) <= SMALL_MATRIX:
        return
    if not has_threads() and torch.get_num_threads() > 1:
        raise AtenIsFaster("this C compiler's kernels run on one thread")
    if operand.dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("amx_bf16"):
        raise AtenIsFaster("this processor has a unit for matrices of bfloat16")


def _as_rows(term: Term, strided: int) -> Term:
    """The queries, keys and values of a layer come from the same rows, which are widened once."""
    if strided not in term.as_rows:
        term.as_rows[strided] = terms.kept(terms.cast(term, torch.float32), strided)
    return term.as_rows[strided]


def pooled(op: str, x: Term, window: Index, stride: Index, padding: Index, sizes: Index) -> Term:
    """Reduce each window of the last dimensions. `sizes` are those of the result there."""
    first = len(x.shape) - len(window)
    margins = {
        dim: (before, (size - 1) * jump + taps - x.shape[dim] - before)
        for dim, (taps, jump, before, size) in enumerate(
            zip(window, stride, padding, sizes, strict=True), first
        )
    }
    padded = terms.pad(x, margins, 0 if op == "add" else -math.inf)
    # The windows are those of a convolution with a group for each channel.
    batch, channels = (1, 1, *x.shape[:first])[-2:]
    image = terms.reshape(padded, [batch, channels, *padded.shape[first:]])
    image = terms.permute(image, [0, *range(2, len(image.shape)), 1])
    window_rows, adjacent = PARTS.get().products.window_rows, (1,) * len(window)
    windows = window_rows(image, sizes, (*window, 1), stride, adjacent, channels)
    windows = terms.permute(windows, [1, 0, *range(2, len(windows.shape))])
    total = terms.reduced(op, windows, range(2 + len(sizes), len(windows.shape)))
    return terms.reshape(total, [*x.shape[:first], *sizes])
