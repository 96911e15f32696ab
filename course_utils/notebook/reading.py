"""Read a saved notebook, and find the student's work in it by content."""

import re
from collections.abc import Container
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from course_utils.harness.labs import Lab, all_labs
from course_utils.notebook.cells import Cell, names_in, read_cells
from course_utils.notebook.releases import was_released
from course_utils.notes import Note, NoteKind, Refused

UNANSWERED = "YOUR ANSWER HERE"
HIDDEN_PREFIXES = (".", "__MACOSX")  # how the names of files and folders that are not work begin
_ENDINGS = (".ipynb", ".ipynb.json", ".ipynb.txt")  # a browser may add the second
_FORBIDDEN_IMPORT = re.compile(
    r"^[ \t]*(?:from|import)[ \t]+(solutions|autograder)\b", re.MULTILINE
)


class NoLab(Refused):
    """The file is a whole notebook, but not one of this course."""


@dataclass(frozen=True)
class Notebook:
    """A student's notebook of one lab. `notes` tells of anything unusual in it."""

    path: Path
    lab: Lab
    cells: list[Cell]
    notes: list[Note]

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

    def exercises_attempted(self) -> int:
        own = self.own_cells()
        return sum(self.answer_cell(name) in own for name in self.lab.exercises)

    def own_cells(self) -> list[Cell]:
        """The cells that the student added or edited."""
        filled = (cell for cell in self.cells if cell.source.strip())
        return [cell for cell in filled if not was_released(self.lab.name, cell.source)]


def answer_marker(question: str) -> str:
    return f"**Answer to `{question}`**"


def find_notebooks(folder: Path) -> list[Path]:
    """The notebook files under a folder, without checkpoints and other hidden copies."""
    found = (path for path in folder.rglob("*") if path.name.lower().endswith(_ENDINGS))
    return sorted(
        path
        for path in found
        if not path.is_dir()
        and not any(p.startswith(HIDDEN_PREFIXES) for p in path.relative_to(folder).parts)
    )


def holds_notebooks(path: Path) -> bool:
    """Whether it is a notebook file, or a folder with one."""
    return bool(find_notebooks(path)) if path.is_dir() else path.name.lower().endswith(_ENDINGS)


def read_notebook(path: Path) -> Notebook:
    """Read the file and recognise its lab, whatever its name and metadata."""
    cells = read_cells(path)
    checked = (re.findall(r'check\("(\w+)"', cell.source) for cell in cells)
    mentioned = set().union(*checked, *(cell.names for cell in cells))
    lab = max(all_labs().values(), key=lambda lab: len(mentioned.intersection(lab.exercises)))
    if mentioned.isdisjoint(lab.exercises):
        raise NoLab(Note(NoteKind.NO_LAB, file=path.name))
    notes = [note for name in lab.exercises if (note := _settle_answer(name, cells, lab))]
    defined = set().union(*(cell.names for cell in cells if cell.is_code))
    for other in all_labs().values():
        if other is not lab and defined.issuperset(other.exercises):
            notes.append(Note(NoteKind.SECOND_LAB, lab=other.name))
    for cell in cells:
        if cell.is_code and (found := _FORBIDDEN_IMPORT.search(cell.source)):
            notes.append(Note(NoteKind.FORBIDDEN_IMPORT, cell=cell.number, package=found[1]))
    return Notebook(path, lab, cells, notes)


def _settle_answer(name: str, cells: list[Cell], lab: Lab) -> Note | None:
    """Change `cells` so that the student's own definition is the one to run. Return any note."""
    in_text = re.compile(rf"\b(def|class) +{name}\b")
    defining = [c for c in cells if name in c.names and (c.is_code or in_text.search(c.source))]
    stubs = [cell for cell in defining if was_released(lab.name, cell.source)]
    own = [cell for cell in defining if cell not in stubs]
    in_code, note = [cell for cell in own if cell.is_code], None
    if len(in_code) > 1:
        note = Note(NoteKind.DEFINED_AGAIN, name=name, count=len(in_code))
    elif not own:
        return None
    elif not in_code:
        if stubs and not names_in(own[-1].source).is_exact:
            return Note(NoteKind.TEXT_CELL_NOT_RUN, name=name)
        cells[own[-1].number - 1] = replace(own[-1], is_code=True)
        note = Note(NoteKind.TEXT_CELL_RUN, name=name)
    for stub in stubs:
        cells[stub.number - 1] = replace(stub, is_code=False)
    return note
