"""nbgrader's ways in to the store, the grading engine, the feedback page and the tables."""

import atexit
import glob
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import nbformat
from nbconvert.exporters import Exporter, NotebookExporter
from nbgrader.api import Gradebook
from nbgrader.plugins import ExportPlugin

from autograder.engine.grader import Grader
from autograder.export.entries import Entry, entries_of
from autograder.export.feedback import feedback_page
from autograder.export.tables import as_csv
from autograder.grade.batch import Fate, grade_batch, take_submissions
from autograder.intake.downloads import collected
from autograder.intake.submissions import HandIn, submission_for
from autograder.results import Submission
from autograder.store.course import Course, open_course
from autograder.store.history_files import load_history
from autograder.store.students import course_roster
from autograder.store.sync import synchronise, write_receipts
from course_utils.errors import CourseError
from course_utils.files import write_atomically
from course_utils.harness.catalogue import all_labs
from course_utils.notes import as_sentences
from course_utils.sandbox.workers import Workers


class GradingExporter(NotebookExporter):
    """Autograde reads each notebook twice: from `submitted`, then its own copy in `autograded`.

    The first reading grades, and saves the marks. The second changes nothing.
    """

    def __init__(self, **settings: Any) -> None:
        """Choose what Autograde does. Itself, it goes by files' names and by timestamps alone."""
        super().__init__(**settings)
        autograde: Any = self.parent
        self._course, self._force = _course_of(self), autograde.force
        autograde.force = True
        for folder, student, lab in _folders(autograde, autograde.coursedir.submitted_directory):
            autograde.assignments[str(folder)] = [str(folder / f"{lab}.ipynb")]
            if not self._force and self._is_dealt_with(_submission(folder, student, lab)):
                del autograde.assignments[str(folder)]

    def from_filename(self, filename: str, resources: Any = None, **kw: Any) -> Any:
        course, (student, lab) = self._course, _place(resources)
        marked = course.notebook("autograded", lab, student)
        if Path(filename).resolve() != marked.resolve():
            self._grade(_submission(Path(filename).parent, student, lab))
        return self.from_notebook_node(nbformat.read(marked, as_version=4), resources, **kw)

    def _is_dealt_with(self, submission: Submission) -> bool:
        history = load_history(self._course.root, submission.student, submission.lab)
        kept = [file for attempt in history.received for file in attempt.files]
        if not history.attempts:  # what was withdrawn stays so
            return all(any(old.is_same_as(new) for old in kept) for new in submission.files)
        holding = list(map(history.attempts_with, submission.files))
        is_waiting = any(attempt.awaits_grading for attempts in holding for attempt in attempts)
        marked = self._course.notebook("autograded", submission.lab or "", submission.student)
        return all(holding) and not is_waiting and history.result.graded and marked.exists()

    def _grade(self, submission: Submission) -> None:
        with self._course.lock():
            (work,) = take_submissions(self._course, [submission], self._force)
            grade_batch([work], self._course, self._grader, lambda work: None, jobs=1)
        synchronise(self._course, submission.student)
        if work.fate is Fate.NOT_GRADED:
            raise CourseError(f"Not graded: {as_sentences(work.history.result.notes)}")
        if work.fate is Fate.KEPT:
            self.log.warning("%s: the earlier mark is %s", submission.student, work.why_kept)

    @cached_property
    def _grader(self) -> Grader:
        workers = Workers()
        atexit.register(workers.close)
        return Grader(self._course.trial, workers, self.log.warning)


class FeedbackExporter(Exporter):
    def __init__(self, **settings: Any) -> None:
        """nbgrader would skip a page that is there already, though a mark has been given since."""
        super().__init__(**settings)
        converter: Any = self.parent
        self._course = _course_of(self)
        entries = _entries(self._course)
        self._entries = {(e.student, e.history.lab): e for e in entries}
        converter.force = True
        converter.assignments = {
            str(folder): [str(folder / f"{lab}.ipynb")]
            for folder, student, lab in _folders(
                converter, converter.coursedir.autograded_directory
            )
            if (student, lab) in self._entries
        }

    def from_filename(self, filename: str, resources: Any = None, **kw: Any) -> Any:
        entry = self._entries[_place(resources)]
        write_receipts(self._course, entry.credit, "feedback")
        return feedback_page(entry), {**resources, "output_extension": ".html"}


class TableExport(ExportPlugin):
    """`nbgrader export` writes the same table as `compile-grader export`."""

    def export(self, gradebook: Gradebook) -> None:
        students, labs = set(map(str, self.student)), set(map(str, self.assignment))
        chosen = [
            entry
            for entry in _entries(_course_of(self))
            if (not students or entry.student in students)
            and (not labs or entry.history.lab in labs)
        ]
        write_atomically(Path(self.to or "grades.csv"), as_csv(chosen))


def _course_of(plugin: Any) -> Course:
    return open_course(Path(plugin.parent.coursedir.root), plugin.log.warning)


def _entries(course: Course) -> list[Entry]:
    return entries_of(course, synchronise(course), course_roster(course.root))


def _folders(converter: Any, step: str) -> list[tuple[Path, str, str]]:
    """Those of this step that the command is about, each with its student and lab."""
    places = converter.coursedir
    pattern = places.format_path(step, "(?P<student>.+)", "(?P<lab>.+)", escape=True)
    paths = glob.glob(places.format_path(step, places.student_id, places.assignment_id))  # noqa: PTH207
    found = filter(None, (re.fullmatch(pattern, path) for path in paths if Path(path).is_dir()))
    return [(Path(m[0]), m["student"], m["lab"]) for m in found if m["lab"] in all_labs()]


def _submission(folder: Path, student: str, lab: str) -> Submission:
    return submission_for(HandIn(student, [folder], collected(student, folder)), lab)


def _place(resources: Any) -> tuple[str, str]:
    return resources["nbgrader"]["student"], resources["nbgrader"]["assignment"]
