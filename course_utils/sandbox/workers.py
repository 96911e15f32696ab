"""Start workers, by fork where that is safe, read their replies, and see that none is left."""

import contextlib
import json
import math
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Self

import psutil

from course_utils.errors import CourseError
from course_utils.sandbox.protocol import Ending, Job, Plan, Stopped, signer

MAX_LINE_BYTES = 2**16
MAX_SLOWDOWN = 10  # however busy the machine, a step gets at most this many times its limit
CLEANUP_SECONDS = 60

NO_FORK = "COMPILE_COURSE_NO_FORK"
MAX_WARM_LABS = 3

# The instructor's environment may hold tokens, so a worker gets only these.
_PASSED_ON = (
    *("PATH", "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "CC", "CXX"),
    *("HOME", "USER", "TMPDIR", "TEMP", "TMP", "LANG", "LC_ALL", "CONDA_PREFIX", "MPLCONFIGDIR"),
    *("SYSTEMROOT", "WINDIR", "COMSPEC", "PATHEXT", "USERNAME", "USERPROFILE", "APPDATA"),
    *("LOCALAPPDATA", "PROGRAMFILES", "INCLUDE", "LIB", "PROCESSOR_ARCHITECTURE"),
)
_SETTINGS = {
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


class Replies:
    """One JSON object for each step. Student code shares the pipe, so nothing in it is trusted."""

    def __init__(self, stream: IO[bytes], key: bytes) -> None:
        self.deadline = math.inf  # by `time.monotonic`, for all the replies
        self._sign = signer(key)
        self.pid: int | None = None  # the worker's, once it has said so
        self._lines: queue.Queue[bytes] = queue.Queue(maxsize=10_000)
        self._reader = threading.Thread(target=self._read, args=(stream,), daemon=True)
        self._reader.start()

    def next(self, seconds: float) -> dict[str, Any]:
        line = self._next_line(seconds)
        if not line:
            raise CourseError("One of the grader's own processes ended.")
        signature, brace, rest = line.rstrip().partition(b"{")
        try:
            reply = dict(json.loads(brace + rest))
        except (ValueError, TypeError, RecursionError):
            raise Stopped(Ending.GARBLED) from None
        if "ended" in reply:  # from the reaper, which has no key. To forge it gains nothing
            raise Stopped(Ending.__members__.get(str(reply["ended"]), Ending.GARBLED))
        if signature != (expected := self._sign(brace + rest)):
            is_forged = "status" in reply and not signature.endswith(expected)
            raise Stopped(Ending.FORGED if is_forged else Ending.GARBLED)
        if "failure" in reply:
            raise CourseError(f"The grader failed: {reply['failure']}")
        return reply

    def wait_for_the_end(self) -> None:
        """The pipe closes when the reaper has cleared up."""
        self._reader.join(CLEANUP_SECONDS)

    def _next_line(self, seconds: float) -> bytes:
        """Time that the worker spends waiting for a core is not counted against it."""
        start, delay_before, left = time.monotonic(), self._delay(), seconds
        while left > 0:
            if (in_all := self.deadline - time.monotonic()) <= 0:
                raise Stopped(Ending.OUT_OF_TIME)
            with contextlib.suppress(queue.Empty):
                return self._lines.get(timeout=max(min(left, in_all), 0.05))
            delay = min(self._delay() - delay_before, (MAX_SLOWDOWN - 1) * seconds)
            left = seconds + delay - (time.monotonic() - start)
        raise Stopped(Ending.TIMED_OUT, seconds)

    def _delay(self) -> float:
        try:
            return int(Path(f"/proc/{self.pid}/schedstat").read_text().split()[1]) / 1e9
        except OSError:
            return 0

    def _read(self, stream: IO[bytes]) -> None:
        with stream:
            while True:
                line = stream.readline(MAX_LINE_BYTES)
                if line != b"\n":
                    with contextlib.suppress(queue.Full):  # only a flood fills it
                        self._lines.put_nowait(line)
                if not line:
                    return


class Workers:
    """Use it in a `with` block. Any thread may start a worker."""

    def __init__(self, fork: bool | None = None) -> None:
        self.forks = sys.platform == "linux" and not os.getenv(NO_FORK) if fork is None else fork
        self._environment = {k: os.environ[k] for k in _PASSED_ON if k in os.environ} | _SETTINGS
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._lock = threading.Lock()
        self._running: dict[Replies, IO[bytes]] = {}
        self._labs: dict[Plan, socket.socket] = {}
        self._parent: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._closed = False
        if self.forks:
            self._warm_parent()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def get_ready(self, plan: Plan) -> None:
        """Have a parent start on a plan now, ahead of its first job."""
        if self.forks:
            with self._lock, contextlib.suppress(OSError):  # the first job will report it
                self._lab_parent(plan)

    @contextlib.contextmanager
    def start(self, job: Job) -> Iterator[Replies]:
        with contextlib.ExitStack() as stack:
            with self._lock:
                if self._closed:
                    raise CourseError("The grader was stopped.")
                lifeline, stream = self._fork(job.plan) if self.forks else self._spawn(stack)
                replies = Replies(stream, job.key)
                self._running[replies] = lifeline
            stack.callback(self._running.pop, replies)
            stack.callback(_dismiss, replies, lifeline)
            unsent = pickle.dumps(job)
            with contextlib.suppress(OSError, ValueError):  # the replies will end, and say so
                while unsent:
                    unsent = unsent[lifeline.write(unsent) :]
            yield replies

    def last_stderr_line(self) -> str:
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
        reaper = self._python("process_reaper", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.callback(reaper.wait)
        assert reaper.stdin is not None and reaper.stdout is not None
        return reaper.stdin.detach(), reaper.stdout  # type: ignore[attr-defined]

    def _fork(self, plan: Plan) -> tuple[IO[bytes], IO[bytes]]:
        (their_input, ours), (stream, their_output) = os.pipe(), os.pipe()
        try:
            socket.send_fds(self._lab_parent(plan), [b"job"], [their_input, their_output])
        except OSError:
            self._labs.pop(plan, None)  # it has died: the next job gets a new one
        finally:
            os.close(their_input)
            os.close(their_output)
        return os.fdopen(ours, "wb", buffering=0), os.fdopen(stream, "rb")

    def _lab_parent(self, plan: Plan) -> socket.socket:
        if plan not in self._labs:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                socket.send_fds(self._warm_parent(), [pickle.dumps(plan)], [theirs.fileno()])
            self._labs[plan] = ours
        self._labs[plan] = self._labs.pop(plan)
        if len(self._labs) > MAX_WARM_LABS:
            self._labs.pop(next(iter(self._labs))).close()
        return self._labs[plan]

    def _warm_parent(self) -> socket.socket:
        if self._parent is None or self._parent[0].poll() is not None:
            self._end_parents()
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
                number = theirs.fileno()
                self._parent = (
                    self._python("fork_server", str(number), pass_fds=[number], **quiet),
                    ours,
                )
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
            [sys.executable, "-P", "-m", f"course_utils.sandbox.{module}", *args],
            env=self._environment,
            stderr=self._log,
            start_new_session=True,
            **files,
        )


def _dismiss(replies: Replies, lifeline: IO[bytes]) -> None:
    lifeline.close()
    replies.wait_for_the_end()


def cores() -> int:
    """Those that this process may use, which on a cluster are fewer than the machine has."""
    affinity = getattr(psutil.Process(), "cpu_affinity", None)
    return len(affinity()) if affinity else os.cpu_count() or 1
