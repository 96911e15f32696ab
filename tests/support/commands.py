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
from jupyter_core.application import NoStart
from nbgrader.apps import NbGraderApp
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

import autograder.grade.command  # before `Workers` is patched, so that they keep the real one
import autograder.plugins  # noqa: F401
import course_utils.sandbox.workers
from autograder.cli import app as grader_app
from course_utils.commands.cli import app as course_app
from course_utils.sandbox.workers import Workers
from tests.support.remembered_runs import run_notebook_once

APPS = {"compile-course": course_app, "compile-grader": grader_app}


@cache
def shared_workers():
    """One fork server for all the tests of a process, so torch is imported there once."""
    course_utils.sandbox.workers.MAX_WARM_LABS = 12  # so that lab 02 outlasts tests of other labs
    workers = Workers()
    atexit.register(workers.close)
    return workers


def command_line(command, *args):
    return [Path(sys.executable).with_name(command), *map(str, args)]


def run(command, *args, cwd=None, status=0, new_process=False, env=None, inside=None, **options):
    """A new process costs seconds, so a command gets one only if asked, or for `env` or options.

    Otherwise it runs here, or `inside` a `warm_process`.
    """
    args = list(map(str, args))
    if new_process or env or options:
        settings = {"cwd": cwd, "env": os.environ | (env or {}), **options}
        line = command_line(command, *args)
        done = subprocess.run(line, capture_output=True, text=True, **settings)
    elif inside:
        done = inside.submit(_run_here, command, args, cwd or Path.cwd()).result()
    else:
        done = _run_here(command, args, cwd or Path.cwd())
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


def _run_here(command, args, cwd):
    workers = shared_workers()
    with (
        chdir(cwd),
        patch("course_utils.sandbox.workers.Workers", lambda fork=None: nullcontext(workers)),
        patch("autograder.plugins.Workers", lambda: nullcontext(workers)),
        patch("autograder.engine.grader.run_notebook", run_notebook_once),
        patch("sys.excepthook"),  # which typer and nbgrader replace
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
    ):
        status = _nbgrader(args) if command == "nbgrader" else APPS[command].run(args)
    return subprocess.CompletedProcess(args, status, out.getvalue(), err.getvalue())


def _nbgrader(args):
    app = NbGraderApp.instance()
    try:
        with patch("sys.path", sys.path.copy()), suppress(NoStart):
            app.initialize(args)
            app.start()
    except SystemExit as stop:
        return stop.code or 0
    finally:
        app.reset()
    return 0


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
