"""Choose what to ask one student: why a case fails, and what a change to their code would do."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from random import Random

from autograder.engine.definitions import Definition, definitions_of
from autograder.engine.failures import rule_in_full
from autograder.interviews.mutants import Mutant, conditions_dropped, other_changes
from autograder.interviews.witnesses import Sandboxed, Witness
from autograder.results import FailedCase
from course_utils.harness.labs import Exercise
from course_utils.harness.outcomes import Fault

QUESTIONS = 3
TRIES = 4  # for one question: so many conditions, and then so many other changes
CONDITION_WEIGHT = 10  # against 1 for any other change
ROUNDS = 3  # over the exercises, each of which gives at most one question in a round
SEARCH_SECONDS = 120  # for one student. Only very slow code gets this far


@dataclass(frozen=True)
class WhyItFails:
    exercise: str
    failure: FailedCase
    rule: str


@dataclass(frozen=True)
class WhatIf:
    exercise: str
    definition: Definition
    mutant: Mutant
    witness: Witness
    rule: str


Question = WhyItFails | WhatIf


def questions_on(work: Sandboxed, exercises: Sequence[Exercise], random: Random) -> list[Question]:
    """One is on a failure, if there is any. More are if too few changes have a witness."""
    attempted = [each for each in exercises if not work.result.is_untouched(each.name)]
    random.shuffle(attempted)
    failures = [q for each in attempted if (q := _on_a_failure(work, each, random))]
    failures.sort(key=lambda question: _is_hard_to_discuss(question.failure))
    searches = [_Search(work, each, random) for each in attempted if work.cases_passed(each)]
    asked = [question.exercise for question in failures[:1]]
    searches = [search for search in searches if search.weight]
    searches.sort(key=lambda s: (s.exercise.name in asked, random.expovariate(s.weight)))
    changes = islice(_in_rounds(searches), QUESTIONS - len(asked))
    chosen: list[Question] = [*failures[:1], *changes, *failures[1:]]
    order = [exercise.name for exercise in exercises]
    return sorted(chosen[:QUESTIONS], key=lambda question: order.index(question.exercise))


def _on_a_failure(work: Sandboxed, exercise: Exercise, random: Random) -> WhyItFails | None:
    if not (failures := work.result.exercises[exercise.name].failures):
        return None
    failure = min(random.sample(failures, len(failures)), key=_is_hard_to_discuss)
    cases = (c for c in exercise.cases if (c.name, c.hidden) == (failure.name, failure.hidden))
    rule = next((rule_in_full(exercise, case) for case in cases), failure.rule)
    return WhyItFails(exercise.name, failure, rule if failure.hint else failure.rule)


def _is_hard_to_discuss(failure: FailedCase) -> tuple[bool, bool, bool]:
    is_general = failure.fault in (Fault.GENERAL, Fault.SYNTAX, Fault.UNDEFINED_NAME)
    return is_general, failure.hidden, failure.fault is Fault.RAISED


class _Search:
    """Tries the mutants of one answer, a few at a time."""

    def __init__(self, work: Sandboxed, exercise: Exercise, random: Random) -> None:
        self._work, self.exercise = work, exercise
        mutants = [
            (definition, mutant)
            for definition in definitions_of(exercise.name, work.notebook)
            if definition.node
            for changes in (conditions_dropped, other_changes)
            for mutant in changes(definition.source, definition.node)
        ]
        random.shuffle(mutants)
        self._conditions = [pair for pair in mutants if pair[1].change.is_of_a_condition]
        self._others = [pair for pair in mutants if not pair[1].change.is_of_a_condition]
        self._found: list[WhatIf] = []  # one that is passed over may do for the next round
        # An answer with more to ask about is likelier to be asked about.
        self.weight = CONDITION_WEIGHT * len(self._conditions) + len(self._others)

    def next_question(self, asked: list[WhatIf], deadline: float) -> WhatIf | None:
        """On a condition, unless each that has a witness only avoids an error."""
        found = self._found = [
            q for q in self._found if not _repeats(q.definition, q.mutant, asked)
        ]
        for untried in (self._conditions, self._others):
            untried[:] = [(d, m) for d, m in untried if not _repeats(d, m, asked)]
            for question in self._witnessed(untried, deadline):
                found.append(question)
                if not any(_drawbacks(question)):
                    break
            if any(not question.witness.only_raises for question in found):
                break
        return min(found, key=_drawbacks, default=None)

    def _witnessed(
        self, untried: list[tuple[Definition, Mutant]], deadline: float
    ) -> Iterator[WhatIf]:
        for _ in range(min(TRIES, len(untried))):
            if time.monotonic() > deadline:
                return
            definition, mutant = untried.pop()
            if witness := self._work.witness(self.exercise, definition, mutant):
                rule = rule_in_full(self.exercise, witness.case)
                yield WhatIf(self.exercise.name, definition, mutant, witness, rule)


def _drawbacks(question: WhatIf) -> tuple[bool, bool, bool]:
    """A wrong result teaches more than an error, and more if it takes a particular program."""
    witness = question.witness
    return witness.only_raises, witness.case.hidden, witness.is_plainest


def _repeats(definition: Definition, mutant: Mutant, asked: list[WhatIf]) -> bool:
    """Two answers may share a helper, or have the same condition."""
    lines = [(each.definition.place, each.mutant.line) for each in asked]
    return (definition.place, mutant.line) in lines or mutant.old in (q.mutant.old for q in asked)


def _in_rounds(searches: list[_Search]) -> Iterator[WhatIf]:
    deadline, asked = time.monotonic() + SEARCH_SECONDS, list[WhatIf]()
    for search in searches * ROUNDS:
        if question := search.next_question(asked, deadline):
            asked.append(question)
            yield question
