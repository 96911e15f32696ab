"""All that a student's notebook imports. It holds no answers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from course_utils.explainer.page import explain
    from course_utils.fuzzer.eager_comparison import try_pass
    from course_utils.fuzzer.search import find_miscompile
    from course_utils.tutor.check import check, needs
    from course_utils.tutor.practice import practice
    from course_utils.tutor.solution import solution

__version__ = "0.3.0"
__all__ = ["check", "explain", "find_miscompile", "needs", "practice", "solution", "try_pass"]

_HOMES = {
    "check": "tutor.check",
    "needs": "tutor.check",
    "practice": "tutor.practice",
    "solution": "tutor.solution",
    "explain": "explainer.page",
    "find_miscompile": "fuzzer.search",
    "try_pass": "fuzzer.eager_comparison",
}


def __getattr__(name: str) -> Any:
    # Imported late, so that `compile-course doctor` still runs where torch does not.
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
