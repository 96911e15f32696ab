"""All that a student's notebook imports. It holds no answers."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from course_utils.checking.cells import check, needs

__all__ = ["check", "needs"]


def __getattr__(name: str) -> Any:
    # Imported late, so that `compile-course doctor` still runs where torch does not.
    if name in __all__:
        from course_utils.checking import cells

        return getattr(cells, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
