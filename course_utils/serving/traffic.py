"""The bytes that a rank sends, if every collective goes around a ring."""

from collections.abc import Sequence
from typing import Any

from course_utils.serving.collectives import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    REDUCE_SCATTER,
    matmul_all_reduce,
)
from course_utils.serving.defining import kernel_of
from course_utils.torch_private import TorchDispatchMode


def ring_share(op: Any, ranks: int) -> float:
    """The bytes that a rank sends for each byte that it hands to the collective."""
    away = (ranks - 1) / ranks
    return {ALL_REDUCE: 2 * away, REDUCE_SCATTER: away, ALL_GATHER: ranks - 1, ALL_TO_ALL: away}[op]


class Traffic(TorchDispatchMode):
    """`with Traffic(rank, ranks) as traffic:` counts the block's bytes in `traffic.sent`."""

    def __init__(self, rank: int, ranks: int) -> None:
        super().__init__()
        self.rank, self.ranks, self.sent = rank, ranks, 0.0
        self.supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is matmul_all_reduce:
            with self:  # to see the collectives inside it
                return kernel_of(func)(*args)
        if func is ALL_TO_ALL:
            x, _, send, _ = args
            self.sent += x.nbytes * (1 - send[self.rank] / len(x)) if len(x) else 0
        elif func in (ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER):
            self.sent += args[0].nbytes * ring_share(func, self.ranks)
        return self.call(func, args, kwargs or {})

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)
