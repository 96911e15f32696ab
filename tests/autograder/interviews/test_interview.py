"""`compile-grader interview`, on a class that has been graded."""

import html
import re

import pytest

from course_utils.harness.catalogue import HIDDEN, all_labs
from course_utils.harness.report import describe_program
from tests.support.commands import refusal, run
from tests.support.courses import contents, grade, new_course
from tests.support.hard_submissions import FILE, LAB, reference
from tests.support.messages import mentions
from tests.support.notebooks import handed_in, save, without_lesson

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("interviews")]

ROSTER = "Name,Username,Team\n<b>A</b>,a,Seven\nB,b,Seven\nC,c,\nD,d,\nE,e,\nF,f,\nG,g,\n"
CASES = all_labs(HIDDEN)[LAB.name].exercises["match_silu"].cases
FAILS_A_HIDDEN_CASE = reference("match_silu").replace(
    "    products = ", "    assert 0.5 not in node.args\n    products = "
)
CRASHES = "def match_silu(node):\n    import os\n    os._exit(1)  # <script>"


@pytest.fixture(scope="module")
def course(tmp_path_factory):
    folder = tmp_path_factory.mktemp("interviews")
    course = new_course(folder / "course", labs={"02": {"teams": "team"}})
    (course.root / "roster.csv").write_text(ROSTER)
    answers = {"a": reference("match_silu"), "c": FAILS_A_HIDDEN_CASE, "d": CRASHES, "e": None}
    for student, source in answers.items():
        notebook = handed_in(LAB, solved=False, **({"match_silu": source} if source else {}))
        save(without_lesson(notebook), folder / "in" / student / FILE)
    save(notebook, folder / "in" / "f" / FILE).write_text('{"cells": [')
    grade(folder / "in", course)
    return course


def arguments(course, *options):
    return "compile-grader", "interview", "--course", course.root, "--lab", "02", *options


@pytest.fixture(scope="module")
def written(course):
    """What the course held before, and what the command said."""
    return contents(course.root), run(*arguments(course, "--all")).stdout


def page(course, student):
    return course.root / "interviews" / LAB.name / f"{student}.html"


def sides(course, student):
    """The text of the front, and of the key."""
    body = page(course, student).read_text().partition("<body>")[2]
    front, _, key = body.partition('<article id="key">')
    return [html.unescape(re.sub(r"<[^>]*>", "", side)) for side in (front, key)]


def test_it_writes_a_page_for_each_who_handed_in_and_nothing_else(course, written):
    before, said = written
    after = contents(course.root)
    assert {path for path in after if before.get(path) != after[path]} == {
        page(course, student) for student in "abcdef"
    }
    assert str(page(course, "a").parent) in said


def test_members_of_a_team_get_different_questions_on_its_code(course, written):
    (one, key), (other, _) = sides(course, "a"), sides(course, "b")
    assert all("Seven" in front and "def match_silu" in front for front in (one, other))
    assert re.findall("Suppose.*", one) != re.findall("Suppose.*", other)
    assert any(describe_program(case) in key for case in CASES)
    assert "<b>A</b>" in one


def test_a_hidden_program_is_only_in_the_key(course, written):
    front, key = sides(course, "c")
    programs = [describe_program(case) for case in CASES if case.is_new]
    assert any(program in key for program in programs)
    assert not any(program in front for program in programs)


def test_an_answer_that_crashes_is_asked_about(course, written):
    front, key = sides(course, "d")
    assert "os._exit(1)  # <script>" in front
    assert "ended the Python process" in key


@pytest.mark.parametrize(("student", "reason"), [("e", "attempted"), ("f", "not graded")])
def test_a_page_says_why_it_has_no_questions(course, written, student, reason):
    front, key = sides(course, student)
    assert reason in front and not key


def test_a_student_gets_the_same_page_alone(course, written):
    before = page(course, "b").read_text()
    page(course, "b").unlink()
    run(*arguments(course, "b"))
    assert page(course, "b").read_text() == before


def test_a_larger_sample_holds_the_smaller(course, monkeypatch):
    monkeypatch.setattr("autograder.interviews.command._write_page", lambda *arguments: 0)
    said = (run(*arguments(course, "--sample", n)).stdout for n in (2, 4, 99))
    two, four, everyone = (set(re.findall(r"^(\w):", text, re.MULTILINE)) for text in said)
    assert two < four < everyone == set("abcdef")
    assert (len(two), len(four)) == (2, 4)


@pytest.mark.parametrize("student", ["g", "nobody"])
def test_a_student_with_no_work_is_refused(course, student):
    assert mentions(refusal(*arguments(course, "a", student)), LAB.name, student)
