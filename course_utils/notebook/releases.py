"""Recognise what the course has handed out, in any version of a lab.

`notebooks/released/<lab>.txt` has a line for each cell and each whole notebook that was ever built:
its role and its digest. `compile-grader build` adds lines, and nothing removes one. So a notebook
that a student began last month reads the same after its lesson has been edited.
"""

import hashlib
import re
from enum import StrEnum, auto
from functools import lru_cache
from pathlib import Path

from course_utils.files import NOTEBOOKS
from course_utils.harness import own_labs
from course_utils.harness.catalogue import is_own, with_the_start
from course_utils.harness.points import Worth, points_of
from course_utils.notebook.cells import Cell, read_cells

# Three parts of a notebook's text differ between courses. Under a task's title, its points.
_WORTH = re.compile(r"^(\*(?:`\w+` · )?)[^·,`\n]+(?=[^·\n]* · \d+ minutes · )", re.MULTILINE)
# In the cell for Colab, the address that it fetches the course from.
_COURSE_URL = re.compile(r'(?<=^def set_up_colab\(course_url=)".*"(?=\):$)', re.MULTILINE)
# In the start notebook, the table of labs.
_SYLLABUS = re.compile(r"^\| Lab \| You build \|.*\|$", re.MULTILINE | re.DOTALL)


class Role(StrEnum):
    SETUP = auto()  # the first code cell of the lesson itself
    CELL = auto()  # any cell of a student's notebook, stubs and the set-up included
    NOTEBOOK = auto()  # a whole file, as a course keeps it in source/ or release/


def built_in(lab: str) -> Path:
    """The folder that has the lab's notebook."""
    own = own_labs.in_use()
    return own.folder / own_labs.Part.BUILT if own and is_own(lab) else NOTEBOOKS


def record_path(lab: str, folder: Path | None = None) -> Path:
    return (folder or built_in(lab)) / "released" / f"{lab}.txt"


def record_line(role: Role, text: str) -> str:
    text = _SYLLABUS.sub("", text).strip()
    return f"{role} {hashlib.sha256(text.encode()).hexdigest()[:16]}"


def was_released(lab: str, text: str, role: Role = Role.CELL) -> bool:
    """A task's statement may show an instructor's points in place of ours."""
    worths: tuple[Worth, ...] = ()
    if text.startswith("### "):
        points = points_of(next(each for each in with_the_start() if each.name == lab))
        worths = tuple(points.all.values())
    return any(line in _record(lab) for line in _possible_lines(role, text, worths))


@lru_cache(maxsize=4096)  # room for every lesson's cells, which all students hand in
def _possible_lines(role: Role, text: str, worths: tuple[Worth, ...]) -> frozenset[str]:
    """For the text as it is, without a course's address, and stating each of these points."""
    texts = {text, _COURSE_URL.sub('""', text), *(stating(text, worth) for worth in worths)}
    return frozenset(record_line(role, each) for each in texts)


def newest_of(lab: str, texts: list[str]) -> str:
    """Of these cells of today's notebook, the one that was first built last."""
    ages = _record(lab)
    return max(texts, key=lambda text: ages.get(record_line(Role.CELL, text), -1))


def stating(statement: str, worth: Worth) -> str:
    return _WORTH.sub(rf"\g<1>{worth}", statement, count=1)


@own_labs.cached
def lab_cells(lab: str) -> list[Cell]:
    """The cells of the lab as it is handed out today."""
    return read_cells(built_in(lab) / f"{lab}.ipynb")


def setup_cell(lab: str) -> Cell:
    """Today's set-up."""
    return next(
        cell for cell in lab_cells(lab) if cell.is_code and "set_up_colab" not in cell.names
    )


@own_labs.cached
def _record(lab: str) -> dict[str, int]:
    """The number of each line."""
    path = record_path(lab)
    lines = path.read_text("utf-8").splitlines() if path.exists() else []
    return {line: number for number, line in enumerate(lines)}
