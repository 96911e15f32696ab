"""The grader's end of the line to one worker."""

import contextlib
import json
import queue
import threading
import time
from pathlib import Path
from typing import IO, Any

from course_utils.errors import CourseError

MOST_LINE_BYTES = 2**16
MOST_DELAY = 10  # however busy the machine, a step gets at most this many times its limit
CLEARING_SECONDS = 60


class Stopped(Exception):
    """The worker will not reply. `status` is "timeout" or "crashed"."""

    def __init__(self, status: str, reason: str) -> None:
        super().__init__(reason)
        self.status = status


GARBLED = "wrote nonsense to the grader"


class Replies:
    """One JSON object for each step. Student code shares the pipe, so nothing in it is trusted."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.pid: int | None = None  # the worker's, once it has said so
        self._lines: queue.Queue[bytes] = queue.Queue(maxsize=10_000)
        self._reader = threading.Thread(target=self._read, args=(stream,), daemon=True)
        self._reader.start()

    def next(self, seconds: float) -> dict[str, Any]:
        line = self._next_line(seconds)
        if not line:
            raise CourseError("One of the grader's own processes ended.")
        try:
            reply = dict(json.loads(line))
        except (ValueError, TypeError, RecursionError):
            raise Stopped("crashed", GARBLED) from None
        if "ended" in reply:
            raise Stopped("crashed", str(reply["ended"]))
        if "failure" in reply:
            raise CourseError(f"The grader failed: {reply['failure']}")
        return reply

    def wait_for_the_end(self) -> None:
        """The pipe closes when the keeper has cleared up."""
        self._reader.join(CLEARING_SECONDS)

    def _next_line(self, seconds: float) -> bytes:
        """Time that the worker spends waiting for a core is not counted against it."""
        start, delay_before, left = time.monotonic(), self._delay(), seconds
        while left > 0:
            with contextlib.suppress(queue.Empty):
                return self._lines.get(timeout=max(left, 0.05))
            delay = min(self._delay() - delay_before, (MOST_DELAY - 1) * seconds)
            left = seconds + delay - (time.monotonic() - start)
        raise Stopped("timeout", f"did not finish in {seconds:g} seconds")

    def _delay(self) -> float:
        try:
            return int(Path(f"/proc/{self.pid}/schedstat").read_text().split()[1]) / 1e9
        except OSError:
            return 0

    def _read(self, stream: IO[bytes]) -> None:
        with stream:
            while True:
                line = stream.readline(MOST_LINE_BYTES)
                if line != b"\n":
                    with contextlib.suppress(queue.Full):  # only a flood fills it
                        self._lines.put_nowait(line)
                if not line:
                    return
