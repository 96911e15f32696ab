"""attempts/: a folder for each student and lab, in which their history is kept.

    <student>/<lab>/<number>/files/          as they were received
    <student>/<lab>/<number>/attempt.json    written after them, and never again
    <student>/<lab>/<number>/verdicts.json
    <student>/<lab>/decisions.json

Each change is one file put in place, so a failed write leaves the history as it was before.
"""

import json
import shutil
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

from autograder.intake.archives import short_enough, unused
from autograder.results import ExerciseResult, FailedCase, Origin, Result, Submission, System
from autograder.store.history import Attempt, ByHand, Dates, Decisions, History, KeptFile
from course_utils.errors import CourseError
from course_utils.files import write_atomically
from course_utils.harness.outcomes import Fault, Status
from course_utils.notebook.reading import Notebook, read_notebook
from course_utils.notes import Note, NoteKind

FOLDER = "attempts"
FORMAT = 2
NO_LAB = "unknown"

Json = dict[str, Any]
Fact = TypeVar("Fact")


def load_history(root: Path, student: str, lab: str | None) -> History:
    """It is empty if the student has handed in nothing for the lab."""
    folder = root / FOLDER / student / (lab or NO_LAB)
    attempts: list[Attempt] = []
    while (path := folder / str(len(attempts) + 1) / "attempt.json").exists():
        attempt = _read(path, _attempt)
        if (path := path.with_name("verdicts.json")).exists():
            attempt = replace(attempt, verdicts=_read(path, as_result, "Delete it, and regrade."))
        attempts.append(attempt)
    if (folder / str(len(attempts) + 2) / "attempt.json").exists():
        raise CourseError(f"{path} is missing. Restore it from a backup.")
    path = folder / "decisions.json"
    return History(
        student, lab, attempts, _read(path, _decisions) if path.exists() else Decisions()
    )


def all_histories(root: Path, student: str | None = None) -> list[History]:
    """By student and lab, with those that are wholly withdrawn."""
    folders = sorted((root / FOLDER).glob("*/*/"))
    places = [(f.parent.name, None if f.name == NO_LAB else f.name) for f in folders]
    found = [load_history(root, *place) for place in places if student in (None, place[0])]
    return [history for history in found if history.received]


def add_attempt(root: Path, history: History, submission: Submission, **more: Any) -> History:
    """`more` has any of the attempt's fields that the submission does not give."""
    number = len(history.received) + 1
    folder = _folder(root, history) / str(number)
    shutil.rmtree(folder, ignore_errors=True)  # what a failed write left
    files, names = [], {}
    for file in submission.files:
        target = unused(folder / "files" / short_enough(file.path.name))
        if file.digest:
            write_atomically(target, file.path)
        files.append(KeptFile(target.name, file.digest, file.origin))
        names[file.path] = target.name
    facts: Json = {
        "seen": datetime.now(UTC),
        "copies": [names[copy.path] for copy in submission.copies],
        "tries_exercises": any(copy.exercises_attempted() for copy in submission.copies),
    }
    attempt = Attempt(number=number, files=files, notes=submission.notes, **facts | more)
    _write(folder / "attempt.json", attempt)
    return replace(history, received=[*history.received, attempt])


def save_verdicts(root: Path, history: History, number: int, verdicts: Result) -> History:
    _write(_folder(root, history) / str(number) / "verdicts.json", verdicts)
    attempts = [
        replace(a, verdicts=verdicts) if a.number == number else a for a in history.received
    ]
    return replace(history, received=attempts)


def save_decisions(root: Path, history: History, **changes: Any) -> History:
    decisions = replace(history.decisions, **changes)
    # Marks that are equal may have been given to other answers, which only their text shows.
    if repr(decisions) != repr(history.decisions):
        _write(_folder(root, history) / "decisions.json", decisions)
    return replace(history, decisions=decisions)


def kept_path(root: Path, history: History, attempt: Attempt, name: str) -> Path:
    return _folder(root, history) / str(attempt.number) / "files" / name


def held_submission(root: Path, history: History, attempt: Attempt) -> Submission:
    """The attempt, read again from the course's own copy."""
    if not attempt.copies:
        raise CourseError(f"The course has no notebook of attempt {attempt.number}.")
    copies = [read_notebook(kept_path(root, history, attempt, name)) for name in attempt.copies]
    return Submission(history.student, history.lab, copies, attempt.notes)


def graded_copy(root: Path, history: History, attempt: Attempt) -> Notebook | None:
    if not attempt.copies:
        return None
    name = attempt.copies[attempt.verdicts.copy if attempt.verdicts else 0]
    try:
        return read_notebook(kept_path(root, history, attempt, name))
    except CourseError:  # someone has deleted it, which costs no mark
        return None


def as_result(stored: Json) -> Result:
    exercises = {name: _exercise(exercise) for name, exercise in stored["exercises"].items()}
    return replace(Result(**stored), notes=_notes(stored), exercises=exercises)


def as_origin(stored: Json) -> Origin:
    return replace(Origin(**stored), system=System(stored["system"]))


def _folder(root: Path, history: History) -> Path:
    return root / FOLDER / history.student / (history.lab or NO_LAB)


def _write(path: Path, fact: Attempt | Result | Decisions) -> None:
    content = {"format": FORMAT, **_plain(fact)}
    content.pop("verdicts", None)  # they have a file of their own
    write_atomically(path, json.dumps(content, indent=1, default=_plain))


def _plain(value: Any) -> Any:
    if isinstance(value, Note):
        return {"kind": value.kind.name, **value.fields}
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return value.total_seconds() if isinstance(value, timedelta) else value.isoformat()


def _read(
    path: Path, parse: Callable[[Json], Fact], remedy: str = "Restore it from a backup."
) -> Fact:
    try:
        stored = json.loads(path.read_bytes())
        if stored.pop("format") != FORMAT:
            raise CourseError(f"{path} was written by a newer grader.")
        return parse(stored)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CourseError(f"{path} is damaged ({error!r}). {remedy}") from None


def _attempt(stored: Json) -> Attempt:
    files = [
        KeptFile(file["name"], file["digest"], file["origin"] and as_origin(file["origin"]))
        for file in stored["files"]
    ]
    seen = datetime.fromisoformat(stored["seen"])
    return replace(Attempt(**stored), seen=seen, files=files, notes=_notes(stored))


def _decisions(stored: Json) -> Decisions:
    due, extension, handed_in = (
        stored["dates"][name] for name in ("due", "extension", "handed_in")
    )
    dates = Dates(
        due and datetime.fromisoformat(due),
        None if extension is None else timedelta(seconds=extension),
        handed_in and datetime.fromisoformat(handed_in),
        stored["dates"].get("lms_zone"),
    )
    by_hand = {name: ByHand(**given) for name, given in stored["by_hand"].items()}
    return replace(Decisions(**stored), by_hand=by_hand, dates=dates)


def _exercise(stored: Json) -> ExerciseResult:
    failures = [
        FailedCase(**failure | {"fault": Fault(failure.get("fault", Fault.CONTRACT))})
        for failure in stored["failures"]
    ]
    return replace(ExerciseResult(**stored), status=Status(stored["status"]), failures=failures)


def _notes(stored: Json) -> list[Note]:
    return [Note(NoteKind[note.pop("kind")], **note) for note in stored["notes"]]
