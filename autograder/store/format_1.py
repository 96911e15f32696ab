"""Bring a course of format 1 up to format 2.

Format 1 kept each student's latest result in results/, its file in submitted/, the files that it
replaced in superseded/, and the latest name from an LMS in origins.json.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from autograder.intake.archives import unused
from autograder.intake.downloads import collected
from autograder.intake.submissions import HandIn, submission_for, submissions_in
from autograder.results import File, Origin, Result, Submission
from autograder.store.format_2 import DECISIONS
from autograder.store.history import History
from autograder.store.history_files import (
    FOLDER,
    add_attempt,
    as_origin,
    as_result,
    load_history,
    save_verdicts,
)
from course_utils.errors import CourseError
from course_utils.files import write_atomically
from course_utils.notebook.notes import Note, NoteKind

KEPT_IN = "format-1"

Places = Callable[[str, str, str], Path]  # nbgrader's notebook of a step, a lab and a student

# Only a note's text was kept. These are the kinds that code tells apart, as they were worded.
_NOTES = {
    NoteKind.CELL_ERROR: r"Cell (?P<cell>\d+) raised (?P<error>.*)",
    NoteKind.CELL_CUT_DOWN: r"Cell (?P<cell>\d+) (?P<ending>.*), so only its definitions .*",
    NoteKind.CELL_LEFT_OUT: r"Cell (?P<cell>\d+) (?P<ending>.*), so it was left out\.",
}
_CHANGED = re.compile(r"(\w+) was changed after a person had marked it\.")


def migrate(root: Path, places: Places) -> None:
    """It can be run again after a failure at any point. The old files are moved aside last."""
    origins = _read(root / "origins.json", _origins) if (root / "origins.json").exists() else {}
    for path in sorted(root.glob("results/*/*.json")):
        result = _read(path, _result)
        _take_in(root, places, result, origins.get((result.student, result.lab)))
    (aside := root / KEPT_IN).mkdir(exist_ok=True)
    if (
        grades := root / "grades.csv"
    ).exists():  # with the manual marks, should the gradebook be lost
        write_atomically(aside / grades.name, grades)
    for name in ("results", "origins.json", "superseded"):
        if (root / name).exists():
            (root / name).rename(unused(aside / name))


def _take_in(root: Path, places: Places, result: Result, origin: Origin | None) -> None:
    """Which file the origin is of was not kept. All get it, so none is taken for a newer one."""
    student, lab = result.student, result.lab
    submissions = [_not_kept(result, origin)]
    if lab is not None:
        submitted, graded = (
            places(step, lab, student).parent for step in ("submitted", "autograded")
        )
        now, then = (collected(student, folder).get(folder) for folder in (submitted, graded))
        current = _in_folder(submitted, student, lab, now or origin)
        if not result.graded:
            submissions = current + submissions
        elif current and then in (None, now):
            submissions = current
        else:  # the file is gone, or nbgrader has collected a later one over it
            submissions = [_not_kept(result, then or origin)]
        if origin and (now or then):  # the student has an id in an LMS as well
            submissions[-1].files.extend(_not_kept(result, origin).files)
        replaced = (root / "superseded" / student).glob(f"{lab}-*.ipynb")
        for path in sorted(replaced, key=lambda path: (path.stat().st_mtime, path), reverse=True):
            submissions.insert(0, submission_for(HandIn(student, [path], _at(path, origin)), lab))
    history = load_history(root, student, lab)
    for submission in submissions[len(history.received) :]:
        known = {"from_format_1": True}
        if result.graded and submission is submissions[-1]:
            known["tries_exercises"] = not all(map(result.is_untouched, result.exercises))
        history = add_attempt(root, history, submission, **known)
    if result.graded and not history.received[-1].is_graded:
        _keep_verdicts(root, history, result)


def _in_folder(folder: Path, student: str, lab: str, origin: Origin | None) -> list[Submission]:
    """If submitted/ was graded where it lay, the file may be anywhere in the student's folder."""
    top = folder if folder.exists() else folder.parent
    found = submissions_in(HandIn(student, [top], _at(top, origin)))
    return [each for each in found if each.lab == lab and each.copies]


def _not_kept(result: Result, origin: Origin | None) -> Submission:
    causes = [] if result.graded else result.notes
    return Submission(result.student, result.lab, [], causes, [File(Path("not kept"), "", origin)])


def _keep_verdicts(root: Path, history: History, result: Result) -> None:
    changed = {str(note): m[1] for note in result.notes if (m := _CHANGED.fullmatch(str(note)))}
    by_hand = {name: {"answer": "an earlier one"} for name in changed.values()}
    decisions = {"format": 2, "by_hand": by_hand, "shown": len(history.received)}
    folder = (root / FOLDER / history.received[0].key).parent
    write_atomically(folder / DECISIONS, json.dumps(decisions))
    notes = [note for note in result.notes if str(note) not in changed]
    save_verdicts(root, history, len(history.received), replace(result, notes=notes))


def _at(path: Path, origin: Origin | None) -> dict[Path, Origin]:
    return {path: origin} if origin else {}


def _read(path: Path, parse: Any) -> Any:
    try:
        stored = json.loads(path.read_bytes())
        if stored.pop("format") != 1:
            raise CourseError(f"{path} was written by another grader.")
        return parse(stored)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        remedy = "Move it out of the course, and grade those submissions again."
        raise CourseError(f"{path} is damaged ({error!r}). {remedy}") from None


def _origins(stored: dict[str, Any]) -> dict[tuple[str, str | None], Origin]:
    return {(each.pop("student"), each.pop("lab")): as_origin(each) for each in stored["origins"]}


def _result(stored: dict[str, Any]) -> Result:
    return replace(as_result(stored | {"notes": []}), notes=list(map(_note, stored["notes"])))


def _note(text: str) -> Note:
    for kind, pattern in _NOTES.items():
        if match := re.fullmatch(pattern, text):
            return Note(kind, **match.groupdict())
    return Note(NoteKind.STORED_AS_TEXT, text=text)
