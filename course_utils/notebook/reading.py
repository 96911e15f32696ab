"""Read a saved notebook, and find the student's work in it by content."""

import ast
import inspect
import re
from collections.abc import Container
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path

from course_utils.harness.catalogue import all_labs
from course_utils.harness.labs import Lab
from course_utils.notebook.cells import Cell, names_in, parsed, read_cells
from course_utils.notebook.helpers import find_helpers
from course_utils.notebook.notes import Note, NoteKind, Refused
from course_utils.notebook.releases import was_released

UNANSWERED = "YOUR ANSWER HERE"
HIDDEN_PREFIXES = (".", "__MACOSX")  # how the names of files and folders that are not work begin
# Patterns of how a name ends. A browser may save work.ipynb as work.ipynb-1.json.
NOTEBOOK = r"\.ipynb(.*\.(json|txt))?"
OTHER_FORMS = r"\.py|\.zip"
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
    helpers: dict[str, str] = field(default_factory=dict)  # the modules that it imports, by path

    def answer_cell(self, exercise: str, but: Container[int] = ()) -> Cell | None:
        """The last code cell that defines the name, leaving out those with these numbers.

        A `def` or a `class` goes before an assignment, and a stub counts only if it is alone.
        """
        code = (cell for cell in reversed(self.cells) if cell.is_code and cell.number not in but)
        defining = [cell for cell in code if exercise in cell.names]
        statement = re.compile(rf"\b(def|class) +{exercise}\b")
        ranks = {
            cell: (cell.only_stubs(exercise), not statement.search(cell.source))
            for cell in defining
        }
        return min(ranks, key=ranks.__getitem__, default=None)

    def check_position(self, exercise: str) -> int:
        """The number of the last cell that checks the answer, or else of the answer's own."""
        answer = self.answer_cell(exercise)
        call = re.compile(rf"\bcheck\([\"']?{exercise}\b")
        naming = (cell for cell in self.cells if cell.is_code and exercise in cell.source)
        checks = [cell.number for cell in naming if call.search(cell.source)]
        return max([answer.number if answer else 0, *checks])

    def written_answer(self, question: str) -> str | None:
        """The text under the question's marker, with any text that is added straight after it.

        It is "" if the student wrote nothing, and None if the answer may be anywhere.
        """
        own, marker, texts = self.own_cells(), answer_marker(question), []
        unmarked = [cell for cell in own if marker not in cell.source]
        prose = [cell for cell in unmarked if not cell.is_code or _as_prose(cell)]
        for cell in (cell for cell in self.cells if marker in cell.source):
            later = (other for other in self.cells[cell.number :] if other.source.strip())
            parts = [cell, *takewhile(prose.__contains__, later)]
            text = "\n\n".join(map(_as_prose, parts))
            texts.append(text.replace(marker, "").replace(UNANSWERED, "").strip())
        is_nowhere_else = all(cell.is_code for cell in prose)
        return next(filter(None, reversed(texts)), "" if texts and is_nowhere_else else None)

    def exercises_attempted(self) -> int:
        own = self.own_cells()
        return sum(
            self.answer_cell(n) in own or bool(self.helpers_with(n)) for n in self.lab.exercises
        )

    def helpers_with(self, exercise: str) -> list[str]:
        """The text of each that defines the name."""
        return [text for text in self.helpers.values() if exercise in names_in(text).binds]

    def own_cells(self) -> list[Cell]:
        """The cells that the student added or edited."""
        filled = (cell for cell in self.cells if cell.source.strip())
        return [cell for cell in filled if not was_released(self.lab.name, cell.source)]


def _as_prose(cell: Cell) -> str:
    """What a cell says in words. In a code cell they may be bare, comments or a string."""
    if not cell.is_code:
        return cell.source
    uncommented = re.sub(r"^[ \t]*#+ ?", "", cell.source, flags=re.MULTILINE)
    if (tree := parsed(cell.source)) is None:
        is_code = cell.names or cell.source.lstrip().startswith(("%", "!"))
        return "" if is_code and "**Answer to" not in cell.source else uncommented
    if not (body := tree.body):
        return uncommented
    strings = [node.value for node in body if isinstance(node, ast.Expr | ast.Assign)]
    texts = [s.value for s in strings if isinstance(s, ast.Constant) and isinstance(s.value, str)]
    if len(texts) < len(body) and "**Answer to" not in cell.source:
        return ""
    comments = re.findall(r"^[ \t]*#+ ?(.*)", cell.source, flags=re.MULTILINE)
    return "\n".join([*comments, *map(inspect.cleandoc, texts)])


def answer_marker(question: str) -> str:
    return f"**Answer to `{question}`**"


def find_notebooks(folder: Path) -> list[Path]:
    """The notebook files under a folder, without checkpoints and other hidden copies."""
    return find_files(folder, NOTEBOOK)


def find_files(folder: Path, ending: str) -> list[Path]:
    found = (path for path in folder.rglob("*") if ends_in(path.name, ending))
    return sorted(
        path
        for path in found
        if not path.is_dir()
        and not any(p.startswith(HIDDEN_PREFIXES) for p in path.relative_to(folder).parts)
    )


def holds_notebooks(path: Path) -> bool:
    """Whether it is a notebook file, one that may be a notebook in another form, or has either."""
    ending = f"{NOTEBOOK}|{OTHER_FORMS}"
    return bool(find_files(path, ending)) if path.is_dir() else ends_in(path.name, ending)


def ends_in(name: str, pattern: str) -> bool:
    return re.search(f"({pattern})$", name, re.IGNORECASE) is not None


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
    own = (c.source for c in cells if c.is_code and not was_released(lab.name, c.source))
    notebook = Notebook(path, lab, cells, notes, find_helpers(path.parent, own))
    notes += _reused_names(notebook)
    return notebook


def _reused_names(notebook: Notebook) -> list[Note]:
    """A value that is set again below a check may be a correction, or a coincidence."""
    own, notes = [cell for cell in notebook.own_cells() if cell.is_code], []
    for name in notebook.lab.exercises:
        if (answer := notebook.answer_cell(name)) not in own or answer is None:
            continue
        position = notebook.check_position(name)
        before = {bound for cell in own if cell.number <= position for bound in cell.names}
        for used in sorted(names_in(answer.source).reads & before):
            again = re.compile(rf"^{used} *(:.*)?=(?!=)", re.MULTILINE)
            if cell := next(
                (c for c in own if c.number > position and again.search(c.source)), None
            ):
                notes.append(Note(NoteKind.NAME_REUSED, name=name, used=used, cell=cell.number))
    return notes


def _settle_answer(name: str, cells: list[Cell], lab: Lab) -> Note | None:
    """Change `cells` so that the student's own definition is the one to run. Return any note."""
    in_text = re.compile(rf"\b(def|class) +{name}\b")
    defining = [c for c in cells if name in c.names and (c.is_code or in_text.search(c.source))]
    stubs = [cell for cell in defining if was_released(lab.name, cell.source)]
    own = [cell for cell in defining if cell not in stubs]
    in_code, note = [cell for cell in own if cell.is_code], None
    if (count := sum(not cell.only_stubs(name) for cell in in_code)) > 1:
        note = Note(NoteKind.DEFINED_AGAIN, name=name, count=count)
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
