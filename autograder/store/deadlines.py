"""Put the dates of course.json into the gradebook, from where all marks take them.

A date that course.json does not give is formgrader's to set. So the course notes which dates it has
put there, and takes one out again when it is taken out of course.json. It also notes which attempt
counted when each `handed_in` was entered, since that time is no other attempt's.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import TypeVar

from nbgrader.api import Gradebook

from autograder.store.course import Course
from autograder.store.credits import Credit
from autograder.store.gradebook import Submitted, read_due_dates, write_date
from autograder.store.settings import SETTINGS, LabSettings, in_utc
from course_utils.files import write_atomically

NOTED_IN = ".dates.json"

When = TypeVar("When", datetime | None, timedelta | None)


def write_dates(
    course: Course,
    gradebook: Gradebook,
    credits: Sequence[Credit],
    rows: dict[tuple[str, str], Submitted],
) -> bool:
    """Return whether the gradebook has changed."""
    path = course.root / NOTED_IN
    before = json.loads(path.read_bytes()) if path.exists() else {}
    noted = dict(before)
    changes: list[tuple[str, str, object]] = []

    def settle(place: str, column: str, row: str, held: When, wanted: When) -> When:
        is_ours = noted.pop(key := f"{place} {column}", None) == str(held)
        if wanted is not None:
            noted[key] = str(wanted)
        if wanted != held and (wanted is not None or is_ours):
            changes.append((column, row, wanted))
            if held is not None and not is_ours and column != "timestamp":
                course.warn(
                    f"{place}: the {column} in {SETTINGS} replaces the gradebook's, {held}."
                )
            return wanted
        return held

    def handed_in(members: list[Credit], chosen: LabSettings) -> datetime | None:
        whose, history = members[0].team or members[0].student, members[0].history
        was = noted.pop(key := f"{whose}, {history.lab} handed_in", None)
        if (time := _handed_in(members, chosen)) is None or history.counted is None:
            return None
        now = [str(time), history.student, history.counted.number]
        noted[key] = was if was and was[0] == now[0] else now
        if noted[key] != now:
            course.warn(
                f"{whose}, {history.lab}: handed_in was entered for an attempt that does not count "
                f"now, so it is not used. Change it in {SETTINGS}, or take it out."
            )
        return time if noted[key] == now else None

    due = {}
    for lab, (row, held) in read_due_dates(gradebook).items():
        wanted = course.settings.of(lab).due
        due[lab] = settle(lab, "duedate", row, held, wanted and in_utc(wanted))
    for (student, lab), members in _by_work(credits).items():
        if submitted := rows.get((student, lab)):
            chosen, row = course.settings.of(lab), submitted.row.assignment_id
            extension = _extension(members, chosen, due[lab])
            time = handed_in(members, chosen) if members[0].history.student == student else None
            settle(f"{student}, {lab}", "extension", row, submitted.row.extension, extension)
            settle(f"{student}, {lab}", "timestamp", row, submitted.row.timestamp, time)
    for change in changes:
        write_date(gradebook, *change)
    if changes:
        gradebook.db.commit()
    if noted != before:
        write_atomically(path, json.dumps(noted, indent=1))
    return bool(changes)


def _by_work(credits: Sequence[Credit]) -> dict[tuple[str, str], list[Credit]]:
    members = defaultdict(list)
    for credit in credits:
        for history in (credit.history, *credit.passed_over):
            members[history.student, history.lab or ""].append(credit)
    return members


def _extension(members: list[Credit], lab: LabSettings, due: datetime | None) -> timedelta | None:
    """A team has the longest of its members'."""
    lengths = []
    for given in (member.setting(lab.extensions) for member in members):
        if isinstance(given, timedelta) and lab.due:
            given = lab.due + given  # the same time of day, even if the clocks change meanwhile
        if isinstance(given, timedelta):
            lengths.append(given)
        elif given and due:
            lengths.append(max(in_utc(given) - due, timedelta()))
    return max(lengths, default=None)


def _handed_in(members: list[Credit], lab: LabSettings) -> datetime | None:
    times = filter(None, (member.setting(lab.handed_in) for member in members))
    return max(map(in_utc, times), default=None)
