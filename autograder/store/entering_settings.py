"""Record as decisions whatever has changed in the dates, overrides and excuses of course.json."""

from collections.abc import Iterator, Mapping
from typing import Any

from autograder.store.decisions import (
    Due,
    Excused,
    Extended,
    HandedIn,
    Overridden,
    Setting,
    Way,
    about,
)
from autograder.store.journal import Journal
from autograder.store.marks import Mark
from autograder.store.record import Record
from autograder.store.settings import SETTINGS, Settings
from course_utils.errors import CourseError
from course_utils.harness.catalogue import all_labs


def changed_settings(settings: Settings, journal: Journal) -> Iterator[Setting]:
    for lab in all_labs():
        own = settings.of(lab)
        wanted: dict[type[Due | Extended | Overridden | Excused], Mapping[str, Any]] = {
            Due: {"": own.due},
            Extended: own.extensions,
            Overridden: own.overrides,
            Excused: dict.fromkeys(own.excused, True),
        }
        for kind, values in wanted.items():
            entered = {d.student: d.value for d in journal.of(kind, lab) if d.way is Way.SETTINGS}
            for name in entered | dict(values):
                if entered.get(name) != values.get(name):
                    yield kind(way=Way.SETTINGS, lab=lab, student=name, value=values.get(name))


def changed_times(record: Record, marks: list[Mark]) -> Iterator[HandedIn]:
    """A `handed_in` is of the attempt that counts when it is entered, and of no other."""
    for lab in all_labs():
        times = record.settings.of(lab).handed_in
        entered = {d.name: d for d in record.journal.of(HandedIn, lab) if d.way is Way.SETTINGS}
        for name, old in entered.items():
            if old.value and name not in times:
                yield HandedIn(
                    way=Way.SETTINGS,
                    lab=lab,
                    student=old.student,
                    attempt=old.attempt,
                    value=None,
                    name=name,
                )
        for name, time in times.items():
            if name in entered and entered[name].value == time:
                continue
            if (mark := mark_named(name, lab, marks)) and mark.counted:
                counted = mark.work.first_untimed(mark.counted)
                yield HandedIn(
                    way=Way.SETTINGS, attempt=counted.key, value=time, name=name, **about(counted)
                )


def mark_named(name: str, lab: str, marks: list[Mark]) -> Mark | None:
    """A student's, or that of one member of a team."""
    of_lab = [mark for mark in marks if mark.lab == lab]
    meant = of_lab[0].work.parties.meant_by(name) if of_lab else None
    return next((mark for mark in of_lab if meant in (mark.person, mark.team)), None)


def expect_due_dates(record: Record) -> None:
    for lab, own in record.settings.labs.items():
        if own.extensions and record.due(lab) is None:
            raise CourseError(f'{SETTINGS} gives extensions for {lab}, which has no "due" date.')
