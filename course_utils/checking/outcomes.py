"""The record of a case, and the marks that records earn."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from course_utils.checking.labs import Exercise, Numbers


@dataclass(frozen=True)
class Outcome:
    """What one case made of one answer. It crosses between processes as JSON."""

    status: str  # passed, failed, not_attempted, timeout or crashed
    detail: str = ""
    inputs: str = ""
    hint_applies: bool = True
    numbers: Numbers = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return self.status == "passed"


OUT_OF_MEMORY = Outcome("crashed", "It used more memory than is allowed.", hint_applies=False)

# An exercise's outcomes by case id.
Outcomes = Mapping[str, Outcome]


def score(exercise: Exercise, outcomes: Outcomes) -> float:
    """The exercise's points, shared out by weight and rounded down to a hundredth."""
    passed = [case for case in exercise.cases if case.id in outcomes and outcomes[case.id].passed]
    unlocked = {""} | {case.judge.kind for case in passed}
    earned = sum(case.weight for case in passed if case.judge.pays_after in unlocked)
    share = earned / sum(case.weight for case in exercise.cases)
    return math.floor(round(100 * exercise.points * share, 6)) / 100


def status(exercise: Exercise, outcomes: Outcomes) -> str:
    """passed, partial, failed, not_attempted, timeout or crashed."""
    seen = {outcome.status for outcome in outcomes.values()}
    for fatal in ("crashed", "timeout"):
        if fatal in seen:
            return fatal
    if "not_attempted" in seen and "passed" not in seen:
        return "not_attempted"
    earned = score(exercise, outcomes)
    return "passed" if earned == exercise.points else "partial" if earned else "failed"
