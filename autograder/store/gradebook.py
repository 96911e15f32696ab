"""Read and write the rows of nbgrader's gradebook, a whole course at a time.

nbgrader's own objects take several queries for each mark, which is minutes for a large class.
"""

import warnings
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

from nbgrader.api import Base, Gradebook, new_uuid
from pydantic import BaseModel
from sqlalchemy import Column, MetaData, Row, String, Table, Text, select
from sqlalchemy.exc import SAWarning

from autograder.build.forms import check_cell_id

# nbgrader builds a submission in an order that SQLAlchemy warns about. It is saved whole.
warnings.filterwarnings("ignore", "Object of type .* not in session", SAWarning)

_TABLES = Base.metadata.tables
_ASSIGNMENTS, _LESSONS, _CELLS = _TABLES["assignment"], _TABLES["notebook"], _TABLES["base_cell"]
_SUBMISSIONS, _NOTEBOOKS = _TABLES["submitted_assignment"], _TABLES["submitted_notebook"]
_GRADES, _COMMENTS = _TABLES["grade"], _TABLES["comment"]
_POINTS, _STUDENTS = _TABLES["grade_cells"], _TABLES["student"]
# Our own table. Each copy of the gradebook thus knows what we wrote in it, however old it is.
_WRITTEN = Table(
    "written_by_compile_grader",
    MetaData(),
    Column("id", String(32), primary_key=True),  # of a submitted notebook, or else empty
    Column("content", Text),
)


class Fields(BaseModel):
    """What formgrader shows of one exercise or question."""

    answer: str = ""  # its digest
    points: float = 0
    score: float | None = None
    extra_credit: float | None = None
    comment: str = ""
    needs_a_look: bool = False  # formgrader clears this when a person saves or resolves the mark
    mark_ids: list[str] = []  # of the decisions that are shown
    comment_ids: list[str] = []

    @property
    def given(self) -> tuple[float | None, float | None]:
        return self.score, self.extra_credit


class WrittenForOne(BaseModel):
    """What we last wrote for one student and lab. Whatever differs from it, a person entered."""

    tasks: dict[str, Fields] = {}
    extension: timedelta | None = None
    notebook: str = ""  # a digest of the one in autograded/


class WrittenForAll(BaseModel):
    decisions: int = 0  # how many the journal had
    due: dict[str, datetime | None] = {}


@dataclass
class Submitted:
    """One student's rows for one lab. Grades and comments are by exercise or question."""

    row: Row[Any]
    written: WrittenForOne | None
    grades: dict[str, Row[Any]] = field(default_factory=dict)
    comments: dict[str, Row[Any]] = field(default_factory=dict)

    def fields(self, task: str) -> Fields:
        """As they are now, beside the answer and the points that we last showed."""
        grade, comment = self.grades[task], self.comments.get(task)
        before = self.written.tasks.get(task) if self.written else None
        return Fields(
            answer=before.answer if before else "",
            points=before.points if before else grade.max_score,
            score=grade.manual_score,
            extra_credit=grade.extra_credit,
            comment=(comment and comment.manual_comment) or "",
            needs_a_look=grade.needs_manual_grade,
        )


Rows = dict[tuple[str, str], Submitted]  # by student and lab


def read_submitted(gradebook: Gradebook) -> Rows:
    written = _read_written(gradebook)
    # An assignment may have further notebooks of the instructor's, which are not ours to mark.
    is_a_lab = (_LESSONS.c.id == _NOTEBOOKS.c.notebook_id) & (
        _LESSONS.c.name == _ASSIGNMENTS.c.name
    )
    notebooks = _NOTEBOOKS.join(_SUBMISSIONS).join(_ASSIGNMENTS).join(_LESSONS, is_a_lab)
    query = select(
        _NOTEBOOKS,
        *_SUBMISSIONS.c["student_id", "timestamp", "extension"],
        _ASSIGNMENTS.c.name,
    )
    found = {
        row.id: Submitted(
            row, WrittenForOne.model_validate_json(text) if (text := written.get(row.id)) else None
        )
        for row in gradebook.db.execute(query.select_from(notebooks))
    }
    for table in (_GRADES, _COMMENTS):
        cells = notebooks.join(table).join(_CELLS, _CELLS.c.id == table.c.cell_id)
        cells = cells.outerjoin(_POINTS, _POINTS.c.id == _CELLS.c.id)
        query = select(table, _CELLS.c.name, _POINTS.c.max_score).select_from(cells)
        for row in gradebook.db.execute(query):
            own = found[row.notebook_id]
            name = row.name.removeprefix(check_cell_id(""))
            (own.grades if table is _GRADES else own.comments)[name] = row
    return {(each.row.student_id, each.row.name): each for each in found.values()}


def read_written_for_all(gradebook: Gradebook) -> WrittenForAll:
    return WrittenForAll.model_validate_json(_read_written(gradebook).get("", "{}"))


def read_due_dates(gradebook: Gradebook) -> dict[str, datetime | None]:
    rows = gradebook.db.execute(select(_ASSIGNMENTS))
    return {row.name: row.duedate and row.duedate.replace(tzinfo=UTC) for row in rows}


# The caller of each function below commits.


def write_for_all(gradebook: Gradebook, wanted: WrittenForAll, before: WrittenForAll) -> None:
    for row in gradebook.db.execute(select(_ASSIGNMENTS)).all():
        if row.name in wanted.due:
            due = wanted.due[row.name]
            _update(gradebook, _ASSIGNMENTS, row, duedate=due and due.replace(tzinfo=None))
    note_as_written(gradebook, "", wanted, before)


def write_points(gradebook: Gradebook, points: dict[tuple[str, str], float]) -> None:
    """They are by lab, and by exercise or question."""
    cells = _POINTS.join(_CELLS).join(_LESSONS).join(_ASSIGNMENTS)
    query = select(_POINTS, _CELLS.c.name, _LESSONS.c.name.label("lab")).select_from(cells)
    for row in gradebook.db.execute(query.where(_LESSONS.c.name == _ASSIGNMENTS.c.name)).all():
        place = row.lab, row.name.removeprefix(check_cell_id(""))
        _update(gradebook, _POINTS, row, max_score=points.get(place, row.max_score))


def write_names(gradebook: Gradebook, names: dict[str, tuple[str, str]]) -> None:
    """Each student's first and last."""
    for row in gradebook.db.execute(select(_STUDENTS)).all():
        if row.id in names:
            _update(
                gradebook, _STUDENTS, row, first_name=names[row.id][0], last_name=names[row.id][1]
            )


def write_for_one(
    gradebook: Gradebook,
    submitted: Submitted,
    wanted: WrittenForOne,
    automatic: dict[str, float | None],
    penalty: float,
    timestamp: datetime | None,
) -> None:
    for task, fields in wanted.tasks.items():
        grade = submitted.grades[task]
        shown: dict[str, Any] = {"manual_score": fields.score, "extra_credit": fields.extra_credit}
        shown |= {"auto_score": automatic.get(task), "needs_manual_grade": fields.needs_a_look}
        if submitted.fields(task).answer in ("", fields.answer):
            _update(gradebook, _GRADES, grade, **shown)
        else:
            # A tab that still shows another answer knows only the old id, so it can save no mark.
            change = _GRADES.update().where(_GRADES.c.id == grade.id)
            gradebook.db.execute(change.values(id=new_uuid(), **shown))
        if comment := submitted.comments.get(task):
            _update(gradebook, _COMMENTS, comment, manual_comment=fields.comment or None)
    row, dates = submitted.row, {"timestamp": timestamp, "extension": wanted.extension}
    _update(gradebook, _NOTEBOOKS, row, late_submission_penalty=penalty or None)
    _update(gradebook, _SUBMISSIONS, row, row.assignment_id, **dates)
    note_as_written(gradebook, row.id, wanted, submitted.written)


def note_as_written(gradebook: Gradebook, key: str, now: BaseModel, before: object) -> None:
    if now != before:
        gradebook.db.execute(_WRITTEN.delete().where(_WRITTEN.c.id == key))
        gradebook.db.execute(_WRITTEN.insert(), {"id": key, "content": now.model_dump_json()})


def _read_written(gradebook: Gradebook) -> dict[str, str]:
    _WRITTEN.create(gradebook.db.connection(), checkfirst=True)
    return {row.id: row.content for row in gradebook.db.execute(select(_WRITTEN))}


def _update(
    gradebook: Gradebook, table: Any, row: Row[Any], key: str | None = None, **values: Any
) -> None:
    """Only what differs is written, so a mark that is saved meanwhile stays."""
    if changes := {name: value for name, value in values.items() if getattr(row, name) != value}:
        gradebook.db.execute(table.update().where(table.c.id == (key or row.id)).values(changes))
