"""Choose the cells to run: the student's own, and those of the lesson that they depend on."""

import builtins
import re
from collections.abc import Iterable
from dataclasses import replace

from course_utils.notebook.cells import Cell, names_in
from course_utils.notebook.migration import dropped_imports, with_todays_imports
from course_utils.notebook.reading import Notebook
from course_utils.notebook.releases import Role, setup_cell, was_released

# With one of these, code can reach a name without spelling it.
_INDIRECT = re.compile(r"(?<![.\w])(?:(?:globals|locals|vars)\(\)|(?:eval|exec)\(|get_ipython\b)")
_MAIN_MODULE = re.compile(r"(?:import|from) __main__|modules\[")


def cells_to_run(notebook: Notebook) -> list[Cell]:
    """In today's names. Today's set-up takes the place of any earlier one."""
    lab, cells = notebook.lab.name, []
    for cell in _needed_cells(notebook):
        is_a_setup = was_released(lab, cell.source, Role.SETUP)
        source = setup_cell(lab).source if is_a_setup else with_todays_imports(cell.source)
        cells.append(replace(cell, source=source))
    imports = dropped_imports(lab, [cell.source for cell in cells])
    return [Cell(0, imports, is_code=True), *cells] if imports else cells


def _needed_cells(notebook: Notebook) -> list[Cell]:
    """Leave out the unchanged cells of the lesson on which none of the student's code depends."""
    lab, code = notebook.lab, [cell for cell in notebook.cells if cell.is_code]
    setups = [cell for cell in code if was_released(lab.name, cell.source, Role.SETUP)]
    lesson = {
        cell
        for cell in code
        if was_released(lab.name, cell.source) and cell.names.isdisjoint(lab.exercises)
    }.difference(setups)
    own = set(code) - lesson
    if any(pattern.search(cell.source) for cell in own for pattern in (_INDIRECT, _MAIN_MODULE)):
        return code
    from_setup = _bound_by(setups or [setup_cell(lab.name)])
    reads = set().union(*(names_in(cell.source).reads for cell in own))
    # A name of the lesson's stays one if the student has edited the cell that binds it.
    taken_over = _bound_by(own).difference(from_setup, lab.exercises, vars(builtins))
    from_lesson = _bound_by(lesson) | taken_over

    # Walking upwards, a name is wanted above a cell that reads it. A name that only the lesson
    # binds is wanted from the start, since a function may read it long after its cell has run.
    wanted, chosen = reads - from_setup - _bound_by(own), []
    for cell in reversed(code):
        names = names_in(cell.source)
        # Reading counts too: the cell may change the object, or register something on it.
        touched = (names.reads | names.binds) & from_lesson
        if cell in own or not wanted.isdisjoint(touched):
            chosen.append(cell)
            # A student's `total += 1` counts only as binding the name.
            wanted |= names.reads | (names.binds if cell in own else set())
    return chosen[::-1]


def _bound_by(cells: Iterable[Cell]) -> set[str]:
    return {name for cell in cells for name in cell.names}
