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

MATRIX_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "addbmm")


def ops_run_on(source: Tensor, function: Callable[..., Any], inputs: Sequence[Any]) -> Counter[str]:
    """Count the ATen ops that read `source`, one of the inputs, or a result made from it.

    The function runs on copies. Views are free, and are not counted.
    """
    source, inputs = copy.deepcopy((source, list(inputs)))
    ops: Counter[str] = Counter()
    # Holding the tensors keeps their storage ids from being used again.
    reached = {storage_id(source): source}

    def follow(op: Any, arguments: tuple[Any, ...], result: Any) -> None:
        if not op.is_view and reached.keys() & _by_storage(*arguments).keys():
            ops[op.overloadpacket.__name__] += 1
            reached.update(_by_storage(result))

    with AfterEachOp(follow), torch.set_grad_enabled(torch.is_grad_enabled()):
        function(*inputs)
    return ops


@dataclass
class Usage:
    """What a call allocated and computed. Its inputs are not counted."""

    largest: int = 0  # elements in the largest allocation
    peak_bytes: int = 0
    held_bytes: int = 0  # still alive at the end: the result, and what autograd saved
    multiply_adds: int = 0  # in matrix products
    ops: int = 0  # of any kind and size


def measure(function: Callable[..., Any], *args: Any) -> tuple[Any, Usage]:
    """Return the function's result, and what it took to get it."""
    usage = Usage()

    def free(size: int) -> None:
        usage.held_bytes -= size

    def count(op: Any, arguments: tuple[Any, ...], result: Any) -> None:
        usage.ops += 1
        given = _by_storage(*arguments)
        for tensor in (tensor for key, tensor in _by_storage(result).items() if key not in given):
            storage = tensor.untyped_storage()
            weakref.finalize(storage, free, storage.nbytes())
            usage.held_bytes += storage.nbytes()
            usage.largest = max(usage.largest, storage.nbytes() // tensor.element_size())
            usage.peak_bytes = max(usage.peak_bytes, usage.held_bytes)
        if name := _product_name(op):
            first_factor = 1 if "add" in name else 0
            left, right = arguments[first_factor : first_factor + 2]
            usage.multiply_adds += left.numel() * right.shape[-1]

    with AfterEachOp(count):
        result = function(*args)
    return result, replace(usage)


def with_products_spoilt(function: Callable[..., Any], *args: Any) -> Any:
    """The function's result if each matrix product that `measure` would count were too large.

    If that is its usual result, the real work is done where no meter can see it.
    """

    def spoil(op: Any, arguments: tuple[Any, ...], result: Any) -> None:
        if _product_name(op):
            result.mul_(1.5)

    with AfterEachOp(spoil):
        return function(*args)


class AfterEachOp(TorchDispatchMode):
    """The code that runs under a mode can get hold of it, so this one holds no counts."""

    def __init__(self, observe: Callable[[Any, tuple[Any, ...], Any], None]) -> None:
        super().__init__()
        self._observe = observe

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._observe(func, (*args, *(kwargs or {}).values()), result)
        return result


def _product_name(op: Any) -> str | None:
    name = op.overloadpacket.__name__.rstrip("_")
    return name if name in MATRIX_PRODUCTS else None


def _by_storage(*values: Any) -> dict[int, Tensor]:
    """The tensors among an op's arguments or results, which nest only as lists and tuples."""
    found = {}
    for value in values:
        if isinstance(value, Tensor):
            found[storage_id(value)] = value
        elif isinstance(value, (list, tuple)):
            found |= _by_storage(*value)
    return found
