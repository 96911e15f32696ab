"""Tensors that are only described: by their shape, and by how to compute one element.

Views, `cat` and indexing change the index that they ask their source for, so they fuse as
pointwise operations do. Nothing here says what is stored.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count, pairwise

import torch
from torch.fx import Node

from course_utils.codegen.indexing import (
    Index,
    Size,
    Variable,
    estimate,
    offset,
    plain,
    reshaped,
    step,
    variable,
    variables_in,
)
from course_utils.codegen.values import Choice, Fetch, Place, Position, converted
from course_utils.loops.bodies import Apply, Constant, Reduce, Value

Element = Callable[["Lowering", Index], Value]

_NUMBERS = count()


class LeftToAten(Exception):
    """We write no code for this call. The message says why."""


class AtenIsFaster(LeftToAten):
    """We could."""


@dataclass(eq=False)
class Term:
    shape: Index
    dtype: torch.dtype
    sources: Sequence["Term"] = ()
    element: Element | None = None  # None if it can only be read from memory
    is_free: bool = False  # computing it costs no more than loading it
    is_one_to_one: bool = False  # each element of a source of its size gives one of its own
    is_view: bool = False
    is_constant: bool = False  # it is the same in every call
    as_rows: dict[int, "Term"] = field(default_factory=dict)  # for products, once one has asked
    origin: Node | None = None  # the call that it is a part of
    number: int = field(default_factory=_NUMBERS.__next__)  # a source's is lower

    def __post_init__(self) -> None:
        if self.sources:
            self.is_constant = all(source.is_constant for source in self.sources)


@dataclass(eq=False, kw_only=True)
class Given(Term):
    """It is in memory before any kernel runs."""

    place: Place


@dataclass(eq=False, kw_only=True)
class Kept(Term):
    """Its source in memory, with consecutive elements along the last dimension.

    Where the source is so already, and has plain strides in its last `strided` dimensions, that
    memory serves. With None, it is always copied.
    """

    strided: int | None
    in_any_order: bool  # then the consecutive elements may lie along any of those


@dataclass(eq=False, kw_only=True)
class Result(Term):
    """Its source, in a place that the caller provides."""

    place: Place


class Reduction(Term):
    """Each element takes many of its source's."""


class Write(Term):
    """Stores its first source where its second, a view of an input, would be read from."""


class Lowering:
    """Builds the values of one kernel. A term that has no place is computed where it is needed."""

    def __init__(self, places: dict[Term, Place], known: dict[Term, Value] | None = None) -> None:
        self.inlined: dict[tuple[Term, Index], Value] = {}
        self.fetches: list[Fetch] = []
        self.positions: list[Position] = []
        self.reductions: list[Reduce] = []
        self.seams: dict[Size, set[int]] = defaultdict(set)  # where an entry enters a new part
        self._places, self._known = places, known or {}
        self._fetched: dict[tuple[Term, Index], Value] = {}
        self._gathered: dict[Variable, Value] = {}
        self._numbers = count()

    def at(self, term: Term, index: Sequence[Size]) -> Value:
        """The term's element. Asked again, it gives the same object."""
        if term in self._known:
            return self._known[term]
        index = tuple(0 if n == 1 else entry for n, entry in zip(term.shape, index, strict=True))
        place = term.place if isinstance(term, Given) else self._places.get(term)
        if place:
            if (term, index) not in self._fetched:
                self._fetched[term, index] = self.fetch(place, index)
            return self._fetched[term, index]
        assert term.element
        if (term, index) not in self.inlined:
            self.inlined[term, index] = term.element(self, index)
        return self.inlined[term, index]

    def fetch(self, place: Place, index: Index) -> Fetch:
        position = self.position(offset(index, place.strides))
        self.fetches.append(Fetch(place.buffer, position, place.buffer.dtype))
        return self.fetches[-1]

    def position(self, index: Size) -> Position:
        used = variables_in(index)
        gathered = tuple(pair for pair in self._gathered.items() if pair[0] in used)
        self.positions.append(Position(plain(index), gathered))
        return self.positions[-1]

    def gather(self, term: Term, index: Sequence[Size | Value], may_wrap: bool) -> Value:
        """Some entries are numbers that a tensor holds. Out of range, one is an error."""
        op, entries, names = "wrapped_index" if may_wrap else "checked_index", list(index), []
        for dim, number in enumerate(index):
            if isinstance(number, Value):
                entries[dim] = name = self._new_variable("g", term.shape[dim])
                self._gathered[name] = Apply(op, (number, self.position(name.size)), torch.int64)
                names.append(name)
        before = len(self.positions)
        value = self.at(term, entries)
        used = {name for position in self.positions[before:] for name, _ in position.gathered}
        for name in (name for name in names if name not in used):  # as along an expanded dimension
            value = Apply("after", (self._gathered[name], value), value.dtype)
        return value

    def reduce(
        self, op: str, sizes: Index, item: Callable[[Index], Value], dtype: torch.dtype
    ) -> Value:
        """Combine the items at all indices below the sizes, in a total of this dtype."""
        index: Index = tuple(0 if size == 1 else self._new_variable("r", size) for size in sizes)
        before = len(self.fetches)
        total, fetches = item(index), self.fetches[before:]

        def stride(name: Variable) -> int:
            steps = (step(fetch.position.index, name) or 0 for fetch in fetches)
            return max((abs(estimate(each)) for each in steps), default=0)

        for name in sorted(filter(None, index), key=stride):  # the innermost first
            self.reductions.append(total := Reduce(op, name.name, name.size, total, dtype))
        return total

    def _new_variable(self, letter: str, size: Size) -> Variable:
        return variable(f"{letter}{next(self._numbers)}", size)


def view(source: Term, shape: Sequence[Size], index_of: Callable[..., Sequence[Size]]) -> Term:
    """`index_of` takes the entries of an index into the view, and gives the source's."""

    def element(lowering: Lowering, index: Index) -> Value:
        return lowering.at(source, index_of(*index))

    return Term(tuple(shape), source.dtype, [source], element, is_free=True, is_view=True)


def reshape(source: Term, shape: Sequence[Size]) -> Term:
    made = view(source, shape, lambda *index: reshaped(index, tuple(shape), source.shape))
    made.is_one_to_one = True
    return made


def permute(source: Term, dims: Sequence[int]) -> Term:
    dims = [dim % len(dims) for dim in dims]
    shape = [source.shape[dim] for dim in dims]
    made = view(source, shape, lambda *index: [index[dims.index(d)] for d in range(len(dims))])
    made.is_one_to_one = True
    return made


def expand(source: Term, shape: Sequence[Size]) -> Term:
    return view(source, shape, lambda *index: _aligned(index, source))


def along(source: Term, dim: int, size: Size, entry_of: Callable[[Size], Size]) -> Term:
    """A view that differs from its source in one dimension."""
    shape = _with(source.shape, dim, size)
    return view(source, shape, lambda *index: _with(index, dim, entry_of(index[dim])))


def full(shape: Sequence[Size], number: float, dtype: torch.dtype) -> Term:
    is_exact = not dtype.is_floating_point and dtype != torch.bool  # a float32 would lose digits
    value = converted(Position(int(number)) if is_exact else Constant(float(number)), dtype)
    return Term(tuple(shape), dtype, (), lambda *_: value, is_free=True, is_constant=True)


def from_index(shape: Sequence[Size], number_of: Callable[..., Size]) -> Term:
    """Integers that depend on the index alone."""

    def element(lowering: Lowering, index: Index) -> Value:
        return lowering.position(number_of(*index))

    return Term(tuple(shape), torch.int64, (), element, is_free=True)


def cast(source: Term, dtype: torch.dtype) -> Term:
    def element(lowering: Lowering, index: Index) -> Value:
        return converted(lowering.at(source, index), dtype)

    return Term(source.shape, dtype, [source], element, is_free=True, is_one_to_one=True)


def pointwise(op: str, *sources: Term, dtype: torch.dtype = torch.float32) -> Term:
    """The sources are broadcast."""
    rank = max(len(source.shape) for source in sources)
    columns = zip(*((1,) * (rank - len(s.shape)) + s.shape for s in sources), strict=True)
    shape = tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)

    def element(lowering: Lowering, index: Index) -> Value:
        return Apply(op, tuple(lowering.at(s, _aligned(index, s)) for s in sources), dtype)

    return Term(shape, dtype, sources, element, is_one_to_one=True)


def reduced(op: str, source: Term, dims: Sequence[int]) -> Term:
    """The dimensions stay, with size 1. Floats are summed in float64, so long rows do not drift."""
    is_float = source.dtype.is_floating_point
    wide = torch.int64 if not is_float else torch.float64 if op == "add" else torch.float32

    def element(lowering: Lowering, index: Index) -> Value:
        def item(inner: Index) -> Value:
            entries = dict(enumerate(index)) | dict(zip(dims, inner, strict=True))
            return lowering.at(source, list(entries.values()))

        sizes = tuple(source.shape[dim] for dim in dims)
        return converted(lowering.reduce(op, sizes, item, wide), wide)

    shape = tuple(1 if dim in dims else size for dim, size in enumerate(source.shape))
    return Reduction(shape, wide, [source], element)


def cat(sources: Sequence[Term], dim: int) -> Term:
    ends = [plain(end) for end in accumulate((s.shape[dim] for s in sources), initial=0)]

    def element(lowering: Lowering, index: Index) -> Value:
        result, entry = None, index[dim]
        if isinstance(entry, Variable) and isinstance(entry.size, int):
            seams = (end for end in ends if isinstance(end, int) and 0 < end < entry.size)
            lowering.seams[entry].update(seams)
        for source, (start, end) in reversed(list(zip(sources, pairwise(ends), strict=True))):
            value = lowering.at(source, _with(index, dim, entry - start))
            is_before = Apply("lt", (lowering.position(entry), Position(end)), torch.bool)
            result = value if result is None else Choice(is_before, value, result, source.dtype)
        assert result is not None
        return result

    return Term(_with(sources[0].shape, dim, ends[-1]), sources[0].dtype, sources, element)


def pad(source: Term, margins: dict[int, tuple[Size, Size]], number: float = 0) -> Term:
    """For some dimensions, how many elements go before and after. A negative margin cuts."""
    margins = {dim: pair for dim, pair in margins.items() if pair != (0, 0)}
    filler = full((), number, source.dtype)

    def element(lowering: Lowering, index: Index) -> Value:
        inner = [entry - margins.get(dim, (0, 0))[0] for dim, entry in enumerate(index)]
        value = lowering.at(source, inner)
        for dim in margins:
            bounds = lowering.position(inner[dim]), Position(source.shape[dim])
            is_inside = Apply("is_below", bounds, torch.bool)
            value = Choice(is_inside, value, lowering.at(filler, ()), source.dtype)
        return value

    shape = tuple(plain(n + sum(margins.get(dim, ()))) for dim, n in enumerate(source.shape))
    return Term(shape, source.dtype, [source], element) if margins else source


def gather(source: Term, numbers: dict[int, Term], may_wrap: bool) -> Term:
    """Along some dimensions, the entries come from tensors, as in `source[:, numbers]`."""
    dims, picked = list(numbers), pointwise("", *numbers.values()).shape
    others = [dim for dim in range(len(source.shape)) if dim not in dims]
    # The picked dimensions take the place of those that they replace, unless those lie apart.
    first = dims[0] if dims == list(range(dims[0], dims[-1] + 1)) else 0
    last = first + len(picked)

    def element(lowering: Lowering, index: Index) -> Value:
        entries = dict(zip(others, (*index[:first], *index[last:]), strict=True))
        for dim, term in numbers.items():
            entries[dim] = lowering.at(term, _aligned(index[first:last], term))
        return lowering.gather(source, [entries[dim] for dim in sorted(entries)], may_wrap)

    sizes = [source.shape[dim] for dim in others]
    shape = (*sizes[:first], *picked, *sizes[first:])
    return Term(shape, source.dtype, [source, *numbers.values()], element)


def kept(source: Term, strided: int | None = 1, in_any_order: bool = False) -> Term:
    described = source.shape, source.dtype, [source], same_as(source)
    return Kept(*described, strided=strided, in_any_order=in_any_order)


def same_as(source: Term) -> Element:
    return lambda lowering, index: lowering.at(source, index)


def _aligned(index: Index, source: Term) -> Index:
    return index[len(index) - len(source.shape) :]


def _with(entries: Sequence[Size], dim: int, entry: Size) -> Index:
    return (*entries[:dim], entry, *entries[dim + 1 :])
