"""Gradescope's budget of time, its visibility, and the user that student code runs as."""

import math
import os
import pwd
import shutil
import sys
import tempfile
import time
import zipfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest

from autograder.gradescope_run import USER, as_results, grade
from autograder.store.settings import Settings, read_settings
from course_utils.forking import works_in_a_fork
from course_utils.notebook.notes import NoteKind
from course_utils.notebook.reading import read_notebook
from course_utils.sandbox import linux
from course_utils.sandbox.protocol import Limits
from course_utils.sandbox.supervisor import Supervisor
from tests.support.commands import run
from tests.support.courses import configure, new_course
from tests.support.hard_submissions import CARELESS, FILE, LAB
from tests.support.messages import count_of
from tests.support.notebooks import answers_only, save
from tests.support.own_labs import ONLY_SIGMOID, OWN, add_private_case, own_notebook

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("own labs")]


@pytest.fixture
def graded(grader, tmp_path):
    def result_of(by=grader, **answers):
        return by.grade("s", read_notebook(save(answers_only(LAB, **answers), tmp_path / FILE)))

    return result_of


def shown_at_once(results):
    return results["output"], [test for test in results["tests"] if "visibility" not in test]


@pytest.mark.parametrize("visibility", [None, "after_published", "hidden"])
def test_until_hidden_cases_show_a_resubmission_tells_nothing_of_them(graded, visibility):
    settings = Settings(seed=0, gradescope={"visibility": visibility} if visibility else {})
    wrong = graded(rewrite_silu=CARELESS)
    mark = wrong.exercises["rewrite_silu"]
    visible = [case for case in mark.failures if not case.hidden]
    better = replace(mark, score=mark.score + 1, tally="more pass", failures=visible)
    mended = replace(wrong, exercises=wrong.exercises | {"rewrite_silu": better})
    first, second = (as_results(result, settings) for result in (wrong, mended))
    assert shown_at_once(first) == shown_at_once(second) and first != second
    assert "FAILED" in str(shown_at_once(first)) and "score" not in str(shown_at_once(first))
    scored = [test for test in first["tests"] if "score" in test]
    assert {test["visibility"] for test in scored} <= {"after_due_date", "after_published"}
    assert ("(hidden case)" in str(first)) == (visibility != "hidden")


def test_when_time_runs_out_what_has_passed_is_paid(graded, grader, monkeypatch):
    """The clock is moved on as soon as every other answer has had its turn."""
    grader.reference(LAB.name)
    limits, follow = Limits(case_seconds=5), Supervisor._follow
    monkeypatch.setattr(grader, "trial", replace(grader.trial, limits=limits, deadline=math.inf))

    def follow_until_only_the_hang_is_left(supervisor, steps, replies):
        if {step[0] for step in steps if isinstance(step, tuple)} == {"remove_dead_code"}:
            replies.deadline = time.monotonic()
        follow(supervisor, steps, replies)

    monkeypatch.setattr(Supervisor, "_follow", follow_until_only_the_hang_is_left)
    result = graded(remove_dead_code="def remove_dead_code(gm): __import__('time').sleep(999)")
    assert (result.score, result.exercises["remove_dead_code"].status) == (16, "timeout")
    assert count_of(NoteKind.OUT_OF_TIME, as_results(result)["output"])


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="It needs root.")
def test_root_becomes_nobody_unless_nobody_cannot_read_what_is_needed():
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as roots:

        def switches():
            assert linux.become(USER, Path(home), [Path(home)])
            assert os.getresuid() == (pwd.getpwnam(USER).pw_uid,) * 3 and not os.getgroups()
            Path(home, "mine").touch()

        def stays():
            assert not linux.become(USER, Path(home), [Path(roots)]) and os.geteuid() == 0

        assert works_in_a_fork(stays) and works_in_a_fork(switches)


def unpacked(course, lab, root, notebook):
    run("compile-grader", "gradescope", "--course", course.root, "--lab", lab)
    zipfile.ZipFile(course.root / "gradescope" / f"{lab}.zip").extractall(root / "source")
    save(notebook, root / "submission" / FILE)
    return root


def test_private_cases_own_labs_and_points_reach_the_autograder(tmp_path, workers, monkeypatch):
    monkeypatch.setattr("autograder.gradescope_run.Workers", lambda: nullcontext(workers))
    course = new_course(tmp_path / "course")
    add_private_case(course)
    run("compile-grader", "new-lab", OWN, "--course", course.root)
    chosen = {"points": {"match_silu": 40}, "extra_credit": ["break_squares"]}
    configure(course.root, labs={"02": chosen | {"overrides": {"a_student": 1}}, "50": {}})
    ours = unpacked(course, LAB.name, tmp_path / "ours", answers_only(LAB, match_silu=ONLY_SIGMOID))
    own = unpacked(course, OWN, tmp_path / "own", own_notebook())
    shutil.rmtree(course.root)
    assert "a_student" not in (ours / "source" / "course.json").read_text()
    results = as_results(grade(ours, LAB.name), read_settings(ours / "source"))
    first, *_, last = (test for test in results["tests"] if "score" in test)
    assert 30 < first["score"] < first["max_score"] == 40 and "after a cosh" in first["output"]
    assert (last["score"], last["max_score"]) == (2, 0)
    assert results["score"] == first["score"] + 16
    assert grade(own, OWN).score == 4
