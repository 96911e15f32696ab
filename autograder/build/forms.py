"""The three forms of a lab: nbgrader source, student and solved."""

import hashlib
import json
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_notebook
from nbgrader.preprocessors import ClearHiddenTests, ClearSolutions, ComputeChecksums, LockCells

from autograder.build.lessons import Passage, Task, read_lesson
from autograder.build.syllabus import PLACEHOLDER, syllabus
from course_utils.files import write_atomically
from course_utils.harness.catalogue import START, all_labs
from course_utils.harness.labs import Lab
from course_utils.harness.points import Worth
from course_utils.harness.report import with_code_spans
from course_utils.notebook.reading import answer_marker
from course_utils.notebook.references import code_reference, written_reference

_METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


def check_cell_id(exercise: str) -> str:
    """The `grade_id` of the cell that carries an exercise's points."""
    return f"check_{exercise}"


def plain_cell(cell_id: str, source: str, is_code: bool = False, **metadata: Any) -> NotebookNode:
    """nbformat's own functions validate each new cell, which takes longer than a whole notebook."""
    cell = {"id": cell_id, "cell_type": "markdown", "metadata": metadata, "source": source}
    if is_code:
        return nbformat.from_dict(dict(cell, cell_type="code", outputs=[], execution_count=None))
    return nbformat.from_dict(cell)


def source_notebook(lab: Lab, seed: int = 0) -> NotebookNode:
    """With solution regions, hidden-test regions, points and locked cells."""
    cells: list[NotebookNode] = []
    for part in read_lesson(lab):
        if isinstance(part, Passage):
            if part.is_code and not any(cell.cell_type == "code" for cell in cells):
                cells += [_colab_cell(), _graded("setup", part.source, locked=True)]
            else:
                cells.append(_passage(part, cells))
        elif part.name in lab.questions:
            cells += _question(part, lab)
        else:
            cells += _exercise(part, lab, seed)
    return new_notebook(cells=cells, metadata=_METADATA)


def student_notebook(lab: Lab) -> NotebookNode:
    """With stubs. nbgrader's own steps make it, so it equals what a course releases."""
    notebook = source_notebook(lab)
    for step in (LockCells, ClearSolutions, ClearHiddenTests, ComputeChecksums):
        notebook, _ = step().preprocess(notebook, {})
    return notebook


def solved_notebook(lab: Lab) -> NotebookNode:
    """The student's with the references in it. A check that fails here is an error."""
    notebook = student_notebook(lab)
    cells = {cell.id: cell for cell in notebook.cells}
    for name in lab.exercises:
        cells[name].source = code_reference(lab.module, name).source
        cells[check_cell_id(name)].source = f'check("{name}", strict=True)'
    for name in lab.questions:
        cells[name].source = f"{answer_marker(name)}\n\n{written_reference(lab.module, name)}"
    return notebook


def as_text(notebook: NotebookNode) -> str:
    return nbformat.writes(notebook) + "\n"


def with_syllabus(notebook: NotebookNode, labs: Collection[Lab]) -> NotebookNode:
    """The start notebook, with a map of these labs."""
    for cell in (cell for cell in notebook.cells if PLACEHOLDER in cell.source):
        cell.source = cell.source.replace(PLACEHOLDER, syllabus(labs))
    return notebook


def for_colab(notebook: NotebookNode, course_url: str) -> NotebookNode:
    """Make it fetch the course's zip file from this address, so that it need not ask for it."""
    cell = next(cell for cell in notebook.cells if cell.id == "colab")
    cell.source = cell.source.replace('course_url=""', f"course_url={json.dumps(course_url)}")
    return notebook


def _colab_cell() -> NotebookNode:
    source = (Path(__file__).with_name("templates") / "colab.py.jinja").read_text("utf-8").strip()
    folded = {"source_hidden": True}
    return plain_cell("colab", source, is_code=True, cellView="form", jupyter=folded)


def _passage(passage: Passage, earlier: list[NotebookNode]) -> NotebookNode:
    # An id made from the text stays put when other cells come and go.
    repeats = sum(cell.source == passage.source for cell in earlier)
    cell_id = hashlib.sha256(f"{repeats} {passage.source}".encode()).hexdigest()[:10]
    return plain_cell(cell_id, passage.source, passage.is_code)


def _exercise(task: Task, lab: Lab, seed: int) -> Iterator[NotebookNode]:
    name, points = task.name, lab.exercises[task.name].points
    reference = code_reference(lab.module, name)
    number = list(lab.exercises).index(name) + 1
    length = "1 line" if reference.lines == 1 else f"about {reference.lines} lines"
    worth = "not graded" if lab.module == START else Worth(points)
    facts = f"`{name}` · {worth} · {task.minutes} minutes · {length}"
    yield _statement(task, f"Exercise {number}", facts)
    yield _graded(name, reference.with_regions, solution=True)
    test = (
        f'check("{name}")\n### BEGIN HIDDEN TESTS\n'
        f'from autograder.stock import marks\nmarks("{name}", seed={seed})\n### END HIDDEN TESTS'
    )
    yield _graded(check_cell_id(name), test, grade=True, locked=True, points=points)


def _question(task: Task, lab: Lab) -> Iterator[NotebookNode]:
    name, points = task.name, lab.questions[task.name]
    facts = f"{Worth(points)}, marked by a person · {task.minutes} minutes"
    how = "Double-click the next cell to write in it, and keep its first line."
    yield _statement(task, "Question", f"{facts} · {how}")
    answer = written_reference(lab.module, name)
    source = f"{answer_marker(name)}\n\n### BEGIN SOLUTION\n{answer}\n### END SOLUTION"
    yield _graded(name, source, is_code=False, grade=True, solution=True, points=points)


def _statement(task: Task, label: str, facts: str) -> NotebookNode:
    parts = [f"### {label}: {task.title}", f"*{facts}*", task.contract]
    for title, text in task.hints:
        summary = with_code_spans(title)
        parts.append(f"<details><summary>Hint: {summary}</summary>\n\n{text}\n\n</details>")
    return plain_cell(f"about_{task.name}", "\n\n".join(parts))


def _graded(grade_id: str, source: str, is_code: bool = True, **role: Any) -> NotebookNode:
    plain = {"grade": False, "solution": False, "locked": False, "task": False}
    tags = {**plain, **role, "grade_id": grade_id, "schema_version": 3}
    return plain_cell(grade_id, source, is_code, nbgrader=tags)


@contextmanager
def solved_work_folder() -> Iterator[Path]:
    """A temporary folder with every lab solved, for lab 21 to assemble a compiler from."""
    with tempfile.TemporaryDirectory() as folder:
        for lab in all_labs().values():
            write_atomically(Path(folder) / f"{lab.name}.ipynb", as_text(solved_notebook(lab)))
        yield Path(folder)
