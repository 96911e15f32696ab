"""Start workers, by fork where that is safe, and see that none outlives the grader."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import IO, Any, Self

from course_utils.errors import CourseError
from course_utils.isolation.keeper import Job
from course_utils.isolation.replies import Replies
from course_utils.watching import LOADING

NO_FORK = "COMPILE_COURSE_NO_FORK"
MOST_WARM_LABS = 3

# The instructor's environment may hold tokens, so a worker gets only these.
_PASSED_ON = (
    *("PATH", "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "CC", "CXX"),
    *("HOME", "USER", "TMPDIR", "TEMP", "TMP", "LANG", "LC_ALL", "CONDA_PREFIX", "MPLCONFIGDIR"),
    *("SYSTEMROOT", "WINDIR", "COMSPEC", "PATHEXT", "USERNAME", "USERPROFILE", "APPDATA"),
    *("LOCALAPPDATA", "PROGRAMFILES", "INCLUDE", "LIB", "PROCESSOR_ARCHITECTURE"),
)
_SETTINGS = {
    LOADING: "1",
    "CUDA_VISIBLE_DEVICES": "",
    "MPLBACKEND": "Agg",
    "PYTHONBREAKPOINT": "0",
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    # A parent that has run anything on several threads leaves its children hanging.
    "MKL_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


class Workers:
    """Use it in a `with` block. Any thread may start a worker.

    A `plan` is what all the jobs of one lab share, and a parent gets ready for it once.
    """

    def __init__(self, fork: bool | None = None) -> None:
        self.forks = sys.platform == "linux" and not os.getenv(NO_FORK) if fork is None else fork
        self._environment = {k: os.environ[k] for k in _PASSED_ON if k in os.environ} | _SETTINGS
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._lock = threading.Lock()
        self._running: dict[Replies, IO[bytes]] = {}
        self._labs: dict[str, socket.socket] = {}
        self._parent: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._closed = False
        if self.forks:
            self._warm_parent()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def get_ready(self, plan: Job) -> None:
        """Have a parent start on a plan now, ahead of its first job."""
        if self.forks:
            with self._lock, contextlib.suppress(OSError):  # the first job will report it
                self._lab_parent(plan)

    @contextlib.contextmanager
    def start(self, plan: Job, job: Job) -> Iterator[Replies]:
        with contextlib.ExitStack() as stack:
            with self._lock:
                if self._closed:
                    raise CourseError("The grader was stopped.")
                lifeline, stream = self._fork(plan) if self.forks else self._spawn(stack)
                replies = Replies(stream)
                self._running[replies] = lifeline
            stack.callback(self._running.pop, replies)
            stack.callback(_dismiss, replies, lifeline)
            unsent = json.dumps({**job, "plan": plan}).encode() + b"\n"
            with contextlib.suppress(OSError, ValueError):  # the replies will end, and say so
                while unsent:
                    unsent = unsent[lifeline.write(unsent) :]
            yield replies

    def last_words(self) -> str:
        """The last line on the stderr of a process in which no student code had run."""
        with self._lock:
            self._log.seek(0)
            return "".join(self._log.read().decode(errors="replace").strip().splitlines()[-1:])

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._end_parents()
        for replies, lifeline in self._running.copy().items():
            _dismiss(replies, lifeline)

    def _spawn(self, stack: contextlib.ExitStack) -> tuple[IO[bytes], IO[bytes]]:
        keeper = self._python("keeper", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.callback(keeper.wait)
        assert keeper.stdin is not None and keeper.stdout is not None
        return keeper.stdin.detach(), keeper.stdout  # type: ignore[attr-defined]

    def _fork(self, plan: Job) -> tuple[IO[bytes], IO[bytes]]:
        (their_input, ours), (stream, their_output) = os.pipe(), os.pipe()
        try:
            socket.send_fds(self._lab_parent(plan), [b"job"], [their_input, their_output])
        except OSError:
            self._labs.pop(json.dumps(plan), None)  # it has died: the next job gets a new one
        finally:
            os.close(their_input)
            os.close(their_output)
        return os.fdopen(ours, "wb", buffering=0), os.fdopen(stream, "rb")

    def _lab_parent(self, plan: Job) -> socket.socket:
        key = json.dumps(plan)
        if key not in self._labs:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                socket.send_fds(self._warm_parent(), [key.encode()], [theirs.fileno()])
            self._labs[key] = ours
        self._labs[key] = self._labs.pop(key)
        if len(self._labs) > MOST_WARM_LABS:
            self._labs.pop(next(iter(self._labs))).close()
        return self._labs[key]

    def _warm_parent(self) -> socket.socket:
        if self._parent is None or self._parent[0].poll() is not None:
            self._end_parents()
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
                number = theirs.fileno()
                self._parent = self._python("parent", str(number), pass_fds=[number], **quiet), ours
        return self._parent[1]

    def _end_parents(self) -> None:
        while self._labs:
            self._labs.popitem()[1].close()
        if self._parent is not None:
            (process, requests), self._parent = self._parent, None
            requests.close()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _python(self, module: str, *args: str, **files: Any) -> subprocess.Popen[bytes]:
        # In a session of its own, so that Ctrl-C reaches only the grader, which then clears up.
        return subprocess.Popen(
            [sys.executable, "-P", "-m", f"course_utils.isolation.{module}", *args],
            env=self._environment,
            stderr=self._log,
            start_new_session=True,
            **files,
        )


def _dismiss(replies: Replies, lifeline: IO[bytes]) -> None:
    lifeline.close()
    replies.wait_for_the_end()
