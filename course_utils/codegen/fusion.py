"""Which terms are stored, as far as that can be told before any loop is laid out."""

from collections import defaultdict
from collections.abc import Sequence

from course_utils.codegen.parts import PARTS
from course_utils.codegen.products import Dots, Product
from course_utils.codegen.terms import Given, Kept, Term

MAX_INLINED = 120  # terms in one expression, which keeps kernels and our recursion small


def in_order(roots: Sequence[Term]) -> list[Term]:
    """The roots and all that they need, each after its sources."""
    found, waiting = set(roots), list(roots)
    while waiting:
        new = set(waiting.pop().sources) - found
        found |= new
        waiting += new
    return sorted(found, key=lambda term: term.number)


def choose_stored(roots: Sequence[Term]) -> tuple[list[Term], dict[Term, Product]]:
    """The stored terms, in order. And for some of them, a product whose epilogue they may be."""
    terms, users = in_order(roots), defaultdict(list)
    for term in terms:
        for source in term.sources:
            users[source].append(term)
    end_of_epilogue = PARTS.get().products.end_of_epilogue
    ends = {end_of_epilogue(t, users): t for t in terms if isinstance(t, Product | Dots)}
    epilogues = {end: start for end, start in ends.items() if isinstance(start, Product)}
    stored = {*roots, *ends}
    stored |= {t for t in terms if isinstance(t, Kept) or not t.element}

    homes: dict[Term, set[Term]] = {}  # the stored terms in whose kernels each one is computed
    for term in reversed(terms):
        homes[term] = set().union(*(homes[user] for user in users[term]))
        if term in stored or (len(homes[term]) > 1 and not term.is_free):
            stored.add(term)
            homes[term] = {term}

    sizes: dict[Term, int] = {}
    for term in terms:
        sizes[term] = 1 + sum(sizes[source] for source in term.sources if source not in stored)
        if sizes[term] > MAX_INLINED:
            stored.add(term)
    return [t for t in terms if t in stored and not isinstance(t, Given)], epilogues
