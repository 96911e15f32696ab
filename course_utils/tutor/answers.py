"""Look at a student's answer without running it: is it written, and what does it use?"""

import ast
import inspect
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType
from typing import Any

from course_utils.harness.blame import functions_of
from course_utils.harness.labs import Lab
from course_utils.notebook.cells import is_stub_definition, parsed
from course_utils.notebook.releases import lab_cells


def is_stub(answer: Any) -> bool:
    """By the rule that the grader applies to a cell. An answer that is not defined is one too."""
    functions = tree.body if (tree := parsed(source_of(answer))) else []
    return answer is None or (bool(functions) and all(map(is_stub_definition, functions)))


def names_used(answer: Any) -> set[str]:
    """Its globals, and its attributes too."""
    return {name for function in functions_of(answer) for name in _names_in(function.__code__)}


def source_of(answer: Any) -> str:
    """Of its functions, as far as it is known. A notebook keeps no source for a whole class."""
    sources = []
    for function in functions_of(answer):
        with suppress(OSError):
            sources.append(textwrap.dedent(inspect.getsource(function)))
    return "\n".join(sources)


def with_its_helpers(answer: Any, namespace: Mapping[str, Any], lab: Lab) -> str:
    """Its source, and that of the student's other functions that it calls."""
    named = (namespace.get(name) for name in sorted(names_used(answer) - lab.exercises.keys()))
    own = [each for each in named if getattr(each, "__globals__", None) is namespace]
    return "\n".join(map(source_of, [answer, *own]))


def forgotten_return(lab: Lab, exercise: str, source: str) -> str:
    """Advice, if a function whose result is wanted ends without returning one."""
    stub = next(cell for cell in lab_cells(lab.name) if cell.is_code and exercise in cell.names)
    promised = {f.name for f in _functions_in(stub.source) if _promises_a_result(f)}
    wanted = promised | _results_used_in(source) | {"forward", "backward"}
    unwanted = {f.name for f in _functions_in(f"{stub.source}\n{source}") if _promises_none(f)}
    for function in (each for each in _functions_in(source) if each.name not in unwanted):
        is_wanted = function.name in wanted or _promises_a_result(function)
        if _drops_a_value(function) or (is_wanted and _returns_nothing(function)):
            last = source.splitlines()[_last_statement(function).lineno - 1].strip()
            advice = f"so it gives None. It ends with `{last}`"
            return f"{function.name} has no `return` with a value at its end, {advice}"
    return ""


def _names_in(code: CodeType) -> set[str]:
    nested = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*nested)


def _functions_in(source: str) -> list[ast.FunctionDef]:
    """At any depth."""
    nodes = ast.walk(tree) if (tree := parsed(source)) else ()
    return [node for node in nodes if isinstance(node, ast.FunctionDef)]


def _promises_a_result(function: ast.FunctionDef) -> bool:
    return function.returns is not None and ast.unparse(function.returns) not in ("None", "Any")


def _promises_none(function: ast.FunctionDef) -> bool:
    return function.returns is not None and ast.unparse(function.returns) == "None"


def _results_used_in(source: str) -> set[str]:
    """The functions that are called for a value, compiled, or returned for the check to call."""
    nodes = list(ast.walk(tree)) if (tree := parsed(source)) else []
    for_effect = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for_effect |= {node.body for node in nodes if isinstance(node, ast.Lambda)}  # as in a hook
    calls = [node for node in nodes if isinstance(node, ast.Call) and node not in for_effect]
    used: list[ast.expr | None] = [call.func for call in calls]
    tracing = (call for call in calls if ast.unparse(call.func).endswith(("compile", "cond")))
    used += [arg for call in tracing for arg in call.args]
    used += [node.value for node in nodes if isinstance(node, ast.Return)]
    return {node.id for node in used if isinstance(node, ast.Name)}


def _drops_a_value(function: ast.FunctionDef) -> bool:
    """Its last line is an expression with no effect, or a call where its other ends return."""
    last = _last_statement(function)
    if not isinstance(last, ast.Expr) or isinstance(last.value, ast.Yield | ast.YieldFrom):
        return False
    if isinstance(last.value, ast.Call | ast.Constant):
        returns_early = any(isinstance(n, ast.Return) and n.value for n in _own_nodes(function))
        return returns_early and "None" not in ast.unparse(function.returns or ast.Constant(None))
    return True


def _returns_nothing(function: ast.FunctionDef) -> bool:
    own = list(_own_nodes(function))
    gives = any(
        isinstance(node, ast.Return | ast.Yield | ast.YieldFrom) and node.value for node in own
    )
    return not gives and not isinstance(_last_statement(function), ast.Raise)


def _last_statement(block: ast.FunctionDef | ast.With) -> ast.stmt:
    return _last_statement(last) if isinstance(last := block.body[-1], ast.With) else last


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    for part in ast.iter_child_nodes(node):
        if not isinstance(part, ast.FunctionDef):
            yield part
            yield from _own_nodes(part)
