"""Make notebooks as students would hand them in."""

import nbformat

from autograder.build.forms import solved_notebook, student_notebook


def handed_in(lab, solved=True, **answers):
    """The solved or the untouched notebook, with these sources in the answer cells."""
    notebook = solved_notebook(lab) if solved else student_notebook(lab)
    for name, source in answers.items():
        cell_of(notebook, name).source = source
    return notebook


def answers_only(lab, **answers):
    """The solved notebook without the lesson's cells, which is quick to load."""
    notebook = handed_in(lab, **answers)
    notebook.cells = [cell for cell in notebook.cells if "nbgrader" in cell.metadata]
    return notebook


def cell_of(notebook, cell_id):
    return next(cell for cell in notebook.cells if cell.id == cell_id)


def save(notebook, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(notebook, path)
    return path
