"""Cut answers out of notebooks, with all that they use, and make the excerpts fit in one module."""

import ast
import re
import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from IPython.core.inputtransformer2 import TransformerManager

from course_utils.harness.syntax import parse
from course_utils.notebook.cell_dependencies import cells_to_run
from course_utils.notebook.cells import names_in, parsed
from course_utils.notebook.reading import Notebook
from course_utils.notebook.releases import setup_cell


@dataclass(frozen=True, order=True)
class Import:
    """`from module import name as alias`, or with no module, `import name as alias`."""

    module: str
    name: str
    alias: str = ""

    @property
    def binds(self) -> str:
        return self.alias or self.name.partition(".")[0]

    @property
    def meaning(self) -> str:
        """`import torch` and `import torch.fx` bind the same thing."""
        return f"{self.module}.{self.name}" if self.module or self.alias else f".{self.binds}"


@dataclass(frozen=True)
class Excerpt:
    imports: frozenset[Import]
    statements: tuple[str, ...]

    @property
    def defines(self) -> set[str]:
        return {name for statement in self.statements for name in names_in(statement).binds}

    @property
    def source(self) -> str:
        return "\n\n\n".join([import_lines(self.imports), *self.statements])


@dataclass(frozen=True, eq=False)
class _Statement:
    cell: int  # its number. The set-up is 0
    node: ast.stmt
    text: str


def excerpt_of(notebook: Notebook, answers: Collection[str]) -> Excerpt:
    """The answers, and the definitions, assignments and imports that they need, in order."""
    cells = [(0, setup_cell(notebook.lab.name).source)]
    cells += [(cell.number, cell.source) for cell in cells_to_run(notebook)]
    statements = [each for number, source in cells for each in _statements_in(number, source)]
    imports = [one for each in statements for one in _imports_in(each.node)]
    last_check = max(map(notebook.check_position, answers), default=0)
    chosen = {each for each in statements if _imports_everything(each.node)}
    needed, pending = set[str](), list(answers)
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            for statement in _making(name, statements, notebook, last_check):
                chosen.add(statement)
                pending += names_in(statement.text).reads
    own = {name for statement in chosen for name in names_in(statement.text).binds}
    meanings = {one.binds: one.meaning for one in imports if one.binds in needed - own}
    used = frozenset(one for one in imports if meanings.get(one.binds) == one.meaning)
    return Excerpt(used, tuple(each.text for each in statements if each in chosen))


def kept_apart(excerpts: dict[str, Excerpt], reserved: Mapping[str, str]) -> dict[str, Excerpt]:
    """Where two labs mean different things by one name, the later one's gets its lab's number.

    A name means an import's `meaning`, or the lab that defines it. The `reserved` ones come first.
    """
    meanings, result = dict(reserved), {}
    for lab, excerpt in excerpts.items():
        own = {one.binds: one.meaning for one in excerpt.imports}
        own |= dict.fromkeys(excerpt.defines, lab)
        for name, meaning in sorted(own.items()):
            if meanings.setdefault(name, meaning) != meaning:
                excerpt = _renamed(excerpt, name, f"{name}_{lab[:2]}")
        result[lab] = excerpt
    return result


def import_lines(imports: Iterable[Import]) -> str:
    lines, names_from = [], defaultdict(list)
    for one in sorted(set(imports)):
        spelt = f"{one.name} as {one.alias}" if one.alias else one.name
        if one.module:
            names_from[one.module].append(spelt)
        else:
            lines.append(f"import {spelt}")
    for module, names in names_from.items():
        line = f"from {module} import {', '.join(names)}"
        in_a_column = "".join(f"    {name},\n" for name in names)
        lines.append(line if len(line) <= 100 else f"from {module} import (\n{in_a_column})")
    return "\n".join(lines)


def _statements_in(cell: int, source: str) -> Iterator[_Statement]:
    """Each with the comments straight above it. A magic becomes a call, which nothing needs."""
    source = textwrap.dedent(TransformerManager().transform_cell(source))
    lines, end = source.split("\n"), 0
    for node in tree.body if (tree := parsed(source)) else []:
        start = min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))) - 1
        shares_a_line = start < end or re.match(r"\s*;", _rest_of_its_line(node, lines))
        while start > end and lines[start - 1].startswith("#"):
            start -= 1
        end = node.end_lineno or node.lineno
        own_lines = [line for line in lines[start:end] if not line.lstrip().startswith("### ")]
        yield _Statement(cell, node, ast.unparse(node) if shares_a_line else "\n".join(own_lines))


def _rest_of_its_line(node: ast.stmt, lines: list[str]) -> str:
    return lines[(node.end_lineno or 1) - 1].encode()[node.end_col_offset :].decode()


def _imports_in(node: ast.stmt) -> list[Import]:
    if not isinstance(node, ast.Import | ast.ImportFrom) or _imports_everything(node):
        return []
    module = getattr(node, "module", "") or ""
    return [Import(module, each.name, each.asname or "") for each in node.names]


def _imports_everything(node: ast.stmt) -> bool:
    """Then any name may come from it."""
    return isinstance(node, ast.ImportFrom) and node.names[0].name == "*"


def _making(
    name: str, statements: list[_Statement], notebook: Notebook, last_check: int
) -> list[_Statement]:
    """The statement that gives the name its value, and those after it that add to that value."""
    binding = [each for each in statements if name in names_in(each.text).binds]
    if name in notebook.lab.exercises and (answer := notebook.answer_cell(name)):
        binding = [each for each in binding if each.cell == answer.number]
    binding = [each for each in binding if not isinstance(each.node, ast.AugAssign)]
    # As in the grader, a later function is a correction, and a later value a coincidence.
    in_time = [
        each
        for each in binding
        if each.cell <= last_check or isinstance(each.node, ast.FunctionDef | ast.ClassDef)
    ]
    if not binding or _imports_in((first := (in_time or binding)[-1]).node):
        return []
    later = statements[statements.index(first) + 1 :]
    return [first, *(s for s in later if s.cell <= last_check and name in adds_to(s.node))]


def adds_to(node: ast.stmt) -> list[str]:
    """The `table` of `table[key] = 1`, `table += more`, `table.append(1)` or `@table.register`."""
    match node:
        case ast.Assign(targets=targets):
            parts = [target for target in targets if not isinstance(target, ast.Name)]
        case ast.AugAssign(target=target) | ast.Expr(ast.Call(ast.Attribute() as target)):
            parts = [target]
        case _:
            parts = getattr(node, "decorator_list", [])
    return [re.split(r"\W", ast.unparse(part))[0] for part in parts]


def _renamed(excerpt: Excerpt, old: str, new: str) -> Excerpt:
    imports = (Import(i.module, i.name, new) if i.binds == old else i for i in excerpt.imports)
    return Excerpt(frozenset(imports), tuple(_with_name(s, old, new) for s in excerpt.statements))


def _with_name(statement: str, old: str, new: str) -> str:
    """Only variables change. Attributes, keywords, comments and strings stay as they are."""
    if old not in names_in(statement).reads | names_in(statement).binds:
        return statement
    lines = statement.encode().split(b"\n")
    places = [
        (node.lineno - 1, node.col_offset)
        for node in ast.walk(parse(statement))
        if isinstance(node, ast.Name | ast.arg)
        and old == (node.id if isinstance(node, ast.Name) else node.arg)
    ]
    for row, column in sorted(places, reverse=True):
        lines[row] = lines[row][:column] + lines[row][column:].replace(
            old.encode(), new.encode(), 1
        )
    declaring = rf"^(\s*(?:def|class|global) +){old}\b"
    return re.sub(declaring, rf"\g<1>{new}", b"\n".join(lines).decode(), flags=re.MULTILINE)
