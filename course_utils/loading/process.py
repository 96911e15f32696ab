"""Start a worker in a scratch folder, listen to it, and end it."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from course_utils.watching import LOADING


class Stopped(Exception):
    """The worker gave no next event. `status` is "timeout" or "crashed"."""

    def __init__(self, status: str, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Worker:
    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self._process, self._log = process, log
        self._lines: queue.Queue[bytes] = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()

    def next_event(self, seconds: float) -> dict[str, Any]:
        try:
            line = self._lines.get(timeout=seconds)
        except queue.Empty:
            raise Stopped("timeout", f"did not finish in {seconds:g} seconds") from None
        if not line.endswith(b"\n"):
            raise Stopped("crashed", "ended the Python process")
        return json.loads(line)

    def last_words(self) -> str:
        """The last line on stderr before any student code ran."""
        return "".join(self._log.read_text(errors="replace").strip().splitlines()[-1:])

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as stream:
            for line in stream:
                self._lines.put(line)
        self._lines.put(b"")


@contextlib.contextmanager
def start_worker(job: dict[str, Any]) -> Iterator[Worker]:
    with tempfile.TemporaryDirectory(prefix="compile-course-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        job_file, log, scratch = folder / "job.json", folder / "log", folder / "scratch"
        job_file.write_text(json.dumps(job))
        scratch.mkdir()
        settings = {
            LOADING: "1",
            "IPYTHONDIR": str(folder),
            "MPLBACKEND": "Agg",
            "OMP_NUM_THREADS": "1",
            "PYTHONHASHSEED": "0",
        }
        with job_file.open("rb") as stdin, log.open("wb") as stderr:
            process = subprocess.Popen(
                [sys.executable, "-m", "course_utils.loading.worker"],
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=stderr,
                cwd=scratch,
                env=os.environ | settings,
                start_new_session=True,
            )
        try:
            yield Worker(process, log)
        finally:
            if sys.platform != "win32":
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.wait()
