"""Hand the caller its results as the program would have, whatever the passes did inside."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from course_utils.graphs import example_value, storage_id
from course_utils.torch_private import tree_leaves

Strides = tuple[int, ...]
Boxed = Callable[[list[Any]], Any]


def promises(gm: GraphModule) -> list[Strides | None]:
    """The strides of each result that has its memory to itself. None for the others."""
    outputs = [_value(node) for node in tree_leaves(gm.graph.output_node().args[0])]
    inputs = [_value(node) for node in gm.graph.find_nodes(op="placeholder")]
    memory = [storage_id(value) for value in (*inputs, *outputs) if isinstance(value, Tensor)]

    def promise(value: Any) -> Strides | None:
        if not isinstance(value, Tensor) or memory.count(storage_id(value)) > 1:
            return None
        return value.stride() if all(type(s) is int and s > 0 for s in value.stride()) else None

    return list(map(promise, outputs))


def keeping(promised: list[Strides | None], compiled: Boxed, gm: GraphModule) -> Boxed:
    """Copy a result that has other strides by now, or that has become one of the constants."""
    constants = {storage_id(tensor) for tensor in (*gm.buffers(), *gm.parameters())}

    def settle(value: Any, strides: Strides | None) -> Any:
        if strides is not None and strides != value.stride():
            like = torch.empty_strided(value.shape, strides, dtype=value.dtype, device=value.device)
            return like.copy_(value)
        is_constant = isinstance(value, Tensor) and storage_id(value) in constants
        return value.clone() if is_constant else value

    def run(inputs: list[Any]) -> list[Any]:
        return [settle(*pair) for pair in zip(compiled(inputs), promised, strict=True)]

    run._boxed_call = getattr(compiled, "_boxed_call", False)  # type: ignore[attr-defined]
    return run


def _value(node: Any) -> Any:
    return example_value(node) if isinstance(node, Node) else node
