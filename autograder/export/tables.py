"""grades.json and grades.csv, and CSV that a spreadsheet opens safely."""

import csv
import io
import json
from collections.abc import Callable, Iterable
from typing import Any

from autograder.export.entries import Entry
from autograder.store.marks import sum_of
from course_utils.notes import as_sentences

# The columns of grades.csv, in order. docs/formats.md describes them.
COLUMNS: dict[str, Callable[[Entry], object]] = {
    "student": lambda entry: entry.result.student,
    "lab": lambda entry: entry.result.lab,
    "status": lambda entry: entry.result.status,
    "score": lambda entry: entry.marks.score,
    "max_score": lambda entry: entry.max_score,
    "written_score": lambda entry: sum_of(entry.marks.questions),
    "written_max_score": lambda entry: entry.lab and entry.marks.points.max_written,
    "late_penalty": lambda entry: entry.marks.late_penalty,
    "notes": lambda entry: as_sentences(entry.result.notes),
    "name": lambda entry: entry.match.name,
    "late": lambda entry: "yes" if entry.is_late else "",
    "total": lambda entry: entry.marks.total,
    "max_total": lambda entry: entry.max_total,
    "flags": lambda entry: " ".join(entry.flags),
    "days_late": lambda entry: entry.marks.days_late,
    "team": lambda entry: entry.credit.team,
    "version": lambda entry: entry.result.version,
}


def as_csv(entries: Iterable[Entry]) -> str:
    rows = [[value(entry) for value in COLUMNS.values()] for entry in entries]
    return as_table([COLUMNS, *rows])


def as_json(entries: Iterable[Entry]) -> str:
    return json.dumps({"format": 1, "submissions": list(map(_as_json, entries))}, indent=1) + "\n"


def as_table(rows: Iterable[Iterable[Any]]) -> str:
    """None becomes an empty cell."""
    table = io.StringIO()
    csv.writer(table).writerows(map(_for_spreadsheet, row) for row in rows)
    return table.getvalue()


def plain(value: Any) -> Any:
    """A whole number without its ".0"."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _as_json(entry: Entry) -> dict[str, Any]:
    result = entry.result
    exercises = {
        name: {
            "score": plain(mark.score),
            "max_score": plain(mark.max_score),
            "status": result.exercises[name].status,
        }
        for name, mark in entry.marks.exercises.items()
    }
    return {
        "student": result.student,
        "lab": result.lab,
        "status": result.status,
        "score": plain(entry.marks.score),
        "max_score": plain(entry.max_score),
        "total": plain(entry.marks.total),
        "max_total": plain(entry.max_total),
        "flags": entry.flags,
        "notes": list(map(str, result.notes)),
        "exercises": exercises,
    }


def _for_spreadsheet(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from taking text for a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else plain(value)
