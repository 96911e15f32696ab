"""What the course's two commands share."""

import io
import sys
from typing import Any

import typer

from course_utils.errors import CourseError


def complain(problem: object) -> None:
    typer.echo(f"error: {problem}", err=True)


class App(typer.Typer):
    """A command line on which bad input is one line and exit status 2, not a traceback."""

    def __init__(self, description: str) -> None:
        super().__init__(
            help=description,
            no_args_is_help=True,
            add_completion=False,
            pretty_exceptions_enable=False,
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().__call__(*args, **kwargs)
        except CourseError as error:
            complain(error)
        except OSError as error:
            complain(f"{error.filename}: {error.strerror}." if error.filename else error)
        sys.exit(2)
