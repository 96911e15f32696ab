"""The two names that a lesson's cells use: `check` and `needs`."""

import inspect
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from types import CodeType, FunctionType, TracebackType
from typing import Any

from IPython.display import display

from course_utils.errors import CourseError
from course_utils.harness.catalogue import all_labs, lab_of
from course_utils.harness.labs import Lab
from course_utils.harness.outcomes import Status
from course_utils.harness.points import points_handed_out
from course_utils.harness.report import Report
from course_utils.harness.running import explain, run_case, run_exercise, unwritten
from course_utils.headless import is_headless
from course_utils.requirements import Requirement, shortfall


class CellError(Exception):
    """An error that IPython shows as its message alone, without the course's own frames."""

    def _render_traceback_(self) -> list[str]:
        return str(self).splitlines()


def check(exercise: Any, *, strict: bool = False) -> None:
    """Run an exercise's visible cases on the caller's answer and show the result.

    `exercise` is the exercise's name, or the answer that has that name. With `strict`, and
    under `nbgrader validate`, anything short of a pass is also an error.
    """
    if is_headless():
        return
    namespace = sys._getframe(1).f_globals
    name = exercise if isinstance(exercise, str) else _name_of(exercise, namespace)
    lab = lab_of(name)
    if missing := shortfall(f"The check of {name}", lab.exercises[name].requires):
        print(missing)
        return
    report = _report(lab, name, namespace)
    start_with = _first_cause(lab, name, namespace) if report.failures else None
    report = replace(report, start_with=start_with, worth=points_handed_out(lab).get(name))
    display(report)
    if report.status != Status.PASSED and (strict or os.getenv("NBGRADER_EXECUTION") == "validate"):
        raise CellError(report.headline)


class needs:
    """Wrap a cell that uses answers: `with needs("rewrite_silu"): ...`.

    While one of them is unwritten the cell says so and stops quietly. So it does if the machine
    lacks something that those exercises need, or a `Requirement` that is named beside them.
    """

    def __init__(self, *exercises: str) -> None:
        self.exercises = [name for name in exercises if not isinstance(name, Requirement)]
        self.namespace = sys._getframe(1).f_globals
        self.requires = [need for need in exercises if isinstance(need, Requirement)]
        for name in self.exercises:
            self.requires += lab_of(name).exercises[name].requires

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        if lacking := shortfall("This cell", self.requires):
            print(lacking)
            return True
        if not self.exercises:
            return False
        # Dynamo replaces the error of a function that it traces, so look at the answers too.
        stubs = (name for name in self.exercises if is_stub(self.namespace.get(name)))
        missing = unwritten(error, self.namespace) or next(stubs, None)
        if missing is None:
            used = " and ".join(self.exercises)
            advice = f"This cell uses your {used}. Make the checks above pass, then run it again."
            raise CellError(f"{explain(error, self.namespace)}\n{advice}") from error
        print(f"This cell needs your {missing}. Write it above, then run this cell again.")
        return True


def _name_of(answer: Any, namespace: Mapping[str, Any]) -> str:
    for lab in all_labs().values():
        for name in lab.exercises:
            if name in namespace and namespace[name] is answer:
                return name
    raise CourseError(f"{answer!r} does not have the name of any exercise.")


def is_stub(answer: Any) -> bool:
    stubs = (f.__code__.co_names == ("NotImplementedError",) for f in _functions_of(answer))
    return answer is None or any(stubs)


def _functions_of(answer: Any) -> list[FunctionType]:
    """The function itself, a class's methods, or a custom op's kernel."""
    parts = [answer] if inspect.isfunction(answer) else getattr(answer, "__dict__", {}).values()
    unwrapped = (getattr(part, "__func__", part) for part in parts)
    return [part for part in unwrapped if inspect.isfunction(part)]


def _report(lab: Lab, name: str, namespace: Mapping[str, Any]) -> Report:
    exercise, answer = lab.exercises[name], namespace.get(name)
    if inspect.isfunction(answer) and is_stub(answer):  # preparing every case could take seconds
        first = run_case(name, exercise.cases[0], namespace)
        if first.status == Status.NOT_ATTEMPTED:
            return Report(exercise, {case.id: first for case in exercise.cases})
    return Report(exercise, run_exercise(exercise, namespace))


def _first_cause(lab: Lab, name: str, namespace: Mapping[str, Any]) -> str | None:
    """The first other exercise that this answer calls and that does not pass."""
    used = {used for f in _functions_of(namespace[name]) for used in _names_in(f.__code__)}
    for other in lab.exercises:
        if (
            other != name
            and other in used
            and _report(lab, other, namespace).status != Status.PASSED
        ):
            return other
    return None


def _names_in(code: CodeType) -> set[str]:
    nested = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*nested)
