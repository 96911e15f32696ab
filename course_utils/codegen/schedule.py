"""From terms to kernels: the order of loops, the layout of each buffer, and epilogues."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from course_utils.codegen.fusion import choose_stored
from course_utils.codegen.indexing import (
    Index,
    Quotient,
    Variable,
    count,
    estimate,
    offset,
    reshaped,
    step,
    strides_for,
    variable,
)
from course_utils.codegen.loop_code import write_loops
from course_utils.codegen.product_code import SUM_IN_THE_TILE, TileKernel, product_index
from course_utils.codegen.products import Attention, Product
from course_utils.codegen.terms import Kept, Lowering, Result, Term, Write
from course_utils.codegen.values import Buffer, Fetch, Place
from course_utils.codegen.writer import Step, Writer
from course_utils.loops.bodies import Reduce

MAX_REPEATS = 3  # of a term's work. A norm reads its row three times
NEGLIGIBLE = 64  # operations, for which no kernel is worth starting


def schedule(roots: Sequence[Term]) -> list[Step]:
    """The kernels that compute these results and writes, in the order in which they run."""
    stored, epilogues = choose_stored(roots)
    made = _Schedule(epilogues)
    for term in stored:
        made.store(term)
    return made.steps


@dataclass
class _Draft:
    """A kernel that may yet turn out to repeat too much work."""

    step: Step
    place: Place | None
    lowering: Lowering
    writer: Writer
    replaces: Step | None = None


class _Schedule:
    def __init__(self, epilogues: dict[Term, Product]) -> None:
        self.steps: list[Step] = []
        self._epilogues = epilogues
        self._places: dict[Term, Place] = {}
        self._makers: dict[Buffer, Step] = {}

    def store(self, term: Term) -> None:
        if term in self._places or self._is_there_already(term):
            return
        while repeated := _most_repeated(term, draft := self._draft(term)):
            self.store(repeated)
        inlined = {each for each, _ in draft.lowering.inlined}
        if draft.replaces:
            self.steps.remove(draft.replaces)
            inlined.update(draft.replaces.terms)
        draft.step.terms = sorted(inlined | {term}, key=lambda each: each.number)
        self.steps.append(draft.step)
        if draft.place:
            self._places[term] = draft.place
            self._makers[draft.place.buffer] = draft.step

    def _is_there_already(self, term: Term) -> bool:
        """Whether a copy would only move elements that lie well enough."""
        if not isinstance(term, Kept | Result):
            return False
        index = _index_for(term)
        source = Lowering(self._places).at(term, index)
        if not isinstance(source, Fetch) or source.position.gathered:
            return False
        if isinstance(term, Result):
            return self._hand_over(source, term, index)
        if term.strided is None:
            return False
        steps = [step(source.position.index, entry) for entry in index[-term.strided :] if entry]
        has_runs = 1 in steps if term.in_any_order else not index[-1] or steps[-1] == 1
        return None not in steps and has_runs

    def _hand_over(self, source: Fetch, result: Result, index: Index) -> bool:
        """Have a kernel write straight to the caller's memory, if it has the layout."""
        old, new = source.buffer, result.place.buffer
        lies_alike = source.position.index == offset(index, result.place.strides)
        if old not in self._makers or not lies_alike or old.elements != count(result.shape):
            return False
        del self._makers[old]
        for each in self.steps:
            each.arguments = [new if argument is old else argument for argument in each.arguments]
            each.written = new if each.written is old else each.written
        moved = {t: Place(new, p.strides) for t, p in self._places.items() if p.buffer is old}
        self._places |= moved
        return True

    def _draft(self, term: Term) -> _Draft:
        lowering, writer = Lowering(self._places), Writer()
        if isinstance(term, Attention):  # by tokens, as the next product will read it
            place = _new_place(term, (0, 2, 1, 3))
            made = TileKernel(term, writer, lowering).attention(place)
            return _Draft(made, place, lowering, writer)
        if isinstance(term, Product):
            return self._draft_product(term, term, term.order)
        index = _index_for(term)
        lowering.at(term.sources[0] if isinstance(term, Write) else term, index)
        product = self._epilogues.get(term)
        order = _order_of(term, index, lowering, self._places[product].buffer if product else None)
        if product and self._can_follow(product, index, strides_for(term.shape, order), lowering):
            draft = self._draft_product(product, term, order)
            column = variable("n", product.shape[-1])
            if all(step(each.index, column) is not None for each in draft.lowering.positions):
                draft.replaces = self._makers[self._places[product].buffer]
                return draft
        return self._draft_loops(term, order)

    def _can_follow(self, product: Term, index: Index, strides: Index, lowering: Lowering) -> bool:
        """Whether each element needs the product's at the same offset, unseen by others."""
        buffer = self._places[product].buffer
        offsets = {each.position.index for each in lowering.fetches if each.buffer is buffer}
        users = sum(buffer in each.arguments for each in self.steps)
        return offsets == {offset(index, strides)} and users == 1

    def _draft_product(self, product: Product, term: Term, order: Sequence[int]) -> _Draft:
        own, place = product_index(product), _new_place(term, order)
        in_memory = reshaped(
            tuple(own[dim] for dim in product.order),
            tuple(product.shape[dim] for dim in product.order),
            tuple(term.shape[dim] for dim in order),
        )
        index = tuple(in_memory[list(order).index(dim)] for dim in range(len(order)))
        lowering, writer = Lowering(self._places, {product: SUM_IN_THE_TILE}), Writer()
        value, target = lowering.at(term, index), lowering.fetch(place, index)
        made = TileKernel(product, writer, Lowering(self._places)).product(target, value)
        return _Draft(made, place, lowering, writer)

    def _draft_loops(self, term: Term, order: Sequence[int]) -> _Draft:
        place = None if isinstance(term, Write) else _new_place(term, order)
        index = _index_for(term)
        loops = [index[dim] for dim in order if index[dim]]
        while True:
            lowering, writer = Lowering(self._places), Writer()
            value = lowering.at(term if place else term.sources[0], index)
            target = lowering.fetch(place, index) if place else lowering.at(term.sources[1], index)
            if not loops or not (halves := _split(loops[-1], lowering)):
                break
            outer, inner = halves
            both = {loops[-1]: outer * inner.size + inner}
            index = tuple(entry and entry.xreplace(both) for entry in index)
            loops[-1:] = halves
        assert isinstance(target, Fetch)
        return _Draft(write_loops(writer, loops, target, value, lowering), place, lowering, writer)


def _index_for(term: Term) -> Index:
    return tuple(
        0 if size == 1 else variable(f"i{dim}", size) for dim, size in enumerate(term.shape)
    )


def _new_place(term: Term, order: Sequence[int]) -> Place:
    if isinstance(term, Result):
        return term.place
    return Place(Buffer(term.dtype, count(term.shape)), strides_for(term.shape, order))


def _order_of(term: Term, index: Index, lowering: Lowering, product: Buffer | None) -> list[int]:
    """Its dimensions from the outermost in. If we may choose, those of what it mostly reads."""
    dims = list(range(len(index)))
    if isinstance(term, Result):
        return sorted(dims, key=lambda dim: -estimate(term.place.strides[dim]))
    names = {entry.name for entry in index if entry}
    whole = [fetch for fetch in lowering.fetches if fetch.variables >= names]
    if isinstance(term, Kept | Write) or not whole:
        return dims
    main = max(whole, key=lambda fetch: (fetch.buffer is product, estimate(fetch.buffer.elements)))
    steps = {dim: step(main.position.index, index[dim]) for dim in dims if index[dim]}
    if all(steps.values()):
        return sorted(dims, key=lambda dim: -abs(estimate(steps.get(dim, 2**62))))
    return sorted(dims, key=lambda dim: steps.get(dim) == 1)


def _split(loop: Variable, lowering: Lowering) -> list[Variable]:
    """Two loops for one that an index divides, since a division would keep it off the vectors."""
    divided = (p.index for p in lowering.positions if step(p.index, loop) is None)
    quotients = (each.args for index in divided for each in index.atoms(Quotient))
    sizes = {int(size) for above, size in quotients if above == loop and size.is_Integer}
    fitting = (n for n in sizes if isinstance(loop.size, int) and loop.size % n == 0 and n >= 4)
    if (size := min(fitting, default=None)) is None:
        return []
    return [variable(f"{loop.name}_outer", loop.size // size), variable(f"{loop.name}_inner", size)]


def _most_repeated(root: Term, draft: _Draft) -> Term | None:
    """The last inlined term that is computed so often that it had better be stored."""
    turns, limits = Counter[Term](), {}
    for (term, _), value in draft.lowering.inlined.items():
        if term is not root and not term.is_free and not isinstance(term, Kept):
            turns[term] += draft.writer.turns[value]
            repeats = 1.5 if isinstance(value, Reduce) else MAX_REPEATS
            limits[term] = max(repeats * estimate(count(term.shape)), NEGLIGIBLE)
    repeated = (term for term in turns if turns[term] > limits[term])
    return max(repeated, key=lambda term: term.number, default=None)
