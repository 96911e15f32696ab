"""Undo what a notebook's other cells did to the settings and names that an answer relies on."""

import builtins
import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch

# Each case sees to torch's other settings itself.
_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (sys.getrecursionlimit, sys.setrecursionlimit),
    (sys.gettrace, sys.settrace),
    (sys.getprofile, sys.setprofile),
    (torch.get_num_threads, torch.set_num_threads),
]


class Snapshot:
    """The process's settings, as they are now."""

    def __init__(self) -> None:
        self._values = [read() for read, _ in _SETTINGS]

    def restore(self) -> None:
        for (_, write), value in zip(_SETTINGS, self._values, strict=True):
            write(value)


class Shadowing:
    """An answer sees each name as it was at its check, when the notebook is run from the top.

    So a scratch cell further down may reuse a name, or delete it. But a function that is defined
    again further down is taken for a correction.
    """

    def __init__(self, namespace: dict[str, Any], checked_after: Mapping[str, int]) -> None:
        """`checked_after` has the index of the last cell that runs before each answer's check."""
        self._namespace, self._checked_after = namespace, dict(checked_after)
        self._seen: dict[str, dict[str, Any]] = {}

    def note_cell(self, index: int) -> None:
        for exercise, last in list(self._checked_after.items()):
            if callable(self._namespace.get(exercise)):  # and not its result, under the same name
                self._seen[exercise] = vars(builtins) | self._namespace
            if index >= last and exercise in self._seen:
                del self._checked_after[exercise]

    @contextlib.contextmanager
    def undone_for(self, exercise: str) -> Iterator[None]:
        now, seen = self._namespace, self._seen.get(exercise, {})
        hidden = [name for name, value in seen.items() if _is_hidden(name, value, now)]
        later = {name: now[name] for name in hidden if name in now}
        now |= {name: seen[name] for name in hidden}
        yield
        seen |= {name: now[name] for name in hidden if name in now}  # the answer may keep a count
        now |= later


def _is_hidden(name: str, value: Any, namespace: dict[str, Any]) -> bool:
    if name not in namespace:
        return name not in vars(builtins)
    return namespace[name] is not value and not (_is_tool(value) and _is_tool(namespace[name]))


def _is_tool(value: Any) -> bool:
    return callable(value) or type(value) is ModuleType
