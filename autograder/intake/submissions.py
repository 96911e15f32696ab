"""Sort a folder of submissions into one notebook for each student and lab."""

import contextlib
import hashlib
import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path
from urllib.parse import quote

from autograder.results import Intake, Submission, not_graded
from course_utils.errors import CourseError
from course_utils.files import decode
from course_utils.harness.labs import all_labs
from course_utils.notebook.cells import MAX_MEGABYTES
from course_utils.notebook.reading import (
    HIDDEN_PREFIXES,
    NoLab,
    Notebook,
    find_notebooks,
    read_notebook,
)
from course_utils.notes import Note, NoteKind, Refused

MAX_COPIES = 5


def take_in(folder: Path, course: Path, given: Path | None = None) -> Intake:
    """Read `folder/<student>/**/*.ipynb`. The course may lie in the folder, and is no student.

    If the folder is a scratch copy, errors name the path that the instructor has `given`.
    """
    given = given or folder
    if not folder.is_dir():
        raise CourseError(f"{given} {'is not a folder' if folder.exists() else 'does not exist'}.")
    if folder.resolve() == course.resolve():
        raise CourseError(f"{folder} cannot be both the submissions and the course.")
    students = defaultdict(list)
    for path in sorted(folder.iterdir()):
        holds_course = course.resolve().is_relative_to(path.resolve())
        if path.is_dir() and not path.name.startswith(HIDDEN_PREFIXES) and not holds_course:
            students[student_id(path.name)].append(path)
    if not any(find_notebooks(path) for paths in students.values() for path in paths):
        raise CourseError(f"{given} has no submissions. The layout is <student>/<name>.ipynb.")
    only, *others = (paths[0] for paths in students.values())
    if not others and _holds_a_class(only):
        inner = given / only.name
        raise CourseError(f"{inner} seems to hold a class, not one student. Grade that folder.")
    intake = Intake(strays=sorted(folder.glob("*.ipynb")))
    for student, folders in students.items():
        own = take_student(student, folders)
        intake.accepted += own.accepted
        intake.refused += own.refused
    intake.accepted.sort(key=lambda submission: submission.lab.name)
    return intake


def take_student(student: str, folders: list[Path], expected: str | None = None) -> Intake:
    """Choose among one student's files. `expected` is the lab they were handed in for, if known."""
    readable: dict[str, list[Notebook]] = defaultdict(list)
    problems: dict[str | None, list[Note]] = defaultdict(list)
    unrelated: list[tuple[str | None, Note]] = []
    files = [(folder, path) for folder in folders for path in find_notebooks(folder)]
    for folder, path in files:
        named = _lab_in_name(str(path.relative_to(folder))) or expected
        try:
            notebook = _read_inside(folder, path)
            readable[notebook.lab.name].append(notebook)
        except NoLab as error:
            unrelated.append((named, _about_files(error.notes[0], path)))
        except Refused as error:
            lab = _lab_in_damaged(path) if _is_inside(folder, path) else None
            problems[lab or named].append(_about_files(error.notes[0], path))
    for named, cause in unrelated:
        if named is not None or not readable:
            problems[named].append(cause)
    if not files:
        found = {path: path.relative_to(top) for top in folders for path in top.rglob("*.*")}
        named = _lab_in_name(" ".join(map(str, found.values()))) or expected
        problems[named].append(_no_notebook(list(found)))

    intake = Intake()
    for lab, notebooks in readable.items():
        submission = Submission(student, _candidates(notebooks), problems.pop(lab, []))
        # Beside an untouched copy, the work may well be in the file that cannot be read.
        if submission.is_untouched and (causes := submission.notes + problems.get(None, [])):
            problems[lab] = causes
            continue
        if others := [n.path.name for n in notebooks if n not in submission.copies]:
            submission.notes.append(Note(NoteKind.COPIES_PASSED_OVER, files=", ".join(others)))
        intake.accepted.append(submission)
    intake.refused += [not_graded(student, lab, causes) for lab, causes in problems.items()]
    return intake


def take_for_lab(student: str, folder: Path, lab: str) -> Submission:
    """The student's work on the lab that the folder was handed in for."""
    intake = take_student(student, [folder], expected=lab)
    for submission in intake.accepted:
        if submission.lab.name == lab:
            return submission
    causes = [note for result in intake.refused for note in result.notes]
    causes += map(of_another_lab, intake.accepted)
    raise Refused(*causes)


def of_another_lab(submission: Submission) -> Note:
    note = Note(NoteKind.OTHER_LAB, lab=submission.lab.name)
    return _about_files(note, *(copy.path for copy in submission.copies))


def student_id(folder_name: str) -> str:
    """macOS spells an accent as two characters, and an old zip tool as a byte that is not UTF-8."""
    name = decode(os.fsencode(folder_name), code_page="latin-1")
    # formgrader puts an id into its pages and scripts as it is.
    return re.sub(r'[<>"\\\x00-\x1f]', lambda m: quote(m[0]), unicodedata.normalize("NFC", name))


def _about_files(note: Note, *paths: Path) -> Note:
    """The note with a digest of these files, by which the same upload is known again."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(b"" if path.is_symlink() else _head(path, MAX_MEGABYTES * 10**6))
    return Note(note.kind, **note.fields, digest=digest.hexdigest()[:16])


def _holds_a_class(folder: Path) -> bool:
    """Unpacking a download often leaves all the students one folder further down."""
    inside = {path.relative_to(folder).parts[0] for path in find_notebooks(folder)}
    people = [name for name in inside if (folder / name).is_dir() and name not in all_labs()]
    return len(people) >= 3 and len(take_student("", [folder]).accepted) < len(people)


def _no_notebook(files: list[Path]) -> Note:
    shown = sorted(path for path in files if not path.name.startswith(HIDDEN_PREFIXES))
    if not shown:
        return Note(NoteKind.EMPTY_FOLDER)
    has_zip = any(path.suffix.lower() == ".zip" for path in shown)
    kind = NoteKind.ONLY_A_ZIP if has_zip else NoteKind.ONLY_OTHER_FILES
    return _about_files(Note(kind, files=", ".join(path.name for path in shown[:3])), *shown)


def _lab_in_name(path: str) -> str | None:
    return next((lab for lab in all_labs() if lab in path), None)


def _lab_in_damaged(path: Path) -> str | None:
    """The lab whose title or exercises a file that is not whole JSON still mentions."""
    data = _head(path, 10**6).replace(b"\0", b"")  # which leaves ASCII of UTF-16 too
    signs = {name: [f"# Lab {name[:2]}:", *lab.exercises] for name, lab in all_labs().items()}
    counts = {name: sum(sign.encode() in data for sign in signs[name]) for name in signs}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def _head(path: Path, size: int) -> bytes:
    """The first bytes of a regular file. Anything else, or an unreadable one, has none."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(size)
    return b""


def _read_inside(folder: Path, path: Path) -> Notebook:
    if not _is_inside(folder, path):
        raise Refused(Note(NoteKind.LINK_OUTSIDE, file=path.name))
    return read_notebook(path)


def _is_inside(folder: Path, path: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(folder.resolve())


def _candidates(notebooks: list[Notebook]) -> list[Notebook]:
    """The copies that attempt the most exercises and differ. Checkpoints count only if alone."""
    rank = [(n.exercises_attempted(), "-checkpoint" not in n.path.name) for n in notebooks]
    best = (n for n, own in zip(notebooks, rank, strict=True) if own == max(rank))
    distinct = {tuple(cell.source for cell in n.own_cells()): n for n in best}
    # Of copies that earn the same the first counts, and more text may be a fuller written answer.
    ordered = sorted(distinct, key=lambda texts: -sum(map(len, texts)))
    return [distinct[texts] for texts in ordered[:MAX_COPIES]]
