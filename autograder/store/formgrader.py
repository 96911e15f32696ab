"""Show the marks on nbgrader's side of a course: in its gradebook, and in autograded/.

All of it is made from the record, so losing any of it costs nothing that was recorded.
"""

import contextlib
import hashlib
from dataclasses import replace
from datetime import datetime, timedelta

from nbgrader.api import Gradebook

from autograder.intake.downloads import SECRET, TIMESTAMP
from autograder.intake.submissions import digest_of, keep_helpers, student_id
from autograder.results import Result, System
from autograder.store.course import Course
from autograder.store.gradebook import (
    Fields,
    Rows,
    Submitted,
    WrittenForAll,
    WrittenForOne,
    read_due_dates,
    read_submitted,
    read_written_for_all,
    write_for_all,
    write_for_one,
    write_names,
    write_points,
)
from autograder.store.history import History
from autograder.store.history_files import graded_copy, kept_path
from autograder.store.marked_notebook import marked_notebook, marking_guide
from autograder.store.marks import Mark
from autograder.store.record import Record
from autograder.store.tallies import Tally
from course_utils.errors import CourseError
from course_utils.files import write_atomically, write_if_changed
from course_utils.harness.catalogue import all_labs
from course_utils.notebook.notes import Note, NoteKind
from course_utils.notebook.reading import read_notebook


def show_in_formgrader(
    course: Course, record: Record, marks: list[Mark], gradebook: Gradebook, rows: Rows
) -> None:
    """`rows` are as they were read when people's entries were taken in. The caller commits."""
    labs = all_labs()
    course.follow_points(labs.values())
    rows = _new_rows(course, record, gradebook, rows) | rows
    # There is one row for a team's work. It gets the mark of whoever handed that in.
    owners = {
        (history.student, history.lab): mark
        for is_own in (False, True)
        for mark in marks
        for history in mark.work.party.histories
        if not is_own or record.people.author_of(history) is mark.person
    }
    names = {}
    for history in record.histories:
        if submitted := rows.get((history.student, history.lab or "")):
            _show(
                course,
                record,
                gradebook,
                submitted,
                history,
                owners.get((history.student, history.lab)),
            )
            if name := record.people.author_of(history).name:
                names[history.student] = _first_and_last(student_id(name))
    write_names(gradebook, names)
    points = {name: course.settings.points(lab).all for name, lab in labs.items()}
    write_points(gradebook, {(lab, n): w.points for lab in labs for n, w in points[lab].items()})
    due = {lab: record.due(lab) for lab in read_due_dates(gradebook) if lab in labs}
    wanted = WrittenForAll(decisions=len(record.journal.decisions), due=due)
    write_for_all(gradebook, wanted, read_written_for_all(gradebook))


def write_receipts(course: Course, mark: Mark) -> None:
    """By these nbgrader returns feedback, for the last hand-in that the grader has dealt with."""
    own = (a for a in mark.work.attempts if a.student == mark.student and not a.awaits_grading)
    origins = [o for attempt in own for o in attempt.origins if o.system is System.NBGRADER]
    origin = max(origins, key=lambda origin: origin.position, default=None)
    folder = course.notebook("feedback", mark.lab or "", mark.student).parent
    if origin is not None and origin.time:
        write_if_changed(folder / TIMESTAMP, origin.stamp or f"{origin.time.replace('T', ' ')} UTC")
        write_if_changed(folder / SECRET, origin.receipt)
    elif mark.work.record.collected:
        # Without them `release_feedback` would stop at this student. Nobody has this secret.
        write_if_changed(folder / TIMESTAMP, "")
        write_if_changed(folder / SECRET, _digest((course.settings.seed, mark.student)))


def _new_rows(course: Course, record: Record, gradebook: Gradebook, rows: Rows) -> Rows:
    """For any graded work that has none."""
    graded = (h for h in record.histories if any(attempt.is_graded for attempt in h.attempts))
    if not (
        missing := [(h.student, h.lab) for h in graded if h.lab and (h.student, h.lab) not in rows]
    ):
        return {}
    if lost := [who for who, lab in missing if course.notebook("autograded", lab, who).exists()]:
        course.warn(
            f"{course.gradebook_name} has lost {len(lost)} submission(s), such as {lost[0]}'s. "
            "They are restored, with all that was entered up to the last export."
        )
    course.register_labs(gradebook, {lab for _, lab in missing})
    for who, lab in missing:
        gradebook.update_or_create_student(who)
        gradebook.update_or_create_submission(lab, who)
    return read_submitted(gradebook)


def _show(
    course: Course,
    record: Record,
    gradebook: Gradebook,
    submitted: Submitted,
    history: History,
    mark: Mark | None,
) -> None:
    """The attempt that counts. If that is filed elsewhere, this history's latest."""
    own = [mark.tallies[a] for a in history.attempts if a in mark.tallies] if mark else []
    counts = mark is not None and mark.tally in own
    tally = mark.tally if mark and counts else next(reversed(own), None)
    before = submitted.written or WrittenForOne()
    tasks = {name: submitted.fields(name) for name in submitted.grades}
    notebook, automatic, penalty, extension = before.notebook, {}, 0.0, submitted.row.extension
    if not history.attempts:
        _take_out_of_submitted(course, history)
    if mark and tally:
        result = mark.result if counts else _as_passed_over(tally, mark)
        if shown := _write_notebook(course, history, tally, result, before.notebook):
            notebook, tasks = shown, tasks | _fields(tally, counts, submitted)
        automatic = {name: each.automatic for name, each in tally.scores.items()}
        penalty = mark.penalty if counts else 0
    if mark:
        extension = _extension(mark, history)
    if record.due(history.lab) is None:  # nbgrader breaks on an extension of no date
        extension = None
    wanted = WrittenForOne(tasks=tasks, extension=extension, notebook=notebook)
    write_for_one(
        gradebook, submitted, wanted, automatic, penalty, _stamp(record, history, submitted)
    )


def _fields(tally: Tally, counts: bool, submitted: Submitted) -> dict[str, Fields]:
    return {
        name: Fields(
            answer=each.answer,
            points=each.max_score,
            score=each.given[0],
            extra_credit=each.given[1],
            comment=each.comment,
            needs_a_look=counts and each.awaits_a_person,
            mark_ids=[mark.id for mark in each.marks],
            comment_ids=[comment.id for comment in each.comments],
        )
        for name, each in tally.scores.items()
        if name in submitted.grades
    }


def _as_passed_over(tally: Tally, mark: Mark) -> Result:
    note = Note(NoteKind.PASSED_OVER, counted=mark.counted and mark.counted.student)
    return replace(tally.result, notes=[note, *tally.result.notes])


def _extension(mark: Mark, history: History) -> timedelta | None:
    """That of course.json, or else the one that was entered for this very row."""
    if (deadline := mark.work.deadline) is None:
        return None
    extension = deadline.extension
    if not mark.work.extensions:
        extension = mark.work.extensions_in_gradebook.get(history.student)
    return deadline.end - deadline.due if isinstance(extension, datetime) else extension


def _stamp(record: Record, history: History, submitted: Submitted) -> datetime | None:
    """Formgrader says "needs autograding" unless the gradebook has the time in submitted/."""
    place = history.student, history.lab or ""
    if place in record.not_yet_graded:
        return submitted.row.timestamp
    origin = record.collected.get(place)
    return datetime.fromisoformat(origin.time) if origin and origin.time else None


def _write_notebook(
    course: Course, history: History, tally: Tally, result: Result, before: str
) -> str | None:
    """Unless it is there already. Return a digest of what it shows, or None if that fails."""
    lab = all_labs()[history.lab or ""]
    tallies = [exercise.tally for exercise in result.exercises.values()]
    guides = [marking_guide(lab.module, n, each.max_score) for n, each in tally.questions.items()]
    digest = _digest(
        (tally.attempt.key, result.fingerprint, tallies, result.notes, tally.points, guides)
    )
    path = course.notebook("autograded", lab.name, history.student)
    if digest == before and path.exists():
        return digest
    copy = graded_copy(course.root, tally.attempt)
    try:
        write_atomically(path, marked_notebook(course, lab, copy, result), flush=False)
    except CourseError as error:
        course.warn(f"Formgrader cannot show {history.student}'s work. {error}")
        return None
    if copy and _may_fill_submitted(course, history):
        write_atomically(path := course.notebook("submitted", lab.name, history.student), copy.path)
        keep_helpers(copy, path.parent)
    return digest


def _may_fill_submitted(course: Course, history: History) -> bool:
    """Formgrader lists submissions by that folder. What others have put there is left alone."""
    path = course.notebook("submitted", history.lab or "", history.student)
    if path.with_name(TIMESTAMP).exists() or any(a.in_submitted for a in history.received):
        return False
    kept = (kept_path(course.root, a, name) for a in history.received for name in a.copies)
    return not path.exists() or digest_of(path) in map(digest_of, kept)


def _take_out_of_submitted(course: Course, history: History) -> None:
    """Our copy of withdrawn work would be graded again from there."""
    path = course.notebook("submitted", history.lab or "", history.student)
    if path.exists() and _may_fill_submitted(course, history):
        for name in (path.name, *read_notebook(path).helpers):
            (path.parent / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # unless others have put files there
            path.parent.rmdir()
            path.parent.parent.rmdir()


def _first_and_last(name: str) -> tuple[str, str]:
    """Formgrader writes them as "last, first"."""
    last, comma, first = name.partition(",")
    if not comma:
        first, _, last = name.rpartition(" ")
    return first.strip(), last.strip()


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]
