"""The rank launcher."""

import os
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from course_utils.ranks import can_run_ranks, run_on_ranks

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not can_run_ranks(), reason="ranks need fork and gloo"),
]


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    before = psutil.Process().children()
    yield
    assert psutil.Process().children() == before


def test_ranks_communicate_and_see_local_definitions():
    scale = 10

    def total(rank):
        dist.all_reduce(value := torch.tensor(scale * (rank + 1)))
        return rank, value

    assert run_on_ranks(total, ranks=3) == [(0, 60), (1, 60), (2, 60)]


@pytest.mark.parametrize(
    ("fault", "error", "cause"),
    [
        (lambda: 1 / 0, RuntimeError, "(?s)Rank 1 failed.*ZeroDivisionError"),
        (lambda: os._exit(0), RuntimeError, "Rank 1 ended"),
        (lambda: time.sleep(600), TimeoutError, "rank 0 and 1.*3 seconds"),
    ],
    ids=["error", "crash", "hang"],
)
def test_a_fault_on_one_rank_ends_them_all(fault, error, cause):
    with pytest.raises(error, match=cause):
        run_on_ranks(lambda rank: fault() if rank else time.sleep(600), seconds=3)
