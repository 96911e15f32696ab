"""Run cases on an answer, and reduce its errors to the part that the student wrote.

The same code serves notebooks, tests and the grader.
"""

import contextlib
import linecache
import random
import traceback
import warnings
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from course_utils.errors import CellError
from course_utils.harness.expect import Failure
from course_utils.harness.inputs import describe_inputs
from course_utils.harness.labs import Case, Exercise
from course_utils.harness.outcomes import OUT_OF_MEMORY, Fault, Outcome, Status
from course_utils.harness.shortcuts import forbidden_functions, refusing
from course_utils.requirements import shortfall
from course_utils.torch_private import BackendCompilerFailed, fresh_compiler

MAX_DETAIL_CHARS = 2000
MAX_LINE_CHARS = 500

MAX_FRAMES = 5
MAX_MESSAGE_LINES = 6


def run_exercise(
    exercise: Exercise, namespace: Mapping[str, Any], seed: int = 0
) -> dict[str, Outcome]:
    return {case.id: run_case(exercise.name, case, namespace, seed) for case in exercise.cases}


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
        with _clean_state():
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
        with _clean_state():
            torch.set_rng_state(self._generators[0])
            random.setstate(self._generators[1])
            try:
                with refusing(self._forbidden):
                    numbers = self._judge.try_on(namespace[name], self._program)
            except (Exception, SystemExit) as error:
                return self._failure(error, name, namespace)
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
            return Outcome(Status.FAILED, str(error)[:MAX_DETAIL_CHARS], self._inputs, error.fault)
        detail = explain(error, namespace)[:MAX_DETAIL_CHARS]
        fault = Fault.UNDEFINED_NAME if isinstance(error, NameError) else Fault.RAISED
        error = _unwrapped(error)
        raised = next(
            kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins"
        )
        lines = [_source_line(*step)[:MAX_LINE_CHARS] for step in _own_steps(error, namespace)]
        return Outcome(
            Status.FAILED, detail, self._inputs, fault, raised=raised, line="".join(lines[-1:])
        )


def unwritten(error: BaseException, namespace: Mapping[str, Any]) -> str | None:
    """The name of the student's function or class whose stub raised this error, if one did."""
    error = _unwrapped(error)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, NotImplementedError) and frames and frames[-1].f_globals is namespace:
        return frames[-1].f_code.co_qualname.partition(".")[0]
    return unwritten(error.__cause__, namespace) if error.__cause__ else None


def explain(error: BaseException, namespace: Mapping[str, Any]) -> str:
    """The error's message under the frames of the notebook's own code."""
    error = _unwrapped(error)
    message = f"{type(error).__name__}: {error}".strip().splitlines()
    return "\n".join(_own_frames(error, namespace) + message[:MAX_MESSAGE_LINES])


@contextlib.contextmanager
def interruptible(namespace: Mapping[str, Any]) -> Iterator[None]:
    """If the student stops this block, show them where their own code was."""
    try:
        yield
    except KeyboardInterrupt as error:
        frames = _own_frames(error, namespace)
        advice = " If it seemed never to end, look at the loop around the last line." * bool(frames)
        raise CellError("\n".join([*frames, f"Interrupted.{advice}"])) from None


def is_out_of_memory(error: BaseException) -> bool:
    """Whether Python, or torch's allocator, was refused memory."""
    error = _unwrapped(error)
    from_torch = type(error) is RuntimeError and "DefaultCPUAllocator" in str(error)
    return from_torch or isinstance(error, MemoryError)


@contextlib.contextmanager
def _clean_state() -> Iterator[None]:
    """Undo the notebook's settings, then put them back, and the generators too."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(fresh_compiler())
        torch.set_default_dtype(torch.float32)
        yield


def _unwrapped(error: BaseException) -> BaseException:
    return error.inner_exception if isinstance(error, BackendCompilerFailed) else error


def _own_steps(error: BaseException, namespace: Mapping[str, Any]) -> list[tuple[FrameType, int]]:
    steps = traceback.walk_tb(error.__traceback__)
    return [(frame, line) for frame, line in steps if frame.f_globals is namespace]


def _own_frames(error: BaseException, namespace: Mapping[str, Any]) -> list[str]:
    return [_describe_frame(*step) for step in _own_steps(error, namespace)[-MAX_FRAMES:]]


def _describe_frame(frame: FrameType, line: int) -> str:
    name = frame.f_code.co_qualname
    place = "this cell" if name == "<module>" else name
    return f"In {place}, line {line}:\n    {_source_line(frame, line)}"


def _source_line(frame: FrameType, line: int) -> str:
    return linecache.getline(frame.f_code.co_filename, line).strip()
