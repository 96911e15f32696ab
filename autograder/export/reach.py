"""All of a student's own code that each answer reaches, in other cells and in helper modules."""

import ast
import contextlib
import re
import textwrap
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from autograder.results import Result
from course_utils.assembly.excerpts import excerpt_of, import_lines
from course_utils.harness.labs import Lab
from course_utils.notebook.cells import names_in, parsed
from course_utils.notebook.reading import Notebook
from course_utils.notebook.releases import setup_cell


@dataclass(frozen=True)
class _Statement:
    text: str
    makes: Collection[str]  # the names that it binds, or whose values it adds to
    mentions: Collection[str]
    is_an_import: bool


def reached(lab: Lab, result: Result, notebook: Notebook | None) -> dict[str, str]:
    """By exercise. One answer stops at another, which is compared by itself."""
    sources = [*_excerpts(notebook), *notebook.helpers.values()] if notebook else []
    statements = [each for source in sources for each in _statements_in(source)]
    for name, exercise in result.exercises.items():
        # If its last definition is broken or the file is lost, there is the cell that was graded.
        if not any(name in each.makes for each in statements):
            statements += _statements_in(exercise.code)
    setup = setup_cell(lab.name).source
    own = [each for each in statements if each.is_an_import or each.text not in setup]
    return {name: _reached_from(name, own, lab) for name in lab.exercises}


def _excerpts(notebook: Notebook) -> Iterator[str]:
    # IPython has no one class for a cell that it cannot read, and none may stop an export.
    with contextlib.suppress(Exception):
        own = replace(notebook, cells=notebook.own_cells())
        excerpt = excerpt_of(own, notebook.lab.exercises)
        yield from (import_lines(excerpt.imports), *excerpt.statements)


def _reached_from(answer: str, statements: list[_Statement], lab: Lab) -> str:
    needed, pending = set(lab.exercises) - {answer}, [answer]
    chosen = set()
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            for each in (each for each in statements if name in each.makes):
                chosen.add(each.text)
                pending += each.mentions
    texts = (each.text for each in statements if each.text in chosen and not each.is_an_import)
    return "\n\n".join(dict.fromkeys(texts))


def _statements_in(source: str) -> Iterator[_Statement]:
    lines = textwrap.dedent(source).split("\n")
    for node in tree.body if (tree := parsed(source)) else []:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for each in (each for each in node.names if each.asname):
                yield _Statement(ast.dump(each), [each.asname or ""], [each.name], True)
            continue
        start = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        text = "\n".join(lines[start - 1 : node.end_lineno])
        names = names_in(text)
        added_to = re.findall(r"\A@?(\w+)[.\[]", text)  # as in `table[key] = 1`
        attributes = re.findall(r"\.(\w+)", text)  # since `helpers.fold` is in a module
        yield _Statement(text, {*names.binds, *added_to}, {*names.reads, *attributes}, False)
