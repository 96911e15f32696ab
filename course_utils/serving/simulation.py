"""Count the bytes that ranks send, and run ranks as threads of this process.

A mistake that would hang real ranks is an error here.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from course_utils.serving.collectives import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    COLLECTIVES,
    REDUCE_SCATTER,
    WAIT,
    matmul_all_reduce,
    own_rows,
    ring_share,
)
from course_utils.serving.kernels import kernel_of
from course_utils.torch_private import TorchDispatchMode, storage_id

_REDUCTIONS = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin}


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


def simulate_ranks(function: Callable[[int], Any], ranks: int = 2) -> tuple[list[Any], list[int]]:
    """What `function(rank)` returns on each rank, and the bytes that each one sends."""
    meeting = _Meeting(ranks)
    modes = [_Rank(rank, meeting) for rank in range(ranks)]
    results: list[Any] = [None] * ranks
    errors: list[BaseException] = []

    def be(mode: _Rank) -> None:
        try:
            with mode, torch.no_grad():
                results[mode.rank] = function(mode.rank)
            meeting.exchange(mode.rank, "has finished", None)
        except BaseException as error:
            errors.append(error)
            meeting.barrier.abort()

    threads = [threading.Thread(target=be, args=[mode], daemon=True) for mode in modes]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return results, [round(mode.sent) for mode in modes]


class _Meeting:
    def __init__(self, ranks: int) -> None:
        self.barrier = threading.Barrier(ranks)
        self._table: list[tuple[str, Any]] = [("", None)] * ranks

    def exchange(self, rank: int, purpose: str, gift: Any) -> list[Any]:
        """Wait for all the ranks, and return what each has brought."""
        self._table[rank] = purpose, gift
        self.barrier.wait()
        purposes, gifts = zip(*self._table, strict=True)
        self.barrier.wait()
        if len(set(purposes)) > 1:
            each = ", while ".join(f"rank {index} {text}" for index, text in enumerate(purposes))
            raise RuntimeError(f"The ranks are out of step: {each}.")
        return list(gifts)


class _Rank(Traffic):
    def __init__(self, rank: int, meeting: _Meeting) -> None:
        super().__init__(rank, meeting.barrier.parties)
        self._meeting = meeting
        self._under_way: dict[int, tuple[Tensor, Tensor]] = {}

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op is WAIT:
            if arrived := self._under_way.pop(storage_id(args[0]), None):
                arrived[0].copy_(arrived[1])
            return args[0]
        if op is own_rows:
            return args[0].tensor_split(args[1])[self.rank].contiguous().clone()
        if op not in COLLECTIVES:
            return op(*args, **kwargs)
        result = self._all_to_all(*args) if op is ALL_TO_ALL else self._collective(op, *args)
        # Until its wait, a real result holds whatever was in its memory before.
        unready = torch.full(result.shape, 77, dtype=result.dtype)
        self._under_way[storage_id(unready)] = unready, result
        return unready

    def _collective(self, op: Any, x: Tensor, *settings: Any) -> Tensor:
        purpose = f"calls {op.overloadpacket.__name__} on {tuple(x.shape)} values of {x.dtype}"
        parts = self._meeting.exchange(self.rank, purpose, x.clone())
        if op in (ALL_GATHER, REDUCE_SCATTER) and settings[-2] != self.ranks:
            raise RuntimeError(f"A collective for {settings[-2]} ranks is run by {self.ranks}.")
        if op is ALL_GATHER:
            return torch.cat(parts)
        total = _REDUCTIONS[settings[0]](torch.stack(parts), 0).to(x.dtype)  # type: ignore[operator]
        if op is REDUCE_SCATTER and len(x) % self.ranks:
            raise RuntimeError(f"{len(x)} rows cannot be scattered among {self.ranks} ranks.")
        return total.tensor_split(self.ranks)[self.rank] if op is REDUCE_SCATTER else total

    def _all_to_all(self, x: Tensor, receive: list[int], send: list[int], _: str) -> Tensor:
        purpose = f"calls all_to_all on rows of {tuple(x.shape[1:])} values of {x.dtype}"
        everything = self._meeting.exchange(self.rank, purpose, x.clone().split(send))
        parts = [pieces[self.rank] for pieces in everything]
        if (sizes := [len(part) for part in parts]) != receive:
            raise RuntimeError(f"Rank {self.rank} expects {receive} rows, and is sent {sizes}.")
        return torch.cat(parts)
