"""Sort the files of one hand-in by lab, and choose the copies to grade."""

import contextlib
import hashlib
import os
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote

from autograder.intake.attachments import in_other_forms
from autograder.results import File, Origin, Submission, System
from course_utils.files import decode, write_atomically
from course_utils.harness.catalogue import all_labs
from course_utils.notebook.cells import MAX_MEGABYTES
from course_utils.notebook.notes import Note, NoteKind, Refused
from course_utils.notebook.reading import (
    HIDDEN_PREFIXES,
    NoLab,
    Notebook,
    find_notebooks,
    read_notebook,
)

MAX_COPIES = 5
MAX_OTHER_FILES = 3  # that are named and kept, of a hand-in with no notebook


@dataclass
class HandIn:
    """What one student sent at one time. `origins` is by each file, or by a folder around it.

    In a folder's place there may be a single notebook.
    """

    student: str
    folders: list[Path]
    origins: dict[Path, Origin] = field(default_factory=dict)

    def origin_of(self, path: Path) -> Origin | None:
        return next((self.origins[p] for p in (path, *path.parents) if p in self.origins), None)

    def file(self, folder: Path, path: Path) -> File:
        return File(path, digest_of(path) if _is_inside(folder, path) else "", self.origin_of(path))


def submissions_in(hand_in: HandIn, expected: str | None = None) -> list[Submission]:
    """One for each lab. `expected` is the lab that the files were handed in for, if known."""
    by_lab: dict[str | None, list[File]] = defaultdict(list)
    unrelated: list[File] = []

    def sort_in(handed_in: Path, folder: Path, path: Path) -> None:
        file = replace(hand_in.file(folder, path), origin=hand_in.origin_of(handed_in))
        named = _lab_in_name(str(path.relative_to(folder))) or expected
        try:
            notebook = _read(folder, file)
            digest = _with_helpers(file.digest, notebook)
            by_lab[notebook.lab.name].append(replace(file, notebook=notebook, digest=digest))
        except NoLab as error:
            (by_lab[named] if named else unrelated).append(replace(file, problem=error.notes[0]))
        except Refused as error:
            lab = _lab_in_damaged(path) if _is_inside(folder, path) else None
            by_lab[lab or named].append(replace(file, problem=error.notes[0]))

    for folder in hand_in.folders:
        for path in find_notebooks(folder) if folder.is_dir() else [folder]:
            sort_in(path, folder, path)
    read = (file.notebook for files in by_lab.values() for file in files if file.notebook)
    if not any(notebook.exercises_attempted() for notebook in read):
        for found in (found for folder in hand_in.folders for found in in_other_forms(folder)):
            sort_in(*found)
    if unrelated and not any(file.notebook for files in by_lab.values() for file in files):
        by_lab[None] += unrelated
    if not by_lab:
        return [_without_notebooks(hand_in, expected)]
    for files in by_lab.values():
        notebooks = [file.notebook for file in files if file.notebook]
        # Beside an untouched copy, the work may well be in a file whose lab cannot be told.
        if notebooks and not any(notebook.exercises_attempted() for notebook in notebooks):
            files += by_lab.get(None, [])
    return [submission_of(hand_in.student, lab, files) for lab, files in by_lab.items()]


def submission_of(student: str, lab: str | None, files: list[File]) -> Submission:
    notebooks = [file.notebook for file in files if file.notebook]
    notes = [file.problem for file in files if file.problem]
    notes = [note for index, note in enumerate(notes) if note not in notes[:index]]
    copies = _candidates(notebooks) if notebooks else []
    if notes and not any(copy.exercises_attempted() for copy in copies):
        return Submission(student, lab, [], notes, files)
    if others := [notebook.path.name for notebook in notebooks if notebook not in copies]:
        notes.append(Note(NoteKind.COPIES_PASSED_OVER, files=", ".join(others)))
    return Submission(student, lab, copies, notes, files)


def submission_for(hand_in: HandIn, lab: str) -> Submission:
    """The student's work on the lab that it was handed in for."""
    found = submissions_in(hand_in, expected=lab)
    return next((each for each in found if each.lab == lab), None) or for_another_lab(found, lab)


def for_another_lab(misplaced: list[Submission], lab: str) -> Submission:
    """What one student's submissions amount to, if they should have been of this lab."""
    files = [
        replace(file, notebook=None, problem=file.problem or Note(NoteKind.OTHER_LAB, lab=each.lab))
        for each in misplaced
        for file in each.files
    ]
    return submission_of(misplaced[0].student, lab, files)


def keep_helpers(notebook: Notebook | None, folder: Path) -> None:
    """Beside a copy of the notebook."""
    for name, text in notebook.helpers.items() if notebook else ():
        write_atomically(folder / name, text)


def digest_of(path: Path) -> str:
    """Only a regular file that can be read, and is within the limit, has one."""
    with contextlib.suppress(OSError):
        if path.is_file() and path.stat().st_size <= MAX_MEGABYTES * 10**6:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return ""


def student_id(folder_name: str) -> str:
    """macOS spells an accent as two characters, and an old zip tool as a byte that is not UTF-8."""
    name = decode(os.fsencode(folder_name))
    # formgrader puts an id into its pages and scripts as it is.
    return re.sub(r'[<>"\\\x00-\x1f]', lambda m: quote(m[0]), unicodedata.normalize("NFC", name))


def _with_helpers(digest: str, notebook: Notebook) -> str:
    """The same notebook beside other helpers is other work."""
    both = ascii((digest, sorted(notebook.helpers.items())))
    return hashlib.sha256(both.encode()).hexdigest() if notebook.helpers else digest


def _without_notebooks(hand_in: HandIn, expected: str | None) -> Submission:
    found = {path: folder for folder in hand_in.folders for path in folder.rglob("*.*")}
    names = " ".join(str(path.relative_to(folder)) for path, folder in found.items())
    paths = sorted(path for path in found if not path.name.startswith(HIDDEN_PREFIXES))
    has_zip = any(path.suffix.lower() == ".zip" for path in paths)
    kind = NoteKind.ONLY_A_ZIP if has_zip else NoteKind.ONLY_OTHER_FILES
    note = Note(kind, files=", ".join(path.name for path in paths[:MAX_OTHER_FILES]))
    files = [replace(hand_in.file(found[p], p), problem=note) for p in paths[:MAX_OTHER_FILES]]
    origin = next(iter(hand_in.origins.values()), None)
    nothing = File(hand_in.folders[0], "", origin, problem=Note(NoteKind.EMPTY_FOLDER))
    return submission_of(hand_in.student, _lab_in_name(names) or expected, files or [nothing])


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


def _read(folder: Path, file: File) -> Notebook:
    if not _is_inside(folder, file.path):
        raise Refused(Note(NoteKind.LINK_OUTSIDE, file=file.path.name))
    if file.origin and file.origin.system is System.NBGRADER and not file.origin.time:
        raise Refused(Note(NoteKind.BAD_TIMESTAMP, file=file.path.name))
    return read_notebook(file.path)


def _is_inside(folder: Path, path: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(folder.resolve())


def _candidates(notebooks: list[Notebook]) -> list[Notebook]:
    """The copies that attempt the most exercises and differ. Checkpoints count only if alone."""
    rank = [(n.exercises_attempted(), "-checkpoint" not in n.path.name) for n in notebooks]
    best = (n for n, own in zip(notebooks, rank, strict=True) if own == max(rank))
    distinct = {(*(cell.source for cell in n.own_cells()), *n.helpers.values()): n for n in best}
    # Of copies that earn the same the first counts, and more text may be a fuller written answer.
    ordered = sorted(distinct, key=lambda texts: -sum(map(len, texts)))
    return [distinct[texts] for texts in ordered[:MAX_COPIES]]
