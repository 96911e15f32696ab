"""The pages for staff: report.html, and under report/ each student's attempts and notebooks."""

import os
import shlex
import shutil
import statistics
import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

from autograder.export.copies import KIND, Group
from autograder.export.entries import Entry, groups_of
from autograder.export.feedback import render
from autograder.export.summary import counts, held_groups
from autograder.store.course import Course
from autograder.store.history import NO_LAB, Attempt
from autograder.store.history_files import graded_copy, kept_path
from autograder.store.marks import Mark
from autograder.store.tallies import sum_of
from course_utils.files import write_atomically
from course_utils.harness.catalogue import HIDDEN, all_labs
from course_utils.harness.labs import Case, Lab
from course_utils.harness.outcomes import Status
from course_utils.harness.points import Points
from course_utils.notebook.notes import NoteKind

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

    def attempts(self, entry: Mark) -> str:
        return f"{self.up}{FOLDER}/{quote(entry.student)}/index.html#{entry.lab or NO_LAB}"

    def group(self, group: Group) -> str:
        return f"{self.up}{FOLDER}/{_similar_page(group.lab)}#{group.anchor}"

    def feedback(self, entry: Entry) -> str:
        path = self.course.notebook("feedback", entry.lab or "", entry.student)
        return self._to(path.with_suffix(".html"))

    def notebook(self, entry: Entry, attempt: Attempt) -> str:
        return f"{self.up}{FOLDER}/{quote(entry.student)}/{_notebook_page(attempt)}"

    def file(self, attempt: Attempt, name: str) -> str:
        return self._to(kept_path(self.course.root, attempt, name))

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

    @property
    def points(self) -> Points:
        return self.entries[0].points

    @cached_property
    def graded(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.result.graded]

    @cached_property
    def totals(self) -> list[float]:
        return [entry.total for entry in self.graded if entry.total is not None]

    @cached_property
    def bands(self) -> list[int]:
        """How many scores lie in each tenth of the points. Full marks have a band of their own."""
        shares = ((entry.score or 0) / (self.points.max_score or 1) for entry in self.graded)
        counts = Counter(min(int(10 * share), 10) for share in shares)
        return [counts[band] for band in range(11)]

    def mean_of(self, exercise: str) -> float:
        return statistics.fmean(e.exercises[exercise].score or 0 for e in self.graded)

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

    @cached_property
    def similar(self) -> list[Group]:
        """Those that are dealt with are last."""
        return sorted(groups_of(self.entries), key=lambda group: group.dealt_with is not None)


def write_report(course: Course, entries: list[Entry]) -> None:
    """A student who has no mark any more loses their pages."""
    by_student = defaultdict(list)
    for entry in entries:
        by_student[entry.student].append(entry)
    for own in by_student.values():
        _write_student_pages(course, own)
    for folder in list((course.root / FOLDER).glob("*/")):
        if folder.name not in by_student:
            shutil.rmtree(folder)
    summaries = [
        LabSummary(lab, [entry for entry in entries if entry.lab == name])
        for name, lab in all_labs(HIDDEN).items()
    ]
    for summary in summaries:
        _write_similar_page(course, summary)
    page = render(
        "report.html",
        course.zone,
        labs=[summary for summary in summaries if summary.entries],
        entries=entries,
        groups=held_groups(entries),
        copies=[group for group in groups_of(entries) if not group.dealt_with],
        flagged=[(entry, reasons) for entry in entries if (reasons := _reasons_to_look(entry))],
        links=Links(course),
        counts=counts,
        statistics=statistics,
        sum_of=sum_of,
    )
    write_atomically(course.root / REPORT, page)


def _write_student_pages(course: Course, entries: list[Entry]) -> None:
    folder, links = course.root / FOLDER / entries[0].student, Links(course, up="../../")
    page = render(
        "student.html", course.zone, entries=entries, links=links, reasons=_reasons_to_look
    )
    write_atomically(folder / "index.html", page, flush=False)
    present = {path.name for path in folder.iterdir()} - {"index.html"}
    for entry in entries:
        for attempt in (attempt for attempt in entry.work.attempts if attempt.copies):
            if (name := _notebook_page(attempt)) in present:
                present.remove(name)
                continue
            shown = {"entry": entry, "notebook": graded_copy(course.root, attempt), "links": links}
            write_atomically(
                folder / name, render("notebook.html", course.zone, **shown), flush=False
            )
    for name in present:
        (folder / name).unlink()


def _write_similar_page(course: Course, summary: LabSummary) -> None:
    def command(group: Group) -> str:
        students = [member.marks[0].student for member in group.in_order]
        options = "--course", str(course.root), "--lab", group.lab, "--kind", KIND
        return shlex.join(["compile-grader", "accept", *options, *students])

    path = course.root / FOLDER / _similar_page(summary.lab.name)
    if summary.similar:
        shown = {"lab": summary.lab, "groups": summary.similar, "links": Links(course, up="../")}
        write_atomically(path, render("similar.html", course.zone, command=command, **shown))
    else:
        path.unlink(missing_ok=True)


def _similar_page(lab: str) -> str:
    return f"{lab}-similar.html"


def _notebook_page(attempt: Attempt) -> str:
    """Its name has all that its content depends on, so it is written only once."""
    return f"{attempt.lab}-{zlib.crc32(attempt.key.encode()):x}-{attempt.result.copy}.html"


def _reasons_to_look(entry: Entry) -> list[str]:
    """Those that do not hold the mark."""
    result, notes = entry.result, entry.result.notes if entry.tally else []
    # A broken cell is everyday, unless it may have cost marks.
    if all(mark.score == mark.max_score for mark in result.exercises.values()):
        notes = [note for note in notes if note.kind not in _BROKEN_CELL]
    stopped = [
        f"{n} {_STOPS[e.status]}." for n, e in result.exercises.items() if e.status in _STOPS
    ]
    is_a_stranger = entry.work.record.roster is not None and not entry.person.is_listed
    return ["Not on the roster."] * is_a_stranger + [*map(str, notes + entry.remarks), *stopped]
