"""One student's mark for one lab, and whose it is in the LMS. Every export starts from these."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from autograder.export.similarity import Pair, similar_pairs
from autograder.intake.roster import Roster
from autograder.results import Result
from autograder.store.course import Course
from autograder.store.history import History
from autograder.store.marks import Marks, with_all_notes
from autograder.store.students import Match, Students
from course_utils.harness.labs import Lab, all_labs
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
)


@dataclass(frozen=True)
class Entry:
    history: History
    marks: Marks
    match: Match
    similar: Sequence[Pair] = ()  # the pairs that this student's answers are in

    @cached_property
    def result(self) -> Result:
        return with_all_notes(self.history, self.marks)

    @property
    def remarks(self) -> list[Note]:
        """What shows only as a flag, and in the report."""
        return [Note(NoteKind.UNTOUCHED)] * self.is_untouched + list(
            map(self._note_on, self.similar)
        )

    def _note_on(self, pair: Pair) -> Note:
        other = pair.other if pair.student == self.history.student else pair.student
        whose = f"{other}'s" if other else "the reference"
        return Note(NoteKind.SIMILAR, name=pair.exercise, other=whose)

    @property
    def lab(self) -> Lab | None:
        return all_labs().get(self.history.lab or "")

    @property
    def max_total(self) -> int | None:
        return self.lab.points + sum(self.lab.questions.values()) if self.lab else None

    @property
    def is_late(self) -> bool:
        origin = self.history.counted and self.history.counted.origin
        return self.marks.is_late or bool(origin and origin.late)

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
    """Without what is withdrawn, and without files of no lab that good ones have followed."""
    by_student, by_lab = defaultdict(list), defaultdict(list)
    for history in histories:
        by_student[history.student].append(history)
    shown = [h for h in histories if h.attempts and not _is_made_good(h, by_student[h.student])]
    for history in shown:
        by_lab[history.lab].append(history.student)
    students = Students(histories, roster)
    matches = {lab: students.match(lab, own) for lab, own in by_lab.items()}
    similar = _similar(course, shown)
    return [
        Entry(h, course.marks_of(h), matches[h.lab][h.student], similar[h.student, h.lab])
        for h in shown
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


def _is_made_good(history: History, own: list[History]) -> bool:
    if history.lab is not None:
        return False
    readable = (attempt for other in own for attempt in other.attempts if attempt.copies)
    return any(attempt.seen > history.attempts[-1].seen for attempt in readable)
