"""attempts/: a folder for each student and lab, in which their history is kept.

    <student>/<lab>/<number>/files/          as they were received
    <student>/<lab>/<number>/attempt.json    written after them, and never again
    <student>/<lab>/<number>/verdicts.json

Each change is one file put in place, so a failed write leaves the history as it was before.
"""

import json
import shutil
from collections.abc import Callable, Set
from dataclasses import fields, is_dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from autograder.intake.archives import short_enough, unused
from autograder.intake.submissions import keep_helpers
from autograder.results import ExerciseResult, FailedCase, Origin, Result, Submission, System
from autograder.store.history import NO_LAB, Attempt, History, KeptFile
from course_utils.errors import CourseError
from course_utils.files import write_atomically
from course_utils.harness.outcomes import Fault, Status
from course_utils.notebook.notes import Note, NoteKind
from course_utils.notebook.reading import Notebook, read_notebook

FOLDER = "attempts"
FORMAT = 3  # it only adds fields to format 2
_KEPT_ELSEWHERE = ("student", "lab", "verdicts")

Json = dict[str, Any]
Fact = TypeVar("Fact")


def load_history(
    root: Path, student: str, lab: str | None, withdrawn: Set[str] = frozenset()
) -> History:
    """It is empty if the student has handed in nothing for the lab."""
    folder = root / FOLDER / student / (lab or NO_LAB)
    attempts: list[Attempt] = []
    while (path := folder / str(len(attempts) + 1) / "attempt.json").exists():
        attempt = read_stored(path, lambda stored: _attempt(student, lab, stored))
        if (path := path.with_name("verdicts.json")).exists():
            attempt = replace(
                attempt, verdicts=read_stored(path, as_result, "Delete it, and regrade.")
            )
        attempts.append(attempt)
    if (folder / str(len(attempts) + 2) / "attempt.json").exists():
        raise CourseError(f"{path} is missing. Restore it from a backup.")
    return History(student, lab, attempts, withdrawn)


def all_histories(root: Path, withdrawn: Set[str] = frozenset()) -> list[History]:
    """By student and lab, with those that are wholly withdrawn."""
    folders = sorted((root / FOLDER).glob("*/*/"))
    places = [(f.parent.name, None if f.name == NO_LAB else f.name) for f in folders]
    found = [load_history(root, *place, withdrawn) for place in places]
    return [history for history in found if history.received]


def add_attempt(root: Path, history: History, submission: Submission, **more: Any) -> History:
    """`more` has any of the attempt's fields that the submission does not give."""
    number = len(history.received) + 1
    folder = _folder(root, history) / str(number)
    shutil.rmtree(folder, ignore_errors=True)  # what a failed write left
    files, names = [], {}
    for file in submission.files:
        helpers = file.notebook.helpers if file.notebook else {}
        place = folder / "files"
        if any((place / name).exists() for name in helpers):  # another copy's, which may differ
            place = unused(place / "copy")
        target = unused(place / short_enough(file.path.name))
        if file.digest:
            write_atomically(target, file.path)
        keep_helpers(file.notebook, place)
        names[file.path] = target.relative_to(folder / "files").as_posix()
        files.append(KeptFile(names[file.path], file.digest, file.origin))
    facts: Json = {
        "seen": datetime.now(UTC),
        "copies": [names[copy.path] for copy in submission.copies],
        "tries_exercises": any(copy.exercises_attempted() for copy in submission.copies),
    }
    attempt = Attempt(
        history.student, history.lab, number, files=files, notes=submission.notes, **facts | more
    )
    kept = {name: value for name, value in _plain(attempt).items() if name not in _KEPT_ELSEWHERE}
    _write(folder / "attempt.json", kept)
    return replace(history, received=[*history.received, attempt])


def save_verdicts(root: Path, history: History, number: int, verdicts: Result) -> History:
    _write(_folder(root, history) / str(number) / "verdicts.json", _plain(verdicts))
    attempts = [
        replace(a, verdicts=verdicts) if a.number == number else a for a in history.received
    ]
    return replace(history, received=attempts)


def kept_path(root: Path, attempt: Attempt, name: str) -> Path:
    return root / FOLDER / attempt.key / "files" / name


def kept_submission(root: Path, attempt: Attempt) -> Submission:
    """The attempt, read again from the course's own copy."""
    if not attempt.copies:
        raise CourseError(f"The course has no notebook of attempt {attempt.number}.")
    copies = [read_notebook(kept_path(root, attempt, name)) for name in attempt.copies]
    return Submission(attempt.student, attempt.lab, copies, attempt.notes)


def graded_copy(root: Path, attempt: Attempt) -> Notebook | None:
    if not attempt.copies:
        return None
    try:
        return read_notebook(kept_path(root, attempt, attempt.copies[attempt.result.copy]))
    except CourseError:  # someone has deleted it, which costs no mark
        return None


def read_stored(
    path: Path, parse: Callable[[Json], Fact], remedy: str = "Restore it from a backup."
) -> Fact:
    try:
        stored = json.loads(path.read_bytes())
        if stored.pop("format") > FORMAT:
            raise CourseError(f"{path} was written by a newer grader.")
        return parse(stored)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CourseError(f"{path} is damaged ({error!r}). {remedy}") from None


def as_result(stored: Json) -> Result:
    exercises = {name: _exercise(exercise) for name, exercise in stored["exercises"].items()}
    return replace(Result(**stored), notes=_notes(stored), exercises=exercises)


def as_origin(stored: Json) -> Origin:
    return replace(Origin(**stored), system=System(stored["system"]))


def _folder(root: Path, history: History) -> Path:
    return root / FOLDER / history.student / (history.lab or NO_LAB)


def _write(path: Path, content: Json) -> None:
    write_atomically(path, json.dumps({"format": FORMAT, **content}, indent=1, default=_plain))


def _plain(value: Any) -> Any:
    if isinstance(value, Note):
        return {"kind": value.kind.name, **value.fields}
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return value.isoformat()


def _attempt(student: str, lab: str | None, stored: Json) -> Attempt:
    files = [
        KeptFile(file["name"], file["digest"], file["origin"] and as_origin(file["origin"]))
        for file in stored["files"]
    ]
    seen = datetime.fromisoformat(stored["seen"])
    return replace(Attempt(student, lab, **stored), seen=seen, files=files, notes=_notes(stored))


def _exercise(stored: Json) -> ExerciseResult:
    failures = [
        FailedCase(**failure | {"fault": Fault(failure.get("fault", Fault.CONTRACT))})
        for failure in stored["failures"]
    ]
    return replace(ExerciseResult(**stored), status=Status(stored["status"]), failures=failures)


def _notes(stored: Json) -> list[Note]:
    return [Note(NoteKind[note.pop("kind")], **note) for note in stored["notes"]]
