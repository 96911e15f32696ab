"""Run cases on an answer, and reduce its errors to the part that the student wrote.

The same code serves notebooks, tests and the grader.
"""

import contextlib
import inspect
import linecache
import pkgutil
import random
import traceback
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from course_utils.harness.expect import BasicFailure, Failure
from course_utils.harness.inputs import describe_inputs
from course_utils.harness.labs import Case, Exercise
from course_utils.harness.outcomes import OUT_OF_MEMORY, Fault, Outcome, Status
from course_utils.requirements import shortfall
from course_utils.torch_private import BackendCompilerFailed, fresh_compiler

MAX_DETAIL_CHARS = 2000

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
                with _refusing(self._forbidden):
                    numbers = self._judge.try_on(namespace[name], self._program)
            except (Exception, SystemExit) as error:
                return self._failure(error, name, namespace)
        return Outcome(Status.PASSED, numbers=numbers or {})

    def _failure(self, error: BaseException, name: str, namespace: Mapping[str, Any]) -> Outcome:
        if is_out_of_memory(error):
            return OUT_OF_MEMORY
        stub = unwritten(error, namespace)
        if stub == name:
            return Outcome(Status.NOT_ATTEMPTED, f"{name} still raises NotImplementedError.")
        if stub is not None:
            detail = f"It calls {stub}, which is not written yet."
            return Outcome(Status.FAILED, detail, fault=Fault.GENERAL)
        if isinstance(error, Failure):
            detail, fault = str(error), error.fault
        else:
            detail = explain(error, namespace)
            fault = Fault.UNDEFINED_NAME if isinstance(error, NameError) else Fault.RAISED
        return Outcome(Status.FAILED, detail[:MAX_DETAIL_CHARS], self._inputs, fault)


def unwritten(error: BaseException, namespace: Mapping[str, Any]) -> str | None:
    """The name of the student's function or class whose stub raised this error, if one did."""
    error = _unwrapped(error)
    if not isinstance(error, NotImplementedError):
        return unwritten(error.__cause__, namespace) if error.__cause__ else None
    frames = list(traceback.walk_tb(error.__traceback__))
    if not frames or frames[-1][0].f_globals is not namespace:
        return None
    return frames[-1][0].f_code.co_qualname.partition(".")[0]


def explain(error: BaseException, namespace: Mapping[str, Any]) -> str:
    """The error's message under the frames of the notebook's own code."""
    error = _unwrapped(error)
    frames = [
        _describe_frame(frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals is namespace
    ]
    message = f"{type(error).__name__}: {error}".strip().splitlines()
    return "\n".join(frames[-MAX_FRAMES:] + message[:MAX_MESSAGE_LINES])


def is_out_of_memory(error: BaseException) -> bool:
    """Whether Python, or torch's allocator, was refused memory."""
    error = _unwrapped(error)
    from_torch = type(error) is RuntimeError and "DefaultCPUAllocator" in str(error)
    return from_torch or isinstance(error, MemoryError)


def forbidden_functions(paths: tuple[str, ...]) -> dict[str, FunctionType]:
    """For each "module:name" that this torch has, the function that a call of it enters."""
    found = {}
    for path in paths:
        try:
            target = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            continue
        if not inspect.isfunction(target):
            target = target.__init__ if inspect.isclass(target) else type(target).__call__
        found[path.partition(":")[2]] = inspect.unwrap(target)
    return found


@contextlib.contextmanager
def _refusing(functions: Mapping[str, FunctionType]) -> Iterator[None]:
    """Fail if the block calls one of the functions, even if it catches the error.

    Their code is replaced and not their names, so it makes no difference how they were imported.
    """
    refusals: list[BasicFailure] = []

    def refuse(name: str) -> None:
        why = "which earns nothing here: this exercise asks you to do that work yourself."
        refusals.append(BasicFailure(f"Your answer calls {name}, {why}"))
        raise refusals[0]

    with contextlib.ExitStack() as stack:
        for name, function in functions.items():
            stack.enter_context(_diverted(function, partial(refuse, name)))
        try:
            yield
        except (Exception, SystemExit):
            if not refusals:
                raise
    if refusals:
        raise refusals[0]


@contextlib.contextmanager
def _diverted(function: FunctionType, instead: Callable[[], None]) -> Iterator[None]:
    original = function.__code__, function.__kwdefaults__
    function.__code__ = _diversion(len(function.__code__.co_freevars))
    function.__kwdefaults__ = {"_instead": instead}
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = original


def _diversion(cells: int) -> CodeType:
    """Code that calls `_instead`. It must mention as many cells as the function's closure has."""
    names = ", ".join(f"cell{index}" for index in range(cells))
    enclosing = eval(f"lambda {names}: lambda *args, _instead, **kwargs: (_instead(), {names})")
    return enclosing(*range(cells)).__code__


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


def _describe_frame(frame: FrameType, line: int) -> str:
    code = frame.f_code
    place = "this cell" if code.co_name == "<module>" else code.co_qualname
    return f"In {place}, line {line}:\n    {linecache.getline(code.co_filename, line).strip()}"
