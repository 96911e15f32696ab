"""Undo what a notebook's later cells did to the settings and names that a case relies on."""

import builtins
import contextlib
import sys
from collections.abc import Callable, Collection, Iterator
from types import ModuleType
from typing import Any

import torch

from course_utils.torch_private import leave_all_modes

_COURSE = ("course_utils.", "_cases")
_COMPARISONS = ("equal", "allclose", "isclose", "assert_close")
_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (sys.getrecursionlimit, sys.setrecursionlimit),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_default_device, lambda _: torch.set_default_device(None)),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
]


class Snapshot:
    """The course's functions, torch's comparisons and some global settings, as they are now."""

    def __init__(self) -> None:
        self._settings = [read() for read, _ in _SETTINGS]
        self._functions: list[tuple[Any, str, Any]] = [
            (module, name, value)
            for key, module in sys.modules.items()
            if key.startswith(_COURSE) and module is not None
            for name, value in vars(module).items()
            if callable(value)
        ]
        self._functions += [
            (owner, name, getattr(owner, name))
            for owner in (torch, torch.testing, torch.Tensor)
            for name in _COMPARISONS
            if hasattr(owner, name)
        ]

    def restore(self) -> None:
        for (read, write), value in zip(_SETTINGS, self._settings, strict=True):
            if read() != value:
                write(value)
        for owner, name, function in self._functions:
            if getattr(owner, name, None) is not function:
                setattr(owner, name, function)
        leave_all_modes()
        torch.compiler.set_stance("default")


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
