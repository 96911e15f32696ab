"""A notebook's cells: reading them from a file, and the global names that each reads and binds."""

import ast
import json
import math
import re
import symtable
import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from course_utils.files import decode
from course_utils.harness.syntax import parse
from course_utils.notebook.notes import Note, NoteKind, Refused
from course_utils.notebook.scripts import cells_of_script

MAX_MEGABYTES = 200  # of the file, with its outputs
MAX_CELLS = 2000
MAX_CHARS = 2_000_000  # in the cells' own text
MAX_NESTING = 100

_FILE = "<a notebook cell>"
_DEFINITION = re.compile(
    r"^(?:(?:def|class)[ \t]+(\w+)|(\w+)[ \t]*[:=]|from[ \t]+\S+[ \t]+import[ \t](.*))",
    re.MULTILINE,
)

warnings.filterwarnings("ignore", module=_FILE)  # a student's odd escapes are not our concern


@dataclass(frozen=True)
class Cell:
    number: int  # from 1, counting cells of every kind
    source: str
    is_code: bool

    @property
    def names(self) -> frozenset[str]:
        """What the cell defines, assigns or imports, or seems to if it is broken."""
        return names_in(self.source).binds

    def only_stubs(self, name: str) -> bool:
        """Whether the cell defines the name, but with no answer in it."""
        return name in _stubs_in(self.source)


@dataclass(frozen=True)
class Names:
    reads: frozenset[str]
    binds: frozenset[str]
    is_exact: bool = True  # False if the source is not plain Python, and the names are guesses


@lru_cache(maxsize=2048)
def names_in(source: str) -> Names:
    source = textwrap.dedent(source)  # as IPython does
    try:
        symbols = list(_global_symbols(symtable.symtable(source, _FILE, "exec")))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        definitions = " ".join(" ".join(groups) for groups in _DEFINITION.findall(source))
        return Names(_words(source), _words(definitions), is_exact=False)
    reads = {symbol.get_name() for symbol in symbols if symbol.is_referenced()}
    # `torch.ops.course.cube` needs the cell that defines `cube`.
    reads.update(re.findall(r"\bops\.\w+\.(\w+)", source))
    binds = {s.get_name() for s in symbols if s.is_assigned() or s.is_imported()}
    return Names(frozenset(reads), frozenset(binds - _only_deleted(source)))


def parsed(source: str) -> ast.Module | None:
    """A cell's syntax tree, or None if it is not plain Python."""
    try:
        return parse(textwrap.dedent(source), _FILE)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _only_deleted(source: str) -> set[str]:
    """To Python's symbol table, `del name` is an assignment too."""
    if not re.search(r"\bdel\b", source):
        return set()
    nodes = list(ast.walk(parse(source, _FILE)))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    defined = {getattr(node, "name", None) for node in nodes}
    stored = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    return {node.id for node in names if isinstance(node.ctx, ast.Del)} - stored - defined


def is_stub_definition(node: ast.AST) -> bool:
    """A function that ends by raising NotImplementedError and never returns, or a class of such."""
    if isinstance(node, ast.ClassDef):
        methods = [part for part in node.body if isinstance(part, ast.FunctionDef)]
        return bool(methods) and all(map(is_stub_definition, methods))
    if not isinstance(node, ast.FunctionDef):
        return False
    last = node.body[-1]
    if isinstance(last, ast.Raise):
        returns = any(isinstance(part, ast.Return) for part in ast.walk(node))
        return "NotImplementedError" in ast.unparse(last) and not returns
    return all(map(_does_nothing, node.body))


def _does_nothing(node: ast.stmt) -> bool:
    return isinstance(node, ast.Pass) or (
        isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    )


@lru_cache(maxsize=2048)
def _stubs_in(source: str) -> frozenset[str]:
    body = tree.body if (tree := parsed(source)) else []
    definitions = [node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    written = {node.name for node in definitions if not is_stub_definition(node)}
    return frozenset(node.name for node in definitions) - written


def read_cells(path: Path) -> list[Cell]:
    """The cells of a notebook, however it was saved. A file that cannot be used is `Refused`."""
    raw = _raw_cells(path)
    expect_at_most(MAX_CELLS, len(raw), "cells", path)
    cells = [
        Cell(number, _text(cell.get("source"), number, path), cell.get("cell_type") == "code")
        for number, cell in enumerate(raw, start=1)
    ]
    expect_at_most(MAX_CHARS, sum(len(c.source) for c in cells), "characters in cells", path)
    return cells


def read_attachments(path: Path) -> list[Any]:
    """For a file that `read_cells` accepts, the images that were pasted into each cell, if any."""
    return [cell.get("attachments") for cell in json.loads(decode(path.read_bytes()))["cells"]]


def _raw_cells(path: Path) -> list[dict[str, Any]]:
    content = _json(path)
    cells = content.get("cells") if isinstance(content, dict) else None
    if not isinstance(cells, list) or not all(isinstance(cell, dict) for cell in cells):
        raise _refusal(NoteKind.NO_CELLS, path)
    return cells


def _json(path: Path) -> Any:
    too_deep = _refusal(NoteKind.TOO_DEEP, path, limit=MAX_NESTING)
    try:
        expect_at_most(MAX_MEGABYTES, math.ceil(path.stat().st_size / 1e6), "MB", path)
        if not path.is_file():
            raise _refusal(NoteKind.NOT_A_FILE, path)
        text = decode(path.read_bytes())
        if path.suffix.lower() == ".py":
            return _as_notebook(text)
        content = json.loads(text, object_hook=_without_outputs)
        depth = _depth(content)
    except OSError as error:
        raise _refusal(NoteKind.UNREADABLE, path, reason=error.strerror) from None
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise _refusal(NoteKind.NOT_JSON, path, reason=str(error)) from None
    if depth > MAX_NESTING:
        raise too_deep
    return content


def _as_notebook(script: str) -> dict[str, Any]:
    cells = cells_of_script(re.sub(r"\r\n?", "\n", script))
    kinds = {True: "code", False: "markdown"}
    return {"cells": [{"source": text, "cell_type": kinds[is_code]} for text, is_code in cells]}


def _without_outputs(value: dict[str, Any]) -> dict[str, Any]:
    """As objects, outputs take many times their size in the file. Keep only how deep they were."""
    hollow = _hollow(_depth(value))
    needed = {key: value[key] for key in ("cells", "cell_type", "source") if key in value}
    return hollow | needed if needed else hollow


@cache
def _hollow(depth: int) -> dict[str, Any]:
    return {"": _hollow(depth - 1)} if depth > 1 else {}


def _depth(value: Any) -> int:
    if not isinstance(value, (dict, list)):
        return 0
    parts = value.values() if isinstance(value, dict) else value
    return 1 + max((_depth(part) for part in parts if type(part) is not str), default=0)


def _text(source: Any, number: int, path: Path) -> str:
    lines = source if isinstance(source, list) else ["" if source is None else source]
    if not all(isinstance(line, str) for line in lines):
        raise _refusal(NoteKind.CELL_NOT_TEXT, path, cell=number)
    # JSON can spell half of a surrogate pair, which no file or pipe would take.
    return re.sub(r"[\ud800-\udfff]", "?", re.sub(r"\r\n?", "\n", "".join(lines)))


def expect_at_most(limit: int, amount: int, unit: str, path: Path) -> None:
    if amount > limit:
        raise _refusal(NoteKind.OVER_LIMIT, path, amount=amount, unit=unit, limit=limit)


def _refusal(kind: NoteKind, path: Path, **fields: Any) -> Refused:
    return Refused(Note(kind, file=path.name, **fields))


def _global_symbols(table: symtable.SymbolTable) -> Iterator[symtable.Symbol]:
    yield from (symbol for symbol in table.get_symbols() if symbol.is_global())
    for child in table.get_children():
        yield from _global_symbols(child)


def _words(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text))
