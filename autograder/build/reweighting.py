"""Put a course's own points into a notebook that is already built."""

import copy
import re

from nbformat import NotebookNode
from nbgrader.utils import compute_checksum

from autograder.build.forms import check_cell_id
from course_utils.harness.labs import Lab
from course_utils.harness.points import Points
from course_utils.notebook.releases import stating

_HIDDEN_TEST = re.compile(r'^(marks\("\w+", seed=-?\d+).*\)$', re.MULTILINE)


def with_points(notebook: NotebookNode, lab: Lab, points: Points) -> NotebookNode:
    """A copy of any form of any version. With the lab's own points, it is the one that we built."""
    notebook = copy.deepcopy(notebook)
    cells = {cell.get("id"): cell for cell in notebook.cells}
    for name, worth in points.all.items():
        if statement := cells.get(f"about_{name}"):
            statement.source = stating(statement.source, worth)
        graded = cells.get(name if name in lab.questions else check_cell_id(name))
        if graded is None or "nbgrader" not in graded.metadata:
            continue
        role, before = graded.metadata.nbgrader, copy.deepcopy(graded)
        role.points = int(worth.points) if worth.points == int(worth.points) else worth.points
        if name in lab.exercises:
            argument = f", points={role.points}" * (worth.points != lab.exercises[name].points)
            graded.source = _HIDDEN_TEST.sub(rf"\1{argument})", graded.source)
        if "checksum" in role and graded != before:
            role.checksum = compute_checksum(graded)
    return notebook
