"""All that a student's notebook imports. It holds no answers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from course_utils.checking.cells import check, needs
    from course_utils.finding.search import find_miscompile
    from course_utils.finding.trying import try_pass

__all__ = ["check", "find_miscompile", "needs", "try_pass"]

_HOMES = {
    "check": "checking.cells",
    "needs": "checking.cells",
    "find_miscompile": "finding.search",
    "try_pass": "finding.trying",
}


def __getattr__(name: str) -> Any:
    # Imported late, so that `compile-course doctor` still runs where torch does not.
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
