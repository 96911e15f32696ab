"""An nbgrader course directory, and the few things that this grader keeps in it."""

import contextlib
import logging
import os
import shutil
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout
from nbgrader.api import Gradebook
from nbgrader.converters import GenerateAssignment
from nbgrader.coursedir import CourseDirectory
from traitlets.config import Config, PyFileConfigLoader

from autograder.build.forms import source_notebook
from autograder.build.writing import as_text
from autograder.files import write_whole
from autograder.settings import SETTINGS, read_settings, write_settings
from course_utils.checking.labs import Lab, all_labs
from course_utils.errors import CourseError
from course_utils.loading.trial import Trial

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

    def add_lab(self, lab: Lab) -> None:
        """Make the lab an assignment, ready to release, unless it already is one."""
        source = self.notebook("source", lab.name)
        if self.notebook("release", lab.name).exists():
            return
        if not source.exists():
            write_whole(source, as_text(source_notebook(lab, self.trial.seed)))
        directory = CourseDirectory(config=self.config, assignment_id=lab.name)
        GenerateAssignment(directory, config=self.config, force=True, log=quiet_log()).start()


def open_course(root: Path) -> Course:
    # To make a gradebook nbgrader runs `alembic` by name, and the environment may not be active.
    if shutil.which("alembic") is None:
        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
    for needed in (SETTINGS, CONFIG):
        if not (root / needed).is_file():
            raise CourseError(f"{root} is not a course: it has no {needed}.")
    return Course(root.resolve(), read_settings(root))


def open_or_init_course(root: Path) -> Course:
    is_whole = (root / SETTINGS).exists() and (root / CONFIG).exists()
    return open_course(root) if is_whole else init_course(root)


def init_course(root: Path, seed: int | None = None) -> Course:
    """Make a course, or add the labs that an existing one lacks. Nothing is overwritten."""
    if root.exists() and not root.is_dir():
        raise CourseError(f"{root} is a file. Name a folder for the course.")
    if not (root / SETTINGS).exists():
        if (root / CONFIG).exists():
            raise CourseError(f"{root} already holds another nbgrader course. Name a new folder.")
        write_settings(root, seed)
    if not (root / CONFIG).exists():
        write_whole(root / CONFIG, CONFIG_TEXT)
        (root / "exchange").mkdir(exist_ok=True)
    course = open_course(root)
    if seed not in (None, course.trial.seed):
        raise CourseError(f"{root} already has another seed. To change it, edit {SETTINGS}.")
    for lab in all_labs().values():
        course.add_lab(lab)
    return course


def quiet_log() -> logging.Logger:
    """A logger for nbgrader's classes that lets only errors through."""
    log = logging.getLogger("autograder.nbgrader")
    log.setLevel(logging.ERROR)
    return log
