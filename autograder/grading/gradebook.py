"""Record a result in the course as `nbgrader autograde` would."""

import hashlib
import warnings

from nbgrader.api import MissingEntry
from nbgrader.preprocessors import AssignLatePenalties, SaveAutoGrades
from sqlalchemy.exc import SAWarning

from autograder.build.writing import as_text
from autograder.course import Course, quiet_log
from autograder.files import write_whole
from autograder.grading.marked import marked_notebook
from autograder.grading.results import Result
from course_utils.loading.reading import Notebook


def record_marks(course: Course, notebook: Notebook, result: Result) -> None:
    """File the submission and its marked copy, and save the marks. Manual marks stay."""
    student, lab = result.student, notebook.lab.name
    _file_submission(course, notebook, student)
    submitted = course.notebook("submitted", lab, student).parent
    timestamp = course.directory.get_existing_timestamp(str(submitted))
    # nbgrader builds a submission in an order that SQLAlchemy warns about. It is saved whole.
    quietly = warnings.catch_warnings(action="ignore", category=SAWarning)
    with course.gradebook() as gradebook, quietly:
        gradebook.update_or_create_student(student)
        when = {"timestamp": timestamp} if timestamp else {}
        gradebook.update_or_create_submission(lab, student, **when)
    marked = marked_notebook(course, notebook, result)
    write_whole(course.notebook("autograded", lab, student), as_text(marked))
    copy_receipts(course, "autograded", lab, student)
    place = {"student": student, "assignment": lab, "notebook": lab}
    resources = {"nbgrader": {**place, "db_url": course.directory.db_url}}
    for step in (SaveAutoGrades, AssignLatePenalties):
        step(config=course.config, log=quiet_log()).preprocess(marked, resources)


def clear_marks(course: Course, result: Result) -> None:
    """Withdraw the automatic marks of an earlier run, and flag the submission for a person."""
    with course.gradebook() as gradebook:
        try:
            submission = gradebook.find_submission_notebook(result.lab, result.lab, result.student)
        except MissingEntry:
            return
        for grade in submission.grades:
            grade.auto_score, grade.needs_manual_grade = None, True
        gradebook.db.commit()


def copy_receipts(course: Course, step: str, lab: str, student: str) -> None:
    """nbgrader's exchange needs these two files beside the feedback that it releases."""
    for name in ("timestamp.txt", "submission_secret.txt"):
        receipt = course.notebook("submitted", lab, student).with_name(name)
        if receipt.exists():
            write_whole(course.notebook(step, lab, student).with_name(name), receipt.read_bytes())


def _file_submission(course: Course, notebook: Notebook, student: str) -> None:
    """Copy the file into `submitted`. A different one that is there already is kept aside."""
    target = course.notebook("submitted", notebook.lab.name, student)
    content = notebook.path.read_bytes()
    if target.exists():
        earlier = target.read_bytes()
        if earlier == content:
            return
        digest = hashlib.sha256(earlier).hexdigest()[:12]
        write_whole(course.root / "superseded" / student / f"{target.stem}-{digest}.ipynb", earlier)
    write_whole(target, content)
