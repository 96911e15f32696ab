"""Who gets a mark for which work: each student for their own, and each member for their team's."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from autograder.intake.roster import Roster, cell_of
from autograder.results import Person, Result, System
from autograder.store.history import History
from autograder.store.settings import SETTINGS, Settings
from autograder.store.students import Match, Students, logins_of, name_words, team_key, team_keys
from course_utils.errors import CourseError, nearest
from course_utils.notes import Note, NoteKind

Value = TypeVar("Value")


@dataclass(frozen=True)
class Credit:
    """One student's claim to a mark for one lab. In a team, `history` may be another's."""

    student: str
    history: History
    match: Match = field(default_factory=Match)
    team: str = ""
    passed_over: Sequence[History] = ()  # what else the team has handed in
    owner: object = None  # the same for all of one person's credits, whatever their ids

    @cached_property
    def names(self) -> set[str]:
        """What course.json may call the student."""
        person = self.match.person
        own = {self.student.casefold(), *(logins_of(person) if person else ())}
        # Moodle's number is of one assignment only, and could be mistaken for a student's.
        return own | {
            i.casefold() for system, i in self.match.ids.items() if system != System.MOODLE
        }

    @property
    def own_history(self) -> History | None:
        """What the student handed in themselves."""
        return next(
            (h for h in (self.history, *self.passed_over) if h.student == self.student), None
        )

    def setting(self, by_name: Mapping[str, Value]) -> Value | None:
        """The value for this student, or else for their team."""
        own = [value for name, value in by_name.items() if name.casefold() in self.names]
        team = team_key(self.team) or None
        teams = [value for name, value in by_name.items() if team_key(name) == team]
        return next(iter(own + teams), None)

    @property
    def doubts(self) -> list[Note]:
        """About a teammate's work that might be the later one, and might earn something else."""
        counted, notes = self.history.counted, []
        for other in self.passed_over if not self.history.decisions.picked else ():
            assert counted and other.counted
            is_older = counted.was_handed_in_after(other.counted)
            if not is_older and _merits(other.result) != _merits(self.history.result):
                whose = {"counted": self.history.student, "other": other.student}
                notes.append(Note(NoteKind.TEAM_HAS_SEVERAL, **whose))
        return notes


def credits_of(histories: Sequence[History], roster: Roster, settings: Settings) -> list[Credit]:
    """By student and lab. What is withdrawn earns none, nor do files that good ones followed."""
    teams = teams_by_lab(roster, settings)
    team_names = {team_key(name) for of_lab in teams.values() for name in of_lab}
    students = Students(histories, roster, team_names)
    by_student, by_lab = defaultdict(list), defaultdict(list)
    for history in histories:
        by_student[history.student].append(history)
    for history in histories:
        if history.attempts and not _is_made_good(history, by_student[history.student]):
            by_lab[history.lab].append(history)
    found = [
        credit
        for lab, own in by_lab.items()
        for credit in _credits_for(lab, own, students, teams.get(lab or "", {}))
    ]
    return sorted(_with_owners(found), key=lambda c: (c.student, c.history.lab or "unknown"))


def counting_instead(credits: Sequence[Credit]) -> dict[tuple[str, str | None], History]:
    """For each teammate's work that is passed over, by student and lab: the work that counts."""
    return {(h.student, h.lab): credit.history for credit in credits for h in credit.passed_over}


def teams_by_lab(roster: Roster, settings: Settings) -> dict[str, dict[str, list[Person]]]:
    """For each lab that is done in teams, their members by the team's name."""
    teams: dict[str, dict[str, list[Person]]] = {}
    for lab, column in ((lab, own.teams) for lab, own in settings.labs.items() if own.teams):
        if roster.people and not roster.has_column(column):
            advice = nearest(column, roster.columns) or " Add it to the roster."
            raise CourseError(
                f"{SETTINGS} takes the teams of {lab} from the column {column}, "
                f"which the roster lacks.{advice}"
            )
        teams[lab], spelt = defaultdict(list), dict[str, str]()
        for person in roster.people:
            if key := team_key(name := cell_of(person, column)):
                teams[lab][spelt.setdefault(key, name)].append(person)
    return teams


def _credits_for(
    lab: str | None, histories: list[History], students: Students, teams: dict[str, list[Person]]
) -> list[Credit]:
    matches = students.match(lab, [history.student for history in histories])
    by_key = {team_key(name): name for name in teams}
    by_member = {person: name for name, members in teams.items() for person in members}
    found, work = [], defaultdict(list)
    for history in histories:
        match = matches[history.student]
        origins = [origin for attempt in history.attempts for origin in attempt.origins]
        named = [by_key.get(key) for origin in origins for key in team_keys(origin)]
        if match.person:
            named.append(by_member.get(match.person))
        else:  # a folder may be named after its team
            named.append(by_key.get(team_key(history.student)))
        if team := next(filter(None, named), None):
            work[team].append(history)
        else:
            found.append(Credit(history.student, history, match))
    for team, own in work.items():
        counted = _that_counts(own)
        others = [history for history in own if history is not counted]
        for person in teams[team]:
            student, match = students.match_person(person, lab)
            found.append(Credit(student, counted, _with_any_gap(match, counted), team, others))
    return found


def _with_any_gap(match: Match, work: History) -> Match:
    """A member's id in the LMS that the work came through can only be on the roster."""
    origin = work.counted.origin if work.counted else None
    if match.problem or origin is None or origin.system in (*match.ids, System.NBGRADER):
        return match
    problem = f"The roster has no {origin.system.title()} id for them, so they are in no upload."
    return replace(match, problem=problem)


def _merits(result: Result) -> object:
    """All that a mark depends on, at any points."""
    return {name: exercise.score for name, exercise in result.exercises.items()}, result.written


def _that_counts(histories: list[History]) -> History:
    """The rule for one student's attempts, applied to what each member has that counts."""
    attempts = [(history, history.counted) for history in histories if history.counted]
    picked = [pair for pair in attempts if pair[0].decisions.picked]
    usable = [pair for pair in attempts if pair[1].is_usable]
    graded = [pair for pair in attempts if pair[1].is_graded]
    among = picked or usable or graded or attempts
    latest = [(h, a) for h, a in among if not any(b.was_handed_in_after(a) for _, b in among)]
    return max(latest, key=lambda pair: (pair[1].seen, pair[1].score or 0))[0]


def _with_owners(credits: list[Credit]) -> list[Credit]:
    """Moodle numbers a student anew for each lab. With no roster, only the name stays."""

    def owner(credit: Credit) -> object:
        origin = credit.history.latest_origin(System.MOODLE)
        return credit.match.person or (name_words(origin.name) if origin else credit.student)

    claims = Counter((owner(credit), credit.history.lab) for credit in credits)
    namesakes = {who for (who, _), count in claims.items() if count > 1}
    return [replace(c, owner=c.student if owner(c) in namesakes else owner(c)) for c in credits]


def _is_made_good(history: History, own: list[History]) -> bool:
    if history.lab is not None:
        return False
    readable = (attempt for other in own for attempt in other.attempts if attempt.copies)
    return any(attempt.seen > history.attempts[-1].seen for attempt in readable)
