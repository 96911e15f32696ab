"""nbgrader's way in to the grading engine and the feedback page."""

from pathlib import Path
from typing import Any

from nbconvert.exporters import Exporter, NotebookExporter

from autograder.course import Course, open_course
from autograder.grading.engine import grade_notebook
from autograder.grading.gradebook import clear_marks
from autograder.grading.marked import marked_notebook
from autograder.grading.results import load_result, not_graded, save_result
from autograder.reports.feedback import feedback_page
from autograder.reports.marks import read_marks
from course_utils.errors import CourseError
from course_utils.loading.reading import read_notebook


class GradingExporter(NotebookExporter):
    """Autograde reads each notebook twice: from `submitted`, then its own copy in `autograded`.

    The first reading grades. In the second, nbgrader saves the marks that the first one wrote.
    """

    def from_filename(self, filename: str, resources: Any = None, **kw: Any) -> Any:
        course, student, lab = _place(self, resources)
        if Path(filename).resolve() == course.notebook("autograded", lab, student).resolve():
            return super().from_filename(filename, resources, **kw)
        try:
            notebook = read_notebook(Path(filename))
            if notebook.lab.name != lab:
                raise CourseError(f"{notebook.path.name} holds lab {notebook.lab.name}.")
            result = grade_notebook(student, notebook, course.trial)
        except CourseError as error:
            result = not_graded(student, lab, [str(error)])
        save_result(course, result)
        if not result.graded:
            clear_marks(course, result)
            raise CourseError(" ".join(result.notes))
        return self.from_notebook_node(marked_notebook(course, notebook, result), resources, **kw)


class FeedbackExporter(Exporter):
    def from_filename(self, filename: str, resources: Any = None, **kw: Any) -> Any:
        course, student, lab = _place(self, resources)
        result = load_result(course, student, lab)
        with course.gradebook() as gradebook:
            page = feedback_page(result, read_marks(gradebook, result))
        return page, {**resources, "output_extension": ".html"}


def _place(exporter: Any, resources: Any) -> tuple[Course, str, str]:
    course = open_course(Path(exporter.parent.coursedir.root))
    return course, resources["nbgrader"]["student"], resources["nbgrader"]["assignment"]
