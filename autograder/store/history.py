"""All that a course knows of one student's work on one lab, and the rule for which attempt counts.

**The latest usable attempt counts, unless the instructor has picked another.**
"""

from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property

from autograder.results import File, Origin, Result, System, not_graded, scaled
from course_utils.harness.points import Points
from course_utils.notes import Note, NoteKind, as_sentences


@dataclass(frozen=True)
class KeptFile:
    name: str
    digest: str  # empty if the course has no copy
    origin: Origin | None = None

    def is_same_as(self, file: File) -> bool:
        """The same bytes are another file only if a system says that they were handed in anew."""
        if self.digest != file.digest or file.origin is None:
            return self.digest == file.digest
        return self.origin is not None and _hand_in(self.origin) == _hand_in(file.origin)


@dataclass(frozen=True)
class Attempt:
    """Files as they were received. Only `verdicts` ever changes."""

    number: int  # in the order that the course first saw them
    seen: datetime
    files: list[KeptFile]
    copies: list[str]  # the files to grade. With none, `notes` says why
    notes: list[Note]
    tries_exercises: bool
    in_submitted: bool = False  # it was found in the course's own submitted/
    from_format_1: bool = False  # so the files that came with the graded copy are not known
    may_repeat_format_1: bool = False  # it has the file of such an attempt, and others too
    verdicts: Result | None = None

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

    @property
    def score(self) -> float | None:
        return self.verdicts.score if self.verdicts and self.is_graded else None

    @property
    def graded_digest(self) -> str | None:
        if self.verdicts is None or not self.is_graded:
            return None
        return next(
            file.digest for file in self.files if file.name == self.copies[self.verdicts.copy]
        )

    @property
    def why_unusable(self) -> list[Note]:
        if self.is_graded:
            return [] if self.tries_exercises else [Note(NoteKind.NO_EXERCISE_TRIED)]
        if self.verdicts is not None:  # the grader failed on it
            return self.verdicts.notes
        return [Note(NoteKind.NOT_RUN_YET)] if self.copies else self.notes

    def was_handed_in_after(self, other: "Attempt") -> bool:
        """Whether an upload id or a time says so. Those of two systems cannot be compared."""
        own, its = self.origin, other.origin
        return bool(own and its and own.system is its.system and own.position > its.position)


@dataclass(frozen=True)
class ByHand:
    """What a person gave one answer in formgrader."""

    score: float | None = None
    extra_credit: float | None = None
    comment: str | None = None
    answer: str = field(default="", compare=False)  # a digest of the answer that they marked
    out_of: float | None = field(default=None, compare=False)  # what it was worth then

    def score_out_of(self, points: float) -> float | None:
        if self.score is None or self.out_of in (None, points):
            return self.score
        return scaled(self.score, self.out_of or 0, points)

    def or_as_first_given(self, stored: "ByHand") -> "ByHand":
        """With the stored score in place of this one, if this is only that at other points."""
        if stored.out_of is None or self.score != stored.score_out_of(self.out_of or 0):
            return self
        return (
            self if self.score is None else replace(self, score=stored.score, out_of=stored.out_of)
        )


@dataclass(frozen=True)
class Dates:
    """As nbgrader has them, in UTC."""

    due: datetime | None = None
    extension: timedelta | None = None
    handed_in: datetime | None = None  # only if a person has set it
    lms_zone: str | None = None  # from course.json


@dataclass(frozen=True)
class Decisions:
    """What people have decided. `by_hand` and `dates` are copies of what the gradebook has."""

    picked: int | None = None  # an attempt's number
    picked_among: int = 0  # how many attempts there were then
    withdrawn: list[int] = field(default_factory=list)
    by_hand: dict[str, ByHand] = field(default_factory=dict)
    dates: Dates = Dates()
    row: str = ""  # the id of the gradebook's row that those two were copied from
    shown: int | None = None  # the attempt that formgrader shows
    shown_digest: str = ""


@dataclass(frozen=True)
class History:
    student: str
    lab: str | None
    received: list[Attempt] = field(default_factory=list)
    decisions: Decisions = field(default_factory=Decisions)

    @cached_property
    def held(self) -> list[Attempt]:
        """Without those that `forget` has withdrawn."""
        return [each for each in self.received if each.number not in self.decisions.withdrawn]

    @cached_property
    def attempts(self) -> list[Attempt]:
        """Format 1 kept the best copy of a hand-in. If it is the best again, nothing is new."""
        old = {file.digest for each in self.held if each.from_format_1 for file in each.files}
        return [a for a in self.held if not (a.may_repeat_format_1 and a.graded_digest in old)]

    @cached_property
    def counted(self) -> Attempt | None:
        """If none is usable, an untouched one earns its 0, or else the latest gives a cause."""
        picked = [each for each in self.attempts if each.number == self.decisions.picked]
        usable = [each for each in self.attempts if each.is_usable]
        graded = [each for each in self.attempts if each.is_graded]
        return latest(picked or usable or graded or self.attempts)

    @property
    def result(self) -> Result:
        if self.counted and self.counted.verdicts:
            return self.counted.verdicts
        return not_graded(self.student, self.lab, self.counted.why_unusable if self.counted else [])

    @property
    def doubts(self) -> list[Note]:
        """Why a person may want another attempt to count. A pick settles all that came before."""
        counted, notes = self.counted, []
        if counted is None or not counted.is_graded:
            return []
        usable = [each for each in self.attempts if each.is_usable]
        # Only the order of seeing tells these apart.
        contenders = [] if self.decisions.picked else _not_superseded(usable)
        unsettled = [a for a in self.attempts if a.number > self.decisions.picked_among]
        for other in (attempt for attempt in unsettled if attempt is not counted):
            if latest([*usable, counted, other]) is other:
                cause = as_sentences(other.why_unusable or [Note(NoteKind.ANOTHER_WAS_PICKED)])
                numbers = {"counted": counted.number, "later": other.number}
                notes.append(Note(NoteKind.LATER_ATTEMPT, cause=cause, **numbers))
            elif other in contenders and self._worth(other) != self._worth(counted):
                numbers = {"counted": counted.number, "other": other.number}
                worth = {"worth": self._worth(counted), "other_worth": self._worth(other)}
                notes.append(Note(NoteKind.UNSURE_ORDER, **numbers, **worth))
        return notes

    def out_of(self, points: Points) -> "History":
        """For showing: with each attempt's verdicts at these points."""
        received = [
            replace(a, verdicts=a.verdicts and a.verdicts.out_of(points)) for a in self.received
        ]
        return replace(self, received=received)

    def handed_in(self, attempt: Attempt | None) -> datetime | None:
        origin, dates = attempt.origin if attempt else None, self.decisions.dates
        return dates.handed_in or (origin.in_utc(dates.lms_zone) if origin else None)

    def seconds_late(self, attempt: Attempt | None) -> float:
        dates, time = self.decisions.dates, self.handed_in(attempt)
        if time is None or dates.due is None:
            return 0
        return max((time - dates.due - (dates.extension or timedelta())).total_seconds(), 0)

    def _worth(self, attempt: Attempt) -> str:
        """All that a graded attempt's mark depends on, but for a person's judgement."""
        assert attempt.verdicts
        late = ", late" * bool(self.seconds_late(attempt))
        unwritten = ", no written answer" * ("" in attempt.verdicts.written.values())
        return f"{attempt.score:g} points{unwritten}{late}"

    def attempts_with(self, file: File) -> list[Attempt]:
        return [a for a in self.held if any(kept.is_same_as(file) for kept in a.files)]

    def latest_origin(self, system: System) -> Origin | None:
        """Of the student's last hand-in through that system, whether it counts or not."""
        origins = [origin for attempt in reversed(self.attempts) for origin in attempt.origins]
        own = [origin for origin in origins if origin.system is system]
        return max(own, key=lambda origin: origin.position, default=None)


def latest(attempts: list[Attempt]) -> Attempt | None:
    """By when they were handed in, where that is known, and otherwise by when they were seen."""
    return max(_not_superseded(attempts), key=lambda attempt: attempt.number, default=None)


def _not_superseded(attempts: list[Attempt]) -> list[Attempt]:
    return [a for a in attempts if not any(other.was_handed_in_after(a) for other in attempts)]


def _hand_in(origin: Origin) -> tuple[object, ...]:
    return origin.system, origin.id, origin.position
