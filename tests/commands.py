"""Run the installed commands as a user would."""

import os
import subprocess
import sys
from pathlib import Path


def command_line(command, *args):
    return [Path(sys.executable).with_name(command), *map(str, args)]


def run(command, *args, cwd=None, status=0, env=None, **options):
    done = subprocess.run(
        command_line(command, *args),
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | (env or {}),
        **options,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def refusal(command, *args):
    """The one line with which the command turns bad input down."""
    (line,) = run(command, *args, status=2).stderr.splitlines()
    return line
