"""Begin the journal of a course of format 2.

Format 2 kept a decisions.json beside each student's attempts, with a copy of the gradebook's marks
and dates. `.dates.json` said which of the gradebook's dates came from course.json.
"""

import contextlib
import csv
import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from nbgrader.api import Gradebook

from autograder.intake.archives import unused
from autograder.intake.times import time_of
from autograder.store.decisions import (
    Commented,
    Decision,
    Due,
    Exported,
    Extended,
    HandedIn,
    Marked,
    Picked,
    Way,
    Withdrawn,
)
from autograder.store.gradebook import (
    Fields,
    Submitted,
    read_due_dates,
    read_submitted,
    read_written_for_all,
)
from autograder.store.history import Attempt, History
from autograder.store.history_files import FOLDER, Json, read_stored
from autograder.store.record import Record
from autograder.store.work import answer_digest
from course_utils.errors import CourseError
from course_utils.harness.catalogue import all_labs

DECISIONS, DATES, KEPT_IN = "decisions.json", ".dates.json", "format-2"
_NO_MARK = None, None
_BY = "the upgrade"  # format 2 did not keep who had decided, or when


def migrate(
    root: Path,
    record: Record,
    open_gradebook: Callable[[], AbstractContextManager[Gradebook]],
    warn: Callable[[str], object],
) -> None:
    """Its one write is the journal. A new course gets an empty one."""
    if not record.histories:
        return record.journal.add([])
    with open_gradebook() as gradebook:
        rows, due = read_submitted(gradebook), read_due_dates(gradebook)
        if read_written_for_all(gradebook).decisions or (root / KEPT_IN).exists():
            raise CourseError(f"{record.journal.path} is missing. Restore it from a backup.")
    noted = json.loads((root / DATES).read_bytes()) if (root / DATES).exists() else {}
    decisions, lost = list[Decision](), []
    for history in record.histories:
        path = (root / FOLDER / history.received[0].key).with_name(DECISIONS)
        stored = read_stored(path, dict) if path.exists() else {}
        own = rows.get((history.student, lab := history.lab or ""))
        if stored and "row" not in stored and own is None:  # of format 1, which kept no copy
            lost.append(history.student)
        decisions += _choices(history, stored)
        decisions += _marks(record, history, stored, own)
        decisions += _dates(record, history, stored, own, noted)
        if own is None and not due.get(lab):
            due[lab] = _in_utc(stored.get("dates", {}).get("due"))
    for lab, date in ((lab, date) for lab, date in due.items() if date and lab in all_labs()):
        is_ours = _in_utc(noted.get(f"{lab} duedate")) == date
        decisions.append(
            Due(by=_BY, way=Way.SETTINGS if is_ours else Way.GRADEBOOK, lab=lab, value=date)
        )
    if lost:
        whose = f"{len(lost)} submission(s), such as {lost[0]}'s"
        warn(f"Any manual marks and dates of {whose} are lost. See format-1/grades.csv.")
    record.journal.add([*decisions, *_last_export(root / "grades.csv")])


def move_old_files_aside(root: Path) -> None:
    for path in [*root.glob(f"{FOLDER}/*/*/{DECISIONS}"), *root.glob(DATES)]:
        (aside := root / KEPT_IN / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        path.rename(unused(aside))


def _about(history: History, way: Way) -> dict[str, Any]:
    return {"way": way, "by": _BY, "lab": history.lab or "", "student": history.student}


def _choices(history: History, stored: Json) -> Iterator[Decision]:
    keys, about = [attempt.key for attempt in history.received], _about(history, Way.COMMAND)
    if withdrawn := stored.get("withdrawn"):
        yield Withdrawn(attempts=[keys[number - 1] for number in withdrawn], **about)
    if picked := stored.get("picked"):
        yield Picked(attempt=keys[picked - 1], among=keys[: stored["picked_among"]], **about)


def _shown(history: History, stored: Json) -> Attempt:
    return history.received[(stored.get("shown") or 0) - 1]


def _marks(
    record: Record, history: History, stored: Json, rows: Submitted | None
) -> Iterator[Decision]:
    """The stored copy of each, and then the gradebook's own if a person has changed it since."""
    lab, about = all_labs().get(history.lab or ""), _about(history, Way.GRADEBOOK)
    for task, worth in record.settings.points(lab).all.items() if lab else ():
        old = stored.get("by_hand", {}).get(task, {})
        now = rows.fields(task) if rows and task in rows.grades else Fields(points=worth.points)
        shown = answer_digest(_shown(history, stored).result, task)
        copy = Marked(
            task=task,
            answer=old.get("answer") or shown,
            score=old.get("score"),
            extra_credit=old.get("extra_credit"),
            out_of=old.get("out_of") or now.points,
            **about,
        )
        before, given = copy.given(now.points), (now.score, now.extra_credit)
        if before != _NO_MARK:
            yield copy
        is_from_format_1 = "row" not in stored  # which noted only that an answer had changed
        answer = (
            copy.answer if is_from_format_1 or (given == before and now.needs_a_look) else shown
        )
        if given != _NO_MARK and now.points and (answer, given) != (copy.answer, before):
            change = {"score": now.score, "extra_credit": now.extra_credit, "out_of": now.points}
            yield copy.model_copy(update=change | {"answer": answer})
        elif given == _NO_MARK != before and rows and stored.get("row") == rows.row.id:
            # A person took it back, or this is an older gradebook. It waits for them to say which.
            yield copy.model_copy(update={"answer": ""})
        for text in dict.fromkeys(filter(None, [old.get("comment"), now.comment])):
            yield Commented(task=task, text=text, **about)


def _dates(
    record: Record, history: History, stored: Json, rows: Submitted | None, noted: Json
) -> Iterator[Decision]:
    dates, place = stored.get("dates", {}), f"{history.student}, {history.lab}"
    is_same_row = rows is not None and stored.get("row", rows.row.id) == rows.row.id
    extension = rows.row.extension if rows else None
    if not (is_same_row or extension) and dates.get("extension"):
        extension = timedelta(seconds=dates["extension"])
    if extension:
        way = Way.SETTINGS if noted.get(f"{place} extension") == str(extension) else Way.GRADEBOOK
        yield Extended(value=extension, **_about(history, way))
    settings = record.settings.of(history.lab)
    entered = [value for key, value in noted.items() if key.endswith(f", {history.lab} handed_in")]
    for text, _, number in (each for each in entered if each[1] == history.student):
        # The note does not say under which name course.json has it, so each with that time will do.
        for name in (name for name, time in settings.handed_in.items() if time == _in_utc(text)):
            about = _about(history, Way.SETTINGS) | {"attempt": history.received[number - 1].key}
            yield HandedIn(value=_in_utc(text), name=name, **about)
    about = _about(history, Way.GRADEBOOK)
    if dates.get("handed_in") and f"{place} timestamp" not in noted:
        yield HandedIn(
            attempt=_shown(history, stored).key, value=_in_utc(dates["handed_in"]), **about
        )
    elif stamp := record.collected.get((history.student, history.lab or "")):
        # Format 2 took a stamp in any zone for UTC.
        for attempt in (attempt for attempt in history.received if attempt.origin == stamp):
            if (time := time_of(stamp, record.zone, None)) and time != _in_utc(stamp.time):
                yield HandedIn(attempt=attempt.key, value=time, **about)


def _last_export(table: Path) -> list[Exported]:
    """So that the next export says whose mark has changed. Format 1 had no column for the total."""
    marks: dict[str, dict[str, Any]] = {}
    text = table.read_bytes().decode(errors="replace") if table.exists() else ""
    for row in csv.DictReader(text.splitlines(keepends=True)):
        with contextlib.suppress(KeyError, TypeError, ValueError):  # not graded, or edited by hand
            written, penalty = (float(row[c] or 0) for c in ("written_score", "late_penalty"))
            total = float(row.get("total") or round(float(row["score"]) + written - penalty, 2))
            marks.setdefault(row["lab"], {})[row["student"].removeprefix("'")] = total
    return [Exported(by=_BY, lab=lab, marks=own) for lab, own in marks.items()]


def _in_utc(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text).replace(tzinfo=UTC) if text else None
