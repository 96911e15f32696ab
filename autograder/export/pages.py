"""Self-contained pages: the feedback on a submission, and the report on the class."""

import statistics
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from jinja2 import Environment, PackageLoader, StrictUndefined

from autograder.export.marks import Entry
from autograder.results import FailedCase, Person, Result
from autograder.store.gradebook import Marks, sum_of
from course_utils.harness.labs import Case, Lab, all_labs
from course_utils.harness.outcomes import Status
from course_utils.harness.report import with_code_spans
from course_utils.notes import NoteKind

PAGES = Environment(
    loader=PackageLoader("autograder.export"), autoescape=True, undefined=StrictUndefined
)
PAGES.filters |= {"points": lambda value: f"{value:g}", "prose": with_code_spans}

REPORT = "report.html"
MAX_CASES_LISTED = 8

_STOPS = {Status.TIMEOUT: "ran out of time", Status.CRASHED: "crashed"}
_BROKEN_CELL = {
    NoteKind.CELL_ERROR,
    NoteKind.CELL_NOT_PYTHON,
    NoteKind.CELL_CUT_DOWN,
    NoteKind.CELL_LEFT_OUT,
}


def feedback_page(result: Result, marks: Marks) -> str:
    page = PAGES.get_template("feedback.html")
    return page.render(result=result, marks=marks, score=sum_of(marks.exercises), grouped=_grouped)


@dataclass(frozen=True)
class OftenFailed:
    exercise: str
    case: Case
    failed: int
    attempted: int


@dataclass(frozen=True)
class LabSummary:
    lab: Lab
    entries: list[Entry]
    roster: list[Person]

    @cached_property
    def graded(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.result.graded]

    @cached_property
    def scores(self) -> list[float]:
        return [entry.score or 0 for entry in self.graded]

    @property
    def bands(self) -> list[int]:
        """How many scores lie in each tenth of the points. Full marks have a band of their own."""
        counts = Counter(min(int(10 * score / self.lab.points), 10) for score in self.scores)
        return [counts[band] for band in range(11)]

    def mean_of(self, exercise: str) -> float:
        return statistics.mean(e.marks.exercises[exercise].score or 0 for e in self.graded)

    def statuses_of(self, exercise: str) -> Counter[Status]:
        return Counter(entry.result.exercises[exercise].status for entry in self.graded)

    @property
    def often_failed(self) -> list[OftenFailed]:
        """The cases that most students failed. Of those with one hint, the worst stands for all."""
        found = []
        for name, exercise in self.lab.exercises.items():
            marks = [entry.result.exercises[name] for entry in self.graded]
            tried = [mark for mark in marks if mark.status != Status.NOT_ATTEMPTED]
            failed = Counter((case.name, case.hidden) for mark in tried for case in mark.failures)
            found += [
                OftenFailed(name, c, failed[c.name, c.hidden], len(tried)) for c in exercise.cases
            ]
        lessons: dict[tuple[str, str], OftenFailed] = {}
        for failure in sorted(found, key=lambda failure: -failure.failed):
            lessons.setdefault((failure.exercise, failure.case.hint), failure)
        return [failure for failure in lessons.values() if failure.failed][:MAX_CASES_LISTED]

    @property
    def absent(self) -> list[Person]:
        present = {entry.match.person for entry in self.entries}
        return [person for person in self.roster if person not in present]


def class_report(entries: list[Entry], roster: list[Person]) -> str:
    labs = [
        LabSummary(lab, own, roster)
        for lab in all_labs("autograder.hidden").values()
        if (own := [entry for entry in entries if entry.result.lab == lab.name])
    ]
    flagged = [(entry, reasons) for entry in entries if (reasons := _reasons_to_look(entry))]
    flagged.sort(key=lambda pair: (pair[0].result.graded, not pair[0].match.problem))
    page = PAGES.get_template("report.html")
    return page.render(labs=labs, flagged=flagged, statistics=statistics, sum_of=sum_of)


def _grouped(failures: list[FailedCase]) -> list[list[FailedCase]]:
    """A case has no hint if the fault is a general one. Cases with the same one go together."""
    groups: dict[object, list[FailedCase]] = {}
    for case in failures:
        groups.setdefault(case if case.hint else case.detail, []).append(case)
    return list(groups.values())


def _reasons_to_look(entry: Entry) -> list[str]:
    result, notes = entry.result, entry.result.notes
    # A broken cell is everyday, unless it may have cost marks.
    if result.graded and all(mark.score == mark.max_score for mark in result.exercises.values()):
        notes = [note for note in notes if note.kind not in _BROKEN_CELL]
    stopped = [
        f"{n} {_STOPS[e.status]}." for n, e in result.exercises.items() if e.status in _STOPS
    ]
    return list(filter(None, [entry.match.problem, *map(str, notes), *stopped]))
