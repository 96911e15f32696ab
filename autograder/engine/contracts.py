"""Find the sentence of a lesson that a case tests, so that feedback can quote it."""

import re
from functools import cache

from course_utils.notebook.releases import lab_cells

_LIST_MARK = r"^ *(?:[-*]|\d+\.) +"
_BLOCK_BREAK = re.compile(rf"\n\s*\n|{_LIST_MARK}|\n(?=\|)", re.MULTILINE)
# A full stop inside backticks ends no sentence: an even number of them must follow.
_SENTENCE_BREAK = re.compile(r"(?<=[.?]) (?=[^a-z])(?=[^`]*(?:`[^`]*`[^`]*)*$)")


def sentences_with(words: str, lab: str, exercise: str) -> list[str]:
    """From the exercise's contract, or else from the rest of the lesson, which it may rest on."""
    texts = [cell.source for cell in lab_cells(lab) if not cell.is_code]
    contract = [text for text in texts if f"*`{exercise}` · " in text]
    for place in (contract, texts):
        if found := [s for text in place for s in _sentences(text) if words in s]:
            return found
    return []


@cache
def _sentences(markdown: str) -> list[str]:
    """An item of a list that does not start a sentence comes after the words that lead to it."""
    sentences: list[str] = []
    lead = ""
    for block in _BLOCK_BREAK.split(markdown.partition("<details>")[0]):
        parts = _SENTENCE_BREAK.split(" ".join(block.split()))
        if lead and not parts[0][:1].isupper():
            parts[0] = f"{lead} … {parts[0]}"
        elif parts[0]:
            lead = ""
        sentences += parts
        if parts[-1].endswith(":"):
            lead = parts[-1]
    return sentences
