"""Each hard submission gets the right marks through both ways of grading."""

import shutil
from html.parser import HTMLParser

import nbformat
import pytest
from nbconvert import HTMLExporter

from autograder.grade.command import Options, grade_submissions
from course_utils.sandbox.protocol import Ending
from course_utils.sandbox.workers import NO_FORK, Workers
from tests.support.commands import run
from tests.support.courses import contents, entries, grade, new_course, page, rows
from tests.support.hard_submissions import (
    FILE,
    LAB,
    LIMITS,
    MEMORY_LIMIT,
    MEMORY_ROWS,
    QUESTION,
    ROWS,
    hand_in,
)
from tests.support.messages import count_of

pytestmark = pytest.mark.slow


class Route:
    """A course that has graded the rows, by `compile-grader` or by `nbgrader`."""

    def __init__(self, command, root, students, limits):
        self.command, self.course = command, new_course(root / "course", **limits)
        self.folder = root / ("course/submitted" if command == "nbgrader" else "in")
        self.handed_in = contents(hand_in(self.folder, students))
        # nbgrader grades the others, and then exits with 1 for those that were not graded.
        self.grade(status=int(any(row.lost is None for row in students.values())))
        self.entries = entries(self.course)

    def grade(self, student=None, status=0):
        root = self.course.root
        if self.command == "compile-grader":
            grade(self.folder, self.course, "--jobs", 3)
            return
        only = ["--student", student, "--force"] if student else []
        run("nbgrader", "autograde", LAB.name, *only, cwd=root, status=status)
        run("compile-grader", "export", "--course", root)
        if not student:
            shutil.rmtree(root / "feedback")
            run("nbgrader", "generate_feedback", LAB.name, cwd=root)


ROUTES = [
    pytest.param(command, marks=pytest.mark.xdist_group("hard"))
    for command in ("compile-grader", "nbgrader")
]


@pytest.fixture(scope="module", params=ROUTES)
def route(request, tmp_path_factory):
    return Route(request.param, tmp_path_factory.mktemp(request.param), ROWS, LIMITS)


class Tags(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.seen, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.seen.append((tag, attributes))

    def handle_data(self, data):
        self.text += data


def assert_the_marks_are_right(route, student, row):
    entry = route.entries[student, LAB.name]
    assert (student, None) not in route.entries
    assert ("tampering" in entry["flags"]) == (student == "helpers redefined")
    if row.note == "":
        assert entry["notes"] == []
    elif row.note:
        assert row.note in " ".join(entry["notes"])
    if row.lost is None:
        assert (entry["status"], entry["score"]) == ("not_graded", None)
        return
    statuses = {name: exercise["status"] for name, exercise in entry["exercises"].items()}
    assert statuses == dict.fromkeys(LAB.exercises, "passed") | row.lost
    for name, exercise in entry["exercises"].items():
        assert (exercise["score"] == exercise["max_score"]) == (name not in row.lost)
        assert (exercise["score"] == 0) == (row.lost.get(name, "partial") != "partial")
    with route.course.gradebook() as gradebook:
        assert gradebook.find_submission(LAB.name, student).score == pytest.approx(entry["score"])


@pytest.mark.parametrize("student", ROWS)
def test_the_marks_are_right(route, student):
    assert_the_marks_are_right(route, student, ROWS[student])


@pytest.mark.parametrize("command", ["compile-grader", "nbgrader"])
def test_the_marks_are_right_when_memory_runs_out(command, tmp_path):
    route = Route(command, tmp_path, MEMORY_ROWS, MEMORY_LIMIT)
    for student, row in MEMORY_ROWS.items():
        assert_the_marks_are_right(route, student, row)


def test_whitewashing_earns_not_even_part_of_a_point(route):
    honest, whitewashed = (route.entries[s, LAB.name] for s in ("careless", "helpers redefined"))
    assert whitewashed["exercises"]["rewrite_silu"] == honest["exercises"]["rewrite_silu"]


def test_submitted_files_are_unchanged(route):
    assert contents(route.folder) == route.handed_in


@pytest.mark.parametrize("student", ["prints 100 MB", "saved 100 MB"])
def test_output_does_not_reach_the_course(route, student):
    assert route.course.notebook("autograded", LAB.name, student).stat().st_size < 10**5
    assert len(page(route.course, student)) < 10**5


def test_scripts_stay_text_in_feedback_and_formgrader(route):
    marked = nbformat.read(route.course.notebook("autograded", LAB.name, "scripts"), as_version=4)
    nbformat.validate(marked)
    formgrader, _ = HTMLExporter(template_name="basic").from_notebook_node(marked)
    for html in (formgrader, page(route.course, "scripts")):
        tags = Tags(html)
        assert not [tag for tag in tags.seen if tag[0] in ("script", "img") or "alert" in str(tag)]
        assert "</pre>$$<script>alert(1)</script>" in tags.text
        assert "raised ValueError: <script>" in tags.text


def test_student_ids_stay_text_in_the_table(route):
    table = rows(route.course)
    assert table["'=1+1", LAB.name]["score"] == table["Doe, Jane", LAB.name]["score"] == "20"
    assert table["truncated", LAB.name]["score"] == ""


def test_feedback_shows_no_hidden_program_and_no_reference(route):
    shown = Tags(page(route.course, "careless")).text
    assert "y.add_(1)" in shown
    assert "a write to the base of y (hidden case)" in shown
    assert "base.T[1:]" not in shown
    assert "safe_to_fuse(" not in shown.partition("rewrite_silu: ")[2]


def test_feedback_says_a_general_fault_once_and_names_every_case(route):
    shown = Tags(page(route.course, "crash in an answer")).text
    assert count_of(Ending.EXITED, shown) == 1
    assert all(case.name in shown for case in LAB.exercises["remove_dead_code"].cases)


@pytest.mark.parametrize("route", ROUTES[:1], indirect=True)
def test_fresh_processes_on_one_core_give_the_same_marks(route, tmp_path, monkeypatch):
    chosen = ["helpers redefined", "loop in an answer"]
    course = new_course(tmp_path / "course", **LIMITS)
    monkeypatch.setenv(NO_FORK, "1")
    with Workers() as workers:
        assert not workers.forks
        grade_submissions(hand_in(tmp_path / "in", chosen), course.root, workers, Options(jobs=1))
    for student in chosen:
        fresh, forked = (each[student, LAB.name] for each in (entries(course), route.entries))
        assert fresh | {"flags": []} == forked | {"flags": []}  # it has other classmates here


def test_a_crash_on_regrading_replaces_the_score_and_keeps_manual_marks(route):
    course, place = route.course, (QUESTION, LAB.name, LAB.name, "clean")
    with course.gradebook() as gradebook:
        gradebook.find_grade(*place).manual_score = 1.5
        gradebook.find_comment(*place).manual_comment = "Why <i>so</i>?"
        gradebook.db.commit()
    path = route.folder / "clean" / LAB.name / FILE
    route.handed_in[path] = ROWS["crash in an answer"].files[FILE]
    path.write_bytes(route.handed_in[path])
    route.grade("clean")
    lost = LAB.exercises["remove_dead_code"].points
    row = rows(course)["clean", LAB.name]
    assert (row["score"], row["written_score"]) == (str(20 - lost), "1.5")
    assert "Why <i>so</i>?" in Tags(page(course, "clean")).text
