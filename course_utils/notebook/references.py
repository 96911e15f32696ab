"""Read the references in `solutions/` as text, where there are any."""

import ast
import re
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType

from course_utils.errors import CourseError
from course_utils.files import SOLUTIONS
from course_utils.harness import own_labs
from course_utils.harness.syntax import parse


@dataclass(frozen=True)
class Reference:
    source: str
    with_regions: str  # every body between nbgrader's solution markers
    lines: int  # of code in the bodies, without comments and blank lines


@own_labs.cached
def code_reference(module: str, name: str) -> Reference:
    """A function or class of `solutions.<module>`. Signatures and docstrings make its stub."""
    text, definition = _find(module, name)
    if not isinstance(definition, ast.FunctionDef | ast.ClassDef):
        raise CourseError(f"solutions.{module}.{name} must be a function or a class.")
    lines = text.splitlines()
    members = definition.body if isinstance(definition, ast.ClassDef) else [definition]
    marked, written = list(lines), []
    for function in (member for member in members if isinstance(member, ast.FunctionDef)):
        docstring = function.body[0]
        if ast.get_docstring(function) is None:
            raise CourseError(f"{function.name} in solutions.{module} needs a docstring.")
        assert docstring.end_lineno is not None and function.end_lineno is not None
        indent = " " * docstring.col_offset
        marked[docstring.end_lineno - 1] += f"\n{indent}### BEGIN SOLUTION"
        marked[function.end_lineno - 1] += f"\n{indent}### END SOLUTION"
        written += [line.strip() for line in lines[docstring.end_lineno : function.end_lineno]]
    first = min(node.lineno for node in (definition, *definition.decorator_list))
    span = slice(first - 1, definition.end_lineno)
    length = sum(bool(line) and not line.startswith("#") for line in written)
    return Reference("\n".join(lines[span]), "\n".join(marked[span]), length)


def written_reference(module: str, name: str) -> str:
    """The model answer to a written question: a string in `solutions.<module>`."""
    _, definition = _find(module, name)
    if not isinstance(definition, ast.Assign):
        raise CourseError(f"solutions.{module}.{name} must be a string.")
    return str(ast.literal_eval(definition.value)).strip()


@own_labs.cached
def rubric(module: str, question: str) -> list[str]:
    """What a marker looks for in an answer, each with an equal share of the points."""
    _, definition = _find(module, f"{question}_rubric")
    match definition:
        case ast.Assign(value=ast.List(parts) | ast.Tuple(parts)) if 2 <= len(parts) <= 4:
            return [str(ast.literal_eval(part)) for part in parts]
    raise CourseError(f"solutions.{module}.{question}_rubric must list two to four sentences.")


def reasons_for(module: str, name: str) -> str:
    """A few sentences on why the reference is written as it is. An instructor's lab has none."""
    path = SOLUTIONS / "notes" / f"{module}.md"
    notes = path.read_text("utf-8") if path.exists() else ""
    found = re.search(rf"^## {name}\n(.*?)(?=^## |\Z)", notes, re.MULTILINE | re.DOTALL)
    return found[1].strip() if found else ""


@own_labs.cached
def run_references(module: str) -> ModuleType:
    """For the key of a question. Never in a process that runs a student's code for marks."""
    if own := own_labs.modules(own_labs.Part.SOLUTIONS).get(module):
        return own_labs.load(own, f"_references_of_{module}")
    return import_module(f"{SOLUTIONS.name}.{module}")


def has_references(module: str) -> bool:
    """A students' bundle has none."""
    return _path_of(module).exists()


def _path_of(module: str) -> Path:
    return own_labs.modules(own_labs.Part.SOLUTIONS).get(module, SOLUTIONS / f"{module}.py")


def _find(module: str, name: str) -> tuple[str, ast.stmt]:
    text, statements = _parsed(module)
    for statement in statements:
        assigned = [ast.unparse(target) for target in getattr(statement, "targets", [])]
        if getattr(statement, "name", None) == name or name in assigned:
            return text, statement
    raise CourseError(f"solutions/{module}.py does not define {name}.")


@own_labs.cached
def _parsed(module: str) -> tuple[str, list[ast.stmt]]:
    if not (path := _path_of(module)).exists():
        raise CourseError(f"solutions/{module}.py is missing.")
    text = path.read_text("utf-8-sig")
    try:
        return text, parse(text).body
    except SyntaxError as error:
        raise CourseError(f"{path}, line {error.lineno}: {error.msg}.") from None
