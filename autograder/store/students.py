"""Who is who: a student has a folder's name, a row on the roster and an id in each LMS."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from autograder.intake.downloads import Context, identities
from autograder.intake.roster import Roster, read_roster
from autograder.intake.submissions import student_id
from autograder.intake.tables import plain_title
from autograder.results import Origin, Person, System
from autograder.store.history import History
from course_utils.errors import CourseError

ROSTER = "roster.csv"


@dataclass(frozen=True)
class Match:
    """A mark goes back to each LMS in `ids`."""

    name: str = ""
    person: Person | None = None  # on the roster
    ids: dict[System, str] = field(default_factory=dict)
    problem: str = ""


def course_roster(root: Path) -> Roster:
    return read_roster(root / ROSTER) if (root / ROSTER).exists() else Roster()


class Students:
    """The course's students, from all that they have handed in. Ids are tried before names."""

    def __init__(
        self, histories: Sequence[History], roster: Roster, teams: Set[str] = frozenset()
    ) -> None:
        """`teams` has the keys of the teams' names. A team's id in an LMS is no student's."""
        self._roster = roster
        self._origins: dict[str, list[tuple[str | None, Origin]]] = {
            h.student: [] for h in histories
        }
        self._systems: set[System] = set()
        for history in histories:
            origins = (origin for attempt in history.received for origin in attempt.origins)
            from_an_lms = (origin for origin in origins if origin.system is not System.NBGRADER)
            for origin in from_an_lms:
                self._systems.add(origin.system)
                # Canvas gives a team's file the id of one member.
                if origin.system is System.CANVAS or teams.isdisjoint(team_keys(origin)):
                    self._origins[history.student].append((history.lab, origin))
        self._lists_canvas_ids = any(person.canvas_id for person in roster.people)
        self._people: dict[object, list[Person]] = defaultdict(list)
        for person in roster.people:
            for key in _keys(person):
                self._people[key].append(person)

    @property
    def ids(self) -> list[str]:
        return list(self._origins)

    def context(self, root: Path) -> Context:
        known: dict[tuple[System, str], str] = {}
        for student, own in self._origins.items():
            if not own and len(found := self._find(("login", student.casefold()))) == 1:
                known |= dict.fromkeys(self._ids_of(found[0]).items(), student)
        # Someone who was anonymous for one lab keeps the id that they had before.
        for student in sorted(self._origins, key=lambda s: all(o.id for _, o in self._origins[s])):
            known |= {key: student for _, o in self._origins[student] for key in identities(o)}
        listed = {each for p in self._roster.people for each in (p.canvas_id, p.username) if each}
        return Context(root, known, listed)

    def named(self, given: str) -> str | None:
        """The student with this id in the course, in an LMS or on the roster."""
        if given in self._origins:
            return given
        people = self._find(("login", given.casefold()))
        found = [
            student
            for student, own in self._origins.items()
            if student.casefold() == given.casefold()
            or any(origin.id == given for _, origin in own)
            or (len(people) == 1 and self._candidates(student, [o for _, o in own]) == people)
        ]
        if len(found) > 1:
            raise CourseError(f"{given} could be {' or '.join(found)}. Name one of those.")
        return found[0] if found else None

    def match(self, lab: str | None, students: Sequence[str]) -> dict[str, Match]:
        """For those who handed in one lab."""
        matches = {student: self._match(student, lab) for student in students}
        claims = Counter(claim for match in matches.values() for claim in match.ids.items())
        is_by_teams = self._is_by_teams(lab, students)
        for student, match in matches.items():
            if is_by_teams and (
                listed := self._find((System.MOODLE, match.ids.get(System.MOODLE)))
            ):
                match = Match(problem=f"The roster gives this number to {listed[0]}.")
            elif any(claims[claim] > 1 for claim in match.ids.items()):
                problem = f"Another submission also seems to be by {match.person or match.name}."
                match = replace(
                    match, ids={}, problem=f"{problem} `compile-grader forget` withdraws one."
                )
            elif claims and not match.ids and not match.problem:
                match = replace(match, problem="No id in the LMS is known, so it is in no upload.")
            matches[student] = match
        return matches

    def match_person(self, person: Person, lab: str | None) -> tuple[str, Match]:
        """The id of someone on the roster, who may have handed in nothing themselves."""
        if known := self._students_by_person.get(person):
            student = max(known, key=lambda s: any(of == lab for of, _ in self._origins[s]))
            return student, self._match(student, lab)
        return label_of(person), Match(person.name, person, self._ids_of(person))

    @cached_property
    def _students_by_person(self) -> dict[Person, list[str]]:
        found = defaultdict(list)
        for student, own in self._origins.items():
            if len(people := self._candidates(student, [origin for _, origin in own])) == 1:
                found[people[0]].append(student)
        return found

    def _match(self, student: str, lab: str | None) -> Match:
        own = self._origins[student]
        origins = [origin for _, origin in own]
        ids: dict[System, str] = {
            origin.system: origin.id
            for of_lab, origin in own
            # Moodle's number holds for one assignment, and Brightspace takes no mark by its own.
            if origin.id and origin.system is not System.BRIGHTSPACE
            if origin.system is not System.MOODLE or of_lab == lab
        }
        found = self._candidates(student, origins)
        person = found[0] if len(found) == 1 else None
        names = [person.name if person else "", *(origin.name for origin in reversed(origins))]
        name = next(filter(None, names), "")
        if person and not ids:
            ids = self._ids_of(person)
            if (System.MOODLE, person.moodle_id) in [(o.system, o.id) for o in origins]:
                del ids[System.MOODLE]
                return Match(name, person, ids, "The roster is another assignment's worksheet.")
        return Match(name, person, ids, self._problem(origins, found, ids))

    def _problem(self, origins: list[Origin], found: list[Person], ids: dict[System, str]) -> str:
        if origins and not any(origin.id for origin in origins):
            return "The download is anonymous, and has no id for a mark."
        if len(found) > 1:
            return f"This could be {' or '.join(map(str, found))}."
        if self._roster.people and not found:
            return "Not on the roster."
        if not ids and any(origin.system is System.BRIGHTSPACE for origin in origins):
            return "Brightspace takes marks by username. Pass its export of grades as --roster."
        return ""

    def _candidates(self, student: str, origins: list[Origin]) -> list[Person]:
        by_id = [(origin.system, origin.id) for origin in origins if origin.id]
        keys: list[object] = [*by_id, ("login", student.casefold())]
        # Someone whose Canvas id is not in Canvas's own list is not another who has their name.
        has_canvas_id = any(system is System.CANVAS for system, _ in by_id)
        if not (has_canvas_id and self._lists_canvas_ids):
            names = [origin.name for origin in origins] or [student]
            keys += [("words", name_words(name)) for name in names]
            keys += [("letters", _letters(name)) for name in names if has_canvas_id]
        return next(filter(None, map(self._find, keys)), [])

    def _ids_of(self, person: Person) -> dict[System, str]:
        ids = {System.CANVAS: person.canvas_id, System.MOODLE: person.moodle_id}
        by_login = {
            System.BLACKBOARD: person.username,
            System.BRIGHTSPACE: person.username or person.org_defined_id,
        }
        ids |= {
            s: login for s, login in by_login.items() if s in (*self._systems, self._roster.system)
        }
        return {system: found for system, found in ids.items() if found}

    def _is_by_teams(self, lab: str | None, students: Sequence[str]) -> bool:
        """For a team Moodle gives the group's number, which may happen to be a participant's too.

        Then no name is like the roster's for that number. Blind marking has one name for all.
        """
        origins = [o for s in students for of_lab, o in self._origins[s] if of_lab == lab]
        pairs = [
            (origin.name, person.name)
            for origin in origins
            if origin.system is System.MOODLE
            for person in self._find((System.MOODLE, origin.id))
        ]
        given = {name for name, _ in pairs}
        is_blind = given == {"Participant"} or (len(given) == 1 and len(set(pairs)) > 1)
        return bool(pairs) and not is_blind and not any(_are_alike(*pair) for pair in pairs)

    def _find(self, key: object) -> list[Person]:
        return self._people.get(key, [])


def label_of(person: Person) -> str:
    """The id of someone on the roster who has handed in nothing. It can be a folder's name."""
    numbered = f"{person.name}_{person.canvas_id or person.moodle_id}".strip("_")
    label = person.username or next(iter(person.logins), numbered)
    return re.sub(r"^\.|/", "_", student_id(label))


def logins_of(person: Person) -> set[str]:
    logins = {login.casefold() for login in (*person.logins, person.canvas_id) if login}
    return logins | {login.partition("@")[0] for login in logins}


def team_key(name: str) -> str:
    """The same for "Team 3", "team_3" and "team3"."""
    return plain_title(name)


def team_keys(origin: Origin) -> list[str]:
    """What would be the team's name, if the file is a team's. A member's name may follow it."""
    name = origin.id if origin.system is System.BLACKBOARD else origin.name
    return [team_key(name), team_key(name.rpartition(" - ")[0])]


def _keys(person: Person) -> set[tuple[str, object]]:
    keys: set[tuple[str, object]] = {
        (System.CANVAS, person.canvas_id),
        (System.MOODLE, person.moodle_id),
        (System.BLACKBOARD, person.username),
        ("words", name_words(person.name)),
        ("letters", _letters(person.name)),
        *(("login", login) for login in logins_of(person)),
        # Some sites of Brightspace put a login beside the name.
        *(("words", name_words(f"{login} {person.name}")) for login in person.logins),
    }
    return {key for key in keys if key[1]}


def _are_alike(given: str, listed: str) -> bool:
    """A name may have been changed in part, or saved in a code page that garbled its accents."""
    plain = [[letter for letter in _letters(name) if letter.isascii()] for name in (given, listed)]
    return (
        not listed
        or plain[0] == plain[1]
        or not set(name_words(given)).isdisjoint(name_words(listed))
    )


def name_words(name: str) -> tuple[str, ...]:
    """The same for "O'Neil, Jane", "Jane ONeil" and "jane_oneil"."""
    return tuple(sorted(re.findall(r"[^\W_]+", re.sub("['’]", "", name.casefold()))))


def _letters(name: str) -> tuple[str, ...]:
    """Canvas drops the spaces from a name."""
    return tuple(sorted("".join(name_words(name))))
