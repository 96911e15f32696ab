"""Defaults of Python and its libraries that cost a process of ours time."""

import gc
import sys
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


def run_tuned(work: Callable[[], Result]) -> Result:
    """For the outermost call of a process. The collector stays as this leaves it."""
    gc.set_threshold(100_000, 20, 100)  # a full collection walks all of torch's objects
    # jsonschema would spend a second on a grammar for IRIs, which no notebook's schema checks.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    return work()


# Python keeps frames in blocks of 16 kB, and asks the system for one each time that a call crosses
# into it. Dynamo's deep calls do so thousands of times a second. A frame of just over a megabyte
# gets a block of two, whose other half then holds all the calls below it.
run_tuned.__code__ = run_tuned.__code__.replace(co_stacksize=2**17)
