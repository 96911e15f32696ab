"""The error that a user can mend."""


class CourseError(Exception):
    """Bad input. The message is one line that names the cause."""
