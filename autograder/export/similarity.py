"""Find answers that are alike: two students', or a student's and the reference.

copydetect reduces code to fingerprints that names, comments and layout do not change. Those of
the stub are left out, and so are those that much of the class shares.
"""

import ast
import hashlib
import io
import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from course_utils.files import write_atomically
from course_utils.harness.labs import Lab
from course_utils.notebook.cells import parsed
from course_utils.notebook.references import code_reference

GRAM_LENGTH = 20  # of a fingerprint, in characters once each name is one letter
MIN_FINGERPRINTS = 100  # with fewer, an answer is too short for likeness to mean anything
MIN_SHARE = 0.8  # of the shorter answer's fingerprints. Hints lead honest work to nearly that
MAX_SHARING = 5  # a fingerprint is common if more students have it than this, and than a tenth

Answers = Mapping[str, Mapping[str, str]]  # each student's code, by exercise


@dataclass(frozen=True)
class Pair:
    exercise: str
    student: str
    other: str | None  # None for the reference
    share: float


def similar_pairs(lab: Lab, answers: Answers, cache: Path) -> list[Pair]:
    """They are worked out again only when some answer has changed."""
    references = [code_reference(lab.module, name).source for name in lab.exercises]
    inputs = answers, references, Path(__file__).read_text("utf-8")
    digest = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:16]
    if (path := cache / f"{lab.name}-{digest}.json").exists():
        return [Pair(**pair) for pair in json.loads(path.read_bytes())]
    pairs = [
        pair
        for name, reference in zip(lab.exercises, references, strict=True)
        for pair in pairs_in(name, {s: own.get(name, "") for s, own in answers.items()}, reference)
    ]
    for outdated in cache.glob(f"{lab.name}-*.json"):
        outdated.unlink()
    write_atomically(path, json.dumps(list(map(asdict, pairs))))
    return pairs


def pairs_in(exercise: str, codes: Mapping[str, str], reference: str) -> list[Pair]:
    """For each student, the reference if it is alike, and the likest of their classmates."""
    prints = {code: fingerprints(code) for code in {reference, *codes.values()}}
    counts = Counter(each for code in codes.values() for each in prints[code])
    common = {each for each, n in counts.items() if n > max(MAX_SHARING, len(codes) / 10)}
    rare = {student: prints[code] - common for student, code in codes.items()}
    having = defaultdict(list)
    for student, own in rare.items():
        for each in own:
            having[each].append(student)
    pairs: dict[frozenset[str | None], Pair] = {}

    def consider(student: str, other: str | None, own: set[int], theirs: set[int]) -> None:
        if (shared := len(own & theirs)) < MIN_FINGERPRINTS:
            return
        share = shared / min(len(own), len(theirs))
        if share >= MIN_SHARE:
            pair = Pair(exercise, student, other, round(share, 2))
            pairs.setdefault(frozenset([student, other]), pair)

    for student, own in rare.items():
        consider(student, None, prints[codes[student]], prints[reference])
        sharing = Counter(other for each in own for other in having[each] if other != student)
        for other, _ in sharing.most_common(1):
            consider(student, other, own, rare[other])
    return list(pairs.values())


def fingerprints(code: str) -> set[int]:
    from copydetect import CodeFingerprint  # late, since it imports matplotlib

    text = io.StringIO(_bodies(code))
    return set(CodeFingerprint("answer.py", GRAM_LENGTH, win_size=1, fp=text).hashes)


def _bodies(code: str) -> str:
    """In one layout, and without prints or what the stub gave: signatures and docstrings."""
    if (tree := parsed(code)) is None:
        return ""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [line for line in body if not _is_a_print(line)] or [ast.Pass()]
        if isinstance(node, ast.FunctionDef):
            node.args, node.returns = ast.arguments([], [], None, [], [], None, []), None
    return ast.unparse(tree)


def _is_a_print(line: ast.stmt) -> bool:
    match line:
        case ast.Expr(ast.Call(ast.Name("print"))):
            return True
    return False
