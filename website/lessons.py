"""A lesson as the site shows it: the student's notebook, with the outputs of the solved one."""

import hashlib
import re
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbconvert.preprocessors import CoalesceStreamsPreprocessor
from nbformat import NotebookNode

from autograder.build.forms import as_text, solved_notebook, solved_work_folder, student_notebook
from course_utils.files import PACKAGE, write_atomically
from course_utils.harness.labs import Lab
from course_utils.notebook.cells import names_in

# In these exercises the answer is a program, which its graph or its result would give away.
_GIVEN_AWAY_BY_ITS_OUTPUT = re.compile(r"(break|expose|outwit)_\w+|clip_in_one_graph")
_WITHHELD = "(This output would give the exercise away. Solve it to see yours.)\n"


def lesson_page(lab: Lab, cache: Path) -> NotebookNode:
    page, solved = student_notebook(lab), {cell.id: cell for cell in _executed(lab, cache).cells}
    page.cells = [cell for cell in page.cells if cell.id != "colab"]
    programs = set(filter(_GIVEN_AWAY_BY_ITS_OUTPUT.fullmatch, lab.exercises))
    for cell in page.cells:
        is_lessons = cell.metadata.pop("nbgrader", None) is None
        if cell.id == "setup":
            prompts = {"code_prompt_show": "Show the imports", "code_prompt_hide": "Hide them"}
            cell.metadata |= {"tags": ["hide-input"], "mystnb": prompts}
        elif cell.cell_type == "code" and is_lessons:
            withheld = nbformat.v4.new_output("stream", text=_WITHHELD)
            uses_a_program = names_in(cell.source).reads & programs
            cell.outputs = [withheld] if uses_a_program else _shown(solved[cell.id].outputs)
    return page


def _shown(outputs: list[NotebookNode]) -> list[NotebookNode]:
    """Warnings are left out, since they name the folders of the machine that built the site."""
    return [output for output in outputs if output.get("name") != "stderr"]


def _executed(lab: Lab, cache: Path) -> NotebookNode:
    """It is run again only if its code or the code that draws has changed. It has no checks."""
    notebook = solved_notebook(lab)
    notebook.cells = [cell for cell in notebook.cells if not cell.id.startswith("check_")]
    code = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    code += [path.read_text("utf-8") for path in sorted((PACKAGE / "views").glob("*.py"))]
    path = cache / f"{lab.name}-{hashlib.sha256(ascii(code).encode()).hexdigest()[:12]}.ipynb"
    if not path.exists():
        print(f"Running {lab.name}", flush=True)
        with solved_work_folder() as folder:
            NotebookClient(notebook, timeout=900, shutdown_kernel="immediate").execute(cwd=folder)
        write_atomically(path, as_text(notebook))
    # A line that was printed in two pieces would be shown as two lines.
    joined, _ = CoalesceStreamsPreprocessor().preprocess(nbformat.read(path, as_version=4), {})
    return joined
