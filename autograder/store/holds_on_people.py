"""The reasons for which it is not yet known whose a mark is, or how it gets to them."""

import difflib
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from autograder.results import System
from autograder.store.decisions import Teamed
from autograder.store.marks import ACCEPT, Hold, HoldKind, Mark
from autograder.store.names import name_words, team_of
from autograder.store.parties import Parties, members_of
from autograder.store.people import Person
from autograder.store.settings import SETTINGS

_LINK = "Say who they are with `compile-grader link`."
_NEAR_MISS = 0.75  # as difflib measures likeness


class HoldsOnPeople:
    """For one lab."""

    def __init__(self, parties: Parties) -> None:
        self._parties, self._lab = parties, parties.lab or ""
        self._record, self._people = parties.record, parties.record.people
        self._with_a_roster = f"`export --roster FILE --lab {self._lab[:2]}`"

    def of(self, mark: Mark) -> list[Hold]:
        holds = [*self._on_names(mark), *self._on_the_lms(mark)]
        if self._record.settings.of(self._lab).teams and not mark.is_set_by_hand:
            holds += self._on_the_team(mark)
        return holds

    def _on_names(self, mark: Mark) -> Iterator[Hold]:
        person = mark.person
        for name in self._near_misses[person] + self._near_misses[mark.team]:
            reason = f"{SETTINGS} names {name}, who is nobody so far, and may mean them."
            step = "Use their id in grades.csv, or pass a roster that has that other student."
            yield Hold(HoldKind.NAME_IN_SETTINGS, reason, step)
        # A namesake matters only if they could change the mark, or where it goes.
        always = mark.free_days or self._lacks_an_id(mark) or not self._has_a_known_team(person)
        alike = self._people.suggested_for(person)
        if others := [other for other in alike if always or other in self._parties.involved]:
            reason = f"By name they may be {' or '.join(map(str, others))}."
            yield Hold(HoldKind.UNCONFIRMED, reason, _LINK)
        elif mark.free_days and self._people.is_nameless(person):
            reason = "The download hides their name, so their other late days are not known."
            yield Hold(HoldKind.UNCONFIRMED, reason, "Pass a roster that says who they are.")
        elif not mark.counted and not mark.is_set_by_hand and (whose := self._unclaimed(person)):
            step = f'{_LINK} Or give the 0 under "overrides" in {SETTINGS}.'
            yield Hold(HoldKind.UNCONFIRMED, f"The files of {whose} may be their work.", step)

    def _unclaimed(self, person: Person) -> str | None:
        """Files of their own that are of no lab, or work by someone who is on no roster."""
        unsorted = (h.student for h in person.histories if h.attempts and h.lab is None)
        strangers = (each.label for each in self._strangers if not each.is_not(person))
        return next(unsorted, None) or next(strangers, None)

    @cached_property
    def _strangers(self) -> list[Person]:
        authors = (person for party in self._parties if party.histories for person in party.members)
        return [person for person in authors if not person.rows]

    @cached_property
    def _near_misses(self) -> dict[Person | str, list[str]]:
        """The names in course.json that are nobody's, by the student or team that each is like."""

        def plain(text: str) -> str:
            return " ".join(name_words(text.partition("@")[0]))

        spellings: dict[str, set[Person | str]] = defaultdict(set)
        for person in self._people.all if self._parties.unknown_names else ():
            ids = (
                each for kind in ("login", "email", System.CANVAS) for each in person.values(kind)
            )
            for text in (person.label, person.name, *ids):
                spellings[plain(text)].add(person)
        for team in self._parties.teams:
            spellings[plain(team)].add(team)
        found = defaultdict(list)
        for name in self._parties.unknown_names:
            for closest in difflib.get_close_matches(plain(name), spellings, 1, _NEAR_MISS):
                for meant in spellings[closest]:
                    found[meant].append(name)
        return found

    def _on_the_team(self, mark: Mark) -> Iterator[Hold]:
        parties = self._parties
        step = f"Pass a roster with the lab's teams: {self._with_a_roster}."
        for person in filter(parties.is_in_two_teams, parties.teams.get(mark.team, [mark.person])):
            if person is mark.person or parties.of(person).histories:
                reason = f"{person} is in {' and in '.join(parties.teams_of[person])}."
                yield Hold(HoldKind.TEAM_UNKNOWN, reason, step)
        if not (parties.teamed and self._has_a_known_team(mark.person)):
            yield Hold(HoldKind.TEAM_UNKNOWN, "They are not on the roster of the teams.", step)
        step += f" Or keep the mark with {ACCEPT}."
        origins = [origin for attempt in mark.work.attempts for origin in attempt.origins]
        if (named := team_of(origins, parties.teams)) not in (None, mark.team):
            yield Hold(HoldKind.TEAM_CHANGED, f"The download says that it is by {named}.", step)
        if self._came_after_a_change_of_team(mark):
            reason = "The work came after a roster in which their team is another."
            yield Hold(HoldKind.TEAM_CHANGED, reason, step)

    def _has_a_known_team(self, person: Person) -> bool:
        teamed = self._parties.teamed
        return teamed is None or person.is_on(teamed.roster)

    def _came_after_a_change_of_team(self, mark: Mark) -> bool:
        latest = next(reversed(self._record.journal.of(Teamed, self._lab)), None)
        if not latest or latest.binds or all(a.seen < latest.at for a in mark.work.attempts):
            return False
        members = set(mark.work.party.members)
        now = [set(own) for own in members_of(latest, self._people).values() if members & set(own)]
        return (now or [{mark.person}]) != [members]

    def _on_the_lms(self, mark: Mark) -> Iterator[Hold]:
        if self._lacks_an_id(mark) and not self._people.suggested_for(mark.person):
            yield self._for_lack_of_an_id(mark)
        strict = [system for system in (System.MOODLE, System.BRIGHTSPACE) if system in mark.ids]
        if strict and mark.cap is None and (mark.total or 0) > mark.points.max_total:
            reason = f"It is over {mark.points.max_total:g}, which {strict[0].title()} may refuse."
            step = f'Set "cap" in {SETTINGS} to the most that the assignment there takes.'
            yield Hold(HoldKind.OVER_LMS_MAXIMUM, reason, step)

    def _lacks_an_id(self, mark: Mark) -> bool:
        # Canvas takes feedback on an anonymous download, and gives the ids once it shows the names.
        is_anonymous = any(not origin.id for origin in mark.work.latest_origins(System.CANVAS))
        systems = self._record.systems(self._lab)
        return bool(systems) and set(systems).isdisjoint(mark.ids) and not is_anonymous

    def _for_lack_of_an_id(self, mark: Mark) -> Hold:
        system = self._record.systems(self._lab)[0]
        reason, step = f"No id in {system.title()} is known.", "Pass its gradebook as `--roster`."
        if system is System.MOODLE:
            step = f"Pass the lab's own worksheet: {self._with_a_roster}."
        for history in mark.work.party.histories:
            if listed := self._people.disputed.get(self._people.account_of(history)):
                reason = f"The worksheet gives their number to {listed}."
        step += " If they are on it under another id, use `compile-grader link`."
        return Hold(HoldKind.NO_LMS_ID, reason, step)
