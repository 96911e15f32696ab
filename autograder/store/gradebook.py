"""Read and write the rows of nbgrader's gradebook, a whole course at a time.

nbgrader's own objects take several queries for each mark, which is minutes for a large class.
"""

import warnings
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from nbgrader.api import Base, Gradebook
from sqlalchemy import Row, select
from sqlalchemy.exc import SAWarning

from autograder.build.forms import check_cell_id
from autograder.store.history import ByHand, Dates, History
from autograder.store.marks import Marks, automatic_scores

# nbgrader builds a submission in an order that SQLAlchemy warns about. It is saved whole.
warnings.filterwarnings("ignore", "Object of type .* not in session", SAWarning)

_TABLES = Base.metadata.tables
_ASSIGNMENTS, _LESSONS, _CELLS = _TABLES["assignment"], _TABLES["notebook"], _TABLES["base_cell"]
_SUBMISSIONS, _NOTEBOOKS = _TABLES["submitted_assignment"], _TABLES["submitted_notebook"]
_GRADES, _COMMENTS = _TABLES["grade"], _TABLES["comment"]
_POINTS = _TABLES["grade_cells"]


@dataclass
class Submitted:
    """One student's rows for one lab. Grades and comments are by exercise or question."""

    row: Row[Any]
    grades: dict[str, Row[Any]] = field(default_factory=dict)
    comments: dict[str, Row[Any]] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return str(self.row.id)

    @property
    def by_hand(self) -> dict[str, ByHand]:
        comments = {name: row.manual_comment for name, row in self.comments.items()}
        given = {
            name: ByHand(
                row.manual_score, row.extra_credit, comments.get(name) or None, out_of=row.max_score
            )
            for name, row in self.grades.items()
        }
        return {name: each for name, each in given.items() if each != ByHand()}

    @property
    def dates(self) -> Dates:
        return Dates(self.row.duedate, self.row.extension, self.row.timestamp)

    def awaits_a_look(self, name: str) -> bool:
        """Formgrader clears this when a person saves or resolves the mark."""
        return bool(self.grades[name].needs_manual_grade)


def read_submitted(gradebook: Gradebook, student: str | None) -> dict[tuple[str, str], Submitted]:
    """By student and lab: of one student, or of all."""
    # An assignment may have further notebooks of the instructor's, which are not ours to mark.
    is_a_lab = (_LESSONS.c.id == _NOTEBOOKS.c.notebook_id) & (
        _LESSONS.c.name == _ASSIGNMENTS.c.name
    )
    notebooks = _NOTEBOOKS.join(_SUBMISSIONS).join(_ASSIGNMENTS).join(_LESSONS, is_a_lab)
    chosen = [] if student is None else [_SUBMISSIONS.c.student_id == student]
    query = select(
        _NOTEBOOKS,
        *_SUBMISSIONS.c["student_id", "timestamp", "extension"],
        *_ASSIGNMENTS.c["name", "duedate"],
        _ASSIGNMENTS.c.id.label("lab_id"),
    )
    rows = gradebook.db.execute(query.select_from(notebooks).where(*chosen))
    found = {row.id: Submitted(row) for row in rows}
    for table in (_GRADES, _COMMENTS):
        cells = notebooks.join(table).join(_CELLS, _CELLS.c.id == table.c.cell_id)
        cells = cells.outerjoin(_POINTS, _POINTS.c.id == _CELLS.c.id)
        query = select(table, _CELLS.c.name, _POINTS.c.max_score).select_from(cells)
        for row in gradebook.db.execute(query.where(*chosen)):
            own = found[row.notebook_id]
            name = row.name.removeprefix(check_cell_id(""))
            (own.grades if table is _GRADES else own.comments)[name] = row
    return {(each.row.student_id, each.row.name): each for each in found.values()}


def read_points(gradebook: Gradebook) -> dict[tuple[str, str], Row[Any]]:
    """By lab and by exercise or question."""
    cells = _POINTS.join(_CELLS).join(_LESSONS).join(_ASSIGNMENTS)
    query = select(_POINTS, _CELLS.c.name, _LESSONS.c.name.label("lab")).select_from(cells)
    rows = gradebook.db.execute(query.where(_LESSONS.c.name == _ASSIGNMENTS.c.name))
    return {(row.lab, row.name.removeprefix(check_cell_id(""))): row for row in rows}


def read_due_dates(gradebook: Gradebook) -> dict[str, tuple[str, datetime | None]]:
    """By lab: its row's id, and its date."""
    return {row.name: (row.id, row.duedate) for row in gradebook.db.execute(select(_ASSIGNMENTS))}


# The caller of each function below commits.


def write_points(gradebook: Gradebook, cell: Row[Any], points: float) -> None:
    _update(gradebook, _POINTS, cell, max_score=points)


def write_date(gradebook: Gradebook, column: str, row: str, value: object) -> None:
    table = _ASSIGNMENTS if column == "duedate" else _SUBMISSIONS
    gradebook.db.execute(table.update().where(table.c.id == row), {column: value})


def write_by_hand(
    gradebook: Gradebook, submitted: Submitted, name: str, given: ByHand, points: float
) -> None:
    if grade := submitted.grades.get(name):
        score = given.score_out_of(points)
        _update(gradebook, _GRADES, grade, manual_score=score, extra_credit=given.extra_credit)
    if comment := submitted.comments.get(name):
        _update(gradebook, _COMMENTS, comment, manual_comment=given.comment)


def resolve(gradebook: Gradebook, submitted: Submitted, name: str) -> None:
    """Say that a person has looked at the answer that is shown, as formgrader does."""
    _update(gradebook, _GRADES, submitted.grades[name], needs_manual_grade=False)


def write_marks(gradebook: Gradebook, submitted: Submitted, history: History, marks: Marks) -> None:
    """Make the rows say what the history does."""
    result, row = history.result, submitted.row
    automatic = automatic_scores(result, marks.points)
    for name, grade in submitted.grades.items():
        mark = marks.all.get(name)
        to_mark = mark is None or mark.score is None or mark.is_outdated
        _update(
            gradebook, _GRADES, grade, auto_score=automatic.get(name), needs_manual_grade=to_mark
        )
    for name, comment in submitted.comments.items():
        remark = "No response." if result.is_untouched(name) else None
        _update(gradebook, _COMMENTS, comment, auto_comment=remark)
    _update(gradebook, _NOTEBOOKS, row, late_submission_penalty=marks.late_penalty or None)
    _update(
        gradebook,
        _SUBMISSIONS,
        row,
        row.assignment_id,
        timestamp=history.handed_in(history.counted),
    )


def restore_decisions(gradebook: Gradebook, submitted: Submitted, history: History) -> None:
    """Put the store's copy of what people decided into new rows."""
    row, dates = submitted.row, history.decisions.dates
    for name, given in history.decisions.by_hand.items():
        if grade := submitted.grades.get(name):
            write_by_hand(gradebook, submitted, name, given, grade.max_score)
    _update(gradebook, _SUBMISSIONS, row, row.assignment_id, extension=dates.extension)
    _update(gradebook, _ASSIGNMENTS, row, row.lab_id, duedate=dates.due)


def _update(
    gradebook: Gradebook, table: Any, row: Row[Any], key: str | None = None, **values: Any
) -> None:
    if any(getattr(row, name) != value for name, value in values.items()):
        gradebook.db.execute(table.update().where(table.c.id == (key or row.id)), values)
