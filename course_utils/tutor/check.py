"""The two names that a lesson's cells use: `check` and `needs`."""

import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from inspect import isfunction
from types import TracebackType
from typing import Any

from IPython.display import display

from course_utils.errors import CellError, CourseError
from course_utils.harness.blame import Namespace, edited_helpers, explain, interruptible, unwritten
from course_utils.harness.catalogue import lab_of, with_the_start
from course_utils.harness.outcomes import Fault, Status
from course_utils.harness.points import points_handed_out
from course_utils.harness.report import Report
from course_utils.harness.running import run_case, run_exercise
from course_utils.headless import is_headless
from course_utils.notebook.cells import names_in
from course_utils.requirements import Requirement, shortfall
from course_utils.torch_private.errors import as_in_eager
from course_utils.torch_private.state import stance_kept
from course_utils.tutor.answers import forgotten_return, is_stub, names_used, with_its_helpers
from course_utils.tutor.output import limited_output
from course_utils.tutor.session import RUN_ALL_ABOVE, SESSION, watch
from course_utils.views.pictures import HeldPictures

watch()


def check(exercise: Any, *, strict: bool = False) -> None:
    """Run an exercise's visible cases on the caller's answer and show the result.

    `exercise` is the exercise's name, or the answer that has that name. With `strict`, and
    under `nbgrader validate`, anything short of a pass is also an error.
    """
    if is_headless():
        return
    namespace = sys._getframe(1).f_globals
    name = name_of(exercise, namespace)
    lab = lab_of(name)
    if missing := shortfall(f"The check of {name}", lab.exercises[name].requires):
        print(missing)
        return
    with interruptible(namespace), limited_output():
        report = _report(name, namespace)
        if report.failures:
            report = _with_its_cause(report, namespace)
    worth, warning = points_handed_out(lab).get(name), _about_older_definitions(name, namespace)
    if report.status != Status.PASSED and SESSION.is_repeating and not warning:
        warning = "Nothing was run since the last check. After an edit, run the answer's cell."
    display(report := replace(report, worth=worth, warning=warning))
    if report.status != Status.PASSED and (strict or os.getenv("NBGRADER_EXECUTION") == "validate"):
        raise CellError(report.headline)


class needs:
    """Wrap a cell that uses answers: `with needs("rewrite_silu"): ...`.

    While one of them is unwritten the cell says so and stops quietly. So it does if the machine
    lacks something that those exercises need, or a `Requirement` that is named beside them.
    Its pictures appear only if it runs to its end.
    """

    def __init__(self, *exercises: str) -> None:
        self.exercises = [name for name in exercises if not isinstance(name, Requirement)]
        self.namespace = sys._getframe(1).f_globals
        self.requires = [need for need in exercises if isinstance(need, Requirement)]
        for name in self.exercises:
            self.requires += lab_of(name).exercises[name].requires

    def __enter__(self) -> None:
        self._pictures, self._stack = HeldPictures(), ExitStack()
        self._stack.enter_context(limited_output())
        self._stack.enter_context(stance_kept())

    def __exit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> bool:
        self._stack.close()
        slip = "" if is_headless() or isinstance(error, KeyboardInterrupt) else self._no_result()
        self._pictures.release(show=error is None and not slip)
        if slip:
            raise CellError(slip) from error
        if isinstance(error, KeyboardInterrupt):
            with interruptible(self.namespace):
                raise error
        if not isinstance(error, Exception):
            return False
        if not_yet := shortfall("This cell", self.requires) or self._unwritten(error):
            print(not_yet)
            return True
        if not self.exercises:
            return False
        advice = "" if is_headless() else self._advice(as_in_eager(error))
        raise CellError(f"{explain(error, self.namespace)}\n{advice}") from error

    def _no_result(self) -> str:
        """A cell may run to its end on an answer's None, and draw something that means nothing."""
        for name in (name for name in self.exercises if not is_stub(self.namespace.get(name))):
            source = with_its_helpers(self.namespace[name], self.namespace, lab := lab_of(name))
            if (advice := forgotten_return(lab, name, source)) and self._first_failing([name]):
                return f"This cell uses your {name}. {advice}"
        return ""

    def _first_failing(self, names: list[str]) -> str | None:
        with interruptible(self.namespace), limited_output():
            return next((name for name in names if not _passes(name, self.namespace)), None)

    def _unwritten(self, error: Exception) -> str:
        # Dynamo replaces the error of a function that it traces, so look at the answers too.
        stubs = (name for name in self.exercises if is_stub(self.namespace.get(name)))
        if not self.exercises or not (name := unwritten(error, self.namespace) or next(stubs, "")):
            return ""
        if name in self.namespace:
            return f"This cell needs your {name}. Write it above, then run this cell again."
        return f"This cell needs your {name}, whose cell has not been run. {RUN_ALL_ABOVE}"

    def _advice(self, error: BaseException) -> str:
        missing = [error.name] if isinstance(error, NameError) and error.name else []
        if advice := SESSION.cell_to_run(missing, self.namespace, self.exercises):
            return advice
        if name := self._first_failing(self.exercises):
            return f'This cell uses your {name}. Make check("{name}") pass, then run it again.'
        cell = names_in(SESSION.current)
        return SESSION.cell_to_run(cell.reads - cell.binds, self.namespace, self.exercises) or (
            f"This cell uses your {' and '.join(self.exercises)}, whose checks pass. Run the cells "
            "above it again, in order. If it still fails, it has found a fault that they miss."
        )


def name_of(exercise: Any, namespace: Namespace) -> str:
    """An exercise may be given by its name, or by the answer that has that name."""
    if isinstance(exercise, str):
        return exercise
    for name in (name for lab in with_the_start() for name in lab.exercises):
        if name in namespace and namespace[name] is exercise:
            return name
    raise CourseError(f"{exercise!r} does not have the name of any exercise.")


def _report(name: str, namespace: Namespace) -> Report:
    exercise, answer = lab_of(name).exercises[name], namespace.get(name)
    if isfunction(answer) and is_stub(answer):  # preparing every case could take seconds
        first = run_case(name, exercise.cases[0], namespace)
        if first.status == Status.NOT_ATTEMPTED:
            return Report(exercise, {case.id: first for case in exercise.cases})
    return Report(exercise, run_exercise(exercise, namespace))


def _passes(name: str, namespace: Namespace) -> bool:
    return all(outcome.passed for outcome in _report(name, namespace).outcomes.values())


def _with_its_cause(report: Report, namespace: Namespace) -> Report:
    """Look for one thing that would explain the failures better than their own hints do."""
    name = report.exercise.name
    lab, answer = lab_of(name), namespace[name]
    cause = forgotten_return(lab, name, source := with_its_helpers(answer, namespace, lab))
    if any(outcome.fault is Fault.UNDEFINED_NAME for _, outcome in report.failures):
        cause = SESSION.cell_to_run(names_in(source).reads, namespace) or cause
    if cause:
        return replace(report, cause=cause)
    called = (other for other in lab.exercises if other != name and other in names_used(answer))
    return replace(report, start_with=next((n for n in called if not _passes(n, namespace)), None))


def _about_older_definitions(name: str, namespace: Namespace) -> str:
    if edited := edited_helpers():
        return f"Python still has an older version of {edited[0]}. Restart the kernel to get yours."
    for used in (name, *sorted(names_used(namespace.get(name)))):
        if what_it_did := SESSION.not_redefined.get(used):
            return (
                f"This is about an older definition of {used}: its cell {what_it_did}. "
                "Mend that cell and run it, then check again."
            )
    return ""
