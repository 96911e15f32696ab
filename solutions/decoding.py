"""Lab 23: a token at a time."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any


def plan_memory(sizes: Mapping[Any, int], lives: Mapping[Any, range]) -> dict[Any, int]:
    """The offset of each buffer in one arena."""
    offsets: dict[Any, int] = {}
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by the step
    for buffer in sorted(sizes, key=lambda buffer: -sizes[buffer]):
        size, start = sizes[buffer], 0
        for low, high in sorted({span for step in lives[buffer] for span in taken[step]}):
            if start + size <= low:
                break
            start = max(start, high)
        offsets[buffer] = start
        for step in lives[buffer]:
            taken[step].append((start, start + size))
    return offsets
