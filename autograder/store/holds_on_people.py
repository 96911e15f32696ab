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
        holds = [*self._on_settings(mark), *self._on_names(mark), *self._on_the_lms(mark)]
        if self._record.settings.of(self._lab).teams and not mark.is_set_by_hand:
            holds += self._on_the_team(mark)
        return holds

    def _on_settings(self, mark: Mark) -> Iterator[Hold]:
        """A name in course.json that has found no work may be meant for this mark."""
        person, parties = mark.person, self._parties
        names = self._near_misses[person] + self._near_misses[mark.team]
        if mark.penalty or mark.free_days:
            names += parties.extensions.of_nobody
        has_a_login = person.values("login") or person.values("email") or not person.origins
        if mark.counted and not (has_a_login or mark.is_set_by_hand):
            names += parties.overrides.of_nobody + parties.excuses.of_nobody
        for name in names:
            reason = f"{SETTINGS} names {name}, who is nobody so far, and may mean them."
            step = "Use an id from grades.csv, or pass a roster that has that name."
            yield Hold(HoldKind.NAME_IN_SETTINGS, reason, step)
        if mark.counted and self._people.is_nameless(person) and not mark.is_set_by_hand:
            named = [*parties.overrides.of_people, *parties.excuses.of_people]
            named += parties.extensions.of_people if mark.penalty or mark.free_days else []
            for other in (p for p in named if not parties.of(p).histories and not p.is_not(person)):
                reason = f"Their name is hidden, and they may be {other}, whom {SETTINGS} names."
                step = "Pass a roster that shows the names, or use `compile-grader link`."
                yield Hold(HoldKind.UNCONFIRMED, reason, step)

    def _on_names(self, mark: Mark) -> Iterator[Hold]:
        person = mark.person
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
        """Files of their own that are of no lab, or work by someone who is not identified."""
        unsorted = (h.student for h in person.histories if h.attempts and h.lab is None)
        strangers = (each.label for each in self._strangers if not each.is_not(person))
        return next(unsorted, None) or next(strangers, None)

    @cached_property
    def _strangers(self) -> list[Person]:
        authors = (person for party in self._parties if party.histories for person in party.members)
        return [person for person in authors if not person.rows or self._people.is_nameless(person)]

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
            yield Hold(HoldKind.TEAM_UNKNOWN, "It is not known which team they did it in.", step)
        step += f" Or keep the mark with {ACCEPT}." if mark.counted else ' Or set "overrides".'
        origins = [origin for attempt in mark.work.attempts for origin in attempt.origins]
        if (named := team_of(origins, parties.teams)) not in (None, mark.team):
            yield Hold(HoldKind.TEAM_CHANGED, f"The download says that it is by {named}.", step)
        if self._has_work_since_a_change_of_team(mark):
            reason = "Work has come since a roster in which their team is another."
            yield Hold(HoldKind.TEAM_CHANGED, reason, step)
        if not mark.counted and mark.team in self._named_in_downloads:
            yield Hold(HoldKind.TEAM_CHANGED, f"A download has work by {mark.team}.", step)

    def _has_a_known_team(self, person: Person) -> bool:
        teamed = self._parties.teamed
        return teamed is None or person.is_on(teamed.roster)

    @cached_property
    def _named_in_downloads(self) -> set[str | None]:
        histories = (history for party in self._parties for history in party.histories)
        return {team_of(history.origins, self._parties.teams) for history in histories}

    def _has_work_since_a_change_of_team(self, mark: Mark) -> bool:
        """Their own team's, or if that has none, their new teammates'."""
        latest = next(reversed(self._record.journal.of(Teamed, self._lab)), None)
        if not latest or latest.binds:
            return False
        members = set(mark.work.party.members)
        now = [set(own) for own in members_of(latest, self._people).values() if members & set(own)]
        histories = mark.work.party.histories or [
            h for own in now for person in own for h in person.histories if h.lab == self._lab
        ]
        is_since = any(a.seen > latest.at for history in histories for a in history.attempts)
        return is_since and (now or [{mark.person}]) != [members]

    def _on_the_lms(self, mark: Mark) -> Iterator[Hold]:
        yield from self._on_the_worksheet(mark)
        if self._lacks_an_id(mark) and not self._people.suggested_for(mark.person):
            yield self._for_lack_of_an_id()
        strict = [system for system in (System.MOODLE, System.BRIGHTSPACE) if system in mark.ids]
        most = mark.points.max_total if mark.cap is None else mark.cap
        if (sheet := self._parties.worksheet) and sheet.maximum:
            most = sheet.maximum
        if strict and (mark.total or 0) > most:
            reason = f"It is over {most:g}, which {strict[0].title()} may refuse."
            step = f'Set "cap" in {SETTINGS} to the most that the assignment there takes.'
            yield Hold(HoldKind.OVER_LMS_MAXIMUM, reason, step)

    def _on_the_worksheet(self, mark: Mark) -> Iterator[Hold]:
        """If the download contradicts it, only the numbers that the download confirms will do."""
        if not (disputes := self._people.disputes(self._lab)):
            return
        own = (o for h in mark.person.histories if h.lab == self._lab for o in h.origins)
        if mark.person in disputes or all(origin.system is not System.MOODLE for origin in own):
            author = mark.person if mark.person in disputes else next(iter(disputes))
            reason = f"The worksheet gives the number of {author} to {disputes[author]}."
            step = (
                f"Pass the lab's own: {self._with_a_roster}. If those are one person, use `link`."
            )
            yield Hold(HoldKind.NO_LMS_ID, reason, step)

    def _lacks_an_id(self, mark: Mark) -> bool:
        # Canvas takes feedback on an anonymous download, and gives the ids once it shows the names.
        is_anonymous = any(not origin.id for origin in mark.work.latest_origins(System.CANVAS))
        systems = self._record.systems(self._lab)
        return bool(systems) and set(systems).isdisjoint(mark.ids) and not is_anonymous

    def _for_lack_of_an_id(self) -> Hold:
        system = self._record.systems(self._lab)[0]
        reason, step = f"No id in {system.title()} is known.", "Pass its gradebook as `--roster`."
        if system is System.MOODLE:
            step = f"Pass the lab's own worksheet: {self._with_a_roster}."
        step += " If they are on it under another id, use `compile-grader link`."
        return Hold(HoldKind.NO_LMS_ID, reason, step)
