"""Collectives as a model calls them. In a graph, each is a node that starts it and one that waits.

All of them work on the rows of a tensor, and among all the ranks.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from course_utils.serving.defining import custom_op

WORLD = "0"  # torch's name for the first process group

_ops = torch.ops._c10d_functional
ALL_REDUCE = _ops.all_reduce.default
REDUCE_SCATTER = _ops.reduce_scatter_tensor.default
ALL_GATHER = _ops.all_gather_into_tensor.default
ALL_TO_ALL = _ops.all_to_all_single.default
WAIT = _ops.wait_tensor.default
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
