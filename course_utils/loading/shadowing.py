"""Let an answer keep the functions that it was written with.

A student's `calls = [...]` or `sum = 0` further down does not fail the check above it, so it must
not fail the same cases in the grader. A function that is defined again does count.
"""

import builtins
import contextlib
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any


class Shadowing:
    def __init__(self, namespace: dict[str, Any], exercises: Collection[str]) -> None:
        self._namespace = namespace
        self._tools: dict[str, dict[str, Any]] = {name: {} for name in exercises}

    def note_definitions(self) -> None:
        """Call this after each cell."""
        for name, tools in self._tools.items():
            answer = self._namespace.get(name)
            if callable(answer) and answer is not tools.get(name):
                visible = vars(builtins) | self._namespace
                self._tools[name] = {k: v for k, v in visible.items() if _is_tool(v)}

    @contextlib.contextmanager
    def undone_for(self, exercise: str) -> Iterator[None]:
        tools = self._tools[exercise]
        hiding = {k: v for k, v in self._namespace.items() if k in tools and not _is_tool(v)}
        self._namespace.update({name: tools[name] for name in hiding})
        yield
        self._namespace.update(hiding)


def _is_tool(value: Any) -> bool:
    return callable(value) or type(value) is ModuleType
