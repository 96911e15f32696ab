"""Mark a design by what it costs, beside a naive answer and the reference."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from course_utils.harness.expect import expect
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


def all_or_nothing(judge: Judge) -> Judge:
    """A `by_cost` judge that fails a design which costs more than the reference's.

    Hidden cases must then state the reference's cost too.
    """

    def try_on(answer: Any, program: Program) -> Numbers:
        costs = Costs(**judge.try_on(answer, program) or {})
        both = f"It costs {costs.cost:,} {judge.unit}, and the reference {costs.reference:,}."
        expect(costs.cost <= costs.reference, both)
        return costs._asdict()

    return replace(judge, try_on=try_on)
