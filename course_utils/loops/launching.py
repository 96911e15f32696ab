"""How a compiled kernel is called on tensors."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from course_utils.compiler.layouts import copy_into
from course_utils.loops.bodies import Kernel
from course_utils.loops.libraries import kernel_folder, open_library
from course_utils.torch_private import FakeTensor, empty_strided_cpu, guard_on, named_in_the_profile

__all__ = ["c_function_in", "kernel_folder", "kernel_launched_by", "laid_out", "launcher"]


def c_function_in(library: Path, kernel: Kernel) -> Callable[..., None]:
    """It takes the address of each input, and then that of the result."""
    function = open_library(library)[kernel.name]
    function.argtypes, function.restype = [ctypes.c_void_p] * (len(kernel.buffers) + 1), None
    return function


def launcher(library: Path, kernel: Kernel) -> Callable[..., Tensor]:
    """A function of the tensors for `kernel.inputs`, which returns the kernel's result.

    C trusts its pointers, so each tensor is first held to the layout that the code assumes.
    """
    function, name = c_function_in(library, kernel), kernel.name
    layouts = [_layout_of(tensor) for tensor in kernel.buffers.values()]
    shape, strides, dtype = _layout_of(kernel.result)
    quick_tests: dict[bool, Callable[..., bool]] = {}  # by grad mode, for tensors that have fitted

    def launch(*tensors: Tensor, out: Tensor | None = None) -> Tensor:
        fits = quick_tests.get(torch.is_grad_enabled())
        if fits is None or not fits(*tensors):
            if any(isinstance(tensor, FakeTensor) for tensor in tensors):
                return torch.empty_strided(shape, strides, dtype=dtype)
            tensors = tuple(laid_out(t, *each) for t, each in zip(tensors, layouts, strict=True))
            quick_tests[torch.is_grad_enabled()] = guard_on(*tensors)
        result = empty_strided_cpu(shape, strides, dtype) if out is None else out
        with named_in_the_profile(name):
            function(*map(Tensor.data_ptr, tensors), result.data_ptr())
        return result

    def bound_to(tensors: list[Tensor], out: Tensor) -> Callable[[], None] | None:
        """The bare C function on these very tensors, unless one would have to be copied."""
        if any(laid_out(t, *each) is not t for t, each in zip(tensors, layouts, strict=True)):
            return None
        addresses = [tensor.data_ptr() for tensor in (*tensors, out)]

        def bound() -> None:
            with named_in_the_profile(name):
                function(*addresses)

        vars(bound).update(keeps_alive=(tensors, out))
        return bound

    launch.__name__ = launch.__qualname__ = kernel.name
    vars(launch).update(kernel=kernel, bound_to=bound_to)
    return launch


def kernel_launched_by(node: Any) -> Kernel | None:
    """The kernel that a node launches, if it launches one."""
    return getattr(node.target, "kernel", None) if node.op == "call_function" else None


def _layout_of(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def laid_out(tensor: Tensor, shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    """The tensor, or a copy of it, as C expects it."""
    if (tensor.shape, tensor.dtype, tensor.device.type) != (shape, dtype, "cpu"):
        found = f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        raise ValueError(
            f"This kernel is for {dtype} of shape {shape} on the CPU, and got {found}."
        )
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError("A kernel has no gradient. Use torch.no_grad(), or aot_autograd's graphs.")
    pairs = zip(shape, strides, tensor.stride(), strict=True)
    # The memory of `z.conj().imag` has the other sign.
    if all(size == 1 or a == b for size, a, b in pairs) and not tensor.is_neg():
        return tensor
    return copy_into(torch.empty_strided(shape, strides, dtype=dtype), tensor)
