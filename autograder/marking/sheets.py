"""Marking sheets: the answers to one question as spreadsheets, shared out among markers."""

import hashlib
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from openpyxl import Workbook, load_workbook
from openpyxl.styles import Alignment, Font
from openpyxl.worksheet.datavalidation import DataValidation

from autograder.export.tables import as_table
from autograder.intake.archives import unused
from autograder.intake.tables import Rows
from autograder.store.course import Course
from autograder.store.history import Attempt
from autograder.store.marks import Mark
from course_utils.errors import CourseError
from course_utils.files import write_atomically
from course_utils.harness.labs import Lab
from course_utils.harness.points import Worth
from course_utils.notebook.notes import printable
from course_utils.notebook.references import rubric, written_reference

FOLDER = "marking"
COLUMNS = {"key": 14, "student": 20, "answer": 90, "mark": 8, "out of": 8, "comment": 45}  # widths
MAX_ANSWER_CHARS = 30_000  # Excel's cells hold a little more

Row = list[Any]


def key_of(attempt: Attempt, question: str) -> str:
    """It names one answer and gives away no student. No spreadsheet takes it for a number."""
    place = attempt.student, attempt.lab, attempt.number, attempt.seen.isoformat(), question
    return f"k{hashlib.sha256(ascii(place).encode()).hexdigest()[:11]}"


def question_of(lab: Lab, given: str | None) -> str:
    """The one that is named, or else the lab's only one."""
    if given in lab.questions or (given is None and len(lab.questions) == 1):
        return given or next(iter(lab.questions))
    questions = ", ".join(lab.questions) or "it has none"
    raise CourseError(f"Name one of the questions of {lab.name} with --question: {questions}.")


def to_mark(marks: list[Mark], question: str, with_marked: bool) -> list[Mark]:
    """One for each piece of work, so a team's answer is marked once."""
    works = {}
    for mark in (mark for mark in marks if question in mark.questions and not mark.is_set_by_hand):
        score = mark.questions[question]
        if score.awaits_a_person or (with_marked and score.by_hand is not None):
            works[mark.work] = mark
    return list(works.values())


def write_sheets(
    course: Course,
    lab: Lab,
    question: str,
    marks: list[Mark],
    markers: Sequence[str],
    anonymous: bool,
    as_csv: bool,
) -> dict[Path, int]:
    """Return each new file with its number of answers. An earlier sheet is never replaced."""
    if len(set(names := [re.sub(r"[^\w-]+", "_", name) for name in markers])) < len(markers):
        raise CourseError("Give each marker another name.")
    points = course.settings.points(lab).questions[question].points
    # In the order of their keys, which is neither that of the names nor that of handing in.
    rows = sorted(_row(mark, question, points, anonymous) for mark in marks)
    guide, written = _guide(lab, question, points), {}
    for index, name in enumerate(names[: len(rows)]):
        own = rows[index :: len(names)]
        path = unused(course.root / FOLDER / f"{question}-{name}.{'csv' if as_csv else 'xlsx'}")
        write_atomically(path, _as_csv(guide, own) if as_csv else _as_workbook(guide, own, points))
        written[path] = len(own)
    return written


def _row(mark: Mark, question: str, points: float, anonymous: bool) -> Row:
    assert mark.counted
    answer = mark.result.written[question] or "(None was found. See the notebook in formgrader.)"
    if len(answer) > MAX_ANSWER_CHARS:
        answer = f"{answer[:MAX_ANSWER_CHARS]}\n(The rest is in formgrader.)"
    who = "" if anonymous else mark.team or mark.person.name or mark.student
    key = key_of(mark.counted, question)
    return [key, printable(who), printable(answer), None, points, None]


def _guide(lab: Lab, question: str, points: float) -> list[Row]:
    criteria = rubric(lab.module, question)
    share = Worth(round(points / len(criteria), 2))
    lines = [
        (lab.name, f"{question}: fill in a mark for each answer, and a comment if you wish."),
        ("Model answer", " ".join(written_reference(lab.module, question).split())),
        *((f"Rubric: {share}", criterion) for criterion in criteria),
    ]
    return [[None, label, text] for label, text in lines]


def _as_csv(guide: list[Row], rows: list[Row]) -> bytes:
    """Without a byte-order mark, Excel would not read it as UTF-8."""
    return as_table([*guide, [], COLUMNS, *rows]).encode("utf-8-sig")


def _as_workbook(guide: list[Row], rows: list[Row], points: float) -> bytes:
    book = Workbook()
    sheet, header = book.active, len(guide) + 2
    for row in (*guide, [], list(COLUMNS), *rows):
        sheet.append(row)
    for letter, width in zip("ABCDEF", COLUMNS.values(), strict=True):
        sheet.column_dimensions[letter].width = width
    for cell in (cell for row in sheet.iter_rows() for cell in row):
        cell.alignment = Alignment(wrap_text=True, vertical="top")
        cell.font = Font(bold=cell.row == header)
        if isinstance(cell.value, str):  # even if it starts with =
            cell.data_type, cell.quotePrefix = "s", cell.value.startswith(("=", "+", "-", "@"))
    in_range = DataValidation("decimal", formula1=0, formula2=points, operator="between")
    in_range.showErrorMessage, in_range.error = True, f"A mark is from 0 to {points:g}."
    in_range.add(f"D{header + 1}:D{sheet.max_row}")
    sheet.add_data_validation(in_range)
    book.save(saved := io.BytesIO())
    return saved.getvalue()


def as_shown_by_tab(data: bytes) -> dict[str, Rows]:
    """A sheet that has come back as .xlsx. Its bare values would hide what the marker saw."""
    try:
        values, formulas = (
            load_workbook(io.BytesIO(data), data_only=only) for only in (True, False)
        )
    except Exception as error:  # the library has no one class for what it cannot read
        cause = str(error).partition("\n")[0]
        raise CourseError(f"it cannot be read as .xlsx ({cause}). Save it as CSV.") from None
    return {
        tab.title: [
            (number, [_as_shown(cell, formulas[tab.title]) for cell in row])
            for number, row in enumerate(tab.iter_rows(), 1)
        ]
        for tab in values.worksheets
    }


def _as_shown(cell: Any, formulas: Any) -> str:
    """A formula that was never worked out stays as its text, and 100% is not taken for 1."""
    if cell.value is None:  # a formula whose result is the empty text has a type of its own
        return str(formulas[cell.coordinate].value or "") if cell.data_type == "n" else ""
    is_percentage = cell.data_type == "n" and "%" in cell.number_format
    return f"{100 * cell.value:g}%" if is_percentage else str(cell.value)
