"""The record of a case, and the marks that records earn."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import NamedTuple

from course_utils.harness.labs import Case, Exercise, Numbers

SHARE_FOR_KNOWN_PROGRAMS = 0.25
MIN_NEW_PROGRAMS = 3  # one slip in an honest answer often fails a pair of them


class Costs(NamedTuple):
    """The numbers of a case that marks a design."""

    cost: float
    naive: float
    reference: float

    @property
    def credit(self) -> float:
        """Nothing at the naive answer's cost, all at the reference's, and a line between them."""
        if self.cost <= self.reference:
            return 1
        if self.cost >= self.naive:
            return 0
        return (self.naive - self.cost) / (self.naive - self.reference)


class Status(StrEnum):
    """Of a case, or of an exercise. Only an exercise can be `PARTIAL`."""

    PASSED = auto()
    PARTIAL = auto()
    FAILED = auto()
    NOT_ATTEMPTED = auto()
    TIMEOUT = auto()
    CRASHED = auto()


STOPPED = (Status.CRASHED, Status.TIMEOUT)


class Fault(StrEnum):
    """In which way an answer failed a case."""

    CONTRACT = auto()  # it did not do what this case is about, in a way that has no name below
    WRONG_RESULT = auto()
    OTHER_VALUES = auto()  # in the tensors that it returned
    ERROR_NOT_RAISED = auto()
    NOT_REWRITTEN = auto()
    REWRITTEN_TOO_OFTEN = auto()
    WRONG_OPS = auto()  # the graph that it left behaves as before, but has other operations
    GRAPH_VALUES = auto()  # that graph returns other values
    GRAPH_GRADIENTS = auto()
    GRAPH_EFFECTS = auto()  # it writes, draws or shares memory differently
    MISCOMPILE = auto()  # it is malformed, or raises
    RAISED = auto()
    UNDEFINED_NAME = auto()
    SYNTAX = auto()
    GENERAL = auto()  # any case would have shown it, as with a hang or a missing return value


MISCOMPILES = (Fault.GRAPH_VALUES, Fault.GRAPH_GRADIENTS, Fault.GRAPH_EFFECTS, Fault.MISCOMPILE)


@dataclass(frozen=True)
class Outcome:
    """What one case made of one answer. It crosses between processes as JSON."""

    status: Status
    detail: str = ""  # for people only
    inputs: str = ""
    fault: Fault = Fault.CONTRACT  # if it did not pass
    numbers: Numbers = field(default_factory=dict)
    raised: str = ""  # the built-in class of the error, if the answer raised one
    line: str = ""  # the text of the student's last line on the way to it

    @property
    def passed(self) -> bool:
        return self.status == Status.PASSED

    @property
    def hint_applies(self) -> bool:
        """For these faults, the case's hint would mislead."""
        return self.fault not in (Fault.UNDEFINED_NAME, Fault.SYNTAX, Fault.GENERAL)


OUT_OF_MEMORY = Outcome(Status.CRASHED, "It used more memory than is allowed.", fault=Fault.GENERAL)

# An exercise's outcomes by case id.
Outcomes = Mapping[str, Outcome]


def score(exercise: Exercise, outcomes: Outcomes) -> float:
    """The exercise's points, shared out by weight and rounded down to a hundredth."""
    passed = [case for case in exercise.cases if case.id in outcomes and outcomes[case.id].passed]

    def share_passed(kind: str) -> float:
        return _weight(passed, kind) / _weight(exercise.cases, kind) if kind else 1

    def credit(case: Case) -> float:
        return costs.credit if (costs := costs_of(case, outcomes[case.id])) else 1

    paid = sum(c.weight * credit(c) * share_passed(c.judge.pays_after) for c in passed)
    share = paid / sum(case.weight for case in exercise.cases)
    if new_cases_all_failed(exercise, outcomes):
        share = min(share, SHARE_FOR_KNOWN_PROGRAMS)
    return math.floor(round(100 * exercise.points * share, 6)) / 100


def costs_of(case: Case, outcome: Outcome) -> Costs | None:
    return Costs(**outcome.numbers) if case.judge.unit and outcome.numbers else None


def new_cases_all_failed(exercise: Exercise, outcomes: Outcomes) -> list[Case]:
    """Any that show that it does its job, or one side of it, only on programs that it has seen."""
    new = [case for case in exercise.cases if case.is_new and case.judge.pays_by_itself]
    kinds = {case.judge.kind for case in new} - {""}
    groups = [new, *([case for case in new if case.judge.kind == kind] for kind in kinds)]
    for group in (group for group in groups if len(group) >= MIN_NEW_PROGRAMS):
        if not any(case.id in outcomes and outcomes[case.id].passed for case in group):
            return group
    return []


def _weight(cases: list[Case], kind: str) -> float:
    return sum(case.weight for case in cases if case.judge.kind == kind)


def status(exercise: Exercise, outcomes: Outcomes) -> Status:
    seen = {outcome.status for outcome in outcomes.values()}
    for fatal in STOPPED:
        if fatal in seen:
            return fatal
    if Status.NOT_ATTEMPTED in seen and Status.PASSED not in seen:
        return Status.NOT_ATTEMPTED
    earned = score(exercise, outcomes)
    if earned == exercise.points:
        return Status.PASSED
    return Status.PARTIAL if earned else Status.FAILED
