"""Reduce an error to the lines of it that the student wrote."""

import contextlib
import inspect
import sys
import traceback
from collections.abc import Iterator, Mapping
from importlib.util import cache_from_source
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from traceback import FrameSummary
from types import FunctionType
from typing import Any

from course_utils.errors import CellError
from course_utils.torch_private import errors

MAX_FRAMES = 5
MAX_MESSAGE_LINES = 6

Namespace = Mapping[str, Any]


def explain(error: BaseException, namespace: Namespace) -> str:
    """The error's message, under the student's own lines on the way to it."""
    plain = errors.as_in_eager(_first_cause(error, namespace))
    message = f"{type(plain).__name__}: {errors.without_advice(plain)}".strip().splitlines()
    return "\n".join([*described(own_lines(error, namespace)), *message[:MAX_MESSAGE_LINES]])


def own_lines(error: BaseException, namespace: Namespace) -> list[FrameSummary]:
    """The outermost first. They may have been run, or only read by the compiler."""
    cause = _first_cause(error, namespace)
    places = errors.places_of(cause if _was_in_own_code(cause, namespace) else error)
    files = _own_files(namespace) | _files_run(error, namespace) | _files_run(cause, namespace)
    own = (place for place in places if place.filename in files or _is_a_helper(place.filename))
    # Dynamo's rewritten code says that it is at the first line of its function.
    real = (place for place in own if not (place.line or "").startswith("@torch.compile"))
    return [next(same) for _, same in groupby(real, key=attrgetter("filename", "lineno"))]


def described(lines: list[FrameSummary]) -> list[str]:
    def one(place: FrameSummary) -> str:
        name = place.name.replace(".<locals>", "").replace("<module>", "this cell")
        file = f" of {Path(place.filename).name}" * _is_a_helper(place.filename)
        return f"In {name}, line {place.lineno}{file}:\n    {place.line}"

    return list(map(one, lines[-MAX_FRAMES:]))


def unwritten(error: BaseException, namespace: Namespace) -> str | None:
    """The name of the student's function or class whose stub raised this error, if one did."""
    for cause in _causes(error, with_context=False):
        frames = [frame for frame, _ in traceback.walk_tb(cause.__traceback__)]
        for frame in frames[-1:] if isinstance(cause, NotImplementedError) else ():
            if frame.f_globals is namespace or _is_a_helper(frame.f_code.co_filename):
                return frame.f_code.co_qualname.partition(".")[0]
    return None


def last_return(answer: Any) -> list[FrameSummary]:
    """The line that gave the answer's result, if it is a function with only one such line."""
    if not inspect.isfunction(answer):
        return []
    try:
        lines, first = inspect.getsourcelines(answer)
    except OSError:
        return []
    numbers = [n for n, line in enumerate(lines, first) if line.lstrip().startswith("return ")]
    found = [FrameSummary(answer.__code__.co_filename, n, answer.__name__) for n in numbers]
    return found if len(found) == 1 else []


@contextlib.contextmanager
def interruptible(namespace: Namespace) -> Iterator[None]:
    """If the student stops this block, show them where their own code was."""
    try:
        yield
    except KeyboardInterrupt as error:
        lines = described(own_lines(error, namespace))
        advice = " If it seemed never to end, look at the loop around the last line." * bool(lines)
        raise CellError("\n".join([*lines, f"Interrupted.{advice}"])) from None


def functions_of(answer: Any) -> list[FunctionType]:
    """The function itself, a class's methods, or a custom op's kernel."""
    parts = [answer] if inspect.isfunction(answer) else getattr(answer, "__dict__", {}).values()
    unwrapped = (getattr(part, "__func__", part) for part in parts)
    return [part for part in unwrapped if inspect.isfunction(part)]


def edited_helpers() -> list[str]:
    """The student's own modules that have been saved since Python read them."""
    edited = []
    for path in Path.cwd().glob("*.py"):
        if _is_a_helper(str(path)) and (compiled := Path(cache_from_source(str(path)))).exists():
            edited += [path.name] * (path.stat().st_mtime > compiled.stat().st_mtime)
    return edited


def _first_cause(error: BaseException, namespace: Namespace) -> BaseException:
    """The compiler calls backends and kernels of the student's, and wraps what they raise."""
    own = (cause for cause in _causes(error) if _was_in_own_code(cause, namespace))
    return next(own, errors.unwrapped(error))


def _causes(error: BaseException, with_context: bool = True) -> list[BaseException]:
    """The error, the one that it was raised from, and so on. Such a chain may lead in a circle."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and (link := errors.unwrapped(link)) not in chain:
        chain.append(link)
        link = link.__cause__ or (link.__context__ if with_context else None)
    return chain


def _was_in_own_code(error: BaseException, namespace: Namespace) -> bool:
    return not errors.is_the_compilers(error) and bool(_files_run(error, namespace))


def _files_run(error: BaseException, namespace: Namespace) -> set[str]:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return {frame.f_code.co_filename for frame in frames if frame.f_globals is namespace}


def _own_files(namespace: Namespace) -> set[str]:
    """To Python, each cell is a file."""
    defined = (
        v for v in list(namespace.values()) if type(v) is FunctionType or isinstance(v, type)
    )
    functions = (function for each in defined for function in functions_of(each))
    return {f.__code__.co_filename for f in functions if f.__globals__ is namespace}


def _is_a_helper(file: str) -> bool:
    """Whether it is a module of the student's own, beside the notebook."""
    module = sys.modules.get((path := Path(file)).stem)
    return path.parent == Path.cwd() and getattr(module, "__file__", None) == file
