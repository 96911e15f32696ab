"""The reference answers: one module for each lab, usable as a library."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from solutions.compiler.backend import CompilerBackend

__all__ = ["CompilerBackend"]


def __getattr__(name: str) -> Any:
    # Imported late: it needs Inductor, and reading a reference's source does not.
    if name == "CompilerBackend":
        from solutions.compiler.backend import CompilerBackend

        return CompilerBackend
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
