"""Run a function on several ranks: real processes that talk through gloo, on this machine only."""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from course_utils.errors import CourseError
from course_utils.requirements import Requirement, shortfall


def can_run_ranks() -> bool:
    """Ranks are forks, so that they know all that the notebook has defined."""
    return Requirement.FORK.is_met


def run_on_ranks(function: Callable[[int], Any], ranks: int = 2, seconds: int = 60) -> list[Any]:
    """Return what `function(rank)` gives on each rank, in a process group of them all.

    The first error on any rank is raised here. However this ends, no rank is left running.
    """
    if not can_run_ranks():
        raise CourseError(shortfall("This", [Requirement.FORK]))
    context, processes, waiting = multiprocessing.get_context("fork"), [], {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(ranks):
                ours, theirs = context.Pipe(duplex=False)
                job = function, rank, ranks, Path(folder) / "store", seconds, theirs
                processes.append(context.Process(target=_be_a_rank, args=job))
                processes[-1].start()
                theirs.close()
                waiting[ours] = rank
            return _gather(waiting, seconds)
        finally:
            for process in processes:
                if process.pid is not None:
                    process.kill()
                    process.join()


def _gather(waiting: dict[Any, int], seconds: int) -> list[Any]:
    results, deadline = {}, time.monotonic() + seconds
    while waiting:
        ready: list[Any] = wait(list(waiting), max(deadline - time.monotonic(), 0))
        if not ready:
            late = " and ".join(map(str, waiting.values()))
            raise TimeoutError(f"No result from rank {late} after {seconds} seconds.")
        for pipe in ready:
            rank = waiting.pop(pipe)
            try:
                results[rank], error = pickle.loads(pipe.recv_bytes())
            except EOFError:
                raise RuntimeError(f"Rank {rank} ended without a result.") from None
            if error:
                raise RuntimeError(f"Rank {rank} failed:\n{error}")
    return [results[rank] for rank in sorted(results)]


def _be_a_rank(
    function: Callable[[int], Any],
    rank: int,
    ranks: int,
    store: Path,
    seconds: int,
    pipe: Connection,
) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(seconds + 5)  # in case the process that would end this one is killed first
    torch.set_num_threads(1)  # the parent's thread pool did not come along, and would hang
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    try:
        dist.init_process_group("gloo", store.as_uri(), world_size=ranks, rank=rank)
        reply = pickle.dumps((function(rank), ""))
    except BaseException:
        reply = pickle.dumps((None, traceback.format_exc(limit=-4)))
    sys.stdout.flush()
    pipe.send_bytes(reply)
    signal.pause()  # another rank may still be talking to this one
