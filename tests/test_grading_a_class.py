"""`compile-grader grade`, from a folder of files to the gradebook, tables and feedback."""

import csv
import json

import nbformat
import pytest

from autograder.course import open_course
from autograder.grading.intake import take_in
from course_utils.checking.labs import all_labs
from course_utils.loading.reading import answer_marker
from tests.answers import answers_of
from tests.commands import refusal, run
from tests.notebooks import answers_only, cell_of, handed_in, save

pytestmark = pytest.mark.xdist_group("class")

LAB = all_labs()["02_silu_pass"]
FILE = f"{LAB.name}.ipynb"
QUESTION = "why_passes_decline"
SCRIPT = "<script>alert(1)</script>\n\n[link](javascript:alert(1))"


def partly_right():
    careless = next(a.source for a in answers_of(LAB) if a.name == "no safety checks")
    return answers_only(LAB, rewrite_silu=careless, **{QUESTION: answer_marker(QUESTION) + SCRIPT})


@pytest.fixture(scope="module")
def graded(tmp_path_factory):
    root = tmp_path_factory.mktemp("class")
    save(answers_only(LAB), root / "in" / "Doe, Zoë" / "lab (1).ipynb")
    save(handed_in(LAB, solved=False), root / "in" / "Doe, Zoë" / FILE)
    save(partly_right(), root / "in" / "=1+1" / FILE)
    save(handed_in(LAB, solved=False), root / "in" / "empty" / FILE)
    save(answers_only(LAB), root / "in" / "truncated" / FILE).write_text('{"cells": [')
    save(nbformat.v4.new_notebook(), root / "in" / "truncated" / "other.ipynb")
    run("compile-grader", "grade", root / "in", "--course", root / "course", "--jobs", 2)
    return open_course(root / "course")


def entries(course):
    grades = json.loads((course.root / "grades.json").read_text())
    assert grades["format"] == 1
    return {(entry["student"], entry["lab"]): entry for entry in grades["submissions"]}


def rows(course):
    with (course.root / "grades.csv").open(encoding="utf-8", newline="") as file:
        return {(row["student"], row["lab"]): row for row in csv.DictReader(file)}


def page(course, student):
    path = course.notebook("feedback", LAB.name, student).with_suffix(".html")
    return path.read_text(encoding="utf-8")


def test_marks_reach_the_gradebook_and_grades_json(graded):
    found = entries(graded)
    assert found["Doe, Zoë", LAB.name]["score"] == found["Doe, Zoë", LAB.name]["max_score"] == 20
    assert found["Doe, Zoë", LAB.name]["notes"] == ["Of 2 copies, lab (1).ipynb has the most work."]
    assert found["empty", LAB.name]["score"] == 0
    partial = found["=1+1", LAB.name]
    assert 14 < partial["score"] < 20
    assert partial["exercises"]["rewrite_silu"]["status"] == "partial"
    assert partial["exercises"]["match_silu"] == {"score": 4, "max_score": 4, "status": "passed"}
    with graded.gradebook() as gradebook:
        assert gradebook.find_submission(LAB.name, "=1+1").score == pytest.approx(partial["score"])
        assert gradebook.find_submission(LAB.name, "=1+1").needs_manual_grade
        assert not gradebook.find_submission(LAB.name, "empty").needs_manual_grade


def test_an_unreadable_file_is_not_graded_rather_than_zero(graded):
    for lab, cause in [(LAB.name, "not whole JSON"), (None, "belongs to no lab")]:
        entry = entries(graded)["truncated", lab]
        assert (entry["status"], entry["score"]) == ("not_graded", None)
        assert cause in entry["notes"][0]
    assert rows(graded)["truncated", LAB.name]["score"] == ""
    assert "not graded" in page(graded, "truncated")


def test_a_students_text_stays_text(graded):
    assert rows(graded)["'=1+1", LAB.name]["written_score"] == ""
    assert "<script>" not in page(graded, "=1+1")
    assert "&lt;script&gt;" in page(graded, "=1+1")
    marked = nbformat.read(graded.notebook("autograded", LAB.name, "=1+1"), as_version=4)
    html = cell_of(marked, QUESTION).source.splitlines()[-1]
    assert html.startswith("<pre ")
    assert html.partition(">")[2].startswith("&lt;script&gt;")
    assert html.endswith("alert(1))</pre>")


def test_feedback_teaches_without_showing_hidden_programs(graded):
    shown = page(graded, "=1+1")
    assert "y.add_(1)" in shown
    assert "<b>a write to the base of y</b> (hidden case)" in shown
    assert "base.T[1:]" not in shown


def test_regrading_keeps_manual_marks_and_the_earlier_file(graded, tmp_path):
    path = save(partly_right(), tmp_path / "again" / FILE)
    first = path.read_bytes()
    run("compile-grader", "grade", tmp_path, "--course", graded.root)
    with graded.gradebook() as gradebook:
        gradebook.find_grade(QUESTION, LAB.name, LAB.name, "again").manual_score = 1.5
        gradebook.find_comment(QUESTION, LAB.name, LAB.name, "again").manual_comment = "Why?"
        gradebook.db.commit()
    run("compile-grader", "export", "--course", graded.root)
    assert rows(graded)["again", LAB.name]["written_score"] == "1.5"

    save(answers_only(LAB), path)
    run("compile-grader", "grade", tmp_path, "--course", graded.root)
    row = rows(graded)["again", LAB.name]
    assert (row["score"], row["written_score"]) == ("20", "1.5")
    assert "Why?" in page(graded, "again")
    assert [old.read_bytes() for old in graded.root.glob("superseded/again/*")] == [first]
    assert ("empty", LAB.name) in entries(graded)

    path.write_text("no longer a notebook")
    run("compile-grader", "grade", tmp_path, "--course", graded.root)
    assert entries(graded)["again", LAB.name]["score"] is None
    with graded.gradebook() as gradebook:
        assert gradebook.find_submission(LAB.name, "again").score == 1.5


def test_intake_reports_strays_and_empty_folders(tmp_path):
    save(answers_only(LAB), tmp_path / "s01" / FILE)
    stray = save(answers_only(LAB), tmp_path / FILE)
    (tmp_path / "s02").mkdir()
    save(answers_only(LAB), tmp_path / "course" / "source" / FILE)
    intake = take_in(tmp_path, tmp_path / "course")
    assert [student for student, _ in intake.accepted] == ["s01"]
    assert [(result.student, result.lab) for result in intake.refused] == [("s02", None)]
    assert intake.strays == [stray]


def test_bad_paths_are_refused_before_anything_is_made(tmp_path):
    course = tmp_path / "course"
    assert "does not exist" in refusal(
        "compile-grader", "grade", tmp_path / "no", "--course", course
    )
    assert "is not a course" in refusal("compile-grader", "export", "--course", course)
    assert not course.exists()
    (tmp_path / "nbgrader_config.py").write_text("# mine")
    assert "another nbgrader course" in refusal("compile-grader", "init", tmp_path)
