"""Give each buffer a place in one arena. Two may share bytes if they are never live together."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

ALIGNMENT = 64

Key = TypeVar("Key")


def plan_memory(sizes: Mapping[Key, int], lives: Mapping[Key, range]) -> tuple[dict[Key, int], int]:
    """The offset of each, and the arena's size. The largest go first, each as low as it fits."""
    offsets: dict[Key, int] = {}
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by the step
    for key in sorted(sizes, key=lambda key: -sizes[key]):
        size, start = -(-sizes[key] // ALIGNMENT) * ALIGNMENT, 0
        for low, high in sorted({span for moment in lives[key] for span in taken[moment]}):
            if start + size <= low:
                break
            start = max(start, high)
        offsets[key] = start
        for moment in lives[key]:
            taken[moment].append((start, start + size))
    return offsets, max((offsets[key] + sizes[key] for key in sizes), default=0)
