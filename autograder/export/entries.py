"""A mark, with what is known only once the class is compared. Every export starts from these."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from autograder.export.similarity import Pair, similar_pairs
from autograder.store.marks import HoldKind, Mark
from course_utils.harness.catalogue import all_labs
from course_utils.notebook.notes import Note, NoteKind

# Each is the name of a kind of note or of hold. docs/formats.md describes them.
FLAGS = (
    NoteKind.TAMPERING,
    NoteKind.SIMILAR,
    NoteKind.UNTOUCHED,
    HoldKind.LATER_ATTEMPT,
    HoldKind.UNSURE_ORDER,
    HoldKind.CHANGED_AFTER_MARKING,
    NoteKind.OVER_MAXIMUM,
    HoldKind.TEAM_HAS_SEVERAL,
    HoldKind.TIME_UNKNOWN,
)


@dataclass(frozen=True, eq=False)
class Entry(Mark):
    similar: Sequence[Pair] = ()  # the pairs that this student's answers are in

    @property
    def remarks(self) -> list[Note]:
        """What shows only as a flag, and in the report."""
        others = defaultdict(list)
        for pair in self.similar:
            other = pair.other if pair.student == self.result.student else pair.student
            others[pair.exercise].append(f"{other}'s" if other else "the reference")
        similar = [Note(NoteKind.SIMILAR, name=n, other=" and ".join(o)) for n, o in others.items()]
        is_over = (self.total or 0) > self.points.with_extra_credit
        unusual = {NoteKind.UNTOUCHED: self.is_untouched, NoteKind.OVER_MAXIMUM: is_over}
        return [Note(kind) for kind, applies in unusual.items() if applies] + similar

    @property
    def max_score(self) -> float | None:
        return self.points.max_score if self.lab else None

    @property
    def max_total(self) -> float | None:
        return self.points.max_total if self.lab else None

    @property
    def is_late(self) -> bool:
        """Where the time is known, it has the last word."""
        if self.tally and self.work.deadline and self.tally.days_late is not None:
            return self.tally.days_late > 0
        return bool(self.counted and self.counted.origin and self.counted.origin.late)

    @property
    def is_untouched(self) -> bool:
        tried = (
            not self.counted or self.counted.tries_exercises or any(self.result.written.values())
        )
        return self.result.graded and not tried

    @property
    def flags(self) -> list[str]:
        kinds = [*self.held, *(note.kind for note in self.result.notes + self.remarks)]
        return [kind.name.lower() for kind in FLAGS if kind in kinds]


def entries_of(marks: Sequence[Mark], root: Path) -> list[Entry]:
    similar = _similar(marks, root / ".similar")
    return [
        Entry(
            **{field.name: getattr(mark, field.name) for field in fields(mark)},
            similar=similar[mark.result.student, mark.lab] if mark.tally else [],
        )
        for mark in marks
    ]


def _similar(marks: Sequence[Mark], cache: Path) -> dict[tuple[str, str | None], list[Pair]]:
    """By the id that the work is filed under, so that a team is not compared with itself."""
    found: dict[tuple[str, str | None], list[Pair]] = defaultdict(list)
    for name, lab in all_labs().items():
        results = [mark.result for mark in marks if mark.lab == name and mark.tally]
        answers = {r.student: {n: e.code for n, e in r.exercises.items()} for r in results}
        for pair in similar_pairs(lab, answers, cache) if answers else []:
            for student in filter(None, (pair.student, pair.other)):
                found[student, name].append(pair)
    return found
