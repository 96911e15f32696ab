"""What the build adds to a lab's record of released cells, which `notebook/releases.py` reads."""

import json
import re

from nbformat import NotebookNode

from autograder.build.forms import source_notebook
from autograder.build.reweighting import with_points
from course_utils.errors import CourseError
from course_utils.harness.labs import Lab
from course_utils.harness.points import points_of
from course_utils.notebook.releases import Role, record_line, was_released


def record_lines(lab: Lab, student: NotebookNode) -> list[str]:
    """The lines for the lab as its sources stand, given the student's notebook built from them."""
    setup = next(cell for cell in student.cells if cell.id == "setup")
    return [
        *(record_line(Role.NOTEBOOK, content_of(form)) for form in (source_notebook(lab), student)),
        record_line(Role.SETUP, setup.source),
        *(record_line(Role.CELL, cell.source) for cell in student.cells),
    ]


def content_of(notebook: NotebookNode) -> str:
    """All of a notebook that an instructor might edit: its cells and points, without the seed."""
    cells = [(c.source, c.metadata.get("nbgrader", {}).get("points")) for c in notebook.cells]
    return re.sub(r"seed=-?\d+\)\\n### END HIDDEN", "", json.dumps(cells))


def is_recorded(lab: Lab, notebook: NotebookNode) -> bool:
    """Whether the build has made this very notebook, in some version and but for its points."""
    return was_released(
        lab.name, content_of(with_points(notebook, lab, points_of(lab))), Role.NOTEBOOK
    )


def expect_recorded(lab: Lab, notebook: NotebookNode) -> None:
    """Call this before handing a notebook out, or its cells would pass for a student's own."""
    if not is_recorded(lab, notebook):
        raise CourseError(f"{lab.name} has changed since it was built. Run compile-grader build.")
