"""Keep an answer from leaning on the very function that the exercise asks the student to write."""

import contextlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from course_utils.harness.nothing import Nothing
from course_utils.torch_private.engines import ENGINES


def forbidden_functions(paths: tuple[str, ...]) -> dict[str, FunctionType]:
    """For each "module:name" that this torch has, the function that a call of it enters.

    Torch's private functions for the same jobs come after them.
    """
    found = {}
    engines = [engine for path in paths for engine in ENGINES.get(path, ())]
    for path in (*paths, *engines):
        try:
            target = pkgutil.resolve_name(path.removesuffix("()"))
        except (ImportError, AttributeError):
            continue
        if not inspect.isfunction(target):
            target = target.__init__ if inspect.isclass(target) else type(target).__call__
        found[path.partition(":")[2]] = inspect.unwrap(target)
    return found


@contextlib.contextmanager
def disarmed(functions: Mapping[str, FunctionType], called: list[str]) -> Iterator[None]:
    """In this block the functions do nothing. So an answer that only looks at one still passes.

    Their code is replaced and not their names, so it makes no difference how they were imported.
    The names of those that are called go into `called`.
    """

    def do_nothing(name: str, original: FunctionType, *args: Any, **kwargs: Any) -> Any:
        has_arguments = any(given is not None for given in (*args[1:], *kwargs.values()))
        if name.endswith("()") and has_arguments:
            return original(*args, **kwargs)
        if name not in called:
            called.append(name)
            print(f"[In a check, {name} does nothing.]")
        return None if original.__name__ == "__init__" else Nothing()

    with contextlib.ExitStack() as stack:
        for name, function in functions.items():
            stack.enter_context(_diverted(function, partial(do_nothing, name, _copy_of(function))))
        yield


@contextlib.contextmanager
def _diverted(function: FunctionType, instead: Callable[..., Any]) -> Iterator[None]:
    original = function.__code__, function.__kwdefaults__
    function.__code__ = _diversion(len(function.__code__.co_freevars))
    function.__kwdefaults__ = {"_instead": instead}
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = original


def _copy_of(function: FunctionType) -> FunctionType:
    parts = function.__globals__, function.__name__, function.__defaults__, function.__closure__
    return FunctionType(function.__code__, *parts)


def _diversion(cells: int) -> CodeType:
    """Code that calls `_instead`. It must mention as many cells as the function's closure has."""
    names = ", ".join(f"cell{index}" for index in range(cells))
    inner = f"lambda *args, _instead, **kwargs: (_instead(*args, **kwargs), {names})[0]"
    enclosing = eval(f"lambda {names}: {inner}")
    return enclosing(*range(cells)).__code__
