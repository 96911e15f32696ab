"""nbgrader's ways in to intake, the grading engine, the feedback page and the tables."""

import atexit
import glob
from functools import cached_property
from pathlib import Path
from typing import Any

import nbformat
from nbconvert.exporters import Exporter, NotebookExporter
from nbgrader.api import Gradebook
from nbgrader.plugins import ExportPlugin

from autograder.engine.grader import Grader
from autograder.export.marks import read_entries
from autograder.export.pages import feedback_page
from autograder.export.tables import as_csv
from autograder.intake.submissions import take_for_lab
from autograder.results import Result, not_graded
from autograder.store.course import Course, open_course
from autograder.store.gradebook import read_marks
from autograder.store.marked_notebook import marked_notebook
from autograder.store.recording import earlier_result, record_refusal, with_outdated_marks
from autograder.store.result_files import load_result, save_result
from course_utils.errors import CourseError, cause_of
from course_utils.files import write_atomically
from course_utils.harness.labs import all_labs
from course_utils.notes import Refused, notes_on
from course_utils.sandbox.workers import Workers


class GradingExporter(NotebookExporter):
    """Autograde reads each notebook twice: from `submitted`, then its own copy in `autograded`.

    The first reading grades. In the second, nbgrader saves the marks that the first one wrote.
    """

    def __init__(self, **settings: Any) -> None:
        """Autograde passes over files with other names. Give it the one it wants, there or not."""
        super().__init__(**settings)
        autograde: Any = self.parent
        places = autograde.coursedir
        pattern = places.format_path(
            places.submitted_directory, places.student_id, places.assignment_id
        )
        for folder in map(Path, glob.glob(pattern)):  # noqa: PTH207
            lab = next((part for part in reversed(folder.parts) if part in all_labs()), None)
            if lab is not None and folder.is_dir():
                autograde.assignments[str(folder)] = [str(folder / f"{lab}.ipynb")]

    def from_filename(self, filename: str, resources: Any = None, **kw: Any) -> Any:
        course, (student, lab) = self._course, _place(resources)
        if Path(filename).resolve() == course.notebook("autograded", lab, student).resolve():
            return super().from_filename(filename, resources, **kw)
        try:
            result, marked = self._grade(student, lab, Path(filename).parent)
        except Exception as error:
            with course.gradebook() as gradebook:
                record_refusal(course, gradebook, not_graded(student, lab, notes_on(error)))
            raise CourseError(f"Not graded: {cause_of(error)}") from None
        save_result(course.root, result)
        return self.from_notebook_node(nbformat.reads(marked, as_version=4), resources, **kw)

    def _grade(self, student: str, lab: str, folder: Path) -> tuple[Result, str]:
        notebook, result = self._grader.grade_best(take_for_lab(student, folder, lab))
        if not result.graded:
            raise Refused(*result.notes)
        with self._course.gradebook() as gradebook:
            old = earlier_result(self._course, student, lab)
            result = with_outdated_marks(gradebook, old, result)
        return result, marked_notebook(self._course, notebook, result)

    @cached_property
    def _course(self) -> Course:
        return _course_of(self)

    @cached_property
    def _grader(self) -> Grader:
        workers = Workers()
        atexit.register(workers.close)
        return Grader(self._course.trial, workers, self.log.warning)


class FeedbackExporter(Exporter):
    def from_filename(self, filename: str, resources: Any = None, **kw: Any) -> Any:
        course = _course_of(self)
        result = load_result(course.root, *_place(resources))
        with course.gradebook() as gradebook:
            page = feedback_page(result, read_marks(gradebook, result))
        return page, {**resources, "output_extension": ".html"}


class TableExport(ExportPlugin):
    """`nbgrader export` writes the same table as `compile-grader export`."""

    def export(self, gradebook: Gradebook) -> None:
        students, labs = set(map(str, self.student)), set(map(str, self.assignment))
        chosen = [
            entry
            for entry in read_entries(_course_of(self), gradebook)
            if (not students or entry.result.student in students)
            and (not labs or entry.result.lab in labs)
        ]
        write_atomically(Path(self.to or "grades.csv"), as_csv(chosen))


def _course_of(plugin: Any) -> Course:
    return open_course(Path(plugin.parent.coursedir.root))


def _place(resources: Any) -> tuple[str, str]:
    return resources["nbgrader"]["student"], resources["nbgrader"]["assignment"]
