"""Read a saved notebook, and find the student's work in it by content."""

import re
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from course_utils.checking.labs import Lab, all_labs
from course_utils.errors import CourseError
from course_utils.loading.parsing import read_cells
from course_utils.paths import NOTEBOOKS

UNANSWERED = "YOUR ANSWER HERE"
HIDDEN = (".", "__MACOSX")  # how the names of files and folders that are not work begin
_ENDINGS = (".ipynb", ".ipynb.json", ".ipynb.txt")  # a browser may add the second
_DEFINITION = re.compile(
    r"^(?:(?:def|class)[ \t]+(\w+)|(\w+)[ \t]*[:=]|from[ \t]+\S+[ \t]+import[ \t](.*))",
    re.MULTILINE,
)
_BORROWING = re.compile(r"^[ \t]*(?:from|import)[ \t]+(solutions|autograder)\b", re.MULTILINE)


class NoLab(CourseError):
    """The file is a whole notebook, but not one of this course."""


@dataclass(frozen=True)
class Cell:
    number: int  # from 1, counting cells of every kind
    source: str
    is_code: bool

    @cached_property
    def names(self) -> frozenset[str]:
        """What the lines at the top level define, assign or import, even if the cell is broken."""
        lines = (" ".join(groups) for groups in _DEFINITION.findall(self.source))
        return frozenset(re.findall(r"\w+", " ".join(lines)))


@dataclass(frozen=True)
class Notebook:
    """A student's notebook of one lab. `notes` tells of anything unusual in it."""

    path: Path
    lab: Lab
    cells: list[Cell]
    notes: list[str]

    def answer_cell(self, exercise: str) -> Cell | None:
        """The last code cell that defines the name."""
        return next((c for c in reversed(self.cells) if c.is_code and exercise in c.names), None)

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
    found = (path for path in folder.rglob("*") if path.name.lower().endswith(_ENDINGS))
    return sorted(
        path
        for path in found
        if not path.is_dir()
        and not any(p.startswith(HIDDEN) for p in path.relative_to(folder).parts)
    )


def read_notebook(path: Path) -> Notebook:
    """Read the file and recognise its lab, whatever its name and metadata."""
    cells = _read_cells(path)
    checked = (re.findall(r'check\("(\w+)"', cell.source) for cell in cells)
    mentioned = set().union(*checked, *(cell.names for cell in cells))
    lab = max(all_labs().values(), key=lambda lab: len(mentioned.intersection(lab.exercises)))
    if mentioned.isdisjoint(lab.exercises):
        raise NoLab(f"{path.name} belongs to no lab: it has none of the course's exercises.")
    notes = []
    for name in lab.exercises:
        defining = [cell for cell in cells if name in cell.names]
        in_code = [cell for cell in defining if cell.is_code]
        if len(in_code) > 1:
            notes.append(f"{name} is defined in {len(in_code)} cells. The last one counts.")
        elif defining and not in_code:
            cell = defining[-1]
            cells[cell.number - 1] = Cell(cell.number, cell.source, is_code=True)
            notes.append(f"{name} was in a text cell, which was run as code.")
    for cell in cells:
        if cell.is_code and (found := _BORROWING.search(cell.source)):
            notes.append(f"Cell {cell.number} imports {found[1]}, which a submission cannot use.")
    return Notebook(path, lab, cells, notes)


@cache
def lab_cells(lab: str) -> list[Cell]:
    """The cells of the lab as it is handed out. Its first code cell is its set-up."""
    return _read_cells(NOTEBOOKS / f"{lab}.ipynb")


def printable(text: str) -> str:
    """The text without what would upset a terminal, a table or an encoder."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def _read_cells(path: Path) -> list[Cell]:
    return [Cell(number, *cell) for number, cell in enumerate(read_cells(path), start=1)]
