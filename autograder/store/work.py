"""One party's attempts at one lab: their order, their times, and what people have said of them."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import TypeVar

from autograder.intake.times import in_zone, time_of
from autograder.results import Origin, Result, System
from autograder.store.deadlines import Deadline
from autograder.store.decisions import (
    Accepted,
    Dated,
    Decision,
    Extended,
    HandedIn,
    OnAnswer,
    Picked,
    Way,
)
from autograder.store.history import Attempt
from autograder.store.parties import Parties, Party
from autograder.store.record import Record

Kind = TypeVar("Kind", bound=Decision)
Said = TypeVar("Said", bound=OnAnswer)


@dataclass(frozen=True, eq=False)
class Work:
    party: Party
    parties: Parties  # all of the lab's

    @property
    def record(self) -> Record:
        return self.parties.record

    @property
    def lab(self) -> str | None:
        return self.parties.lab

    @cached_property
    def numbers(self) -> dict[Attempt, int]:
        """In the order of seeing. A withdrawn attempt keeps its number."""
        received = (attempt for history in self.party.folders for attempt in history.received)
        in_turn = sorted(received, key=lambda a: (a.seen, a.student, a.number))
        return {attempt: number for number, attempt in enumerate(in_turn, start=1)}

    @cached_property
    def attempts(self) -> list[Attempt]:
        standing = (attempt for history in self.party.histories for attempt in history.attempts)
        return sorted(standing, key=self.numbers.__getitem__)

    @property
    def keys(self) -> list[str]:
        return [attempt.key for attempt in self.attempts]

    @cached_property
    def usable(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.is_usable]

    def decisions(self, kind: type[Kind]) -> list[Kind]:
        """The latest is first."""
        folders = [history.student for history in self.party.folders]
        return self.record.journal.about(kind, self.lab or "", folders)[::-1]

    # The order

    def is_after(self, attempt: Attempt, other: Attempt) -> bool:
        """Whether an upload id or a time says so."""
        if attempt.from_format_1 and other.from_format_1 and attempt.student == other.student:
            return attempt.number > other.number  # it kept only which file had replaced which
        own, its = self._positions[attempt], self._positions[other]
        if own and its and own[0] is its[0]:
            return own > its
        time, other_time = self.handed_in(attempt), self.handed_in(other)
        return bool(time and other_time and time > other_time)

    def is_superseded(self, attempt: Attempt, by: Iterable[Attempt]) -> bool:
        return any(self.is_after(other, attempt) for other in by)

    def latest(self, attempts: list[Attempt]) -> Attempt | None:
        """By when they were handed in, where that is known, or else by when they were seen."""
        last = [attempt for attempt in attempts if not self.is_superseded(attempt, attempts)]
        return max(last or attempts, key=self.numbers.__getitem__, default=None)

    def latest_origins(self, system: System) -> list[Origin]:
        """Of all the files that came through that system, the latest first."""
        origins = [origin for attempt in self.attempts for origin in attempt.origins]
        own = [origin for origin in origins if origin.system is system]
        return sorted(own, key=lambda origin: origin.position)[::-1]

    @cached_property
    def _positions(self) -> dict[Attempt, tuple[System, int, str] | None]:
        def position(attempt: Attempt) -> tuple[System, int, str] | None:
            if (origin := attempt.origin) is None:
                return None
            # A student who goes back to an earlier file hands the same attempt in once more.
            time = max(self._worksheet_times(attempt), default=None) or self._origin_time(attempt)
            upload, text = origin.position[0], time.isoformat() if time else origin.time
            return (origin.system, upload, text) if upload or text else None

        return {attempt: position(attempt) for attempt in self.attempts}

    # The times

    @cached_property
    def deadline(self) -> Deadline | None:
        """A team has the longest of its extensions. course.json goes before the gradebook."""
        if (due := self.record.due(self.lab)) is None:
            return None
        given = [decision.value for decision in self.extensions]
        given = given or [*self.extensions_in_gradebook.values()] or [None]
        return max((Deadline(due, each, self.record.zone) for each in given), key=lambda d: d.end)

    @property
    def extensions(self) -> list[Extended]:
        """Those in course.json."""
        given = (self.parties.extensions.get(p, self.party.team) for p in self.party.members)
        return list(filter(None, given))

    @property
    def extensions_in_gradebook(self) -> dict[str, timedelta | datetime | None]:
        """By the id that work is filed under."""
        entered = reversed(self.decisions(Extended))
        return {each.student: each.value for each in entered if each.way is Way.GRADEBOOK}

    def handed_in(self, attempt: Attempt) -> datetime | None:
        for each in (attempt, *self._twins(attempt)):
            if time := self.times_entered.get(each.key):
                return time
        if times := self._worksheet_times(attempt):
            return in_zone(min(times), self.record.settings.lms_time_zone)
        return self._origin_time(attempt)

    @property
    def awaits_autograde(self) -> bool:
        """Whether nbgrader has collected something that is not graded yet."""
        return not self.parties.not_yet_graded.isdisjoint(self.party.members)

    @property
    def missed_time(self) -> datetime | None:
        """When Moodle's worksheet says that work came, if the course has none as late as that."""
        said = (self.parties.worksheet_times.get(person) for person in self.party.members)
        if not (last := max(filter(None, said), default=None)):
            return None
        if any(not self._worksheet_times(attempt) for attempt in self.attempts):
            return None  # one with no time may be it
        return last if all(each.time < last for each in self._dated) else None

    def lacks_a_zone(self, attempt: Attempt) -> bool:
        has_time = self._worksheet_times(attempt) or (attempt.origin and attempt.origin.time)
        return bool(has_time) and self.handed_in(attempt) is None

    def seconds_late(self, attempt: Attempt) -> float | None:
        """None if that is not known. The same file again is no later than it was at first."""
        found = [self._own_seconds_late(each) for each in self._firsts(attempt)]
        known = [seconds for seconds in found if seconds is not None]
        return min(known) if 0 in known or known == found else None

    def first_untimed(self, attempt: Attempt) -> Attempt:
        """The one whose time is needed for this one's lateness. With none, it is this one."""
        needed = self._firsts(attempt) if self.seconds_late(attempt) is None else []
        return next((each for each in needed if self._own_seconds_late(each) is None), attempt)

    def _firsts(self, attempt: Attempt) -> list[Attempt]:
        """Those with which its file may have come first."""
        same = [a for a in self.attempts if a is attempt or are_the_same(a, attempt)]
        return [a for a in same if not any(self.is_after(a, other) for other in same)] or same

    def _twins(self, attempt: Attempt) -> list[Attempt]:
        """The same hand-in, as an LMS gave it again or put it in a teammate's folder too."""
        position = self._positions.get(attempt)
        same = (a for a in self.attempts if are_the_same(a, attempt))
        return [
            a
            for a in same
            if self._positions[a] == position and (position or a.seen == attempt.seen)
        ]

    def _own_seconds_late(self, attempt: Attempt) -> float | None:
        origin = attempt.origin
        if self.deadline is None:
            return None if self.record.settings.late and origin and origin.late else 0
        if time := self.handed_in(attempt):
            return self.deadline.seconds_late(time)
        # Canvas gives no time, but says which work was late. What follows late work is late too.
        earlier = (a for a in self.attempts if self.is_after(attempt, a))
        up_to = [attempt, *self._twins(attempt), *earlier]
        is_from_canvas = origin and origin.system is System.CANVAS
        return 0 if is_from_canvas and not any(map(self._is_said_to_be_late, up_to)) else None

    def _is_said_to_be_late(self, attempt: Attempt) -> bool:
        if self.deadline and (time := self.handed_in(attempt)):
            return self.deadline.seconds_late(time) != 0
        return bool(attempt.origin and attempt.origin.late)

    def _origin_time(self, attempt: Attempt) -> datetime | None:
        zones = self.record.zone, self.record.settings.lms_time_zone
        return time_of(attempt.origin, *zones) if attempt.origin else None

    def _worksheet_times(self, attempt: Attempt) -> list[datetime]:
        return [each.time for each in self._dated if each.attempt == attempt.key]

    @cached_property
    def _dated(self) -> list[Dated]:
        return self.decisions(Dated)

    @cached_property
    def times_entered(self) -> dict[str, datetime]:
        latest = {each.attempt: each.value for each in reversed(self.decisions(HandedIn))}
        return {key: time for key, time in latest.items() if time}

    # What people have said

    @cached_property
    def pick(self) -> Picked | None:
        return next(iter(self.decisions(Picked)), None)

    @cached_property
    def picked(self) -> Attempt | None:
        return next((a for a in self.attempts if self.pick and a.key == self.pick.attempt), None)

    def accepted(self, counted: Attempt) -> set[str]:
        """The kinds of hold that a person has waived, as things stand."""
        standing = (d for d in self.decisions(Accepted) if set(self.keys) <= set(d.among))
        return {kind for d in standing if d.attempt == counted.key for kind in d.holds}

    def said_of(self, kind: type[Said], task: str, attempt: Attempt) -> list[Said]:
        """The marks or comments that stand on this answer, the latest first.

        If it has none, they are those on the last answer that it replaced.
        """
        if not (said := [each for each in self.decisions(kind) if each.task == task]):
            return []
        answers = {a: answer_digest(a.result, task) for a in self.numbers}
        newer = {answers[a] for a, number in self.numbers.items() if number > self.numbers[attempt]}
        for answer in (
            answers[attempt],
            *(each.answer for each in said if each.answer not in newer),
        ):
            if on_it := [each for each in said if each.answer in (answer, "")]:
                replaced = {old for each in on_it for old in each.replaces}
                return [each for each in on_it if each.id not in replaced]
        return []


def are_the_same(one: Attempt, other: Attempt) -> bool:
    return bool(one.graded_digest) and one.graded_digest == other.graded_digest


def answer_digest(result: Result, task: str) -> str:
    return hashlib.sha256(ascii(result.answers.get(task)).encode()).hexdigest()[:16]
