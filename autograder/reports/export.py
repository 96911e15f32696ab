"""Write grades.json, grades.csv and the feedback pages from the gradebook."""

import csv
import io
import json
from collections.abc import Collection
from typing import Any

from nbgrader.api import Gradebook

from autograder.course import Course
from autograder.files import write_whole
from autograder.grading.recording import copy_receipts
from autograder.grading.results import Result, all_results, not_graded
from autograder.reports.feedback import feedback_page
from autograder.reports.marks import Marks, read_marks, total
from course_utils.checking.labs import all_labs
from course_utils.errors import CourseError

COLUMNS = ("student", "lab", "status", "score", "max_score")
MORE_COLUMNS = ("written_score", "written_max_score", "late_penalty", "notes")

Graded = list[tuple[Result, Marks]]


def export_course(course: Course) -> None:
    with course.gradebook() as gradebook:
        graded = graded_submissions(course, gradebook)
    text = json.dumps({"format": 1, "submissions": [_entry(*pair) for pair in graded]}, indent=1)
    write_whole(course.root / "grades.json", text + "\n")
    for result, marks in graded:
        if result.lab is not None:
            page = course.notebook("feedback", result.lab, result.student).with_suffix(".html")
            write_whole(page, feedback_page(result, marks))
            copy_receipts(course, "feedback", result.lab, result.student)
    # Last, because Windows refuses while a spreadsheet has it open.
    write_whole(course.root / "grades.csv", as_csv(graded))


def graded_submissions(
    course: Course, gradebook: Gradebook, students: Collection[str] = (), labs: Collection[str] = ()
) -> Graded:
    """Each result with its marks: of these students and labs, or by default of all."""
    return [
        _with_marks(gradebook, result)
        for result in all_results(course.root)
        if (not students or result.student in students) and (not labs or result.lab in labs)
    ]


def _with_marks(gradebook: Gradebook, result: Result) -> tuple[Result, Marks]:
    try:
        return result, read_marks(gradebook, result)
    except CourseError as error:
        return not_graded(result.student, result.lab, [str(error)]), Marks()


def as_csv(graded: Graded) -> str:
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(COLUMNS + MORE_COLUMNS)
    for result, marks in graded:
        entry, lab = _entry(result, marks), all_labs().get(result.lab or "")
        written = total(marks.questions), sum(lab.questions.values()) if lab else None
        more = *written, marks.late_penalty, " ".join(result.notes)
        writer.writerow(map(_for_spreadsheet, [*(entry[key] for key in COLUMNS), *more]))
    return table.getvalue()


def _entry(result: Result, marks: Marks) -> dict[str, Any]:
    lab = all_labs().get(result.lab or "")
    exercises = {
        name: {
            "score": _plain(mark.score),
            "max_score": _plain(mark.max_score),
            "status": result.exercises[name].status,
        }
        for name, mark in marks.exercises.items()
    }
    return {
        "student": result.student,
        "lab": result.lab,
        "status": result.status,
        "score": _plain(total(marks.exercises)),
        "max_score": lab.points if lab else None,
        "notes": result.notes,
        "exercises": exercises,
    }


def _plain(value: Any) -> Any:
    """A whole number without its ".0"."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _for_spreadsheet(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from taking text for a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else _plain(value)
