"""term.csv and term.html: a row for each student, and a column for each lab."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from autograder.export.entries import Entry
from autograder.export.feedback import PAGES
from autograder.export.report import Links
from autograder.export.tables import as_table
from autograder.intake.roster import section_of
from autograder.results import Person
from autograder.store.course import Course
from autograder.store.students import label_of
from course_utils.harness.catalogue import all_labs

TABLE, PAGE = "term.csv", "term.html"


@dataclass(frozen=True)
class Standing:
    """One student's term so far."""

    student: str
    name: str
    section: str
    entries: dict[str, Entry]  # by lab

    def mark(self, lab: str) -> float | None:
        return self.entries[lab].marks.total if lab in self.entries else None

    @property
    def total(self) -> float:
        return round(sum(self.mark(lab) or 0 for lab in self.entries), 2)

    @property
    def late_days(self) -> int:
        return sum(entry.marks.days_late or 0 for entry in self.entries.values())

    @property
    def free_days_used(self) -> int:
        return sum(entry.marks.free_days for entry in self.entries.values())

    @property
    def pending(self) -> list[str]:
        """The labs whose marks are not final."""
        return [lab for lab, e in self.entries.items() if e.marks.total is None or e.marks.unmarked]


@dataclass(frozen=True)
class Term:
    standings: list[Standing]
    max_totals: dict[str, float]  # by lab: those that anyone has handed in

    @property
    def max_total(self) -> float:
        return round(sum(self.max_totals.values()), 2)

    @cached_property
    def sections(self) -> dict[str, "Term"]:
        own = defaultdict(list)
        for standing in self.standings:
            own[standing.section].append(standing)
        return {section: Term(standings, self.max_totals) for section, standings in own.items()}

    def percent(self, total: float) -> float | None:
        return round(100 * total / self.max_total, 1) if self.max_total else None

    def mean(self, lab: str | None = None) -> float:
        """Of one lab, or of the totals. Whoever handed in nothing counts as 0."""
        return statistics.fmean((s.mark(lab) or 0) if lab else s.total for s in self.standings)


def term_of(entries: list[Entry], roster: list[Person]) -> Term:
    """By section and name. Everyone on the roster has a row."""
    of_labs = [entry for entry in entries if entry.lab]
    by_owner = defaultdict(list)
    for entry in of_labs:
        by_owner[entry.credit.owner].append(entry)
    standings = [_standing(own) for own in by_owner.values()]
    present = {entry.match.person for entry in of_labs}
    absent = (person for person in roster if person not in present)
    standings += [Standing(label_of(p), p.name, section_of(p), {}) for p in absent]
    standings.sort(key=lambda s: (s.section, (s.name or s.student).casefold(), s.student))
    max_totals = {entry.history.lab: entry.marks.points.max_total for entry in of_labs}
    return Term(standings, {lab: max_totals[lab] for lab in all_labs() if lab in max_totals})


def term_table(term: Term) -> str:
    last = "late_days", "free_days_used", "total", "max_total", "percent", "pending"
    rows = [
        (
            *(s.student, s.name, s.section, *map(s.mark, term.max_totals)),
            *(s.late_days, s.free_days_used, s.total, term.max_total, term.percent(s.total)),
            " ".join(s.pending),
        )
        for s in term.standings
    ]
    return as_table([("student", "name", "section", *term.max_totals, *last), *rows])


def term_page(term: Term, course: Course) -> str:
    free_days = course.settings.late.free_days if course.settings.late else 0
    return PAGES.get_template("term.html").render(
        term=term, free_days=free_days, links=Links(course)
    )


def _standing(entries: list[Entry]) -> Standing:
    entries = sorted(entries, key=lambda entry: entry.history.lab or "")
    first, by_lab = entries[0], {entry.history.lab or "": entry for entry in entries}
    section = section_of(first.match.person) if first.match.person else ""
    return Standing(first.student, first.match.name, section, by_lab)
