"""A mark, with what is known only once the class is compared. Every export starts from these."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from autograder.export.copies import Group, groups_in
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
    similar: Sequence[Group] = ()  # the groups that this student's answers are in

    @property
    def remarks(self) -> list[Note]:
        """What shows only as a flag, and in the report."""
        is_over = (self.total or 0) > self.points.with_extra_credit
        unusual = {NoteKind.UNTOUCHED: self.is_untouched, NoteKind.OVER_MAXIMUM: is_over}
        return [Note(kind) for kind, applies in unusual.items() if applies]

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
        kinds += [NoteKind.SIMILAR] * bool(self.similar)
        return [kind.name.lower() for kind in FLAGS if kind in kinds]


def entries_of(marks: Sequence[Mark], root: Path) -> list[Entry]:
    similar = defaultdict(list)
    for group in (group for lab in all_labs() for group in groups_in(root, lab, marks)):
        for mark in (mark for member in group.members.values() for mark in member.marks):
            similar[mark].append(group)
    return [
        Entry(
            **{field.name: getattr(mark, field.name) for field in fields(mark)},
            similar=similar[mark],
        )
        for mark in marks
    ]


def groups_of(entries: Sequence[Entry]) -> list[Group]:
    """By lab, and the largest first."""
    groups = dict.fromkeys(group for entry in entries for group in entry.similar)
    return sorted(groups, key=lambda group: (group.lab, -len(group.members), -len(group.matches)))
