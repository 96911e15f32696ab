"""grades.json and grades.csv, and CSV that a spreadsheet opens safely."""

import csv
import io
import json
from collections.abc import Callable, Iterable
from typing import Any

from autograder.export.entries import Entry
from autograder.intake.tables import plain_number
from autograder.store.tallies import sum_of
from course_utils.notebook.notes import as_sentences

# The columns of grades.csv, in order. docs/formats.md describes them.
COLUMNS: dict[str, Callable[[Entry], object]] = {
    "student": lambda entry: entry.student,
    "lab": lambda entry: entry.lab,
    "status": lambda entry: entry.result.status,
    "score": lambda entry: entry.score,
    "max_score": lambda entry: entry.max_score,
    "written_score": lambda entry: sum_of(entry.questions),
    "written_max_score": lambda entry: entry.lab and entry.points.max_written,
    "late_penalty": lambda entry: entry.penalty,
    "notes": lambda entry: as_sentences(entry.result.notes),
    "name": lambda entry: entry.person.name,
    "late": lambda entry: "yes" if entry.is_late else "",
    "total": lambda entry: entry.total,
    "max_total": lambda entry: entry.max_total,
    "flags": lambda entry: " ".join(entry.flags),
    "days_late": lambda entry: entry.days_late,
    "team": lambda entry: entry.team,
    "version": lambda entry: entry.result.version,
    "held": lambda entry: " ".join(entry.held),
    "excused": lambda entry: "yes" if entry.is_excused else "",
}


def as_csv(entries: Iterable[Entry]) -> str:
    rows = [
        [value(entry) for value in COLUMNS.values()] for entry in entries if not entry.is_absent
    ]
    return as_table([COLUMNS, *rows])


def as_json(entries: Iterable[Entry]) -> str:
    submissions = [_as_json(entry) for entry in entries if not entry.is_absent]
    return json.dumps({"format": 1, "submissions": submissions}, indent=1) + "\n"


def as_table(rows: Iterable[Iterable[Any]]) -> str:
    """None becomes an empty cell."""
    table = io.StringIO()
    csv.writer(table).writerows(map(_for_spreadsheet, row) for row in rows)
    return table.getvalue()


def _as_json(entry: Entry) -> dict[str, Any]:
    result = entry.result
    exercises = {
        name: {
            "score": plain_number(mark.score),
            "max_score": plain_number(mark.max_score),
            "status": result.exercises[name].status,
        }
        for name, mark in entry.exercises.items()
    }
    return {
        "student": entry.student,
        "lab": entry.lab,
        "status": result.status,
        "score": plain_number(entry.score),
        "max_score": plain_number(entry.max_score),
        "total": plain_number(entry.total),
        "max_total": plain_number(entry.max_total),
        "flags": entry.flags,
        "notes": list(map(str, result.notes)),
        "exercises": exercises,
        "held": entry.held,
        "excused": entry.is_excused,
    }


def _for_spreadsheet(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from taking text for a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else plain_number(value)
