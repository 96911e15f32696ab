"""Define a custom op so that one name serves to call it and to recognise it in a graph."""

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
