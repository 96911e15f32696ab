"""The one writer of a course: its files for each submission, its gradebook and its results."""

import contextlib
import hashlib
from dataclasses import replace
from pathlib import Path

from nbgrader.api import Gradebook
from sqlalchemy.exc import SQLAlchemyError

from autograder.engine.fingerprint import fingerprint
from autograder.results import Result, Submission, not_graded
from autograder.store.course import Course
from autograder.store.gradebook import (
    clear_marks,
    find_submission,
    holds_marks,
    read_marks,
    save_marks,
)
from autograder.store.marked_notebook import marked_notebook
from autograder.store.result_files import load_result, save_result
from course_utils.errors import CourseError
from course_utils.files import write_atomically
from course_utils.notebook.reading import Notebook
from course_utils.notes import Note, NoteKind, as_sentences, notes_on


def record(
    course: Course, gradebook: Gradebook, notebook: Notebook, result: Result, old: Result | None
) -> Result:
    """Return what was recorded. The result's file goes last: it says that the rest is there."""
    if not result.graded:
        return record_refusal(course, gradebook, result)
    student, lab = result.student, notebook.lab.name
    try:
        result = with_outdated_marks(gradebook, old, result)
        marked = marked_notebook(course, notebook, result)
        _file_submission(course, notebook, student)
        write_atomically(course.notebook("autograded", lab, student), marked)
        copy_receipts(course, "autograded", lab, student)
        submitted = str(course.notebook("submitted", lab, student).parent)
        save_marks(course, gradebook, result, course.directory.get_existing_timestamp(submitted))
    except Exception as error:
        gradebook.db.rollback()
        return record_refusal(course, gradebook, not_graded(student, lab, notes_on(error)))
    save_result(course.root, result)
    return result


def record_refusal(course: Course, gradebook: Gradebook, result: Result) -> Result:
    try:
        clear_marks(gradebook, result)
    except SQLAlchemyError:  # locked: the exports still go by the result's file
        gradebook.db.rollback()
    if result.lab is not None:
        write_atomically(_refusal_kept_as(course, result), as_sentences(result.notes))
    save_result(course.root, result)
    return result


def earlier_result(course: Course, student: str, lab: str | None) -> Result | None:
    with contextlib.suppress(FileNotFoundError, CourseError):
        return load_result(course.root, student, lab)
    return None


def still_stands(course: Course, gradebook: Gradebook, old: Result, submission: Submission) -> bool:
    """Whether an earlier result is wholly recorded, and nothing has changed since."""
    return (
        old.fingerprint == fingerprint(submission, course.trial)
        and course.notebook("autograded", submission.lab.name, submission.student).exists()
        and holds_marks(gradebook, old)
    )


def was_superseded(course: Course, submission: Submission) -> bool:
    """Whether this very file was handed in before, and a different one has replaced it since."""
    student, lab = submission.student, submission.lab.name
    current = course.notebook("submitted", lab, student)
    contents = [notebook.path.read_bytes() for notebook in submission.copies]
    is_current = current.exists() and current.read_bytes() in contents
    return not is_current and all(_kept_as(course, student, lab, c).exists() for c in contents)


def was_refused_before(course: Course, refusal: Result) -> bool:
    """Whether these very files have been refused already, for this student and lab."""
    record = _refusal_kept_as(course, refusal)
    # Format 1 kept a refusal's words in a .txt file, and no digest. It may be of any upload.
    return record.exists() or any(record.parent.glob(f"{refusal.lab}-*.txt"))


def copy_receipts(course: Course, step: str, lab: str, student: str) -> None:
    """nbgrader's exchange needs these two files beside the feedback that it releases."""
    for name in ("timestamp.txt", "submission_secret.txt"):
        receipt = course.notebook("submitted", lab, student).with_name(name)
        if receipt.exists():
            write_atomically(
                course.notebook(step, lab, student).with_name(name), receipt.read_bytes()
            )


def with_outdated_marks(gradebook: Gradebook, old: Result | None, new: Result) -> Result:
    """A manual mark outlives the work that it was given to, so add a note to look again."""
    if old is None or find_submission(gradebook, new) is None:
        return new
    marks, notes = read_marks(gradebook, new), []
    before, after = ({n: e.code for n, e in r.exercises.items()} | r.written for r in (old, new))
    for name, mark in (marks.exercises | marks.questions).items():
        note = Note(NoteKind.CHANGED_AFTER_MARKING, name=name)
        if mark.by_hand and (before.get(name, after[name]) != after[name] or note in old.notes):
            notes.append(note)
    return replace(new, notes=new.notes + notes)


def _file_submission(course: Course, notebook: Notebook, student: str) -> None:
    """Copy the file into `submitted`. A different one that is there already is kept aside."""
    if notebook.path.resolve().is_relative_to(course.root / course.directory.submitted_directory):
        return
    target = course.notebook("submitted", notebook.lab.name, student)
    content = notebook.path.read_bytes()
    # nbgrader's exchange leaves this beside what it collects. Anywhere else, a student wrote it.
    timestamp = notebook.path.with_name("timestamp.txt")
    is_collected = timestamp.parent.parts[-2:] == (student, notebook.lab.name)
    if is_collected and timestamp.is_file() and not timestamp.is_symlink():
        write_atomically(target.with_name(timestamp.name), timestamp.read_bytes())
    if target.exists():
        earlier = target.read_bytes()
        if earlier == content:
            return
        write_atomically(_kept_as(course, student, notebook.lab.name, earlier), earlier)
    write_atomically(target, content)


def _refusal_kept_as(course: Course, refusal: Result) -> Path:
    files = " ".join(note.fields.get("digest", note.kind.name) for note in refusal.notes)
    return _kept_as(course, refusal.student, refusal.lab, files.encode()).with_suffix(".refused")


def _kept_as(course: Course, student: str, lab: str | None, content: bytes) -> Path:
    digest = hashlib.sha256(content).hexdigest()[:12]
    return course.root / "superseded" / student / f"{lab}-{digest}.ipynb"
