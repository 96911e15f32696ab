"""What each attempt is worth, and which one counts."""

from dataclasses import dataclass
from functools import cached_property

from autograder.results import Result
from autograder.store.decisions import NO_MARK, Commented, Marked
from autograder.store.history import Attempt
from autograder.store.settings import DAY, LatePolicy
from autograder.store.work import Work, answer_digest
from course_utils.harness.points import Points, Worth

_NO_PENALTY = LatePolicy(percent_per_day=0)


@dataclass(frozen=True)
class Score:
    """For one exercise or question."""

    max_score: float
    automatic: float | None  # None for a written answer, which a person marks
    answer: str  # its digest
    marks: list[Marked]  # these two may be for an answer that this one replaced
    comments: list[Commented]

    @property
    def given(self) -> tuple[float | None, float | None]:
        """A person's score and extra credit, as formgrader shows them."""
        given = (mark.given(self.max_score) for mark in self.marks)
        return next((each for each in given if each != NO_MARK), NO_MARK)

    @property
    def comment(self) -> str:
        return "\n".join(dict.fromkeys(each.text for each in reversed(self.comments) if each.text))

    @property
    def is_disputed(self) -> bool:
        """Whether marks differ, and none was given in sight of the others."""
        return len({mark.given(self.max_score) for mark in self.marks}) > 1

    @property
    def is_outdated(self) -> bool:
        """Whether what is given may not be the last word on this very answer."""
        is_for_another = all(mark.answer != self.answer for mark in self.marks)
        return (is_for_another or self.is_disputed) and self.given != NO_MARK and self.max_score > 0

    @property
    def by_hand(self) -> float | None:
        return None if self.is_outdated else self.given[0]

    @property
    def extra_credit(self) -> float:
        return 0 if self.is_outdated or not self.max_score else self.given[1] or 0

    @property
    def score(self) -> float | None:
        score = self.automatic if self.by_hand is None else self.by_hand
        return None if score is None else round(score + self.extra_credit, 2)

    @property
    def awaits_a_person(self) -> bool:
        return self.score is None or self.is_outdated


@dataclass(frozen=True)
class Tally:
    """One graded attempt, for a student who has so many free late days left."""

    work: Work
    attempt: Attempt
    points: Points
    free_days_left: int

    @cached_property
    def result(self) -> Result:
        return self.attempt.result.out_of(self.points)

    @cached_property
    def exercises(self) -> dict[str, Score]:
        graded = {n: e for n, e in self.result.exercises.items() if n in self.points.exercises}
        return {n: self._score(n, self.points.exercises[n], e.score) for n, e in graded.items()}

    @cached_property
    def questions(self) -> dict[str, Score]:
        """One that is untouched or dropped earns 0 with no marking."""

        def automatic(name: str, worth: Worth) -> float | None:
            is_answered = self.result.written.get(name, "") != ""
            return None if is_answered and worth.points else 0

        return {n: self._score(n, w, automatic(n, w)) for n, w in self.points.questions.items()}

    @property
    def scores(self) -> dict[str, Score]:
        return self.exercises | self.questions

    @cached_property
    def earned(self) -> float:
        """So far, and before any penalty."""
        return round(sum(each.score or 0 for each in self.scores.values()), 2)

    @cached_property
    def seconds_late(self) -> float | None:
        return self.work.seconds_late(self.attempt)

    @property
    def days_late(self) -> int | None:
        return None if self.seconds_late is None else self._policy.days(self.seconds_late)

    @cached_property
    def free_days(self) -> int:
        """Those of the days late that cost nothing. None are spent where they save no points."""
        days, cost = self.days_late or 0, self._cost
        free = min(days, self.free_days_left)
        return free if self.attempt.is_usable and cost(days - free) < cost(days) else 0

    @cached_property
    def penalty(self) -> float:
        return self._penalty_on(self.earned)

    @property
    def total(self) -> float:
        return round(self.earned - self.penalty, 2)

    @property
    def at_most(self) -> float:
        """The total if all that is not known or not marked yet turns out well."""
        waiting = (each for each in self.scores.values() if each.awaits_a_person)
        earned = self.earned + sum(each.max_score - (each.score or 0) for each in waiting)
        return round(earned - self._penalty_on(earned), 2)

    @property
    def time_matters(self) -> bool:
        """Whether its time is not known, and lateness could cost it anything."""
        if self.seconds_late is not None or not (self.earned or self.attempt.is_usable):
            return False
        if self.work.record.settings.late:
            return self._cost(days=10**4) > 0
        return self._by_nbgrader(self.earned, 10**4 * DAY.total_seconds()) > 0

    @property
    def _policy(self) -> LatePolicy:
        return self.work.record.settings.late or _NO_PENALTY

    def _cost(self, days: int) -> float:
        return self._policy.penalty(days, self.points.max_total or self.points.with_extra_credit)

    def _penalty_on(self, earned: float) -> float:
        if not (self.seconds_late and self.days_late):
            return 0
        if self.work.record.settings.late:
            return min(self._cost(self.days_late - self.free_days), earned)
        return min(self._by_nbgrader(earned, self.seconds_late), earned)

    def _by_nbgrader(self, earned: float, seconds: float) -> float:
        return max(self.work.record.nbgrader_policy(self.attempt.student, earned, seconds) or 0, 0)

    def _score(self, task: str, worth: Worth, automatic: float | None) -> Score:
        answer = answer_digest(self.result, task)
        marks = self.work.said_of(Marked, task, self.attempt)
        comments = self.work.said_of(Commented, task, self.attempt)
        return Score(worth.points, automatic, answer, marks, comments)


def tallies_of(work: Work, points: Points, free_days_left: int) -> dict[Attempt, Tally]:
    return {a: Tally(work, a, points, free_days_left) for a in work.attempts if a.is_graded}


def that_counts(work: Work, tallies: dict[Attempt, Tally]) -> Attempt | None:
    """The picked attempt, or else the latest or the best usable one.

    The best is the one that may be worth most. If marking it leaves it worth less than another may
    be, that one takes its place. So no answer is marked in vain.
    """
    among = work.usable or list(tallies) or work.attempts
    if work.usable and work.record.settings.counts == "best":
        merits = {a: (tallies[a].at_most, -tallies[a].free_days, tallies[a].total) for a in among}
        among = [attempt for attempt in among if merits[attempt] == max(merits.values())]
    return work.picked or work.latest(among)


def sum_of(scores: dict[str, Score]) -> float | None:
    """None if there are no scores, or one is still to be given."""
    given = [each.score for each in scores.values() if each.score is not None]
    return round(sum(given), 2) if scores and len(given) == len(scores) else None
