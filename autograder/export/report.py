"""The pages for staff: report.html, and under report/ each student's attempts and notebooks."""

import os
import shutil
import statistics
import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

from autograder.export.entries import Entry
from autograder.export.explanation import provenance, standing
from autograder.export.feedback import PAGES, adjustments
from autograder.export.similarity import Pair
from autograder.results import Person
from autograder.store.course import Course
from autograder.store.history import Attempt, History
from autograder.store.history_files import NO_LAB, graded_copy, kept_path
from autograder.store.marks import sum_of
from course_utils.files import write_atomically, write_if_changed
from course_utils.harness.catalogue import HIDDEN, all_labs
from course_utils.harness.labs import Case, Lab
from course_utils.harness.outcomes import Status
from course_utils.harness.points import Points
from course_utils.notebook.references import code_reference
from course_utils.notes import NoteKind

REPORT, FOLDER = "report.html", "report"
MAX_CASES_LISTED = 8

_STOPS = {Status.TIMEOUT: "ran out of time", Status.CRASHED: "crashed"}
_BROKEN_CELL = {
    NoteKind.CELL_ERROR,
    NoteKind.CELL_NOT_PYTHON,
    NoteKind.CELL_CUT_DOWN,
    NoteKind.CELL_LEFT_OUT,
}


@dataclass(frozen=True)
class Links:
    """To a student's files, from a page that lies `up` from the course's folder."""

    course: Course
    up: str = ""

    def attempts(self, entry: Entry) -> str:
        return f"{self.up}{FOLDER}/{quote(entry.student)}/index.html#{entry.history.lab or NO_LAB}"

    def feedback(self, entry: Entry) -> str:
        path = self.course.notebook("feedback", entry.history.lab or "", entry.student)
        return self._to(path.with_suffix(".html"))

    def notebook(self, entry: Entry, attempt: Attempt) -> str:
        return f"{self.up}{FOLDER}/{quote(entry.student)}/{_notebook_page(entry, attempt)}"

    def file(self, history: History, attempt: Attempt, name: str) -> str:
        return self._to(kept_path(self.course.root, history, attempt, name))

    def _to(self, path: Path) -> str:
        return self.up + quote(
            os.fsencode(os.path.relpath(path, self.course.root).replace(os.sep, "/"))
        )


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

    @property
    def points(self) -> Points:
        return self.entries[0].marks.points

    @cached_property
    def graded(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.result.graded]

    @cached_property
    def scores(self) -> list[float]:
        return [entry.marks.score or 0 for entry in self.graded]

    @cached_property
    def totals(self) -> list[float]:
        return [entry.marks.total or 0 for entry in self.graded]

    @cached_property
    def to_mark(self) -> dict[str, list[Entry]]:
        """For each written question, those whose answers wait for a person."""
        waiting = {q: [e for e in self.graded if q in e.marks.unmarked] for q in self.lab.questions}
        return {question: entries for question, entries in waiting.items() if entries}

    @cached_property
    def bands(self) -> list[int]:
        """How many scores lie in each tenth of the points. Full marks have a band of their own."""
        shares = (score / (self.points.max_score or 1) for score in self.scores)
        counts = Counter(min(int(10 * share), 10) for share in shares)
        return [counts[band] for band in range(11)]

    def mean_of(self, exercise: str) -> float:
        return statistics.fmean(e.marks.exercises[exercise].score or 0 for e in self.graded)

    def statuses_of(self, exercise: str) -> Counter[Status]:
        return Counter(entry.result.exercises[exercise].status for entry in self.graded)

    @cached_property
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
    def similar(self) -> list[Pair]:
        return _pairs_of(self.entries)

    @property
    def absent(self) -> list[Person]:
        present = {entry.match.person for entry in self.entries}
        return [person for person in self.roster if person not in present]


def write_report(course: Course, entries: list[Entry], roster: list[Person]) -> None:
    """A student who has no mark any more loses their pages."""
    by_student = defaultdict(list)
    for entry in entries:
        by_student[entry.student].append(entry)
    for own in by_student.values():
        _write_student_pages(course, own)
    for folder in list((course.root / FOLDER).glob("*/")):
        if folder.name not in by_student:
            shutil.rmtree(folder)
    for lab in all_labs().values():
        _write_similar_page(course, lab, [entry for entry in entries if entry.lab is lab])
    write_atomically(course.root / REPORT, class_report(entries, roster, Links(course)))


def class_report(entries: list[Entry], roster: list[Person], links: Links) -> str:
    labs = [
        LabSummary(lab, own, roster)
        for lab in all_labs(HIDDEN).values()
        if (own := [entry for entry in entries if entry.result.lab == lab.name])
    ]
    flagged = [(entry, reasons) for entry in entries if (reasons := _reasons_to_look(entry))]
    flagged.sort(key=lambda pair: (pair[0].result.graded, not pair[0].match.problem))
    page = PAGES.get_template("report.html")
    return page.render(
        labs=labs, flagged=flagged, links=links, statistics=statistics, sum_of=sum_of
    )


def _write_student_pages(course: Course, entries: list[Entry]) -> None:
    folder, links = course.root / FOLDER / entries[0].student, Links(course, up="../../")
    words: dict[str, object] = {
        "standing": standing,
        "provenance": provenance,
        "reasons": _reasons_to_look,
    }
    words["adjustments"] = adjustments
    page = PAGES.get_template("student.html").render(entries=entries, links=links, **words)
    write_if_changed(folder / "index.html", page)
    present = {path.name for path in folder.iterdir()} - {"index.html"}
    for entry in entries:
        for attempt in (attempt for attempt in entry.history.attempts if attempt.copies):
            if (name := _notebook_page(entry, attempt)) in present:
                present.remove(name)
                continue
            notebook = graded_copy(course.root, entry.history, attempt)
            shown = {"entry": entry, "attempt": attempt, "notebook": notebook, "links": links}
            write_atomically(folder / name, PAGES.get_template("notebook.html").render(**shown))
    for name in present:
        (folder / name).unlink()


def _write_similar_page(course: Course, lab: Lab, entries: list[Entry]) -> None:
    results = {entry.history.student: entry.result for entry in entries}

    def code(student: str | None, exercise: str) -> str:
        if student is None:
            return code_reference(lab.module, exercise).source
        return results[student].exercises[exercise].code

    path = course.root / FOLDER / f"{lab.name}-similar.html"
    if pairs := _pairs_of(entries):
        write_if_changed(
            path, PAGES.get_template("similar.html").render(lab=lab, pairs=pairs, code=code)
        )
    else:
        path.unlink(missing_ok=True)


def _pairs_of(entries: list[Entry]) -> list[Pair]:
    """Those between students first, and the likest of those first."""
    pairs = dict.fromkeys(pair for entry in entries for pair in entry.similar)
    return sorted(pairs, key=lambda pair: (pair.other is None, -pair.share))


def _notebook_page(entry: Entry, attempt: Attempt) -> str:
    """Its name has all that its content depends on, so it is written only once."""
    history, copy = entry.history, attempt.verdicts.copy if attempt.verdicts else 0
    teammate = f"-{zlib.crc32(history.student.encode()):x}" * (history.student != entry.student)
    return f"{history.lab}-{attempt.number}-{copy}{teammate}.html"


def _reasons_to_look(entry: Entry) -> list[str]:
    result, notes = entry.result, entry.result.notes
    # A broken cell is everyday, unless it may have cost marks.
    if result.graded and all(mark.score == mark.max_score for mark in result.exercises.values()):
        notes = [note for note in notes if note.kind not in _BROKEN_CELL]
    notes = notes + entry.remarks
    stopped = [
        f"{n} {_STOPS[e.status]}." for n, e in result.exercises.items() if e.status in _STOPS
    ]
    return list(filter(None, [entry.match.problem, *map(str, notes), *stopped]))
