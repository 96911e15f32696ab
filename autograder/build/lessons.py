"""Read a lesson: a jupytext script in which importing an answer sets it as an exercise."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jupytext

from course_utils.errors import CourseError
from course_utils.files import NOTEBOOKS
from course_utils.harness import own_labs
from course_utils.harness.catalogue import is_own
from course_utils.harness.labs import Lab


@dataclass(frozen=True)
class Passage:
    """A cell that goes into every form as it is."""

    source: str
    is_code: bool


@dataclass(frozen=True)
class Task:
    """An exercise or a written question."""

    name: str
    title: str
    contract: str
    hints: list[tuple[str, str]]
    minutes: int


def read_lesson(lab: Lab) -> list[Passage | Task]:
    return parse_lesson(_text_of(lab), lab)


def opening_of(lab: Lab) -> tuple[str, dict[str, Any]]:
    """The first cell's text, and what its header says of the lab."""
    first = jupytext.reads(_text_of(lab).partition("\n# %%\n")[0], fmt="py:percent").cells[0]
    return first.source.strip(), first.metadata


def parse_lesson(text: str, lab: Lab) -> list[Passage | Task]:
    parts: list[Passage | Task] = []
    cells = iter(_cells_of(text))
    for cell in cells:
        source = cell.source.strip()
        if "minutes" in cell.metadata:
            answer = getattr(next(cells, None), "source", "").strip()
            parts.append(_task(source, cell.metadata["minutes"], answer, lab))
        elif cell.cell_type == "code" and re.search(r"\b(from|import) solutions\b", source):
            raise CourseError(f"{lab.name}: `{source}` needs a cell with minutes=N just above it.")
        else:
            parts.append(Passage(source, cell.cell_type == "code"))
    found = sorted(part.name for part in parts if isinstance(part, Task))
    declared = sorted([*lab.exercises, *lab.questions])
    if found != declared:
        raise CourseError(f"{lab.name}: the lesson sets {found}, but its cases declare {declared}.")
    return parts


@lru_cache(maxsize=64)
def _cells_of(text: str) -> list[Any]:
    return jupytext.reads(text, fmt="py:percent").cells


def _text_of(lab: Lab) -> str:
    ours = NOTEBOOKS / "src" / f"{lab.name}.py"
    if not (path := own_labs.modules(own_labs.Part.LESSONS).get(lab.name, ours)).is_file():
        folder = "labs/lessons" if is_own(lab.name) else "notebooks/src"
        raise CourseError(f"{folder}/{path.name} is missing.")
    return path.read_text("utf-8-sig")


def _task(prose: str, minutes: int, answer: str, lab: Lab) -> Task:
    heading, _, body = prose.partition("\n")
    imported = re.fullmatch(rf"from solutions\.{lab.module} import (\w+)", answer)
    if imported is None or not heading.startswith("### "):
        raise CourseError(
            f"{lab.name}: the cell {heading!r} must start with `### Title`, and the next "
            f"cell must be `from solutions.{lab.module} import NAME`."
        )
    contract, *rest = (part.strip() for part in re.split(r"^Hint: (.*)$", body, flags=re.MULTILINE))
    hints = list(zip(rest[::2], rest[1::2], strict=True))
    return Task(imported[1], heading.removeprefix("### "), contract, hints, minutes)
