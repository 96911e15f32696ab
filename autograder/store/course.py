"""An nbgrader course directory: making it, finding its files, and keeping its labs current."""

import contextlib
import json
import logging
import sqlite3
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from pathlib import Path
from unittest.mock import patch

import nbformat
from filelock import AcquireReturnProxy, FileLock, Timeout
from nbformat import NotebookNode
from nbgrader.api import Gradebook, InvalidEntry, MissingEntry
from nbgrader.converters import GenerateAssignment
from nbgrader.converters.base import NbGraderException
from nbgrader.coursedir import CourseDirectory
from nbgrader.dbutil import ALEMBIC_DIR
from nbgrader.preprocessors import AssignLatePenalties
from sqlalchemy import make_url
from sqlalchemy.exc import SQLAlchemyError
from traitlets.config import Config, PyFileConfigLoader

from autograder.build.forms import as_text, check_cell_id, source_notebook
from autograder.build.record import expect_recorded, is_recorded
from autograder.build.reweighting import with_points
from autograder.engine.fingerprint import own_files
from autograder.intake.archives import unused
from autograder.intake.downloads import TIMESTAMP, collected
from autograder.intake.submissions import student_id
from autograder.results import Origin
from autograder.store import format_1, format_2
from autograder.store.history_files import all_histories
from autograder.store.journal import JOURNAL, Journal
from autograder.store.labs_folder import use_labs_of
from autograder.store.record import NbgraderPolicy, Record
from autograder.store.settings import SETTINGS, Settings, read_settings, write_settings
from course_utils.commands.app import warn
from course_utils.errors import CourseError
from course_utils.files import write_atomically
from course_utils.harness.catalogue import all_labs, is_own
from course_utils.harness.labs import Lab
from course_utils.harness.points import points_of
from course_utils.notebook.releases import lab_cells
from course_utils.sandbox.protocol import Trial

CONFIG, ROSTER = "nbgrader_config.py", "roster.csv"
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
    settings: Settings
    warn: Callable[[str], object] = field(default=warn, compare=False)

    @property
    def trial(self) -> Trial:
        return self.settings.trial(self.root)

    @cached_property
    def config(self) -> Config:
        config = PyFileConfigLoader(CONFIG, path=str(self.root)).load_config()
        config.CourseDirectory.root = str(self.root)
        return config

    @cached_property
    def directory(self) -> CourseDirectory:
        return CourseDirectory(config=self.config)

    @property
    def zone(self) -> str | None:
        """That of course.json, or else the one that nbgrader is set to."""
        of_nbgrader = self.config.Exchange.get("timezone", "")
        return self.settings.time_zone or (of_nbgrader if "/" in of_nbgrader else None)

    def gradebook(self) -> Gradebook:
        with patch("nbgrader.api.get_alembic_version", _schema_version):
            return Gradebook(self.directory.db_url, self.directory.course_id)

    @contextlib.contextmanager
    def open_gradebook(self) -> Iterator[Gradebook]:
        """One that is damaged is set aside for a new one. Any other trouble is named."""
        try:
            self._set_damaged_gradebook_aside()
            with self.gradebook() as gradebook:
                yield gradebook
        except (SQLAlchemyError, InvalidEntry, sqlite3.Error) as error:
            cause = str(getattr(error, "orig", error)).splitlines()[0]
            raise CourseError(f"{self.gradebook_name} cannot be used: {cause}.") from None

    @property
    def gradebook_name(self) -> str:
        return self._gradebook_file.name if self._gradebook_file else "The gradebook"

    def record(self) -> Record:
        """Read all that the course has recorded."""
        journal = Journal(self.root)
        return Record(
            self.settings,
            all_histories(self.root, journal.withdrawn),
            journal,
            self.zone,
            self._late_policy,
            self._collected(),
            {lab: own_files(lab) for lab in all_labs()},
        )

    @cached_property
    def writing(self) -> FileLock:
        """Held briefly, by whoever changes decisions or the exports. Others wait for it."""
        return FileLock(self.root / ".writing.lock")

    def lock(self) -> AcquireReturnProxy:
        """Be the only one grading, for a `with` block. The system lets go if the process dies."""
        try:
            return FileLock(self.root / ".grading.lock").acquire(blocking=False)
        except Timeout:
            raise CourseError(f"Another compile-grader is grading into {self.root}.") from None

    def notebook(self, step: str, lab: str, student: str = ".") -> Path:
        """Where nbgrader keeps a notebook: source, release, submitted, autograded or feedback."""
        folder = getattr(self.directory, f"{step}_directory")
        return Path(self.directory.format_path(folder, student, lab)) / f"{lab}.ipynb"

    def add_lab(self, lab: Lab) -> str | None:
        """Make the lab an assignment, or bring it up to today's lesson. Return any warning."""
        self.follow_points([lab])
        source, release = (self.notebook(step, lab.name) for step in ("source", "release"))
        latest = self._source_notebook(lab)
        if not release.exists():
            if not source.exists():
                expect_recorded(lab, latest)
                write_atomically(source, as_text(latest))
            self._generate_release(lab)
        held = [_read(path) for path in (source, release) if path.exists()]
        as_built = with_points(held[-1], lab, points_of(lab)).cells
        releases_todays = [c.source for c in as_built] == [c.source for c in lab_cells(lab.name)]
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

    def follow_points(self, labs: Collection[Lab]) -> None:
        """Put the points of course.json into the labs' notebooks."""
        for lab, step in product(labs, ("source", "release")):
            with contextlib.suppress(CourseError, FileNotFoundError):  # `add_lab` sees to those
                old = _read(path := self.notebook(step, lab.name))
                if (new := with_points(old, lab, self.settings.points(lab))) != old:
                    write_atomically(path, as_text(new))
                    if step == "release":
                        self.warn(f"{lab.name} has new points. Hand it out anew to show them.")

    def register_labs(self, gradebook: Gradebook, needed: set[str]) -> None:
        """Give the gradebook any lab that it lacks, leaving the released notebooks as they are."""
        for lab in all_labs().values():
            source = self.notebook("source", lab.name)
            if (lab.name in needed or source.exists()) and not _is_registered(gradebook, lab):
                if not source.exists():
                    write_atomically(source, as_text(self._source_notebook(lab)))
                with tempfile.TemporaryDirectory() as elsewhere:
                    self._generate_release(lab, release_directory=elsewhere)
        gradebook.db.expire_all()

    def _source_notebook(self, lab: Lab) -> NotebookNode:
        return with_points(source_notebook(lab, self.settings.seed), lab, self.settings.points(lab))

    def _generate_release(self, lab: Lab, **places: str) -> None:
        with self.open_gradebook():  # which makes it, if it is new
            # Given the notebook's name too, nbgrader leaves any other file of the assignment alone.
            directory = CourseDirectory(
                config=self.config, assignment_id=lab.name, notebook_id=lab.name, **places
            )
            try:
                GenerateAssignment(
                    directory, config=self.config, force=True, log=quiet_log()
                ).start()
            except NbGraderException as error:
                raise CourseError(f"nbgrader could not make {lab.name}: {error}") from None

    def _collected(self) -> dict[tuple[str, str], Origin]:
        """By student and lab: what nbgrader's exchange has put in submitted/."""
        stamps = (self.root / self.directory.submitted_directory).glob(f"*/*/{TIMESTAMP}")
        return {
            (student_id(folder.parent.name), folder.name): origin
            for folder in (path.parent for path in stamps if path.parent.name in all_labs())
            for origin in collected(student_id(folder.parent.name), folder).values()
        }

    @cached_property
    def _late_policy(self) -> NbgraderPolicy:
        step = AssignLatePenalties(config=self.config, log=quiet_log())
        return step.plugin_class(parent=step, log=quiet_log()).late_submission_penalty

    @cached_property
    def _gradebook_file(self) -> Path | None:
        url = make_url(self.directory.db_url)
        return Path(url.database) if url.get_backend_name() == "sqlite" and url.database else None

    def _set_damaged_gradebook_aside(self) -> None:
        if (path := self._gradebook_file) and path.is_file() and _is_damaged(path):
            aside = path.rename(unused(path.with_stem(f"{path.stem}-damaged")))
            self.warn(f"{path.name} is damaged. It is kept as {aside.name}, and made again.")


def open_course(root: Path, warn: Callable[[str], object] = warn) -> Course:
    """Its own labs are in use from now on. One of an earlier format is brought up to today's."""
    for needed in (SETTINGS, CONFIG):
        if not (root / needed).is_file():
            raise CourseError(f"{root} is not a course: it has no {needed}.")
    use_labs_of(root)
    course = Course(root.resolve(), read_settings(root), warn)
    with course.writing:
        if (root / "results").is_dir():
            format_1.migrate(course.root, course.notebook)
        if not (root / JOURNAL).exists():
            format_2.migrate(course.root, course.record(), course.open_gradebook, warn)
        format_2.move_old_files_aside(course.root)
    for lab in (lab for lab in all_labs().values() if is_own(lab.name)):
        _expect_the_tasks_that_were_graded(course, lab)
    return course


def is_course(root: Path) -> bool:
    return (root / SETTINGS).exists() and (root / CONFIG).exists()


def open_or_init_course(root: Path) -> Course:
    return open_course(root) if is_course(root) else init_course(root)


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


def _expect_the_tasks_that_were_graded(course: Course, lab: Lab) -> None:
    """Marks are kept by name, and nbgrader refuses a new cell in a lab that has submissions."""
    graded = (course.root / course.directory.autograded_directory).glob(f"*/{lab.name}/*.ipynb")
    if path := next(graded, None):
        tags = [cell.metadata.get("nbgrader", {}) for cell in _read(path).cells]
        before = {t["grade_id"].removeprefix(check_cell_id("")) for t in tags if t.get("grade")}
        if changed := before ^ {*lab.exercises, *lab.questions}:
            raise CourseError(
                f"{lab.name} has graded work, so its exercises and questions must stay as they "
                f"were. Undo the change to {' and '.join(sorted(changed))} in labs/."
            )


def _is_registered(gradebook: Gradebook, lab: Lab) -> bool:
    """nbgrader saves a lab cell by cell, so a failed write may have left half of one."""
    try:
        notebook = gradebook.find_notebook(lab.name, lab.name)
    except MissingEntry:
        return False
    cells = min(len(notebook.grade_cells), len(notebook.solution_cells))
    return notebook.num_submissions > 0 or cells >= len(lab.exercises) + len(lab.questions)


def _is_damaged(database: Path) -> bool:
    try:
        with contextlib.closing(sqlite3.connect(database)) as connection:
            return connection.execute("pragma quick_check(1)").fetchall() != [("ok",)]
    except sqlite3.OperationalError:  # locked, say, which is no damage
        raise
    except sqlite3.DatabaseError:
        return True


def _schema_version() -> str | None:
    """That of a new gradebook. nbgrader would spend seconds on a command that may not be found."""
    from alembic.script import ScriptDirectory  # which is slow to import, and seldom needed

    return ScriptDirectory(ALEMBIC_DIR).get_current_head()


def _read(path: Path) -> NotebookNode:
    try:
        return nbformat.v4.to_notebook(json.loads(path.read_bytes()))
    except (ValueError, AttributeError) as error:
        raise CourseError(f"{path} is damaged ({error}). Delete it to get a new one.") from None
