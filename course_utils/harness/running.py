"""Run cases on an answer. The same code serves notebooks, tests and the grader."""

import random
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch

from course_utils.harness.blame import described, explain, last_return, own_lines, unwritten
from course_utils.harness.expect import Failure, Unusable
from course_utils.harness.inputs import describe_inputs
from course_utils.harness.known_state import known_state
from course_utils.harness.labs import Case, Exercise
from course_utils.harness.outcomes import OUT_OF_MEMORY, Fault, Outcome, Status
from course_utils.harness.shortcuts import disarmed, forbidden_functions
from course_utils.requirements import shortfall
from course_utils.torch_private.errors import as_in_eager, unwrapped

MAX_DETAIL_CHARS = 2000
MAX_LINE_CHARS = 500


def run_exercise(exercise: Exercise, namespace: Mapping[str, Any]) -> dict[str, Outcome]:
    return {case.id: run_case(exercise.name, case, namespace) for case in exercise.cases}


def run_case(name: str, case: Case, namespace: Mapping[str, Any], seed: int = 0) -> Outcome:
    """Try the answer called `name`. Only hidden cases depend on the course's `seed`."""
    return PreparedCase(case, seed).run(name, namespace)


class PreparedCase:
    """A case with all that needs no answer done. It can be run once in each process."""

    def __init__(self, case: Case, seed: int) -> None:
        self._judge, self._missing = case.judge, shortfall("This exercise", case.requires)
        if self._missing:
            return
        self._forbidden = forbidden_functions(case.forbids)
        with known_state():
            key = zlib.crc32(f"{seed if case.hidden else 0} {case.id}".encode())
            torch.default_generator.manual_seed(key)
            random.seed(key)
            program = case.make_program(key)
            self._inputs = describe_inputs(program)
            self._program = replace(program, prepared=case.judge.prepare(program))
            self._generators = torch.get_rng_state(), random.getstate()

    def run(self, name: str, namespace: Mapping[str, Any]) -> Outcome:
        if self._missing:
            return Outcome(Status.NOT_ATTEMPTED, self._missing)
        if name not in namespace:
            detail = f"{name} is not defined. Has its cell run without error?"
            return Outcome(Status.NOT_ATTEMPTED, detail)
        with known_state():
            torch.set_rng_state(self._generators[0])
            random.setstate(self._generators[1])
            on_threads, forbidden_calls = list[BaseException](), list[str]()
            hook = patch("threading.excepthook", lambda died: on_threads.append(died.exc_value))
            try:
                with hook, disarmed(self._forbidden, forbidden_calls):
                    numbers = self._judge.try_on(namespace[name], self._program)
            except (Exception, SystemExit) as error:
                # A thread of the answer's that died is the likelier cause of what the judge saw.
                own = (each for each in on_threads if own_lines(each, namespace))
                failure = self._failure(next(own, error), name, namespace)
                return _after_calling(forbidden_calls[0], failure) if forbidden_calls else failure
        return Outcome(Status.PASSED, inputs=self._inputs, numbers=numbers or {})

    def _failure(self, error: BaseException, name: str, namespace: Mapping[str, Any]) -> Outcome:
        if is_out_of_memory(error):
            return OUT_OF_MEMORY
        stub = unwritten(error, namespace)
        if stub == name:
            detail = f"{name} still raises NotImplementedError. Your code takes that line's place."
            return Outcome(Status.NOT_ATTEMPTED, detail)
        if stub is not None:
            detail = f"It calls {stub}, which is not written yet."
            return Outcome(Status.FAILED, detail, fault=Fault.GENERAL)
        if isinstance(error, Failure):
            where = own_lines(error.__cause__, namespace) if error.__cause__ else []
            where += last_return(namespace[name]) if isinstance(error, Unusable) else []
            detail = "\n".join([*described(where), str(error)])[:MAX_DETAIL_CHARS]
            return Outcome(Status.FAILED, detail, self._inputs, error.fault)
        lines, detail = own_lines(error, namespace), explain(error, namespace)
        plain = as_in_eager(error)
        if not lines and (returned := described(last_return(namespace[name]))):
            detail = f"{returned[0]}\nThe check could not use that result. {detail}"
        return Outcome(
            Status.FAILED,
            detail[:MAX_DETAIL_CHARS],
            self._inputs,
            Fault.UNDEFINED_NAME if isinstance(plain, NameError) else Fault.RAISED,
            raised=next(k.__name__ for k in type(plain).__mro__ if k.__module__ == "builtins"),
            line=(lines[-1].line or "")[:MAX_LINE_CHARS] if lines else "",
        )


def _after_calling(forbidden: str, failure: Outcome) -> Outcome:
    if failure.status != Status.FAILED:
        return failure
    why = "which does nothing in a check. Your own code must do that work. Without it:"
    detail = f"Your answer calls {forbidden}, {why}\n{failure.detail}"
    return replace(failure, detail=detail, fault=Fault.GENERAL)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether Python, or torch's allocator, was refused memory."""
    error = unwrapped(error)
    from_torch = type(error) is RuntimeError and "DefaultCPUAllocator" in str(error)
    return from_torch or isinstance(error, MemoryError)
