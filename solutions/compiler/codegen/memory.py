"""The memory between kernels: one arena, in which buffers that are never live together overlap."""

import ctypes
import mmap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from course_utils.torch_private import empty_strided_cpu

ALIGNMENT = 64
MIN_BYTES_FOR_HUGE_PAGES = 2**22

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


class Arena:
    """All graphs share the idle ones. Its first bytes are where kernels note a bad index."""

    _idle: ClassVar[list["Arena"]] = []

    def __init__(self, size: int) -> None:
        self._memory = allocate((size,), (1,), torch.uint8)
        self.size, self.address = size, self._memory.data_ptr()
        self._fault = (ctypes.c_int64 * 2).from_address(self.address)
        self._fault[0] = 0

    @classmethod
    def take(cls, size: int) -> "Arena":
        try:
            arena = cls._idle.pop()
        except IndexError:  # calls that overlap in time each have one
            return cls(size)
        return arena if arena.size >= size else cls(size)

    def give_back(self) -> None:
        if self._fault[0]:
            size, index = self._fault
            raise IndexError(f"index {index} is out of bounds for a dimension of size {size}")
        self._idle.append(self)


def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Linux is quicker to give huge pages than many small ones, and they are quicker to read."""
    tensor = empty_strided_cpu(shape, strides, dtype)
    if tensor.nbytes >= MIN_BYTES_FOR_HUGE_PAGES and hasattr(mmap, "MADV_HUGEPAGE"):
        start = ctypes.c_void_p(tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE)
    return tensor
