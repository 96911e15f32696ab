"""The command line. Each command imports what it needs, so that `doctor` needs no torch."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from course_utils.commands.app import App, VersionOption, complain
from course_utils.errors import CourseError
from course_utils.files import PACKAGE, START_NOTEBOOK

JUPYTER_SETTINGS = PACKAGE / "tutor" / "jupyter"  # defaults, with no pop-up about news

app = App("Work through Inside torch.compile.")


@app.callback()
def options(version: VersionOption = False) -> None:
    pass


@app.command()
def start(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where you work.")] = Path("work"),
    launch: Annotated[bool, typer.Option(help="Open JupyterLab there.")] = True,
    update: Annotated[
        bool | None, typer.Option(help="Take new versions of labs that have changed, unasked.")
    ] = None,
) -> None:
    """Copy the notebooks to DIR, never over a file of yours, and open JupyterLab."""
    from course_utils.notebook.work_folder import copy_notebooks, has_changed

    copied, kept = copy_notebooks(folder)
    typer.echo(f"{folder}: {len(copied)} notebook(s) copied, {len(kept)} of yours kept.")
    for notebook in filter(has_changed, kept):
        _offer_update(notebook, update)
    if launch:
        _launch_jupyterlab(folder, with_the_start=folder / START_NOTEBOOK in copied)


@app.command()
def check(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Notebooks or folders.")],
    details: Annotated[bool, typer.Option(help="Explain each failed case.")] = False,
) -> None:
    """Load notebooks as the grader will, run the visible cases, and show progress by lab."""
    from course_utils.sandbox.workers import Workers

    with Workers() as workers:  # first, so that its imports run beside those of the next line
        from course_utils.commands.progress import show_progress

        if not show_progress(paths, details, workers):
            raise typer.Exit(2)


@app.command()
def assemble(
    work: Annotated[Path, typer.Argument(metavar="WORK", help="The folder with your notebooks.")],
    output: Annotated[Path | None, typer.Option(help="By default WORK/my_compiler.py.")] = None,
) -> None:
    """Collect your finished tracer, passes, partitioner and code generator into one module."""
    from course_utils.assembly import compiler
    from course_utils.notebook.reading import find_notebooks

    if not work.is_dir() or not find_notebooks(work):
        raise CourseError(f"{work} is not a folder with notebooks.")
    typer.echo(compiler.assemble(work, output))
    typer.echo(f"\nYour compiler is {output or work / compiler.MODULE}.")


@app.command()
def doctor() -> None:
    """Say what this machine can run, and how to get the rest."""
    from course_utils.commands.doctor import examine

    if not examine():
        raise typer.Exit(1)


def _offer_update(notebook: Path, wanted: bool | None) -> None:
    from course_utils.notebook.work_folder import update_notebook

    offer = "the new version, with your work carried over and your old file kept"
    if wanted is None and sys.stdin.isatty():
        wanted = typer.confirm(f"{notebook.stem} has changed. Take {offer}?", default=True)
    if not wanted:
        typer.echo(f"{notebook.stem} has changed. `compile-course start --update` gets {offer}.")
        return
    try:
        kept = update_notebook(notebook)
    except CourseError as error:
        complain(f"{error} It was left as it is.")
    else:
        typer.echo(f"{notebook} is updated: run its checks again. Your old file is {kept}.")


def _launch_jupyterlab(folder: Path, with_the_start: bool) -> None:
    """Hand this process over to JupyterLab, which listens on localhost only."""
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder.resolve()}"]
    if with_the_start:  # otherwise JupyterLab opens what was open last time
        command.append(f"--LabApp.default_url=/lab/tree/{START_NOTEBOOK}")
    os.environ.setdefault("PYTHONSTARTUP", str(PACKAGE / "tutor" / "kernel_start.py"))
    folders = os.getenv("JUPYTER_CONFIG_PATH"), str(JUPYTER_SETTINGS)
    os.environ["JUPYTER_CONFIG_PATH"] = os.pathsep.join(filter(None, folders))
    if sys.platform == "win32":
        sys.exit(subprocess.call(command))
    if os.geteuid() == 0:
        command.append("--allow-root")
    sys.stdout.flush()
    os.execv(sys.executable, command)
