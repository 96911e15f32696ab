"""Take in what people have entered, make the marks, and show them in formgrader."""

from nbgrader.api import Gradebook

from autograder.store.course import Course
from autograder.store.decisions import Extended, Way
from autograder.store.entering_gradebook import changed_due_dates, changed_entries
from autograder.store.entering_rosters import enter_roster, enter_worksheet
from autograder.store.entering_settings import (
    changed_settings,
    changed_times,
    expect_due_dates,
    new_times,
)
from autograder.store.formgrader import show_in_formgrader
from autograder.store.gate import marks_of
from autograder.store.gradebook import Rows, read_due_dates, read_submitted, read_written_for_all
from autograder.store.marks import HoldKind, Mark
from autograder.store.record import Record
from autograder.store.settings import SETTINGS
from course_utils.errors import CourseError
from course_utils.harness.catalogue import all_labs


def synchronise(course: Course) -> tuple[Record, list[Mark]]:
    """Bad input records nothing. The journal is written first, so a failed write loses nothing."""
    with course.writing, course.open_gradebook() as gradebook:
        record = course.record()
        _expect_their_labs(record)
        if roster := enter_roster(course, record):
            enter_worksheet(course, record.anew(), roster)
        record.journal.suppose(changed_settings(course.settings, record.journal))
        rows = read_submitted(gradebook)
        extensions = _enter_gradebook(course, record, gradebook, rows)
        expect_due_dates(record)
        marks = marks_of(record := record.anew())
        if times := list(changed_times(record, marks)):
            record.journal.suppose(times)
            marks = marks_of(record := record.anew())
        record.journal.save()
        _say_which_are_overruled(course, extensions, marks)
        show_in_formgrader(course, record, marks, gradebook, rows)
        gradebook.db.commit()
    return record, marks


def enter_awaited_times(course: Course) -> None:
    """Before new work comes. A time that a hold has asked for is not that of the new work."""
    if labs := [lab for lab, own in course.settings.labs.items() if own.handed_in]:
        record = course.record()
        held = [mark for mark in marks_of(record) if HoldKind.TIME_UNKNOWN in mark.held]
        record.journal.add(time for lab in labs for time in new_times(record, lab, held))


def _enter_gradebook(
    course: Course, record: Record, gradebook: Gradebook, rows: Rows
) -> list[Extended]:
    """Return the extensions that are new."""
    journal, written = record.journal, read_written_for_all(gradebook)
    if written.decisions > len(journal.decisions):
        raise CourseError(
            f"{journal.path} is older than {course.gradebook_name}. Put the latest journal back. "
            "Or move the gradebook away, and enter again what was decided since."
        )
    lacks_entries = any(
        each.way is Way.GRADEBOOK for each in journal.decisions[written.decisions :]
    )
    if lacks_entries and any(own.written for own in rows.values()):
        course.warn(f"{course.gradebook_name} is an older copy. Newer entries are put back in it.")
    due = {lab: date for lab, date in read_due_dates(gradebook).items() if lab in all_labs()}
    journal.suppose(changed_due_dates(record, due, written, course.warn))
    entries = [
        entry
        for (student, lab), own in rows.items()
        if lab in all_labs()
        for entry in changed_entries(record, student, lab, own, written.decisions, course.warn)
    ]
    extensions = [entry for entry in entries if isinstance(entry, Extended) and entry.value]
    if undated := [each for each in extensions if record.due(each.lab) is None]:
        whose = f"{undated[0].student} has an extension in {course.gradebook_name}"
        raise CourseError(f'{whose} for {undated[0].lab}, which has no "due" date.')
    journal.suppose(entries)
    return extensions


def _say_which_are_overruled(course: Course, new: list[Extended], marks: list[Mark]) -> None:
    for work in dict.fromkeys(mark.work for mark in marks if new and mark.work.extensions):
        for each in (each for each in work.decisions(Extended) if each in new):
            theirs = f"the gradebook's, {each.value}"
            course.warn(
                f"{each.student}, {each.lab}: the extension in {SETTINGS} replaces {theirs}."
            )


def _expect_their_labs(record: Record) -> None:
    if gone := {history.lab for history in record.histories if history.lab} - set(all_labs()):
        raise CourseError(
            f"The course has work on {min(gone)}. Put that lab's files back in labs/."
        )
