"""The notebook that formgrader shows: the released one with the student's work and marks in it."""

import html
import json
from typing import Any

from markupsafe import Markup

from autograder.build.forms import check_cell_id, plain_cell
from autograder.results import ExerciseResult, Result
from autograder.store.course import Course
from autograder.store.written_answers import as_html, pasted_pictures
from course_utils.errors import CourseError
from course_utils.harness import own_labs
from course_utils.harness.labs import Lab
from course_utils.harness.points import Worth
from course_utils.harness.report import with_code_spans
from course_utils.notebook.cells import Cell
from course_utils.notebook.reading import Notebook, answer_marker
from course_utils.notebook.references import rubric, written_reference

Json = dict[str, Any]

_NOT_FOUND = (
    "No answer is under this marker. The student's own cells are at the end of the notebook."
)
_SIDE_BY_SIDE = Markup(
    '<div style="display: flex; flex-wrap: wrap; gap: 1em 2em">'
    '<div style="flex: 1 1 20em; min-width: 0; overflow: auto">{answer}</div>'
    '<div style="flex: 1 1 20em; padding: 0.8em; background: #8882">{guide}</div></div>'
)
_GUIDE = Markup(
    "<b>Rubric</b>: {share} for each of these<ol>{items}</ol><b>Model answer</b>{model}"
)


def marked_notebook(course: Course, lab: Lab, submitted: Notebook | None, result: Result) -> str:
    """The notebook's text. It is plain JSON throughout: nbformat would validate every cell."""
    marked, cells = released_notebook(course, lab)
    for name, exercise in result.exercises.items():
        cells[name]["source"] = exercise.code or f"# No cell defines {name}."
        cells[check_cell_id(name)]["outputs"] = _verdict(name, exercise)
    for name, text in result.written.items():
        # An untouched cell keeps its checksum, which nbgrader marks 0 without asking anyone.
        if text != "":
            shown = as_html(text or _NOT_FOUND, pasted_pictures(submitted, text or ""))
            guide = marking_guide(lab.module, name, course.settings.points(lab).all[name].points)
            both = _as_finished_html(_SIDE_BY_SIDE.format(answer=shown, guide=guide))
            cells[name]["source"] = f"{answer_marker(name)}\n\n{both}"
    if result.notes:
        notes = _as_text("\n".join(map(str, result.notes)))
        marked["cells"].insert(
            0, plain_cell("grader-notes", f"**Notes from the grader**\n\n{notes}")
        )
    if submitted and (others := _other_cells(submitted, result)):
        heading = "## Other cells that the student added or edited"
        marked["cells"].append(plain_cell("student-cells", heading))
        for cell in others:
            source = cell.source if cell.is_code else _as_text(cell.source)
            marked["cells"].append(plain_cell(f"student-{cell.number}", source, cell.is_code))
    for number, (name, text) in enumerate(submitted.helpers.items() if submitted else ()):
        heading = f"## A file that the student imports\n\n{_as_text(name)}"
        marked["cells"] += [
            plain_cell(f"file-{number}", heading),
            plain_cell(f"code-{number}", text, True),
        ]
    return json.dumps(marked)


@own_labs.cached
def marking_guide(module: str, question: str, points: float) -> Markup:
    """The rubric and the model answer."""
    criteria = rubric(module, question)
    items = Markup("").join(Markup("<li>{}</li>").format(with_code_spans(c)) for c in criteria)
    share = Worth(round(points / len(criteria), 2))
    return _GUIDE.format(
        share=share, items=items, model=as_html(written_reference(module, question))
    )


def released_notebook(course: Course, lab: Lab) -> tuple[Json, dict[str | None, Json]]:
    """With its cells by `grade_id`. It is refused unless it has a cell for each task's points."""
    if not (path := course.notebook("release", lab.name)).exists():
        course.add_lab(lab)
    notebook = json.loads(path.read_bytes())
    cells = {c["metadata"].get("nbgrader", {}).get("grade_id"): c for c in notebook["cells"]}
    graded = {
        name for name, cell in cells.items() if name and cell["metadata"]["nbgrader"]["grade"]
    }
    if graded != {*map(check_cell_id, lab.exercises), *lab.questions}:
        raise CourseError(f"The course's {lab.name} has other exercises than the cases.")
    return notebook, cells


def _verdict(name: str, exercise: ExerciseResult) -> list[Json]:
    """nbgrader takes the cell's result, a plain number, as its mark."""
    failed = [f"FAILED  {case.name}{' (hidden)' * case.hidden}\n" for case in exercise.failures]
    mark = {"data": {"text/plain": repr(float(exercise.score))}, "metadata": {}}
    return [
        {
            "output_type": "stream",
            "name": "stdout",
            "text": [f"{name}: {exercise.tally}\n", *failed],
        },
        {"output_type": "execute_result", "execution_count": None, **mark},
    ]


def _other_cells(submitted: Notebook, result: Result) -> list[Cell]:
    answers = [submitted.answer_cell(name) for name in result.exercises]
    markers = [answer_marker(name) for name in result.written]
    return [
        cell
        for cell in submitted.own_cells()
        if cell not in answers and (cell.is_code or not any(m in cell.source for m in markers))
    ]


def _as_finished_html(markup: str) -> str:
    """One line, which neither Markdown nor MathJax reads again."""
    inert = str(markup).replace("\n", "&#10;").replace("$", "&#36;").replace("\\", "&#92;")
    return f'<div class="tex2jax_ignore">{inert}</div>'


def _as_text(text: str) -> str:
    """One line of HTML, so that nothing in it can start Markdown or a script."""
    escaped = html.escape(text).replace("\n", "&#10;")
    return f'<pre style="white-space: pre-wrap; word-break: normal; font: inherit">{escaped}</pre>'
