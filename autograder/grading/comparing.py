"""Compare the numbers that a case returned with the reference's on the same case."""

from course_utils.checking.labs import Case
from course_utils.checking.outcomes import Outcome


def held_to_reference(case: Case, outcome: Outcome, reference: Outcome) -> Outcome:
    """A pass stands only if each of its numbers is within the case's margin of the reference's."""
    if not outcome.passed:
        return outcome
    for name, expected in reference.numbers.items():
        actual = outcome.numbers.get(name)
        if actual is None or not abs(actual - expected) <= case.margin * abs(expected):
            return Outcome("failed", f"Its {name} ({actual}) is too far from the reference's.")
    return outcome
