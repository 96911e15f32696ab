"""From a file's bytes to its cells, however it was saved, and within limits."""

import json
import re
from pathlib import Path
from typing import Any

from course_utils.errors import CourseError

MOST_MEGABYTES = 200  # of the file, with its outputs
MOST_CELLS = 2000
MOST_CHARACTERS = 2_000_000  # in the cells' own text
MOST_NESTING = 100


def read_cells(path: Path) -> list[tuple[str, bool]]:
    """Each cell's text, and whether it is code."""
    try:
        return _cells(_json(_bytes(path)))
    except OSError as error:
        raise CourseError(f"{path.name} cannot be read: {error.strerror}.") from None
    except CourseError as problem:
        raise CourseError(f"{path.name} {problem}.") from None


def read_attachments(path: Path) -> list[Any]:
    """For a file that `read_cells` accepts, the images that were pasted into each cell, if any."""
    return [cell.get("attachments") for cell in _json(_bytes(path))["cells"]]


def _bytes(path: Path) -> bytes:
    if (size := path.stat().st_size) > MOST_MEGABYTES * 1e6:
        raise CourseError(f"has {size / 1e6:,.0f} MB, and the limit is {MOST_MEGABYTES}")
    if not path.is_file():
        raise CourseError("is not a regular file")
    return path.read_bytes()


def _json(data: bytes) -> Any:
    too_deep = CourseError(f"is nested more deeply than the limit of {MOST_NESTING} levels")
    try:
        try:
            content = json.loads(data)  # tells UTF-8, UTF-16 and a byte-order mark apart by itself
        except UnicodeDecodeError:
            content = json.loads(data.decode("cp1252"))  # what Windows calls ANSI
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise CourseError(f"is not a notebook: it is not whole JSON ({error})") from None
    level = [content]
    for _ in range(MOST_NESTING):
        level = [part for value in level for part in _containers_in(value)]
    if level:
        raise too_deep
    return content


def _containers_in(value: Any) -> list[Any]:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return [part for part in parts if isinstance(part, dict | list)]


def _cells(content: Any) -> list[tuple[str, bool]]:
    cells = content.get("cells") if isinstance(content, dict) else None
    if not isinstance(cells, list) or not all(isinstance(cell, dict) for cell in cells):
        raise CourseError("is not a notebook of format 4: it has no list of cells")
    if len(cells) > MOST_CELLS:
        raise CourseError(f"has {len(cells):,} cells, and the limit is {MOST_CELLS:,}")
    texts = [_text(cell.get("source"), number) for number, cell in enumerate(cells, start=1)]
    if (size := sum(map(len, texts))) > MOST_CHARACTERS:
        raise CourseError(f"has {size:,} characters in cells, and the limit is {MOST_CHARACTERS:,}")
    return [
        (re.sub(r"\r\n?", "\n", text).encode(errors="replace").decode(), kind == "code")
        for text, kind in zip(texts, (cell.get("cell_type") for cell in cells), strict=True)
    ]


def _text(source: Any, number: int) -> str:
    lines = source if isinstance(source, list) else ["" if source is None else source]
    if not all(isinstance(line, str) for line in lines):
        raise CourseError(f"is not a notebook: cell {number} does not hold text")
    return "".join(lines)
