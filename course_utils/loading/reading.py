"""Read a saved notebook, and find the student's work in it by content."""

import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from course_utils.checking.labs import Lab, all_labs
from course_utils.errors import CourseError
from course_utils.paths import NOTEBOOKS

UNANSWERED = "YOUR ANSWER HERE"
HIDDEN = (".", "__MACOSX")  # how the names of files and folders that are not work begin


@dataclass(frozen=True)
class Cell:
    number: int  # from 1, counting cells of every kind
    source: str
    is_code: bool

    def defines(self, name: str) -> bool:
        """Whether a line at the top level defines, assigns or imports the name."""
        pattern = rf"^(?:(?:def|class)\s+{name}\b|{name}\s*[:=]|from\s.*\simport\s.*\b{name}\b)"
        return re.search(pattern, self.source, re.MULTILINE) is not None


@dataclass(frozen=True)
class Notebook:
    """A student's notebook of one lab. `notes` tells of anything unusual in it."""

    path: Path
    lab: Lab
    cells: list[Cell]
    notes: list[str]

    def answer_cell(self, exercise: str) -> Cell | None:
        """The last code cell that defines the name."""
        return next((c for c in reversed(self.cells) if c.is_code and c.defines(exercise)), None)

    def written_answer(self, question: str) -> str | None:
        """The text under the question's marker: "" if untouched, None if the marker is gone."""
        marked = [cell for cell in self.cells if answer_marker(question) in cell.source]
        texts = [cell.source.replace(answer_marker(question), "") for cell in marked]
        texts = [text.replace(UNANSWERED, "").strip() for text in texts]
        return next(filter(None, reversed(texts)), "") if marked else None

    def own_cells(self) -> list[Cell]:
        """The cells that the student added or edited."""
        given = {cell.source.strip() for cell in lab_cells(self.lab.name)} | {""}
        return [cell for cell in self.cells if cell.source.strip() not in given]


def answer_marker(question: str) -> str:
    return f"**Answer to `{question}`**"


def find_notebooks(folder: Path) -> list[Path]:
    """The notebook files under a folder, without checkpoints and other hidden copies."""
    found = (path for path in folder.rglob("*") if path.suffix.lower() == ".ipynb")
    return sorted(
        path
        for path in found
        if not path.is_dir()
        and not any(p.startswith(HIDDEN) for p in path.relative_to(folder).parts)
    )


def read_notebook(path: Path) -> Notebook:
    """Read the file and recognise its lab, whatever its name and metadata."""
    cells = _read_cells(path)
    lab = max(all_labs().values(), key=lambda lab: _mentions(cells, lab))
    if not _mentions(cells, lab):
        raise CourseError(f"{path.name} belongs to no lab: it has none of the course's exercises.")
    notes = []
    for name in lab.exercises:
        defining = [cell for cell in cells if cell.defines(name)]
        in_code = [cell for cell in defining if cell.is_code]
        if len(in_code) > 1:
            notes.append(f"{name} is defined in {len(in_code)} cells. The last one counts.")
        elif defining and not in_code:
            cell = defining[-1]
            cells[cell.number - 1] = Cell(cell.number, cell.source, is_code=True)
            notes.append(f"{name} was in a text cell, which was run as code.")
    return Notebook(path, lab, cells, notes)


@cache
def lab_cells(lab: str) -> list[Cell]:
    """The cells of the lab as it is handed out. Its first code cell is its set-up."""
    return _read_cells(NOTEBOOKS / f"{lab}.ipynb")


def _read_cells(path: Path) -> list[Cell]:
    try:
        # Given bytes, json tells UTF-8, UTF-16 and a byte-order mark apart by itself.
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise CourseError(f"{path.name} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise CourseError(
            f"{path.name} is not a notebook: it is not whole JSON ({error})."
        ) from None
    cells = content.get("cells") if isinstance(content, dict) else None
    if not isinstance(cells, list) or not all(isinstance(cell, dict) for cell in cells):
        raise CourseError(f"{path.name} is not a notebook of format 4: it has no list of cells.")
    return [
        Cell(number, _text(cell.get("source"), path, number), cell.get("cell_type") == "code")
        for number, cell in enumerate(cells, start=1)
    ]


def _text(source: Any, path: Path, number: int) -> str:
    lines = source if isinstance(source, list) else ["" if source is None else source]
    if not all(isinstance(line, str) for line in lines):
        raise CourseError(f"{path.name} is not a notebook: cell {number} does not hold text.")
    text = re.sub(r"\r\n?", "\n", "".join(lines))
    return text.encode(errors="replace").decode()


def _mentions(cells: list[Cell], lab: Lab) -> int:
    return sum(
        any(cell.defines(name) or f'check("{name}"' in cell.source for cell in cells)
        for name in lab.exercises
    )
