"""Look at a student's answer without running it: is it written, and what does it use?"""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from course_utils.harness.labs import Lab
from course_utils.notebook.cells import parsed
from course_utils.notebook.releases import lab_cells


def is_stub(answer: Any) -> bool:
    stubs = (f.__code__.co_names == ("NotImplementedError",) for f in _functions_of(answer))
    return answer is None or any(stubs)


def names_used(answer: Any) -> set[str]:
    """Its globals, and its attributes too."""
    return {name for function in _functions_of(answer) for name in _names_in(function.__code__)}


def source_of(answer: Any) -> str:
    """Of its functions, as far as it is known. A notebook keeps no source for a whole class."""
    sources = []
    for function in _functions_of(answer):
        try:
            sources.append(textwrap.dedent(inspect.getsource(function)))
        except OSError:
            continue
    return "\n".join(sources)


def forgotten_return(lab: Lab, exercise: str, source: str) -> str:
    """Advice, if a function whose stub promises a result can only ever give None."""
    stub = next(cell for cell in lab_cells(lab.name) if cell.is_code and exercise in cell.names)
    promised = {f.name: ast.unparse(f.returns) for f in _functions_in(stub.source) if f.returns}
    for function in _functions_in(source):
        result = promised.get(function.name, "None")
        if result != "None" and not _gives_a_value(function):
            name = exercise if function.name == exercise else f"{exercise}.{function.name}"
            return f"{name} has no `return` with a value, so it gives None. Return its result."
        if inner := _returned_wrapper_without_a_result(function):
            return f"Your `{inner}` ends by calling something, and does not `return` the result."
    return ""


def _functions_of(answer: Any) -> list[FunctionType]:
    """The function itself, a class's methods, or a custom op's kernel."""
    parts = [answer] if inspect.isfunction(answer) else getattr(answer, "__dict__", {}).values()
    unwrapped = (getattr(part, "__func__", part) for part in parts)
    return [part for part in unwrapped if inspect.isfunction(part)]


def _names_in(code: CodeType) -> set[str]:
    nested = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*nested)


def _functions_in(source: str) -> Iterator[ast.FunctionDef]:
    """Those at the top, and methods."""
    for node in tree.body if (tree := parsed(source)) else []:
        members = node.body if isinstance(node, ast.ClassDef) else [node]
        yield from (member for member in members if isinstance(member, ast.FunctionDef))


def _gives_a_value(node: ast.AST) -> bool:
    if isinstance(node, ast.Return):
        return node.value is not None
    parts = (part for part in ast.iter_child_nodes(node) if not isinstance(part, ast.FunctionDef))
    return isinstance(node, ast.Yield | ast.YieldFrom) or any(map(_gives_a_value, parts))


def _returned_wrapper_without_a_result(outer: ast.FunctionDef) -> str:
    returns = (node.value for node in ast.walk(outer) if isinstance(node, ast.Return))
    returned = {value.id for value in returns if isinstance(value, ast.Name)}
    for inner in (node for node in outer.body if isinstance(node, ast.FunctionDef)):
        match inner.body[-1]:
            case ast.Expr(ast.Call()) if inner.name in returned and not _gives_a_value(inner):
                return inner.name
    return ""
