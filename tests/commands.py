"""Run the installed commands as a user would."""

import subprocess
import sys
from pathlib import Path


def run(command, *args, cwd=None, status=0):
    program = Path(sys.executable).with_name(command)
    done = subprocess.run([program, *map(str, args)], capture_output=True, text=True, cwd=cwd)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def refusal(command, *args):
    """The one line with which the command turns bad input down."""
    (line,) = run(command, *args, status=2).stderr.splitlines()
    return line
