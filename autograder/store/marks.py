"""The one function that makes a mark. Every table, page and upload goes by it."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from autograder.results import Result
from autograder.store.history import ByHand, History
from course_utils.notes import Note, NoteKind

# As in nbgrader: from a student, their points and how many seconds they were late.
LatePolicy = Callable[[str, float, float], float | None]


@dataclass(frozen=True)
class Mark:
    score: float | None  # None until a person has marked a written answer
    max_score: float
    by_hand: bool
    comment: str
    is_outdated: bool = False  # the person gave it to an answer that has changed since


@dataclass(frozen=True)
class Marks:
    """Empty for a submission that is not graded."""

    exercises: dict[str, Mark] = field(default_factory=dict)
    questions: dict[str, Mark] = field(default_factory=dict)
    late_penalty: float = 0
    is_late: bool = False

    @property
    def all(self) -> dict[str, Mark]:
        return self.exercises | self.questions

    @property
    def score(self) -> float | None:
        """The exercises' points, with any that a person has set."""
        return sum_of(self.exercises)

    @property
    def total(self) -> float | None:
        """The final mark. An unmarked answer counts as 0."""
        earned = sum(mark.score or 0 for mark in self.all.values())
        return round(max(earned - self.late_penalty, 0), 2) if self.exercises else None

    @property
    def max_total(self) -> float:
        return sum(mark.max_score for mark in self.all.values())

    @property
    def unmarked(self) -> list[str]:
        return [name for name, mark in self.questions.items() if mark.score is None]


def marks_of(history: History, questions: dict[str, int], late_policy: LatePolicy) -> Marks:
    """From the verdicts on the attempt that counts, and what people have decided."""
    result, decisions = history.result, history.decisions
    if not result.graded:
        return Marks()
    automatic = automatic_scores(result)

    def mark(name: str, max_score: float) -> Mark:
        given = decisions.by_hand.get(name, ByHand())
        by_hand = given.score is not None
        score = given.score if by_hand else automatic[name]
        if score is not None:
            score = round(score + (given.extra_credit or 0), 2)
        is_outdated = by_hand and given.answer not in ("", answer_digest(result, name))
        return Mark(score, max_score, by_hand, given.comment or "", is_outdated)

    marks = Marks(
        exercises={name: mark(name, each.max_score) for name, each in result.exercises.items()},
        questions={name: mark(name, points) for name, points in questions.items()},
    )
    if not (seconds := history.seconds_late(history.counted)):
        return marks
    earned = marks.total or 0
    penalty = late_policy(history.student, earned, seconds) or 0
    return replace(marks, late_penalty=min(max(penalty, 0), earned), is_late=True)


def with_all_notes(history: History, marks: Marks) -> Result:
    """The result that counts, with the notes that its history and its marks give rise to."""
    outdated = [name for name, mark in marks.all.items() if mark.is_outdated]
    notes = history.doubts + [Note(NoteKind.CHANGED_AFTER_MARKING, name=name) for name in outdated]
    if (marks.total or 0) > marks.max_total:
        notes.append(Note(NoteKind.OVER_MAXIMUM))
    return replace(history.result, notes=history.result.notes + notes)


def automatic_scores(result: Result) -> dict[str, float | None]:
    """An untouched question earns 0. Any other waits for a person."""
    exercises = {name: exercise.score for name, exercise in result.exercises.items()}
    return exercises | {name: 0 if result.is_untouched(name) else None for name in result.written}


def answer_digest(result: Result, name: str) -> str:
    """It is empty if the answer is not known."""
    digest = hashlib.sha256(ascii(result.answers.get(name)).encode()).hexdigest()[:16]
    return digest if result.graded else ""


def sum_of(marks: dict[str, Mark]) -> float | None:
    """The sum, or None if there are no marks or one is still to be given."""
    scores = [mark.score for mark in marks.values() if mark.score is not None]
    return round(sum(scores), 2) if marks and len(scores) == len(marks) else None
