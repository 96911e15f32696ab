"""What a command costs, with all the processes that it starts."""

import contextlib
import os
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Cost:
    wall: float
    cpu: float
    peak_bytes: int  # these two are measured only on request
    own_cpu: float  # of the command's first process, when it was last looked at


def cost_of(command: Sequence[str | Path], cwd: Path, memory: bool = False) -> Cost:
    """Looking at `memory` takes some time itself. Pages that processes share are counted once."""
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    start, busy, peak = time.perf_counter(), _busy_seconds(), 0
    own = 0.0
    with tempfile.TemporaryFile("w+") as log:
        environment = os.environ | {"PATH": path}
        process = subprocess.Popen(command, cwd=cwd, env=environment, stdout=log, stderr=log)
        while process.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.5 if memory else None)
            if process.returncode is None:
                own = sum(psutil.Process(process.pid).cpu_times()[:2])
            peak = max(peak, sum(map(_share_of_memory, psutil.Process().children(recursive=True))))
        if process.returncode != 0:
            log.seek(0)
            raise SystemExit(log.read())
    return Cost(time.perf_counter() - start, _busy_seconds() - busy, peak, own)


def _busy_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def _share_of_memory(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        return process.memory_full_info().pss
    return 0
