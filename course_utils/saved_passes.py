"""Fetch a student's passes from their notebooks of earlier labs."""

from pathlib import Path
from typing import Any

import torch

from course_utils.assembly.excerpts import excerpt_of
from course_utils.fuzzer.programs import SUBJECTS
from course_utils.graphs.passes import NamedPass, Phase
from course_utils.headless import is_headless
from course_utils.notebook.reading import Notebook
from course_utils.notebook.work_folder import saved_notebooks

_PHASES = {"dynamo": Phase.CAPTURED, "lowered": Phase.LOWERED}
_USABLE = {name: _PHASES[graph] for name, (graph, _) in SUBJECTS.items() if graph in _PHASES}


def passes_from(*places: str | Path) -> list[NamedPass]:
    """The written passes of labs 02, 03, 07 and 10 in these notebooks or folders, in course order.

    Of each notebook, only they and what they need are run. If several hold a pass, the one that
    was saved last counts.
    """
    if is_headless():
        return []
    found: dict[str, tuple[Any, Path]] = {}
    for notebook in saved_notebooks(list(map(Path, places))):
        found |= {name: (run, notebook.path) for name, run in _passes_in(notebook).items()}
    passes = []
    for name, phase in _USABLE.items():
        if name in found:
            run, path = found[name]
            print(f"{name}, from {path}")
            passes.append(NamedPass(name, run, phase is Phase.LOWERED, phase))
    if not passes:
        print("No written pass of labs 02, 03, 07 or 10 was found there.")
    return passes


def _passes_in(notebook: Notebook) -> dict[str, Any]:
    cells = {name: notebook.answer_cell(name) for name in _USABLE if name in notebook.lab.exercises}
    written = [name for name, cell in cells.items() if cell and not cell.only_stubs(name)]
    names: dict[str, Any] = {"__name__": "__main__"}
    try:
        with torch.random.fork_rng(devices=[]):
            exec(compile(excerpt_of(notebook, written).source, notebook.path.name, "exec"), names)
    except Exception as error:
        print(f"{notebook.path.name} raises {error!r}, so passes of it may be left out.")
    return {name: names[name] for name in written if name in names}
