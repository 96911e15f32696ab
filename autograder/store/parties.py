"""Who works together on one lab, whose work is whose, and whom course.json means."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Generic

from autograder.store.decisions import Excused, Extended, Numbered, Overridden, Teamed
from autograder.store.history import History
from autograder.store.names import team_named, team_of
from autograder.store.people import People, Person, row_id
from autograder.store.record import ByName, Record
from autograder.store.settings import SETTINGS
from course_utils.errors import CourseError


@dataclass(eq=False)
class Party:
    """A team, or one student."""

    members: list[Person]
    team: str = ""
    histories: list[History] = field(default_factory=list)
    withdrawn: list[History] = field(default_factory=list)  # those with no attempt left

    @property
    def folders(self) -> list[History]:
        """What was decided in any of these still holds."""
        return self.histories + self.withdrawn


@dataclass(frozen=True)
class Named(Generic[ByName]):
    """One kind of setting, by whom it is for."""

    of_people: dict[Person, ByName]
    of_teams: dict[str, ByName]
    of_nobody: list[str]

    def get(self, person: Person, team: str) -> ByName | None:
        return self.of_people.get(person) or self.of_teams.get(team)


def members_of(teamed: Teamed, people: People) -> dict[str, list[Person]]:
    return {
        team: list(dict.fromkeys(people.with_id(row_id(teamed.roster, row)) for row in rows))
        for team, rows in teamed.teams.items()
    }


class Parties:
    def __init__(self, record: Record, lab: str | None, histories: list[History]) -> None:
        self.record, self.lab, people = record, lab, record.people
        self.teamed = record.teams(lab)
        self.teams = members_of(self.teamed, people) if self.teamed else {}
        self.teams_of: dict[Person, list[str]] = defaultdict(list)
        for team, members in self.teams.items():
            for person in members:
                self.teams_of[person].append(team)
        self.extensions = self._named(Extended)
        self.overrides, self.excuses = self._named(Overridden), self._named(Excused)
        self._by_team = {
            team: Party([person for person in members if len(self.teams_of[person]) == 1], team)
            for team, members in self.teams.items()
        }
        self._alone: dict[Person, Party] = {}
        for history in (history for history in histories if history.attempts):
            owner = self._owner_of(history)
            party = self._by_team[owner] if isinstance(owner, str) else self.of(owner)
            party.histories.append(history)
        by_owner: dict[Person | str, Party] = self._by_team | self._alone
        for history in (history for history in histories if not history.attempts):
            if (owner := self._owner_of(history)) in by_owner:
                by_owner[owner].withdrawn.append(history)
        self.has_work = any(party.histories for party in self)
        expected = [person for person in people.all if person.is_listed] if self.has_work else []
        for person in (*expected, *self.overrides.of_people, *self.excuses.of_people):
            self.of(person)

    def __iter__(self) -> Iterator[Party]:
        return iter([*self._by_team.values(), *self._alone.values()])

    def of(self, person: Person) -> Party:
        """Someone in two teams is in neither, until that is mended."""
        if len(teams := self.teams_of.get(person, [])) == 1:
            return self._by_team[teams[0]]
        return self._alone.setdefault(person, Party([person]))

    def is_in_two_teams(self, person: Person) -> bool:
        return len(self.teams_of.get(person, ())) > 1

    def meant_by(self, name: str) -> Person | str | None:
        """A student, or the name of a team."""
        person, team = self.record.people.named(name, self.lab), team_named(name, self.teams)
        if team and person and person.rows and person not in self.teams[team]:
            raise CourseError(f"{name} could be the team, or {person}. Use another of their ids.")
        return person if person and (person.rows or not team) else team

    @cached_property
    def unknown_names(self) -> list[str]:
        """Those in course.json that are nobody's."""
        names = [
            n for each in (self.extensions, self.overrides, self.excuses) for n in each.of_nobody
        ]
        names += [n for n in self.record.settings.of(self.lab).handed_in if not self.meant_by(n)]
        return list(dict.fromkeys(names))

    @cached_property
    def worksheet(self) -> Numbered | None:
        return next(reversed(self.record.journal.of(Numbered, self.lab or "")), None)

    @cached_property
    def worksheet_times(self) -> dict[Person, datetime]:
        """When each last handed anything in to Moodle, by its own clock."""
        if (sheet := self.worksheet) is None:
            return {}
        people = self.record.people
        return {people.with_id(row_id(sheet.roster, row)): t for row, t in sheet.times.items()}

    @cached_property
    def not_yet_graded(self) -> set[Person | None]:
        """Those from whom nbgrader has collected something new."""
        waiting = (student for student, lab in self.record.not_yet_graded if lab == self.lab)
        return {self.record.people.named(student, self.lab) for student in waiting}

    @cached_property
    def involved(self) -> set[Person]:
        """Those for whom anything is recorded on this lab."""
        named = self.extensions, self.overrides, self.excuses
        authors = (self.record.people.author_of(h) for party in self for h in party.histories)
        return {*authors, *self.teams_of, *(p for each in named for p in each.of_people)}

    def _owner_of(self, history: History) -> Person | str:
        """A student who works alone, or the name of a team."""
        author = self.record.people.author_of(history)
        if teams := self.teams_of.get(author):
            return teams[0] if len(teams) == 1 else author
        by_its_folder = None if author.rows else team_named(history.student, self.teams)
        return team_of(history.origins, self.teams) or by_its_folder or author

    def _named(self, kind: type[ByName]) -> Named[ByName]:
        named: Named[ByName] = Named({}, {}, [])
        for name, decision in self.record.in_settings(kind, self.lab).items():
            match self.meant_by(name):
                case None:
                    named.of_nobody.append(name)
                    continue
                case Person() as person:
                    first = named.of_people.setdefault(person, decision)
                case str(team):
                    first = named.of_teams.setdefault(team, decision)
            if first.value != decision.value:
                both = f"{first.student} and {name} are the same"
                raise CourseError(
                    f"{SETTINGS}: {both}, and have two {decision.kind}s for {self.lab}."
                )
        return named
