"""The hidden-test region of a source notebook, for nbgrader's default configuration.

It runs in the student's kernel, beside the references, with no limits of its own.
"""

import importlib
import sys

from autograder.grading.comparing import held_to_reference
from course_utils.checking.labs import all_labs, lab_of
from course_utils.checking.outcomes import score
from course_utils.checking.running import run_case, run_exercise


def marks(name: str, seed: int) -> float:
    """The points that the caller's answer earns. nbgrader reads a plain float as partial credit."""
    lab = all_labs("autograder.hidden")[lab_of(name).name]
    exercise = lab.exercises[name]
    outcomes = run_exercise(exercise, sys._getframe(1).f_globals, seed)
    references = vars(importlib.import_module(f"solutions.{lab.module}"))
    for case in exercise.cases:
        if outcomes[case.id].numbers:
            expected = run_case(name, case, references, seed)
            outcomes[case.id] = held_to_reference(case, outcomes[case.id], expected)
    return float(score(exercise, outcomes))
