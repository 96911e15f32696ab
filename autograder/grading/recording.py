"""The one writer of a course: its files for each submission, its gradebook and its results."""

import contextlib
import hashlib
from dataclasses import replace
from pathlib import Path

from nbgrader.api import Gradebook
from sqlalchemy.exc import SQLAlchemyError

from autograder.course import Course
from autograder.files import write_whole
from autograder.grading.fingerprint import fingerprint
from autograder.grading.gradebook import clear_marks, find_submission, holds_marks, save_marks
from autograder.grading.intake import Submission
from autograder.grading.marked import marked_notebook
from autograder.grading.results import Result, load_result, not_graded, save_result
from autograder.reports.marks import read_marks
from course_utils.errors import CourseError, cause_of
from course_utils.loading.reading import Notebook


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
        write_whole(course.notebook("autograded", lab, student), marked)
        copy_receipts(course, "autograded", lab, student)
        submitted = str(course.notebook("submitted", lab, student).parent)
        save_marks(course, gradebook, result, course.directory.get_existing_timestamp(submitted))
    except Exception as error:
        gradebook.db.rollback()
        return record_refusal(course, gradebook, not_graded(student, lab, [cause_of(error)]))
    save_result(course.root, result)
    return result


def record_refusal(course: Course, gradebook: Gradebook, result: Result) -> Result:
    try:
        clear_marks(gradebook, result)
    except SQLAlchemyError:  # locked: the exports still go by the result's file
        gradebook.db.rollback()
    if result.lab is not None:
        write_whole(_refusal_kept_as(course, result), "\n".join(result.notes))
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
    """Whether this student's upload of this lab has been refused in these very words already."""
    return _refusal_kept_as(course, refusal).exists()


def copy_receipts(course: Course, step: str, lab: str, student: str) -> None:
    """nbgrader's exchange needs these two files beside the feedback that it releases."""
    for name in ("timestamp.txt", "submission_secret.txt"):
        receipt = course.notebook("submitted", lab, student).with_name(name)
        if receipt.exists():
            write_whole(course.notebook(step, lab, student).with_name(name), receipt.read_bytes())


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
        write_whole(target.with_name(timestamp.name), timestamp.read_bytes())
    if target.exists():
        earlier = target.read_bytes()
        if earlier == content:
            return
        write_whole(_kept_as(course, student, notebook.lab.name, earlier), earlier)
    write_whole(target, content)


def _refusal_kept_as(course: Course, refusal: Result) -> Path:
    causes = ascii(refusal.notes).encode()
    return _kept_as(course, refusal.student, refusal.lab, causes).with_suffix(".txt")


def _kept_as(course: Course, student: str, lab: str | None, content: bytes) -> Path:
    digest = hashlib.sha256(content).hexdigest()[:12]
    return course.root / "superseded" / student / f"{lab}-{digest}.ipynb"


def with_outdated_marks(gradebook: Gradebook, old: Result | None, new: Result) -> Result:
    """A manual mark outlives the work that it was given to, so add a note to look again."""
    if old is None or find_submission(gradebook, new) is None:
        return new
    marks, notes = read_marks(gradebook, new), []
    before, after = ({n: e.code for n, e in r.exercises.items()} | r.written for r in (old, new))
    for name, mark in (marks.exercises | marks.questions).items():
        note = f"{name} was changed after a person had marked it."
        if mark.by_hand and (before.get(name, after[name]) != after[name] or note in old.notes):
            notes.append(note)
    return replace(new, notes=new.notes + notes)
