"""Undo what a notebook's other cells did to the settings and names that an answer relies on."""

import builtins
import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import attrgetter
from types import ModuleType
from typing import Any

import torch

from course_utils.torch_private import compiler_settings, leave_all_modes

_backends = torch.backends
# Each is read once, and written back before every case, in this order.
_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (sys.getrecursionlimit, sys.setrecursionlimit),
    (sys.gettrace, sys.settrace),
    (sys.getprofile, sys.setprofile),
    (torch.get_num_threads, torch.set_num_threads),
    (lambda: None, torch.set_default_device),
    (lambda: False, torch.set_flush_denormal),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (_backends.cuda.flash_sdp_enabled, _backends.cuda.enable_flash_sdp),
    (_backends.cuda.math_sdp_enabled, _backends.cuda.enable_math_sdp),
]
_OPTIONS = [
    ("backends.mkldnn", "enabled"),
    *((f"backends{part}", "fp32_precision") for part in ("", ".cuda.matmul", ".cudnn", ".mkldnn")),
    *((f"backends.mkldnn.{op}", "fp32_precision") for op in ("matmul", "conv", "rnn")),
    *((f"backends.cudnn.{op}", "fp32_precision") for op in ("conv", "rnn")),
]
for _path, _name in _OPTIONS:
    _owner = attrgetter(_path)(torch)
    _SETTINGS.append((partial(getattr, _owner, _name), partial(setattr, _owner, _name)))


class Snapshot:
    """Python's and torch's global settings, as they are now."""

    def __init__(self) -> None:
        self._values = [read() for read, _ in _SETTINGS]
        self.restore_compiler = compiler_settings()  # slow, so once after the cells

    def restore(self) -> None:
        for (_, write), value in zip(_SETTINGS, self._values, strict=True):
            write(value)
        leave_all_modes()
        torch.compiler.set_stance("default")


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
