"""Run cases on an answer: the same code serves notebooks, tests and the grader."""

import contextlib
import random
import warnings
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from course_utils.checking.describing import describe_inputs
from course_utils.checking.expect import BasicFailure, Failure
from course_utils.checking.labs import Case, Exercise
from course_utils.checking.outcomes import Outcome
from course_utils.checking.tracebacks import explain, unwritten
from course_utils.torch_private import fresh_compiler

MOST_DETAIL_CHARACTERS = 2000


def run_exercise(
    exercise: Exercise, namespace: Mapping[str, Any], seed: int = 0
) -> dict[str, Outcome]:
    return {case.id: run_case(exercise.name, case, namespace, seed) for case in exercise.cases}


def run_case(name: str, case: Case, namespace: Mapping[str, Any], seed: int = 0) -> Outcome:
    """Try the answer called `name`. Only hidden cases depend on the course's `seed`."""
    if name not in namespace:
        return Outcome("not_attempted", f"{name} is not defined. Has its cell run without error?")
    with _clean_state(f"{seed if case.hidden else 0} {case.id}"):
        program = case.make_program()
        inputs = describe_inputs(program)
        try:
            numbers = case.judge.try_on(namespace[name], program)
        except (Exception, SystemExit) as error:
            stub = unwritten(error, namespace)
            if stub == name:
                return Outcome("not_attempted", f"{name} still raises NotImplementedError.")
            if stub is not None:
                detail = f"It calls {stub}, which is not written yet."
                return Outcome("failed", detail, hint_applies=False)
            detail = str(error) if isinstance(error, Failure) else explain(error, namespace)
            hint_applies = not isinstance(error, BasicFailure | NameError)
            return Outcome("failed", detail[:MOST_DETAIL_CHARACTERS], inputs, hint_applies)
    return Outcome("passed", numbers=numbers or {})


@contextlib.contextmanager
def _clean_state(key: str) -> Iterator[None]:
    """Seed the generators and undo the notebook's settings, then put all of it back."""
    seed = zlib.crc32(key.encode())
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
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        yield
