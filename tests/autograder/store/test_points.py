"""An instructor's points reach every mark and page, with no notebook run again."""

import json

import nbformat
import pytest

from autograder.build.forms import as_text, source_notebook, student_notebook
from autograder.build.reweighting import with_points
from course_utils.harness.catalogue import all_labs
from course_utils.harness.points import points_of
from course_utils.notebook.reading import read_notebook
from tests.support.commands import disk_that_fills, run
from tests.support.courses import (
    column,
    configure,
    contents,
    entries,
    export,
    grade,
    new_course,
    page,
)
from tests.support.downloads import table, zipped
from tests.support.hard_submissions import FILE, LAB, QUESTION
from tests.support.notebooks import cell_of
from tests.support.stub_engine import mark_by_hand, worth

pytestmark = pytest.mark.slow

# Of 4, 4, 6, 4 and 2, the stub gives each exercise the same share.
CHOSEN = {"points": {"rewrite_silu": 8, "match_silu": 0}, "extra_credit": ["remove_dead_code"]}


@pytest.fixture
def course(tmp_path, stubbed):
    course = new_course(tmp_path / "course")
    files = {f"a_1_11_{FILE}": worth(20, "So."), f"b_2_12_{FILE}": worth(10, "So.")}
    grade(zipped(tmp_path / "in.zip", files), course)
    return course


def in_gradebook(course, student):
    with course.gradebook() as gradebook:
        mark = gradebook.find_grade(QUESTION, LAB.name, LAB.name, student)
        return mark.manual_score, mark.max_score, gradebook.find_submission(LAB.name, student).score


def question_worth(course, points):
    return export(course, labs={LAB.name: {"points": {QUESTION: points}}})


def test_export_applies_points_to_work_that_is_graded(course):
    verdicts = {p: b for p, b in contents(course.root).items() if p.name == "verdicts.json"}
    for student in ("a_1", "b_2"):
        mark_by_hand(course, student, 0)
    export(course, labs={LAB.name: CHOSEN})
    full, half = (entries(course)[student, LAB.name] for student in ("a_1", "b_2"))
    assert (full["score"], full["max_score"], full["max_total"], full["flags"]) == (18, 14, 16, [])
    assert [e["score"] for e in half["exercises"].values()] == [0, 2, 4, 2, 1]
    upload = table(course.root / "upload" / LAB.name / "canvas.csv")
    assert [row[-1] for row in upload[1:]] == ["16", "18", "9"]
    assert "9 of 16" in page(course, "b_2") and "4, extra credit" in page(course, "b_2")
    assert in_gradebook(course, "b_2") == (0, 2, 9)
    shown = nbformat.read(course.notebook("autograded", LAB.name, "b_2"), 4)
    assert cell_of(shown, "check_rewrite_silu").metadata.nbgrader.points == 8
    assert "8 points" in cell_of(shown, "about_rewrite_silu").source
    explained = run("compile-grader", "explain", "b_2", "--course", course.root, "--lab", 2).stdout
    assert "rewrite_silu: 4 of 8" in explained and "Attempt 1: 9;" in explained
    assert verdicts.items() <= contents(course.root).items()

    export(course, labs={})
    assert column(course, "total") == {"a_1": "20", "b_2": "10"}
    assert course.notebook("release", LAB.name).read_text() == as_text(student_notebook(LAB))


def test_a_manual_mark_keeps_its_share_even_through_a_drop(course):
    mark_by_hand(course, "a_1", 1.5, "Why?")
    for points, expected in ((0, 0), (5, 3.75), (0.1, 0.08), (2, 1.5)):
        assert "no longer in" not in question_worth(course, points).stderr
        assert column(course, "written_score")["a_1"] == f"{expected:g}"
        assert in_gradebook(course, "a_1") == (expected, points, 20 + expected)
        assert column(course, "written_score")["b_2"] == ("" if points else "0")
    assert "Why?" in page(course, "a_1") and column(course, "flags")["a_1"] == ""


def test_a_mark_is_out_of_what_formgrader_showed(course):
    mark_by_hand(course, "a_1", 1)
    export(course)
    mark_by_hand(course, "a_1", 2)  # which is also what the old mark would become
    question_worth(course, 4)
    mark_by_hand(course, "b_2", 1)
    (course.root / "gradebook.db").rename(course.root / "kept.db")
    question_worth(course, 8)
    assert column(course, "written_score") == {"a_1": "8", "b_2": ""}
    (course.root / "kept.db").replace(course.root / "gradebook.db")
    export(course)
    assert column(course, "written_score") == {"a_1": "8", "b_2": "2"}


@pytest.mark.parametrize("writes", range(6))
def test_a_failed_write_scales_no_mark_twice(course, writes):
    mark_by_hand(course, "a_1", 1.5)
    configure(course.root, labs={LAB.name: {"points": {QUESTION: 4}}})
    with disk_that_fills(writes):
        run("compile-grader", "export", "--course", course.root, status=2)
    export(course)
    assert column(course, "written_score")["a_1"] == "3"


def test_nbgrader_s_own_commands_keep_the_points(course):
    mark_by_hand(course, "a_1", 1.5)
    question_worth(course, 4)
    run("nbgrader", "generate_assignment", LAB.name, "--force", cwd=course.root)
    export(course)
    assert in_gradebook(course, "a_1")[:2] == (3, 4)


def test_a_lab_with_everything_dropped_exports(course):
    export(course, labs={LAB.name: {"points": dict.fromkeys(points_of(LAB).all, 0)}})
    assert (
        set(column(course, "total").values()) == set(column(course, "max_total").values()) == {"0"}
    )


@pytest.mark.parametrize("lab", all_labs().values(), ids=lambda lab: lab.name)
def test_a_notebook_with_other_points_has_no_cell_of_the_student_s(lab, tmp_path):
    names = list(points_of(lab).all)
    points = points_of(lab, dict(zip(names[::-1], (2.5, 0, 1, 12), strict=False)), names[-3:])
    built = student_notebook(lab)
    (path := tmp_path / "a.ipynb").write_text(as_text(changed := with_points(built, lab, points)))
    assert all(f"{w}" in cell_of(changed, f"about_{n}").source for n, w in points.all.items())
    assert read_notebook(path).own_cells() == []
    assert as_text(with_points(changed, lab, points_of(lab))) == as_text(built)


def test_under_stock_nbgrader_a_check_returns_the_instructor_s_points():
    source = with_points(source_notebook(LAB), LAB, points_of(LAB, {"break_squares": 5}))
    hidden_test = cell_of(source, "check_break_squares").source.splitlines()[-3:-1]
    namespace = dict(vars(__import__("solutions.silu_pass").silu_pass))
    exec("\nmark = ".join(hidden_test), namespace)
    assert namespace["mark"] == 5


def test_the_bundle_has_the_points_and_nothing_else_of_course_json(course, tmp_path):
    configure(course.root, labs={LAB.name: CHOSEN | {"overrides": {"b_2": 3}}})
    run("compile-grader", "release", tmp_path / "bundle", "--lab", 2, "--course", course.root)
    packaged = tmp_path / "bundle" / "course_utils" / "packaged_notebooks"
    assert json.loads((packaged / "points.json").read_text()) == {LAB.name: CHOSEN}
    assert "4 points of extra credit" in (packaged / FILE).read_text()
