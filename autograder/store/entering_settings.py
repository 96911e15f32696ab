"""Record as decisions whatever has changed in the dates, overrides and excuses of course.json."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from autograder.store.decisions import (
    About,
    Due,
    Excused,
    Extended,
    HandedIn,
    Overridden,
    Setting,
    Way,
    about,
)
from autograder.store.history import Attempt
from autograder.store.journal import Journal
from autograder.store.marks import HoldKind, Mark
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
    """A `handed_in` is of one attempt. It is taken back when its name leaves course.json."""
    for lab in all_labs():
        times = record.settings.of(lab).handed_in
        entered = [d for d in record.journal.of(HandedIn, lab) if d.way is Way.SETTINGS]
        for old in {d.attempt: d for d in entered}.values():
            if old.value and old.name not in times:
                whose = About(lab=lab, student=old.student)
                yield HandedIn(
                    way=Way.SETTINGS, attempt=old.attempt, value=None, name=old.name, **whose
                )
        yield from new_times(record, lab, marks)


def new_times(record: Record, lab: str, marks: list[Mark]) -> Iterator[HandedIn]:
    """Those that are new or changed, for any of these marks."""
    latest = {d.name: d for d in record.journal.of(HandedIn, lab) if d.way is Way.SETTINGS}
    for name, time in record.settings.of(lab).handed_in.items():
        if (old := latest.get(name)) and old.value == time:
            continue
        if (mark := mark_named(name, lab, marks)) and (attempt := _meant(mark, time, old)):
            yield HandedIn(
                way=Way.SETTINGS, attempt=attempt.key, value=time, name=name, **about(attempt)
            )


def _meant(mark: Mark, time: datetime, old: HandedIn | None) -> Attempt | None:
    """The attempt that a time is of. `old` is what stood under the same name before."""
    work = mark.work
    for attempt in work.attempts:
        if work.times_entered.get(attempt.key) == time:  # so only the name has changed
            return attempt
    if old and old.value and HoldKind.TIME_UNKNOWN not in mark.held:
        is_a_correction = all(attempt.seen < old.at for attempt in work.attempts)
        if is_a_correction and old.attempt in work.keys:
            return work.attempts[work.keys.index(old.attempt)]
    return mark.counted and work.first_untimed(mark.counted)


def mark_named(name: str, lab: str, marks: list[Mark]) -> Mark | None:
    """A student's, or that of one member of a team."""
    of_lab = [mark for mark in marks if mark.lab == lab]
    meant = of_lab[0].work.parties.meant_by(name) if of_lab else None
    return next((mark for mark in of_lab if meant in (mark.person, mark.team)), None)


def expect_due_dates(record: Record) -> None:
    for lab, own in record.settings.labs.items():
        if own.extensions and record.due(lab) is None:
            raise CourseError(f'{SETTINGS} gives extensions for {lab}, which has no "due" date.')
