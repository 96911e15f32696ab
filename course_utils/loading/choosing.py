"""Choose the cells to run: the student's own, and those of the lesson that they depend on."""

import re
import symtable
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from course_utils.loading.reading import Cell, Notebook, lab_cells

# With one of these, code can reach a name without spelling it.
_INDIRECT = {"globals", "locals", "vars", "dir", "eval", "exec", "get_ipython", "__main__"}


@dataclass(frozen=True)
class Names:
    """The global names that a cell may read and bind."""

    reads: frozenset[str]
    binds: frozenset[str]


def cells_to_run(notebook: Notebook) -> list[Cell]:
    """Leave out the unchanged cells of the lesson on which none of the student's code depends."""
    code = [cell for cell in notebook.cells if cell.is_code]
    setup, *later = (cell for cell in lab_cells(notebook.lab.name) if cell.is_code)
    lesson = {c.source.strip() for c in later if c.names.isdisjoint(notebook.lab.exercises)}
    own = {cell for cell in code if cell.source.strip() not in lesson}
    reads = frozenset().union(*(names_in(cell.source).reads for cell in own))
    binds = frozenset().union(*(names_in(cell.source).binds for cell in (setup, *own)))
    if not reads.isdisjoint(_INDIRECT):
        return code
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


@lru_cache(maxsize=2048)
def names_in(source: str) -> Names:
    try:
        with warnings.catch_warnings(action="ignore"):
            table = symtable.symtable(source, "cell", "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        # It has magics, or is broken. Any word may be a name, but none is sure to be bound.
        return Names(frozenset(re.findall(r"\w+", source)), frozenset())
    symbols = list(_global_symbols(table))
    reads = {symbol.get_name() for symbol in symbols if symbol.is_referenced()}
    # `torch.ops.course.cube` needs the cell that defines `cube`.
    reads.update(re.findall(r"\bops\.\w+\.(\w+)", source), re.findall("__main__", source))
    binds = {s.get_name() for s in symbols if s.is_assigned() or s.is_imported()}
    return Names(frozenset(reads), frozenset(binds))


def _global_symbols(table: symtable.SymbolTable) -> Iterator[symtable.Symbol]:
    yield from (symbol for symbol in table.get_symbols() if symbol.is_global())
    for child in table.get_children():
        yield from _global_symbols(child)
