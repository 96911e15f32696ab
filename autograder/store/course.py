"""An nbgrader course directory: making it, finding its files, and keeping its labs current."""

import contextlib
import json
import logging
import os
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from unittest.mock import patch

import nbformat
from filelock import FileLock, Timeout
from nbformat import NotebookNode
from nbgrader.api import Gradebook
from nbgrader.converters import GenerateAssignment
from nbgrader.coursedir import CourseDirectory
from traitlets.config import Config, PyFileConfigLoader

from autograder.build.forms import as_text, source_notebook
from autograder.build.record import expect_recorded, is_recorded
from autograder.store.settings import SETTINGS, read_settings, write_settings
from course_utils.errors import CourseError
from course_utils.files import write_atomically
from course_utils.harness.labs import Lab, all_labs
from course_utils.notebook.cells import read_cells
from course_utils.notebook.releases import lab_cells
from course_utils.sandbox.protocol import Trial

CONFIG = "nbgrader_config.py"
CONFIG_TEXT = '''\
"""nbgrader's settings for this course. Run nbgrader from this folder."""

from pathlib import Path

from autograder.configure import use_course_grader

c = get_config()  # noqa: F821
here = Path(__file__).resolve().parent

c.CourseDirectory.root = str(here)
c.CourseDirectory.course_id = "inside-torch-compile"

# For a class, name a folder that students can reach and that lies outside this one.
c.Exchange.root = str(here / "exchange")

use_course_grader(c)
'''


@dataclass(frozen=True)
class Course:
    root: Path
    trial: Trial

    @cached_property
    def config(self) -> Config:
        config = PyFileConfigLoader(CONFIG, path=str(self.root)).load_config()
        config.CourseDirectory.root = str(self.root)
        return config

    @cached_property
    def directory(self) -> CourseDirectory:
        return CourseDirectory(config=self.config)

    def gradebook(self) -> Gradebook:
        # To make one nbgrader runs `alembic` by name, and the environment may not be active.
        path = os.pathsep.join([os.environ["PATH"], sysconfig.get_path("scripts")])
        with patch.dict(os.environ, PATH=path):
            return Gradebook(self.directory.db_url, self.directory.course_id)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Be the only one grading. The system lets go of the lock if the process is killed."""
        lock = FileLock(self.root / ".grading.lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise CourseError(f"Another compile-grader is grading into {self.root}.") from None
        try:
            yield
        finally:
            lock.release()

    def notebook(self, step: str, lab: str, student: str = ".") -> Path:
        """Where nbgrader keeps a notebook: source, release, submitted, autograded or feedback."""
        folder = getattr(self.directory, f"{step}_directory")
        return Path(self.directory.format_path(folder, student, lab)) / f"{lab}.ipynb"

    def add_lab(self, lab: Lab) -> str | None:
        """Make the lab an assignment, or bring it up to today's lesson. Return any warning.

        Marks are kept, since a lab's exercises and points never change.
        """
        source, release = (self.notebook(step, lab.name) for step in ("source", "release"))
        latest = source_notebook(lab, self.trial.seed)
        if not release.exists():
            if not source.exists():
                expect_recorded(lab, latest)
                write_atomically(source, as_text(latest))
            self._generate_release(lab)
        held = [_read(path) for path in (source, release) if path.exists()]
        releases_todays = read_cells(release) == lab_cells(lab.name)
        if releases_todays and held[0].cells == latest.cells:
            return None
        if not all(is_recorded(lab, notebook) for notebook in held):
            warning = f"The course's {lab.name} has edits of your own, so it is not updated."
            return None if releases_todays else warning
        if not is_recorded(lab, latest):
            return f"{lab.name} has changed since it was built, so the course keeps its version."
        write_atomically(source, as_text(latest))
        self._generate_release(lab)
        return None

    def _generate_release(self, lab: Lab) -> None:
        self.gradebook().close()  # which makes it, if it is new
        # Given the notebook's name too, nbgrader leaves any other file of the assignment alone.
        directory = CourseDirectory(
            config=self.config, assignment_id=lab.name, notebook_id=lab.name
        )
        GenerateAssignment(directory, config=self.config, force=True, log=quiet_log()).start()


def open_course(root: Path) -> Course:
    for needed in (SETTINGS, CONFIG):
        if not (root / needed).is_file():
            raise CourseError(f"{root} is not a course: it has no {needed}.")
    return Course(root.resolve(), read_settings(root))


def open_or_init_course(root: Path) -> Course:
    is_whole = (root / SETTINGS).exists() and (root / CONFIG).exists()
    return open_course(root) if is_whole else init_course(root)


def init_course(
    root: Path, seed: int | None = None, warn: Callable[[str], object] = print
) -> Course:
    """Make a course, or bring an existing one's labs up to date. No edit and no mark is lost."""
    if root.exists() and not root.is_dir():
        raise CourseError(f"{root} is a file. Name a folder for the course.")
    if not (root / SETTINGS).exists():
        if (root / CONFIG).exists():
            raise CourseError(f"{root} already holds another nbgrader course. Name a new folder.")
        write_settings(root, seed)
    if not (root / CONFIG).exists():
        write_atomically(root / CONFIG, CONFIG_TEXT)
        (root / "exchange").mkdir(exist_ok=True)
    course = open_course(root)
    if seed not in (None, course.trial.seed):
        raise CourseError(f"{root} already has another seed. To change it, edit {SETTINGS}.")
    with course.lock():
        for warning in filter(None, map(course.add_lab, all_labs().values())):
            warn(warning)
    return course


def quiet_log() -> logging.Logger:
    """A logger for nbgrader's classes that lets only errors through."""
    log = logging.getLogger("autograder.nbgrader")
    log.setLevel(logging.ERROR)
    return log


def _read(path: Path) -> NotebookNode:
    try:
        return nbformat.v4.to_notebook(json.loads(path.read_bytes()))
    except (ValueError, AttributeError) as error:
        raise CourseError(f"{path} is damaged ({error}). Delete it to get a new one.") from None
