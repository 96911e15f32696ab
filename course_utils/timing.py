"""Time functions against each other. Times are shown to students, and never marked."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from course_utils.headless import is_headless


def best_times(*functions: Callable[[], Any], rounds: int = 60) -> list[float]:
    """The shortest time of each, in seconds. They take turns, so that noise falls on all alike."""
    # Once glibc has freed a large block, it keeps smaller ones for reuse. Until then it returns
    # them to the system, and page faults can cost more than the work being timed.
    torch.empty(30 * 2**20, dtype=torch.uint8)
    best = [float("inf")] * len(functions)
    for _ in range(1 if is_headless() else rounds):
        for index, function in enumerate(functions):
            start = time.perf_counter()
            function()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def reading_speed(floats: Tensor) -> float:
    """Bytes a second, for the quickest of three plain loops over the vector."""
    loops = floats.sum, floats.max, partial(torch.dot, floats, floats)
    return floats.nbytes / min(best_times(*loops, rounds=10))


def product_speed() -> float:
    """Operations a second, in a large product of the library's."""
    square = torch.ones(768, 768)
    return 2 * 768**3 / best_times(lambda: square @ square, rounds=10)[0]
