"""A process that stays beside one worker, watches its memory and disk, and clears up after it.

It reads one job on stdin, and the worker's replies go to its stdout. When stdin closes, because
the grader is done or has died, it ends the worker and all that the worker started.
"""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import psutil

from course_utils.sandbox import linux
from course_utils.sandbox.protocol import DISK_BYTES, Ending, Job

WATCH_SECONDS = 0.25


def watch_a_worker(start_worker: Callable[[Job, str], psutil.Process]) -> None:
    """`start_worker` gets the job and a scratch folder."""
    if sys.platform == "linux":
        linux.adopt_orphans()
    try:
        job = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):  # the grader has gone
        return
    with tempfile.TemporaryDirectory(prefix="compile-course-", ignore_cleanup_errors=True) as name:
        worker = start_worker(job, name)
        family = {worker}
        try:
            ending = _watch(worker, family, name, job.trial.limits.memory_bytes)
        finally:
            _end_all(worker, family)
    with contextlib.suppress(OSError):
        os.write(1, f"\n{json.dumps({'ended': ending.name})}\n".encode())


def _watch(
    worker: psutil.Process, family: set[psutil.Process], scratch: str, memory: int
) -> Ending:
    """Wait until the worker has to end, and say why. `family` gains the processes seen."""
    grader = threading.Thread(target=os.read, args=(0, 1), daemon=True)
    grader.start()
    while True:
        grader.join(WATCH_SECONDS)
        if not grader.is_alive():
            return Ending.DISMISSED
        with contextlib.suppress(psutil.TimeoutExpired):
            return Ending.KILLED if worker.wait(0) == -9 else Ending.EXITED
        family.update(psutil.Process().children(recursive=True))
        if sum(map(_resident_bytes, family)) > memory:
            return Ending.OUT_OF_MEMORY
        if _bytes_in(scratch) > DISK_BYTES:
            return Ending.OUT_OF_DISK


def _end_all(worker: psutil.Process, family: set[psutil.Process]) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(worker.pid, signal.SIGKILL)
    # Linux hands the reaper every orphan. Elsewhere, those that it has seen are all it can find.
    while left := {*filter(psutil.Process.is_running, family), *psutil.Process().children(True)}:
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(left, timeout=1)
        family = set()


def _resident_bytes(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        return process.memory_info().rss
    return 0


def _bytes_in(folder: str) -> int:
    total = 0
    with contextlib.suppress(OSError, RecursionError):  # files come and go meanwhile
        for parent, _, names in os.walk(folder):
            total += sum(Path(parent, name).lstat().st_size for name in names)
    return total


def _fresh_worker(job: Job, scratch: str) -> psutil.Process:
    command = [sys.executable, "-P", "-m", "course_utils.sandbox.lab_runner", scratch]
    worker = psutil.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    with contextlib.suppress(BrokenPipeError), worker.stdin as stdin:
        stdin.write(pickle.dumps(job))
    return worker


if __name__ == "__main__":
    watch_a_worker(_fresh_worker)
    os._exit(0)
