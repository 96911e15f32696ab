"""Measure the work that a function really does, whatever its graph looks like."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from course_utils.torch_private import TorchDispatchMode, storage_id, tree_leaves


def ops_run_on(source: Tensor, function: Callable[..., Any], inputs: Sequence[Any]) -> Counter[str]:
    """Count the ATen ops that read `source`, one of the inputs, or a result made from it.

    The function runs on copies. Views are free, and are not counted.
    """
    source, inputs = copy.deepcopy((source, list(inputs)))
    with _Following(source) as meter, torch.set_grad_enabled(torch.is_grad_enabled()):
        function(*inputs)
    return meter.ops


class _Following(TorchDispatchMode):
    def __init__(self, source: Tensor) -> None:
        super().__init__()
        self.ops: Counter[str] = Counter()
        # Holding the tensors keeps their storage ids from being used again.
        self.reached = {storage_id(source): source}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view and self.reached.keys() & _by_storage((args, kwargs)).keys():
            self.ops[func.overloadpacket.__name__] += 1
            self.reached |= _by_storage(result)
        return result


def _by_storage(values: Any) -> dict[int, Tensor]:
    return {storage_id(value): value for value in tree_leaves(values) if isinstance(value, Tensor)}
