"""Measure the work that a function really does, whatever its graph looks like."""

import copy
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from course_utils.torch_private import TorchDispatchMode, storage_id

_MATRIX_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "addbmm")


def ops_run_on(source: Tensor, function: Callable[..., Any], inputs: Sequence[Any]) -> Counter[str]:
    """Count the ATen ops that read `source`, one of the inputs, or a result made from it.

    The function runs on copies. Views are free, and are not counted.
    """
    source, inputs = copy.deepcopy((source, list(inputs)))
    with _Following(source) as meter, torch.set_grad_enabled(torch.is_grad_enabled()):
        function(*inputs)
    return meter.ops


@dataclass
class Usage:
    """What a call allocated and computed. Its inputs are not counted."""

    largest: int = 0  # elements in the largest allocation
    peak_bytes: int = 0
    held_bytes: int = 0  # still alive at the end: the result, and what autograd saved
    multiply_adds: int = 0  # in matrix products


def measure(function: Callable[..., Any], *args: Any) -> tuple[Any, Usage]:
    """Return the function's result, and what it took to get it."""
    with _Metering() as meter:
        result = function(*args)
    return result, replace(meter.usage, held_bytes=meter.live_bytes)


class _Metering(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.usage, self.live_bytes = Usage(), 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _by_storage(*args, *(kwargs or {}).values())
        for key, tensor in _by_storage(result).items():
            if key not in given:
                self._allocated(tensor)
        if func.overloadpacket.__name__.rstrip("_") in _MATRIX_PRODUCTS:
            left, right = [arg for arg in args if isinstance(arg, Tensor)][-2:]
            self.usage.multiply_adds += left.numel() * right.shape[-1]
        return result

    def _allocated(self, tensor: Tensor) -> None:
        storage, usage = tensor.untyped_storage(), self.usage
        self.live_bytes += storage.nbytes()
        weakref.finalize(storage, self._freed, storage.nbytes())
        usage.largest = max(usage.largest, storage.nbytes() // tensor.element_size())
        usage.peak_bytes = max(usage.peak_bytes, self.live_bytes)

    def _freed(self, size: int) -> None:
        self.live_bytes -= size


class _Following(TorchDispatchMode):
    def __init__(self, source: Tensor) -> None:
        super().__init__()
        self.ops: Counter[str] = Counter()
        # Holding the tensors keeps their storage ids from being used again.
        self.reached = {storage_id(source): source}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _by_storage(*args, *(kwargs or {}).values())
        if not func.is_view and self.reached.keys() & given.keys():
            self.ops[func.overloadpacket.__name__] += 1
            self.reached |= _by_storage(result)
        return result


def _by_storage(*values: Any) -> dict[int, Tensor]:
    """The tensors among an op's arguments or results, which nest only as lists and tuples."""
    found = {}
    for value in values:
        if isinstance(value, Tensor):
            found[storage_id(value)] = value
        elif isinstance(value, (list, tuple)):
            found |= _by_storage(*value)
    return found
