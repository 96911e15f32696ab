"""Time functions against each other. Times are shown to students, and never marked."""

import time
from collections.abc import Callable
from typing import Any

import torch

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


def measure_roofs() -> tuple[float, float]:
    """This machine's bytes a second in reading memory, and operations a second in a product."""
    large, square = torch.ones(2**25), torch.ones(768, 768)
    reading, multiplying = best_times(large.sum, lambda: square @ square, rounds=5)
    return large.nbytes / reading, 2 * 768**3 / multiplying
