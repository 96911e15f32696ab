"""Collectives as a model calls them. In a graph, each is a node that starts it and one that waits.

All of them work on the rows of a tensor, and among all the ranks.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from course_utils.compiler.ops import custom_op
from course_utils.torch_private import COLLECTIVE_OPS

WORLD = "0"  # torch's name for the first process group

ALL_REDUCE = COLLECTIVE_OPS.all_reduce.default
REDUCE_SCATTER = COLLECTIVE_OPS.reduce_scatter_tensor.default
ALL_GATHER = COLLECTIVE_OPS.all_gather_into_tensor.default
ALL_TO_ALL = COLLECTIVE_OPS.all_to_all_single.default
WAIT = COLLECTIVE_OPS.wait_tensor.default
COLLECTIVES = (ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, ALL_TO_ALL)


def all_reduce(x: Tensor, reduction: str = "sum") -> Tensor:
    """Every rank gets the sum of all the ranks' tensors, or their "max"."""
    return WAIT(ALL_REDUCE(x, reduction, WORLD))


def reduce_scatter(x: Tensor, ranks: int) -> Tensor:
    """The sum is cut into equal runs of rows, and rank r gets run r."""
    return WAIT(REDUCE_SCATTER(x, "sum", ranks, WORLD))


def all_gather(x: Tensor, ranks: int) -> Tensor:
    """Every rank gets all the ranks' rows, in the order of the ranks."""
    return WAIT(ALL_GATHER(x, ranks, WORLD))


def all_to_all(x: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
    """The next `send[r]` rows go to rank r. The result has `receive[r]` rows from each rank r."""
    return WAIT(ALL_TO_ALL(x.contiguous(), list(receive), list(send), WORLD))


@custom_op(lambda x, ranks: x.new_empty(x.shape[0] // ranks, *x.shape[1:]))
def own_rows(x: Tensor, ranks: int) -> Tensor:
    """The run of rows that a reduce-scatter would give this rank. Nothing is sent."""
    return x.tensor_split(ranks)[dist.get_rank()].clone(memory_format=torch.contiguous_format)


@custom_op(lambda a, b, group_name: a @ b)
def matmul_all_reduce(a: Tensor, b: Tensor, group_name: str) -> Tensor:
    """The ranks' sum of `a @ b`. The first half travels while the second is being computed."""
    started = [ALL_REDUCE(half @ b, "sum", group_name) for half in a.chunk(2)]
    return torch.cat([WAIT(half) for half in started])


def ring_share(op: Any, ranks: int) -> float:
    """The bytes that a rank sends for each byte that it hands to the collective."""
    away = (ranks - 1) / ranks
    return {ALL_REDUCE: 2 * away, REDUCE_SCATTER: away, ALL_GATHER: ranks - 1, ALL_TO_ALL: away}[op]
