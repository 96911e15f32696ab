"""Fetch a student's passes from their notebooks of earlier labs."""

import ast
import contextlib
import io
from pathlib import Path
from typing import Any
from unittest.mock import Mock

import torch
from IPython.core.inputtransformer2 import TransformerManager

from course_utils.capstone.backend import Lowered
from course_utils.fuzzer.programs import SUBJECTS
from course_utils.graphs import Pass
from course_utils.harness.syntax import parse
from course_utils.headless import headless, is_headless
from course_utils.notebook.cell_dependencies import cells_to_run
from course_utils.notebook.reading import Notebook
from course_utils.notebook.releases import setup_cell
from course_utils.notebook.work_folder import saved_notebooks
from course_utils.tutor.answers import is_stub

_DEFINITIONS = ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign
_USABLE = [name for name, (graph, _) in SUBJECTS.items() if graph in ("dynamo", "lowered")]


def passes_from(*places: str | Path) -> list[Pass | Lowered]:
    """The written passes of labs 02, 03, 07 and 10 in these notebooks or folders, in course order.

    Of each notebook, the imports, definitions and assignments are run. If several hold a pass,
    the one that was saved last counts.
    """
    if is_headless():
        return []
    found: dict[str, tuple[Pass, Path]] = {}
    for notebook in saved_notebooks(list(map(Path, places))):
        if wanted := [name for name in _USABLE if name in notebook.lab.exercises]:
            names = _definitions(notebook)
            found |= {n: (names[n], notebook.path) for n in wanted if not is_stub(names.get(n))}
    passes: list[Pass | Lowered] = []
    for name in filter(found.__contains__, _USABLE):
        a_pass, path = found[name]
        print(f"{name}, from {path}")
        passes.append(Lowered(a_pass) if SUBJECTS[name][0] == "lowered" else a_pass)
    if not passes:
        print("No written pass of labs 02, 03, 07 or 10 was found there.")
    return passes


def _definitions(notebook: Notebook) -> dict[str, Any]:
    names: dict[str, Any] = {"__name__": "__main__", "get_ipython": Mock()}  # magics do nothing
    with (
        headless(),
        contextlib.redirect_stdout(io.StringIO()),
        torch.random.fork_rng(devices=[]),
    ):
        for cell in (setup_cell(notebook.lab.name), *cells_to_run(notebook)):
            for statement in _statements(cell.source):
                with contextlib.suppress(Exception):  # as in the grader, the rest still runs
                    code = compile(ast.Module([statement], []), f"<{notebook.path.name}>", "exec")
                    exec(code, names)
    return names


def _statements(source: str) -> list[ast.stmt]:
    try:
        body = parse(TransformerManager().transform_cell(source)).body
    except SyntaxError:
        return []
    return [statement for statement in body if isinstance(statement, _DEFINITIONS)]
