"""The hidden-test region of a source notebook, for nbgrader's default configuration.

It runs in the student's kernel, beside the references, with no limits of its own.
"""

import importlib
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

from autograder.engine.grader import held_to_reference
from autograder.results import scaled
from course_utils.errors import CourseError
from course_utils.harness.catalogue import HIDDEN, all_labs, lab_of
from course_utils.harness.labs import Case, Exercise
from course_utils.harness.outcomes import Outcome, Outcomes, score
from course_utils.harness.running import run_case
from course_utils.requirements import shortfall


def marks(name: str, seed: int, points: float | None = None) -> float:
    """The points that the caller's answer earns. nbgrader reads a plain float as partial credit."""
    if missing := shortfall(name, _with_hidden_cases(name).requires):
        raise CourseError(missing)
    outcomes = outcomes_beside_reference(name, sys._getframe(1).f_globals, seed)
    exercise = _with_hidden_cases(name)
    earned = float(score(exercise, outcomes))
    return earned if points is None else scaled(earned, exercise.points, points)


def outcomes_beside_reference(name: str, namespace: Mapping[str, Any], seed: int) -> Outcomes:
    cases = _with_hidden_cases(name).cases
    return {case.id: outcome_beside_reference(name, case, namespace, seed) for case in cases}


def outcome_beside_reference(
    name: str, case: Case, namespace: Mapping[str, Any], seed: int
) -> Outcome:
    """Run a case in this process, and hold any numbers that it returns to the reference's."""
    outcome = run_case(name, case, namespace, seed)
    if not outcome.numbers:
        return outcome
    return held_to_reference(case, outcome, _reference_outcome(name, case.id, seed))


@cache
def _reference_outcome(name: str, case_id: str, seed: int) -> Outcome:
    case = next(case for case in _with_hidden_cases(name).cases if case.id == case_id)
    references = vars(importlib.import_module(f"solutions.{lab_of(name).module}"))
    return run_case(name, case, references, seed)


def _with_hidden_cases(name: str) -> Exercise:
    return all_labs(HIDDEN)[lab_of(name).name].exercises[name]
