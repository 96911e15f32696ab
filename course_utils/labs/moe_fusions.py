"""Lab 12: read and make the splits of a lowered graph."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from course_utils.graphs import (
    add_call,
    add_constant,
    arguments,
    aten,
    example_value,
    find_calls,
    is_call,
    plain_size,
    result_of,
    shape_of,
)

SPLIT, CAT = aten.split_with_sizes.default, aten.cat.default


def sizes_of(split: Node) -> list[int | str]:
    """The sizes of the pieces, written as `shape_of` writes them."""
    return list(map(plain_size, map_arg(_sizes(split), example_value)))


def siblings(gm: GraphModule) -> list[list[Node]]:
    """Lists of calls that look alike, with one user of each piece of a split, in the pieces' order.

    The calls of a list have one target, their piece in the same place, and equal plain arguments.
    Nothing is promised of their other nodes. No call is in two lists.
    """
    found: list[list[Node]] = []
    for split in find_calls(gm, SPLIT):
        users = [_users_by_look(result_of(split, index)) for index in range(len(_sizes(split)))]
        for look in list(users[0]):
            for nodes in zip(*(of_piece[look] for of_piece in users), strict=False):
                if all(set(nodes).isdisjoint(earlier) for earlier in found):
                    found.append(list(nodes))
    return found


def split_again(nodes: Sequence[Node], whole: Node, like: Node) -> None:
    """Split `whole` into as many rows as the split `like` does. The pieces replace `nodes`."""
    split = add_call(whole.next, SPLIT, whole, _sizes(like))
    for index, node in enumerate(nodes):
        node.replace_all_uses_with(add_call(split.next, operator.getitem, split, index))


def counts_for(split: Node) -> Node | None:
    """A node whose tensor holds the split's sizes, if they are fixed or were read from one."""
    sizes = _sizes(split)
    if all(type(size) is int for size in sizes):
        return add_constant(split, torch.tensor(sizes))
    if not all(is_call(size, aten._local_scalar_dense.default) for size in sizes):
        return None
    picks = [size.args[0] for size in sizes]
    if not all(is_call(pick, aten.select.int) for pick in picks):
        return None
    counts = picks[0].args[0]
    in_order = all(pick.args == (counts, 0, index) for index, pick in enumerate(picks))
    return counts if in_order and shape_of(counts) == (len(sizes),) else None


def _sizes(split: Node) -> list[Any]:
    return list(arguments(split)["split_sizes"])


def _users_by_look(piece: Node | None) -> dict[tuple[Any, str], list[Node]]:
    users = defaultdict(list)
    for user in sorted(piece.users if piece else ()):
        if user.op == "call_function":
            marked = map_arg((user.args, user.kwargs), lambda node: [node is piece])
            users[user.target, repr(marked)].append(user)
    return users
