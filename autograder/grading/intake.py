"""Sort a folder of submissions into one notebook for each student and lab."""

import os
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote

from autograder.grading.results import Result, not_graded
from course_utils.checking.labs import all_labs
from course_utils.errors import CourseError
from course_utils.loading.reading import (
    HIDDEN,
    NoLab,
    Notebook,
    find_notebooks,
    printable,
    read_notebook,
)


@dataclass
class Intake:
    accepted: list[tuple[str, Notebook]] = field(default_factory=list)  # lab by lab
    refused: list[Result] = field(default_factory=list)
    strays: list[Path] = field(default_factory=list)  # notebooks in no student's folder


def take_in(folder: Path, course: Path) -> Intake:
    """Read `folder/<student>/**/*.ipynb`. The course may lie in the folder, and is no student."""
    if not folder.is_dir():
        raise CourseError(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}.")
    if folder.resolve() == course.resolve():
        raise CourseError(f"{folder} cannot be both the submissions and the course.")
    students = defaultdict(list)
    for path in sorted(folder.iterdir()):
        holds_course = course.resolve().is_relative_to(path.resolve())
        if path.is_dir() and not path.name.startswith(HIDDEN) and not holds_course:
            students[_student_id(path)].append(path)
    if not any(find_notebooks(path) for paths in students.values() for path in paths):
        raise CourseError(f"{folder} has no submissions. The layout is <student>/<name>.ipynb.")
    intake = Intake(strays=sorted(folder.glob("*.ipynb")))
    for student, folders in students.items():
        own = take_student(student, folders)
        intake.accepted += own.accepted
        intake.refused += own.refused
    intake.accepted.sort(key=lambda submission: submission[1].lab.name)
    return intake


def take_student(student: str, folders: list[Path], expected: str | None = None) -> Intake:
    """Choose among one student's files. `expected` is the lab they were handed in for, if known."""
    readable: dict[str, list[Notebook]] = defaultdict(list)
    problems: dict[str | None, list[str]] = defaultdict(list)
    unrelated = []
    files = [(folder, path) for folder in folders for path in find_notebooks(folder)]
    for folder, path in files:
        # With no content to go by, the path is the only clue to the lab.
        named = next((lab for lab in all_labs() if lab in str(path.relative_to(folder))), expected)
        try:
            notebook = _read_inside(folder, path)
            readable[notebook.lab.name].append(notebook)
        except NoLab as error:
            unrelated.append((named, printable(str(error))))
        except CourseError as error:
            problems[named].append(printable(str(error)))
    for named, cause in unrelated:
        if named is not None or not readable:
            problems[named].append(cause)
    if not files:
        problems[expected].append("The student's folder holds no notebook.")

    intake = Intake()
    for lab, notebooks in readable.items():
        chosen = max(notebooks, key=_preference)
        if lab in problems and not _attempted(chosen):
            continue  # the work may well be in the file that cannot be read
        notes = chosen.notes + problems.pop(lab, [])
        if len(notebooks) > 1:
            name = printable(chosen.path.name)
            notes.append(f"Of {len(notebooks)} copies, {name} has the most work.")
        intake.accepted.append((student, replace(chosen, notes=notes)))
    intake.refused += [not_graded(student, lab, causes) for lab, causes in problems.items()]
    return intake


def _student_id(folder: Path) -> str:
    """macOS spells an accent as two characters, and an old zip tool as a byte that is not UTF-8."""
    try:
        name = os.fsencode(folder.name).decode()
    except UnicodeDecodeError:
        name = os.fsencode(folder.name).decode("latin-1")
    # formgrader puts an id into its pages and scripts as it is.
    return re.sub(r'[<>"\\\x00-\x1f]', lambda m: quote(m[0]), unicodedata.normalize("NFC", name))


def _read_inside(folder: Path, path: Path) -> Notebook:
    if not Path(os.path.realpath(path)).is_relative_to(folder.resolve()):
        raise CourseError(f"{path.name} is a link to a file outside the student's folder.")
    return read_notebook(path)


def _preference(notebook: Notebook) -> tuple[int, bool, int, str]:
    """Most exercises attempted; then not a checkpoint; then most text of the student's own."""
    is_final = "-checkpoint" not in notebook.path.name
    text = sum(len(cell.source) for cell in notebook.own_cells())
    return _attempted(notebook), is_final, text, notebook.path.name


def _attempted(notebook: Notebook) -> int:
    own = notebook.own_cells()
    return sum(notebook.answer_cell(name) in own for name in notebook.lab.exercises)
