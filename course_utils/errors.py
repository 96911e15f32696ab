"""The errors that a user can mend."""

import difflib
from collections.abc import Iterable


class CourseError(Exception):
    """Bad input. The message is one line that names the cause."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback."""
        return str(self).splitlines()


class CellError(Exception):
    """A cell has stopped. The message has the student's own frames, and none of the course's."""

    _render_traceback_ = CourseError._render_traceback_


def cause_of(error: Exception) -> str:
    """One line for a note, whether the error was foreseen or not."""
    if isinstance(error, CourseError):
        return str(error)
    return f"The grader failed: {type(error).__name__}: {error}".splitlines()[0]


def nearest(given: str, known: Iterable[str]) -> str:
    """A sentence to add to an error, if the name looks like a slip for one that is known."""
    spelt = {name.casefold(): name for name in known}
    close = difflib.get_close_matches(given.casefold(), spelt, n=1)
    return f" Did you mean {spelt[close[0]]}?" if close else ""
