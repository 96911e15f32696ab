"""What is known at compile time about the value of a node."""

import math
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from course_utils.torch_private import storage_id, tree_leaves


def example_value(node: Node) -> Any:
    """The fake tensor or other value that Dynamo or aot_autograd recorded for the node, or None."""
    return node.meta.get("example_value", node.meta.get("val"))


def memory_of(node: Node) -> str | None:
    """A name for the memory that holds the node's tensor: equal names may be the same memory.

    It is the name of the node that allocated it. The graph's inputs, its constants and their views
    all give "inputs", because a later call may pass overlapping tensors without a recompile. So
    does a node with no example value, since it could be anything. Other values give None.
    """
    value = example_value(node)
    if value is None:
        return "inputs"
    if not isinstance(value, torch.Tensor):
        return None
    storage = storage_id(value)
    owner = next(other for other in node.graph.nodes if _storage(other) == storage)
    return "inputs" if owner.op in ("placeholder", "get_attr") else owner.name


def shape_of(node: Any) -> tuple[Any, ...]:
    """The shape of the node's tensor; `()` for a number. A size that only the data decide is a
    name, such as "u0", so that shapes can always be compared.
    """
    return tuple(map(plain_size, getattr(_value(node), "shape", ())))


def plain_size(size: Any) -> int | str:
    """An integer, or the name of a symbolic one."""
    return int(text) if (text := str(size)).isdigit() else text


def dtype_of(node: Any) -> Any:
    """The dtype of the node's tensor; None for a number."""
    return getattr(_value(node), "dtype", None)


def same_kind(a: Any, b: Any) -> bool:
    """Whether both are nodes, with tensors of one shape and one dtype."""
    return dtype_of(a) is not None and (shape_of(a), dtype_of(a)) == (shape_of(b), dtype_of(b))


def elements(node: Node) -> float:
    """How many elements the result has. Infinity, unless it is tensors of sizes that are known."""
    values = tree_leaves(example_value(node))
    sizes = [value.numel() if isinstance(value, Tensor) else None for value in values]
    return sum(size if type(size) is int else math.inf for size in sizes)


def bytes_of(node: Node) -> int:
    """The size of the node's result, or of all its results. An unknown size counts as 0."""
    tensors = [value for value in tree_leaves(example_value(node)) if isinstance(value, Tensor)]
    return sum(t.numel() * t.element_size() for t in tensors if type(t.numel()) is int)


def constant_of(node: Any) -> Tensor | None:
    """The real tensor that a `get_attr` node stands for. None for anything else."""
    if not isinstance(node, Node) or node.op != "get_attr":
        return None
    value = attribute_of(node)
    return value if isinstance(value, Tensor) else None


def attribute_of(node: Node) -> Any:
    """What the target of a `get_attr` or `call_module` node names."""
    return attrgetter(str(node.target))(node.graph.owning_module)


def _storage(node: Node) -> int | None:
    value = example_value(node)
    return storage_id(value) if isinstance(value, torch.Tensor) else None


def _value(argument: Any) -> Any:
    return example_value(argument) if isinstance(argument, Node) else argument
