"""nbgrader's gradebook: automatic marks go in, and come out with what a person has changed."""

import warnings
from dataclasses import dataclass, field
from datetime import datetime

from nbformat.v4 import new_notebook
from nbgrader.api import Gradebook, MissingEntry, SubmittedNotebook
from nbgrader.preprocessors import AssignLatePenalties
from sqlalchemy.exc import SAWarning

from autograder.build.forms import check_cell_id
from autograder.results import Result
from autograder.store.course import Course, quiet_log
from course_utils.errors import CourseError

# nbgrader builds a submission in an order that SQLAlchemy warns about. It is saved whole.
warnings.filterwarnings("ignore", "Object of type .* not in session", SAWarning)


@dataclass(frozen=True)
class Mark:
    score: float | None  # None until a person has marked a written answer
    max_score: float
    by_hand: bool
    comment: str


@dataclass(frozen=True)
class Marks:
    exercises: dict[str, Mark] = field(default_factory=dict)
    questions: dict[str, Mark] = field(default_factory=dict)
    late_penalty: float = 0
    is_late: bool = False


def sum_of(marks: dict[str, Mark]) -> float | None:
    """The sum, or None if there are no marks or one is still to be given."""
    scores = [mark.score for mark in marks.values() if mark.score is not None]
    return round(sum(scores), 2) if marks and len(scores) == len(marks) else None


def read_marks(gradebook: Gradebook, result: Result) -> Marks:
    if not result.graded:
        return Marks()
    if (submission := find_submission(gradebook, result)) is None:
        missing = f"The gradebook has no {result.lab} for {result.student}"
        raise CourseError(f"{missing}. Grade it again, or delete its file in results/.")
    grades = {grade.name: grade for grade in submission.grades}
    comments = {comment.name: comment.manual_comment or "" for comment in submission.comments}

    def mark(name: str, grade_id: str) -> Mark:
        grade = grades[grade_id]
        by_hand = grade.manual_score is not None
        score = round(grade.score, 2) if by_hand or grade.auto_score is not None else None
        return Mark(score, grade.max_score, by_hand, comments[name])

    return Marks(
        exercises={name: mark(name, check_cell_id(name)) for name in result.exercises},
        questions={name: mark(name, name) for name in result.written},
        late_penalty=submission.late_submission_penalty or 0,
        is_late=submission.assignment.total_seconds_late > 0,
    )


def find_submission(gradebook: Gradebook, result: Result) -> SubmittedNotebook | None:
    try:
        return gradebook.find_submission_notebook(result.lab, result.lab, result.student)
    except MissingEntry:
        return None


def save_marks(
    course: Course, gradebook: Gradebook, result: Result, timestamp: datetime | None
) -> None:
    """Replace the automatic marks, all in one transaction. Manual marks and comments stay."""
    when = {"timestamp": timestamp} if timestamp else {}
    gradebook.update_or_create_student(result.student)
    assignment = gradebook.update_or_create_submission(result.lab, result.student, **when)
    submission = gradebook.find_submission_notebook(result.lab, result.lab, result.student)
    scores, is_late = _automatic_marks(result), assignment.total_seconds_late > 0
    grades = [(grade, scores.get(grade.name)) for grade in submission.grades]
    comments = [(comment, comment.name) for comment in submission.comments]
    for grade, score in grades:
        grade.auto_score = score
        # As in nbgrader, a person's mark is flagged for another look once the work is regraded.
        grade.needs_manual_grade = score is None or grade.manual_score is not None
    for comment, name in comments:
        comment.auto_comment = "No response." if result.is_untouched(name) else None
    submission.late_submission_penalty = None
    gradebook.db.commit()
    if is_late:
        place = {"student": result.student, "assignment": result.lab, "notebook": result.lab}
        resources = {"nbgrader": {**place, "db_url": course.directory.db_url}}
        step = AssignLatePenalties(config=course.config, log=quiet_log())
        step.preprocess(new_notebook(), resources)


def holds_marks(gradebook: Gradebook, result: Result) -> bool:
    """Whether the gradebook's automatic marks are this result's."""
    submission = find_submission(gradebook, result)
    saved = {grade.name: grade.auto_score for grade in submission.grades} if submission else {}
    return saved == _automatic_marks(result)


def clear_marks(gradebook: Gradebook, result: Result) -> None:
    """Withdraw the automatic marks of an earlier run, and flag the submission for a person."""
    if submission := find_submission(gradebook, result):
        for grade in submission.grades:
            grade.auto_score, grade.needs_manual_grade = None, True
        gradebook.db.commit()


def _automatic_marks(result: Result) -> dict[str, float | None]:
    exercises = {check_cell_id(name): mark.score for name, mark in result.exercises.items()}
    return exercises | {name: 0 if result.is_untouched(name) else None for name in result.written}
