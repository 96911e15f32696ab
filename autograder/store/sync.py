"""Keep nbgrader's side of a course in step with the store.

What people have entered in the gradebook is copied into each history. Then the attempt that counts
goes out: its automatic marks to the gradebook, and its notebook to formgrader. So a gradebook that
is lost can be made again, as it was at the last copy.
"""

import contextlib
import hashlib
from dataclasses import replace
from typing import Any

from nbgrader.api import Gradebook

from autograder.intake.downloads import SECRET, TIMESTAMP
from autograder.intake.submissions import digest_of
from autograder.results import Result, System
from autograder.store.course import Course
from autograder.store.credits import Credit, counting_instead, credits_of
from autograder.store.deadlines import write_dates
from autograder.store.format_1 import KEPT_IN
from autograder.store.gradebook import (
    Submitted,
    read_submitted,
    restore_decisions,
    write_by_hand,
    write_marks,
)
from autograder.store.history import ByHand, Dates, History
from autograder.store.history_files import all_histories, graded_copy, save_decisions
from autograder.store.marked_notebook import marked_notebook, marking_guide
from autograder.store.marks import Marks, answer_digest, with_all_notes
from autograder.store.students import course_roster
from course_utils.errors import CourseError
from course_utils.files import write_atomically, write_if_changed
from course_utils.harness.catalogue import all_labs
from course_utils.notes import Note, NoteKind

_GIVEN_BY_HAND = {
    "score": "the manual mark of {:g}",
    "extra_credit": "the extra credit of {:g}",
    "comment": "the comment {!r}",
}


def synchronise(course: Course, student: str | None = None) -> list[History]:
    """Return the histories, of one student or of all, with today's decisions."""
    with course.writing, course.open_gradebook() as gradebook:
        course.follow_points(gradebook)
        histories, roster = all_histories(course.root, student), course_roster(course.root)
        _expect_their_labs(histories)
        rows = _rows_for(course, gradebook, histories, student)
        if write_dates(course, gradebook, credits_of(histories, roster, course.settings), rows):
            rows = read_submitted(gradebook, student)
        own_rows = [rows.get((history.student, history.lab or "")) for history in histories]
        decided = [
            _with_decisions(course, gradebook, history, submitted) if submitted else history
            for history, submitted in zip(histories, own_rows, strict=True)
        ]
        credits = credits_of(decided, roster, course.settings)
        if shared := _with_teammates_marks(gradebook, credits, rows):
            decided = [shared.get((h.student, h.lab), h) for h in decided]
            credits = credits_of(decided, roster, course.settings)
        marks, instead = _marks_by_work(course, decided, credits), counting_instead(credits)
        updated = []
        for old, history, submitted in zip(histories, decided, own_rows, strict=True):
            if submitted:
                place = history.student, history.lab
                _warn_of_new_penalty(course, old, submitted, marks[place])
                write_marks(gradebook, submitted, history, marks[place])
                history = _written_out(course, history, marks[place], instead.get(place))
            updated.append(history)
        gradebook.db.commit()
        # Only now is it true that the gradebook and formgrader have what these say.
        return [
            save_decisions(course.root, old, **vars(new.decisions))
            for old, new in zip(histories, updated, strict=True)
        ]


def write_receipts(course: Course, credit: Credit, step: str) -> None:
    """By these nbgrader returns feedback, for the last hand-in that the grader has dealt with."""
    history, origin = credit.own_history or credit.history, None
    if credit.own_history:
        dealt_with = [attempt for attempt in history.attempts if not attempt.awaits_grading]
        origin = replace(history, received=dealt_with).latest_origin(System.NBGRADER)
    folder = course.notebook(step, history.lab or "", credit.student).parent
    if origin is not None and origin.time:
        write_if_changed(folder / TIMESTAMP, f"{origin.time.replace('T', ' ')} UTC")
        write_if_changed(folder / SECRET, origin.receipt)
    elif step == "feedback" and course.collected_folders:
        # Without them `release_feedback` would stop at this student. Nobody has this secret.
        write_if_changed(folder / TIMESTAMP, "")
        write_if_changed(folder / SECRET, _digest((course.trial.seed, history.received[0].seen)))


def _rows_for(
    course: Course, gradebook: Gradebook, histories: list[History], student: str | None
) -> dict[tuple[str, str], Submitted]:
    """The gradebook's rows, with new ones for any graded work that has none."""
    rows = read_submitted(gradebook, student)
    graded = {(h.student, h.lab): h for h in histories if h.lab and h.result.graded}
    if lost := [place for place, history in graded.items() if _is_lost(history, rows.get(place))]:
        if all(graded[place].decisions.row for place in lost):
            rest = (
                "So are manual marks, comments and dates, but only as they were at the last export."
            )
        else:
            rest = f"Manual marks and dates are lost. {KEPT_IN}/grades.csv has the last exported."
        some = f"{len(lost)} submission(s), such as {lost[0][0]}'s"
        course.warn(
            f"{course.gradebook_name} has lost {some}. Automatic marks are restored. {rest}"
        )
    if not (missing := [place for place in graded if place not in rows]):
        return rows
    course.register_labs(gradebook, {lab for _, lab in missing})
    for who, lab in missing:
        gradebook.update_or_create_student(who)
        gradebook.update_or_create_submission(lab, who)
    return read_submitted(gradebook, student)


def _is_lost(history: History, submitted: Submitted | None) -> bool:
    if submitted is None:
        return history.decisions.shown is not None
    return history.decisions.row not in ("", submitted.id)


def _expect_their_labs(histories: list[History]) -> None:
    if gone := {history.lab for history in histories if history.lab} - set(all_labs()):
        raise CourseError(
            f"The course has work on {min(gone)}. Put that lab's files back in labs/."
        )


def _with_decisions(
    course: Course, gradebook: Gradebook, history: History, submitted: Submitted
) -> History:
    """With what people have entered in the gradebook. A new row gets the stored copy of that."""
    is_new_row = history.decisions.row != submitted.id
    by_hand = _by_hand(history, submitted, is_new_row)
    _warn_of_removals(course, history, by_hand)
    dates = _dates(history, submitted, is_new_row, course.settings.lms_time_zone)
    history = _with(history, by_hand=by_hand, dates=dates, row=submitted.id)
    if is_new_row:
        restore_decisions(gradebook, submitted, history)
    return history


def _with_teammates_marks(
    gradebook: Gradebook, credits: list[Credit], rows: dict[tuple[str, str], Submitted]
) -> dict[tuple[str, str | None], History]:
    """A person's mark follows its answer into a teammate's work. Return the work that got one."""
    changed: dict[tuple[str, str | None], History] = {}
    for work, others in ((c.history, c.passed_over) for c in credits if c.passed_over):
        submitted, own = rows.get((work.student, work.lab or "")), work.decisions.by_hand
        taken = {
            name: given
            for other in others
            for name, given in other.decisions.by_hand.items()
            if name not in own and given.answer == answer_digest(work.result, name)
        }
        if submitted and taken:
            for name, given in taken.items():
                write_by_hand(gradebook, submitted, name, given, submitted.grades[name].max_score)
            changed[work.student, work.lab] = _with(work, by_hand=own | taken)
    return changed


def _marks_by_work(
    course: Course, histories: list[History], credits: list[Credit]
) -> dict[tuple[str, str | None], Marks]:
    """The gradebook has one row for a team's work. It gets the marks of whoever handed that in."""
    found = {}
    for credit, marks in zip(credits, course.marks_for(credits), strict=True):
        place = credit.history.student, credit.history.lab
        if place not in found or credit.student == credit.history.student:
            found[place] = marks
    others = [Credit(h.student, h) for h in histories if (h.student, h.lab) not in found]
    for credit in others:
        (found[credit.student, credit.history.lab],) = course.marks_for([credit])
    return found


def _warn_of_new_penalty(course: Course, old: History, submitted: Submitted, marks: Marks) -> None:
    is_migrated = not old.decisions.row and old.decisions.shown is not None
    penalty = submitted.row.late_submission_penalty or 0
    if is_migrated and penalty != marks.late_penalty:
        change = f"was {penalty:g}, and is {marks.late_penalty:g} by today's marks and dates"
        course.warn(f"{old.student}: the late penalty for {old.lab} {change}.")


def _written_out(
    course: Course, history: History, marks: Marks, counts_instead: History | None
) -> History:
    if not history.attempts:
        _take_out_of_submitted(course, history)
    if not marks.exercises:
        return history
    result = with_all_notes(history, marks)
    if counts_instead:
        note = Note(NoteKind.PASSED_OVER, counted=counts_instead.student)
        result = replace(result, notes=[note, *result.notes])
    return _shown(course, history, marks, result)


def _by_hand(history: History, submitted: Submitted, is_new_row: bool) -> dict[str, ByHand]:
    """Each with the answer that the person saw. From a new row, a missing mark is not a removal."""
    stored = history.decisions.by_hand
    shown = (a.verdicts for a in history.received if a.number == history.decisions.shown)
    seen = next(shown, None) or history.result
    found = dict(stored) if is_new_row else {}
    for name, given in submitted.by_hand.items():
        old = stored.get(name, ByHand())
        given = given.or_as_first_given(old)
        is_as_before = given.score == old.score and submitted.awaits_a_look(name)
        keeps_answer = old.answer and (is_new_row or is_as_before)
        found[name] = replace(
            given, answer=old.answer if keeps_answer else answer_digest(seen, name)
        )
    return found


def _warn_of_removals(course: Course, history: History, by_hand: dict[str, ByHand]) -> None:
    """A person may have meant it, or an older gradebook may have been put back."""
    for name, old in history.decisions.by_hand.items():
        for field, what in _GIVEN_BY_HAND.items():
            if getattr(old, field) is not None and getattr(by_hand.get(name), field, None) is None:
                gone = f"{what.format(getattr(old, field))} for {name}"
                course.warn(f"{history.student}: {gone} is no longer in {course.gradebook_name}.")


def _dates(history: History, submitted: Submitted, is_new_row: bool, zone: str | None) -> Dates:
    dates, stored = replace(submitted.dates, lms_zone=zone), history.decisions.dates
    origins = [attempt.origin for attempt in history.received if attempt.origin]
    if dates.handed_in in [o.in_utc(each) for o in origins for each in (stored.lms_zone, zone)]:
        dates = replace(dates, handed_in=None)  # an attempt's own time, and no person's
    if not is_new_row:
        return dates
    return Dates(**{name: value or getattr(stored, name) for name, value in vars(dates).items()})


def _shown(course: Course, history: History, marks: Marks, result: Result) -> History:
    """Put the attempt that counts before formgrader, unless it is there already."""
    assert history.counted and history.lab
    write_receipts(course, Credit(history.student, history), "autograded")
    lab = all_labs()[history.lab]
    tallies = [exercise.tally for exercise in result.exercises.values()]
    guides = [marking_guide(lab.module, n, mark.max_score) for n, mark in marks.questions.items()]
    shown = history.counted.number, result.fingerprint, tallies, result.notes, marks.points, guides
    digest = _digest(shown)
    path = course.notebook("autograded", history.lab, history.student)
    if digest == history.decisions.shown_digest and path.exists():
        return history
    copy = graded_copy(course.root, history, history.counted)
    try:
        write_atomically(path, marked_notebook(course, lab, copy, result))
    except CourseError as error:
        course.warn(f"Formgrader cannot show {history.student}'s work. {error}")
        return history
    if copy and _may_fill_submitted(course, history):
        write_atomically(course.notebook("submitted", history.lab, history.student), copy.path)
    return _with(history, shown=history.counted.number, shown_digest=digest)


def _may_fill_submitted(course: Course, history: History) -> bool:
    """Formgrader lists submissions by that folder. What others have put there is left alone."""
    path = course.notebook("submitted", history.lab or "", history.student)
    if path.with_name(TIMESTAMP).exists() or any(a.in_submitted for a in history.received):
        return False
    kept = {file.digest for attempt in history.received for file in attempt.files}
    return not path.exists() or digest_of(path) in kept - {""}


def _take_out_of_submitted(course: Course, history: History) -> None:
    """Our copy of withdrawn work would be graded again from there."""
    path = course.notebook("submitted", history.lab or "", history.student)
    if path.exists() and _may_fill_submitted(course, history):
        path.unlink()
        with contextlib.suppress(OSError):  # unless others have put files there
            path.parent.rmdir()
            path.parent.parent.rmdir()


def _with(history: History, **changes: Any) -> History:
    return replace(history, decisions=replace(history.decisions, **changes))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]
