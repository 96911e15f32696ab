"""Launch a Triton kernel: on a GPU if its tensors are there, and else in Triton's interpreter.

Triton's own switch for that, TRITON_INTERPRET, has to be set before its first import, which torch
may make, and it rules out compiling. So this module turns the interpreter on for one launch.
Where Triton is missing, `triton` and `tl` are stand-ins that let a kernel's cell be run.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from course_utils.requirements import Requirement

if Requirement.TRITON.is_met:
    import triton
    import triton.language as tl
else:
    triton = SimpleNamespace(jit=lambda kernel: kernel)
    tl = SimpleNamespace(tensor=object, constexpr=object)


class OutOfBounds(IndexError):
    """On a GPU this access would read rubbish, or damage another tensor, and say nothing."""


class Accesses:
    """How often each element of each tensor was touched. `accesses["x_ptr"]` has x's shape."""

    def __init__(self, verb: str, tensors: Mapping[str, Tensor]) -> None:
        self._verb, self._tensors = verb, tensors
        self._counts = {name: np.zeros(_span(t), np.int64) for name, t in tensors.items()}

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._tensors[name]
        return torch.from_numpy(self._counts[name]).as_strided(tensor.shape, tensor.stride())

    def note(self, addresses: np.ndarray) -> None:
        """Count one load or store of a block, which has to lie within one tensor."""
        if addresses.size == 0:
            return
        places = {
            name: (addresses.astype(np.int64) - tensor.data_ptr()) // tensor.element_size()
            for name, tensor in self._tensors.items()
        }
        beyond = {
            name: np.maximum(-place, place + 1 - len(self._counts[name]))
            for name, place in places.items()
        }
        name = min(beyond, key=lambda name: (beyond[name].max() > 0, beyond[name].min()))
        if beyond[name].max() > 0:
            place, size = places[name][beyond[name].argmax()], len(self._counts[name])
            raise OutOfBounds(f"A {self._verb} reaches {name} + {place}, of {size} elements.")
        np.add.at(self._counts[name], places[name], 1)


@dataclass(frozen=True)
class Launch:
    """One run in the interpreter. `loads` and `stores` go by the names of the parameters."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    loads: Accesses
    stores: Accesses


_RECORDS: list[list[Launch]] = []


def launch(kernel: Any, grid: Sequence[int], *args: Any, **kwargs: Any) -> None:
    """What `kernel[grid](*args, **kwargs)` does on a GPU."""
    if not isinstance(kernel, triton.runtime.KernelInterface):
        raise TypeError(f"{kernel!r} is not a kernel. Is it decorated with @triton.jit?")
    devices = {arg.device.type for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)}
    if len(devices) > 1:
        raise ValueError(f"A launch takes tensors of one device, and got {sorted(devices)}.")
    if devices == {"cuda"}:
        kernel[tuple(grid)](*args, **kwargs)
        return
    from triton.runtime.interpreter import InterpretedFunction

    arguments = inspect.signature(kernel.fn).bind(*args, **kwargs).arguments
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    watched = Accesses("load", tensors), Accesses("store", tensors)
    try:
        with _interpreting(*watched), np.errstate(all="ignore"):
            InterpretedFunction(kernel.fn)[tuple(grid)](*args, **kwargs)
    except triton.runtime.errors.InterpreterError as error:
        raise (error.__cause__ or error) from None
    for record in _RECORDS:
        record.append(Launch(kernel, tuple(grid), arguments, *watched))


@contextmanager
def recording() -> Iterator[list[Launch]]:
    """Collect the launches that the interpreter runs in this block."""
    _RECORDS.append([])
    try:
        yield _RECORDS[-1]
    finally:
        _RECORDS.pop()


@contextmanager
def _interpreting(loads: Accesses, stores: Accesses) -> Iterator[None]:
    # Imported while the language is patched, the compiler would keep the patches for good.
    import_module("triton.compiler.code_generator")
    interpreter = import_module("triton.runtime.interpreter")
    builder = interpreter.interpreter_builder
    load, store = builder.create_masked_load, builder.create_masked_store

    def watched_load(pointers: Any, mask: Any, other: Any, *rest: Any) -> Any:
        loads.note(pointers.data[mask.data.astype(bool)])
        block = load(pointers, mask, other, *rest)
        if other is None and block.data.dtype.kind == "f":
            block.data[~mask.data.astype(bool)] = np.nan  # undefined on a GPU, and here it shows
        return block

    def watched_store(pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        stores.note(pointers.data[mask.data.astype(bool)])
        return store(pointers, value, mask, *rest)

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)

    def bind(function: Any, block: Any, _: type) -> Callable[..., Any]:
        return function if block is None else partial(function, block)

    with ExitStack() as stack:
        stack.enter_context(patch.object(builder, "create_masked_load", watched_load))
        stack.enter_context(patch.object(builder, "create_masked_store", watched_store))
        # Helpers are @triton.jit functions too, as are `tl.sum` and a block's `.sum`.
        stack.enter_context(patch.object(triton.JITFunction, "__call__", call))
        stack.enter_context(patch.object(triton.JITFunction, "__get__", bind, create=True))
        stack.callback(interpreter._patch_lang(tl.sum.fn).restore)
        yield


def _span(tensor: Tensor) -> int:
    """The elements from the tensor's first to its last, with any gaps between them."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
