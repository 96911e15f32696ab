"""Recognise what the course has handed out, in any version of a lab.

`notebooks/released/<lab>.txt` has a line for each cell and each whole notebook that was ever built:
its role and its digest. `compile-grader build` adds lines, and nothing removes one. So a notebook
that a student began last month reads the same after its lesson has been edited.
"""

import hashlib
from enum import StrEnum, auto
from functools import cache
from pathlib import Path

from course_utils.files import NOTEBOOKS
from course_utils.notebook.cells import Cell, read_cells


class Role(StrEnum):
    SETUP = auto()  # the first code cell
    CELL = auto()  # any cell of a student's notebook, stubs and the set-up included
    NOTEBOOK = auto()  # a whole file, as a course keeps it in source/ or release/


def record_path(lab: str, folder: Path = NOTEBOOKS) -> Path:
    return folder / "released" / f"{lab}.txt"


def record_line(role: Role, text: str) -> str:
    return f"{role} {hashlib.sha256(text.strip().encode()).hexdigest()[:16]}"


def was_released(lab: str, text: str, role: Role = Role.CELL) -> bool:
    return record_line(role, text) in _record(lab)


@cache
def lab_cells(lab: str) -> list[Cell]:
    """The cells of the lab as it is handed out today."""
    return read_cells(NOTEBOOKS / f"{lab}.ipynb")


def setup_cell(lab: str) -> Cell:
    """Today's set-up. It binds every name that an earlier one did, so it serves for any version."""
    return next(cell for cell in lab_cells(lab) if cell.is_code)


@cache
def _record(lab: str) -> frozenset[str]:
    path = record_path(lab)
    return frozenset(path.read_text("utf-8").splitlines() if path.exists() else ())
