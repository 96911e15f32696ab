"""Make notebooks as students would hand them in."""

import copy
from functools import cache

import nbformat

from autograder.build.forms import solved_notebook, student_notebook
from course_utils.harness.catalogue import with_the_start


@cache
def _built(name, solved):
    lab = next(lab for lab in with_the_start() if lab.name == name)
    return (solved_notebook if solved else student_notebook)(lab)


def handed_in(lab, solved=True, **answers):
    """The solved or the untouched notebook, with these sources in the answer cells."""
    notebook = copy.deepcopy(_built(lab.name, solved))
    for name, source in answers.items():
        cell_of(notebook, name).source = source
    return notebook


def answers_only(lab, **answers):
    """The solved notebook without the lesson's cells, which is quick to load."""
    return without_lesson(handed_in(lab, **answers))


def without_lesson(notebook):
    notebook.cells = [cell for cell in notebook.cells if "nbgrader" in cell.metadata]
    return notebook


def cell_of(notebook, cell_id):
    return next(cell for cell in notebook.cells if cell.id == cell_id)


def save(notebook, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(notebook, path)
    return path
