"""Set up a student's working folder."""

import os
import subprocess
import sys
from pathlib import Path

from course_utils.errors import CourseError
from course_utils.paths import NOTEBOOKS


def copy_notebooks(folder: Path) -> tuple[list[Path], list[Path]]:
    """Copy each lab that the folder lacks. Return the files made and the files left alone."""
    if folder.exists() and not folder.is_dir():
        raise CourseError(f"{folder} is a file. Name a folder to work in.")
    folder.mkdir(parents=True, exist_ok=True)
    copied, kept = [], []
    for notebook in sorted(NOTEBOOKS.glob("*.ipynb")):
        target = folder / notebook.name
        try:
            with target.open("xb") as file:
                file.write(notebook.read_bytes())
            copied.append(target)
        except FileExistsError:
            kept.append(target)
    return copied, kept


def launch_jupyterlab(folder: Path) -> None:
    """Hand this process over to JupyterLab, which listens on localhost only."""
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder.resolve()}"]
    if sys.platform == "win32":
        sys.exit(subprocess.call(command))
    if os.geteuid() == 0:
        command.append("--allow-root")
    sys.stdout.flush()
    os.execv(sys.executable, command)
