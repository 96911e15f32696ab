"""A new environment that borrows this one's libraries, but not its copy of the course."""

import os
import site
import subprocess
import sys
import venv
from pathlib import Path


class Environment:
    def __init__(self, folder, project):
        """Build the project's wheel, and install it."""
        venv.create(folder, symlinks=True)
        self.bin = folder / "bin"
        # Python does not read the .pth files of such a folder, and the course is in one of those.
        borrowed = next(folder.glob("lib/*/site-packages")) / "borrowed.pth"
        borrowed.write_text("\n".join(site.getsitepackages()))
        building = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
        subprocess.run(building, cwd=project, check=True, capture_output=True)
        options = "--no-deps", "--no-index", "--ignore-installed", "--no-compile"
        self.run("python", "-m", "pip", "install", *options, *folder.glob("*.whl"))

    def run(self, command, *args, status=0, encoding="utf-8"):
        """The encoding is the terminal's."""
        line = [self.bin / command, *map(str, args)]
        terminal = {"env": os.environ | {"PYTHONIOENCODING": encoding}, "encoding": encoding}
        done = subprocess.run(line, cwd=self.bin.parents[1], capture_output=True, **terminal)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr


CLONE = Path(__file__).resolve().parents[2]
