"""Get the cells back from a notebook that was exported as a Python script."""

import re
from collections.abc import Iterator
from itertools import groupby

# Jupyter begins a code cell with the first, and VS Code and jupytext any cell with the second.
_CELL_START = re.compile(r"^# (?:In\[[ \d*]*\]:|%%.*)$", re.MULTILINE)
# Colab has no such lines, and writes text as a string that stands by itself.
_TEXT_AS_STRING = re.compile(r'(?:\A|\n\n)"""(.*?)"""(?=\n\n|\n?\Z)', re.DOTALL)
_PARAGRAPH_BREAK = re.compile(r"(?<=\n\n)(?=\S)")


def cells_of_script(text: str) -> Iterator[tuple[str, bool]]:
    """Each one's source, and whether it is code."""
    for part in _CELL_START.split(text):
        for index, piece in enumerate(_TEXT_AS_STRING.split(part)):
            if index % 2:
                yield piece.strip(), False
            else:
                yield from _code_and_comments(piece)


def _code_and_comments(text: str) -> Iterator[tuple[str, bool]]:
    """A paragraph of comments alone was a text cell."""
    paragraphs = [each for each in _PARAGRAPH_BREAK.split(text) if each.strip()]
    for is_text, group in groupby(paragraphs, key=_is_only_comments):
        if is_text:
            yield from ((re.sub(r"(?m)^# ?", "", each).strip(), False) for each in group)
        else:
            yield "".join(group).strip("\n"), True


def _is_only_comments(paragraph: str) -> bool:
    return all(line.startswith("#") for line in paragraph.splitlines() if line.strip())
