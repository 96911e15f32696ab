"""Whether a notebook's cells are being run for a person, or only for their definitions."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# A lesson's cell calls `check` or draws with no argument that could carry this.
_HEADLESS = ContextVar("headless", default=False)


@contextmanager
def headless() -> Iterator[None]:
    """In this block, checks, pictures, timings, downloads and the fuzzer do next to nothing."""
    token = _HEADLESS.set(True)
    try:
        yield
    finally:
        _HEADLESS.reset(token)


def is_headless() -> bool:
    """True inside `headless()`, and in the kernel of stock nbgrader's `autograde`."""
    return _HEADLESS.get() or os.getenv("NBGRADER_EXECUTION") == "autograde"
