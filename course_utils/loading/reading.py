"""Read a saved notebook, and find the student's work in it by content."""

import re
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from pathlib import Path

from course_utils.checking.labs import Lab, all_labs
from course_utils.errors import CourseError
from course_utils.loading.names import names_in
from course_utils.loading.parsing import read_cells
from course_utils.paths import NOTEBOOKS

UNANSWERED = "YOUR ANSWER HERE"
HIDDEN = (".", "__MACOSX")  # how the names of files and folders that are not work begin
_ENDINGS = (".ipynb", ".ipynb.json", ".ipynb.txt")  # a browser may add the second
_BORROWING = re.compile(r"^[ \t]*(?:from|import)[ \t]+(solutions|autograder)\b", re.MULTILINE)


class NoLab(CourseError):
    """The file is a whole notebook, but not one of this course."""


@dataclass(frozen=True)
class Cell:
    number: int  # from 1, counting cells of every kind
    source: str
    is_code: bool

    @property
    def names(self) -> frozenset[str]:
        """What the cell defines, assigns or imports, or seems to if it is broken."""
        return names_in(self.source).binds


@dataclass(frozen=True)
class Notebook:
    """A student's notebook of one lab. `notes` tells of anything unusual in it."""

    path: Path
    lab: Lab
    cells: list[Cell]
    notes: list[str]

    def answer_cell(self, exercise: str, but: Container[int] = ()) -> Cell | None:
        """The last code cell that defines the name, leaving out those with these numbers."""
        code = (cell for cell in reversed(self.cells) if cell.is_code and cell.number not in but)
        return next((cell for cell in code if exercise in cell.names), None)

    def written_answer(self, question: str) -> str | None:
        """The text under the question's marker, with any text cells added straight after it.

        It is "" if the student wrote nothing, and None if the answer may be anywhere.
        """
        own, marker, texts = self.own_cells(), answer_marker(question), []
        prose = [cell for cell in own if not cell.is_code and marker not in cell.source]
        for cell in (cell for cell in self.cells if marker in cell.source):
            later = (other for other in self.cells[cell.number :] if other.source.strip())
            parts = [cell, *takewhile(prose.__contains__, later)]
            text = "\n\n".join(part.source for part in parts)
            texts.append(text.replace(marker, "").replace(UNANSWERED, "").strip())
        return next(filter(None, reversed(texts)), "" if texts and not prose else None)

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
    notes = [note for name in lab.exercises if (note := _settle_answer(name, cells, lab))]
    defined = set().union(*(cell.names for cell in cells if cell.is_code))
    for other in all_labs().values():
        if other is not lab and defined.issuperset(other.exercises):
            notes.append(f"The file also holds {other.name}, which needs a file of its own.")
    for cell in cells:
        if cell.is_code and (found := _BORROWING.search(cell.source)):
            notes.append(f"Cell {cell.number} imports {found[1]}, which a submission cannot use.")
    return Notebook(path, lab, cells, notes)


def _settle_answer(name: str, cells: list[Cell], lab: Lab) -> str | None:
    """Change `cells` so that the student's own definition is the one to run. Return any note."""
    given = {cell.source.strip() for cell in lab_cells(lab.name)}
    in_text = re.compile(rf"\b(def|class) +{name}\b")
    defining = [c for c in cells if name in c.names and (c.is_code or in_text.search(c.source))]
    stubs = [cell for cell in defining if cell.source.strip() in given]
    own = [cell for cell in defining if cell not in stubs]
    in_code, note = [cell for cell in own if cell.is_code], None
    if len(in_code) > 1:
        note = f"{name} is defined in {len(in_code)} cells. The last one counts."
    elif not own:
        return None
    elif not in_code:
        if stubs and not names_in(own[-1].source).is_exact:
            return f"{name} seems to be in a text cell, which is not Python and was not run."
        cells[own[-1].number - 1] = replace(own[-1], is_code=True)
        note = f"{name} was in a text cell, which was run as code."
    for stub in stubs:
        cells[stub.number - 1] = replace(stub, is_code=False)
    return note


@cache
def lab_cells(lab: str) -> list[Cell]:
    """The cells of the lab as it is handed out. Its first code cell is its set-up."""
    return _read_cells(NOTEBOOKS / f"{lab}.ipynb")


def printable(text: str) -> str:
    """The text without what would upset a terminal, a table or an encoder."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def _read_cells(path: Path) -> list[Cell]:
    return [Cell(number, *cell) for number, cell in enumerate(read_cells(path), start=1)]
