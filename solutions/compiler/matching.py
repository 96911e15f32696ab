"""Steps for a pattern that walks from node to node, where a declared one would match one graph."""

from typing import Any

import torch
from torch.fx import Node

from course_utils.graphs import CAST, add_call, dtype_of, is_call


class Mismatch(Exception):
    """The graph departs from the pattern here."""


def expect(condition: object) -> None:
    if not condition:
        raise Mismatch


def operands(node: Any, op: Any, count: int = 2) -> tuple[Any, ...]:
    expect(is_call(node, op) and len(node.args) == count and not node.kwargs)
    return tuple(node.args)


def only_user(node: Node) -> Node:
    """With a second user the step would have to stay, and fusing would add work."""
    expect(len(node.users) == 1)
    return next(iter(node.users))


def _final_cast(node: Node) -> Node:
    """The cast that is the node's only user, or else the node."""
    user = next(iter(node.users))
    return user if len(node.users) == 1 and is_call(user, CAST) else node


def result_dtype(node: Node) -> torch.dtype:
    return dtype_of(_final_cast(node))


def cast(before: Node, node: Node, dtype: torch.dtype) -> Node:
    return node if dtype_of(node) == dtype else add_call(before, CAST, node, dtype)


def replace_cast(old: Node, new: Node) -> None:
    """A result that the model goes on to cast to the kernel's own dtype needs no cast at all."""
    if result_dtype(old) == dtype_of(new):
        _final_cast(old).replace_all_uses_with(new)
    else:
        old.replace_all_uses_with(cast(old, new, dtype_of(old)))
