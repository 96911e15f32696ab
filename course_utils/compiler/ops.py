"""How the course's own ops are defined."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Kernel = Callable[..., Any]

_KERNELS: dict[Any, Kernel] = {}


def custom_op(fake: Kernel | None = None, writes: Sequence[str] = ()) -> Callable[[Kernel], Any]:
    """A kernel that never looks at a value is its own fake kernel."""

    def define(kernel: Kernel) -> Any:
        name = kernel.__name__
        definition = torch.library.custom_op(f"serving::{name}", kernel, mutates_args=writes)
        definition.register_fake(fake or kernel)
        op = getattr(torch.ops.serving, name).default
        _KERNELS[op] = kernel
        return op

    return define


def kernel_of(op: Any) -> Kernel:
    """The Python function that runs when the op is called."""
    return _KERNELS[op]


def without_dispatch(op: Any) -> Kernel:
    """For one of our ops its kernel, which saves the dispatcher's time. Any other is itself."""
    return _KERNELS.get(op, op)
