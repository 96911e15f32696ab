"""One student's mark for one lab, and whose it is in the LMS. Every export starts from these."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from autograder.export.similarity import Pair, similar_pairs
from autograder.intake.roster import Roster
from autograder.results import Result
from autograder.store.course import Course
from autograder.store.credits import Credit, credits_of
from autograder.store.history import History
from autograder.store.marks import Marks, with_all_notes
from autograder.store.students import Match
from course_utils.harness.catalogue import all_labs
from course_utils.harness.labs import Lab
from course_utils.notes import Note, NoteKind

# Each of these kinds of note sets a flag of its name. docs/formats.md describes them.
FLAGS = (
    NoteKind.TAMPERING,
    NoteKind.SIMILAR,
    NoteKind.UNTOUCHED,
    NoteKind.LATER_ATTEMPT,
    NoteKind.UNSURE_ORDER,
    NoteKind.CHANGED_AFTER_MARKING,
    NoteKind.OVER_MAXIMUM,
    NoteKind.TEAM_HAS_SEVERAL,
    NoteKind.TIME_UNKNOWN,
)


@dataclass(frozen=True)
class Entry:
    credit: Credit
    marks: Marks
    similar: Sequence[Pair] = ()  # the pairs that this student's answers are in

    @property
    def student(self) -> str:
        return self.credit.student

    @property
    def match(self) -> Match:
        return self.credit.match

    @cached_property
    def history(self) -> History:
        """At the course's points. In a team, it is that of whoever handed the work in."""
        return self.credit.history.out_of(self.marks.points)

    @cached_property
    def result(self) -> Result:
        result = with_all_notes(self.credit.history, self.marks)
        is_in_doubt = self.marks.days_late is None and self.is_late
        notes = result.notes + self.credit.doubts + [Note(NoteKind.TIME_UNKNOWN)] * is_in_doubt
        return replace(result, student=self.student, notes=notes)

    @property
    def for_the_whole_team(self) -> "Entry":
        """Without what is one member's own business."""
        marks = replace(self.marks, late_penalty=0, days_late=0, free_days=0, override=None)
        return Entry(replace(self.credit, student=self.credit.team), marks)

    @property
    def remarks(self) -> list[Note]:
        """What shows only as a flag, and in the report."""
        others = defaultdict(list)
        for pair in self.similar:
            other = pair.other if pair.student == self.history.student else pair.student
            others[pair.exercise].append(f"{other}'s" if other else "the reference")
        similar = [Note(NoteKind.SIMILAR, name=n, other=" and ".join(o)) for n, o in others.items()]
        return [Note(NoteKind.UNTOUCHED)] * self.is_untouched + similar

    @property
    def lab(self) -> Lab | None:
        return all_labs().get(self.history.lab or "")

    @property
    def max_score(self) -> float | None:
        return self.marks.points.max_score if self.lab else None

    @property
    def max_total(self) -> float | None:
        return self.marks.points.max_total if self.lab else None

    @property
    def is_late(self) -> bool:
        """Where the time is known, it has the last word."""
        counted = self.history.counted
        is_known = self.history.decisions.dates.due and self.history.handed_in(counted)
        says_the_lms = not is_known and counted and counted.origin and counted.origin.late
        return bool(self.marks.days_late or says_the_lms)

    @property
    def is_untouched(self) -> bool:
        counted = self.history.counted
        tried = not counted or counted.tries_exercises or any(self.result.written.values())
        return self.result.graded and not tried

    @property
    def flags(self) -> list[str]:
        kinds = [note.kind for note in self.result.notes + self.remarks]
        return [kind.name.lower() for kind in FLAGS if kind in kinds]


def entries_of(course: Course, histories: list[History], roster: Roster) -> list[Entry]:
    credits = credits_of(histories, roster, course.settings)
    works = {(c.history.student, c.history.lab): c.history for c in credits}
    similar = _similar(course, list(works.values()))
    return [
        Entry(credit, marks, similar[credit.history.student, credit.history.lab])
        for credit, marks in zip(credits, course.marks_for(credits), strict=True)
    ]


def _similar(course: Course, histories: list[History]) -> dict[tuple[str, str | None], list[Pair]]:
    found: dict[tuple[str, str | None], list[Pair]] = defaultdict(list)
    for name, lab in all_labs().items():
        results = [history.result for history in histories if history.lab == name]
        answers = {
            r.student: {n: e.code for n, e in r.exercises.items()} for r in results if r.graded
        }
        for pair in similar_pairs(lab, answers, course.root / ".similar") if answers else []:
            for student in filter(None, (pair.student, pair.other)):
                found[student, name].append(pair)
    return found
