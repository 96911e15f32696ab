"""Run the course's commands, in this process where that shows as much."""

import atexit
import errno
import io
import os
import sqlite3
import subprocess
import sys
import time
from contextlib import (
    chdir,
    contextmanager,
    nullcontext,
    redirect_stderr,
    redirect_stdout,
    suppress,
)
from functools import cache
from itertools import count
from pathlib import Path
from unittest.mock import patch

import psutil
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

import autograder.grade.command  # noqa: F401  (before `Workers` is patched, so it keeps the real one)
from autograder.cli import app as grader_app
from course_utils.commands.cli import app as course_app
from course_utils.sandbox.workers import Workers
from tests.support.warm_processes import run_nbgrader

APPS = {"compile-course": course_app, "compile-grader": grader_app}


@cache
def shared_workers():
    """One fork server for all the tests of a process, so torch is imported there once."""
    workers = Workers()
    atexit.register(workers.close)
    return workers


def command_line(command, *args):
    return [Path(sys.executable).with_name(command), *map(str, args)]


def run(command, *args, cwd=None, status=0, new_process=False, env=None, **options):
    """A new process costs seconds, so a command gets one only if asked, or for `env` or options."""
    if new_process or env or options:
        settings = {"cwd": cwd, "env": os.environ | (env or {}), **options}
        line = command_line(command, *args)
        done = subprocess.run(line, capture_output=True, text=True, **settings)
    elif command == "nbgrader":
        done = run_nbgrader(list(map(str, args)), cwd)
    else:
        done = _run_here(APPS[command], list(map(str, args)), cwd or Path.cwd())
    assert status in (None, done.returncode), done.stdout + done.stderr
    return done


def refusal(command, *args):
    """The one line with which the command turns bad input down."""
    (line,) = run(command, *args, status=2).stderr.splitlines()
    return line


def still_running(processes, seconds=60):
    """Those that have not ended in that time. Where nothing collects orphans, they stay zombies."""

    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + seconds
    while (processes := list(filter(runs, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return processes


def _run_here(app, args, cwd):
    workers = shared_workers()
    with (
        chdir(cwd),
        patch("course_utils.sandbox.workers.Workers", lambda fork=None: nullcontext(workers)),
        patch("sys.excepthook"),  # which typer replaces
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
    ):
        status = app.run(args)
    return subprocess.CompletedProcess(args, status, out.getvalue(), err.getvalue())


@contextmanager
def disk_that_fills(writes):
    """After so many writes, to files or to the gradebook, each further one fails."""
    made, replace, commit = count(), Path.replace, Session.commit

    def replace_or_fail(path, target):
        if next(made) >= writes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(path, target)

    def commit_or_fail(session):
        if next(made) >= writes:
            session.rollback()
            raise OperationalError("", None, sqlite3.OperationalError("database or disk is full"))
        commit(session)

    with (
        patch.object(Path, "replace", replace_or_fail),
        patch.object(Session, "commit", commit_or_fail),
    ):
        yield
