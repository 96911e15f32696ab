"""Mark a design. Any valid one passes, and earns by what it costs."""

from collections.abc import Callable
from typing import Any

from course_utils.harness.labs import Judge, Numbers, Program
from course_utils.harness.outcomes import Costs


def by_cost(
    cost_of: Callable[[Any, Program], float],
    naive: Callable[..., Any],
    unit: str,
    reference: float = 0,
    prepare: Callable[[Program], Any] = lambda program: None,
) -> Judge:
    """`cost_of` counts what an answer costs on a program, and fails one that is not valid.

    The case pays nothing at the cost of the `naive` answer, and in full at the reference's. The
    grader runs the reference for that. `check` cannot, so a visible case states the figure.
    """

    def try_on(answer: Any, program: Program) -> Numbers:
        naive_cost = cost_of(naive, program)
        return Costs(cost_of(answer, program), naive_cost, reference)._asdict()

    return Judge(try_on, prepare=prepare, unit=unit)
