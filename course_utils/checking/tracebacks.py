"""Reduce an error to the part that the student wrote."""

import linecache
import traceback
from collections.abc import Mapping
from types import FrameType
from typing import Any

from course_utils.torch_private import BackendCompilerFailed

MOST_FRAMES = 5
MOST_MESSAGE_LINES = 6


def unwritten(error: BaseException, namespace: Mapping[str, Any]) -> str | None:
    """The name of the student's function or class whose stub raised this error, if one did."""
    error = _unwrapped(error)
    if not isinstance(error, NotImplementedError):
        return unwritten(error.__cause__, namespace) if error.__cause__ else None
    frames = list(traceback.walk_tb(error.__traceback__))
    if not frames or frames[-1][0].f_globals is not namespace:
        return None
    return frames[-1][0].f_code.co_qualname.partition(".")[0]


def explain(error: BaseException, namespace: Mapping[str, Any]) -> str:
    """The error's message under the frames of the notebook's own code."""
    error = _unwrapped(error)
    frames = [
        _describe(frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals is namespace
    ]
    message = f"{type(error).__name__}: {error}".strip().splitlines()
    return "\n".join(frames[-MOST_FRAMES:] + message[:MOST_MESSAGE_LINES])


def is_out_of_memory(error: BaseException) -> bool:
    """Whether Python, or torch's allocator, was refused memory."""
    error = _unwrapped(error)
    from_torch = type(error) is RuntimeError and "DefaultCPUAllocator" in str(error)
    return from_torch or isinstance(error, MemoryError)


def _unwrapped(error: BaseException) -> BaseException:
    return error.inner_exception if isinstance(error, BackendCompilerFailed) else error


def _describe(frame: FrameType, line: int) -> str:
    code = frame.f_code
    place = "this cell" if code.co_name == "<module>" else code.co_qualname
    return f"In {place}, line {line}:\n    {linecache.getline(code.co_filename, line).strip()}"
