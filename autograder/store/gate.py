"""The one function that makes marks. Every table, page and upload goes by it."""

from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime

from autograder.store.history import History
from autograder.store.holds_on_people import HoldsOnPeople
from autograder.store.holds_on_work import contenders, holds_on_work
from autograder.store.marks import Final, Held, Hold, HoldKind, Mark
from autograder.store.parties import Parties
from autograder.store.people import Person
from autograder.store.record import Record
from autograder.store.tallies import tallies_of, that_counts
from autograder.store.work import Work
from course_utils.harness.catalogue import all_labs
from course_utils.harness.points import Points

_NEVER = datetime.max.replace(tzinfo=UTC)
_MAY_CHANGE_THE_TIME = {
    HoldKind.NOT_GRADED,
    HoldKind.TIME_UNKNOWN,
    HoldKind.LATER_ATTEMPT,
    HoldKind.UNSURE_ORDER,
    HoldKind.TEAM_HAS_SEVERAL,
}


def marks_of(record: Record) -> list[Mark]:
    """By student and lab. Free late days go to the labs that were due first."""
    by_lab: dict[str | None, list[History]] = {lab: [] for lab in record.settings.labs}
    for history in (h for h in record.histories if not _is_made_good(h, record)):
        by_lab.setdefault(history.lab, []).append(history)
    free_days, marks = _FreeDays(record.settings.late.free_days if record.settings.late else 0), []
    for lab in sorted(by_lab, key=lambda lab: (record.due(lab) or _NEVER, lab or "")):
        parties = Parties(record, lab, by_lab[lab])
        on_people = HoldsOnPeople(parties)
        for party in (party for party in parties if party.members):
            for mark in _before_the_gate(Work(party, parties), free_days):
                holds = holds_on_work(mark) + free_days.holds_on(mark)
                if lab and HoldKind.NO_WORK not in (hold.kind for hold in holds):
                    holds += on_people.of(mark)
                mark = replace(mark, outcome=_outcome(mark, holds))
                free_days.spend(mark)
                if mark.counted or mark.is_set_by_hand or (lab and parties.has_work):
                    marks.append(mark)
    return sorted(marks, key=lambda mark: (mark.student, mark.lab or "unknown"))


class _FreeDays:
    """Each student's free late days, as the labs use them up."""

    def __init__(self, allowed: int) -> None:
        self._allowed, self._spent = allowed, Counter[Person]()
        self._in_doubt: dict[Person, str | None] = {}  # a lab that may yet use more, or fewer

    def left(self, person: Person) -> int:
        return self._allowed - self._spent[person]

    def spend(self, mark: Mark) -> None:
        self._spent[mark.person] += mark.free_days
        if not self._allowed:
            return
        work = mark.work
        is_coming = work.missed_time or work.awaits_autograde
        may_be_late = is_coming or any(work.seconds_late(a) != 0 for a in work.attempts)
        # Where the best attempt counts, even marking an answer can put another in its place.
        is_open = work.record.settings.counts == "best" and len(contenders(mark)) > 1
        if may_be_late and any(is_open or k in _MAY_CHANGE_THE_TIME for k in mark.held):
            self._in_doubt.setdefault(mark.person, mark.lab)

    def holds_on(self, mark: Mark) -> list[Hold]:
        may_be_late = any(tally.days_late for tally in mark.tallies.values())
        if mark.is_set_by_hand or not may_be_late or mark.person not in self._in_doubt:
            return []
        reason = f"Their free late days depend on {self._in_doubt[mark.person]}."
        return [Hold(HoldKind.FREE_DAYS_UNKNOWN, reason, "Release their mark for that lab.")]


def _before_the_gate(work: Work, free_days: _FreeDays) -> list[Mark]:
    """One for each member. The same attempt counts for all, as if each had the fewest free days."""
    party, parties = work.party, work.parties
    points = work.record.settings.points(all_labs()[work.lab]) if work.lab else Points()
    left = {person: free_days.left(person) for person in party.members}
    tallies = {days: tallies_of(work, points, days) for days in set(left.values())}
    counted = that_counts(work, tallies[min(tallies)])
    return [
        Mark(
            person,
            work,
            points,
            tallies[days],
            counted,
            override=parties.overrides.get(person, party.team),
            is_excused=parties.excuses.get(person, party.team) is not None,
        )
        for person, days in left.items()
    ]


def _outcome(mark: Mark, holds: list[Hold]) -> Final | Held:
    accepted = mark.work.accepted(mark.counted) if mark.counted else set()
    standing = tuple(hold for hold in dict.fromkeys(holds) if hold.kind not in accepted)
    return Held(standing) if standing else Final(mark.total)


def _is_made_good(history: History, record: Record) -> bool:
    """Files of no lab need no mark once a notebook has followed them."""
    if history.lab is not None or not history.attempts:
        return False
    own = record.people.author_of(history).histories
    readable = (attempt for other in own for attempt in other.attempts if attempt.copies)
    return any(attempt.seen > history.attempts[-1].seen for attempt in readable)
