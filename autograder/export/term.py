"""term.csv and term.html: a row for each student, and a column for each lab."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from autograder.export.entries import Entry
from autograder.export.feedback import render
from autograder.export.report import Links
from autograder.export.tables import as_table
from autograder.store.course import Course
from autograder.store.people import Person

TABLE, PAGE = "term.csv", "term.html"


@dataclass(frozen=True)
class Standing:
    """One student's term so far."""

    student: str
    name: str
    section: str
    entries: dict[str, Entry]  # by lab

    def is_excused(self, lab: str) -> bool:
        return lab in self.entries and self.entries[lab].is_excused

    def mark(self, lab: str) -> float | None:
        return self.entries[lab].total if lab in self.entries else None

    @property
    def total(self) -> float:
        return round(sum(self.mark(lab) or 0 for lab in self.entries), 2)

    @property
    def late_days(self) -> int:
        return sum(entry.days_late or 0 for entry in self.entries.values())

    @property
    def free_days_used(self) -> int:
        return sum(entry.free_days for entry in self.entries.values())

    @property
    def pending(self) -> list[str]:
        """The labs whose marks are not final."""
        return [lab for lab, e in self.entries.items() if e.holds]


@dataclass(frozen=True)
class Term:
    standings: list[Standing]
    max_totals: dict[str, float]  # by lab: those that anyone has handed in

    def max_total(self, standing: Standing | None = None) -> float:
        """Without the labs from which this student is excused."""
        owed = (lab for lab in self.max_totals if not (standing and standing.is_excused(lab)))
        return round(sum(self.max_totals[lab] for lab in owed), 2)

    @cached_property
    def sections(self) -> dict[str, "Term"]:
        own = defaultdict(list)
        for standing in self.standings:
            own[standing.section].append(standing)
        return {section: Term(standings, self.max_totals) for section, standings in own.items()}

    def percent(self, standing: Standing) -> float | None:
        return round(100 * standing.total / most, 1) if (most := self.max_total(standing)) else None

    @property
    def mean_percent(self) -> float | None:
        return _mean([each for each in map(self.percent, self.standings) if each is not None])

    def mean(self, lab: str | None = None) -> float | None:
        """Of one lab, or of the totals. Whoever handed in nothing counts as 0, unless excused."""
        if lab is None:
            return _mean([standing.total for standing in self.standings])
        return _mean([s.mark(lab) or 0 for s in self.standings if not s.is_excused(lab)])


def term_of(entries: list[Entry], people: list[Person]) -> Term:
    """By section and name. Everyone on the roster has a row."""
    by_person: dict[Person, dict[str, Entry]] = {
        person: {} for person in people if person.is_listed
    }
    max_totals = {}
    for entry in sorted(entries, key=lambda entry: entry.lab or ""):
        if entry.lab and (entry.work.parties.has_work or not entry.is_excused):
            by_person.setdefault(entry.person, {})[entry.lab] = entry
            max_totals[entry.lab] = entry.points.max_total
    standings = [Standing(p.label, p.name, p.section, own) for p, own in by_person.items()]
    standings.sort(key=lambda s: (s.section, (s.name or s.student).casefold(), s.student))
    return Term(standings, max_totals)


def term_table(term: Term) -> str:
    last = "late_days", "free_days_used", "total", "max_total", "percent", "pending"
    rows = [
        (
            *(s.student, s.name, s.section, *map(s.mark, term.max_totals)),
            *(s.late_days, s.free_days_used, s.total, term.max_total(s), term.percent(s)),
            " ".join(s.pending),
        )
        for s in term.standings
    ]
    return as_table([("student", "name", "section", *term.max_totals, *last), *rows])


def term_page(term: Term, course: Course) -> str:
    free_days = course.settings.late.free_days if course.settings.late else 0
    return render("term.html", course.zone, term=term, free_days=free_days, links=Links(course))


def _mean(values: list[float]) -> float | None:
    return round(statistics.fmean(values), 1) if values else None
