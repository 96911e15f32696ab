"""The grading engine, when a notebook or the grader itself goes wrong."""

import os
import signal
import textwrap
from dataclasses import replace

import psutil
import pytest
from nbformat.v4 import new_code_cell

from autograder.engine import fingerprint
from autograder.engine import grader as engine
from autograder.engine.failures import IN_GENERAL_WORDS
from autograder.engine.grader import Grader, held_to_reference
from autograder.results import Submission
from course_utils.harness.outcomes import Fault, Outcome
from course_utils.notebook.notes import NoteKind
from course_utils.notebook.reading import read_notebook
from course_utils.requirements import Requirement
from course_utils.sandbox.protocol import Ending, Limits
from course_utils.sandbox.workers import Replies, Workers
from tests.support.hard_submissions import LAB, around, reference, solved
from tests.support.messages import count_of
from tests.support.notebooks import save

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("engine")]


@pytest.fixture
def read(tmp_path):
    return lambda notebook: read_notebook(save(notebook, tmp_path / "work.ipynb"))


def assert_not_graded(result, cause):
    assert (result.status, result.exercises) == ("not_graded", {})
    assert cause in str(result.notes[0])


def test_a_crash_on_one_input_costs_only_that_case(grader, read):
    picky = around("remove_dead_code", "if 'rand' in args[0].code: __import__('os').abort()")
    mark = grader.grade("s", read(solved(remove_dead_code=picky))).exercises["remove_dead_code"]
    assert mark.status == "crashed"
    assert mark.max_score / 2 < mark.score < mark.max_score
    assert {count_of(Ending.EXITED, case.detail) for case in mark.failures} == {1}


def test_an_answer_with_a_syntax_error_was_attempted(grader, read):
    result = grader.grade("s", read(solved(remove_dead_code="def remove_dead_code(gm:\n    0")))
    assert result.exercises["remove_dead_code"].status == "failed"
    assert result.notes[0].kind is NoteKind.CELL_NOT_PYTHON
    assert "SyntaxError" in str(result.notes[0])


def test_feedback_shows_the_cell_that_was_graded(grader, read):
    notebook = solved(match_silu=textwrap.indent(reference("match_silu"), " "))
    notebook.cells += map(new_code_cell, ["def match_silu(:", "'''\ndef match_silu(): 0\n'''"])
    mark = grader.grade("s", read(notebook)).exercises["match_silu"]
    assert (mark.status, textwrap.dedent(mark.code)) == ("passed", reference("match_silu"))


@pytest.mark.parametrize(
    "mode",
    [
        "torch.autograd.graph.saved_tensors_hooks(lambda t: 1 / 0, lambda t: t)",
        "torch._subclasses.FakeTensorMode()",
        "torch.device('meta')",
    ],
    ids=["hooks", "dispatch mode", "function mode"],
)
def test_a_mode_that_one_answer_leaves_on_costs_no_other(grader, read, mode):
    notebook = solved(remove_dead_code=f"def remove_dead_code(gm): {mode}.__enter__()")
    marks = grader.grade("s", read(notebook)).exercises
    assert [name for name, mark in marks.items() if mark.status != "passed"] == ["remove_dead_code"]


def test_no_error_that_a_student_sees_can_quote_a_hidden_case(grader, read):
    recording = "seen = []\n" + around("match_silu", "seen.append(args[0].stack_trace or '')")
    telling = "def remove_dead_code(gm): raise ValueError(any('hidden' in text for text in seen))"
    result = grader.grade("s", read(solved(match_silu=recording, remove_dead_code=telling)))
    failures = result.exercises["remove_dead_code"].failures
    told = {(case.hidden, case.detail.rpartition("\n")[2]) for case in failures}
    assert told == {(False, "ValueError: False"), (True, f"    {telling}")}


@pytest.mark.parametrize("fork", [True, False])
def test_a_broken_installation_is_not_a_zero(grader, read, tmp_path, monkeypatch, fork):
    (tmp_path / "torch.py").write_text("raise ImportError('a broken installation')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Workers(fork) as workers:
        result = Grader(grader.trial, workers, print).grade("s", read(solved()))
    assert_not_graded(result, "a broken installation")


def test_a_bug_in_the_grader_is_not_a_zero(grader, read, monkeypatch):
    monkeypatch.setattr(engine, "score", lambda *_: 1 / 0)
    assert_not_graded(grader.grade("s", read(solved())), "The grader failed: ZeroDivisionError")


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        (Limits(memory_megabytes=10), "limits in course.json too low"),
        (Limits(notebook_seconds=1e-6), "seconds in all"),
    ],
    ids=["memory", "time"],
)
def test_limits_that_no_answer_can_meet_are_not_a_zero(grader, workers, read, limits, cause):
    strict = Grader(replace(grader.trial, limits=limits), workers, print)
    assert_not_graded(strict.grade("s", read(solved())), cause)


def test_a_missing_compiler_is_not_a_zero(grader, workers, read, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    lab = engine.all_labs(grader.trial.cases)[LAB.name]
    monkeypatch.setattr(lab, "requires", (Requirement.COMPILER,))
    result = Grader(grader.trial, workers, print).grade("s", read(solved()))
    assert_not_graded(result, "needs a C++ compiler")


@pytest.mark.parametrize(("victim", "status"), [("worker", "graded"), ("reaper", "not_graded")])
def test_a_process_killed_from_outside_costs_no_marks(grader, read, monkeypatch, victim, status):
    grader.reference(LAB.name)
    killed, next_reply = [], Replies.next

    def kill_once(replies, seconds):
        if replies.pid and not killed:
            worker = psutil.Process(replies.pid)
            killed.extend([worker] if victim == "worker" else [worker.parent(), worker])
            for process in killed:
                os.kill(process.pid, signal.SIGKILL)
        return next_reply(replies, seconds)

    monkeypatch.setattr(Replies, "next", kill_once)
    result = grader.grade("s", read(solved("import time; time.sleep(1)")))
    assert (bool(killed), result.status) == (True, status)
    assert all(mark.status == "passed" for mark in result.exercises.values())
    kinds = [note.kind for note in result.notes]
    assert kinds == ([] if result.graded else [NoteKind.GRADER_FAILED])


def test_a_change_to_the_cases_changes_the_fingerprint(grader, read, tmp_path, monkeypatch):
    notebook, seen = read(solved()), set()
    monkeypatch.setattr(fingerprint, "PACKAGES", [tmp_path])
    monkeypatch.setattr(fingerprint, "course_digest", fingerprint.course_digest.__wrapped__)
    for weight in (1, 2, 1):
        (tmp_path / "cases.py").write_text(f"weight = {weight}")
        seen.add(fingerprint.fingerprint(Submission("s", LAB.name, [notebook], []), grader.trial))
    assert len(seen) == 2


def test_numbers_are_held_to_the_reference_within_the_margin():
    case = replace(LAB.exercises["rewrite_silu"].cases[0], margin=0.1)
    reference = Outcome("passed", numbers={"bytes": 100})
    for numbers, passes in [({"bytes": 109}, True), ({"bytes": 111}, False), ({}, False)]:
        held = held_to_reference(case, Outcome("passed", numbers=numbers), reference)
        assert held.passed == passes


def hidden_failures(grader, read, source):
    mark = grader.grade("s", read(solved(rewrite_silu=source))).exercises["rewrite_silu"]
    return [case for case in mark.failures if case.hidden]


def test_a_hidden_crash_gives_the_error_the_line_and_the_inputs_of_the_similar_case(grader, read):
    failures = hidden_failures(grader, read, "def rewrite_silu(gm):\n    return {}[gm.code]")
    assert {case.detail for case in failures} == {
        "Your answer raised KeyError at this line:\n    return {}[gm.code]"
    }
    assert {case.hint for case in failures} == {""}
    of_integers = next(case for case in failures if case.sibling == "integer input")
    assert "int64 tensor" in of_integers.program


def test_an_error_cannot_carry_a_hidden_program_to_the_student(grader, read):
    smuggling = """\
def rewrite_silu(gm):
    __import__("linecache").cache["made up"] = 0, None, [repr(gm.code)], "made up"
    error = type(gm.code, (ValueError,), {"__module__": "builtins" if len(gm.code) % 2 else "x"})
    exec(compile("raise error(gm.code)", "made up", "exec"), globals(), locals())"""
    details = {case.detail for case in hidden_failures(grader, read, smuggling)}
    (named,) = details - {IN_GENERAL_WORDS[Fault.RAISED]}
    assert len(details) == 2 and "ValueError" in named and "forward" not in named
