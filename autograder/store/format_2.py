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
from autograder.store.decisions import (
    NO_MARK,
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
    Rows,
    Submitted,
    WrittenForAll,
    WrittenForOne,
    note_as_written,
    read_due_dates,
    read_submitted,
    read_written_for_all,
)
from autograder.store.history import Attempt, History
from autograder.store.history_files import FOLDER, Json, read_stored
from autograder.store.record import Record
from autograder.store.work import answer_digest
from course_utils.errors import CourseError
from course_utils.files import write_atomically
from course_utils.harness.catalogue import all_labs

DECISIONS, DATES, KEPT_IN = "decisions.json", ".dates.json", "format-2"
_BY = "the upgrade"  # format 2 did not keep who had decided, or when


def migrate(
    root: Path,
    record: Record,
    open_gradebook: Callable[[], AbstractContextManager[Gradebook]],
    warn: Callable[[str], object],
) -> None:
    """It is done once the journal is written. A new course gets an empty one."""
    if not record.histories:
        return record.journal.save()
    with open_gradebook() as gradebook:
        rows, due = read_submitted(gradebook), read_due_dates(gradebook)
        if read_written_for_all(gradebook).decisions or (root / KEPT_IN).exists():
            raise CourseError(f"{record.journal.path} is missing. Restore it from a backup.")
        record.journal.add(_decisions(root, record, rows, dict(due), warn))
        # Whatever a person changes in the gradebook from now on is a new decision.
        for history in record.histories:
            if own := rows.get((history.student, history.lab or "")):
                note_as_written(gradebook, own.row.id, _as_it_is(root, record, history, own), None)
        written = WrittenForAll(decisions=len(record.journal.decisions), due=due)
        note_as_written(gradebook, "", written, None)
        gradebook.db.commit()


def _decisions(
    root: Path,
    record: Record,
    rows: Rows,
    due: dict[str, datetime | None],
    warn: Callable[[str], object],
) -> list[Decision]:
    noted = json.loads((root / DATES).read_bytes()) if (root / DATES).exists() else {}
    decisions, lost = list[Decision](), []
    for history in record.histories:
        _keep_the_stamp(root, record, history)
        stored = _stored(root, history)
        own = rows.get((history.student, lab := history.lab or ""))
        if stored and "row" not in stored and own is None:  # of format 1, which kept no copy
            lost.append(history.student)
        decisions += _choices(history, stored)
        decisions += _marks(record, history, stored, own)
        decisions += _dates(history, stored, own, noted)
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
    return [*decisions, *_last_export(root / "grades.csv")]


def move_old_files_aside(root: Path) -> None:
    for path in [*root.glob(f"{FOLDER}/*/*/{DECISIONS}"), *root.glob(DATES)]:
        (aside := root / KEPT_IN / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        path.rename(unused(aside))


def _stored(root: Path, history: History) -> Json:
    path = (root / FOLDER / history.received[0].key).with_name(DECISIONS)
    return read_stored(path, dict) if path.exists() else {}


def _keep_the_stamp(root: Path, record: Record, history: History) -> None:
    """Format 2 took the exchange's stamp for UTC, whatever its zone. submitted/ has the last."""
    if (origin := record.collected.get((history.student, history.lab or ""))) is None:
        return
    for attempt in (each for each in history.received if each.origin == origin):
        stored = json.loads((path := root / FOLDER / attempt.key / "attempt.json").read_bytes())
        for file in (file for file in stored["files"] if file["origin"]):
            file["origin"]["stamp"] = origin.stamp
        write_atomically(path, json.dumps(stored, indent=1))


def _as_it_is(root: Path, record: Record, history: History, rows: Submitted) -> WrittenForOne:
    shown = _in_formgrader(history, _stored(root, history)).result
    place, tasks = (history.lab or "", [history.student]), {}
    for task in rows.grades:
        tasks[task] = fields = rows.fields(task)
        fields.answer = answer_digest(shown, task)
        fields.mark_ids = [d.id for d in record.journal.about(Marked, *place) if d.task == task]
        fields.comment_ids = [
            d.id for d in record.journal.about(Commented, *place) if d.task == task
        ]
    return WrittenForOne(tasks=tasks, extension=rows.row.extension)


def _about(history: History, way: Way) -> dict[str, Any]:
    return {"way": way, "by": _BY, "lab": history.lab or "", "student": history.student}


def _choices(history: History, stored: Json) -> Iterator[Decision]:
    keys, about = [attempt.key for attempt in history.received], _about(history, Way.COMMAND)
    if withdrawn := stored.get("withdrawn"):
        yield Withdrawn(attempts=[keys[number - 1] for number in withdrawn], **about)
    if picked := stored.get("picked"):
        yield Picked(attempt=keys[picked - 1], among=keys[: stored["picked_among"]], **about)


def _in_formgrader(history: History, stored: Json) -> Attempt:
    return history.received[(stored.get("shown") or 0) - 1]


def _marks(
    record: Record, history: History, stored: Json, rows: Submitted | None
) -> Iterator[Decision]:
    """The stored copy of each, and then the gradebook's own if a person has changed it since."""
    lab = all_labs().get(history.lab or "")
    is_same_row = rows is not None and stored.get("row") == rows.row.id
    for task, worth in record.settings.points(lab).all.items() if lab else ():
        old = stored.get("by_hand", {}).get(task, {})
        now = rows.fields(task) if rows and task in rows.grades else Fields(points=worth.points)
        shown = answer_digest(_in_formgrader(history, stored).result, task)
        about: Json = _about(history, Way.GRADEBOOK) | {"task": task}
        copy = Marked(
            answer=old.get("answer") or shown,
            score=old.get("score"),
            extra_credit=old.get("extra_credit"),
            out_of=old.get("out_of") or now.points,
            **about,
        )
        if (before := copy.given(now.points)) != NO_MARK:
            yield copy
        # Format 1 has no row, and noted only that an answer had changed.
        is_untouched = "row" not in stored or (now.given == before and now.needs_a_look)
        answer = copy.answer if is_untouched else shown
        # A person took the mark back, or this is an older gradebook. Both stand, as a dispute.
        is_gone = is_same_row and now.given == NO_MARK != before
        if is_gone:
            yield Marked(answer=copy.answer, score=None, out_of=now.points, **about)
        elif now.given != NO_MARK and now.points and (answer, now.given) != (copy.answer, before):
            about_it: Json = about | {"score": now.score, "extra_credit": now.extra_credit}
            yield Marked(answer=answer, replaces=[copy.id], out_of=now.points, **about_it)
        kept = Commented(answer=shown, text=old.get("comment") or "", **about)
        if kept.text:
            yield kept
        if now.comment != kept.text and (now.comment or (is_same_row and not is_gone)):
            yield Commented(answer=shown, replaces=[kept.id], text=now.comment, **about)


def _dates(
    history: History, stored: Json, rows: Submitted | None, noted: Json
) -> Iterator[Decision]:
    dates, place = stored.get("dates", {}), f"{history.student}, {history.lab}"
    is_same_row = rows is not None and stored.get("row", rows.row.id) == rows.row.id
    extension = rows.row.extension if rows else None
    if not (is_same_row or extension) and dates.get("extension"):
        extension = timedelta(seconds=dates["extension"])
    if extension:
        way = Way.SETTINGS if noted.get(f"{place} extension") == str(extension) else Way.GRADEBOOK
        yield Extended(value=extension, **_about(history, way))
    entered = [value for key, value in noted.items() if key.endswith(f", {history.lab} handed_in")]
    for text, student, number in (each for each in entered if each[1] == history.student):
        # If course.json has it under another of their names, it stays with this attempt.
        about = _about(history, Way.SETTINGS) | {"attempt": history.received[number - 1].key}
        yield HandedIn(value=_in_utc(text), name=student, **about)
    if dates.get("handed_in") and f"{place} timestamp" not in noted:
        about = _about(history, Way.GRADEBOOK) | {"attempt": _in_formgrader(history, stored).key}
        yield HandedIn(value=_in_utc(dates["handed_in"]), **about)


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
