"""Fail a case whose answer calls the very function that the exercise asks the student to write."""

import contextlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from course_utils.harness.expect import BasicFailure


def forbidden_functions(paths: tuple[str, ...]) -> dict[str, FunctionType]:
    """For each "module:name" that this torch has, the function that a call of it enters."""
    found = {}
    for path in paths:
        try:
            target = pkgutil.resolve_name(path.removesuffix("()"))
        except (ImportError, AttributeError):
            continue
        if not inspect.isfunction(target):
            target = target.__init__ if inspect.isclass(target) else type(target).__call__
        found[path.partition(":")[2]] = inspect.unwrap(target)
    return found


@contextlib.contextmanager
def refusing(functions: Mapping[str, FunctionType]) -> Iterator[None]:
    """Fail if the block calls one of the functions, even if it catches the error.

    Their code is replaced and not their names, so it makes no difference how they were imported.
    """
    refusals: list[BasicFailure] = []

    def refuse(name: str, original: FunctionType, *args: Any, **kwargs: Any) -> Any:
        if name.endswith("()") and any(
            given is not None for given in (*args[1:], *kwargs.values())
        ):
            return original(*args, **kwargs)
        why = "which earns nothing here: this exercise asks you to do that work yourself."
        refusals.append(BasicFailure(f"Your answer calls {name}, {why}"))
        raise refusals[0]

    with contextlib.ExitStack() as stack:
        for name, function in functions.items():
            stack.enter_context(_diverted(function, partial(refuse, name, _copy_of(function))))
        try:
            yield
        except (Exception, SystemExit):
            if not refusals:
                raise
    if refusals:
        raise refusals[0]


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
