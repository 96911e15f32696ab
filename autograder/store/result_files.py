"""results/: a file for each student and lab, with what grading found out."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from autograder.results import ExerciseResult, FailedCase, Result
from course_utils.errors import CourseError
from course_utils.files import write_atomically
from course_utils.harness.outcomes import Fault, Status
from course_utils.notes import Note, NoteKind

# Format 1 kept only a note's text. These are the kinds that code tells apart, as it worded them.
_FORMAT_1_NOTES = {
    NoteKind.CELL_ERROR: r"Cell (?P<cell>\d+) raised (?P<error>.*)",
    NoteKind.CELL_CUT_DOWN: r"Cell (?P<cell>\d+) (?P<ending>.*), so only its definitions .*",
    NoteKind.CELL_LEFT_OUT: r"Cell (?P<cell>\d+) (?P<ending>.*), so it was left out\.",
    NoteKind.CHANGED_AFTER_MARKING: r"(?P<name>\w+) was changed after a person had marked it\.",
}


def result_path(root: Path, student: str, lab: str | None) -> Path:
    return root / "results" / student / f"{lab or 'unknown'}.json"


def save_result(root: Path, result: Result) -> None:
    notes = [{"kind": note.kind.name, **note.fields} for note in result.notes]
    text = json.dumps({"format": 2, **asdict(result), "notes": notes}, indent=1)
    write_atomically(result_path(root, result.student, result.lab), text)


def load_result(root: Path, student: str, lab: str | None) -> Result:
    return _read(result_path(root, student, lab))


def all_results(root: Path) -> list[Result]:
    return [_read(path) for path in sorted((root / "results").glob("*/*.json"))]


def forget_results(root: Path, student: str, labs: list[str]) -> int:
    """Those of these labs, or by default all of the student's. Return how many there were."""
    own = [r for r in all_results(root) if r.student == student and (not labs or r.lab in labs)]
    if not own:
        raise CourseError(f"The course has no such result for {student!r}. See grades.csv.")
    for result in own:
        result_path(root, student, result.lab).unlink()
    return len(own)


def _read(path: Path) -> Result:
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("format")) not in (1, 2):
            raise CourseError(f"{path} was written by a newer grader.")
        notes = list(map(_note_of_format_1 if version == 1 else _note, fields["notes"]))
        exercises = {name: _exercise(stored) for name, stored in fields["exercises"].items()}
        return Result(**fields | {"notes": notes, "exercises": exercises})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CourseError(f"{path} is damaged ({error!r}). Grade that submission again.") from None


def _exercise(stored: dict[str, Any]) -> ExerciseResult:
    failures = [
        FailedCase(**failure | {"fault": Fault(failure.get("fault", Fault.CONTRACT))})
        for failure in stored["failures"]
    ]
    typed: dict[str, Any] = {"status": Status(stored["status"]), "failures": failures}
    return ExerciseResult(**stored | typed)


def _note(stored: dict[str, Any]) -> Note:
    return Note(NoteKind[stored.pop("kind")], **stored)


def _note_of_format_1(text: str) -> Note:
    for kind, pattern in _FORMAT_1_NOTES.items():
        if match := re.fullmatch(pattern, text):
            return Note(kind, **match.groupdict())
    return Note(NoteKind.STORED_AS_TEXT, text=text)
