"""Put the built notebooks on disk."""

from pathlib import Path

import nbformat
from nbgrader.utils import compute_checksum, is_solution

from autograder.build.forms import as_text, solved_notebook, student_notebook, with_syllabus
from autograder.build.record import record_lines
from course_utils.errors import CourseError
from course_utils.files import NOTEBOOKS, write_atomically
from course_utils.harness.catalogue import all_labs, start_lab, with_the_start
from course_utils.harness.labs import Lab
from course_utils.notebook.releases import record_path


def outdated_notebooks(folder: Path = NOTEBOOKS, labs: list[Lab] | None = None) -> dict[Path, str]:
    """The student notebooks and records that differ from their sources, each with its new text."""
    built = {}
    for lab in with_the_start() if labs is None else labs:
        # The record goes first, so that no notebook is ever there without it.
        record, student = record_path(lab.name, folder), student_notebook(lab)
        if lab is start_lab():
            student = with_syllabus(student, all_labs().values())
        lines = (_current(record) or "").splitlines() + record_lines(lab, student)
        built[record] = "".join(f"{line}\n" for line in dict.fromkeys(lines))
        built[folder / f"{lab.name}.ipynb"] = as_text(student)
    return {path: text for path, text in built.items() if _current(path) != text}


def write_student_notebooks(folder: Path = NOTEBOOKS, labs: list[Lab] | None = None) -> list[Path]:
    outdated = outdated_notebooks(folder, labs)
    for path in outdated:
        if path.suffix == ".ipynb" and _holds_work(path):
            raise CourseError(f"{path} has been worked in. Move it elsewhere, then build again.")
    for path, text in outdated.items():
        write_atomically(path, text)
    return [path for path in outdated if path.suffix == ".ipynb"]


def write_solved_notebooks(folder: Path) -> list[Path]:
    """Write every solved notebook, unless a different file already has the name of one."""
    built = {}
    for lab in with_the_start():
        notebook = with_syllabus(solved_notebook(lab), all_labs().values())
        built[folder / f"{lab.name}.ipynb"] = as_text(notebook)
    for path, text in built.items():
        if _current(path) not in (None, text):
            raise CourseError(f"{path} exists and may be someone's work. Name an empty folder.")
    for path, text in built.items():
        write_atomically(path, text)
    return list(built)


def _current(path: Path) -> str | None:
    return path.read_text(encoding="utf-8", errors="replace") if path.exists() else None


def _holds_work(path: Path) -> bool:
    """Whether a cell has been run, or an answer cell no longer matches its own checksum."""
    try:
        cells = nbformat.reads(_current(path) or "", as_version=4).cells
    except (ValueError, nbformat.ValidationError):
        return False
    answers = [cell for cell in cells if is_solution(cell)]
    edited = any(
        cell.metadata.nbgrader.get("checksum") != compute_checksum(cell) for cell in answers
    )
    return edited or any(cell.get("execution_count") for cell in cells)
