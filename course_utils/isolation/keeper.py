"""A process that stays beside one worker, watches its memory and disk, and clears up after it.

It reads one job on stdin, and the worker's replies go to its stdout. When stdin closes, because
the grader is done or has died, it ends the worker and all that the worker started.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from course_utils.isolation import linux

Job = dict[str, Any]

DISK_BYTES = 2 * 10**9
WATCH_SECONDS = 0.25
KILLED = "was killed"
TOO_MUCH_MEMORY = "used more memory than is allowed"


def keep(start_worker: Callable[[Job], psutil.Process]) -> None:
    if sys.platform == "linux":
        linux.adopt_orphans()
    line = sys.stdin.buffer.readline()
    if not line.endswith(b"\n"):
        return
    job = json.loads(line)
    with tempfile.TemporaryDirectory(prefix="compile-course-", ignore_cleanup_errors=True) as name:
        worker = start_worker({**job, "scratch": name})
        family = {worker}
        try:
            cause = _watch(worker, family, name, job["memory_bytes"])
        finally:
            _end_all(worker, family)
    with contextlib.suppress(OSError):
        os.write(1, f"\n{json.dumps({'ended': cause})}\n".encode())


def _watch(worker: psutil.Process, family: set[psutil.Process], scratch: str, memory: int) -> str:
    """Wait until the worker has to end, and say why. `family` gains the processes seen."""
    grader = threading.Thread(target=os.read, args=(0, 1), daemon=True)
    grader.start()
    while True:
        grader.join(WATCH_SECONDS)
        if not grader.is_alive():
            return "was dismissed"
        with contextlib.suppress(psutil.TimeoutExpired):
            return KILLED if worker.wait(0) == -9 else "ended the Python process"
        family.update(psutil.Process().children(recursive=True))
        if sum(map(_resident_bytes, family)) > memory:
            return TOO_MUCH_MEMORY
        if _bytes_in(scratch) > DISK_BYTES:
            return "wrote more to disk than is allowed"


def _end_all(worker: psutil.Process, family: set[psutil.Process]) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(worker.pid, signal.SIGKILL)
    # Linux hands the keeper every orphan. Elsewhere, those that it has seen are all it can find.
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


def _fresh_worker(job: Job) -> psutil.Process:
    command = [sys.executable, "-P", "-m", "course_utils.loading.worker"]
    worker = psutil.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    with contextlib.suppress(BrokenPipeError), worker.stdin as stdin:
        stdin.write(json.dumps(job).encode())
    return worker


if __name__ == "__main__":
    keep(_fresh_worker)
    os._exit(0)
