"""Keep an answer that prints in a loop from flooding the notebook."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from course_utils.torch_private import never_compile
from course_utils.torch_private.errors import errors_unlogged

MAX_LINES, MAX_CHARS = 1000, 100_000


class _Limited:
    def __init__(self, stream: TextIO) -> None:
        self._stream, self._lines, self._chars = stream, 0, 0

    @never_compile
    def write(self, text: str) -> int:
        if not self._is_full():
            self._stream.write(text[: MAX_CHARS - self._chars])
            self._lines, self._chars = self._lines + text.count("\n"), self._chars + len(text)
            if self._is_full():
                self._stream.write("\n[It goes on printing, which is not shown.]\n")
                self._stream.flush()
        return len(text)

    @never_compile
    def flush(self) -> None:
        if not self._is_full():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _is_full(self) -> bool:
        return self._lines >= MAX_LINES or self._chars >= MAX_CHARS


@contextlib.contextmanager
def limited_output() -> Iterator[None]:
    out, err = _Limited(sys.stdout), _Limited(sys.stderr)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), errors_unlogged():
        yield
