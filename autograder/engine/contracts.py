"""Find the sentence of a lesson that a case tests, so that feedback can quote it."""

import re
from collections import defaultdict
from functools import cache
from itertools import pairwise

from course_utils.notebook.releases import lab_cells

_CONTRACT_OF = re.compile(r"^\*`(\w+)` · ", re.MULTILINE)  # the line under its title
_ITEM = re.compile(r"^ *(?:[-*]|\d\.) +|^(?=\|)", re.MULTILINE)  # of a list or a table
# A full stop inside backticks ends no sentence: an even number of them must follow.
_SENTENCE_BREAK = re.compile(r"(?<=[.?]) (?=[^a-z])(?=[^`]*(?:`[^`]*`[^`]*)*$)")
_LEANS_ON_THE_LAST = re.compile(r"(It|Its|They|Their|These|Those|That|So|Nor|Otherwise)\b")


def sentences_with(words: str, lab: str, exercise: str) -> list[str]:
    """From the exercise's contract, or else from the rest of the lesson, which it may rest on."""
    found: dict[str | None, list[str]] = defaultdict(list)
    for cell in (cell for cell in lab_cells(lab) if not cell.is_code):
        owner = match[1] if (match := _CONTRACT_OF.search(cell.source)) else None
        source = "" if owner in (None, exercise) else f" (From the contract of `{owner}`.)"
        found[owner] += [
            lead + own + source for lead, own in _sentences(cell.source) if words in own
        ]
    return found[exercise] or [sentence for sentences in found.values() for sentence in sentences]


@cache
def _sentences(markdown: str) -> list[tuple[str, str]]:
    """Each after the words that it needs in order to be read alone, if any."""
    sentences: list[tuple[str, str]] = []
    lead_in = ""
    for paragraph in re.split(r"\n\s*\n", markdown.partition("<details>")[0]):
        prose, *items = map(_split, _ITEM.split(paragraph))
        if prose:
            sentences += _with_leads(prose, "")
            lead_in = f"{prose[-1]} … " if prose[-1].endswith(":") else ""
        for item in filter(None, items):
            sentences += _with_leads(item, lead_in)
    return sentences


def _split(text: str) -> list[str]:
    plain = " ".join(text.split())
    if plain.startswith("|"):
        return [plain.strip("| ").replace(" | ", " → ")]
    return _SENTENCE_BREAK.split(plain) if plain else []


def _with_leads(sentences: list[str], first_lead: str) -> list[tuple[str, str]]:
    leads = [f"{a} " if _LEANS_ON_THE_LAST.match(b) else "" for a, b in pairwise(sentences)]
    return list(zip([first_lead, *leads], sentences, strict=True))
