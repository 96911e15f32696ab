"""Each ATen op that we write code for, as terms.

A rule gets the shape and dtype of the call's result, and then the call's own arguments. A tensor
arrives as a term, and a symbolic size as an expression. What it returns is cast to that dtype.
For an op with several results, a rule gets the first one's, and returns a list of those it knows.
"""

import operator
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import sympy
import torch

from course_utils.codegen import products, terms
from course_utils.codegen.formulas import COMPARISONS, FOR_FLOATS, FOR_INTEGERS
from course_utils.codegen.indexing import Index, Size, count, divided, estimate, plain
from course_utils.codegen.terms import AtenIsFaster, LeftToAten, Term, Write
from course_utils.codegen.values import Fetch
from course_utils.graphs import CAST, RESHAPE, aten
from course_utils.graphs.calls import prims
from course_utils.serving.kernels import write_cache

MAX_JOINED = 8  # each part of a `cat` is a branch in the loop
MAX_SERIAL_SUM = 2**17

Rule = Callable[..., Any]


class Out(NamedTuple):
    shape: Index
    dtype: torch.dtype


VIEWS: dict[Any, Rule] = {}  # these never need code of their own
RULES: dict[Any, Rule] = {}
WRITES: dict[Any, Rule] = {}


def rule(table: dict[Any, Rule], *ops: Any) -> Callable[[Rule], Rule]:
    """An op without an overload's name stands for all its overloads."""

    def register(function: Rule) -> Rule:
        table.update(dict.fromkeys(ops, function))
        return function

    return register


def find(table: dict[Any, Rule], op: Any) -> Rule | None:
    return table.get(op) or table.get(getattr(op, "overloadpacket", None))


# Views


@rule(VIEWS, RESHAPE, aten.view.default, aten.squeeze, aten.unsqueeze, aten.alias)
def _reshape(out: Out, x: Term, *_: Any) -> Term:
    return terms.reshape(x, out.shape)


@rule(VIEWS, aten.permute)
def _permute(out: Out, x: Term, dims: list[int]) -> Term:
    return terms.permute(x, dims)


@rule(VIEWS, aten.expand)
def _expand(out: Out, x: Term, *_: Any, **__: Any) -> Term:
    return terms.expand(x, out.shape)


@rule(VIEWS, aten.slice.Tensor)
def _slice(out: Out, x: Term, dim: int = 0, start: Any = 0, end: Any = None, step: Any = 1) -> Term:
    dim %= len(x.shape)
    first = _from_the_front(start or 0, x.shape[dim])
    return terms.along(x, dim, out.shape[dim], lambda entry: first + step * entry)


@rule(VIEWS, aten.select.int)
def _select(out: Out, x: Term, dim: int, at: Size) -> Term:
    dim %= len(x.shape)
    entry = _from_the_front(at, x.shape[dim])
    return terms.view(x, out.shape, lambda *index: (*index[:dim], entry, *index[dim:]))


@rule(VIEWS, aten.split.Tensor, aten.split_with_sizes)
def _split(outs: list[Out], x: Term, _: Any, dim: int = 0) -> list[Term]:
    starts = accumulate((out.shape[dim] for out in outs), initial=0)
    return [_slice(out, x, dim, start) for out, start in zip(outs, starts, strict=False)]


@rule(VIEWS, aten.unbind.int)
def _unbind(outs: list[Out], x: Term, dim: int = 0) -> list[Term]:
    return [_select(out, x, dim, at) for at, out in enumerate(outs)]


VIEWS[operator.getitem] = lambda out, results, number: results[number]


def _from_the_front(entry: Size, size: Size) -> Size:
    """A negative entry counts from the end."""
    if isinstance(entry, int) and (entry >= 0 or isinstance(size, int)):
        return entry if entry >= 0 else max(size + entry, 0)
    return plain(sympy.Max(entry + size * sympy.Min(1, sympy.Max(-entry, 0)), 0))


# Copies, and tensors that come from nothing


@rule(RULES, aten.clone, CAST, aten.lift_fresh_copy)
def _clone(out: Out, x: Term, *_: Any, **__: Any) -> Term:
    return terms.cast(x, out.dtype)


@rule(RULES, aten.copy.default)
def _copy(out: Out, old: Term, new: Term, *_: Any) -> Term:
    return terms.cast(terms.expand(new, out.shape), out.dtype)


@rule(RULES, aten.full.default)
def _full(out: Out, shape: Any, number: Any, **_: Any) -> Term:
    return terms.expand(_as_a_term(number, out.dtype), out.shape)


@rule(RULES, aten.scalar_tensor)
def _scalar(out: Out, number: Any, **_: Any) -> Term:
    return _as_a_term(number, out.dtype)


@rule(RULES, prims.iota)
def _iota(out: Out, length: Size, *, start: Size, step: Size, **_: Any) -> Term:
    return terms.from_index(out.shape, lambda entry: start + step * entry)


@rule(RULES, aten.cat.default)
def _cat(out: Out, sources: list[Term], dim: int = 0) -> Term:
    if len(sources) > MAX_JOINED:
        raise AtenIsFaster(f"it joins more than {MAX_JOINED} tensors")
    return terms.cat([terms.cast(x, out.dtype) for x in sources], dim % len(out.shape))


@rule(RULES, aten.constant_pad_nd)
def _pad(out: Out, x: Term, margins: list[Size], number: Any = 0) -> Term:
    pairs = zip(margins[::2], margins[1::2], strict=True)
    return terms.pad(x, {len(x.shape) - 1 - n: pair for n, pair in enumerate(pairs)}, number)


@rule(RULES, aten.repeat)
def _repeat(out: Out, x: Term, times: Any) -> Term:
    def index_of(*index: Size) -> list[Size]:
        entries = zip(index[len(index) - len(x.shape) :], x.shape, strict=True)
        return [divided(entry, size)[1] for entry, size in entries]

    return terms.view(x, out.shape, index_of)


@rule(RULES, prims.rev)
def _reverse(out: Out, x: Term, dims: list[int]) -> Term:
    def index_of(*index: Size) -> list[Size]:
        return [x.shape[d] - 1 - entry if d in dims else entry for d, entry in enumerate(index)]

    return terms.view(x, out.shape, index_of)


@rule(RULES, aten.slice_scatter)
def _slice_scatter(
    out: Out, x: Term, new: Term, dim: int = 0, start: Any = 0, end: Any = None, step: Any = 1
) -> Term:
    if step != 1:
        raise LeftToAten("its slice has a step")
    dim %= len(x.shape)
    first = _from_the_front(start or 0, x.shape[dim])
    after = plain(first + new.shape[dim])
    before = terms.along(x, dim, first, lambda entry: entry)
    rest = terms.along(x, dim, plain(x.shape[dim] - after), lambda entry: after + entry)
    pieces = before, terms.cast(new, x.dtype), rest
    return terms.cat([piece for piece in pieces if piece.shape[dim] != 0], dim)


@rule(RULES, aten.select_scatter)
def _select_scatter(out: Out, x: Term, new: Term, dim: int, at: Size) -> Term:
    shape = [1 if d == dim % len(x.shape) else size for d, size in enumerate(x.shape)]
    return _slice_scatter(out, x, terms.reshape(new, shape), dim, at)


# Indexing


@rule(RULES, aten.embedding)
def _embedding(out: Out, table: Term, numbers: Term, *_: Any) -> Term:
    return terms.gather(table, {0: numbers}, may_wrap=False)


@rule(RULES, aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(out: Out, x: Term, indices: list[Term | None]) -> Term:
    numbers = {dim: each for dim, each in enumerate(indices) if each is not None}
    if any(each.dtype in (torch.bool, torch.uint8) for each in numbers.values()):
        raise LeftToAten("its index is a mask")
    return terms.gather(x, numbers, may_wrap=True)


@rule(RULES, aten.gather.default)
def _gather(out: Out, x: Term, dim: int, numbers: Term, **_: Any) -> Term:
    if not x.shape or not numbers.shape:
        raise LeftToAten("an operand has no dimensions")

    def element(lowering: terms.Lowering, index: Index) -> Any:
        entries = list(index)
        entries[dim] = lowering.at(numbers, index)
        return lowering.gather(x, entries, may_wrap=False)

    return Term(out.shape, x.dtype, [x, numbers], element)


@rule(WRITES, aten.copy_.default)
def _write(out: Any, target: Term, new: Term, *_: Any) -> Term:
    if not isinstance(terms.Lowering({}).at(target, [0] * len(target.shape)), Fetch):
        raise AtenIsFaster("there is only one place that its index can name")
    new = terms.cast(terms.expand(new, target.shape), target.dtype)
    return Write(target.shape, target.dtype, [new, target])


@rule(WRITES, aten.index_put_.default)
def _write_rows(out: Any, target: Term, indices: list[Any], new: Term, adds: bool = False) -> Term:
    if adds:
        raise LeftToAten("it accumulates")
    return _write(out, _index(out, target, indices), new)


@rule(WRITES, write_cache)
def _write_cache(out: Any, cache: Term, rows: Term, positions: Term) -> Term:
    if rows.shape != (*cache.shape[:-2], *positions.shape, cache.shape[-1]):
        raise LeftToAten("its rows do not fit the cache")
    return _write(out, terms.gather(cache, {len(cache.shape) - 2: positions}, False), rows)


# Pointwise operations

_POWERS: dict[Any, str] = {1: "clone", 2: "square", 3: "cube", 0.5: "sqrt", -0.5: "rsqrt"}
_POWERS |= {-1: "reciprocal"}
_OTHER_NAMES = {"clamp_min": "maximum", "clamp_max": "minimum"}


def _pointwise(op: str) -> Rule:
    def lower(out: Out, *operands: Any, alpha: Any = 1, **options: Any) -> Term:
        if op in ("add", "sub") and len(operands) == 3:
            *operands, alpha = operands  # type: ignore[assignment]
        if any(value is not None for value in options.values()):
            raise LeftToAten(f"it has {', '.join(options)}")
        dtype = _common_dtype(operands) if op in COMPARISONS else out.dtype
        is_logical = op.startswith("logical")
        wide = torch.float32 if dtype.is_floating_point else torch.int64
        if op not in (FOR_FLOATS if dtype.is_floating_point else FOR_INTEGERS):
            raise LeftToAten(f"it computes in {dtype}")
        # Arithmetic takes a number as it is. A comparison first rounds it, as it does a tensor.
        for_numbers = dtype if op in COMPARISONS or not dtype.is_floating_point else wide
        sources = [
            terms.cast(each, torch.bool if is_logical else dtype)
            if isinstance(each, Term) and (each.shape or is_logical)
            else _as_a_term(each, for_numbers)
            for each in operands
        ]
        if alpha != 1:
            sources[1] = terms.pointwise("mul", sources[1], _as_a_term(alpha, wide), dtype=wide)
        return terms.pointwise(op, *sources, dtype=torch.bool if op in COMPARISONS else wide)

    return lower


for _name in {*FOR_FLOATS, *FOR_INTEGERS, *_OTHER_NAMES} - {"clone", "where", "square"}:
    if hasattr(aten, _name):
        RULES[getattr(aten, _name)] = _pointwise(_OTHER_NAMES.get(_name, _name))


@rule(RULES, aten.where.self)
def _where(out: Out, condition: Term, *sides: Term) -> Term:
    cast = (terms.cast(side, out.dtype) for side in sides)
    return terms.pointwise("where", condition, *cast, dtype=out.dtype)


@rule(RULES, aten.pow.Tensor_Scalar)
def _power(out: Out, x: Term, exponent: Any) -> Term:
    if exponent not in _POWERS:
        raise LeftToAten(f"its exponent is {exponent}")
    return _pointwise(_POWERS[exponent])(out, x)


@rule(RULES, aten.bitwise_not)
def _invert(out: Out, x: Term) -> Term:
    return _pointwise("logical_not" if out.dtype == torch.bool else "bitwise_not")(out, x)


RULES[aten.remainder] = lambda out, x, divisor: _divide_wholly(out, x, divisor, "remainder")
RULES[aten.fmod] = lambda out, x, divisor: _divide_wholly(out, x, divisor, "fmod")


@rule(RULES, aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide_wholly(out: Out, x: Any, divisor: Any, rounding_mode: str | None) -> Term:
    """Only by a number, since a division by 0 would end the process."""
    if rounding_mode is None:
        return _pointwise("div")(out, x, divisor)
    if type(divisor) is not int or not 0 < divisor <= _largest_of(out.dtype):
        raise LeftToAten("it is not a whole division by a positive number")
    return _pointwise(f"divide_{rounding_mode}")(out, x, divisor)


def _largest_of(dtype: torch.dtype) -> int:
    return 0 if dtype.is_floating_point or dtype == torch.bool else torch.iinfo(dtype).max


def _common_dtype(operands: Sequence[Any]) -> torch.dtype:
    def stand_in(operand: Any) -> Any:
        if isinstance(operand, Term):
            return torch.empty([1] * len(operand.shape), dtype=operand.dtype, device="meta")
        return operand if isinstance(operand, int | float) else 0

    return torch.result_type(stand_in(operands[0]), stand_in(operands[-1]))


def _as_a_term(operand: Any, dtype: torch.dtype) -> Term:
    if isinstance(operand, Term):
        return terms.cast(operand, dtype)
    if isinstance(operand, sympy.Expr):
        return terms.cast(terms.from_index((), lambda: operand), dtype)
    if not isinstance(operand, int | float):
        raise LeftToAten(f"it has the operand {operand!r}")
    return terms.full((), operand, dtype)


# Reductions


def _reduction(op: str) -> Rule:
    def lower(out: Out, x: Term, dims: Any = None, *_: Any, **__: Any) -> Term:
        return terms.reshape(_reduce(op, terms.cast(x, out.dtype), dims), out.shape)

    return lower


RULES |= dict.fromkeys([aten.sum.default, aten.sum.dim_IntList], _reduction("add"))
RULES |= dict.fromkeys([aten.amax.default, aten.max.default], _reduction("maximum"))
RULES |= dict.fromkeys([aten.amin.default, aten.min.default], _reduction("minimum"))


@rule(RULES, aten.any.default, aten.any.dim)
def _any(out: Out, x: Term, dim: Any = None, *_: Any) -> Term:
    return _reduction("maximum")(Out(out.shape, torch.bool), x, dim)


@rule(RULES, aten.mean.default, aten.mean.dim)
def _mean(out: Out, x: Term, dims: Any = None, *_: Any, **__: Any) -> Term:
    return terms.reshape(_average(terms.cast(x, out.dtype), dims), out.shape)


@rule(RULES, aten.var.correction)
def _variance(out: Out, x: Term, dims: Any = None, **options: Any) -> Term:
    return _variance_and_mean(out, x, dims, **options)[0]


@rule(RULES, aten.var_mean.correction)
def _variance_and_mean(
    out: Out, x: Term, dims: Any = None, *, correction: Any = None, **_: Any
) -> list[Term]:
    mean = _average(x, dims)
    squares = terms.pointwise("square", terms.pointwise("sub", x, mean))
    variance = _average(squares, dims, 1 if correction is None else correction)
    return [terms.reshape(each, out.shape) for each in (variance, mean)]


@rule(RULES, aten.native_layer_norm.default)
def _layer_norm(out: Out, x: Term, shape: Any, weight: Any, bias: Any, eps: Any) -> list[Term]:
    dims = list(range(-len(shape), 0))
    centred = terms.pointwise("sub", x, mean := _average(x, dims))
    scale = _inverse_root(_average(terms.pointwise("square", centred), dims), eps)
    return [_affine(terms.pointwise("mul", centred, scale), weight, bias), mean, scale]


@rule(RULES, aten._native_batch_norm_legit_no_training.default)
def _batch_norm(out: Out, x: Term, *operands: Any) -> list[Term]:
    """One small kernel works out a scale and a shift for each channel."""
    weight, bias, mean, variance, _, eps = operands
    scale = _affine(_inverse_root(variance, eps), weight, None)
    shift = _affine(terms.pointwise("neg", mean), scale, bias)
    both = terms.kept(terms.cat([terms.reshape(v, [1, *v.shape]) for v in (scale, shift)], 0))
    shape = x.shape[1], *[1] * (len(x.shape) - 2)
    scale, shift = (terms.view(both, shape, lambda c, *_, row=row: (row, c)) for row in (0, 1))
    return [_affine(x, scale, shift)]


def _inverse_root(variance: Term, eps: Any) -> Term:
    shifted = terms.pointwise("add", variance, _as_a_term(eps, torch.float32))
    return terms.pointwise("rsqrt", shifted)


def _affine(x: Term, weight: Term | None, bias: Term | None) -> Term:
    scaled = terms.pointwise("mul", x, weight) if weight else x
    return terms.pointwise("add", scaled, bias) if bias else scaled


def _average(x: Term, dims: Any, correction: Any = 0) -> Term:
    total = _reduce("add", x, dims)
    items = count(n for n, left in zip(x.shape, total.shape, strict=True) if n != left)
    if correction not in (0, 1):
        raise LeftToAten(f"its correction is {correction}")
    divisor = _as_a_term(plain(items - int(correction)), torch.int64)
    return terms.cast(terms.pointwise("div", total, divisor, dtype=torch.float64), torch.float32)


def _reduce(op: str, x: Term, dims: Any) -> Term:
    rank, dims = len(x.shape), [dims] if isinstance(dims, int) else dims
    total = terms.reduced(op, x, [d % rank for d in dims] if dims and rank else range(rank))
    if count(total.shape) == 1 and estimate(count(x.shape)) > MAX_SERIAL_SUM:
        raise AtenIsFaster("it shares one long sum among threads")
    return total


@rule(RULES, aten.max_pool2d_with_indices.default)
def _max_pool(
    out: Out, x: Term, window: Any, stride: Any = (), padding: Any = 0, apart: Any = 1, *_: Any
) -> list[Term]:
    window, stride, padding = (_each(each, 2) for each in (window, stride or window, padding))
    if _each(apart, 2) != (1, 1) or not x.dtype.is_floating_point:
        raise LeftToAten("it is dilated, or is not of floats")
    return [products.pooled("maximum", x, window, stride, padding, out.shape[-2:])]


@rule(RULES, aten.avg_pool2d.default)
def _average_pool(
    out: Out,
    x: Term,
    window: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Term:
    window, stride, padding = (_each(each, 2) for each in (window, stride or window, padding))
    if not x.dtype.is_floating_point:
        raise LeftToAten(f"it computes in {x.dtype}")
    if divisor_override or (count_include_pad and not ceil_mode):
        divisor = _as_a_term(divisor_override or count(window), torch.float32)
    else:  # a window at the edge has fewer elements that count
        counted = padding if count_include_pad else (0, 0)
        sizes = [plain(size + 2 * n) for size, n in zip(x.shape[-2:], counted, strict=True)]
        ones = terms.full(sizes, 1, torch.float32)
        uncounted = (0, 0) if count_include_pad else padding
        divisor = products.pooled("add", ones, window, stride, uncounted, out.shape[-2:])
    total = products.pooled("add", x, window, stride, padding, out.shape[-2:])
    return terms.pointwise("div", total, divisor)


def _each(setting: Any, rank: int) -> Index:
    """One number may stand for the same in every dimension."""
    numbers = tuple(setting) if isinstance(setting, Sequence) else (setting,)
    return numbers * (rank // len(numbers))


# Products


@rule(RULES, aten.mm.default, aten.bmm.default)
def _product(out: Out, left: Term, right: Term) -> Term:
    if not out.dtype.is_floating_point:
        raise LeftToAten(f"it computes in {out.dtype}")
    return products.matmul(left, right)


@rule(RULES, aten.addmm.default, aten.baddbmm.default)
def _product_and_bias(
    out: Out, bias: Term, left: Term, right: Term, beta: Any = 1, alpha: Any = 1
) -> Term:
    if alpha == 0:
        raise LeftToAten("its product is not used")

    def scaled(term: Term, factor: Any) -> Term:
        number = _as_a_term(factor, torch.float32)
        return term if factor == 1 else terms.pointwise("mul", term, number)

    product = scaled(_product(out, left, right), alpha)
    return product if beta == 0 else terms.pointwise("add", product, scaled(bias, beta))


@rule(RULES, aten.convolution.default)
def _convolution(out: Out, x: Term, weight: Term, bias: Term | None, *settings: Any) -> Term:
    *geometry, is_transposed, _, groups = settings
    if is_transposed or not out.dtype.is_floating_point:
        raise LeftToAten("it is transposed" if is_transposed else f"it computes in {out.dtype}")
    if not all(isinstance(size, int) for size in weight.shape):
        raise LeftToAten("its weight has symbolic sizes")
    stride, padding, dilation = (_each(each, len(x.shape) - 2) for each in geometry)
    result = products.convolution(x, weight, stride, padding, dilation, groups, out.shape[2:])
    if bias is None:
        return result
    return terms.pointwise("add", result, terms.reshape(bias, [*bias.shape, *[1] * len(stride)]))


@rule(RULES, aten._scaled_dot_product_flash_attention_for_cpu.default)
def _attention(
    out: Out,
    q: Term,
    k: Term,
    v: Term,
    dropout: float = 0,
    is_causal: bool = False,
    attn_mask: Term | None = None,
    scale: float | None = None,
) -> list[Term]:
    if dropout or not isinstance(q.shape[-1], int) or k.shape[1] != v.shape[1]:
        raise LeftToAten("it has dropout, or heads that vary")
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return [products.attention(q, k, v, attn_mask, is_causal, scale)]
