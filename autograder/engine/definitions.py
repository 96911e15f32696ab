"""Find the student's own code for an exercise: its answer, and the helpers that this reaches."""

import ast
import re
import textwrap
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from course_utils.assembly.excerpts import adds_to
from course_utils.notebook.cells import Names, is_stub_definition, names_in, parsed
from course_utils.notebook.reading import Notebook

_MAGIC = re.compile(r"^([ \t]*)(?:%%?[a-z]|![^=]).*", re.MULTILINE)


@dataclass(frozen=True, eq=False)
class Definition:
    """A statement at the top level of a cell or a module."""

    place: int | str  # a cell's number, or a module's path
    source: str  # all that is in that place
    node: ast.stmt | None  # None stands for the whole of a cell that is not Python

    @cached_property
    def lines(self) -> dict[int, str]:
        """By their numbers in the place. Blank lines and docstrings are left out."""
        lines = dict(enumerate(self.source.split("\n"), start=1))
        if self.node:
            inside = (n for n in ast.walk(self.node) if isinstance(n, ast.Expr))
            strings = [n for n in inside if isinstance(n.value, ast.Constant)]
            wanted = set(_span(self.node)).difference(*map(_span, strings)) | {self.node.lineno}
            lines = {number: lines[number] for number in sorted(wanted)}
        return {number: text for number, text in lines.items() if text.strip()}

    @cached_property
    def names(self) -> Names:
        return names_in(ast.unparse(self.node) if self.node else "")

    @property
    def text(self) -> str:
        lines = self.source.split("\n")
        return "\n".join(lines[n - 1] for n in _span(self.node)) if self.node else self.source

    def put_in(self, notebook: Notebook, source: str) -> Notebook:
        """The notebook with this source in the definition's place."""
        if isinstance(self.place, str):
            return replace(notebook, helpers=notebook.helpers | {self.place: source})
        cells = [replace(c, source=source) if c.number == self.place else c for c in notebook.cells]
        return replace(notebook, cells=cells)


def definitions_of(exercise: str, notebook: Notebook) -> list[Definition]:
    """The answer is first. Another exercise that it calls stands by itself."""
    cells = (cell for cell in notebook.own_cells() if cell.is_code)
    statements = [each for cell in cells for each in _definitions_in(cell.number, cell.source)]
    in_cells = _by_name(statements, notebook.check_position(exercise))
    in_modules = [each for item in notebook.helpers.items() for each in _definitions_in(*item)]
    additions = defaultdict(list)
    for each in (*statements, *in_modules):
        for name in adds_to(each.node) if each.node else []:
            additions[name].append(each)
    found: list[Definition] = []
    names, others = [exercise], set(notebook.lab.exercises) - {exercise}
    for name in names:  # which grows
        own = [in_cells[name]] if name in in_cells else []
        own += [each for each in in_modules if name.lstrip(".") in each.names.binds]
        own += additions[name.lstrip(".")]
        for each in (each for each in own if each not in found):
            found.append(each)
            names += sorted(_used_by(each) - others - set(names))
    shown = [each for each in found if not isinstance(each.node, ast.Import | ast.ImportFrom)]
    cell = notebook.answer_cell(exercise)
    return shown or ([Definition(cell.number, cell.source, None)] if cell else [])


def _by_name(statements: list[Definition], checked_at: int) -> dict[str, Definition]:
    """As in grading, the last function of a name counts, and a value as it is at the check."""
    found: dict[str, Definition] = {}
    for each in statements:
        is_code = isinstance(each.node, ast.FunctionDef | ast.ClassDef)
        for name in each.names.binds:
            if is_code or int(each.place) <= checked_at or name not in found:
                found[name] = each
    return found


@lru_cache(maxsize=256)  # each exercise of a notebook asks for all its cells
def _definitions_in(place: int | str, source: str) -> list[Definition]:
    source = textwrap.dedent(source)  # as IPython does
    tree = parsed(source) or parsed(_MAGIC.sub(r"\1pass", source))
    nodes = tree.body if tree else []
    return [Definition(place, source, node) for node in nodes if not is_stub_definition(node)]


def _used_by(definition: Definition) -> set[str]:
    """A name with a dot before it can only be in a module."""
    parts = list(ast.walk(definition.node)) if definition.node else []
    dotted = {f".{part.attr}" for part in parts if isinstance(part, ast.Attribute)}
    imported = {f".{part.name}" for part in parts if isinstance(part, ast.alias)}
    return dotted | imported | definition.names.reads


def _span(node: ast.stmt) -> range:
    first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
    return range(first, (node.end_lineno or node.lineno) + 1)
