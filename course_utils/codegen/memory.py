"""The memory between kernels: one arena, in which buffers that are never live together overlap."""

import ctypes
import mmap
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from course_utils.torch_private import empty_strided_cpu

ALIGNMENT = 64
MIN_BYTES_FOR_HUGE_PAGES = 2**22

Key = TypeVar("Key")

# From each buffer's bytes, a multiple of ALIGNMENT, and the steps in which it is live: its offset.
MemoryPlanner = Callable[[Mapping[Any, int], Mapping[Any, range]], Mapping[Any, int]]


def side_by_side(sizes: Mapping[Key, int], lives: Mapping[Key, range]) -> dict[Key, int]:
    """The plan in which no byte is used twice."""
    return dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))


def lives_of(steps: Sequence[Sequence[Key]]) -> dict[Key, range]:
    """From the buffers of each step, the steps from the first to the last that has each buffer."""
    lives: dict[Key, range] = {}
    for moment, buffers in enumerate(steps):
        for buffer in buffers:
            lives[buffer] = range(lives[buffer].start if buffer in lives else moment, moment + 1)
    return lives


def live_bytes(buffers: Iterable[tuple[range, int]]) -> Counter[int]:
    """From each buffer's life and bytes, those in use at each step. No plan beats the most."""
    live = Counter[int]()
    for life, size in buffers:
        live.update(dict.fromkeys(life, size))
    return live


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
