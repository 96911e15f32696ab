"""The attempts that are filed under one id for one lab."""

from collections.abc import Set
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

from autograder.results import File, Origin, Result, not_graded
from course_utils.notebook.notes import Note, NoteKind

NO_LAB = "unknown"  # in place of its name, for files whose lab cannot be told


@dataclass(frozen=True)
class KeptFile:
    name: str
    digest: str  # empty if the course has no copy
    origin: Origin | None = None

    def is_same_as(self, file: File) -> bool:
        """The same bytes are another file only if a system says that they were handed in anew."""
        if self.digest != file.digest or file.origin is None:
            return self.digest == file.digest
        if self.origin is None:
            return False
        is_newly_late = file.origin.late and not self.origin.late  # Canvas has a new due date
        return _hand_in(self.origin) == _hand_in(file.origin) and not is_newly_late


@dataclass(frozen=True, eq=False)
class Attempt:
    """Files as they were received. Only `verdicts` ever changes."""

    student: str  # the id that it is filed under
    lab: str | None
    number: int  # among those, in the order that the course first saw them
    seen: datetime
    files: list[KeptFile]
    copies: list[str]  # the files to grade. With none, `notes` says why
    notes: list[Note]
    tries_exercises: bool
    in_submitted: bool = False  # it was found in the course's own submitted/
    from_format_1: bool = False  # so the files that came with the graded copy are not known
    may_repeat_format_1: bool = False  # it has the file of such an attempt, and others too
    verdicts: Result | None = None

    @cached_property
    def key(self) -> str:
        """What a decision calls it. It is also its folder's path."""
        return f"{self.student}/{self.lab or NO_LAB}/{self.number}"

    @property
    def origins(self) -> list[Origin]:
        return [file.origin for file in self.files if file.origin]

    @cached_property
    def origin(self) -> Origin | None:
        """That of the last of its files to be handed in."""
        own = [origin for origin in self.origins if origin.system is self.origins[0].system]
        return max(own, key=lambda origin: origin.position, default=None)

    @property
    def is_graded(self) -> bool:
        return self.verdicts is not None and self.verdicts.graded

    @property
    def is_usable(self) -> bool:
        return self.is_graded and self.tries_exercises

    @property
    def awaits_grading(self) -> bool:
        return bool(self.copies) and not self.is_graded

    @cached_property
    def graded_digest(self) -> str | None:
        if self.verdicts is None or not (self.is_graded and self.copies):
            return None
        return next(
            file.digest for file in self.files if file.name == self.copies[self.verdicts.copy]
        )

    @property
    def result(self) -> Result:
        return self.verdicts or not_graded(self.student, self.lab, self.why_unusable)

    @property
    def why_unusable(self) -> list[Note]:
        if self.is_graded:
            return [] if self.tries_exercises else [Note(NoteKind.NO_EXERCISE_TRIED)]
        if self.verdicts is not None:  # the grader failed on it
            return self.verdicts.notes
        return [Note(NoteKind.NOT_RUN_YET)] if self.copies else self.notes


@dataclass(frozen=True)
class History:
    student: str
    lab: str | None
    received: list[Attempt] = field(default_factory=list)
    withdrawn: Set[str] = frozenset()  # the keys of the attempts that `forget` has taken out

    @cached_property
    def standing(self) -> list[Attempt]:
        return [each for each in self.received if each.key not in self.withdrawn]

    @cached_property
    def attempts(self) -> list[Attempt]:
        """Format 1 kept the best copy of a hand-in. If it is the best again, nothing is new."""
        old = {file.digest for each in self.standing if each.from_format_1 for file in each.files}
        return [a for a in self.standing if not (a.may_repeat_format_1 and a.graded_digest in old)]

    @property
    def origins(self) -> list[Origin]:
        return [origin for attempt in self.received for origin in attempt.origins]

    def attempts_with(self, file: File) -> list[Attempt]:
        return [a for a in self.standing if any(kept.is_same_as(file) for kept in a.files)]


def _hand_in(origin: Origin) -> tuple[object, ...]:
    return origin.system, origin.id, origin.position
