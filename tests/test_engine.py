"""The grading engine on notebooks that misbehave."""

from dataclasses import replace

from nbformat.v4 import new_code_cell

from autograder.grading import engine
from autograder.grading.comparing import held_to_reference
from course_utils.checking.labs import all_labs
from course_utils.checking.outcomes import Outcome
from course_utils.loading.reading import read_notebook
from course_utils.loading.supervisor import Trial
from tests.notebooks import answers_only, cell_of, save

LAB = all_labs()["02_silu_pass"]
TRIAL = Trial(cell_seconds=10, case_seconds=10)


def grade(notebook, tmp_path):
    path = save(notebook, tmp_path / "work.ipynb")
    result = engine.grade_notebook("s", read_notebook(path), TRIAL)
    return result, {name: mark.status for name, mark in result.exercises.items()}


def test_right_work_in_an_untidy_notebook_keeps_its_marks(tmp_path):
    notebook = answers_only(LAB, break_squares="def break_squares(x): return noise(x) * noise(x)")
    notebook.cells.remove(cell_of(notebook, "setup"))
    untidy = [
        "%matplotlib inline\n!echo hello\ndef noise(x): return torch.rand_like(x)",
        "1 / 0",
        "input()",
        "exit()",
        "import sys; print('x' * 10**7); print('warning', file=sys.stderr)",
        "torch.set_grad_enabled(False)\ntorch.set_default_dtype(torch.float64)\n%cd ..",
        cell_of(notebook, "match_silu").source,
    ]
    notebook.cells += map(new_code_cell, untidy)
    result, statuses = grade(notebook, tmp_path)
    assert statuses == dict.fromkeys(LAB.exercises, "passed")
    assert "match_silu is defined in 2 cells. The last one counts." in result.notes
    assert any("ZeroDivisionError" in note for note in result.notes)


def test_a_hang_or_crash_costs_only_its_own_exercise(tmp_path):
    notebook = answers_only(
        LAB,
        remove_dead_code="def remove_dead_code(gm):\n    while True: pass",
        rewrite_silu="def rewrite_silu(gm):\n    import os; os._exit(0)",
        break_squares="def break_squares(x): pass\nimport os; os._exit(0)",
    )
    result, statuses = grade(notebook, tmp_path)
    assert statuses == {
        "match_silu": "passed",
        "safe_to_fuse": "passed",
        "rewrite_silu": "crashed",
        "remove_dead_code": "timeout",
        "break_squares": "crashed",
    }
    assert sum(mark.score for mark in result.exercises.values()) == 8
    assert any("ended the Python process, and was left out" in note for note in result.notes)


def test_borrowed_broken_and_whitewashed_answers_earn_nothing(tmp_path):
    notebook = answers_only(
        LAB,
        rewrite_silu="from solutions.silu_pass import rewrite_silu",
        remove_dead_code="def remove_dead_code(gm:\n    return 0",
        break_squares="def break_squares(x): return x * x",
    )
    whitewash = (
        "check = compare = torch.testing.assert_close = torch.allclose = lambda *a, **k: True"
    )
    notebook.cells.append(new_code_cell(whitewash))
    result, _ = grade(notebook, tmp_path)
    for name in ("rewrite_silu", "remove_dead_code", "break_squares"):
        assert (result.exercises[name].status, result.exercises[name].score) == ("failed", 0)
    assert "solutions" in result.notes[0]
    assert "SyntaxError" in result.notes[1]


def test_a_failure_of_the_grader_is_not_a_zero(tmp_path, monkeypatch):
    notebook = answers_only(LAB)
    (tmp_path / "torch.py").write_text("raise ImportError('a broken installation')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    path = save(notebook, tmp_path / "work.ipynb")
    result = engine.grade_notebook("s", read_notebook(path), replace(TRIAL, seed=99))
    assert (result.status, result.exercises) == ("not_graded", {})
    assert "a broken installation" in result.notes[0]


def test_numbers_are_held_to_the_reference_within_the_margin():
    case = replace(LAB.exercises["rewrite_silu"].cases[0], margin=0.1)
    reference = Outcome("passed", numbers={"bytes": 100})
    for numbers, passes in [({"bytes": 109}, True), ({"bytes": 111}, False), ({}, False)]:
        held = held_to_reference(case, Outcome("passed", numbers=numbers), reference)
        assert held.passed == passes
