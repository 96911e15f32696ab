"""In every lab, a common slip gets a message with the student's own line in it."""

import ast

import pytest

from course_utils.harness.blame import explain, unwritten
from course_utils.harness.catalogue import all_labs
from course_utils.harness.running import run_case
from course_utils.notebook.references import code_reference
from course_utils.tutor.answers import forgotten_return
from course_utils.tutor.output import limited_output
from tests.answers import namespace_with
from tests.labs import of_lab

pytestmark = pytest.mark.slow

each_lab = pytest.mark.parametrize("lab", list(map(of_lab, all_labs().values())))


def functions_of(lab):
    """Each in every reference, at any depth, with its exercise and that reference's lines."""
    for name in lab.exercises:
        source = code_reference(lab.module, name).source
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef):
                yield name, source.splitlines(), node


@each_lab
def test_no_return(lab):
    advice = {}
    for name, lines, function in functions_of(lab):
        last = function.body[-1]
        if isinstance(last, ast.Return) and ast.unparse(last) != "return None":
            line = lines[last.lineno - 1] = lines[last.lineno - 1].replace("return ", "")
            advice[f"`{line.strip()}`"] = forgotten_return(lab, name, "\n".join(lines))
    assert advice and [line for line, text in advice.items() if line not in text] == []


@each_lab
@pytest.mark.parametrize(
    ("slip", "words"),
    [
        ("slip = torch.ones(2, 3) @ torch.ones(4, 5)", ["2", "3", "4", "5"]),
        ("slip = [1, 2][7]", ["IndexError"]),
    ],
    ids=["shape", "exception"],
)
def test_an_error_in_any_function_compiled_or_not(lab, slip, words, capsys):
    unexplained, found = {}, 0
    for name, lines, function in functions_of(lab):
        first = function.body[bool(ast.get_docstring(function))]
        start = min(node.lineno for node in (first, *getattr(first, "decorator_list", ())))
        lines.insert(start - 1, " " * first.col_offset + slip)
        namespace = namespace_with(lab, "import torch\n" + "\n".join(lines))
        with limited_output():
            outcomes = (run_case(name, case, namespace) for case in lab.exercises[name].cases)
            failed = next((outcome for outcome in outcomes if not outcome.passed), None)
        if failed is None:  # no visible case gets there
            continue
        found += 1
        _, line, message = failed.detail.rpartition(slip)
        if not (line and all(word in message for word in words)) or capsys.readouterr().err:
            unexplained[f"{name}.{function.name}"] = failed.detail
    assert found and not unexplained, "\n\n".join(f"{k}: {v}" for k, v in unexplained.items())


def test_errors_that_caused_each_other_are_explained():
    first, second = TypeError("the first"), ValueError("the second")
    first.__cause__, second.__cause__ = second, first
    assert explain(first, {}) == "TypeError: the first" and unwritten(first, {}) is None
