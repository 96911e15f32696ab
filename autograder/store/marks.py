"""The one function that makes marks. Every table, page and upload goes by it."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from autograder.results import Result
from autograder.store.credits import Credit
from autograder.store.history import ByHand, History
from autograder.store.settings import LatePolicy, Settings
from course_utils.harness.catalogue import all_labs
from course_utils.harness.points import Points, Worth
from course_utils.notes import Note, NoteKind

# A late penalty as nbgrader gives one: from a student, their points, and the seconds late.
NbgraderPolicy = Callable[[str, float, float], float | None]

_NO_PENALTY = LatePolicy(percent_per_day=0)


@dataclass(frozen=True)
class Mark:
    score: float | None  # None until a person has marked a written answer
    max_score: float
    by_hand: bool
    comment: str
    is_outdated: bool = False  # the person gave it to an answer that has changed since


@dataclass(frozen=True)
class Marks:
    """For a submission that is not graded, it has only the lab's `points`."""

    exercises: dict[str, Mark] = field(default_factory=dict)
    questions: dict[str, Mark] = field(default_factory=dict)
    late_penalty: float = 0
    days_late: int | None = 0  # None if there is a due date, and no time to hold against it
    free_days: int = 0  # those of the days late that cost nothing
    override: float | None = None  # a total that the instructor has set
    points: Points = field(default_factory=Points)

    @property
    def all(self) -> dict[str, Mark]:
        return self.exercises | self.questions

    @property
    def score(self) -> float | None:
        """The exercises' points, with any that a person has set."""
        return sum_of(self.exercises)

    @property
    def earned(self) -> float:
        """An unmarked answer counts as 0."""
        return round(sum(mark.score or 0 for mark in self.all.values()), 2)

    @property
    def total(self) -> float | None:
        """The final mark."""
        if not self.exercises or self.override is not None:
            return self.override
        return round(max(self.earned - self.late_penalty, 0), 2)

    @property
    def unmarked(self) -> list[str]:
        return [name for name, mark in self.questions.items() if mark.score is None]


def marks_for(
    credits: Sequence[Credit], settings: Settings, nbgrader_policy: NbgraderPolicy
) -> list[Marks]:
    """In the order of the credits. Free late days go to the labs that were due first."""
    policy, spent = settings.late or _NO_PENALTY, Counter[object]()

    def marks_of(credit: Credit) -> Marks:
        history, counted = credit.history, credit.history.counted
        lab = all_labs().get(history.lab or "")
        marks = earned_by(history, settings.points(lab) if lab else Points())
        if counted is None or not counted.is_graded:
            return marks
        marks = replace(marks, override=credit.setting(settings.of(history.lab).overrides))
        if history.decisions.dates.due and history.handed_in(counted) is None:
            return replace(marks, days_late=None)
        if not (days := policy.days(seconds := history.seconds_late(counted))):
            return marks
        at_stake = marks.points.max_total or marks.points.with_extra_credit
        free = min(days, policy.free_days - spent[credit.owner])
        saves_points = policy.penalty(days - free, at_stake) < policy.penalty(days, at_stake)
        if not (saves_points and counted.is_usable and marks.override is None):
            free = 0
        spent[credit.owner] += free
        if settings.late:
            penalty = policy.penalty(days - free, at_stake)
        else:
            penalty = max(nbgrader_policy(credit.student, marks.earned, seconds) or 0, 0)
        penalty = min(penalty, marks.earned)
        return replace(marks, late_penalty=penalty, days_late=days, free_days=free)

    in_turn = sorted(credits, key=lambda credit: credit.history.decisions.dates.due or datetime.max)
    found = {id(credit): marks_of(credit) for credit in in_turn}
    return [found[id(credit)] for credit in credits]


def earned_by(history: History, points: Points) -> Marks:
    """From the verdicts on the attempt that counts, and the marks that people have given it."""
    result = history.result
    if not result.graded:
        return Marks(points=points)
    automatic = automatic_scores(result, points)

    def mark(name: str, worth: Worth) -> Mark:
        given = history.decisions.by_hand.get(name, ByHand())
        by_hand = given.score is not None
        score = given.score_out_of(worth.points) if by_hand else automatic.get(name, 0)
        if score is not None and worth.points:
            score = round(score + (given.extra_credit or 0), 2)
        has_changed = by_hand and given.answer not in ("", answer_digest(result, name))
        is_outdated = has_changed and worth.points > 0
        return Mark(score, worth.points, by_hand, given.comment or "", is_outdated)

    return Marks(
        exercises={n: mark(n, worth) for n, worth in points.exercises.items() if n in automatic},
        questions={name: mark(name, worth) for name, worth in points.questions.items()},
        points=points,
    )


def with_all_notes(history: History, marks: Marks) -> Result:
    """The result that counts, at the course's points, with the notes on its history and marks."""
    outdated = [name for name, mark in marks.all.items() if mark.is_outdated]
    history = history.out_of(marks.points)
    notes = history.doubts + [Note(NoteKind.CHANGED_AFTER_MARKING, name=name) for name in outdated]
    if (marks.total or 0) > marks.points.with_extra_credit:
        notes.append(Note(NoteKind.OVER_MAXIMUM))
    marked = [name for name, mark in marks.questions.items() if mark.score is not None]
    settled = [Note(NoteKind.NO_WRITTEN_ANSWER, name=name) for name in marked]
    standing = [note for note in history.result.notes if note not in settled]
    return replace(history.result, notes=standing + notes)


def automatic_scores(result: Result, points: Points) -> dict[str, float | None]:
    """A question that is untouched or dropped earns 0. Any other waits for a person."""
    scores: dict[str, float | None] = {
        name: exercise.score for name, exercise in result.out_of(points).exercises.items()
    }
    for name in result.written:
        is_dropped = name in points.questions and not points.questions[name].points
        scores[name] = 0 if is_dropped or result.is_untouched(name) else None
    return scores


def answer_digest(result: Result, name: str) -> str:
    """It is empty if the answer is not known."""
    digest = hashlib.sha256(ascii(result.answers.get(name)).encode()).hexdigest()[:16]
    return digest if result.graded else ""


def sum_of(marks: dict[str, Mark]) -> float | None:
    """The sum, or None if there are no marks or one is still to be given."""
    scores = [mark.score for mark in marks.values() if mark.score is not None]
    return round(sum(scores), 2) if marks and len(scores) == len(marks) else None
