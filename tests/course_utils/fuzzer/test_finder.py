"""`find_miscompile`. A number of programs bounds each search, so no result rests on speed."""

import importlib
from functools import partial

import pytest
import torch

from course_utils import find_miscompile, try_pass
from course_utils.checks.backend_pipeline import merge_repeats
from course_utils.checks.pre_grad_passes import sink_carelessly
from course_utils.checks.silu_pass import square_lookalikes
from course_utils.errors import CourseError
from course_utils.fuzzer.programs import SUBJECTS
from course_utils.fuzzer.search import MIN_PROGRAMS, Finding
from course_utils.graphs import aten, find_calls, tidy
from course_utils.harness.catalogue import all_labs, lab_of
from course_utils.headless import headless
from solutions.loop_codegen import generate_kernels
from tests.answers import answers_of, namespace_with

pytestmark = pytest.mark.slow

find = partial(find_miscompile, seconds=300)


def wrong(exercise, name):
    lab = all_labs()[lab_of(exercise).name]
    (answer,) = (a for a in answers_of(lab) if (a.exercise, a.name) == (exercise, name))
    return namespace_with(lab, answer.source)[exercise]


@pytest.mark.parametrize("name", SUBJECTS, ids=lambda name: f"{lab_of(name).name}-{name}")
def test_a_short_round_finds_nothing_in_a_reference(name):
    a_pass = getattr(importlib.import_module(f"solutions.{lab_of(name).module}"), name)
    rewrites = []
    counting = lambda gm: rewrites.append(a_pass(gm))  # noqa: E731
    counting.__name__ = name
    assert find(counting, most_programs=20) == Finding(tried=20)
    assert any(rewrites), "the programs never reach the pattern"


@pytest.mark.parametrize(
    ("exercise", "name"),
    [
        ("rewrite_silu", "no safety checks"),
        ("fold_modules", "ignores hooks"),
        ("remove_redundant", "results merged"),
    ],
)
def test_a_finding_is_a_short_script_that_shows_the_fault_again(exercise, name, capsys):
    a_pass = wrong(exercise, name)
    finding = find(a_pass, most_programs=300, shrinking_seconds=3)
    assert finding and len(repr(finding).splitlines()) <= 22
    exec(repr(finding), {exercise: a_pass})
    assert capsys.readouterr().out == f"{finding.fault}\n"


def test_the_fewest_programs_that_give_a_verdict_expose_a_pass_that_erases_every_copy():
    def remove_noops(gm):
        for node in find_calls(gm, aten.clone.default, aten._to_copy.default):
            node.replace_all_uses_with(node.args[0])
        tidy(gm)

    assert find(remove_noops, most_programs=MIN_PROGRAMS, shrinking_seconds=0)
    assert repr(Finding(MIN_PROGRAMS)) == f"No miscompile in {MIN_PROGRAMS} programs."


def test_a_seed_fixes_the_programs_and_nothing_is_left_behind(tmp_path, monkeypatch):
    def programs(seed):
        seen = []
        find(lambda gm: seen.append(gm.code), seed=seed, graph="traced", most_programs=10)
        return seen

    monkeypatch.chdir(tmp_path)
    state = torch.get_rng_state()
    assert programs(1) == programs(1) != programs(2)
    assert torch.equal(state, torch.get_rng_state())
    assert not list(tmp_path.iterdir())


def test_it_stops_when_the_time_is_up_and_does_nothing_in_the_grader():
    assert find_miscompile(lambda gm: 0, seconds=-1).tried == 0
    assert repr(find(lambda gm: 0, most_programs=1)).startswith("No verdict: it tried only 1 prog")
    with headless():
        assert find(lambda gm: 1 / 0).tried == 0


@pytest.mark.parametrize(
    "a_pass", [square_lookalikes, partial(sink_carelessly), lambda gm: merge_repeats(gm)]
)
def test_it_declines_the_passes_that_students_are_to_break(a_pass):
    with pytest.raises(CourseError, match="break by hand"):
        find(a_pass)


def test_an_error_of_the_pass_is_a_finding_and_a_stub_is_not():
    def stub(gm):
        raise NotImplementedError()

    assert find(lambda gm: 1 / 0, shrinking_seconds=0).fault.startswith("The pass raises ZeroDiv")
    with pytest.raises(NotImplementedError):
        find(stub)


def test_a_missing_compiler_is_not_a_finding(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(CourseError, match="needs a C"):
        find(generate_kernels)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: find("rewrite_silu"), "Expected a pass"),
        (lambda: find(lambda gm: 0, graph="aten"), "graph must be one of"),
        (
            lambda: try_pass(lambda gm: 0, lambda x: x @ x, torch.ones(2, 3)),
            "program itself raises",
        ),
        (lambda: try_pass(lambda gm: 0, lambda x: print(x + 1), torch.ones(2)), "no pass at all"),
    ],
)
def test_bad_input_is_a_clear_error(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
