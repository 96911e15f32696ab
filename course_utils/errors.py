"""The error that a user can mend."""


class CourseError(Exception):
    """Bad input. The message is one line that names the cause."""


def cause_of(error: Exception) -> str:
    """One line for a note, whether the error was foreseen or not."""
    if isinstance(error, CourseError):
        return str(error)
    return f"The grader failed: {type(error).__name__}: {error}".splitlines()[0]
