"""Choose the cells to run: the student's own, and those of the lesson that they depend on."""

import re

from course_utils.loading.names import names_in
from course_utils.loading.reading import Cell, Notebook, lab_cells

# With one of these, code can reach a name without spelling it.
_INDIRECT = re.compile(r"(?<![.\w])(?:(?:globals|locals|vars)\(\)|(?:eval|exec)\(|get_ipython\b)")
_MAIN_MODULE = re.compile(r"(?:import|from) __main__|modules\[")


def cells_to_run(notebook: Notebook) -> list[Cell]:
    """Leave out the unchanged cells of the lesson on which none of the student's code depends."""
    code = [cell for cell in notebook.cells if cell.is_code]
    setup, *later = (cell for cell in lab_cells(notebook.lab.name) if cell.is_code)
    lesson = {c.source.strip() for c in later if c.names.isdisjoint(notebook.lab.exercises)}
    own = {cell for cell in code if cell.source.strip() not in lesson}
    if any(pattern.search(cell.source) for cell in own for pattern in (_INDIRECT, _MAIN_MODULE)):
        return code
    reads = frozenset().union(*(names_in(cell.source).reads for cell in own))
    binds = frozenset().union(*(names_in(cell.source).binds for cell in (setup, *own)))
    from_lesson = frozenset().union(*(names_in(source).binds for source in lesson))

    # Walking upwards, a name is wanted above a cell that reads it. A name that only the lesson
    # binds is wanted from the start, since a function may read it long after its cell has run.
    wanted, chosen = set(reads - binds), []
    for cell in reversed(code):
        names = names_in(cell.source)
        # Reading counts too: the cell may change the object, or register something on it.
        touched = (names.reads | names.binds) & from_lesson
        if cell in own or not wanted.isdisjoint(touched):
            chosen.append(cell)
            # A student's `total += 1` counts only as binding the name.
            wanted |= names.reads | (names.binds if cell in own else set())
    return chosen[::-1]
