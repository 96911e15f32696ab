"""How a case says that an answer is wrong. Unlike `assert`, these survive `python -O`."""

import sys
from collections.abc import Callable, Sequence
from types import MethodDescriptorType, WrapperDescriptorType
from typing import Any

from torch import Tensor

from course_utils.graphs.behaviour import Difference, InGradients, InValues, compare, mismatch
from course_utils.harness.outcomes import Fault

_TRUSTED = ("collections", "course_utils", "numpy", "sympy", "torch")


class Failure(Exception):
    """The answer ran, and did not do what its contract says."""

    fault = Fault.CONTRACT

    def __init__(self, message: str, fault: Fault | None = None) -> None:
        super().__init__(message)
        self.fault = fault or self.fault


class BasicFailure(Failure):
    """A failure that has nothing to do with what the case is about, so its hint would mislead."""

    fault = Fault.GENERAL


class Unusable(BasicFailure):
    """What the answer returned cannot be tried. The message goes under the line that did so."""


class Miscompile(Failure):
    """A pass left a graph that is malformed, or that behaves differently."""

    fault = Fault.MISCOMPILE


def expect(condition: object, otherwise: str, fault: Fault = Fault.CONTRACT) -> None:
    """Feedback on a hidden case gives only the `fault`, since the words may quote its inputs."""
    if not condition:
        raise Failure(otherwise, fault)


def require(condition: object, otherwise: str) -> None:
    """Like `expect`, for a rule that holds in every case."""
    if not condition:
        raise BasicFailure(otherwise)


def expect_equal(actual: Any, expected: Any, what: str, fault: Fault = Fault.WRONG_RESULT) -> None:
    expect(
        is_equal(actual, expected), f"Expected {what} to be {expected!r}, got {actual!r}.", fault
    )


def is_equal(actual: Any, expected: Any) -> bool:
    """`==`, except that an answer's own object does not get to decide."""
    return not _has_equality_of_its_own(actual) and actual == expected


def expect_rewrites(made: int, expected: int, what: str = "the number of rewrites") -> None:
    fault = Fault.NOT_REWRITTEN if made < expected else Fault.REWRITTEN_TOO_OFTEN
    expect_equal(made, expected, what, fault)


def expect_no_miscompile(found: Difference | None, graph: str = "The rewritten graph") -> None:
    if found:
        faults = {InValues: Fault.GRAPH_VALUES, InGradients: Fault.GRAPH_GRADIENTS}
        raise Miscompile(f"{graph} {found}.", faults.get(type(found), Fault.GRAPH_EFFECTS))


def expect_close(actual: Any, expected: Any, what: str) -> None:
    """Tensors, or nests of them, agree in shape and dtype, and in value up to rounding."""
    found = mismatch(expected, actual)
    expect(found is None, f"{what} has {found}.", Fault.OTHER_VALUES)


def expect_same_behaviour(
    original: Callable[..., Any], answer: Callable[..., Any], inputs: Sequence[Any], what: str
) -> None:
    if found := compare(original, answer, inputs):
        raise Failure(f"{what} {found}.", Fault.OTHER_VALUES) from found.error


def expect_rounded_once(actual: Tensor, exact: Tensor, what: str) -> None:
    """A half-precision result is, on average, about as near to `exact` as its dtype can be."""
    best = (exact.to(actual.dtype) - exact).abs().mean().item()
    error = (actual - exact).abs().mean().item()
    too_far = f"{what} is off by {error:.2g} on average; {best:.2g} is possible."
    expect(error <= 1.1 * best, too_far, Fault.OTHER_VALUES)


def expect_error(kind: type[Exception], function: Callable[..., Any], *args: Any) -> None:
    try:
        function(*args)
    except NotImplementedError:  # a stub's, though it is a RuntimeError too
        raise
    except kind:
        return
    raise Failure(f"Expected a {kind.__name__}, and the call went through.", Fault.ERROR_NOT_RAISED)


def _has_equality_of_its_own(value: Any) -> bool:
    """Whether it is, or holds, an object that could say that it equals anything."""
    equality = type(value).__eq__
    if not isinstance(equality, WrapperDescriptorType) and not _is_a_librarys(equality):
        return True
    parts = value.items() if isinstance(value, dict) else value
    is_container = isinstance(value, dict | list | tuple | set | frozenset)
    return is_container and any(map(_has_equality_of_its_own, parts))


def _is_a_librarys(method: Any) -> bool:
    """By where it was defined, since a class can claim to be of any module."""
    if isinstance(method, MethodDescriptorType):  # written in C
        return True
    namespace = getattr(method, "__globals__", {})
    name = namespace.get("__name__", "")
    is_real = getattr(sys.modules.get(name), "__dict__", None) is namespace
    return is_real and name.partition(".")[0] in _TRUSTED
