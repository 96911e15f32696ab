"""Put a case's program and inputs into words for a student."""

import ast
import inspect
import textwrap
from typing import Any

from torch import Tensor, nn

from course_utils.checking.labs import Case, Program


def describe_program(case: Case) -> str:
    """The body of the case's function, without its docstring."""
    source = textwrap.dedent(inspect.getsource(case.function))
    definition = ast.parse(source).body[0]
    assert isinstance(definition, ast.FunctionDef)
    first = definition.body[0]
    start = first.end_lineno if ast.get_docstring(definition) else first.lineno - 1
    return textwrap.dedent("\n".join(source.splitlines()[start:])).strip()


def describe_inputs(program: Program) -> str:
    """One line for each input."""
    return "\n".join(f"{name}: {_describe(value)}" for name, value in program.inputs.items())


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        tracked = ", requires grad" if value.requires_grad else ""
        kind = "parameter" if isinstance(value, nn.Parameter) else "tensor"
        return f"{dtype} {kind} of shape {tuple(value.shape)}{tracked}"
    if isinstance(value, nn.Module):
        inside = value.extra_repr() or ", ".join(name for name, _ in value.named_children())
        mode = f" in {'training' if value.training else 'eval'} mode"
        return f"{type(value).__name__}({inside}){mode if list(value.buffers()) else ''}"
    return repr(value)
