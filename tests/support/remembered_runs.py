"""Many tests grade the same code, the references above all. One run of it serves them all."""

import copy
from dataclasses import replace

from course_utils.harness import own_labs
from course_utils.notebook.cell_dependencies import cells_to_run
from course_utils.sandbox.supervisor import run_notebook

_runs = {}


def run_notebook_once(notebook, trial, workers):
    """The key is all that the sandbox is told, but for which folders are private."""
    cells = cells_to_run(notebook)
    checks = map(notebook.check_position, notebook.lab.exercises)
    key = (
        notebook.lab.name,
        tuple(cell.source for cell in cells),
        tuple(sum(cell.number <= check for cell in cells) for check in checks),
        tuple(notebook.helpers.items()),
        replace(trial, private=()),
        own_labs.in_use(),
    )
    numbered = key, tuple(cell.number for cell in cells)  # for a run whose notes name a cell
    if (run := _runs.get(key) or _runs.get(numbered)) is None:
        run = run_notebook(notebook, trial, workers)
        _runs[numbered if run.notes or run.tampering else key] = run
    return copy.deepcopy(run, {id(run.lab): run.lab})
