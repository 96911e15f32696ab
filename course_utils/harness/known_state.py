"""Every case starts from torch's defaults, and leaves the student's own settings as they were."""

import contextlib
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from course_utils.torch_private import fresh_compiler
from course_utils.torch_private.state import default_settings, no_modes


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it is set only by `fp32_precision`, which is restored below
        return "highest"


def _flushes_denormals() -> bool:
    return sys.float_info.min / 2 == 0


def _anomaly_mode() -> tuple[bool, bool]:
    return torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()


def _option(path: str, default: object) -> tuple[Callable[[], Any], Callable[[Any], Any], Any]:
    owner, _, name = f"backends.{path}".rpartition(".")
    place = attrgetter(owner)(torch), name
    return partial(getattr, *place), partial(setattr, *place), default


# How to read each, how to write it, and its default. Some write others too, so the order matters.
_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], Any], Any]] = [
    (torch.get_default_dtype, torch.set_default_dtype, torch.float32),
    (_flushes_denormals, torch.set_flush_denormal, False),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode, 0),
    (_anomaly_mode, lambda both: torch.set_anomaly_enabled(*both), (False, True)),
    (torch.backends.cuda.flash_sdp_enabled, torch.backends.cuda.enable_flash_sdp, True),
    (torch.backends.cuda.math_sdp_enabled, torch.backends.cuda.enable_math_sdp, True),
    _option("mkldnn.enabled", True),
    (_matmul_precision, torch.set_float32_matmul_precision, "highest"),
    *(_option(f"{part}fp32_precision", "none") for part in ("", "cuda.matmul.", "mkldnn.")),
    *(_option(f"mkldnn.{op}.fp32_precision", "none") for op in ("matmul", "conv", "rnn")),
]


@contextlib.contextmanager
def known_state() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(no_modes())
        stack.enter_context(default_settings())
        stack.callback(_write, [read() for read, _, _ in _SETTINGS])
        _write([default for _, _, default in _SETTINGS])
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(random.setstate, random.getstate())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(fresh_compiler())
        yield


def _write(values: list[Any]) -> None:
    for (read, write, _), value in zip(_SETTINGS, values, strict=True):
        if read() != value:
            write(value)
