"""What the course's two commands share."""

import atexit
import contextlib
import io
import os
import sys
from typing import Annotated, Any, NoReturn

import typer

from course_utils import __version__
from course_utils.errors import CourseError
from course_utils.notebook.notes import printable
from course_utils.tuning import run_tuned


def complain(problem: object) -> None:
    typer.echo(f"error: {problem}", err=True)


def warn(text: str) -> None:
    typer.echo(f"warning: {printable(text)}", err=True)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"Inside torch.compile {__version__}")
        raise typer.Exit


VersionOption = Annotated[
    bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
]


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
        """What the installed command calls. It sets the process up, and ends it."""
        if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
            sys.stdout.reconfigure(errors="backslashreplace")
        _exit_at_once(run_tuned(lambda: self.run(*args, **kwargs)))

    def run(self, *args: Any, **kwargs: Any) -> int:
        """Run one command, and return its exit status."""
        try:
            super().__call__(*args, **kwargs)
        except SystemExit as stop:  # which is how typer ends every command
            return int(stop.code or 0)
        except CourseError as error:
            complain(error)
        except OSError as error:
            complain(f"{error.filename}: {error.strerror}." if error.filename else error)
        return 2


def _exit_at_once(status: int) -> NoReturn:
    """Python would spend two seconds taking torch apart, and Triton would then report leaks."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):  # a closed pipe
            stream.flush()
    os._exit(status)
