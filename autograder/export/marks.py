"""The mark of each submission, and whose it is in the LMS. Every export starts from these."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nbgrader.api import Gradebook

from autograder.results import Origin, Person, Result, not_graded
from autograder.store.course import Course
from autograder.store.gradebook import Marks, read_marks, sum_of
from autograder.store.result_files import all_results
from autograder.store.students import course_roster, read_origins
from course_utils.errors import CourseError
from course_utils.harness.labs import Lab, all_labs
from course_utils.notes import notes_on


@dataclass(frozen=True)
class Match:
    """A submission goes back to each LMS for which it has an id."""

    person: Person | None = None  # on the roster
    origin: Origin | None = None
    canvas_id: str = ""
    moodle_id: str = ""
    problem: str = ""

    @property
    def name(self) -> str:
        return next((who.name for who in (self.person, self.origin) if who and who.name), "")


@dataclass(frozen=True)
class Entry:
    """All that the course knows about one submission."""

    result: Result
    marks: Marks
    match: Match

    @property
    def lab(self) -> Lab | None:
        return all_labs().get(self.result.lab or "")

    @property
    def score(self) -> float | None:
        """The exercises' points, with any that a person has set."""
        return sum_of(self.marks.exercises)

    @property
    def total(self) -> float | None:
        """The mark for an LMS: exercises and marked written answers, less any late penalty."""
        if self.score is None:
            return None
        written = sum(mark.score or 0 for mark in self.marks.questions.values())
        return round(max(self.score + written - self.marks.late_penalty, 0), 2)

    @property
    def awaits_marking(self) -> bool:
        return any(mark.score is None for mark in self.marks.questions.values())

    @property
    def is_late(self) -> bool:
        return self.marks.is_late or bool(self.match.origin and self.match.origin.late)


def read_entries(course: Course, gradebook: Gradebook) -> list[Entry]:
    results, origins = all_results(course.root), read_origins(course.root)
    roster = course_roster(course)
    matches = {
        lab: match_students(
            {r.student: origins.get((r.student, lab)) for r in results if r.lab == lab}, roster
        )
        for lab in {result.lab for result in results}
    }
    return [Entry(*_with_marks(gradebook, r), matches[r.lab][r.student]) for r in results]


def match_students(origins: dict[str, Origin | None], roster: Sequence[Person]) -> dict[str, Match]:
    """For the students of one lab, each with the origin of their files if they have one."""
    matches = {student: _match(student, origin, roster) for student, origin in origins.items()}
    claims = Counter(claim for match in matches.values() for claim in _claims(match))
    for student, match in matches.items():
        if any(claims[claim] > 1 for claim in _claims(match)):
            problem = f"Another submission also seems to be by {match.person or match.name}."
            problem += " `compile-grader forget` withdraws one."
            matches[student] = replace(match, canvas_id="", moodle_id="", problem=problem)
    return matches


def _with_marks(gradebook: Gradebook, result: Result) -> tuple[Result, Marks]:
    try:
        return result, read_marks(gradebook, result)
    except CourseError as error:
        return not_graded(result.student, result.lab, notes_on(error)), Marks()


def _match(student: str, origin: Origin | None, roster: Sequence[Person]) -> Match:
    if origin is None:
        found = [p for p in roster if student.casefold() in _logins(p)]
        found = found or [p for p in roster if p.name and _words(p.name) == _words(student)]
        if len(found) == 1:
            return Match(found[0], None, found[0].canvas_id, found[0].moodle_id)
        return Match(problem=_trouble(found) if roster else "")
    if not origin.id:
        return Match(origin=origin, problem="The download is anonymous, and has no id for a mark.")
    ids = {f"{origin.system}_id": origin.id}
    found = [p for p in roster if getattr(p, f"{origin.system}_id") == origin.id]
    # For a team, Moodle puts the group's number where a participant's would be.
    if origin.system == "moodle" and found and _disagrees(found[0].name, origin.name):
        return Match(origin=origin, problem=f"The roster gives this number to {found[0]}.")
    if not found and (origin.system == "moodle" or not any(p.canvas_id for p in roster)):
        found = [p for p in roster if _letters(p.name) == _letters(origin.name) != []]
    problem = _trouble(found) if roster and len(found) != 1 else ""
    return Match(found[0] if len(found) == 1 else None, origin, problem=problem, **ids)


def _trouble(found: list[Person]) -> str:
    return f"This could be {' or '.join(map(str, found))}." if found else "Not on the roster."


def _claims(match: Match) -> list[tuple[str, str]]:
    ids = ("canvas", match.canvas_id), ("moodle", match.moodle_id)
    return [claim for claim in ids if claim[1]]


def _logins(person: Person) -> set[str]:
    logins = {login.casefold() for login in (*person.logins, person.canvas_id) if login}
    return logins | {login.partition("@")[0] for login in logins}


def _disagrees(listed: str, given: str) -> bool:
    return bool(listed) and _letters(listed) != _letters(given)


def _words(name: str) -> list[str]:
    """The same for "Doe, Jane", "Jane Doe" and "jane_doe"."""
    return sorted(re.findall(r"[^\W_]+", name.casefold()))


def _letters(name: str) -> list[str]:
    """An LMS drops punctuation from a name, and Canvas its spaces too."""
    return sorted("".join(_words(name)))
