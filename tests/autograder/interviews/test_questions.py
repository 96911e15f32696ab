"""Which code is a student's answer, and which witnesses the sandbox finds for changes to it."""

from dataclasses import replace
from random import Random

import pytest
from nbformat.v4 import new_code_cell

from autograder.engine.definitions import definitions_of
from autograder.interviews.mutants import conditions_dropped
from autograder.interviews.questions import questions_on
from autograder.interviews.witnesses import Sandboxed, Witness
from autograder.results import ExerciseResult, Result
from course_utils.harness.catalogue import HIDDEN, all_labs
from course_utils.harness.outcomes import Fault, Outcome, Status
from course_utils.notebook.reading import read_notebook
from course_utils.sandbox.protocol import Limits, Trial
from course_utils.sandbox.supervisor import Selection, run_notebook
from tests.support.commands import shared_workers
from tests.support.courses import SEED
from tests.support.notebooks import answers_only, save

LAB = all_labs(HIDDEN)["02_silu_pass"]
TRIAL = Trial(HIDDEN, SEED)
ALL_PASSED = Result(
    "a",
    LAB.name,
    "graded",
    [],
    dict.fromkeys(LAB.exercises, ExerciseResult(1, 1, Status.PASSED, "", "", [])),
)
MODULE = """\
def unused(y):
    return y or 1

def has_floats(value):
    return value is not Ellipsis and value.is_floating_point()
"""
HELPER_CELL = """\
%pip install rich
import mine
from mine import has_floats as suits

def is_safe(y):
    while True:
        if y is not None:
            return suits(example_value(y))
"""


def notebook_in(folder, *cells, **answers):
    notebook = answers_only(LAB, **answers)
    notebook.cells[1:1] = map(new_code_cell, cells)
    (folder / "mine.py").write_text(MODULE)
    return read_notebook(save(notebook, folder / "lab.ipynb"))


@pytest.fixture
def with_helpers(tmp_path):
    answer = "def safe_to_fuse(y, sigmoid, product):\n    return is_safe(y)"
    return notebook_in(
        tmp_path, "def is_safe(y): return 0", "y = 1", HELPER_CELL, safe_to_fuse=answer
    )


def test_an_answer_reaches_helpers_in_cells_and_modules(with_helpers):
    found = definitions_of("safe_to_fuse", with_helpers)
    assert [each.node.name for each in found] == ["safe_to_fuse", "is_safe", "has_floats"]
    assert [(each.place, min(each.lines)) for each in found[1:]] == [(4, 5), ("mine.py", 4)]
    assert [d.node.name for d in definitions_of("rewrite_silu", with_helpers)] == ["rewrite_silu"]


def test_an_answer_that_is_not_python_is_shown_whole(tmp_path):
    notebook = notebook_in(tmp_path, match_silu="def match_silu(node)\n    return 1")
    (definition,) = definitions_of("match_silu", notebook)
    assert definition.lines == {1: "def match_silu(node)", 2: "    return 1"}


@pytest.mark.slow
def test_only_a_condition_that_a_case_needs_has_a_witness(with_helpers):
    exercise = LAB.exercises["safe_to_fuse"]
    work = Sandboxed(
        with_helpers, ALL_PASSED, replace(TRIAL, limits=Limits(case_seconds=1)), shared_workers()
    )
    integers = next(case for case in exercise.cases if "integer" in case.name)
    work.cases_passed = lambda exercise: [exercise.cases[0], integers]
    witnesses = {
        mutant.old: work.witness(exercise, each, mutant)
        for each in definitions_of(exercise.name, with_helpers)
        for mutant in conditions_dropped(each.source, each.node)
    }
    witness = witnesses.pop("value.is_floating_point()")
    assert (witness.case, witness.before.passed, witness.after.passed) == (integers, True, False)
    assert witnesses == {"y is not None": None, "value is not Ellipsis": None}  # one of them hangs


@pytest.mark.slow
def test_a_case_that_fails_without_the_change_is_no_witness(with_helpers):
    exercise = LAB.exercises["safe_to_fuse"]
    work = Sandboxed(with_helpers, ALL_PASSED, TRIAL, shared_workers())  # which is not true of it
    helper = definitions_of(exercise.name, with_helpers)[-1]
    harmless = next(conditions_dropped(helper.source, helper.node))
    assert work.witness(exercise, helper, harmless) is None


@pytest.mark.slow
def test_a_selection_stops_at_a_failure_and_does_not_wait_for_a_cell_again(tmp_path):
    answer = "def match_silu(node): return None"
    notebook = notebook_in(tmp_path, "while True: pass", match_silu=answer)
    cases = [
        (name, LAB.exercises[name].cases[0].id) for name in ("remove_dead_code", *LAB.exercises)
    ]
    run = run_notebook(notebook, TRIAL, shared_workers(), only=Selection(cases[:3], cut_down={2}))
    passed = {name: [o.passed for o in own.values()] for name, own in run.outcomes.items() if own}
    assert passed == {"remove_dead_code": [True], "match_silu": [False]}
    assert not run.broken_cells


class OneConditionMatters(Sandboxed):
    """Nothing is run. Any other change gives `otherwise`."""

    def __init__(self, notebook, otherwise):
        super().__init__(notebook, ALL_PASSED, TRIAL, workers=None)
        self.otherwise = otherwise

    def witness(self, exercise, definition, mutant):
        fault = Fault.WRONG_RESULT if mutant.old == "matters" else self.otherwise
        after = Outcome(Status.FAILED, fault=fault)
        return fault and Witness(exercise.cases[1], Outcome(Status.PASSED), after, False)


def asked(work, seed, exercises=LAB.exercises):
    questions = questions_on(work, [LAB.exercises[name] for name in exercises], Random(seed))
    return tuple((question.exercise, question.mutant.old) for question in questions)


def test_questions_are_spread_and_follow_the_seed(tmp_path):
    work = OneConditionMatters(notebook_in(tmp_path), otherwise=Fault.WRONG_RESULT)
    drawn = [asked(work, seed) for seed in range(8)]
    assert all(len(dict(each)) == 3 for each in drawn)
    assert len(set(drawn)) == 8
    assert asked(work, 0) == drawn[0]


@pytest.mark.parametrize(("otherwise", "count"), [(Fault.RAISED, 3), (None, 1)])
def test_a_wrong_result_goes_before_an_error(tmp_path, otherwise, count):
    answer = "def match_silu(a, b, c, matters):\n" + "".join(
        f"    if {name}: return None\n" for name in ("a", "b", "matters", "c")
    )
    work = OneConditionMatters(notebook_in(tmp_path, match_silu=answer), otherwise)
    for seed in range(5):
        questions = asked(work, seed, ["match_silu"])
        assert (questions[0][1], len(set(questions))) == ("matters", count)
