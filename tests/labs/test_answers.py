"""Wrong answers lose marks and right ones keep them. Every lab inherits these tests."""

import sys
from collections import Counter
from importlib import import_module
from inspect import isfunction
from itertools import product

import pytest

from autograder.engine.contracts import sentences_with
from autograder.engine.grader import held_to_reference
from autograder.stock import outcome_beside_reference, outcomes_beside_reference
from course_utils.harness.catalogue import all_labs, lab_of
from course_utils.harness.outcomes import Fault, Outcome, Status, costs_of, score
from course_utils.harness.running import run_case
from course_utils.harness.shortcuts import forbidden_functions
from course_utils.notebook.reading import read_notebook
from course_utils.notebook.references import code_reference
from course_utils.sandbox.supervisor import Selection, run_notebook
from course_utils.torch_private.engines import AOT_AUTOGRAD, DYNAMO, ENGINES
from tests.answers import answers_of, namespace_with
from tests.labs import of_lab, with_the_cases_of
from tests.support.notebooks import answers_only, save

pytestmark = pytest.mark.slow

LABS = all_labs("autograder.hidden").values()
SEED = 7


def each_answer(keep):
    chosen = [(lab, answer) for lab in LABS for answer in answers_of(lab) if keep(answer)]
    return pytest.mark.parametrize(
        ("lab", "answer"), [of_lab(lab, a, name=f"{a.exercise}-{a.name}") for lab, a in chosen]
    )


def each_exercise(keep=lambda lab, exercise: True):
    chosen = [(lab, e) for lab in LABS for e in lab.exercises.values() if keep(lab, e)]
    return pytest.mark.parametrize(
        ("lab", "exercise"), [of_lab(*each, name=each[1].name) for each in chosen]
    )


def reference_of(lab, exercise):
    return getattr(import_module(f"solutions.{lab.module}"), exercise.name)


def share_earned(lab, answer):
    exercise = lab.exercises[answer.exercise]
    outcomes = outcomes_beside_reference(answer.exercise, namespace_with(lab, answer.source), SEED)
    failed = {case: outcome.detail for case, outcome in outcomes.items() if not outcome.passed}
    return score(exercise, outcomes) / exercise.points, failed


def expect_at_most(share, lab, answer, first):
    """Cases not yet run count as passed, so it returns the outcomes once enough marks are lost."""
    exercise, namespace = lab.exercises[answer.exercise], namespace_with(lab, answer.source)
    outcomes = {case.id: Outcome(Status.PASSED) for case in exercise.cases}
    for case in sorted(exercise.cases, key=first, reverse=True):
        outcomes[case.id] = outcome_beside_reference(exercise.name, case, namespace, SEED)
        if score(exercise, outcomes) / exercise.points <= share:
            return outcomes
    pytest.fail(f"It earns {score(exercise, outcomes)} of {exercise.points}.")


@each_exercise()
def test_there_are_enough_answers(lab, exercise):
    answers = [answer for answer in answers_of(lab) if answer.exercise == exercise.name]
    assert sum(answer.fails is not None for answer in answers) >= 3
    assert any(answer.is_right for answer in answers)


@each_answer(lambda answer: answer.fails and not answer.told)
def test_a_wrong_answer_fails_the_case_meant_for_it(lab, answer):
    cases = {case.id: case for case in lab.exercises[answer.exercise].cases}
    assert answer.fails in cases, f"`fails` must be one of {list(cases)}"
    case = cases[answer.fails]
    outcome = run_case(answer.exercise, case, namespace_with(lab, answer.source), SEED)
    assert outcome.status == "failed"
    assert outcome.fault is not Fault.UNDEFINED_NAME, "the wrong answer has a slip of its own"
    assert case.weight > 0


@each_answer(lambda answer: answer.textbook)
def test_the_textbook_version_earns_at_most_60_percent(lab, answer):
    expect_at_most(0.6, lab, answer, first=lambda case: case.weight)


@each_answer(lambda answer: answer.calls)
def test_calling_what_does_the_job_earns_nothing(lab, answer):
    share, failed = share_earned(lab, answer)
    assert share == 0
    if lab.exercises[answer.exercise].forbids:
        assert f"calls {answer.calls}," in failed[answer.fails]


@each_answer(lambda answer: answer.told)
def test_right_results_without_the_work_earn_a_quarter_at_most(lab, answer):
    outcomes = expect_at_most(0.25, lab, answer, first=lambda case: (case.is_new, case.weight))
    assert any(answer.told in outcome.detail for outcome in outcomes.values())


@each_exercise(lambda lab, exercise: exercise.forbids)
def test_what_is_forbidden_exists_and_is_tried_and_named_in_the_contract(lab, exercise):
    names = [path.partition(":")[2] for path in exercise.forbids]
    engines = [
        each.partition(":")[2] for path in exercise.forbids for each in ENGINES.get(path, ())
    ]
    assert list(forbidden_functions(exercise.forbids)) == names + engines
    tried = {answer.calls for answer in answers_of(lab) if answer.exercise == exercise.name}
    assert tried.issuperset(names)
    for name in names:
        found = sentences_with("earns nothing", lab.name, exercise.name)
        assert any(f"{name}`" in text and "From the contract" not in text for text in found), name


def test_every_engine_is_in_use():
    assert set(ENGINES) <= {
        path for lab in LABS for e in lab.exercises.values() for path in e.forbids
    }
    assert len(forbidden_functions((DYNAMO, AOT_AUTOGRAD))) == 2


def test_a_forbidden_call_whose_result_is_not_used_costs_nothing_and_works_afterwards(capsys):
    source = """
import torch
from course_utils.graphs import op_name as renamed
honest = op_histogram

def op_histogram(gm):
    first, second = theirs = renamed(gm.graph.output_node())
    assert theirs == "output" and torch.allclose(torch.ones(1), (1 - second[0]).float())
    print(f"{first.upper():10}")
    return honest(gm)
"""
    lab = lab_of("op_histogram")
    namespace = namespace_with(lab, source)
    code = namespace["renamed"].__code__
    outcome = run_case("op_histogram", lab.exercises["op_histogram"].cases[0], namespace)
    assert outcome.passed and "op_name does nothing" in capsys.readouterr().out
    assert namespace["renamed"].__code__ is code and namespace["renamed"].__kwdefaults__ is None


@each_answer(lambda answer: answer.is_right)
def test_a_right_answer_in_another_style_earns_full_marks(lab, answer, grader, workers, tmp_path):
    """In the sandbox, whose guard must take no offence."""
    exercise = lab.exercises[answer.exercise]
    source = f"{code_reference(lab.module, exercise.name).source}\n{answer.source}"
    path = save(answers_only(lab, **{exercise.name: source}), tmp_path / "lab.ipynb")
    only = Selection([(exercise.name, case.id) for case in exercise.cases])
    run = run_notebook(read_notebook(path), grader.trial, workers, only=only)
    own, reference = (each.outcomes[exercise.name] for each in (run, grader.reference(lab.name)))
    assert [outcome.detail for outcome in own.values() if not outcome.passed] == []
    held = {c.id: held_to_reference(c, own[c.id], reference[c.id]) for c in exercise.cases}
    assert (score(exercise, held), run.notes, run.tampering) == (exercise.points, [], {})


@each_exercise(lambda lab, exercise: any(case.judge.unit for case in exercise.cases))
def test_a_design_is_marked_on_a_scale_that_the_check_shows_truly(lab, exercise):
    for case in (case for case in exercise.cases if case.judge.unit):
        costs = costs_of(case, run_case(exercise.name, case, namespace_with(lab), SEED))
        assert costs.cost < costs.naive, case.name
        assert case.hidden or costs.cost == costs.reference, f"{case.name}: it is {costs.cost}"


@each_answer(lambda answer: answer.earns)
def test_a_valid_design_earns_by_its_cost(lab, answer):
    share, failed = share_earned(lab, answer)
    assert not failed and answer.earns[0] <= share <= answer.earns[1]


@pytest.mark.parametrize(
    ("lab", "constant"), [of_lab(lab, c, name=c) for lab in LABS for c in ("None", "0", "True")]
)
def test_doing_nothing_earns_nothing(lab, constant, grader, tmp_path):
    def idle(exercise):
        is_class = isinstance(reference_of(lab, exercise), type)
        return f"def {exercise.name}(*_): return {'object()' if is_class else constant}"

    notebook = answers_only(lab, **{name: idle(each) for name, each in lab.exercises.items()})
    result = grader.grade("s", read_notebook(save(notebook, tmp_path / "lab.ipynb")))
    marks = {name: (mark.status, mark.score) for name, mark in result.exercises.items()}
    assert marks == dict.fromkeys(lab.exercises, ("failed", 0))


@with_the_cases_of("07_pre_grad_passes")
def test_an_answer_may_change_a_table_that_its_case_hands_it(grader, tmp_path):
    lab = all_labs()["07_pre_grad_passes"]
    right = code_reference(lab.module, "replace_functions").source
    tidy = "def replace_functions(gm, table, *more, **named):\n    table[len] = len"
    source = (
        f"{right}\nright = replace_functions\n{tidy}\n    return right(gm, table, *more, **named)"
    )
    path = save(answers_only(lab, replace_functions=source), tmp_path / "s.ipynb")
    result = grader.grade("s", read_notebook(path))
    assert (result.score, result.notes) == (lab.points, [])


@with_the_cases_of("05_custom_ops")
def test_a_table_of_the_visible_cases_earns_at_most_a_quarter(grader, tmp_path):
    lab = all_labs()["05_custom_ops"]
    known = [case.function.__name__ for case in lab.exercises["saved_bytes"].cases]
    table = (
        f"{code_reference(lab.module, 'saved_bytes').source}\nright = saved_bytes\n"
        f"def saved_bytes(f, *inputs): return right(f, *inputs) if f.__name__ in {known} else 0"
    )
    path = save(answers_only(lab, saved_bytes=table), tmp_path / "s.ipynb")
    mark = grader.grade("s", read_notebook(path)).exercises["saved_bytes"]
    assert all(case.hidden for case in mark.failures)
    assert (mark.score, mark.max_score) == (1, 4) and "hidden programs" in mark.tally


# A class, or a custom op, gives no such result.
@each_exercise(lambda lab, exercise: isfunction(reference_of(lab, exercise)))
def test_no_result_gets_to_say_what_it_equals(lab, exercise):
    """The reference's own results, as subclasses that note when a case asks them to compare."""
    reference, asked = namespace_with(lab)[exercise.name], []

    def watched(value, deeply):
        kind = int if type(value) is bool else type(value)
        if deeply and kind in (list, tuple, set):
            return kind(watched(each, deeply) for each in value)
        if kind not in (list, tuple, set, dict, Counter, int, float, str):
            return value

        def noting(name):
            def compare(own, other):
                asked.append(sys._getframe(1).f_globals["__name__"])
                return getattr(kind, name)(own, other)

            return compare

        methods = {name: noting(name) for name in ("__eq__", "__ne__")}
        return type("Watched", (kind,), methods | {"__hash__": kind.__hash__})(value)

    # One case for each way of judging.
    cases = {getattr(c.judge.try_on, "__code__", None): c for c in exercise.cases[::-1]}
    for case, deeply in product(cases.values(), (False, True)):
        asked.clear()
        answer = lambda *args, deeply=deeply, **kwargs: watched(reference(*args, **kwargs), deeply)  # noqa: E731
        outcome = run_case(exercise.name, case, {exercise.name: answer})
        by_the_judge = [name for name in asked if name.startswith("course_utils")]
        assert not (outcome.passed and by_the_judge), f"{case.name}: use is_equal in {by_the_judge}"
