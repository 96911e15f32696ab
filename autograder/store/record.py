"""All that marks are made from, at one moment. Nothing that reads it opens a file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import TypeVar

from autograder.results import Origin, System
from autograder.store.decisions import Due, Excused, Extended, Listed, Overridden, Teamed, Way
from autograder.store.history import History
from autograder.store.journal import Journal
from autograder.store.people import People
from autograder.store.settings import Settings

# A late penalty as nbgrader gives one: from a student, their points, and the seconds late.
NbgraderPolicy = Callable[[str, float, float], float | None]

ByName = TypeVar("ByName", Extended, Overridden, Excused)


@dataclass(frozen=True)
class Record:
    settings: Settings
    histories: Sequence[History]
    journal: Journal
    zone: str | None = None  # the course's
    nbgrader_policy: NbgraderPolicy = lambda student, points, seconds: None
    collected: Mapping[tuple[str, str], Origin] = field(default_factory=dict)  # in submitted/
    own_files: Mapping[str, str] = field(default_factory=dict)  # a digest of labs/, for each lab
    now: datetime = field(default_factory=lambda: datetime.now(UTC))

    def anew(self) -> "Record":
        """A copy that has worked nothing out yet, for when the journal has grown."""
        return replace(self)

    @cached_property
    def people(self) -> People:
        teams = {lab: own.teams for lab in self.settings.labs if (own := self.teams(lab))}
        return People(self.histories, self.journal, teams)

    @property
    def roster(self) -> Listed | None:
        """The latest."""
        return next(reversed(self.journal.of(Listed)), None)

    def teams(self, lab: str | None) -> Teamed | None:
        """Those that the lab was done in."""
        own = reversed(self.journal.of(Teamed, lab or ""))
        return next((t for t in own if t.binds and t.column == self.settings.of(lab).teams), None)

    def due(self, lab: str | None) -> datetime | None:
        return next((each.value for each in reversed(self.journal.of(Due, lab or ""))), None)

    def in_settings(self, kind: type[ByName], lab: str | None) -> dict[str, ByName]:
        """Those that course.json has, by the name that it gives."""
        latest = {d.student: d for d in self.journal.of(kind, lab or "") if d.way is Way.SETTINGS}
        return {name: decision for name, decision in latest.items() if decision.value is not None}

    @cached_property
    def not_yet_graded(self) -> set[tuple[str, str]]:
        """The students and labs for which nbgrader has collected something new."""
        seen = {origin for history in self.histories for origin in history.origins}
        return {place for place, origin in self.collected.items() if origin not in seen}

    def systems(self, lab: str | None) -> list[System]:
        """The LMSs that the lab's work came through, or else any that the course knows of."""
        return sorted(self._systems.get(lab) or self.all_systems)

    @cached_property
    def all_systems(self) -> set[System]:
        rosters = self.journal.of(Listed)
        found = {roster.system for roster in rosters if roster.system}
        rows = [row for roster in rosters for row in roster.rows]
        found |= {System.CANVAS for row in rows if row.canvas_id}
        found |= {System.MOODLE for row in rows if row.moodle_id}
        return found.union(*self._systems.values())

    @cached_property
    def _systems(self) -> dict[str | None, set[System]]:
        found: dict[str | None, set[System]] = {}
        for history in self.histories:
            own = {origin.system for attempt in history.attempts for origin in attempt.origins}
            found.setdefault(history.lab, set()).update(own - {System.NBGRADER})
        return found
