"""Among the answers to one task, find the sets that are alike, with the reference or without."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass
from functools import reduce
from itertools import combinations
from operator import or_

from networkx.utils import UnionFind

from autograder.export.fingerprints import Fingerprinted, of_code, of_prose

REFERENCE = ""  # in place of a student's id
MAX_SHARING = 5  # a fingerprint is common if more unlike answers have it than this, and a tenth


@dataclass(frozen=True)
class Rule:
    """Honest answers converge when they are short, so a short one must match more fully.

    Each shared fingerprint counts 1, and each other one of the shorter answer counts `-against`.
    """

    fingerprint: Callable[[str], Fingerprinted]
    against: float
    enough: int
    to_mark: float  # a line or a word is highlighted if over this share of it is shared

    def likeness(self, one: int, other: int) -> float:
        """The share of the shorter answer, or 0 if that is too little. Both are sets of bits."""
        if (shared := (one & other).bit_count()) < self.enough:
            return 0
        size = min(one.bit_count(), other.bit_count())
        return shared / size if shared - self.against * (size - shared) >= self.enough else 0


CODE = Rule(of_code, against=5, enough=41, to_mark=0.6)  # a long answer needs 83%
PROSE = Rule(of_prose, against=0.5, enough=22, to_mark=0)  # and here a third


@dataclass(frozen=True)
class Version:
    """One text, and all who gave it."""

    authors: list[str]
    share: float  # with the version that is likest
    runs: list[tuple[str, bool]]  # the text in parts, each with whether another version has it


def alike(answers: Mapping[str, str], rule: Rule, given: Set[int]) -> list[list[Version]]:
    """Each answer of a set is like another in it. Fingerprints that were `given` do not count."""
    authors = defaultdict(list)
    for author, text in answers.items():
        authors[text].append(author)
    prints = {text: rule.fingerprint(text) for text in authors}
    own = {text: prints[text].places.keys() - given for text in authors}
    numbers = {each: n for n, each in enumerate(set().union(*own.values()))}
    bits = {text: _union(1 << numbers[each] for each in own[text]) for text in authors}
    long = [text for text in authors if bits[text].bit_count() >= rule.enough]
    counts = Counter(each for text in _unlike(long, bits, rule) for each in own[text])
    limit = max(MAX_SHARING, len(answers) / 10)
    common = _union(1 << n for each, n in numbers.items() if counts[each] > limit)
    rare = {text: bits[text] & ~common for text in long}

    # By each text that is like any other: how like, and what it has in common with those.
    shares = {text: 1.0 for text in long if len(authors[text]) > 1}
    shared = {text: bits[text] for text in shares}
    sets = UnionFind(shares)
    for pair in combinations(long, 2):
        one, other = pair
        # What is common counts too against the reference, and between answers that are the same.
        is_whole = answers.get(REFERENCE) in pair or bits[one] == bits[other]
        counted = bits if is_whole else rare
        if share := rule.likeness(counted[one], counted[other]):
            sets.union(one, other)
            for text in pair:
                shares[text] = max(share, shares.get(text, 0))
                shared[text] = shared.get(text, 0) | bits[one] & bits[other]

    def version(text: str) -> Version:
        marked = {each for each in own[text] if shared[text] >> numbers[each] & 1}
        runs = prints[text].runs(marked, own[text] - marked, rule.to_mark)
        return Version(authors[text], round(shares[text], 2), runs)

    return [[version(text) for text in long if text in texts] for texts in sets.to_sets()]


def _unlike(texts: list[str], bits: Mapping[str, int], rule: Rule) -> list[str]:
    """One of each family of copies, so that copying does not make what is copied common."""
    chosen: list[str] = []
    for text in texts:
        if not any(rule.likeness(bits[text], bits[other]) for other in chosen):
            chosen.append(text)
    return chosen


def _union(sets: Iterable[int]) -> int:
    return reduce(or_, sets, 0)
