"""The notebook that formgrader shows: the released one with the student's work and marks in it."""

import html

import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell, new_output

from autograder.build.forms import check_cell_id
from autograder.course import Course
from autograder.grading.results import ExerciseResult, Result
from course_utils.loading.reading import Cell, Notebook, answer_marker

_NOT_FOUND = "No cell has this marker. The student's own cells are at the end of the notebook."


def marked_notebook(course: Course, submitted: Notebook, result: Result) -> NotebookNode:
    marked = nbformat.read(course.notebook("release", submitted.lab.name), as_version=4)
    cells = {cell.metadata.get("nbgrader", {}).get("grade_id"): cell for cell in marked.cells}
    for name, exercise in result.exercises.items():
        cells[name].source = exercise.code or f"# No cell defines {name}."
        cells[check_cell_id(name)].outputs = _verdict(name, exercise)
    for name, text in result.written.items():
        # An untouched cell keeps its checksum, which nbgrader marks 0 without asking anyone.
        if text != "":
            cells[name].source = f"{answer_marker(name)}\n\n{_as_text(text or _NOT_FOUND)}"
    if others := _other_cells(submitted, result):
        heading = "## Other cells that the student added or edited"
        marked.cells.append(new_markdown_cell(heading, id="student-cells"))
        for cell in others:
            make = new_code_cell if cell.is_code else new_markdown_cell
            source = cell.source if cell.is_code else _as_text(cell.source)
            marked.cells.append(make(source, id=f"student-{cell.number}"))
    return marked


def _verdict(name: str, exercise: ExerciseResult) -> list[NotebookNode]:
    """nbgrader takes the cell's result, a plain number, as its mark."""
    failed = [f"FAILED  {case.name}{' (hidden)' * case.hidden}\n" for case in exercise.failures]
    return [
        new_output("stream", name="stdout", text=f"{name}: {exercise.tally}\n{''.join(failed)}"),
        new_output("execute_result", {"text/plain": repr(float(exercise.score))}),
    ]


def _other_cells(submitted: Notebook, result: Result) -> list[Cell]:
    answers = [submitted.answer_cell(name) for name in result.exercises]
    markers = [answer_marker(name) for name in result.written]
    return [
        cell
        for cell in submitted.own_cells()
        if cell not in answers and not any(marker in cell.source for marker in markers)
    ]


def _as_text(text: str) -> str:
    """One line of HTML, so that nothing in it can start Markdown or a script."""
    escaped = html.escape(text).replace("\n", "&#10;")
    return f'<pre style="white-space: pre-wrap; word-break: normal; font: inherit">{escaped}</pre>'
