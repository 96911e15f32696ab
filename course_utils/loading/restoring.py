"""Undo what a notebook's code did to the tools and settings that the cases rely on."""

import sys
from collections.abc import Callable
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
